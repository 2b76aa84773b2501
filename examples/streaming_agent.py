"""An agent that streams to OpenAI's client. Needs: pip install transformers torch openai"""

import socket
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import huggingface_hub
import mlflow
import openai
from _sandbox import run, sandbox

with sandbox(), tempfile.TemporaryDirectory() as weights:
    huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
        ignore_patterns=["*/*"],
        local_dir=weights,  # MLflow refuses the links in Hugging Face's cache
    )
    logged = mlflow.pyfunc.log_model(
        name="agent",
        python_model=str(Path(__file__).with_name("_smol_agent.py")),
        artifacts={"weights": weights},
        model_config={"max_new_tokens": 8},
        pip_requirements=[f"{name}=={version(name).partition('+')[0]}" for name in ("transformers", "torch")],
    )
    # One call at a time, since this model computes. The default suits an agent that waits for a remote service.
    options = ["-C", "concurrency=1", "-C", 'model_config={"max_new_tokens": 40}']
    run("mlflow-triton", "deploy", logged.model_uri, "--name", "smol", "-t", "triton:/local", *options)

    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [Path(sys.executable).with_name("mlflow-triton"), "gateway", "-t", "triton:/local", "--listen", address]
    with subprocess.Popen(command) as gateway:
        try:
            client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=12)  # while it starts
            print("The gateway has", [model.id for model in client.models.list()])
            start = time.monotonic()
            for event in client.responses.create(model="smol", input="What is the capital of France?", stream=True):
                if event.type == "response.output_text.delta":
                    print(f"{time.monotonic() - start:5.2f} s {event.delta!r}", flush=True)
            assert "Paris" in event.response.output_text
        finally:
            gateway.terminate()

    run("mlflow-triton", "delete", "smol", "-t", "triton:/local")
    (trace,) = mlflow.search_traces(filter_string="tags.`mlflow_triton.deployment` = 'smol'", return_type="list")
    print(f"Its trace is {trace.info.trace_id}, of the release {trace.info.tags['mlflow_triton.release']}.")
