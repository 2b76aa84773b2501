"""The parts of `compile=onnx`. They run on the client, in the model's environment, and are in no release."""


class Refused(Exception):
    """Why a model cannot be compiled, in words for its user."""
