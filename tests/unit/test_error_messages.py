"""Messages hold no secret, no terminal escape and, where asked, no traceback."""

import traceback

import pytest
from support.servers import free_port

from mlflow_triton import Settings, sources
from mlflow_triton.deployments import TritonPlugin
from mlflow_triton.errors import InvalidInput, NotFound, TritonError, without_traceback
from mlflow_triton.runtime.errors import with_traceback
from mlflow_triton.transports.addresses import parse_target

pytestmark = pytest.mark.core


@pytest.mark.parametrize("address", ["ftp://host", "host:port", "a b:80", "vertex://projects/p", "me:hunter2@host:x"])
def test_bad_addresses(address):
    with pytest.raises(InvalidInput, match="^(?!.*hunter2).*is not a server address"):
        TritonPlugin(f"triton://{address}")


@pytest.mark.parametrize(
    "target",
    [
        "triton://me:hun,ter@host",
        "triton://me:4711,ter@host:8000",
        "triton://me:hun@x,ter@host",
        "triton://me:hun,ter:x@host",
        "triton://me:4711/ter@host",
        "triton://me:4711?ter@host",
        "triton://me:hun#ter@host",
        "triton:me:hunter@host",
    ],
)
def test_no_part_of_a_password_reaches_an_error(target):
    with pytest.raises(InvalidInput, match="^'host(:8000)?' is not a"):
        TritonPlugin(target)


@pytest.mark.parametrize(
    "uri",
    [
        "abfss://models@account.dfs.core.windows.net/m",
        "wasbs://models@account.blob.core.windows.net/m",
        "models://scope:key@databricks/m/3",
        "runs://profile@databricks/1234/model",
        "sftp://me@host/m",
        "http://host:5000/models/m@champion",
    ],
)
def test_a_uri_without_a_secret_is_stored_whole(uri):
    assert sources.public(uri) == uri


@pytest.mark.parametrize("password", ["hunter2", "hunter2?x", "hunter2/x", "hunter2#x"])
def test_a_uri_is_stored_without_its_password_and_its_query(password):
    assert sources.public(f"sftp://me:{password}@host/m?code=1") == "sftp://***@host/m"


@pytest.mark.parametrize("password", ["hunter2?x", "4711/hunter2", "my hunter2", "x@hunter2"])
def test_no_part_of_the_tracking_servers_password_reaches_an_error(monkeypatch, password):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"misspelt://me:{password}@127.0.0.1/db")
    with pytest.raises(TritonError, match="unsupported URI.*MLFLOW_TRACKING_URI") as caught:
        sources.pin("models:/m@a")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:hunter2@host/m", "sftp://***@host/m"),
        ("at https://hunter2@host/m.", "at https://***@host/m."),
        ("jdbc:sqlserver://h;password=hunter2;a=b", "jdbc:sqlserver://h;password=***;a=b"),
        ("https://h/#access_token=hunter2", "https://h/#access_token=***"),
        ("ftp://me:hun/ter2@host/m", "ftp://***@host/m"),
        ("https://host/m?sv=1&sig=hunter2&X-Amz-Signature=hunter2", "https://host/m?sv=1&sig=***&X-Amz-Signature=***"),
        ("a\x1b]0;title\x07\x9b2J\rb\r\n\tc", "a\\x1b]0;title\\x07\\x9b2J\\rb\n\tc"),
    ],
)
def test_an_error_holds_no_secret_and_no_terminal_escape(text, shown):
    assert TritonError(text).message == shown


@pytest.mark.parametrize("addresses", ["tok@a:8000,tok@b:8000", "a:8000,me:pw@b:8000", "a:8000/@team,b:8000/@team"])
def test_an_at_sign_that_is_no_password_is_taken(addresses):
    assert [each.host for each in parse_target(f"triton://{addresses}", "")] == ["a", "b"]


@pytest.mark.parametrize("target", ["triton:/prod:8000", "triton://prod:8000"])
def test_the_target_that_other_processes_get_names_the_same_server(target):
    assert TritonPlugin(target).portable_target() == "triton://prod:8000"


def test_an_unforeseen_error_names_the_method_that_was_called():
    class Table:
        def to_pandas(self):
            raise ZeroDivisionError

    with pytest.raises(TritonError, match="^predict failed: ZeroDivisionError"):
        TritonPlugin(f"triton://127.0.0.1:{free_port()}").predict("m", Table())


def test_a_sequence_over_replicas_without_metadata_looks_for_its_model(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    client = TritonPlugin("triton://sagemaker://a,sagemaker://b")
    with pytest.raises(NotFound, match="There is no model at"):
        client.sequence("m", model_uri=str(tmp_path / "missing"))


def test_a_quoted_traceback_is_cut_to_its_exceptions():
    try:
        try:
            {}["x"]
        except KeyError as cause:
            raise ValueError("no column x") from cause
    except ValueError:
        quoted = traceback.format_exc()
    said = without_traceback(f"It did not load. {quoted}\nAt:\n  model.py(3): initialize\n\nFix it.")
    assert said == "It did not load. KeyError: 'x'\nValueError: no column x\nFix it."


@pytest.mark.parametrize("depth", [1, 200])
def test_a_workers_error_is_cut_to_one_line_however_deep_it_was(depth):
    def even(left):
        return odd(left - 1) if left else int("x")

    def odd(left):  # two functions, since Python folds the frames of one that calls itself
        return even(left)

    with pytest.raises(ValueError) as caught:
        even(depth)
    assert without_traceback(with_traceback(caught.value).strip()) == f"ValueError: {caught.value}"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda: TritonPlugin(Settings()), "Give a target and then Settings"),
        (lambda: TritonPlugin("triton", {"url": "127.0.0.1:1"}), "Give a target and then Settings"),
        (lambda: TritonPlugin("triton://127.0.0.1:1").deploy("iris", "models:/iris/1"), "URI comes first"),
        (lambda: TritonPlugin("triton://127.0.0.1:1").deploy("m", dry_run=True), "options go in config"),
        (lambda: TritonPlugin("triton://127.0.0.1:1").deploy(uri="m"), "takes model_uri, name, flavor, config"),
    ],
)
def test_a_misplaced_argument_is_told_its_place(call, said):
    with pytest.raises(InvalidInput, match=said):
        call()
