"""The rendered chart's pods, as processes. This stands in for the kubelet, the container engine and the cluster's DNS.

Each container runs its own command, with its own variables and volumes, as the pod's user and without capabilities.
Everything else is read-only, and there is no home. Each pod has a loopback address, which replaces 0.0.0.0 and
localhost in its arguments. The embedded server's tritonserver stands in for NVIDIA's image.
"""

import base64
import contextlib
import itertools
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import uv

from mlflow_triton.embedded import install

from .hosts_file import HostsFile
from .kubernetes import ROOT, TOOLS, rendered
from .models import write_files
from .servers import BIN, eventually, status_of

AWS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_EC2_METADATA_DISABLED": "true"}
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys")


class Cluster:
    def __init__(self, folder, **values):
        self.folder = folder
        self.objects = rendered(aws={"existingSecret": "aws"}, **values)
        own = {name: each["data"] for (kind, name), each in self.objects.items() if kind == "Secret"}
        self.secrets = {name: {key: base64.b64decode(text).decode() for key, text in own[name].items()} for name in own}
        self.secrets["aws"] = AWS
        self.pods = []
        self.hosts = HostsFile(folder)
        self.images = _images(folder)
        network = f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
        self._addresses = (f"{network}.{number}" for number in itertools.count(1))
        self._closed = threading.Event()
        self._prober = threading.Thread(target=self._publish_ready_pods)

    def start(self, component, **variables):
        """A new pod of a Deployment. `variables` are added to those of each container."""
        pod = Pod(self, self.objects["Deployment", f"ml-{component}"], next(self._addresses), variables)
        self.pods.append(pod)
        pod.start()
        return pod

    def _publish_ready_pods(self):
        (service,) = (each for each in self.objects.values() if each.get("spec", {}).get("clusterIP") == "None")
        name = f"{service['metadata']['name']}.{service['metadata']['namespace']}.svc"
        while not self._closed.wait(0.5):
            selected = [pod for pod in self.pods if service["spec"]["selector"].items() <= pod.labels.items()]
            self.hosts.set(name, [pod.address for pod in selected if pod.is_ready()])

    def wait_until_published(self, *pods, seconds=180):
        try:
            eventually(lambda: {pod.address for pod in pods} <= set(self.hosts.addresses), seconds)
        except AssertionError:
            raise AssertionError("\n".join(pod.logs()[-3000:] for pod in pods)) from None

    def __enter__(self):
        self._prober.start()
        return self

    def __exit__(self, *error):
        self._closed.set()
        self._prober.join()
        for pod in self.pods:
            pod.kill()


