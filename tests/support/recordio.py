"""Writing RecordIO files."""

import struct

from mlflow_triton.files import recordio

WHOLE, FIRST, MIDDLE, LAST = range(4)


def framed(*payloads):
    """A payload that holds the magic number is stored in parts."""
    content = b""
    for payload in payloads:
        parts = payload.split(recordio.MAGIC)
        flags = [WHOLE] if len(parts) == 1 else [FIRST, *[MIDDLE] * (len(parts) - 2), LAST]
        for flag, part in zip(flags, parts):
            content += recordio.MAGIC + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
    return content


def protobuf_record(**tensor):
    """SageMaker's record of one tensor, such as `float32={"values": [1]}`."""
    return recordio.record_class()(features=[{"key": "values", "value": tensor}]).SerializeToString()
