"""What fixes the versions before a first build: a model's uv.lock, and a release's own lock."""

import dataclasses
import subprocess
from pathlib import Path

import pytest
import uv
from support.models import write_files
from support.packages import OWN, Index, installed, only_index, origin, requiring, source_tree, wheel

from mlflow_triton.runtime import environments, phases
from mlflow_triton.runtime.environments import locks, needs


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    with only_index(tmp_path, monkeypatch) as index:
        index.add(wheel("app", "1.0", ["lib"]), "2024-01-01")
        index.add(wheel("tool", "1.0"), "2024-01-01")
        yield index


def locked(tmp_path, index, dependencies, more=""):
    """A uv.lock from before lib 2.0, as uv writes it."""
    project = f'[project]\nname = "My_Project"\nversion = "1"\nrequires-python = ">={OWN}"\n'
    folder = write_files(tmp_path / "project", {"pyproject.toml": f"{project}dependencies = {dependencies}\n{more}"})
    words = [uv.find_uv_bin(), "lock", "--no-cache", "--default-index", index.url, "--exclude-newer", "2024-02-01"]
    subprocess.run(words, cwd=folder, check=True)
    return {name: (folder / name).read_text() for name in ("uv.lock", "pyproject.toml")}


def versions(tmp_path, requirements, files):
    return installed(environments.build(requiring(tmp_path, requirements, files, day="2024-07-01"), OWN))


@pytest.mark.parametrize("requirements", ["app", "", "lib==2.0"])
def test_the_locks_versions_are_installed_whatever_the_requirements_say(tmp_path, index, requirements):
    found = versions(tmp_path, requirements, locked(tmp_path, index, ["app"]))
    assert found["app"] == "1.0"
    assert found["lib"] == "1.0"


def test_a_pin_that_the_lock_overrides_is_in_a_warning(tmp_path, index, caplog):
    versions(tmp_path, "lib==2.0", locked(tmp_path, index, ["app"]))
    assert "requires lib==2.0, but gets lib==1.0 from its uv.lock" in caplog.text


def test_a_member_of_the_workspace_that_the_model_lacks_is_left_out(tmp_path, index, caplog):
    assert "app" in versions(tmp_path, "-e ./libs/util\napp", locked(tmp_path, index, ["app"]))
    assert "./libs/util of the uv workspace is not in the model" in caplog.text


def test_two_tags_of_one_repository_keep_their_own_commits():
    lock = locks.Lock([], {"team/mono#p1": "aaa", "team/mono#p2": "bbb"}, [])
    lines = [f"p{tag} @ git+https://me:${{TOKEN}}@host/team/mono.git@v{tag}#subdirectory=p{tag}" for tag in (1, 2)]
    fixed = lock.with_commits(needs.Needs(lines, [], [], [], None)).packages
    assert fixed == [lines[0].replace("@v1", "@aaa"), lines[1].replace("@v2", "@bbb")]


def test_a_requirement_that_the_lock_lacks_is_installed_too(tmp_path, index):
    assert "tool" in versions(tmp_path, "tool", locked(tmp_path, index, ["app"]))


def test_a_group_is_installed_only_as_far_as_the_requirements_name_it(tmp_path, index):
    found = versions(tmp_path, "lib", locked(tmp_path, index, [], "[dependency-groups]\ndev = ['tool', 'lib']"))
    assert found["lib"] == "1.0"
    assert "tool" not in found


def test_a_lock_that_windows_has_saved_is_read(tmp_path, index):
    text = locked(tmp_path, index, ["app"])["uv.lock"]
    assert versions(tmp_path, "app", {"uv.lock": text.replace("\n", "\r\n").encode("utf-8-sig")})["lib"] == "1.0"


def test_a_package_comes_from_the_index_that_the_lock_names(tmp_path):
    with Index() as private:
        private.add(wheel("own", "1.0"), "2024-01-01")
        assert "own" in versions(tmp_path, "own==1.0", locked(tmp_path, private, ["own"]))


def test_a_file_that_is_not_the_locked_one_is_refused(tmp_path, index):
    files = locked(tmp_path, index, ["lib"])
    files["uv.lock"] = files["uv.lock"].replace('-py3-none-any.whl"', f'-py3-none-any.whl", hash = "sha256:{"0" * 64}"')
    with pytest.raises(RuntimeError, match="[Hh]ash mismatch"):
        versions(tmp_path, "lib", files)


def test_a_wheel_that_the_model_carries_comes_before_the_lock(tmp_path, index):
    name, content = wheel("lib", "3.0")
    assert (
        versions(tmp_path, f"code/{name}", {**locked(tmp_path, index, ["app"]), f"code/{name}": content})["lib"]
        == "3.0"
    )


@pytest.mark.parametrize("damage", [lambda text: "<<<<<<< HEAD\n" + text, lambda text: ""])
def test_a_damaged_lock_is_passed_over_with_a_warning(tmp_path, index, caplog, damage):
    assert versions(tmp_path, "app", {"uv.lock": damage(locked(tmp_path, index, ["app"])["uv.lock"])})["lib"] == "2.0"
    assert "uv.lock is passed over" in caplog.text


def test_a_releases_lock_keeps_a_branch_at_its_commit(tmp_path, monkeypatch):
    def commit(text):
        write_files(tmp_path / "own.git", source_tree("own", tmp_path / "proof", text))
        for words in (
            ["init", "-b", "main"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t", "commit", "-mx"],
        ):
            subprocess.run(["git", *words], cwd=tmp_path / "own.git", check=True, capture_output=True)

    def load(cache):
        monkeypatch.setenv("MLFLOW_TRITON_CACHE", str(tmp_path / cache))
        python, hold = environments.python_for(model.parent, manifest, phases.ignore)
        hold.close()
        return python

    model = requiring(tmp_path, f"own @ git+file://{tmp_path}/own.git@main")
    manifest = {"env": "build", "python": OWN, "needs": dataclasses.asdict(needs.read(model))}
    commit("first")
    Path(model.parent, locks.FILE).write_text(environments.described(load("one"))["lock"])
    commit("second")
    assert origin(load("other"), "own") == "first"


def test_a_lock_of_a_later_format_is_refused(tmp_path):
    (tmp_path / locks.FILE).write_text('{"format": 2}')
    with pytest.raises(RuntimeError, match="not in format 1"):
        locks.read(tmp_path)
