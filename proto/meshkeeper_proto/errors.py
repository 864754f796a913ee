"""Every error that Meshkeeper raises. The class's name is its kind on the wire and in metrics."""

from collections.abc import Iterable


class MeshkeeperError(Exception):
    """The base of all of them.

    `ranks` are the ranks at fault, sorted. It is empty if the error is not about ranks, or if
    nobody can tell which they are.
    """

    def __init__(self, *args: object, ranks: Iterable[int] = ()) -> None:
        super().__init__(*args)
        self.ranks = tuple(sorted(set(ranks)))


class InvalidConfigError(MeshkeeperError, ValueError):
    """An argument, flag or environment variable has an unusable value."""


class InvalidMeshError(MeshkeeperError, ValueError):
    """A mesh definition, name or rank list is malformed, or doesn't fit the world."""


class MeshNotFoundError(MeshkeeperError):
    """No mesh, template or job has that name."""


class MeshConflictError(MeshkeeperError):
    """A request contradicts a definition that is stored or in use."""


class GroupMismatchError(MeshkeeperError):
    """Ranks wait for each other, because they asked for different groups."""


class MissingRanksError(MeshkeeperError):
    """The deadline passed before every member had asked."""


class RankLostError(MeshkeeperError):
    """A worker that the request needs has died or left."""


class DuplicateRankError(MeshkeeperError):
    """Another live process holds the rank."""


class CoordinatorUnavailableError(MeshkeeperError):
    """No coordinator could serve the request before the deadline."""


class AccessDeniedError(MeshkeeperError):
    """A token or a certificate was refused."""


class QuotaExceededError(MeshkeeperError):
    """Something new would take the token's jobs past one of its quotas."""


# Not a RuntimeError, which a retry loop for torch's errors would swallow.
class UnsafeSharingError(MeshkeeperError):
    """Duplicates that share one group were used in a way that only separate groups allow."""


class UnsafeSharingWarning(UserWarning):
    """Never issued. It is public, and programs name it in their filters of warnings."""


_CLASSES: list[type[MeshkeeperError]] = [MeshkeeperError, *MeshkeeperError.__subclasses__()]
KINDS = {cls.__name__: cls for cls in _CLASSES}


def error_of_kind(kind: str, message: str, ranks: Iterable[int] = ()) -> MeshkeeperError:
    """Rebuild an error. A kind from a newer release becomes a plain `MeshkeeperError`."""
    return KINDS.get(kind, MeshkeeperError)(message, ranks=ranks)
