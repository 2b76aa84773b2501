"""The writer of the request log. It runs in the model's environment, with pandas and pyarrow and without the model."""
