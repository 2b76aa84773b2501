from pathlib import Path

from setuptools import find_packages, setup

EXTRAS: dict[str, list[str]] = {}
EXTRAS["test"] = [
    "hypothesis",
    "import-linter",
    "lightgbm",
    "moto[server]",
    "mypy",
    "onnxmltools",
    "onnxruntime",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
    "ruff",
    "scikit-learn",
    "skl2onnx",
    "tokenizers",
    "torch==2.13.0",
    "transformers",
    "trustme",
    "types-PyYAML",
    "xgboost-cpu",
]

setup(
    name="mlflow-triton",
    version="1.0.0",
    description="Deploy any MLflow model to NVIDIA's Triton Inference Server",
    long_description=(Path(__file__).parent / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["mlflow_triton", "mlflow_triton.*"]),
    package_data={"mlflow_triton": ["py.typed"]},
    py_modules=["triton_flavor"],
    install_requires=[
        "boto3>=1.36",
        "click>=8.1",
        "filelock>=3.25",
        "ml-dtypes",
        "mlflow>=2.22,<4",
        "numpy>=1.24",
        "onnx>=1.16",
        "packaging",
        "pandas>=2.0",
        "pip",
        "platformdirs",
        "protobuf",
        "psutil",
        "pyarrow>=14",
        "pydantic>=2.7,<3",
        "PyYAML",
        "tqdm",
        "tritonclient[http,grpc]>=2.51",
        "uv>=0.8",
    ],
    extras_require=EXTRAS,
    entry_points={
        "mlflow.deployments": ["triton = mlflow_triton.deployments"],
        "console_scripts": ["mlflow-triton = mlflow_triton.cli:main"],
    },
)
