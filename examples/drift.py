"""Log a deployment's requests, and show in a plot how its inputs have drifted from the training data."""

from pathlib import Path

import matplotlib.pyplot as plt
import mlflow
import pandas as pd
from _sandbox import sandbox
from mlflow.deployments import get_deploy_client
from scipy.stats import ks_2samp
from sklearn.datasets import load_breast_cancer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

PLOT = Path("build/drift.png")
FEATURES = ["mean radius", "mean texture", "mean smoothness", "mean symmetry"]

cells, diagnoses = load_breast_cancer(return_X_y=True, as_frame=True)
training, later, labels, _ = train_test_split(cells[FEATURES], diagnoses, test_size=0.5, random_state=0)
later["mean radius"] *= 1.25  # as if a new scanner measured otherwise

with sandbox() as folder, get_deploy_client("triton:/local") as client:
    model = LogisticRegression(max_iter=1000).fit(training, labels)
    logged = mlflow.sklearn.log_model(model, name="model", input_example=training[:2])
    client.deploy(logged.model_uri, "cells", config={"log_requests": folder / "requests"})
    for start in range(0, len(later), 5):
        client.predict("cells", later[start : start + 5])
    client.delete_deployment("cells")  # an unload writes the log at once; otherwise that takes up to 30 s
    served = pd.read_parquet(folder / "requests/deployment=cells", filters=[("outcome", "==", "ok")])

drifted = []
figure, panels = plt.subplots(1, len(FEATURES), figsize=(13, 3.2), layout="constrained")
for panel, feature in zip(panels, FEATURES):
    p_value = ks_2samp(training[feature], served[feature]).pvalue  # the Kolmogorov-Smirnov test
    if p_value < 0.01:
        drifted.append(feature)
    panel.hist([training[feature], served[feature]], 15, density=True, label=["training", "served"])
    panel.set_title(f"{feature}: p = {p_value:.2g}", color="firebrick" if feature in drifted else "black")
panels[0].legend()
PLOT.parent.mkdir(exist_ok=True)
figure.savefig(PLOT)
print(f"The log has {len(served)} rows. Drifted: {', '.join(drifted)}. The plot is {PLOT}.")
assert drifted == ["mean radius"]
