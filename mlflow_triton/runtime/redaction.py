"""Keeping secrets out of errors, logs and records."""

import re

_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")


def redact(text: str) -> str:
    return _CREDENTIALS.sub("***@", text)
