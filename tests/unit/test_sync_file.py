"""Reading the sync file."""

import pytest

from mlflow_triton.errors import InvalidInput
from mlflow_triton.sync import file as sync_file

GOOD = (
    'interval_s: "5"\nx-usual: &usual {instances: "2"}\n'
    "deployments:\n  007:\n    model: models:/a@b # é\n    config: {<<: *usual}\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "f").write_text(GOOD, encoding, newline="\r\n")
    file = sync_file.read(tmp_path / "f")
    assert file.interval_s == 5
    assert file.deployments["007"].model == "models:/a@b"
    assert file.deployments["007"].options.instances == 2


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "f").write_text("deployments:\n  m: {model: saved/m, config: {config: m.pbtxt}}")
    wanted = sync_file.read(tmp_path / "f").deployments["m"]
    assert wanted.model == str(tmp_path / "saved/m")
    assert wanted.options.config == str(tmp_path / "m.pbtxt")


def test_a_blank_value_takes_the_default(tmp_path):
    (tmp_path / "f").write_text("owner:\nprune: ~\ndeployments:\n  m:\n    model: models:/a/1\n    config:\n")
    file = sync_file.read(tmp_path / "f")
    assert file.owner == str(tmp_path / "f")
    assert file.prune is False
    assert file.deployments["m"].options.stored() == {}


@pytest.mark.parametrize("gpus", ["0,1", "[1, 0]", "\n        - 0\n        - 1"])
def test_gpus_as_text_or_as_a_list(tmp_path, gpus):
    (tmp_path / "f").write_text(f"deployments:\n  m:\n    model: models:/a/1\n    config:\n      gpus: {gpus}\n")
    assert sync_file.read(tmp_path / "f").deployments["m"].options.gpus == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("interval_s", "intervall", "line 1: .*nearest is 'interval_s'"),
        ('"5"', "soon", "line 1: .*valid number"),
        ("instances", "instance", "line 2: .*nearest is 'instances'"),
        ('"2"', "0", "line 2: Bad option instances"),
        ("    config: {<<: *usual}", "  007: models:/c/1", "line 6: '007' is repeated from line 4"),
        ("    model", "\tmodel", "line 5: .*not tabs"),
        ("007", "a/b", "line 4: Path traversal"),
        ("model: models:/a@b", "flavor: onnx", "line 4: '007' needs a model"),
        (GOOD, "prune: true\ndeployments:\n", "line 2: 'deployments' is missing or blank"),
        ('interval_s: "5"', "version: 2", "line 1: .*reads version 1"),
        ('interval_s: "5"', "\ntarget: elsewhere", "line 2: 'elsewhere' is not a target"),
        ('interval_s: "5"', "path: other", "line 1: Unknown key 'path'"),
        ("models:/a@b", "[a, b]", "line 5: Expected a single value"),
        ("{<<: *usual}", "fast", "line 6: Expected lines of 'key: value'"),
        ("<<: *usual", "dry_run: true", "line 6: Unknown key 'dry_run'"),
        (GOOD, "deployments: [a]", "line 1: Expected lines of 'key: value'"),
        (GOOD, "- a", "line 1: Expected lines of 'key: value'"),
        (GOOD, "# nothing", "line 1: The file is empty"),
    ],
)
def test_a_mistake_gets_its_line(tmp_path, old, new, said):
    (tmp_path / "f").write_text(GOOD.replace(old, new))
    with pytest.raises(InvalidInput, match=said):
        sync_file.read(tmp_path / "f")