class Pod:
    def __init__(self, cluster, deployment, address, variables):
        self.address = address
        self.labels = deployment["spec"]["template"]["metadata"]["labels"]
        self.spec = deployment["spec"]["template"]["spec"]
        self.containers = {each["name"]: each for each in self.spec["containers"]}
        self.folder = cluster.folder / address
        self.processes = {}
        self._cluster = cluster
        self._variables = variables
        self._is_terminating = False

    def start(self):
        for volume in self.spec["volumes"]:
            files = self._cluster.objects["ConfigMap", volume["configMap"]["name"]] if "configMap" in volume else {}
            (self.folder / volume["name"]).mkdir(parents=True)
            write_files(self.folder / volume["name"], files.get("data", {}))
        for container in self.spec.get("initContainers", ()):
            assert self._spawn(container).wait(180) == 0, self.logs()
        for name in self.containers:
            self.start_container(name)

    def start_container(self, name):
        self.processes[name] = self._spawn(self.containers[name])

    def _spawn(self, container):
        variables = self._environment(container)
        words = [_expanded(word, variables) for word in [*container["command"], *container.get("args", ())]]
        words = [re.sub(r"\b(0\.0\.0\.0|localhost)\b", self.address, word) for word in words]
        with (self.folder / f"{container['name']}.log").open("ab") as log:
            return subprocess.Popen([*self._sandbox(container), *words], env=variables, stdout=log, stderr=log)

    def execute(self, name, *words):
        """As `kubectl exec` does."""
        container = self.containers[name]
        words = [*self._sandbox(container), *words]
        return subprocess.run(words, env=self._environment(container), capture_output=True, text=True, timeout=300)

    def _environment(self, container):
        secrets = self._cluster.secrets
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/"}
        for source in container["envFrom"]:
            variables.update(secrets[source["secretRef"]["name"]])
        for each in container["env"]:
            secret = each.get("valueFrom", {}).get("secretKeyRef")
            value = secrets[secret["name"]][secret["key"]] if secret else _expanded(each["value"], variables)
            variables[each["name"]] = value
        return {**variables, **self._variables}

    def _sandbox(self, container):
        user = self.spec["securityContext"]
        programs, needed = self._cluster.images["tritonserver" in container["image"]]
        words = [TOOLS / "bwrap", "--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent", "--chdir", "/"]
        words += ["--uid", user["runAsUser"], "--gid", user["runAsGroup"], "--proc", "/proc", "--dev", "/dev"]
        mounts = [("--ro-bind-try", path, path) for path in _SYSTEM]
        mounts += [("--ro-bind", programs, "/usr/local/bin")]
        mounts += [("--ro-bind", file, place) for place, file in self._cluster.hosts.files.items()]
        for mount in container["volumeMounts"]:
            mounts += [
                ("--ro-bind" if mount.get("readOnly") else "--bind", self.folder / mount["name"], mount["mountPath"])
            ]
        mounts += [("--ro-bind", path, path) for path in needed]
        words += itertools.chain(*mounts)
        if container["securityContext"]["readOnlyRootFilesystem"]:
            words += ["--remount-ro", "/"]
        return [str(word) for word in words]

    def url(self, port):
        """`port` is a number, or the name of a container's port."""
        named = {each["name"]: each["containerPort"] for one in self.containers.values() for each in one["ports"]}
        return f"http://{self.address}:{named.get(port, port)}"

    def passes(self, kind):
        """Whether each container passes its probe of a kind, such as livenessProbe."""
        probes = [each[kind]["httpGet"] for each in self.containers.values() if kind in each]
        return all(status_of(self.url(probe["port"]) + probe["path"]) == 200 for probe in probes)

    def is_ready(self):
        running = [name for name, process in list(self.processes.items()) if process.poll() is None]
        is_up = len(running) == len(self.containers) and not self._is_terminating
        return is_up and self.passes("startupProbe") and self.passes("readinessProbe")

    def logs(self):
        return "\n".join(file.read_text(errors="replace") for file in sorted(self.folder.glob("*.log")))

    def _signal(self, name, action):
        with contextlib.suppress(psutil.NoSuchProcess):
            for first in psutil.Process(self.processes[name].pid).children():
                action(first)

    def kill(self, *names):
        """The containers that are named, or else all."""
        for name in names or self.processes:
            if self.processes[name].poll() is None:
                self._signal(name, psutil.Process.kill)
            self.processes[name].wait(60)

    def terminate(self):
        """As a deletion does. Returns each container's exit code."""
        self._is_terminating = True
        hooks = {name: each.get("lifecycle", {}).get("preStop") for name, each in self.containers.items()}
        for name in sorted(hooks, key=lambda name: bool(hooks[name])):
            if hooks[name]:
                assert self.execute(name, *hooks[name]["exec"]["command"]).returncode == 0
            self._signal(name, psutil.Process.terminate)
        return {name: each.wait(self.spec["terminationGracePeriodSeconds"]) for name, each in self.processes.items()}


def _expanded(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


def _images(folder):
    """For our image and then for Triton's: its /usr/local/bin, and the folders of this machine that it needs."""
    ours = folder / "our-image"
    ours.mkdir()
    shutil.copy(uv.find_uv_bin(), ours)
    shutil.copy(shutil.which("micromamba"), ours)
    (ours / "mlflow-triton").symlink_to(BIN / "mlflow-triton")

    server = install.ensure("").folder
    script = (
        f"#!/bin/sh\nroot={shlex.quote(str(server))}\n"
        'export LD_LIBRARY_PATH="$root/wheel/nvidia_pytriton.libs:$root/libpython" PATH="$root/venv/bin:$PATH"\n'
        "export MLFLOW_TRITON_OUTER_LIBRARY_PATH=\n"
        'exec "$root/wheel/pytriton/tritonserver/bin/tritonserver" --backend-directory="$root/backends" '
        '--allow-gpu-metrics=false --pinned-memory-pool-byte-size=0 "$@"\n'
    )
    nvidias = write_files(folder / "triton-image", {"tritonserver": script})
    (nvidias / "tritonserver").chmod(0o755)
    pythons = {Path(os.path.realpath(each)).parents[1] for each in (sys.executable, server / "venv/bin/python")}
    shared = sorted({ROOT, Path(sys.prefix), *pythons} - {Path("/usr")})
    return (ours, shared), (nvidias, [*shared, server])
