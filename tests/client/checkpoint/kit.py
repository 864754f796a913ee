"""Nodes' memories in this process, and checkpoints that are saved in torch's order of calls."""

import os
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from meshkeeper._agent.memory import holder
from meshkeeper._agent.memory.node_memory import NodeMemory
from meshkeeper._agent.memory.primary_state import AgentContext, MemoryPeer
from meshkeeper.checkpoint import MeshkeeperFileSystem
from tests.support.waiting import wait_until


def new_memory(host, folder, context, limit=8 << 30):
    listener = socket.create_server(("127.0.0.1", 0))
    own = MemoryPeer(f"127.0.0.1:{listener.getsockname()[1]}", host)
    return NodeMemory(listener, own, Path(tempfile.mkdtemp(dir=folder)), limit, context)


class Memories:
    """One launch. `files` has a file system for each node of the round."""

    def __init__(self, key="key", job="job"):
        self.key, self.job, self.round, self.nodes, self.said = key, job, 0, {}, []
        self._folder = tempfile.TemporaryDirectory()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.lose(*self.nodes)
        self._folder.cleanup()

    def start_round(self, hosts, limit=1 << 30):
        self.round += 1
        context = AgentContext(self.job, self.said.append, lambda number: number == self.round)
        for host in set(hosts) - self.nodes.keys():
            self.nodes[host] = new_memory(host, self._folder.name, context, limit)
        self.seated = [self.nodes[host] for host in hosts]
        self.agents = [node.begin_round(self.key, self.round) for node in self.seated]
        self.files = [
            MeshkeeperFileSystem(agent, skip_instance_cache=True) for agent in self.agents
        ]
        self.seated[0].lead(self.round, [node.own for node in self.seated])
        return self.files

    def lose(self, *hosts):
        for host in hosts:
            self.nodes.pop(host).close()

    def status(self):
        return self.seated[0].status()

    def has_safe(self, path):
        wait_until(lambda: self.status().in_memory.path == str(path), 20, f"copies of {path}")
        revision = self.seated[0]._primary._revision
        wait_until(lambda: all(n.holder.current.revision >= revision for n in self.seated), 20)

    def finish(self, has_succeeded=True):
        """All nodes leave at once. Returns their complaints."""

        def leave(node):
            node.hand_over(has_succeeded)
            complaints = node.finish(has_succeeded)
            node.close()
            return complaints

        with ThreadPoolExecutor() as pool:
            return [text for each in pool.map(leave, self.nodes.values()) for text in each]


class StorageGate:
    """Stands between the nodes and storage, for the bytes of files."""

    def __init__(self, monkeypatch):
        self._open, self.error, self.waiting = threading.Event(), None, 0
        self._open.set()
        plain = holder.write_whole

        def write_whole(path, blocks):
            self.waiting += 1
            self._open.wait()
            self.waiting -= 1
            if self.error:
                raise OSError(self.error, os.strerror(self.error))
            plain(path, blocks)

        monkeypatch.setattr(holder, "write_whole", write_whole)

    def close(self):
        self._open.clear()

    def open(self):
        self._open.set()

    @contextmanager
    def closed(self):
        self.close()
        try:
            yield
        finally:
            self.open()


def shard(label, rank, size):
    text = f"{label}/{rank};".encode()
    return (text * (size // len(text) + 1))[:size]


def save_shards(files, folder, label, size=3000):
    for rank, own in enumerate(files):
        own.makedirs(str(folder), exist_ok=True)
        own.pipe(f"{folder}/__{rank}_0.distcp", shard(label, rank, size))


def save(files, folder, label, size=3000):
    save_shards(files, folder, label, size)
    first, marker = files[0], f"{folder}/.metadata"
    first.pipe(f"{marker}.tmp", f"{label} {len(files)} {size}".encode())
    if first.exists(marker):
        first.rm(marker)
    first.rename(f"{marker}.tmp", marker)


def load(files, folder):
    """The label of a checkpoint, of which every byte is checked. None if it is not whole."""
    if not files.exists(f"{folder}/.metadata"):
        return None
    label, ranks, size = files.cat_file(f"{folder}/.metadata").decode().split()
    for rank in range(int(ranks)):
        found = files.cat_file(f"{folder}/__{rank}_0.distcp")
        assert found == shard(label, rank, int(size)), f"{folder} mixes {label} and {found[:20]}"
    return label


def names_in(files, folder):
    return sorted(path.rpartition("/")[2] for path in files.ls(str(folder), detail=False))
