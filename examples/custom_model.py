"""A custom PythonModel with an artifact and params."""

import json

import mlflow
import pandas as pd
from _sandbox import run, sandbox
from mlflow.deployments import get_deploy_client


class Risk(mlflow.pyfunc.PythonModel):
    def load_context(self, context):
        with open(context.artifacts["weights"]) as file:
            self.weights = json.load(file)

    def predict(self, context, model_input, params=None):
        score = model_input["plan"].map(self.weights) / (1 + model_input["years"])
        return pd.DataFrame({"score": score, "at_risk": score > params["threshold"]})


customers = pd.DataFrame({"plan": ["free", "team", "free"], "years": [0.2, 3.0, 1.0]})

with sandbox() as folder:
    (folder / "weights.json").write_text(json.dumps({"free": 0.9, "team": 0.4}))
    mlflow.pyfunc.log_model(
        name="model",
        python_model=Risk(),
        artifacts={"weights": str(folder / "weights.json")},
        input_example=(customers, {"threshold": 0.5}),
        registered_model_name="risk",
    )
    run("mlflow", "deployments", "create", "-t", "triton:/local", "--name", "risk", "-m", "models:/risk/1")

    client, local = get_deploy_client("triton:/local"), mlflow.pyfunc.load_model("models:/risk/1")
    for params in (None, {"threshold": 0.3}):
        served = client.predict("risk", customers, params=params)["predictions"]
        pd.testing.assert_frame_equal(served, local.predict(customers, params=params), check_exact=True)
        print(f"With params={params}, Triton's answer equals the local one:\n{served}")
    run("mlflow", "deployments", "delete", "-t", "triton:/local", "--name", "risk")
