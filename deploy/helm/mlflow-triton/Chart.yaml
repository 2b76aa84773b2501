apiVersion: v2
name: mlflow-triton
description: NVIDIA's Triton Inference Server, serving the models of an MLflow registry
type: application
version: 1.1.0
appVersion: 1.1.0
kubeVersion: ">=1.25.0-0"
keywords: [mlflow, triton, inference]
