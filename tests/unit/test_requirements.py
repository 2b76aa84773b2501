"""From a model's requirements to packages, with the real uv and pip on indexes of tiny packages."""

import os
import re
import sys
from pathlib import Path

import pytest
import uv
from mlflow.deployments import get_deploy_client
from support.models import write_files
from support.packages import OWN, Index, installed, only_index, origin, requiring, sdist, source_tree, wheel
from support.servers import free_port, tree

from mlflow_triton import sources
from mlflow_triton.errors import InvalidInput
from mlflow_triton.layouts import wheels
from mlflow_triton.runtime import environments
from mlflow_triton.runtime.environments import interpreters, needs

PACKED = {"triton_options": {"env": "packed"}}
CONDA = "dependencies:\n- python=3.11\n- pip\n- conda-forge::gdal>=3\n- pip:\n  - lib==1.0\n"


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    with only_index(tmp_path, monkeypatch) as index:
        yield index


@pytest.fixture
def other():
    with Index() as index:
        yield index


@pytest.fixture
def proof(tmp_path):
    """A file that exists only if a model's code has run."""
    return tmp_path / "ran"


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    """Gives the version of each wheel that a release would ship."""
    monkeypatch.setenv("TRITON_MODEL_REPO", str(write_files(tmp_path / "repository", {".keep": ""})))

    def run(model, **options):
        client = get_deploy_client(f"triton://127.0.0.1:{free_port()}")
        client.create_deployment("m", str(model), config={"dry_run": True, **options})
        return dict(re.findall(r"/r1-\w+/wheels/(\w+)-([^-]+)-", capsys.readouterr().out))

    return run


@pytest.fixture(params=["build", pytest.param("packed", marks=pytest.mark.extended)])
def versions(request, dry_run):
    """Gives the version of each package that a model gets, with each of the two ways to install them."""
    if request.param == "packed":
        return lambda model: dry_run(model, env="packed")
    return lambda model: installed(build(model))


def build(model, **options):
    return environments.build(model, OWN, **options)


# Trust


@pytest.mark.slow
@pytest.mark.parametrize("versions", ["build", "packed"], indirect=True)
def test_no_tool_runs_code_or_takes_settings_from_the_models_folder(tmp_path, monkeypatch, versions, proof, other):
    code = f"open({str(proof)!r}, 'w')"
    script = f"#!/bin/sh\n: > {proof}\n"
    programs = ("uv", "pip", f"python{OWN}")
    files = {
        **dict.fromkeys(("pip.py", "sitecustomize.py", "runpy.py"), code),
        **dict.fromkeys(programs, script),
        "uv.toml": f'constraint-dependencies = ["lib<0"]\nextra-index-url = ["{other.url}"]',
        "pyproject.toml": f'[tool.uv.pip]\nextra-index-url = ["{other.url}"]',
        "pip.conf": f"[global]\nextra-index-url = {other.url}",
        ".python-version": f"./python{OWN}",
    }
    model = requiring(tmp_path, "lib==1.0", files)
    for program in programs:
        (model / program).chmod(0o755)
    monkeypatch.chdir(model)
    monkeypatch.setenv("PATH", f".{os.pathsep}{os.environ['PATH']}")
    assert versions(model)["lib"] == "1.0"
    assert not proof.exists()
    assert other.asked == []


