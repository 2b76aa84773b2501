"""The installed package declares all that its source imports. After a change to setup.py, install it again."""

import ast
import importlib.metadata
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent.parent
DEVELOPERS_EXTRAS = {"bench", "lint", "test", "test-all"}
# The distribution of each module whose name differs from it.
DISTRIBUTIONS = {
    "PIL": "pillow",
    "daal4py": "scikit-learn-intelex",
    "google.auth": "google-auth",
    "google.oauth2": "google-auth",
    "google.protobuf": "protobuf",
    "grpc": "grpcio",
    "pyflink": "apache-flink",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
NOT_INSTALLED_BY_NAME = {
    *sys.stdlib_module_names,
    "mlflow_triton",
    "mlflow_triton_runtime",  # a release's own copy of runtime/
    "triton_python_backend_utils",  # Triton's Python backend brings it
}
RELEASED_REQUIREMENTS = """
    boto3 chardet click fastapi filelock grpcio ml-dtypes mlflow numpy onnx packaging pandas pip platformdirs
    prometheus-client protobuf psutil pyarrow pydantic pyyaml requests tqdm tritonclient typing-extensions uv uvicorn
"""


@pytest.fixture(scope="module")
def metadata():
    return importlib.metadata.metadata("mlflow-triton")


def required(metadata, extras=("",)):
    """The names of what an install with these extras asks for."""
    names = set()
    for requirement in map(Requirement, metadata.get_all("Requires-Dist")):
        if requirement.marker is None or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            names.add(canonicalize_name(requirement.name))
    return names


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_distributions():
    """Each with one file that imports it."""
    found = {}
    for path in (ROOT / "mlflow_triton").rglob("*.py"):
        for module in imported_modules(path):
            parts = module.split(".")
            package = ".".join(parts[:2]) if parts[0] == "google" else parts[0]
            if package not in NOT_INSTALLED_BY_NAME:
                found[canonicalize_name(DISTRIBUTIONS.get(package, package))] = str(path.relative_to(ROOT))
    return found


def test_all_that_the_source_imports_is_declared(metadata):
    declared = required(metadata, set(metadata.get_all("Provides-Extra")) - DEVELOPERS_EXTRAS)
    assert {name: file for name, file in imported_distributions().items() if name not in declared} == {}


def test_a_plain_install_brings_all_that_the_released_version_brought(metadata):
    assert set(RELEASED_REQUIREMENTS.split()) <= required(metadata)


def test_the_extras_of_the_released_version_remain(metadata):
    assert {"flink", "images", "spark", "test", "vertex"} <= set(metadata.get_all("Provides-Extra"))


def test_the_licence_file_names_the_declared_licence(metadata):
    assert f"SPDX-License-Identifier: {metadata['License-Expression']}\n" in (ROOT / "LICENSE").read_text()
