"""Two versions that both pass their input example. The rollout aborts the broken one, and promotes the other."""

import itertools
import threading
import time

import mlflow
import numpy as np
import pandas as pd
import sklearn
from _sandbox import run, sandbox
from mlflow.deployments import get_deploy_client
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

hours = pd.DataFrame({"hours": [1.0, 2.0, 3.0]})
real_requests = [pd.DataFrame({"hours": [value]}) for value in (1.5, 4.0, np.nan)]


def register(*steps, rate):
    return mlflow.sklearn.log_model(
        make_pipeline(*steps, LinearRegression()).fit(hours, hours["hours"] * rate),
        name="model",
        input_example=hours,
        pip_requirements=[f"scikit-learn=={sklearn.__version__}"],
        registered_model_name="price",
        serialization_format="cloudpickle",
    ).registered_model_version


def call(client, done, releases):
    """A failed request would end this thread."""
    for request in itertools.cycle(real_requests):
        releases.append(client.predict("price", request).release)
        if done.wait(0.005):
            return


with sandbox(), get_deploy_client("triton:/local") as client:
    client.deploy(
        f"models:/price/{register(SimpleImputer(), rate=10)}", config={"rollout": "shadow,10,50", "min_requests": 50}
    )
    done, releases = threading.Event(), []
    caller = threading.Thread(target=call, args=(client, done, releases), daemon=True)
    caller.start()

    client.deploy(f"models:/price/{register(rate=12)}")  # it has lost its imputer, so it fails on a missing value
    while (status := client.advance_rollout("price"))["state"] == "running":
        time.sleep(1)
    assert status["state"] == "aborted"
    assert status["candidate"] not in releases

    client.deploy(f"models:/price/{register(SimpleImputer(), rate=12)}")
    run("mlflow-triton", "rollout", "watch", "price", "-t", "triton:/local")  # it exits with 0 after a promotion

    assert caller.is_alive()
    done.set()
    caller.join()
    print(f"{len(releases):,} requests were answered, and none failed.")
    for version in mlflow.MlflowClient().search_model_versions("name = 'price'"):
        print(version.version, mlflow.MlflowClient().get_model_version("price", version.version).tags)
