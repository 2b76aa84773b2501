import re
from pathlib import Path

from setuptools import find_packages, setup

REQUIREMENTS = [
    "boto3>=1.36",
    "botocore>=1.36",
    "chardet>=7,<8",
    "click>=8.1",
    "fastapi",
    "fastapi-offline>=1.7",  # for its copy of Swagger UI
    "filelock>=3.25",
    "grpcio",
    "httptools",
    "matplotlib>=3.6",
    "ml-dtypes",
    "mlflow>=2.22,<4",
    "numpy>=1.24",
    "onnx>=1.16",
    "packaging",
    "pandas>=2.0",
    "pip",
    "platformdirs",
    "prometheus-client",
    "protobuf",
    "psutil",
    "pyarrow>=14",
    "pydantic>=2.7,<3",
    "pydantic-core",
    "PyYAML",
    "requests",
    "scipy",
    "starlette",
    "tqdm",
    "tritonclient[http,grpc]>=2.51",
    "typing-extensions>=4.6",
    "uv>=0.10",
    "uvicorn",
    'uvloop; sys_platform != "win32"',
]

# For users.
FLINK = ["apache-flink>=2.3,<3"]
IMAGES = ["Pillow>=10.1"]
SPARK = ["pyspark>=4.1"]
VERTEX = ["google-auth[requests]"]
# compile=onnx runs in the model's environment. These are for one that you name with the option env.
COMPILE = ["onnxmltools", "onnxruntime", "scikit-learn", "skl2onnx"]
COMPILE_TORCH = ["onnxruntime", "onnxscript", "torch"]
ONEDAL = ['scikit-learn-intelex; platform_machine == "x86_64"']  # likewise, for compile=auto

# For work on this project.
BENCH = ["huggingface-hub", "orjson", "tokenizers>=1,<2"]
LINT = ["import-linter", "mypy", "ruff", "types-PyYAML"]
TEST = [
    *COMPILE,
    *IMAGES,
    *VERTEX,
    "cryptography",
    "duckdb",
    "hypothesis",
    "lightgbm",
    "moto[server]",
    "openai",
    "pytest",
    "pytest-timeout",
    "pytest-xdist>=3.8",
    "python-dateutil",
    "threadpoolctl",
    "trustme",
    "xgboost-cpu",
]
TEST_ALL = [
    *TEST,
    *COMPILE_TORCH,
    *SPARK,
    "huggingface-hub",
    "matplotlib",
    "playwright",
    "pyspark[connect]",
    "safetensors",
    "tensorflow-cpu",
    "tokenizers",
    "torch==2.13.0",
    "transformers",
]

EXTRAS = {
    "compile": COMPILE,
    "compile-torch": COMPILE_TORCH,
    "flink": FLINK,
    "images": IMAGES,
    "onedal": ONEDAL,
    "spark": SPARK,
    "vertex": VERTEX,
    "bench": BENCH,
    "lint": LINT,
    "test": TEST,
    "test-all": TEST_ALL,
}


def read(path):
    return (Path(__file__).parent / path).read_text(encoding="utf-8")


setup(
    name="mlflow-triton",
    version=re.search(r'^__version__ = "(.+)"$', read("mlflow_triton/__init__.py"), re.MULTILINE)[1],
    description="Deploy any MLflow model to NVIDIA's Triton Inference Server",
    long_description=read("README.md"),
    long_description_content_type="text/markdown",
    author="The mlflow-triton contributors",
    license_expression="Apache-2.0",
    license_files=["LICENSE"],
    keywords=["mlflow", "triton", "inference", "model-serving", "deployment", "onnx", "mlops"],
    classifiers=[
        "Environment :: Console",
        "Intended Audience :: Developers",
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3 :: Only",
        "Programming Language :: Python :: 3.10",
        "Programming Language :: Python :: 3.11",
        "Programming Language :: Python :: 3.12",
        "Programming Language :: Python :: 3.13",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
    python_requires=">=3.10",
    packages=find_packages(include=["mlflow_triton", "mlflow_triton.*"]),
    package_data={"mlflow_triton": ["py.typed", "gateway/docs.html"]},
    py_modules=["triton_flavor"],
    install_requires=REQUIREMENTS,
    extras_require=EXTRAS,
    entry_points={
        "mlflow.deployments": ["triton = mlflow_triton.deployments"],
        "console_scripts": ["mlflow-triton = mlflow_triton.cli:main"],
    },
)
