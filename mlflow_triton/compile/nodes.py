"""Adding nodes to a graph from inside a skl2onnx converter."""

from __future__ import annotations

from typing import Any

import numpy as np


class Nodes:
    """Each method adds a node or a constant, and returns the name of its value."""

    def __init__(self, scope: Any, container: Any) -> None:
        self._scope = scope
        self._container = container

    def add(self, operation: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self._scope.get_unique_variable_name(operation)
        self._container.add_node(operation, list(inputs), output, **attributes)
        return output

    def constant(self, element_type: int, values: Any) -> str:
        name = self._scope.get_unique_variable_name("constant")
        self._container.add_initializer(name, element_type, list(np.shape(values)), np.ravel(values).tolist())
        return name


def element_type(variable: Any) -> int:
    """The ONNX type of an operator's input or output."""
    return variable.type.to_onnx_type().tensor_type.elem_type
