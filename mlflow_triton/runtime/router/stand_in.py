"""What a side's folder holds before and after its release. It loads at once, even with no config."""

from typing import Any


class TritonPythonModel:
    @staticmethod
    def auto_complete_config(model: Any) -> Any:
        if not model.as_dict()["input"]:
            model.add_input({"name": "x", "data_type": "TYPE_BOOL", "dims": [1]})
            model.add_output({"name": "x", "data_type": "TYPE_BOOL", "dims": [1]})
        return model

    def execute(self, requests: list[Any]) -> list[Any]:
        raise RuntimeError("This model only holds a name.")
