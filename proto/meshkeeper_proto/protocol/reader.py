"""Reads and validates workers' messages, at a cost that follows their size."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from google.protobuf.message import Message

from ..errors import InvalidMeshError
from ..limits import (
    MAX_GROUPS_PER_REQUEST,
    MAX_GROUPS_PER_WORKER,
    MAX_LINK_JOBS,
    MAX_WORLD_SIZE,
)
from ..model.identity import Identity
from ..model.interning import interner
from ..model.link import LinkDefinition
from ..model.mesh import Mesh
from ..model.ranks import Ranks
from ..model.slices import Slices
from ..model.text import (
    check_job_name,
    check_label,
    check_mesh_name,
    check_template_name,
    printable,
)
from ..v1 import meshkeeper_pb2 as pb
from . import codec, links, progress
from . import messages as m

Value = TypeVar("Value")
Encoded = TypeVar("Encoded", bound=Message)

_MAX_CONSUMED = 2**31
_CACHE_BYTES = 16 << 20
_RECENT_BYTES = 1 << 20
QUICK_RANKS = 8192
"""The most that are expanded and hashed for one worker's message, if it is read quickly."""
_QUICK_BLOCKS = 512
"""A block takes as long to read as some twenty ranks."""

_intern = interner()


class CostlyMessage(Exception):
    """A message names too many ranks, in lists not seen before, to be read quickly."""

    def __init__(self, longest: int) -> None:
        self.longest = longest
        """The size of its longest list."""


class _UnknownPhase(Exception):
    pass


