"""How the options env_vars, secrets and model_config may be written."""

import traceback

import pytest

from mlflow_triton import options
from mlflow_triton.errors import InvalidInput
from mlflow_triton.sync import file as sync_file


@pytest.mark.parametrize(
    "given",
    ["A=1,B=x,y=,C=", " A = 1, B=x,y= , C=", '{"A": 1, "B": "x", "y": "", "C": ""}', ["A=1", "B=x", "y=", "C="]],
)
def test_the_forms_of_env_vars(given):
    assert options.parse({"env_vars": given}).env_vars == {"A": "1", "B": "x", "y": "", "C": ""}


def test_a_value_may_have_commas():
    assert options.parse({"env_vars": "DEVICES=0,1,MODE=a"}).env_vars == {"DEVICES": "0,1", "MODE": "a"}


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("secrets", "KEY=hunter2", "Never give the value itself"),
        ("secrets", "hunter2", "write NAME=file:/path"),
        ("secrets", {"hunter2!": "env:A"}, "A name has only"),
        ("secrets", "KEY=file:hunter2", "file:/absolute/path"),
        ("env_vars", "DB=postgresql://me:hunter2@db/x", "Use the option secrets"),
        ("env_vars", "A=hunter2,A=2", "a name twice"),
        ("env_vars", {"A": ["hunter2"]}, "text or a number"),
        ("model_config", "{'key': 'hunter2'}", "not valid JSON"),
        ("model_config", ["hunter2"], "must be a dict"),
        ("model_config", {"a": "hunter2" * 10_000}, "larger than 64 KB"),
    ],
)
def test_a_refusal_gives_the_reason_and_never_the_value(key, value, reason):
    config = {key: value}
    with pytest.raises(InvalidInput, match=reason) as caught:
        options.parse(config)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_model_cannot_set_them_for_itself():
    with pytest.raises(InvalidInput, match="model_config', 'secrets'.*only you can"):
        options.over_model_defaults(options.Options(), {"triton_options": {"secrets": "A=env:B", "model_config": {}}})


def read_options(tmp_path, config):
    (tmp_path / "f").write_text(f"deployments:\n  m:\n    model: models:/m/1\n    config: {config}")
    return sync_file.read(tmp_path / "f").deployments["m"].options


def test_a_sync_file_has_them_as_sections(tmp_path):
    config = (
        "{env_vars: {ID: 007}, secrets: {KEY: 'file:/key'}, model_config: {t: 0.5, 'on': true, id: '007', top: [1]}}"
    )
    assert read_options(tmp_path, config).stored() == {
        "env_vars": {"ID": "007"},
        "secrets": {"KEY": "file:/key"},
        "model_config": {"t": 0.5, "on": True, "id": "007", "top": [1]},
    }


def test_aliases_cannot_make_a_model_config_huge(tmp_path):
    levels = ", ".join(f"k{n}: &k{n} [{f'*k{n - 1}, ' * 9}]" for n in range(1, 12))
    with pytest.raises(InvalidInput, match="more than 10,000 values"):
        read_options(tmp_path, f"{{model_config: {{k0: &k0 [1], {levels}}}}}")
