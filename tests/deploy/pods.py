"""Runs a pod's own commands, environment, volumes and probes as local processes.

Each pod gets a loopback address of its own, so its ports stay as they are written.
"""

import base64
import contextlib
import os
import random
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil

from tests.deploy.chart import find
from tests.support.programs import ROOT
from tests.support.waiting import wait_until

BASE_ENVIRONMENT = {
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
    # Keep torch on loopback.
    "GLOO_SOCKET_IFNAME": "lo",
    "PET_LOCAL_ADDR": "127.0.0.1",
}


def loopback_address():
    return "127." + ".".join(str(random.SystemRandom().randint(2, 250)) for _ in range(3))


def translate(text, names):
    """Replace each of `names` in one pass, longest first."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda match: str(names[match[0]]), text)


def fetch(url):
    """The body of a successful answer, else None."""
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=30) as response:
        return response.read().decode()
    return None


class Container:
    def __init__(self, command, log, env=None):
        self.log = log
        self.env = {**BASE_ENVIRONMENT, **(env or {})}
        with log.open("w") as output:
            self.process = subprocess.Popen(
                command, env=self.env, cwd=log.parent, stdout=output, stderr=output
            )

    def await_(self, condition):
        def check():
            value = condition()
            assert value or self.process.poll() is None, self.log.read_text()
            return value

        return wait_until(check)

    def exec(self, *command, **env):
        return subprocess.run(
            command, env={**self.env, **env}, capture_output=True, text=True, timeout=120
        )

    def kill(self):
        # torchrun gives each of its workers a session of its own.
        if self.process.poll() is None:
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.kill()
        self.process.wait()


class Namespace:
    """A context manager. `objects` are the Secrets and ConfigMaps that pods may mount, and `names`
    maps the host names in their commands to local ones."""

    def __init__(self):
        self.objects = []
        self.names = {"/app/": f"{ROOT}/"}
        self.containers = []
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for container in self.containers:
            container.kill()
            print(f"---- {container.log.name}\n{container.log.read_text()[-5000:]}")
        self._folder.cleanup()

    def run(self, name, command, env=None):
        log = self.folder / f"{len(self.containers)}-{name}.log"
        self.containers.append(Container(command, log, env))
        return self.containers[-1]

    def add_secret(self, name, files):
        data = {key: base64.b64encode(value) for key, value in files.items()}
        self.objects.append({"kind": "Secret", "metadata": {"name": name}, "data": data})

    def secret(self, name):
        data = find(self.objects, "Secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}


class Pod:
    """A pod as an API server returns it, or one of a Deployment or, with an `index`, of an Indexed
    Job. `main` is its container."""

    def __init__(self, namespace, workload, index=None, ip=None):
        self.ip = ip or loopback_address()
        self._namespace = namespace
        self._index = index
        spec = workload["spec"].get("template", workload)["spec"]
        self._volumes = {volume["name"]: self._volume(volume) for volume in spec["volumes"]}
        self.sidecars = [self._start(sidecar) for sidecar in spec.get("initContainers", [])]
        [self._spec] = spec["containers"]
        self.main = self._start(self._spec)

    def passes(self, probe, container=None):
        container = container or self._spec
        if "exec" in container[probe]:
            names = self._names(container)
            command = [translate(word, names) for word in container[probe]["exec"]["command"]]
            return subprocess.run(command).returncode == 0
        request = container[probe]["httpGet"]
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", [])}
        port = ports.get(request["port"], request["port"])
        return fetch(f"http://{self.ip}:{port}{request['path']}") is not None

    def await_ready(self):
        self.main.await_(lambda: self.passes("readinessProbe"))
        assert self.passes("livenessProbe")

    def kill(self):
        for container in (*self.sidecars, self.main):
            container.kill()

    def _volume(self, volume):
        namespace = self._namespace
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = namespace.folder / (claim or f"{self.ip}-{volume['name']}")
        folder.mkdir(exist_ok=True)
        files = {}
        if "secret" in volume:
            files = namespace.secret(volume["secret"]["secretName"])
        elif "configMap" in volume:
            files = find(namespace.objects, "ConfigMap", volume["configMap"]["name"])["data"]
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _names(self, spec):
        mounts = {m["mountPath"]: self._volumes[m["name"]] for m in spec["volumeMounts"]}
        return {**self._namespace.names, **mounts, "0.0.0.0": self.ip}

    def _start(self, spec):
        names = self._names(spec)
        env = {} if self._index is None else {"JOB_COMPLETION_INDEX": str(self._index)}

        def expand(text):
            return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], translate(text, names))

        for variable in spec.get("env", []):
            source = variable.get("valueFrom")
            env[variable["name"]] = self._read(source) if source else expand(variable["value"])
        command = [expand(word) for word in spec["command"] + spec["args"]]
        container = self._namespace.run(spec["name"], command, env)
        if "startupProbe" in spec:
            container.await_(lambda: self.passes("startupProbe", spec))
        return container

    def _read(self, source):
        if reference := source.get("secretKeyRef"):
            return self._namespace.secret(reference["name"])[reference["key"]]
        return {
            "status.podIP": self.ip,
            "spec.nodeName": f"node-{self._index}",
            "metadata.labels['batch.kubernetes.io/controller-uid']": "the-job's-uid",
            "metadata.labels['batch.kubernetes.io/job-completion-index']": str(self._index),
            "metadata.annotations['batch.kubernetes.io/job-completion-index']": str(self._index),
        }[source["fieldRef"]["fieldPath"]]