class WorkerReader:
    """Reads workers' messages. Many ranks send the same identity or mesh, so those are cached."""

    def __init__(self) -> None:
        self._identities: _Cache[Identity] = _Cache(_CACHE_BYTES)
        self._recent_wants: _Cache[tuple[Identity, int]] = _Cache(_RECENT_BYTES)
        self._recent_states: _Cache[m.GroupState] = _Cache(_RECENT_BYTES)
        self._meshes: _Cache[Mesh] = _Cache(_CACHE_BYTES)
        self._members: _Cache[Ranks] = _Cache(_CACHE_BYTES)
        self._links: _Cache[LinkDefinition] = _Cache(_RECENT_BYTES)
        self._expanded = 0
        self._expanded_for_progress = 0
        self._quickly, self._longest = False, MAX_WORLD_SIZE
        self._new_ranks = self._new_blocks = 0
        """In the lists of the current message that no cache had."""

    def for_batch(self) -> WorkerReader:
        """A reader with the same caches, and a limit of its own on the ranks that it expands."""
        reader = copy.copy(self)
        reader._expanded = reader._expanded_for_progress = 0
        return reader

    def read(
        self, message: pb.WorkerMessage, quickly: bool = False, longest: int = MAX_WORLD_SIZE
    ) -> m.FromWorker | None:
        """None for a kind of message that only a newer release knows, and for dropped progress.

        It raises `CostlyMessage` if it can't be read `quickly`, or has a list past `longest`.
        """
        self._quickly, self._longest = quickly, longest
        self._new_ranks = self._new_blocks = 0
        match message.WhichOneof("body"):
            case "hello":
                return self._hello(message.hello)
            case "mesh":
                return self._mesh_request(message.mesh)
            case "acquire":
                return self._acquire(message.acquire)
            case "report":
                return self._report(message.report)
            case "inquire":
                return m.Inquire(message.inquire.request, message.inquire.withdraw)
            case "goodbye":
                return m.Goodbye(message.goodbye.died)
            case "confirm":
                return m.Confirm(message.confirm.generation, message.confirm.rank)
            case "crash":
                return progress.read_crash(message.crash, self._read_members)
            case "link":
                return links.read_state(message.link, self._link)
            case "progress":
                # An error would dismiss the worker, which watching must never do.
                with suppress(InvalidMeshError):
                    return progress.read_progress(message.progress, self._read_members)
        return None

    def _read_members(self, message: pb.RankList) -> Ranks:
        encoded = message.SerializeToString()
        members = self._members.get(encoded)
        if members is None:
            # Counted apart, so that progress can't use up the share of a request in its batch.
            self._expanded_for_progress = self._count([message], self._expanded_for_progress)
            members = codec.read_ranks(message)
            self._members.put(encoded, members)
        return members

    def _hello(self, hello: pb.Hello) -> m.Hello:
        if not hello.rank < hello.world_size <= MAX_WORLD_SIZE:
            raise InvalidMeshError(
                f"rank {hello.rank} can't be part of a world of {hello.world_size}; "
                f"a world has 1 to {MAX_WORLD_SIZE} ranks"
            )
        claim = m.Claim(
            _intern(check_job_name(hello.job)),
            hello.rank,
            _intern(hello.world_size),
            _intern(printable(hello.host)),
            hello.pid,
            _intern(check_label("the run id", hello.run_id)),
            _intern(check_label("the launch id", hello.launch_id)),
            _read_node(hello.node) if hello.HasField("node") else None,
            _intern(check_label("the release", hello.release)),
            launch_rank=hello.launch_rank if hello.HasField("launch_rank") else None,
            spare=hello.spare,
            watch_only=hello.watch_only,
            agent=hello.agent,
        )
        join = None
        if hello.HasField("join"):
            mesh = hello.join.mesh and check_mesh_name(hello.join.mesh)
            join = m.Join(hello.join.request, printable(hello.join.store_address), mesh)
        report = self._report(hello.report) if hello.HasField("report") else None
        return m.Hello(
            hello.epoch,
            claim,
            hello.generation,
            hello.parked,
            hello.recovering,
            join,
            report,
            hello.generation_number,
            hello.watched,
            terms=_read_terms(hello.terms) if hello.HasField("terms") else None,
            beacon=printable(hello.beacon),
            origin=_read_origin(hello.origin) if hello.HasField("origin") else None,
            on_probation=hello.on_probation,
        )

    def _mesh_request(self, request: pb.MeshRequest) -> m.MeshRequest:
        name = _intern(check_mesh_name(request.name))
        mesh = self._mesh(request.definition) if request.HasField("definition") else None
        if mesh and mesh.name != name:
            raise InvalidMeshError(f"a request for mesh {name} defines {mesh.name}")
        site, wants = _intern(printable(request.site)), self._wants(request.wants)
        template = request.template and check_template_name(request.template)
        if template and mesh:
            raise InvalidMeshError(f"a request for mesh {name} has a definition and a template")
        return m.MeshRequest(request.request, name, mesh, site, request.turn, wants, template)

    def _acquire(self, acquire: pb.Acquire) -> m.Acquire:
        mesh, site = _intern(printable(acquire.mesh)), _intern(printable(acquire.site))
        return m.Acquire(acquire.request, self._wants(acquire.wants), mesh, site, acquire.turn)

    def _wants(self, wants: Sequence[pb.Want]) -> m.Wants:
        _check_count(wants, MAX_GROUPS_PER_REQUEST, "a request")
        return self._read_each(wants, self._recent_wants, self._read_wants)

    def _read_wants(self, wants: list[pb.Want]) -> Iterable[tuple[Identity, int]]:
        identities = self._identify([want.identity for want in wants])
        return zip(identities, [_consumed(want.consumed) for want in wants], strict=True)

    def _report(self, report: pb.Report) -> m.Report:
        groups: Sequence[pb.GroupState] = report.groups
        _check_count(groups, MAX_GROUPS_PER_WORKER, "a worker")
        try:
            states = self._read_each(groups, self._recent_states, self._read_states)
        except _UnknownPhase:  # Of a newer release. It says nothing that this one could use.
            states = tuple(self._read_states([state for state in groups if state.phase in _PHASES]))
        is_restored = report.HasField("restored_age")
        age = progress.check_seconds(report.restored_age) if is_restored else None
        return m.Report(states, report.standing, report.hits, age)

    def _read_states(self, states: list[pb.GroupState]) -> Iterable[m.GroupState]:
        if not all(state.phase in _PHASES for state in states):
            raise _UnknownPhase
        identities = self._identify([state.identity for state in states])
        if culprits := [state.culprits for state in states if state.HasField("culprits")]:
            self._spend(culprits)
        return map(_read_state, states, identities)

    def _read_each(
        self,
        messages: Sequence[Encoded],
        cache: _Cache[Value],
        read: Callable[[list[Encoded]], Iterable[Value]],
    ) -> tuple[Value, ...]:
        """All members of a group say the same of it, so only the first one's words are read."""
        encodings = [message.SerializeToString() for message in messages]
        values: list[Any] = list(map(cache.get, encodings))
        if not all(values):
            new = [at for at, value in enumerate(values) if value is None]
            for at, value in zip(new, read([messages[at] for at in new]), strict=True):
                values[at] = value
                cache.put(encodings[at], value)
        return tuple(values)

    def _identify(self, messages: list[pb.Identity]) -> Sequence[Identity]:
        return self._read_each(messages, self._identities, self._read_identities)

    def _read_identities(self, messages: list[pb.Identity]) -> list[Identity]:
        self._spend(message.ranks for message in messages)
        return [codec.read_identity(message) for message in messages]

    def _mesh(self, message: pb.Mesh) -> Mesh:
        encoded = message.SerializeToString()
        mesh = self._meshes.get(encoded)
        if mesh is None:
            self._spend([message.ranks])
            mesh = codec.read_mesh(message)
            self._meshes.put(encoded, mesh)
        return mesh

    def _link(self, message: pb.LinkDefinition) -> LinkDefinition:
        encoded = message.SerializeToString()
        definition = self._links.get(encoded)
        if definition is None:
            self._count_blocks(side.ranks for side in message.sides[:MAX_LINK_JOBS])
            definition = links.read_definition(message)
            self._links.put(encoded, definition)
        return definition

    def _spend(self, lists: Iterable[pb.RankList]) -> None:
        """Count ranks against the batch's limit, before any of them is expanded."""
        self._expanded = self._count(list(lists), self._expanded)

    def _count(self, lists: Sequence[pb.RankList], earlier: int) -> int:
        self._count_blocks(lists)
        sizes = list(map(codec.count_listed, lists))
        self._new_ranks += sum(sizes)
        is_costly = self._new_ranks > QUICK_RANKS
        for size in sizes if is_costly else ():
            if self._longest < size <= MAX_WORLD_SIZE:
                raise CostlyMessage(size)
        total = codec.check_total_ranks(sizes, earlier)
        if self._quickly and is_costly:
            if max(sizes) <= MAX_WORLD_SIZE:
                raise CostlyMessage(max(sizes))
            codec.read_ranks(lists[sizes.index(max(sizes))])  # Refuses it, unexpanded.
        return total

    def _count_blocks(self, lists: Iterable[pb.RankList]) -> None:
        self._new_blocks += sum(len(ranks.blocks) for ranks in lists)
        if self._quickly and self._new_blocks > _QUICK_BLOCKS:
            raise CostlyMessage(0)


