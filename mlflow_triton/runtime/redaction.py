"""Making text fit for an error, a log or a record: no secrets, nothing that a terminal obeys, a bounded length."""

from __future__ import annotations

import os
import re

# A password can hold a "/" that was not escaped, but "host:5000/path@alias" is no login.
_LOGIN = re.compile(r"(?<![\w+.-])([\w+.-]*)://([^/\s]*|[^/\s:@]+:(?![0-9]*/)[^\s@]{1,256})@")
_SIGNED = re.compile(r"(?i)([?&;#][\w-]{0,40}(?:sig|signature|token|key|secret|password|pwd)=)[^&;\s'\"]+")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Before the "@", these name an Azure container or a Databricks profile.
_NO_LOGIN = ("abfs", "abfss", "wasb", "wasbs", "models", "runs", "dbfs")
# A user's name alone is no secret here. Elsewhere, it can be a token.
_USER_NAME = ("sftp", "ftp", "ssh", "git+ssh", "hdfs")
HIDDEN = "***"


def redact(text: str) -> str:
    """The text without the passwords, tokens and signatures of the URLs in it."""
    # A database's password may hold any character, so no pattern finds it. MLflow's setters set these variables too.
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        login = os.environ.get(variable, "").partition("://")[2].rpartition("@")[0]
        if ":" in login:
            text = text.replace(f"://{login}@", f"://{HIDDEN}@")
    return _SIGNED.sub(rf"\1{HIDDEN}", _LOGIN.sub(_without_login, text))


def _without_login(found: re.Match[str]) -> str:
    scheme = found[1].lower()
    has_password = ":" in found[2]
    if scheme in _NO_LOGIN or (scheme in _USER_NAME and not has_password):
        return found[0]
    return f"{found[1]}://{HIDDEN}@"


def printable(text: str) -> str:
    """The text with each control character spelt out, apart from tabs and line ends."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def without_middle(text: str, limit: int) -> str:
    """The text, cut down to `limit` characters."""
    if len(text) <= limit:
        return text
    kept = limit - len("...")
    head = kept // 2
    tail = kept - head
    return f"{text[:head]}...{text[-tail:]}"
