"""A real coordinator process on loopback."""

import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request

import grpc
from prometheus_client.parser import text_string_to_metric_families

from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.support.waiting import wait_until


class Server:
    """`meshkeeper-server serve`. After a stop or a kill, `start` brings it back on its ports."""

    def __init__(self, folder, *flags, store=None, env=None, module="meshkeeper_server"):
        folder.mkdir(parents=True, exist_ok=True)
        self.store = store or f"sqlite:{folder / 'meshkeeper.db'}"
        self.flags = flags
        self.env = env
        self.module = module
        self.log = folder / "server.log"
        self.address = self.metrics_address = "127.0.0.1:0"
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        command = [sys.executable, "-m", self.module, "serve", "--store", self.store]
        command += ["--listen", self.address, "--metrics", self.metrics_address, *self.flags]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=log, text=True, env=self.env
            )
        try:
            self._await_ready()
        except BaseException:
            self.kill()
            raise
        return self

    def _await_ready(self):
        found = re.match(r"listening on (\S+), metrics on (\S+)", self.process.stdout.readline())
        assert found, self.log.read_text()
        self.address, self.metrics_address = found.groups()
        wait_until(lambda: self.http("/readyz")[0] == 200, what="the server to be ready")

    def stop(self):
        """Returns the exit status."""
        return self._end(signal.SIGTERM)

    def kill(self):
        self._end(signal.SIGKILL)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _end(self, number):
        self.process.send_signal(number)
        self.process.stdout.close()
        return self.process.wait(30)

    def http(self, path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{self.metrics_address}{path}", timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels, or None if there are none."""
        families = text_string_to_metric_families(self.http("/metrics")[1])
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def call(self, method, request):
        """One call without credentials. A stream of pages comes back as a list."""
        with grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            answer = getattr(CoordinatorStub(channel), method)(request, timeout=30)
            return list(answer) if method.startswith("List") else answer

    def apply(self, *meshes):
        return self.call("Apply", pb.ApplyRequest(meshes=map(codec.write_mesh, meshes)))

    def get(self, kind, job=""):
        """`kind` is "jobs", "meshes", "groups" or "workers"."""
        pages = self.call(f"List{kind.title()}", pb.ListRequest(job=job))
        return [item for page in pages for item in getattr(page, kind)]

    def describe(self, job):
        return self.call("DescribeJob", pb.NameRequest(name=job))
