"""A default group that the client makes itself, and makes again after a recovery."""

from __future__ import annotations

from dataclasses import dataclass

from torch.distributed import PrefixStore, TCPStore

from meshkeeper_proto.messages import Claim, Joined

from . import recovery, rendezvous
from .recovery import Candidate
from .torch_adapter import groups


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
        self._unused: tuple[TCPStore, str] | None = None
        self._hosted: dict[str, TCPStore] = {}
        """By generation, on rank 0."""

    def open_store(self, timeout: float) -> str:
        # A join that timed out may have been granted all the same, with this store's address.
        self._unused = self._unused or rendezvous.open_store(timeout)
        return self._unused[1]

    def form(self, joined: Joined, timeout: float) -> list[Candidate]:
        """Build the generation's default group. Returns the candidates that are kept. Blocks."""
        earlier = list(self._hosted) if self.settings.keep_nccl else []
        self._hosted = {generation: self._hosted[generation] for generation in earlier}
        if self._unused:
            tcp = self._hosted[joined.generation] = self._unused[0]
            self._unused = None
        else:
            tcp = rendezvous.connect(joined.store_address, timeout)
        rank, size = self._claim.rank, self._claim.world_size
        store = PrefixStore("default_pg", tcp)
        groups.init_default(
            self.settings.backend, store, rank, size, timeout, self.settings.timeout
        )
        ours = PrefixStore("meshkeeper", tcp)
        kept = []
        if joined.recovered:
            nonce = int(joined.generation[:12], 16)
            kept = recovery.choose(ours, self.candidates, size, nonce, earlier)
        # So that nobody starts to train while another rank goes back to join again.
        rendezvous.barrier(ours, "standing", size)
        return kept

    def settle(self, kept: list[Candidate]) -> None:
        """Put the kept groups back into torch's tables, and let the other candidates go."""
        candidates, self.candidates = self.candidates, []
        for candidate in candidates:
            if candidate in kept:
                groups.attach(candidate.detached)
            else:
                recovery.drop(candidate)

    def close(self) -> None:
        self.settle([])
        if self._hosted:
            rendezvous.linger(next(reversed(self._hosted.values())))
        self._hosted, self._unused = {}, None
