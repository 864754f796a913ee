"""Tells what a peer's failure causes from a bug in the user's code.

That a peer is gone says little. When all ranks meet the same bug, the first to raise it exits, and
the others must raise it too instead of waiting for a replacement. Nor does the type say much, since
torch raises a plain `RuntimeError` for a closed connection and for a wrong shape alike. So what
counts is whether the exception, or one that led to it, comes from a backend.

A backend's error may still be this rank's own, as from a bad GPU. Its text doesn't always say so.
The coordinator finds that out instead, from which rank keeps failing first.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from meshkeeper_proto.errors import UnsafeSharingError

from .._torch.lost_contact import is_lost_contact

_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


def is_timeout(failure: str) -> bool:
    return bool(_TIMEOUT.search(failure))


def is_from_a_peer(
    error: BaseException, before: BaseException | None, results_in_doubt: bool
) -> bool:
    """`before` was being handled when the attempt began, and so is no cause of this error.

    With `results_in_doubt`, an operation has failed or was aborted. The user's code may have gone
    on with rubbish, from which any error can follow.
    """
    if not isinstance(error, Exception) and _checkpoint_failures(error) is None:
        return False
    chain = list(_chain(error, {id(before)}))
    if any(isinstance(link, UnsafeSharingError) for link in chain):
        return False
    return results_in_doubt or any(map(is_lost_contact, chain))


def _chain(error: object, seen: set[int]) -> Iterator[BaseException]:
    if isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        grouped = getattr(error, "exceptions", None)
        inner = grouped if isinstance(grouped, tuple) else _checkpoint_failures(error) or ()
        for link in (error.__cause__, error.__context__, *inner):
            yield from _chain(link, seen)


def _checkpoint_failures(error: BaseException) -> list[BaseException] | None:
    """The errors inside a `CheckpointException`, which is not even an `Exception`."""
    api = sys.modules.get("torch.distributed.checkpoint.api")  # It is slow to import.
    if api is None or not isinstance(error, api.CheckpointException):
        return None
    return [failure for failure, _ in error.failures.values()]
