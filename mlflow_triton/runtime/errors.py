"""The error for bad data. MLflow's exceptions do not exist inside Triton, so it is a plain ValueError."""


class DataError(ValueError):
    """A value, a record or a file cannot be read, or does not fit the model. Users get it as InvalidInput."""
