"""The one table of MLflow's column types. It is in the runtime because a worker needs it too."""

NUMBER_DTYPES = {"integer": "int32", "long": "int64", "float": "float32", "double": "float64"}
"""The NumPy type of each numeric column type."""

COLUMN_DTYPES = {"boolean": "bool", **NUMBER_DTYPES, "string": "object", "binary": "object", "datetime": "object"}
"""The NumPy type in which each scalar column type travels as a tensor."""

NESTED_TYPES = ("array", "object", "map", "any")
