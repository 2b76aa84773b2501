"""Settings come from the environment once, unless they are passed."""

import pickle

import pytest

from mlflow_triton import Settings, TritonPlugin
from mlflow_triton.errors import InvalidInput

pytestmark = pytest.mark.core


@pytest.mark.parametrize(
    ("variable", "text", "field", "value"),
    [
        ("TRITON_URL", " host:1 ", "url", "host:1"),
        ("TRITON_URL", "", "url", "localhost:8000"),
        ("TRITON_TIMEOUT", "2.5", "timeout", 2.5),
        ("TRITON_SHARED_MEMORY", "OFF", "shared_memory", False),
        ("TRITON_CONTROL_MODE", "Poll", "control_mode", "poll"),
        ("TRITON_HEADERS", "a=1, b=x=y", "headers", {"a": "1", "b": "x=y"}),
        ("TRITON_HEADERS", '{"a": "1,2"}', "headers", {"a": "1,2"}),
        ("TRITON_PASSWORD", " spaces count ", "password", " spaces count "),
        ("MLFLOW_TRITON_USER", "release-bot", "user", "release-bot"),
    ],
)
def test_a_variable_sets_its_field(monkeypatch, variable, text, field, value):
    monkeypatch.setenv(variable, text)
    assert getattr(Settings(), field) == value


def test_a_header_that_is_true_in_json_does_not_become_a_number(monkeypatch):
    monkeypatch.setenv("TRITON_HEADERS", '{"a": true}')
    assert Settings().headers["a"] is True


def test_a_client_reads_its_variables_once(monkeypatch):
    monkeypatch.setenv("TRITON_TOKEN", "first")
    client = TritonPlugin()
    monkeypatch.setenv("TRITON_TOKEN", "second")
    assert client.settings.token == "first"


def test_a_passed_setting_leaves_the_other_variables_in_force(monkeypatch):
    monkeypatch.setenv("TRITON_TIMEOUT", "7")
    assert Settings(token="mine").timeout == 7


@pytest.mark.parametrize(
    ("variable", "field", "passed"),
    [
        ("TRITON_TOKEN", "token", {"username": "me"}),
        ("TRITON_TOKEN", "token", {"headers": {"Authorization": "Bearer mine"}}),
        ("TRITON_TOKEN", "token", {"url": "me:mine@staging"}),
        ("TRITON_HEADERS", "headers", {"token": "mine"}),
        ("TRITON_CLIENT_KEY", "client_key", {"client_cert": "mine.pem"}),
        ("TRITON_AWS_SESSION_TOKEN", "aws_session_token", {"aws_access_key_id": "mine"}),
    ],
)
def test_a_passed_login_takes_no_part_of_the_environments(monkeypatch, variable, field, passed):
    monkeypatch.setenv(variable, "key=theirs")
    assert getattr(Settings(**passed), field) == Settings.model_fields[field].default


def test_the_repository_may_be_a_path(tmp_path):
    assert Settings(model_repo=tmp_path).model_repo == str(tmp_path)


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("TRITON_TIMEOUT", "soon")
    with pytest.raises(InvalidInput, match="TRITON_TIMEOUT is not valid.*'soon'"):
        TritonPlugin()


def test_an_unknown_setting_names_the_nearest():
    with pytest.raises(InvalidInput, match="The nearest is 'token'"):
        Settings(tokn="x")


@pytest.mark.parametrize("field", ["url", "token", "password", "aws_secret_access_key", "webhook_secret"])
def test_a_secret_is_not_shown(field):
    assert "hunter2" not in repr(Settings(**{field: "hunter2"}))


def test_a_bad_secret_is_not_shown():
    with pytest.raises(InvalidInput) as caught:
        Settings(token=["hunter2"])
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "make",
    [TritonPlugin, lambda: TritonPlugin("triton", Settings(timeout=5)), lambda: Settings(timeout=5)],
    ids=["a client", "a client with settings", "settings"],
)
def test_a_pickle_holds_no_credential_from_the_environment(monkeypatch, make):
    for variable in ("TRITON_TOKEN", "TRITON_HEADERS", "TRITON_AWS_SECRET_ACCESS_KEY", "MLFLOW_TRITON_WEBHOOK_SECRET"):
        monkeypatch.setenv(variable, "key=hunter2")
    copy = pickle.loads(pickle.dumps(make()))
    assert b"hunter2" not in pickle.dumps(copy)


@pytest.mark.parametrize("target", ["triton://127.0.0.1:8000", "triton:/local"])
def test_a_pickle_holds_no_password_of_another_server(monkeypatch, target):
    monkeypatch.setenv("TRITON_URL", "me:hunter2@other:8000")
    assert b"hunter2" not in pickle.dumps(TritonPlugin(target))


def test_a_pickled_client_takes_the_credentials_of_its_new_environment(monkeypatch):
    pickled = pickle.dumps(TritonPlugin())
    monkeypatch.setenv("TRITON_TOKEN", "there")
    assert pickle.loads(pickled).settings.token == "there"


def test_a_pickled_client_keeps_its_server(monkeypatch):
    monkeypatch.setenv("TRITON_URL", "first:8000")
    pickled = pickle.dumps(TritonPlugin())
    monkeypatch.setenv("TRITON_URL", "second:8000")
    assert pickle.loads(pickled).portable_target() == "triton://first:8000"


def test_a_pickled_client_keeps_settings_that_were_passed():
    settings = Settings(token="mine")
    assert pickle.loads(pickle.dumps(TritonPlugin("triton", settings))).settings.model_dump() == settings.model_dump()
