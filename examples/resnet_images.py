"""A real ResNet-18 that names what is in photos. Needs: pip install '.[images]' torch transformers"""

import json
import re
import shutil
from pathlib import Path

import mlflow
import onnx
import sklearn.datasets
import torch
from _sandbox import run, sandbox
from huggingface_hub import hf_hub_download
from mlflow.deployments import get_deploy_client
from safetensors.torch import load_file
from torch.nn import functional

weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
# That repository has no labels; this one has the same 1,000 ImageNet classes.
labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_text())["id2label"]


class ResNet18(torch.nn.Module):
    """The network around those weights, which saves installing timm and torchvision."""

    def layer(self, x, convolution, norm, stride):
        kernel = weights[f"{convolution}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=int(kernel.shape[-1]) // 2)
        return functional.batch_norm(
            x, *(weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        )

    def forward(self, x):
        x = functional.max_pool2d(self.layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
        for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
            shrinks = f"{block}.downsample.0.weight" in weights
            y = self.layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
            shortcut = self.layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
            x = (self.layer(y, f"{block}.conv2", f"{block}.bn2", 1) + shortcut).relu()
        return functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"]).softmax(1)


with sandbox() as folder:
    names = {"input_names": ["pixels"], "output_names": ["classes"], "dynamic_axes": {"pixels": [0], "classes": [0]}}
    torch.onnx.export(ResNet18().eval(), (torch.zeros(1, 3, 224, 224),), folder / "resnet.onnx", dynamo=False, **names)
    mlflow.onnx.save_model(onnx.load(folder / "resnet.onnx"), str(folder / "model"), pip_requirements=["onnxruntime"])
    (folder / "model/labels.txt").write_text("".join(f"{labels[str(number)]}\n" for number in range(1000)))
    run(
        "mlflow",
        "deployments",
        "create",
        "-t",
        "triton:/local",
        "--name",
        "resnet",
        "-m",
        f"{folder}/model",
        "-C",
        "max_batch_size=16",
    )

    # scikit-learn ships two photos, by danielbuechele and vultilion (CC BY 2.0).
    photos = shutil.copytree(Path(sklearn.datasets.__file__).with_name("images"), folder / "photos")
    run(
        "mlflow-triton",
        "predict",
        "resnet",
        str(photos),
        "-t",
        "triton:/local",
        "--top-k",
        "3",
        "--scaling",
        "imagenet",
    )

    answers = get_deploy_client("triton:/local").predict_images("resnet", photos, scaling="imagenet", top_k=3)
    building = " ".join(answers[str(photos / "china.jpg")]["classes"]["label"])
    assert re.search("palace|monastery|stupa|bell cote", building), building
    run("mlflow", "deployments", "delete", "-t", "triton:/local", "--name", "resnet")
