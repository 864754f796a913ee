"""What an archive adds to a job that is stored already.

A job that outlived its store has stored a little anew, and can't be deleted: it runs. Comparing a
huge one with the archive takes many steps, between which it goes on storing.
"""

from __future__ import annotations

from collections.abc import Iterator

from ..core.durable import JobRecord, Pin, PutMesh, Write
from ..core.steps import Steps, every, pieces


class Merge:
    def __init__(self, archived: JobRecord, stored: JobRecord) -> None:
        self._archived, self._stored = archived, stored
        self._tags, self._roster, self._is_running = stored.tags, stored.roster, stored.is_running
        self.additions = JobRecord(stored.name)
        self.writes: list[Write] = []

    def is_alike(self) -> Steps[bool]:
        job, meshes, tags = self._archived, self._stored.meshes, self._tags
        return (
            (len(job.meshes), len(job.tags)) == (len(meshes), len(tags))
            and (yield from every(job.meshes, lambda name: job.meshes[name] == meshes.get(name)))
            and (yield from every(job.tags, lambda key: job.tags[key] == tags.get(key)))
        )

    def work_out(self) -> Steps[bool]:
        """Fill `additions` and `writes`. Returns whether the two agree on all that both have."""
        job, meshes, tags = self._archived, self._stored.meshes, self._tags
        for piece in pieces(self._candidates()):
            for write in filter(None, piece):
                self.additions.apply(write)
                self.writes.append(write)
            yield 2 * len(piece)

        def has_same_mesh(name: str) -> bool:
            return name not in meshes or meshes[name].mesh == job.meshes[name].mesh

        def has_same_tag(key: str) -> bool:
            return key not in tags or tags[key].name == job.tags[key].name

        # Last, so that what is stored after this look is among `additions`, and is noticed.
        return (yield from every(job.meshes, has_same_mesh)) and (
            yield from every(job.tags, has_same_tag)
        )

    def is_outdated(self, stored: JobRecord | None) -> bool:
        """A job that was deleted or rolled back meanwhile has another table of tags."""
        return (
            stored is None
            or stored.tags is not self._tags
            or stored.roster is not self._roster
            or stored.is_running != self._is_running
            or stored.overlaps(self.additions)
        )

    def _candidates(self) -> Iterator[Write | None]:
        """None stands for one that is stored, so that a step counts those too."""
        job, stored = self._archived, self._stored
        yield from (None if n in stored.meshes else PutMesh(m) for n, m in job.meshes.items())
        yield from (None if key in stored.tags else tag for key, tag in job.tags.items())
        yield from (None if key in stored.links else link for key, link in job.links.items())
        if job.roster and self._roster and job.roster.id == self._roster.id:
            yield from (None if n in stored.pins else Pin(pin) for n, pin in job.pins.items())
