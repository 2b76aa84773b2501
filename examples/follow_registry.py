"""Move an alias, and Triton serves it. Without --once, sync would keep doing so."""

import mlflow
import pandas as pd
import sklearn
from _sandbox import run, sandbox
from mlflow.deployments import get_deploy_client
from sklearn.linear_model import LinearRegression

hours = pd.DataFrame({"hours": [1.0, 2.0, 3.0]})

with sandbox() as folder:
    file = folder / "deployments.yaml"
    file.write_text("target: triton:/local\ndeployments:\n  price:\n    model: models:/price@champion\n")
    for rate in (10, 12):
        logged = mlflow.sklearn.log_model(
            LinearRegression().fit(hours, hours["hours"] * rate),
            name="model",
            input_example=hours,
            pip_requirements=[f"scikit-learn=={sklearn.__version__}"],
            registered_model_name="price",
        )
        mlflow.MlflowClient().set_registered_model_alias("price", "champion", logged.registered_model_version)
        run("mlflow-triton", "sync", str(file), "--once")
        served = get_deploy_client("triton:/local").predict("price", hours)["predictions"]
        assert served.round().tolist() == [rate, 2 * rate, 3 * rate]
        print(served, mlflow.MlflowClient().get_model_version("price", logged.registered_model_version).tags)
    run("mlflow-triton", "history", "price", "-t", "triton:/local")
