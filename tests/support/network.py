"""Hosts in Linux namespaces, each with its own addresses, host name and /etc/hosts.

A sleeping process holds each host's namespaces, and one more holds the switches. Nothing is added
to the machine's own network, and all is gone once those processes are. Hosts share the machine's
files, as if they were on shared storage.
"""

import ctypes
import os
import subprocess
import sys

import pytest

from tests.support.programs import require

HOST_VARIABLE = "TEST_HOST_PID"
"""Has a rank or an agent that a test starts enter the host whose `pid` it names."""

_libc = ctypes.CDLL(None, use_errno=True)
_FILTER = "table inet faults {{ chain {0} {{ type filter hook {0} priority 0; {1}; }}; }}"


def enter(pid):
    """Move the calling process, which must have one thread, to a host."""
    folder = os.getcwd()
    for kind in ("net", "uts", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if _libc.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"can't enter the {kind} namespace of {pid}")
    os.chdir(folder)


class Host:
    def __init__(self, name):
        self.name, self.addresses = name, []
        self._holder = subprocess.Popen(
            [require("unshare"), "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "this system allows no namespaces"
        self.pid = self._holder.pid
        self.prefix = [require("nsenter"), f"--target={self.pid}", "-n", "-u", "-m", "--wd=."]
        """Put before a command, it runs that on this host."""
        self.env = {
            HOST_VARIABLE: self.pid,
            **dict.fromkeys(("MESHKEEPER_HOST", "MASTER_ADDR", "GLOO_SOCKET_IFNAME")),
        }
        """For a rank on this host, with no address set by hand."""
        self.shell(f"hostname {name}; ip link set lo up")

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True, timeout=60)

    def endpoint(self, port):
        address = self.addresses[0]
        return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"

    def drop(self, what):
        """Silently drop the packets that arrive from other hosts and match an nftables rule."""
        self.shell(f"nft '{_FILTER.format('input', f'iif != lo {what} drop')}'")

    def heal(self):
        self.shell("nft flush ruleset")

    def close(self):
        self._holder.kill()
        self._holder.communicate()


class Network:
    """`names` says what a host's name resolves to: its last address, loopback or nothing."""

    def __init__(self, folder, names="address", interfaces=1, ipv6=False):
        if sys.platform != "linux" or os.geteuid() != 0:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("namespaces need root on Linux")
        require("ip"), require("nft")
        folder.mkdir(parents=True)
        self._folder, self._names, self._interfaces, self._ipv6 = folder, names, interfaces, ipv6
        self.hosts = {}
        self._switches = Host("switches")
        for net in range(interfaces):
            self._switches.shell(f"ip link add name net{net} up type bridge")
        (folder / "nsswitch.conf").write_text("hosts: files\n")  # No test asks a name server.

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for host in (*self.hosts.values(), self._switches):
            host.close()

    def add(self, name):
        host = self.hosts[name] = Host(name)
        number = len(self.hosts)
        for net in range(self._interfaces):
            host.addresses.append(
                f"fd00:{net + 1}::{number}" if self._ipv6 else f"10.{net}.0.{number}"
            )
            port, mask = f"port{net}-{number}", "64 nodad" if self._ipv6 else "24"
            self._switches.shell(
                f"ip link add name {port} master net{net} up type veth "
                f"peer name eth{net} netns {host.pid}"
            )
            host.shell(f"ip addr add {host.addresses[-1]}/{mask} dev eth{net}")
            host.shell(f"ip link set eth{net} up")
        for each in self.hosts.values():
            self._write_names(each)
        host.shell(f"mount --bind {self._folder / name} /etc/hosts")
        host.shell(f"mount --bind {self._folder / 'nsswitch.conf'} /etc/nsswitch.conf")
        return host

    def cut(self, some, others, net=None):
        """No packet passes between the two sets of hosts, on one network or on any."""
        for here, there in ((some, others), (others, some)):
            lists = [h.addresses if net is None else h.addresses[net : net + 1] for h in there]
            addresses = ", ".join(address for addresses in lists for address in addresses)
            for host in here:
                host.drop(f"{'ip6' if self._ipv6 else 'ip'} saddr {{ {addresses} }}")

    def isolate(self, host):
        self.cut([host], [other for other in self.hosts.values() if other is not host])

    def heal(self):
        for host in self.hosts.values():
            host.heal()

    def _write_names(self, host):
        lines = ["127.0.0.1 localhost", "::1 localhost"]
        for other in self.hosts.values() if self._names != "nothing" else ():
            is_loopback = other is host and self._names == "loopback"
            lines.append(f"{'127.0.1.1' if is_loopback else other.addresses[-1]} {other.name}")
        (self._folder / host.name).write_text("\n".join(lines) + "\n")
