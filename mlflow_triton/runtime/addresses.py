"""S3 addresses, in the form that Triton takes."""

from __future__ import annotations

import re

S3_ADDRESS = re.compile(
    r"s3://(?:(?P<scheme>https?://)?(?P<host>[^/:@]+:[0-9]+)/)?(?P<bucket>[\w.-]+)(?:/(?P<prefix>.*))?"
)


def s3_endpoint(address: re.Match[str]) -> str | None:
    """The URL of the S3 server, if the address names one."""
    return address["host"] and f"{address['scheme'] or 'http://'}{address['host']}"
