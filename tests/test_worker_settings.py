"""The options env_vars, secrets and model_config."""

import json
import traceback

import pandas as pd
import pytest
from support.models import THIS_PYTHON, save_pyfunc
from support.servers import Triton, eventually

from mlflow_triton.errors import InvalidInput, LoadFailed, ModelFailed

pytestmark = pytest.mark.core

FROM_FILE = 'first-line/of+a"k é\nsecond-line-of-a-key'
FROM_VARIABLE = "a-servers-own-valué"
LOAD = """
if os.environ.get("FAILS_AT_LOAD"):
    raise RuntimeError(f"bad login {os.environ['KEY']}")
"""
BODY = """
if model_input == "leak":
    from urllib.parse import quote, urlencode
    print("using", os.environ["KEY"], dict(os.environ)["TOKEN"])
    print(quote(os.environ["KEY"]), urlencode({"key": os.environ["KEY"]}), os.environ["KEY"].encode())
    raise RuntimeError(f"bad login {os.environ['KEY']!r}" + "." * 7925 + os.environ["TOKEN"])
return {name: os.environ.get(name) for name in ("MODE", "LIST", "KEY", "TOKEN")}, context.model_config
"""


def has_a_secret(text):
    return any(part in text for part in ("first-line", "second-line", FROM_VARIABLE[:8]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("settings")


@pytest.fixture(scope="module")
def server(folder):
    with Triton(folder / "repository", env={"SERVERS_TOKEN": FROM_VARIABLE}) as server:
        yield server


@pytest.fixture(scope="module")
def model(folder):
    return save_pyfunc(folder, BODY, load=LOAD, model_config={"temperature": 1.0, "style": "plain"})


@pytest.fixture(scope="module")
def client(server, model, folder):
    (folder / "clé").write_text(f"{FROM_FILE}\n")
    options = {
        "env_vars": "MODE=fast,LIST=a,ü",
        "secrets": f"KEY=file:{folder}/clé,TOKEN=env:SERVERS_TOKEN",
        "model_config": '{"temperature": 0.2}',
        "log_requests": folder / "log",
    }
    client = server.client()
    client.create_deployment("m", model, config={**THIS_PYTHON, **options})
    return client


def test_the_model_gets_its_variables_and_its_config(client):
    variables, config = client.predict("m", "show")["predictions"]
    assert variables == {"MODE": "fast", "LIST": "a,ü", "KEY": FROM_FILE, "TOKEN": FROM_VARIABLE}
    assert config == {"temperature": 0.2, "style": "plain"}


def test_a_secret_reaches_no_error_no_log_and_no_file(client, server):
    with pytest.raises(ModelFailed, match=r"bad login '\*\*\*'") as caught:
        client.predict("m", "leak", request_id="leak")
    assert not has_a_secret(caught.value.message)
    eventually(lambda: "request 'leak'" in server.log.read_text())
    assert not has_a_secret(server.log.read_text())
    assert not any(has_a_secret(path.read_text("latin-1")) for path in server.repository.rglob("*") if path.is_file())
    assert not has_a_secret(json.dumps(client.get_deployment("m")))


def test_a_variable_that_is_named_like_a_secret_gets_a_warning(client, model, caplog):
    variables = {"OPENAI_API_KEY": "a-value", "MAX_TOKENS": 5}
    client.create_deployment("unsaved", model, config={**THIS_PYTHON, "env_vars": variables, "dry_run": True})
    (warning,) = [each.message for each in caplog.records if "stored in the repository" in each.message]
    assert warning.startswith("The value of OPENAI_API_KEY is")


def test_a_key_that_the_model_lacks_is_refused(client):
    with pytest.raises(InvalidInput, match="Unknown key of model_config 'temprature'. The nearest is 'temperature'"):
        client.update_deployment("m", config={"model_config": {"temprature": 0}})


@pytest.mark.slow
def test_a_load_that_fails_shows_no_secret(client, server):
    with pytest.raises(LoadFailed, match=r"bad login \*\*\*") as caught:
        client.update_deployment("m", config={"env_vars": {"FAILS_AT_LOAD": 1}})
    assert not has_a_secret("".join(traceback.format_exception(caught.value)))
    assert not has_a_secret(json.dumps(client.deployment_history("m")) + server.log.read_text())


@pytest.mark.slow
def test_an_update_keeps_the_options_and_reads_the_secrets_again(client, folder):
    (folder / "clé").write_text("rotated")
    client.update_deployment("m", config={"env_vars": ""})
    variables, config = client.predict("m", "show")["predictions"]
    assert variables == {"MODE": None, "LIST": None, "KEY": "rotated", "TOKEN": FROM_VARIABLE}
    assert config["temperature"] == 0.2
    client.delete_deployment("m")
    logged = pd.concat(map(pd.read_parquet, (folder / "log").rglob("*.parquet")))
    assert not has_a_secret(" ".join(logged["error"].dropna()))
