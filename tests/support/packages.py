"""Tiny packages, an index that serves them, and models that require them."""

import contextlib
import functools
import http.server
import io
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from pathlib import Path

import yaml

from .models import new_path, save_pyfunc, write_files

OWN = f"{sys.version_info[0]}.{sys.version_info[1]}"


def wheel(name, version, requires=(), origin=""):
    """Its file name and its content. Its module says where it comes from."""
    return _wheel(name, version, requires, {f"{name}.py": f"ORIGIN = {origin!r}\n"})


def _wheel(name, version, requires, files):
    info = f"{name}-{version}.dist-info"
    content = io.BytesIO()
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
        archive.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


def pointer(name):
    """A wheel that makes the tests' own packages importable, so that a worker's environment is built in a moment."""
    return _wheel(name, "1.0", (), {f"{name}.pth": sysconfig.get_path("purelib") + "\n"})


def source_tree(name, proof, origin=""):
    """The files of a package whose build creates `proof`, and a file in its own folder."""
    file, content = wheel(name, "1.0", origin=origin)
    backend = (
        f"import pathlib\npathlib.Path({str(proof)!r}).touch()\npathlib.Path('built').touch()\n"
        "def build_wheel(folder, *rest, **more):\n"
        f"    pathlib.Path(folder, {file!r}).write_bytes({content!r})\n    return {file!r}\n"
        "build_editable = build_wheel\n"
    )
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    return {"pyproject.toml": project, "backend.py": backend}


def sdist(name, proof):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, text in source_tree(name, proof).items():
            member = tarfile.TarInfo(f"{name}-1.0/{path}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return f"{name}-1.0.tar.gz", content.getvalue()


class Index:
    """A package index on loopback. It gives the upload time of the files that have a day."""

    def __init__(self):
        self.files = {}
        self.asked = []
        self.is_down = False
        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, self))
        self.root = f"http://127.0.0.1:{self.server.server_port}"
        self.url = f"{self.root}/simple"

    def add(self, file, day=None):
        self.files[file[0]] = file[1], day
        return f"{self.root}/files/{file[0]}"

    def page(self, project):
        files = [
            {"filename": name, "url": f"/files/{name}", "hashes": {}}
            | ({"upload-time": f"{day}T12:00:00Z"} if day else {})
            for name, (_, day) in self.files.items()
            if name.startswith(f"{project}-")
        ]
        if not files:
            return b""
        return json.dumps({"meta": {"api-version": "1.1"}, "name": project, "files": files}).encode()

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.server.shutdown()
        self.server.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def __init__(self, index, *rest):
        self.index = index
        super().__init__(*rest)

    def do_GET(self):
        self.index.asked.append(f"{self.path} {self.headers}")
        name = self.path.rstrip("/").rpartition("/")[2]
        is_file = name in self.index.files
        body = self.index.files[name][0] if is_file else self.index.page(name)
        self.send_response(503 if self.index.is_down else 200 if body else 404)
        self.send_header("Content-Type", "application/zip" if is_file else "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # uv hangs up on a server that takes no ranges
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def only_index(folder, monkeypatch):
    """An index that is the only one that the installers know, with their caches and ours under `folder`."""
    for variable in list(os.environ):
        if variable.startswith(("UV_", "PIP_")):
            monkeypatch.delenv(variable)
    with Index() as index:
        for name in ("numpy", "pandas", "mlflow", "uv", "lib", "setuptools"):
            index.add(wheel(name, "1.0", origin="index"), "2024-01-01")
        index.add(wheel("lib", "2.0"), "2024-06-01")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        monkeypatch.setenv("MLFLOW_TRITON_CACHE", str(folder / "cache"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "no-caches"))
        yield index


@contextlib.contextmanager
def serving_index():
    """An index that is enough for a real worker. Its attribute `variables` makes it a server's only one."""
    with Index() as index:
        for name in ("numpy", "pandas", "mlflow", "setuptools"):
            index.add(pointer(name))
        index.add(wheel("lib", "1.0", origin="1.0"))
        index.variables = {"PIP_CONFIG_FILE": os.devnull, "UV_INDEX_URL": index.url, "UV_HTTP_RETRIES": "0"}
        index.variables |= {"UV_FIND_LINKS": "", "PIP_FIND_LINKS": ""}
        yield index


def lib_reporter(parent, requirements=("lib",), body="import lib\nreturn [lib.ORIGIN]", **options):
    """A model that answers with the version of its package `lib`, and needs only `serving_index`."""
    path = Path(save_pyfunc(parent, body, **options))
    for name in ("conda.yaml", "python_env.yaml"):
        (path / name).unlink()
    (path / "requirements.txt").write_text("\n".join(requirements))
    return str(path)


def requiring(parent, requirements, files=None, day="2024-03-01", python=f"{OWN}.0", **metadata):
    """A model folder that is good for building its environment, and for a dry run."""
    flavor = {"loader_module": "nothing", "python_version": python}
    mlmodel = {"flavors": {"python_function": flavor}, "utc_time_created": f"{day} 08:00:00.000000"}
    own = {"MLmodel": yaml.safe_dump({**mlmodel, "metadata": metadata})}
    if requirements is not None:
        own["requirements.txt"] = requirements
    return write_files(new_path(parent), {**own, **(files or {})})


def installed(python):
    script = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    return json.loads(subprocess.check_output([python, "-I", "-c", script]))


def origin(python, module):
    script = f"import {module}; print({module}.ORIGIN)"
    return subprocess.check_output([python, "-I", "-c", script], text=True).strip()
