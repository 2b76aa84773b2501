"""The curl line with which `mlflow-triton deploy` ends."""

from __future__ import annotations

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import settings
from ..inference.spec import ModelSpec
from ..session import Session
from ..settings import Settings
from ..transports.addresses import Address
from . import example_requests
from .base import explain
from .example_requests import Body

MAX_INLINE_CHARS = 3000
_PRINT_HEADERS = 'from mlflow_triton import Settings; [print(*each, sep=": ") for each in Settings().headers.items()]'


@dataclass(frozen=True)
class Usage:
    """How to call a model: some sentences, and then a line for the shell if there is one."""

    text: str
    curl: str | None = None

    def __str__(self) -> str:
        return f"{self.text}\n\n{self.curl}" if self.curl else self.text


def how_to_call(session: Session, name: str, example: Any) -> Usage:
    """It sends the model no request, and it never raises: the deployment has succeeded by now."""
    try:
        addresses = [replica.address for replica in session.server().replicas]
        address = next((each for each in addresses if each.scheme in ("http", "https")), None)
        if address is None:
            return Usage(
                f"{addresses[0]} is not Triton's HTTP port, so there is no curl line. Call the model with:\n\n"
                f"mlflow-triton predict {shlex.quote(name)} FILE -t {shlex.quote(f'triton://{addresses[0]}')}"
            )
        return _over_http(session.predictor(name).describe(), example, address, session.settings)
    except Exception as error:
        return Usage(f"No curl line could be made for it: {explain(error)}")


def _over_http(model: ModelSpec, example: Any, address: Address, access: Settings) -> Usage:
    url = f"{address}/v2/models/{model.name}"
    sentence, body = _request(model, example)
    sentences = [sentence]
    words = ["curl", shlex.quote(f"{url}/infer" if body else url), *_access_words(address, access)]
    if address.login and not access.token:
        sentences.insert(0, "Set TRITON_USERNAME and TRITON_PASSWORD to the login in the server's address.")
    if body and body.has_binary_reply:
        sentences.insert(0, "Triton gives 16-bit floats only as bytes, so the reply goes to a file.")
        words += ["--output", shlex.quote(f"{model.name}.reply")]
    if body:
        words += _body_words(model.name, body)
    return Usage(" ".join(sentences), " ".join(words))


def _request(model: ModelSpec, example: Any) -> tuple[str, Body | None]:
    """The sentence that introduces the line, and the request. Without one, the line asks for the model's metadata."""
    if model.config.get("model_transaction_policy", {}).get("decoupled"):
        return "It streams its replies, which needs a gRPC client. This shows what it takes:", None
    lack = "It has no input example"
    if example is not None:
        try:
            return "Call it with its input example:", example_requests.from_example(model, example)
        except ValueError:  # possible with check_example=false
            lack = "Its input example does not fit it"
    body = example_requests.made_up(model)
    if body is None:
        return f"{lack} and no signature, so there is no request to show. This shows that it is served:", None
    return f"{lack}, so the values in this request are made up:", body


def _access_words(address: Address, access: Settings) -> list[str]:
    """The shell reads each secret from its variable, so that none is printed."""
    words = []
    if access.token:
        words += ["-H", '"Authorization: Bearer $TRITON_TOKEN"']
    elif access.username or address.login:
        words += ["-u", '"$TRITON_USERNAME:$TRITON_PASSWORD"']
    if access.headers:
        words += ["-H", f"@<({shlex.join([sys.executable, '-c', _PRINT_HEADERS])})"]
    if address.scheme == "https":
        for flag, path in (("--cacert", access.ca_cert), ("--cert", access.client_cert), ("--key", access.client_key)):
            if path:
                words += [flag, shlex.quote(str(path))]
    return words


def _body_words(name: str, body: Body) -> list[str]:
    if body.buffers:
        headers = ["-H", "Content-Type: application/octet-stream"]
        headers += ["-H", f"Inference-Header-Content-Length: {len(body.json.encode())}"]
        data = ["--data-binary", f"@{_saved(f'{name}.bin', body)}"]
    else:
        headers = ["-H", "Content-Type: application/json"]
        data = ["-d", body.json if len(body.json) <= MAX_INLINE_CHARS else f"@{_saved(f'{name}.json', body)}"]
    return [shlex.quote(word) for word in headers + data]


def _saved(file_name: str, body: Body) -> Path:
    folder = settings.cache() / "requests"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # an example can be someone's real data
    path = folder / file_name
    path.write_bytes(body.json.encode() + body.buffers)
    return path
