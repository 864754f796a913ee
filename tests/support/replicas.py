"""Several real coordinators on one store."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers import Server
from tests.support.waiting import wait_until


class Replicas:
    """A context manager. `servers` are started, and each has found or become the leader."""

    def __init__(self, folder, store, count=3):
        self.servers = [Server(folder / f"replica-{i}", store=store) for i in range(count)]

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for server in self.servers:
            if server.process:
                server.kill()

    @property
    def addresses(self):
        return ",".join(server.address for server in self.servers)

    def start(self):
        """Start those that don't run."""
        down = [s for s in self.servers if s.process is None or s.process.poll() is not None]
        with ThreadPoolExecutor() as pool:
            list(pool.map(Server.start, down))

    def leader(self, but=None):
        """Wait for a leader. A frozen server must be left out with `but`."""

        def leads(server):
            with contextlib.suppress(OSError):
                return server is not but and server.metric("meshkeeper_leader")

        return wait_until(lambda: next(filter(leads, self.servers), None), what="a leader")
