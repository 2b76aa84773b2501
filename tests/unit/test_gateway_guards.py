"""The gateway's guards whose edges a running gateway would take too long to show."""

import asyncio

import pytest
from starlette.requests import Request
from support.servers import free_port

from mlflow_triton import errors
from mlflow_triton.gateway import bodies, deployments, refusals, sizes
from mlflow_triton.session import Session
from mlflow_triton.settings import Settings


@pytest.mark.parametrize(
    ("raised", "told"),
    [
        ("path:/srv/a is gone", "path:<path> is gone"),
        ("no /weights.bin", "no <path>"),
        ("PATH=/a/b:/srv/x", "PATH=<path>:<path>"),
        ("cannot open '/srv/my models/a'", "cannot open '<path>'"),
        ("at file:///srv/a", "at <path>"),
        *[(same, same) for same in ("see https://example.org/a/b", "1/2 or 3 / 4", "no </think>", "call /v1/models")],
    ],
)
def test_paths_are_kept_from_callers(raised, told):
    assert refusals.of(errors.ModelFailed(raised), "id").message == told


def test_a_body_that_stalls_is_given_up():
    request = Request({"type": "http", "headers": []}, lambda: asyncio.sleep(3600))
    with pytest.raises(refusals.Refusal) as caught:
        asyncio.run(bodies.read(request, 100, timeout_s=0.01))
    assert caught.value.status == 408


def test_the_commas_of_a_quoted_text_are_no_columns():
    text, rows = b"," * 100_000, b"\r\n1" * 100_000
    sizes.check_csv(b'x\r\n"' + text + b'"' + rows)
    with pytest.raises(errors.TooLarge):
        sizes.check_csv(b'x\r\nnot at the start"' + text + b'"' + rows)


def test_names_are_not_kept_while_triton_is_down():
    session = Session(f"triton://127.0.0.1:{free_port()}", Settings(timeout=0.2))
    with pytest.raises(errors.TritonError):
        deployments.call(session, "made-up", print)
    assert not session._predictors
