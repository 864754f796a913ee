"""Why a worker of an elastic job has lost its seat, or gets none for now."""

from __future__ import annotations

from meshkeeper_proto.errors import DuplicateRankError, MeshkeeperError, RankLostError
from meshkeeper_proto.protocol.messages import Claim

from .lines import who


def paused(worker: Claim, failures: int, seconds: float) -> MeshkeeperError:
    count = "a failure" if failures == 1 else f"{failures} failures"
    return MeshkeeperError(
        f"it is the likely cause of {count}, so neither it nor a restart of it is given a rank "
        f"for {seconds:.0f} s",
        ranks=[worker.rank],
    )


def second_launch(worker: Claim, holder: Claim, seconds: float) -> DuplicateRankError:
    return DuplicateRankError(
        f"{who(worker)} waited {seconds:.0f} s for its turn in {worker.job}, where {who(holder)} "
        "still runs. It counts as part of a second launch, and not as a replacement, since ranks "
        "that weren't lost were claimed too. Give each launch and its replacements a "
        "MESHKEEPER_RUN_ID.",
        ranks=[worker.rank],
    )


def hung(worker: Claim, seconds: float) -> RankLostError:
    return RankLostError(
        f"{who(worker)} was evicted from {worker.job}, whose other ranks had waited {seconds:.0f} "
        "s for it in a recovery. This process should exit. If it was only slow, raise "
        "group_timeout.",
        ranks=[worker.rank],
    )
