"""A real Triton with further Python-based backends, since NVIDIA's native ones cannot be installed."""

import shutil
import sysconfig
from pathlib import Path

from mlflow_triton.embedded import install

from .models import write_files
from .servers import Triton

# As NVIDIA's backend does, it calls `forward` of the module as it was saved.
TORCHSCRIPT = f"""
import json, os, sys
import numpy as np
import triton_python_backend_utils as pb
sys.path.append({sysconfig.get_path("purelib")!r})
import torch

class TritonPythonModel:
    def initialize(self, args):
        self.module = torch.jit.load(os.path.join(pb.get_model_dir(), "model.pt"))
        self.dtype = pb.triton_string_to_numpy(json.loads(args["model_config"])["output"][0]["data_type"])

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        with torch.no_grad():
            output = self.module.forward(torch.tensor(request.inputs()[0].as_numpy())).numpy()
        if output.dtype != self.dtype:
            return pb.InferenceResponse(error=pb.TritonError("the configuration expects another datatype"))
        return pb.InferenceResponse([pb.Tensor("OUTPUT__0", output)])
"""

# TF32 keeps as many digits as float16.
ONNX_IN_HALF_PRECISION = (
    Path(install.__file__).with_name("onnxruntime_backend.py").read_text()
    + """
class TritonPythonModel(TritonPythonModel):
    def _feed(self, request):
        return {name: array.astype("float16").astype(array.dtype) for name, array in super()._feed(request).items()}
"""
)


def server(folder, **backends):
    """Each backend is a name and the source of its model.py."""
    repository = folder / "repository"
    shutil.copytree(install.ensure(str(repository)).folder / "backends", folder / "backends")
    write_files(folder / "backends", {f"{name}/model.py": source for name, source in backends.items()})
    return Triton(repository, "--id=triton", f"--backend-directory={folder / 'backends'}")
