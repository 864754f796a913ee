"""The coordinator's answers as the page's JSON, whose size doesn't grow with the job's.

A list of ranks stays in the wire's strided blocks, as `[start, counts, strides]` for each.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from google.protobuf.message import Message

from meshkeeper_proto.errors import InvalidMeshError
from meshkeeper_proto.model.mesh import Mesh
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol import codec
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.nodes_pb2 import NodeSummary

Document = dict[str, Any]

_MOST_ROWS = 64


def plain(value: Any) -> Any:
    """A message with all of its fields, so that one added to the API reaches the page as it is."""
    if isinstance(value, pb.RankList):
        return [[block.start, list(block.counts), list(block.strides)] for block in value.blocks]
    if isinstance(value, NodeSummary) and not value.HasField("node_rank"):
        return {
            "host": value.host,
            "node_rank": None,
            "workers": value.workers,
            "state": value.state,
        }
    if isinstance(value, Message):
        return {field.name: plain(getattr(value, field.name)) for field in value.DESCRIPTOR.fields}
    if isinstance(value, str | int | float):
        return value
    if hasattr(value, "items"):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value]


class JobOutline:
    """A job's description, with its meshes laid out. Those that its latest run uses come first."""

    def __init__(self, description: pb.JobDescription, pinned: Iterable[pb.MeshVersion]) -> None:
        """`pinned` has the versions that the run uses, if any of them is not the latest."""
        self.summary = description.summary
        self.meshes: list[Mesh] = []
        """Those that fit the job's world."""
        self.document: Document = {**plain(description), "meshes": [], "watched_meshes": []}
        # The nodes that simply run come last, so they are the ones that a large launch leaves out.
        nodes = sorted(self.document["nodes"], key=lambda node: node["state"] == "running")
        self.document["nodes"] = {"rows": nodes[:_MOST_ROWS], "count": len(nodes)}
        for number, watched in enumerate(description.watched_meshes, 1):
            mesh = codec.read_mesh(watched)
            # No stored mesh can have a space in its name.
            self._add(mesh, name=f"mesh {number}", is_used=True)
        in_use = {stored.mesh.name: stored for stored in pinned}
        pins = description.pins
        for latest in sorted(description.meshes, key=lambda each: each.mesh.name not in pins):
            name = latest.mesh.name
            # A definition from the code of an earlier run says nothing about this run's ranks.
            if name in pins or latest.applied or not self.summary.generation:
                mesh = codec.read_mesh(in_use.get(name, latest).mesh)
                self._add(mesh, name=name, is_used=name in pins, version=latest.version)

    def _add(self, mesh: Mesh, **fields: object) -> None:
        ranks = None
        with suppress(InvalidMeshError):
            mesh = mesh.fit(self.summary.world_size)
            self.meshes.append(mesh)
            ranks = _blocks(mesh.ranks)
        dims = [{"name": dim.name, "size": dim.size} for dim in mesh.dims]
        self.document["meshes"].append({**fields, "dims": dims, "ranks": ranks})


class WorkerIndex:
    def __init__(self, pages: Iterable[pb.WorkerPage]) -> None:
        self._workers: dict[int, list[pb.WorkerSummary]] = defaultdict(list)
        self.first_spares: list[Document] = []
        for page in pages:
            for worker in page.workers:
                if worker.state != "spare":
                    self._workers[worker.rank].append(worker)
                elif len(self.first_spares) < _MOST_ROWS:
                    self.first_spares.append(plain(worker))
        # A rank's replacement is listed after the worker that it replaces, and counts instead.
        by_state = defaultdict(list)
        for rank, workers in sorted(self._workers.items()):
            by_state[workers[-1].state].append(rank)
        self.states = {state: _blocks(Ranks.of(ranks)) for state, ranks in by_state.items()}

    def of_rank(self, rank: int) -> list[Document]:
        return list(map(plain, self._workers.get(rank, ())))


class GroupIndex:
    def __init__(self, pages: Iterable[pb.GroupPage], meshes: Sequence[Mesh]) -> None:
        self._meshes = meshes
        self._groups = [
            (group, codec.read_ranks(group.identity.ranks).sequence())
            for page in pages
            for group in page.groups
        ]
        self._groups.sort(key=lambda pair: not pair[0].live)
        self.overview = self._overview()

    def of_rank(self, rank: int) -> list[Document]:
        groups = [group for group, members in self._groups if rank in members]
        return [self._document(group) for group in groups[:_MOST_ROWS]]

    def _overview(self) -> Document:
        """A row for each set of groups that differ only in where they start, as a dim's do."""
        alike = defaultdict(list)
        for group, _ in self._groups:
            identity = group.identity
            pattern = tuple((*block.counts, *block.strides) for block in identity.ranks.blocks)
            alike[pattern, identity.backend, identity.lane, identity.options].append(group)
        shown = list(alike.values())[:_MOST_ROWS]
        rows = [
            {
                "first": self._document(groups[0]),
                "count": len(groups),
                "live": sum(group.live for group in groups),
                "connected": sum(group.connected for group in groups),
            }
            for groups in shown
        ]
        return {"rows": rows, "left_out": len(self._groups) - sum(map(len, shown))}

    def _document(self, group: pb.GroupSummary) -> Document:
        ranks = codec.read_ranks(group.identity.ranks)
        dims = {
            dim.name: None
            for mesh in self._meshes
            for dim in mesh.dims_over(ranks, group.identity.lane)
            if dim.name
        }
        return {**plain(group), "dims": list(dims)}


def _blocks(ranks: Ranks | None) -> Any:
    return plain(codec.write_ranks(ranks)) if ranks else []