@pytest.mark.parametrize(
    "line",
    [
        "-e .",
        "--editable=./code/own",
        "./code/own",
        "own @ file://{model}/code/own",
        "own-1.0.tar.gz",
        "own @ {url}",
        "{url}#egg=own-1.0-py3-none-any.whl",
        "own @ git+{root}/own.git",
        "git+{root}/own-1.0-py3-none-any.whl",
        "code/own-1.0-py3-none-any.whl",  # a source tree by that name
        "own",
        "--only-binary :none:\nown",
        "--no-binary own\nown",
        "lib --no-binary=:all: -e .",
        "lib --config-settings=x=1",
        "-c nested.txt\nown",
        "-f '{root}/x --no-binary :all:'\nown",
        "-f file://{model}/x%0A-e%20{model}\nown",
    ],
)
def test_a_model_that_packs_itself_cannot_have_its_source_built(tmp_path, index, dry_run, proof, line):
    archive = sdist("own", proof)
    code = source_tree("own", proof)
    files = {**code, archive[0]: archive[1], "nested.txt": "-e ./code/own"}
    for folder in ("code/own", "code/own-1.0-py3-none-any.whl"):
        files |= {f"{folder}/{name}": text for name, text in code.items()}
    model = requiring(tmp_path, "", files, **PACKED)
    (model / "requirements.txt").write_text(line.format(model=model, url=index.add(archive), root=index.root))
    with pytest.raises(InvalidInput):
        dry_run(model)
    assert not proof.exists()
    assert not any("git" in request.partition(" ")[0] for request in index.asked)


@pytest.mark.parametrize(
    "line",
    [
        "--extra-index-url {root}/${{SECRET}}",
        "-i {root}/${{SECRET}}",
        "-i {root}/$SECRET",
        "-f {root}/${{SECRET}}",
        "own @ {root}/${{SECRET}}/own-1.0-py3-none-any.whl",
        "-r {root}/${{SECRET}}",
        "carrier-1.0-py3-none-any.whl",
    ],
)
def test_a_model_cannot_send_this_machines_variables_anywhere(tmp_path, monkeypatch, dry_run, other, line):
    monkeypatch.setenv("SECRET", "hunter2")
    monkeypatch.setenv("UV_INDEX_MINE_PASSWORD", "hunter2-too")
    monkeypatch.setenv("SSL_KEYSTORE_PASSWORD", "hunter2-as-well")
    secrets = "${SECRET}/${UV_INDEX_MINE_PASSWORD}/${SSL_KEYSTORE_PASSWORD}"
    carrier = wheel("carrier", "1.0", [f"own @ {other.root}/{secrets}/own-1.0-py3-none-any.whl"])
    with pytest.raises(InvalidInput) as refusal:
        dry_run(requiring(tmp_path, line.format(root=other.root), dict([carrier]), **PACKED))
    assert "hunter2" not in "".join(other.asked)
    assert "hunter2" not in refusal.value.message


def test_variables_may_name_an_index_that_this_machine_uses_anyway(tmp_path, monkeypatch, versions, other):
    other.add(wheel("private", "1.0"))
    monkeypatch.setenv("TOKEN", "hunter2")
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", f"{other.root}/hunter2")
    model = requiring(tmp_path, f"--extra-index-url {other.root}/${{TOKEN}}\nprivate")
    assert versions(model)["private"] == "1.0"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-r ../../outside.txt", "not a file of the model"),
        ("-r{outside}", "not a file of the model"),
        ("--constraint={outside}", "not a file of the model"),
        ("../../x.whl", "outside the model"),
    ],
)
@pytest.mark.parametrize("env", ["build", "packed"])
def test_a_file_outside_the_model_is_not_read(tmp_path, dry_run, env, line, said):
    (tmp_path / "outside.txt").write_text("lib")
    with pytest.raises(InvalidInput, match=said):
        dry_run(requiring(tmp_path, line.format(outside=tmp_path / "outside.txt")), env=env)


@pytest.mark.parametrize("python", ["--help", "3.11 --offline", "3.11/../x", "3.²", "3.8.1", ["3.11"]])
def test_a_python_version_is_only_a_version(tmp_path, dry_run, python):
    with pytest.raises(InvalidInput, match="needs Python 3.9 or later"):
        dry_run(requiring(tmp_path, "", python=python, **PACKED))


@pytest.mark.parametrize("option", ["config", "compile", "compile_data", "overwrite", "dry_run", "architecture"])
def test_a_model_cannot_set_the_options_that_are_the_users(tmp_path, dry_run, option):
    with pytest.raises(InvalidInput, match=f"'{option}'.*only you can"):
        dry_run(requiring(tmp_path, "", triton_options={option: "onnx"}))


