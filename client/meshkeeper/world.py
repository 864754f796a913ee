"""A default group that the client makes itself, and makes again after a recovery."""

from __future__ import annotations

import sys
from dataclasses import dataclass

from torch.distributed import PrefixStore

from meshkeeper_proto.messages import Claim, Joined

from . import recovery, rendezvous
from .recovery import Candidate
from .torch_adapter import backends, groups, traffic


@dataclass(frozen=True, slots=True)
class WorldSettings:
    backend: str
    timeout: float | None
    keep_nccl: bool


class OwnWorld:
    def __init__(self, claim: Claim, settings: WorldSettings) -> None:
        self.settings = settings
        self.candidates: list[Candidate] = []
        """Groups from before a recovery that is under way."""
        self._claim = claim
        self._host = rendezvous.Host()
        self._stores_in_use: set[str] = set()
        """The generations over whose stores NCCL groups that may be kept were built."""
        self._has_formed = False
        if "gloo" in backends.kinds(settings.backend):
            traffic.install()

    def open_store(self, timeout: float) -> str:
        # Closing the others frees every thread, on any rank, that waits for a key in them.
        self._host.close_all_but(self._stores_in_use)
        return self._host.open(timeout)

    def form(self, joined: Joined, timeout: float) -> list[Candidate]:
        """Build the generation's default group. Returns the candidates that are kept. Blocks."""
        rank, size = self._claim.rank, self._claim.world_size
        if rank == 0:
            tcp = self._host.connect(joined.generation)
        else:
            tcp = rendezvous.connect(joined.store_address, timeout)
        # A generation that rank 0 never heard of leaves its store to the next.
        store = PrefixStore(joined.generation, tcp)
        hook = sys.excepthook
        groups.init_default(
            self.settings.backend, store, rank, size, timeout, self.settings.timeout
        )
        if self._has_formed:  # torch wraps it each time, to put the rank before a traceback.
            sys.excepthook = hook
        self._has_formed = True
        ours = PrefixStore("meshkeeper", store)
        kept: list[Candidate] = []
        needed: set[str] = set()
        if joined.recovered:
            nonce = int(joined.generation[:12], 16)
            kept, needed = recovery.choose(ours, self.candidates, size, nonce, self._stores_in_use)
        # So that nobody starts to train while another rank goes back to join again.
        rendezvous.barrier(ours, "standing", size)
        if rank == 0 and self.settings.keep_nccl:
            self._stores_in_use = {*needed, joined.generation}
        return kept

    def settle(self, kept: list[Candidate]) -> None:
        candidates, self.candidates = self.candidates, []
        recovery.settle(candidates, kept)

    def close(self) -> None:
        self.settle([])
        self._host.close()
