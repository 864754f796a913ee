"""A simulated worker that is watched, whose collectives time out, and that can be made to stop."""

import math

from meshkeeper_proto.protocol import messages as m
from tests.simulation.worker import PeerFailed, Worker

_SAMPLE_SECONDS = 0.25
_PATIENCE = 1.0
_PACE_SECONDS = 2.0
LINE = "data.py:31 in read_shard"


class WatchedWorker(Worker):
    def __init__(self, world, claim, late):
        super().__init__(world, claim, late)
        self.session.watched = True
        self.program = [*self.program, ("exit",)]
        self._collective = None
        """The group of the collective that it is in."""
        self._moved_at = self._paced_at = self.clock.now
        self._has_operated = False
        self._told = None
        self.clock.after(_SAMPLE_SECONDS, self._sample)

    # ---- The script

    def _join(self):
        yield from self._sleep_if_planted()
        yield from super()._join()
        self.world.note_movement()

    def _get(self, *arguments):
        yield from self._sleep_if_planted()
        yield from super()._get(*arguments)
        self.world.note_movement()

    def _use(self, index, identity):
        if self.rank not in identity.ranks.sequence():
            return
        yield from self._sleep_if_planted()
        backend = self._collective = self.groups[identity]
        self._moved_at, self._has_operated = self.clock.now, True
        deadline = self.clock.now + self.world.collective_timeout
        try:
            for until in super()._use(index, identity):
                if self.clock.now >= deadline:
                    self._sever(backend)
                    raise PeerFailed("timed out")
                yield min(until, deadline)
        except PeerFailed as error:
            if self.plan.kind != "recover":
                self._send(m.Crash(f"RuntimeError: {error}", secondary=True))
            raise
        finally:
            self._collective, self._moved_at = None, self.clock.now
        self.world.note_movement()

    def _exit(self, index):
        yield from self._sleep_if_planted("does not exit")
        self.world.note_movement()

    def _sleep_if_planted(self, fault="sleeps"):
        if self.world.take_sleep(self, fault):
            yield from self._until(bool, math.inf)

    # ---- In place of the client's reporter

    def receive(self, stream, message):
        if not isinstance(message, m.Probe | m.Blame):
            super().receive(stream, message)
        elif isinstance(message, m.Probe) and stream is self.stream and self._is_reporting():
            self._send_positions(probe=message.id, stack=(LINE,) * message.stack)

    def _is_reporting(self):
        is_awake = self.state == "running" and self.clock.now >= self._paused_until
        is_seated = self.session.joined and not self.session.footing.is_parked
        return is_awake and is_seated and self.stream

    def _sample(self):
        if self.state == "running":
            self.clock.after(_SAMPLE_SECONDS, self._sample)
        if not self._is_reporting():
            return
        now = self.clock.now
        if self._told not in (None, (self.stream, self._moved_at)):
            self._told = None
            self._send_progress()
        if self._collective and not self._told and now - self._moved_at >= _PATIENCE:
            self._send_positions()
        if (seconds := now - self._paced_at) >= _PACE_SECONDS:
            self._paced_at = now
            self._send_progress(pace=m.Pace(seconds, seconds, 0, 0))

    def _send_positions(self, **fields):
        backends = sorted(self.groups.values(), key=lambda backend: backend is not self._collective)
        self._send_progress(positions=tuple(map(self._position, backends)), **fields)
        self._told = self._collective and (self.stream, self._moved_at)

    def _position(self, backend):
        started = backend.started[self.rank]
        head = backend.name, "", backend.identity.ranks, started
        if backend is not self._collective:
            return m.Position(*head)
        pending = (m.Operation("all_reduce", started),)
        return m.Position(*head, pending=pending, pending_seconds=self.clock.now - self._moved_at)

    def _send_progress(self, **fields):
        fields |= {"still_seconds": self.clock.now - self._moved_at}
        self._send(m.Progress(self._generation(), has_operated=self._has_operated, **fields))

    def _send(self, message):
        if self.stream:
            self.stream.up(message)