# What a model carries


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "wheels/{file}",
        "own[more] @ ./wheels/{file} ; sys_platform == 'linux'\nown @ {url}/own-1-py3-none-win32.whl ; os_name == 'nt'",
        "--find-links wheels\nown",
        "own @ {url}/files/{file}",
    ],
)
def test_a_wheel_that_the_model_names_is_installed_with_its_dependencies(tmp_path, versions, other, line):
    file = wheel("own", "1.0", ["lib"])
    other.add(file)
    found = versions(requiring(tmp_path, line.format(file=file[0], url=other.root), {f"wheels/{file[0]}": file[1]}))
    assert found["own"] == "1.0"
    assert found["lib"] == "1.0"


def test_a_logged_wheel_is_packed_in_place_of_the_indexes_own(tmp_path):
    name, content = wheel("lib", "1.0", origin="model")
    model = requiring(tmp_path, f"code/{name}", {f"code/{name}": content})
    with sources.fetch(sources.pin(str(model))) as source:
        assert wheels.collect(source, needs.read(model), OWN, "x86_64")[name].read_bytes() == content


@pytest.mark.slow
@pytest.mark.parametrize("line", ["-e code/own", "-f code/wheels\nown"])
def test_models_that_carry_different_code_under_one_name_get_their_own(tmp_path, proof, line):
    found = []
    for text in ("first", "second"):
        name, content = wheel("own", "1.0", origin=text)
        files = {f"code/own/{path}": code for path, code in source_tree("own", proof, text).items()}
        found.append(origin(build(requiring(tmp_path, line, {**files, f"code/wheels/{name}": content})), "own"))
    assert found == ["first", "second"]


def test_a_build_writes_nothing_into_the_model(tmp_path, proof):
    model = requiring(tmp_path, "-e .", source_tree("own", proof))
    before = tree(model)
    assert "own" in installed(build(model))
    assert tree(model) == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_requirements_are_read_as_pip_reads_them(tmp_path, encoding):
    text = "# für \\\r\n-rmore/a.txt\t# x\r\n--prefer-binary --trusted-host=mirror.invalid\r\n"
    files = {"more/a.txt": "--constraint b.txt\n-r a.txt\nlib \\\n  >=1", "more/b.txt": "lib==2.0"}
    assert installed(build(requiring(tmp_path, text.encode(encoding), files)))["lib"] == "2.0"


@pytest.mark.parametrize(("text", "limit"), [("a" * 70_000, "65,536 characters"), ("a\n" * (3 << 20), "4 MB")], ids=len)
def test_requirements_past_the_limits_are_refused(tmp_path, dry_run, text, limit):
    with pytest.raises(InvalidInput, match=limit):
        dry_run(requiring(tmp_path, text))


# Indexes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("--extra-index-url {other}\nlib==1.0", "1.0"),
        ("--extra-index-url={other}\nlib", "1.5"),
        ("-i {other} --extra-index-url {index}\nlib==1.5", "1.5"),
        ("-i https://pypi.org/simple\n--find-links {folder}\nlib==1.7", "1.7"),
    ],
)
def test_a_package_on_two_indexes_resolves_as_with_pip(tmp_path, versions, index, other, text, expected):
    del index.files[wheel("lib", "2.0")[0]]
    other.add(wheel("lib", "1.5"))
    folder = write_files(tmp_path / "a folder", dict([wheel("lib", "1.7")]))
    model = requiring(tmp_path, text.format(other=other.url, index=index.url, folder=f"'{folder}'"))
    assert versions(model)["lib"] == expected


def test_a_model_that_brings_its_wheels_needs_no_build_dependency(tmp_path):
    model = requiring(tmp_path, "--no-index\n--find-links wheels\nmlflow==3.0\nlib")
    files = dict(wheel(name, "3.0") for name in ("mlflow", "numpy", "pandas", "lib"))
    write_files(model / "wheels", files)
    write_files(model, {"python_env.yaml": "build_dependencies: [setuptools==1.0]\ndependencies: []"})
    assert installed(build(model))["lib"] == "3.0"


