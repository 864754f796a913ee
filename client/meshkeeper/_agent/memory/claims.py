"""Which staging folder serves a path, and whether another job is using that path."""

from __future__ import annotations

import errno
import os
import threading
from contextlib import closing, suppress

from ...checkpoint import _paths as paths
from ...checkpoint._wire import Channel
from .primary_state import PrimaryState, public_name, superseded_by
from .staging import StagingFolder

_PATHS_NOTED = 64
_PROBE_SECONDS = 2.0


class Claims:
    def __init__(self, shared: PrimaryState) -> None:
        self._shared, self._launch = shared, public_name(shared.key)
        self.stagings: dict[str, StagingFolder] = {}
        """By their roots. The dictionary is replaced, and never changed in place."""
        self._lock = threading.RLock()
        self._surveyed: set[str] = set()
        self._foreign: dict[str, list[StagingFolder]] = {}
        self._claimed: dict[str, str] = {}
        """The latest paths that were written or deleted, and their roots."""
        self._noted: dict[str, object] = {}
        """By root: the `_claimed` that other jobs can read there."""

    def adopt(self, root: str) -> StagingFolder | None:
        """Take over what earlier terms have left in a folder, and so lock them out."""
        with self._lock:
            found, own = StagingFolder.all_in(root), self.own_in(root)
            self._foreign.pop(root, None)
            if foreign := [staging for staging in found if staging.launch != self._launch]:
                self._foreign[root] = foreign
            ours = sorted((s for s in found if s.launch == self._launch), key=lambda s: s.term)
            if not ours:
                return None
            if ours[-1].term > own.term:
                self._shared.close()
                raise superseded_by(ours[-1].term)
            if ours[-1].term < own.term:
                try:
                    own.take_over(ours[-1])
                except FileNotFoundError:
                    return self.adopt(root)
                with suppress(OSError):  # The record is then written again, which will tell why.
                    own.finish_moves()
                    self.note_owner(own)
            for earlier in ours[:-1]:
                earlier.remove()
            self.stagings = {**self.stagings, root: own}
            return own

    def survey(self, path: str) -> None:
        """Before storage is believed: a launch that was killed may have moved in half a folder."""
        with self._lock:
            for folder in paths.lineage(path):
                if folder not in self._surveyed:
                    self.adopt(folder)
                    for staging in self._foreign.get(folder, ()):
                        with suppress(OSError):
                            if staging.has_moves_left() and not _is_running(staging):
                                self._wind_up(staging)
                    self._surveyed.add(folder)

    def claim(self, path: str) -> str:
        """Returns the root for a file, a checkpoint's folder or a deletion."""
        with self._lock:
            if self._claimed.get(path) in self.stagings:
                return self._claimed[path]
            self._surveyed.discard(paths.parent(path))
            self.survey(path)
            self._refuse_if_in_use(path)
            nearest = _nearest_root(path)
            # The outermost is best, since the user is less likely to delete it.
            above = (folder for folder in paths.lineage(nearest) if folder in self.stagings)
            usable = [folder for folder in above if _device(folder) == _device(nearest)]
            root = usable[-1] if usable else nearest
            self._claimed = dict([*self._claimed.items(), (path, root)][-_PATHS_NOTED:])
            if not usable:
                self.create(root)
            return root

    def create(self, root: str) -> None:
        with self._lock:
            staging = self.own_in(root)
            staging.create()
            self._noted.pop(root, None)
            self.note_owner(staging)
            self.stagings = {**self.stagings, root: staging}

    def release(self, root: str) -> None:
        with self._lock:
            staging = self.stagings[root]
            self.stagings = {r: s for r, s in self.stagings.items() if r != root}
            staging.remove()

    def note_owner(self, staging: StagingFolder) -> None:
        shared = self._shared
        job, host, address = shared.context.job, shared.own.host, shared.own.address
        if self._noted.get(staging.root) is not (claimed := self._claimed):
            staging.note_owner(job=job, host=host, address=address, paths=list(claimed))
            self._noted[staging.root] = claimed

    def own_in(self, root: str) -> StagingFolder:
        return StagingFolder.of(root, self._launch, self._shared.term)

    def _refuse_if_in_use(self, path: str) -> None:
        for staging in (s for f in paths.lineage(path) for s in self._foreign.get(f, ())):
            owner = staging.owner()
            uses_it = any(paths.is_within(theirs, path) for theirs in owner.get("paths", ()))
            if not (uses_it or owner.get("job") == self._shared.context.job):
                continue
            if not _is_running(staging):
                with suppress(OSError):
                    self._wind_up(staging)
            elif uses_it:
                text = f"the job {owner['job']} on {owner['host']} is saving there too"
                raise OSError(errno.EBUSY, text, path)

    def _wind_up(self, staging: StagingFolder) -> None:
        taken = StagingFolder.of(staging.root, f"{staging.launch}x", staging.term)
        taken.take_over(staging)
        taken.finish_moves()
        taken.remove()


def _is_running(staging: StagingFolder) -> bool:
    if address := staging.owner().get("address"):
        with suppress(OSError, ValueError), closing(Channel.to(address, _PROBE_SECONDS)) as channel:
            return bool(channel.call("name") == staging.launch)
    return False


def _nearest_root(path: str) -> str:
    """The nearest folder from which a rename can reach the path."""
    if not paths.is_local(path):
        return paths.parent(path)
    above = next(filter(os.path.isdir, paths.lineage(paths.parent(path))))
    is_apart = _device(path) != _device(above) or not os.access(above, os.W_OK)
    return path if os.path.isdir(path) and is_apart else above


def _device(path: str) -> int:
    with suppress(OSError):
        return os.stat(path).st_dev if paths.is_local(path) else 0
    return -1
