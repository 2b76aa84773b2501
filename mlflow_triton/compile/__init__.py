"""The converter of `compile=onnx`. It runs on the client, under the model's own Python (3.9 or later)."""