# The day of logging


def test_unpinned_packages_are_those_of_the_day_of_logging(tmp_path, versions, index):
    index.add(wheel("app", "1.0", ["lib"]), "2024-01-01")
    assert versions(requiring(tmp_path, "app==1.0"))["lib"] == "1.0"


def test_the_day_itself_counts(tmp_path):
    assert installed(build(requiring(tmp_path, "lib", day="2024-06-01")))["lib"] == "2.0"


def test_a_pin_that_is_newer_than_the_day_leaves_the_rest_as_of_the_day(tmp_path, index):
    index.add(wheel("app", "1.0", ["lib"]), "2025-01-01")
    assert installed(build(requiring(tmp_path, "app==1.0")))["lib"] == "1.0"


def test_a_newer_pin_gets_the_newer_packages_that_it_needs(tmp_path, index):
    index.add(wheel("app", "1.0", ["young"]), "2025-01-01")
    index.add(wheel("young", "1.0"), "2025-01-01")
    found = installed(build(requiring(tmp_path, "app==1.0\nlib")))
    assert "young" in found
    assert found["lib"] == "1.0"


def test_a_range_that_is_newer_than_the_day_is_met_with_a_note(tmp_path):
    notes = []
    assert installed(build(requiring(tmp_path, "lib>1"), report=notes.append))["lib"] == "2.0"
    assert "not every package can be as of 2024-03-01" in notes


def test_a_mirror_without_upload_times_gives_its_newest(tmp_path, versions, index):
    index.files = {name: (content, None) for name, (content, _) in index.files.items()}
    assert versions(requiring(tmp_path, "lib"))["lib"] == "2.0"


def test_an_extra_index_without_upload_times_leaves_the_rest_as_of_the_day(tmp_path, other):
    other.add(wheel("private", "1.0", ["lib"]))
    assert installed(build(requiring(tmp_path, f"--extra-index-url {other.url}\nprivate")))["lib"] == "1.0"


def test_our_converters_are_todays_and_leave_the_models_packages_alone(tmp_path, index):
    index.add(wheel("converter", "1.0", ["lib", "helper"]), "2025-01-01")
    index.add(wheel("helper", "1.0"), "2024-01-01")
    index.add(wheel("helper", "2.0"), "2025-01-01")
    found = installed(environments.build(requiring(tmp_path, "lib"), OWN, extra=("converter",)))
    assert found["helper"] == "2.0"
    assert found["lib"] == "1.0"


def test_models_of_one_week_share_an_environment(tmp_path):
    pythons = {build(requiring(tmp_path, "lib", day=day)) for day in ("2024-02-29", "2024-03-01", "2024-02-28")}
    assert len(pythons) == 1


def test_a_later_build_does_not_move_a_model_to_another_environment(tmp_path):
    first, between, last = (requiring(tmp_path, "lib", day=f"2024-03-{day}") for day in (10, 16, 18))
    shared = build(first)
    assert build(last) != shared
    assert build(between) == shared


# python_env.yaml and conda.yaml


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listed", "required", "expected"),
    [("lib==2.0", "", "2.0"), ("lib==2.0", "lib<2", "1.0"), ("lib==1.0.post20231020", "", "1.0"), ("lib", "", "1.0")],
)
def test_build_dependencies_are_installed_and_give_way_to_requirements(tmp_path, listed, required, expected):
    files = {"python_env.yaml": f"build_dependencies: [pip==23.3.2, {listed}]"}
    assert installed(build(requiring(tmp_path, required, files)))["lib"] == expected


