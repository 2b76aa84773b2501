"""The names in the request log's files, on which the writer and a client agree. docs/monitoring.md has the format."""

FORMAT = 1
METADATA = b"mlflow_triton"
"""The key in a file's metadata of a JSON object: "format", "sample", and in "inputs" the columns' own names."""

DEPLOYMENT = "deployment"
DAY = "day"
OUTCOME = "outcome"
INPUTS_JSON = "inputs_json"
OUTPUTS_JSON = "outputs_json"
