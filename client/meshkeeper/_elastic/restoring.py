"""Puts together each rank's state from the copies of the newest commit.

A rank first gets a whole copy of its shard, from any replica. If entries differed between the
replicas, it then replaces those: with its own at the same size, and else with what `merge` makes of
all the old replicas' values.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError, MeshkeeperError
from meshkeeper_proto.model.text import quoted

from . import entries, handover, snapshot, state_dicts
from .copies import Copies, Copy
from .entries import KeyPath
from .positions import MeshPosition, Target
from .replicas import Replicas
from .votes import Topic, Voters

Merge: TypeAlias = Callable[[KeyPath, list[Any]], Any]


class Restoration:
    """One call of `restore`. All ranks go through it together."""

    def __init__(self, peers: Voters, copies: Copies, target: Target, merge: Merge | None) -> None:
        """Raises if this rank's arguments or copies don't fit."""
        if merge is not None and not callable(merge):
            raise InvalidConfigError(f"merge takes a function, not {quoted(merge)}")
        self._peers, self._copies, self._target, self._merge = peers, copies, target, merge
        self._shards_held = {
            target.shard_at(target.counterpart(copy.positions)): copy
            for copy in copies.held
            if copy.is_whole
        }

    def run(self, replicas: Replicas, positions: tuple[MeshPosition, ...]) -> Any:
        """`positions` are this rank's, in each mesh that it has now."""
        needs = [[shard] for shard in replicas.shards]
        fetched = handover.fetch(self._peers, self._copies, needs, self._shards_held)
        if fetched is None:
            return None
        (whole,) = fetched.values()
        owners, objection = [], None
        try:
            self._check_that_compared(whole)
            owners = self._owners(whole)
            state = self._rebuild(whole)
        except MeshkeeperError as error:
            objection = error
        (any_differ,) = self._peers.tally(Topic.RESTORE, bool(owners), objection=objection)
        # After a change of size all replicas need the same. Each fetches a share, and they pool.
        is_pooled = self._is_resized(whole)
        wanted = replicas.share_of(owners) if is_pooled else owners
        parts = self._fetch_own_entries(wanted, replicas) if any_differ else {}
        if parts is None:
            return None
        if is_pooled:
            replicas.pool(self._copies, owners, parts)
        sources = [parts[owner] for owner in owners]
        differing = self._agree_on_differing(whole, sources) if any_differ else []
        whole.positions = positions  # The copy is this rank's from now on.
        self._copies.keep([whole, *parts.values()])
        self._copies.differing = differing

        if self._is_resized(whole) and self._merge:
            values = [self._rebuild(source) for source in sources]
            for path in differing:
                merged = self._merge(path, [entries.get(value, path) for value in values])
                state = entries.put(state, path, merged)
        elif not self._is_resized(whole) and sources and sources[0].buffer is not whole.buffer:
            own = self._rebuild(sources[0])
            for path in whole.comparison.differing:
                state = entries.put(state, path, entries.get(own, path))
        state_dicts.complete_optimizers(state)
        return state

    def _rebuild(self, copy: Copy) -> Any:
        return snapshot.rebuild(copy.outline, copy.buffer, self._target)

    def _check_that_compared(self, whole: Copy) -> None:
        """Another rank's copy will do only if the commit compared that rank with this one."""
        along, target = whole.comparison.along, self._target
        holder = target.counterpart(whole.positions)
        if along is not None and set(holder.outside(along)) != set(target.position.outside(along)):
            raise InvalidMeshError(
                f"restore was passed replicated={sorted(target.replicated)}, but the commit "
                f"followed one with replicated={sorted(along)}. Name the same dims each time."
            )

    def _origin(self, whole: Copy) -> MeshPosition:
        return self._target.counterpart(whole.comparison.origin)

    def _is_resized(self, whole: Copy) -> bool:
        """Only for a copy with entries that differed."""
        return bool(whole.comparison.differing) and self._target.is_resized(self._origin(whole))

    def _owners(self, whole: Copy) -> list[str]:
        """The positions, at the commit, of the ranks whose own entries this one needs."""
        comparison = whole.comparison
        if not comparison.differing:
            return []
        if self._is_resized(whole) and comparison.along == self._target.replicated:
            self._require_merge(comparison.differing)
        return list(map(str, self._target.predecessors(self._origin(whole))))

    def _fetch_own_entries(
        self, owners: Sequence[str], replicas: Replicas
    ) -> dict[str, Copy] | None:
        """A rank's keeper gets the same, since the next death may come before the next commit."""
        asked = self._peers.gather(owners)
        needs = [list(names) for names in asked]
        for names, keeper in zip(asked, replicas.keepers, strict=True):
            if keeper is not None:
                needs[keeper] += names
        offer = {
            str(position): part
            for copy in self._copies.held
            if (part := copy.own_entries_only())
            for position in copy.comparison.origin
        }
        unique = [list(dict.fromkeys(names)) for names in needs]
        return handover.fetch(self._peers, self._copies, unique, offer)

    def _agree_on_differing(self, whole: Copy, sources: Sequence[Copy]) -> list[KeyPath]:
        """The entries that differed along the dims which are replicated now.

        A commit that came before `restore` compared all ranks, so it found more than these.
        """
        differing, objection = whole.comparison.differing, None
        if sources and whole.comparison.along != self._target.replicated:
            checksums = (source.comparison.checksums for source in sources)
            differing = list(entries.differing(functools.reduce(entries.in_common, checksums)))
        try:
            if self._is_resized(whole):
                self._require_merge(differing)
        except MeshkeeperError as error:
            objection = error
        self._peers.vote(Topic.RESTORE, objection=objection)
        return differing

    def _require_merge(self, differing: Sequence[KeyPath]) -> None:
        if differing and self._merge is None:
            raise MeshkeeperError(
                "the job's size has changed, and these entries of the commit differed between its "
                f"replicas, so they belong to no rank now: {entries.name_all(differing)}. Pass "
                "restore a `merge(path, values)` that returns this rank's value. The commit is "
                "kept."
            )
