"""Train a scikit-learn pipeline, register it, deploy it, and compare its answers with the local ones."""

import mlflow
import numpy as np
import sklearn
from _sandbox import sandbox
from mlflow.deployments import get_deploy_client
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

data = load_breast_cancer(as_frame=True)
train, test, train_labels, _ = train_test_split(data.data, data.target_names[data.target], random_state=0)
pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(train, train_labels)

with sandbox(), get_deploy_client("triton:/local") as client:
    mlflow.sklearn.log_model(
        pipeline,
        name="model",
        input_example=train[:5],
        registered_model_name="tumours",
        pip_requirements=[f"scikit-learn=={sklearn.__version__}", "skops"],  # which is quicker than inferring them
    )
    mlflow.MlflowClient().set_registered_model_alias("tumours", "champion", "1")
    uri = "models:/tumours@champion"

    client.deploy(uri)  # in a shell: mlflow-triton deploy models:/tumours@champion -t triton:/local
    served = client.predict("tumours", test)["predictions"]

    np.testing.assert_array_equal(served, mlflow.pyfunc.load_model(uri).predict(test), strict=True)
    print(f"All {len(served)} answers from Triton equal the local model's: {served[:4]} ...")
