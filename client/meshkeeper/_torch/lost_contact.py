"""Recognises the errors that a backend raises when a peer has gone, or doesn't come in time."""

from __future__ import annotations

import re

import torch.distributed as dist

from meshkeeper_proto.errors import RankLostError

# Autograd, futures and DDP's reducer pass a backend's error on as a RuntimeError with its text.
_FROM_A_BACKEND = re.compile(
    r"gloo[/\\]transport[/\\]|Gloo connectFullMesh failed|Application timeout caused pair closure"
    r"|NCCL communicator was aborted|nccl(Remote|System)Error|collective operation timeout"
)
_MISUSE_OF_NCCL = re.compile(r"ncclInvalid(Usage|Argument)")


def is_lost_contact(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return not _MISUSE_OF_NCCL.search(str(error))
    if isinstance(error, RuntimeError):
        return bool(_FROM_A_BACKEND.search(str(error)))
    return isinstance(error, RankLostError)
