"""Code that is copied into each pyfunc release and runs on the server.

It runs under other Pythons, without the rest of this package, so its imports are relative. The side
that runs inside Triton (model, supervisor, environments, interpreters, wire, codec) needs only NumPy.
"""

FORMAT = 1
"""Version of a release's manifest.json and of the encoding."""

PACKAGE = "mlflow_triton_runtime"
"""The name of this package inside a release."""

REQUEST = "mlflow_request"
RESPONSE = "mlflow_response"

PLAIN_TYPES = frozenset({str, int, float, bool, type(None)})
"""Those that JSON holds as they are."""

CANNOT_BATCH = "The model cannot be batched"
"""A failed load starts with these words if, and only if, our check found that the model must not be batched."""

ROWS_INTERACT = "its rows are not independent"
"""The reason that follows them. Clients of version 1.0 look for it."""


class BadInput(ValueError):
    """The request is at fault, not the model."""