class _Cache(dict[bytes, Value]):
    """Values by their encoding. It starts afresh when it is full."""

    def __init__(self, limit: int) -> None:
        self._size, self._limit = 0, limit

    def put(self, encoded: bytes, value: Value) -> None:
        self._size += len(encoded) + 64
        if self._size > self._limit:
            self.clear()
            self._size = 0
        self[encoded] = value


_PHASES = {int(phase): phase for phase in m.Phase}


def _read_terms(terms: pb.Terms) -> m.Terms:
    outer, inner = terms.slices.outer, terms.slices.inner
    return _intern(
        m.Terms(
            terms.shrink_after if terms.HasField("shrink_after") else None,
            terms.min_world_size,
            terms.has_state,
            terms.built_size,
            terms.finished,
            Slices(outer, inner) if outer and inner else None,
            terms.forbids_growth,
            terms.committed,
            terms.failed,
            terms.timed_out,
            terms.hung_after if terms.HasField("hung_after") else None,
        )
    )


def _read_origin(origin: pb.Origin) -> m.Origin:
    return _intern(
        m.Origin(
            check_label("the first generation", origin.generation),
            min(origin.world_size, MAX_WORLD_SIZE),
            check_label("the run id", origin.run_id),
            check_label("the launch id", origin.launch_id),
        )
    )


def _read_node(node: pb.Node) -> m.TorchrunNode:
    return _intern(m.TorchrunNode(node.rank, check_label("the node id", node.id)))


def _read_state(state: pb.GroupState, identity: Identity) -> m.GroupState:
    phase = _PHASES[state.phase]
    traffic = None
    if state.HasField("traffic"):
        traffic = m.Traffic(state.traffic.collectives, state.traffic.balance)
    if phase is not m.Phase.FAILED:
        return m.GroupState(
            identity, _consumed(state.consumed), phase, "", traffic, (), state.connected
        )
    culprits = codec.read_some_ranks(state.culprits)
    return m.GroupState(
        identity,
        _consumed(state.consumed),
        phase,
        printable(state.reason),
        traffic,
        tuple(culprits),
    )


def _check_count(groups: Sequence[object], limit: int, owner: str) -> None:
    if len(groups) > limit:
        raise InvalidMeshError(f"{owner} has {len(groups)} groups; the limit is {limit}")


def _consumed(count: int) -> int:
    if count >= _MAX_CONSUMED:
        raise InvalidMeshError(f"a group was built {count} times; the limit is {_MAX_CONSUMED}")
    return count
