"""The names and numbers on which a client and a release agree."""

FORMAT = 1
"""Version of a release's manifest.json and of the encoding."""

PACKAGE = "mlflow_triton_runtime"
"""The name of this package inside a release, which holds it as a zip file."""

REQUEST = "mlflow_request"
RESPONSE = "mlflow_response"
ROWS = "mlflow_rows"
RELEASE = "mlflow_release"

PROBE = b'{"health":true}'
"""The REQUEST that asks how a release is. The host answers it, and the model never sees it."""
ASKS_ENVIRONMENT = b'{"environment":true}'
"""Another, which asks for the identity and the lock of the environment that the host has built."""
READY = "READY"
RESTARTING = "RESTARTING"
DEGRADED = "DEGRADED"
UNAVAILABLE = "UNAVAILABLE"
CANNOT_START = "The model's worker cannot start."
"""How the refusal of a request then starts."""

REQUEST_ID = "mlflow_request_id"
"""A streamer's second input."""
MLFLOW_CODE = "MLflow's error code: "
"""How the last line of an error starts, if the model has raised an MlflowException."""

COLUMNS_KEY = "mlflow_columns"
"""The request parameter with which our client says which columns it has put into ROWS."""

BY_COLUMNS = "mlflow_by_columns"
"""Another, with which it says that the bytes are in column-major order, as they lie in a frame."""

LOAD_MARK = "mlflow_triton_load"
"""The parameter of a config that is new at each load that we ask for."""
AT_START = "start-"
"""How it begins if the load is that of a server that is starting."""
SIGNATURE = "mlflow_signature"
"""The parameter that holds the model's signature."""

ENGINE_GRAPH = "model.onnx"
ENGINE_SAMPLES = "samples"
"""The files of a release's engines: the converted model, and the rows that it was compared on."""
MODEL_ITSELF = "the model itself"
"""The name of the engine that is none."""

TRACKING_URI = "MLFLOW_TRACKING_URI"
TRACKING_CREDENTIALS = frozenset(
    f"MLFLOW_TRACKING_{each}" for each in ("TOKEN", "USERNAME", "PASSWORD", "CLIENT_CERT_PATH")
)

PLAIN_TYPES = frozenset({str, int, float, bool, type(None)})
"""Those that JSON holds as they are."""

CANNOT_BATCH = "The model cannot be batched"
"""A failed load starts with these words if, and only if, our check found that the model must not be batched."""

ROWS_INTERACT = "its rows are not independent"
"""The reason that follows them. Clients of version 1.0 look for it."""
