"""A transformers text classifier. Needs: pip install transformers torch"""

from importlib.metadata import version

import mlflow
import pandas as pd
import transformers
from _sandbox import run, sandbox
from mlflow.deployments import get_deploy_client

reviews = ["A warm, funny and wise film.", "Two hours that I will never get back."]
classifier = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")

with sandbox():
    mlflow.transformers.log_model(
        classifier,
        name="model",
        input_example=reviews,
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in ("transformers", "torch")],
        registered_model_name="sentiment",
    )
    run("mlflow", "deployments", "create", "-t", "triton:/local", "--name", "sentiment", "-m", "models:/sentiment/1")

    served = get_deploy_client("triton:/local").predict("sentiment", reviews)["predictions"]
    pd.testing.assert_frame_equal(served, mlflow.pyfunc.load_model("models:/sentiment/1").predict(reviews))
    print(f"Triton's answer equals the local one:\n{served}")
    run("mlflow", "deployments", "delete", "-t", "triton:/local", "--name", "sentiment")
