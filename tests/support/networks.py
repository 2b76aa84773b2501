"""TorchScript and TensorFlow models. Only tests that are marked `extended` may call these functions."""

import mlflow
from mlflow.models import infer_signature

from .models import X, new_path
from .servers import command

# TensorFlow runs in a process of its own, since it is slow to import and cannot be unloaded.
_SAVE_MODULE = """
import sys, mlflow, numpy as np, tensorflow as tf
path, factor, served = sys.argv[1:]
rows = [tf.TensorSpec([None, 4])]
class Module(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(float(factor))
    @tf.function(input_signature=rows)
    def __call__(self, x):
        return x * self.factor
    @tf.function(input_signature=rows)
    def add(self, x):
        return x + self.factor
data = np.ones((2, 4), np.float32)
module = Module()
mlflow.tensorflow.save_model(
    module, path, signature=mlflow.models.infer_signature(data, data),
    saved_model_kwargs={"signatures": getattr(module, served)}, pip_requirements=["tensorflow-cpu"],
)
"""


def save_scaling_saved_model(parent, factor, served="__call__"):
    """`served` is the method that becomes its serving signature."""
    path = str(new_path(parent))
    command("python", "-c", _SAVE_MODULE, path, factor, served)
    return path


def save_torchscript(parent, module, example, signature):
    import torch

    path = str(new_path(parent))
    mlflow.pytorch.save_model(
        torch.jit.script(module),
        path,
        input_example=example,
        signature=signature,
        serialization_format="pickle",
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "cloudpickle"],
    )
    return path


def save_scaling_torchscript(parent, factor):
    import torch

    module = torch.nn.Linear(4, 4, bias=False)
    module.weight.data = factor * torch.eye(4)
    return save_torchscript(parent, module, X, infer_signature(X, X))
