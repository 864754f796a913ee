"""Where rank 0's store listens, and what ranks are told that can't reach it."""

import os
import re
import socket
import subprocess
import sys

import pytest

from meshkeeper import MeshkeeperError, RankLostError
from meshkeeper._runtime import tcp_store
from tests.client.kit import join
from tests.support.programs import require

# In a network namespace of its own, whose one interface has two addresses.
LISTENERS = """
import os, socket, psutil
from meshkeeper._runtime import addresses, tcp_store

names = {"node": "10.9.0.2", "self": "127.0.1.1"}
resolve = socket.getaddrinfo
socket.getaddrinfo = lambda host, *args, **kw: resolve(names.get(host, host), *args, **kw)
for variable, host in CASES:
    os.environ[variable] = host
    store = tcp_store.Host(addresses.of_worker(()))
    announced, port = store.open(10).rsplit(":", 1)
    assert announced == host
    sockets = psutil.Process().net_connections("tcp")
    [ip] = [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == int(port)]
    store.connect("generation").set("key", "value")
    print("all" if ip in ("::", "0.0.0.0") else ip)
    del os.environ[variable]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs network namespaces")
def test_the_store_listens_only_where_ranks_will_arrive():
    expected = {
        ("MESHKEEPER_HOST", "10.9.0.1"): "10.9.0.1",
        ("MESHKEEPER_HOST", "node"): "10.9.0.2",
        ("MESHKEEPER_HOST", "localhost"): "127.0.0.1",
        ("MESHKEEPER_HOST", "10.8.0.1"): "all",
        ("MESHKEEPER_HOST", "self"): "all",
        ("MASTER_ADDR", "10.9.0.1"): "10.9.0.1",
        ("MASTER_ADDR", "node"): "all",
    }
    require("unshare"), require("ip")
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        pytest.skip("this system allows no network namespaces")
    addresses = "ip addr add 10.9.0.1/32 dev lo && ip addr add 10.9.0.2/32 dev lo"
    shell = f'ip link set lo up; {addresses} && exec "$0" -c "$1"'
    script = f"CASES = {list(expected)}{LISTENERS}"
    command = ["unshare", "-rn", "sh", "-c", shell, sys.executable, script]
    done = subprocess.run(
        command, env=bare_environment(), capture_output=True, text=True, timeout=120
    )
    assert done.stdout.split() == list(expected.values()), done.stderr


def bare_environment():
    return {k: v for k, v in os.environ.items() if not k.startswith(("MESHKEEPER_", "MASTER_"))}


@pytest.mark.parametrize("timeouts", [(1, 2, 2), (2, 1, 2)])
def test_every_rank_is_told_of_an_address_that_one_cannot_reach(server, ranks, timeouts):
    def work(me):
        if me.rank == 1:  # Its loopback is not rank 0's, as on another host.
            dial = socket.create_connection
            socket.create_connection = lambda to, *args: dial(("127.0.0.2", to[1]), *args)
        me.sync()
        with pytest.raises(MeshkeeperError) as caught:
            join(timeout=timeouts[me.rank])
        return caught.value

    # With no name of its own to go by, rank 0 announces what its host name resolves to.
    def on_a_host_named_loopback(me):
        socket.gethostname = lambda: "127.0.0.1"
        return work(me)

    env = {"MESHKEEPER_HOST": None, "MASTER_ADDR": None}
    errors = ranks.run(on_a_host_named_loopback, 3, env=env)
    for error in errors:
        assert re.search(r"store at 127\.0\.0\.1:\d+.*MESHKEEPER_HOST", str(error)), error
    assert (type(errors[1]), errors[1].ranks) == (RankLostError, (0,))
    assert "loopback" in str(errors[1])


def test_an_address_that_is_no_host_name_is_named():
    with pytest.raises(RankLostError, match=r"a\.\.b:1 can't be reached.*MESHKEEPER_HOST"):
        tcp_store.connect("a..b:1", 1)