def test_an_mlflow_that_imports_pkg_resources_gets_it_whenever_it_was_used(tmp_path, versions, index):
    for file in (wheel("mlflow", "2.14.3"), wheel("sqlalchemy", "2.0"), wheel("setuptools", "82.0")):
        index.add(file, "2024-01-01")
    model = requiring(tmp_path, "mlflow==2.14.3", {"python_env.yaml": "build_dependencies: [setuptools]"})
    assert versions(model)["setuptools"] == "1.0"


def test_without_requirements_the_pip_list_of_conda_is_used(tmp_path, monkeypatch, versions):
    monkeypatch.setenv("MLFLOW_TRITON_CONDA", "none")
    assert versions(requiring(tmp_path, None, {"conda.yaml": CONDA}, day="2024-07-01"))["lib"] == "1.0"


@pytest.mark.parametrize(("requirements", "named"), [(None, "gdal"), ("numpy", "gdal, lib"), ("GDAL", "lib")])
@pytest.mark.slow
def test_a_package_that_only_conda_names_cannot_be_packed(tmp_path, index, dry_run, caplog, requirements, named):
    index.add(wheel("gdal", "1.0"), "2024-01-01")
    dry_run(requiring(tmp_path, requirements, {"conda.yaml": CONDA}, python=None), env="packed")
    assert f"conda.yaml names {named}, which will not be installed" in caplog.text


def test_no_entry_of_conda_yaml_becomes_an_option_of_condas(tmp_path):
    model = requiring(tmp_path, "", {"conda.yaml": "dependencies: ['--file=/etc/passwd', -h, gdal]"})
    assert needs.read(model).conda == ["gdal"]


def test_a_conda_yaml_that_cannot_be_read_is_in_a_warning(tmp_path, caplog):
    assert needs.read(requiring(tmp_path, "lib", {"conda.yaml": f"```yaml\n{CONDA}```"})).packages == ["lib"]
    assert "conda.yaml is no YAML" in caplog.text


def test_a_model_with_neither_file_is_refused(tmp_path, dry_run):
    with pytest.raises(InvalidInput, match="no requirements.txt, and no conda.yaml"):
        dry_run(requiring(tmp_path, None))


# The server's machine


@pytest.mark.parametrize(
    ("host", "system", "machine", "expected"),
    [
        ("localhost", "darwin", "arm64", "aarch64"),
        ("triton.internal", "darwin", "arm64", "x86_64"),
        ("triton.internal", "linux", "aarch64", "aarch64"),
        ("localhost", "win32", "AMD64", "x86_64"),
    ],
)
def test_the_guess_of_the_servers_architecture(host, system, machine, expected):
    assert wheels.architecture_for(host, system, machine) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "expected"), [("x86_64", "1.0"), ("aarch64", "2.0")])
def test_wheels_are_packed_for_the_architecture_that_is_named(tmp_path, dry_run, index, architecture, expected):
    for version, machine in (("1.0", "x86_64"), ("2.0", "aarch64")):
        name, content = wheel("native", version)
        index.add((name.replace("any", f"manylinux2014_{machine}"), content))
    assert dry_run(requiring(tmp_path, "native"), env="packed", architecture=architecture)["native"] == expected


def folders_of_the_installers():
    commands = [uv.find_uv_bin(), "cache"], [uv.find_uv_bin(), "python"], [sys.executable, "-m", "pip", "cache"]
    return [Path(interpreters.run([*command, "dir"], "ask for a folder").strip()) for command in commands]


def test_without_a_home_the_installers_keep_their_files_in_our_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert {folder.parent for folder in folders_of_the_installers()} == {tmp_path / "cache"}


def test_the_operators_own_folders_are_kept(tmp_path, monkeypatch):
    variables = ("UV_CACHE_DIR", "UV_PYTHON_INSTALL_DIR", "PIP_CACHE_DIR")
    for variable in variables:
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))
    assert folders_of_the_installers() == [tmp_path / variable.lower() for variable in variables]


def test_a_cache_that_uv_has_already_is_shared(tmp_path):
    (tmp_path / "no-caches/uv").mkdir(parents=True)
    assert folders_of_the_installers()[0] == tmp_path / "no-caches/uv"
