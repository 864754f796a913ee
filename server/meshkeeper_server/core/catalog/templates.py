"""Templates: layouts that belong to no job, and the copies that jobs take of them.

A job copies a template when its first worker asks. From then on the copy is one of the job's own
meshes and the template is never read again. So neither a change nor a deletion can split the job's
ranks, or give a restarted job another layout than its checkpoints have.
"""

from __future__ import annotations

from collections.abc import Container

from meshkeeper_proto.model.mesh import MeshVersion, Template

from ..durable import TEMPLATES, DropTemplate, JobRecord, PutTemplate, Write
from ..wording import templates as wording
from . import names


class Templates:
    def __init__(self) -> None:
        self.record = JobRecord(TEMPLATES)
        self._writes: list[Write] = []
        self._nearest: dict[tuple[str, int], list[str]] = {}

    def get(self, name: str, readable: Container[str] | None = None) -> MeshVersion:
        """That a template exists is as secret as its layout."""
        if readable is not None and name not in readable:
            raise wording.no_access(name)
        if stored := self.record.templates.get(name):
            return stored
        key = name, id(readable)
        if key not in self._nearest:  # Every rank of a job misspells it alike.
            self._nearest[key] = names.nearest(name, self.names(readable))
        raise wording.not_found(name, self._nearest[key])

    def names(self, readable: Container[str] | None) -> list[str]:
        return [name for name in self.record.templates if readable is None or name in readable]

    def apply(self, template: Template) -> tuple[MeshVersion, bool]:
        """Returns its version, and whether that is a new one."""
        latest = self.record.templates.get(template.name)
        if latest and latest.mesh == template:
            return latest, False
        stored = MeshVersion(template, latest.version + 1 if latest else 1, applied=True)
        self._write(PutTemplate(stored))
        return stored, True

    def delete(self, name: str) -> None:
        self.get(name)
        self._write(DropTemplate(name))

    def on_tick(self) -> None:
        self._nearest = {}

    def take_writes(self) -> list[Write]:
        writes, self._writes = self._writes, []
        return writes

    def _write(self, write: Write) -> None:
        self.record.apply(write)
        self._writes.append(write)
