"""A coordinator on a host of its own, and the means to start agents and ranks on other hosts."""

import json
import subprocess
import sys

from tests.client.agent.kit import Cluster
from tests.support.network import HOST_VARIABLE, Network
from tests.support.ranks import Ranks
from tests.support.waiting import wait_until

NETWORKS = {
    "names that are loopback": {"names": "loopback"},
    "names that don't resolve": {"names": "nothing"},
    "two interfaces": {"interfaces": 2},
    "IPv6 only": {"ipv6": True, "names": "nothing"},
}


class Site:
    def __init__(self, folder, stack, **arguments):
        self._folder, self._stack = folder, stack
        self.network = stack.enter_context(Network(folder / "network", **arguments))
        self.head = self.network.add("head")
        self.address = self.head.endpoint(7000)
        self.start_coordinator()
        self.cluster = stack.enter_context(Cluster(folder))
        self.cluster.env["MESHKEEPER_ADDRESS"] = self.address
        self.ranks = stack.enter_context(
            Ranks(folder / "ranks", {"MESHKEEPER_ADDRESS": self.address})
        )

    def host(self, name):
        return self.network.hosts.get(name) or self.network.add(name)

    def start_coordinator(self):
        flags = ["--listen", self.address, "--metrics", "127.0.0.1:0"]
        flags += ["--store", f"sqlite:{self._folder / 'meshkeeper.db'}"]
        self.coordinator = self._serve(self.head, "listening on", "serve", *flags)

    def start_sidecar(self, name):
        """Returns its address."""
        address = f"unix:{self._folder / name}.socket"
        flags = ["--listen", address, "--upstream", self.address]
        self._serve(self.host(name), "relaying", "sidecar", *flags)
        return address

    def launch(self, name, *flags, **arguments):
        """`meshkeeper launch` on a host. It takes the arguments of `Cluster.start`."""
        on_host = {HOST_VARIABLE: str(self.host(name).pid)}
        return self.cluster.start(name, *flags, **arguments, **on_host)

    def vanish(self, node):
        """As at a loss of power: the host's sockets are never closed."""
        self.network.isolate(self.host(node.name))
        node.kill()

    def run(self, *words):
        """What a command of `meshkeeper` prints."""
        command = [*self.head.prefix, sys.executable, "-m", "meshkeeper", *words]
        return subprocess.check_output(command, env=self.cluster.env, timeout=60)

    def ask(self, *words):
        return json.loads(self.run(*words, "-o", "json"))

    def node_states(self):
        nodes = self.ask("describe", "job")["job"]["node_list"]
        return {node["host"]: node["state"] for node in nodes}

    def _serve(self, host, says_when_ready, *words):
        log = self._folder / f"{host.name}-{words[0]}.log"
        command = [*host.prefix, sys.executable, "-m", "meshkeeper_server", *words]
        with log.open("w") as file:
            process = self._stack.enter_context(subprocess.Popen(command, stdout=file, stderr=file))
        self._stack.callback(process.kill)
        wait_until(lambda: says_when_ready in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process
