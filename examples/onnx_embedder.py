"""An ONNX sentence embedder. Needs: pip install onnxruntime tokenizers huggingface_hub"""

import mlflow
import numpy as np
import onnx
from _sandbox import run, sandbox
from huggingface_hub import hf_hub_download
from mlflow.deployments import get_deploy_client
from tokenizers import Tokenizer

HUB_MODEL = "Xenova/all-MiniLM-L6-v2"
sentences = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose again."]

tokenizer = Tokenizer.from_file(hf_hub_download(HUB_MODEL, "tokenizer.json"))
tokenizer.enable_padding()
encoded = tokenizer.encode_batch(sentences)
inputs = {
    "input_ids": np.array([each.ids for each in encoded]),
    "attention_mask": np.array([each.attention_mask for each in encoded]),
    "token_type_ids": np.array([each.type_ids for each in encoded]),
}

with sandbox():
    graph = onnx.load(hf_hub_download(HUB_MODEL, "onnx/model.onnx"))
    mlflow.onnx.log_model(graph, name="model", pip_requirements=["onnxruntime"], registered_model_name="embedder")
    run("mlflow", "deployments", "create", "-t", "triton:/local", "--name", "embedder", "-m", "models:/embedder/1")

    tokens = get_deploy_client("triton:/local").predict("embedder", inputs)["outputs"]["last_hidden_state"]
    local = mlflow.pyfunc.load_model("models:/embedder/1").predict(inputs)["last_hidden_state"]
    np.testing.assert_allclose(tokens, local, atol=1e-5)
    print(f"Triton's embeddings differ from the local ones by at most {np.abs(tokens - local).max()}.")

    vectors = (tokens * inputs["attention_mask"][..., None]).sum(axis=1)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    for sentence, similarity in zip(sentences, vectors @ vectors[0]):
        print(f"{similarity:5.2f}  {sentence}")
    run("mlflow", "deployments", "delete", "-t", "triton:/local", "--name", "embedder")
