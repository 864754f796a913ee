"""Mesh definitions: versions, pins, and conflicts between them."""

from __future__ import annotations

from meshkeeper_proto.errors import InvalidMeshError, MeshConflictError
from meshkeeper_proto.model.mesh import Mesh, MeshVersion
from meshkeeper_proto.protocol.messages import Acquire, MeshReply, MeshRequest

from ..durable import Activity, Pin, PutMesh
from ..groups import grants
from ..state import Fault, Generation, Job, Worker
from ..wording import errors
from ..wording import templates as template_wording
from .quotas import Ledger
from .templates import Templates


def apply(job: Job, mesh: Mesh) -> tuple[MeshVersion, bool]:
    """Store an operator's definition. Returns its version and whether that is a new one."""
    latest = job.record.meshes.get(mesh.name)
    changed = latest is None or latest.mesh != mesh
    if latest and not changed:
        mesh = latest.mesh  # It compares at once from here on.
    stored = MeshVersion(mesh, (latest.version if latest else 0) + changed, applied=True)
    if changed or stored != latest:
        job.write(PutMesh(stored))
        job.write(Activity(job.generation is not None, job.now))
    return stored, changed


def on_request(
    job: Job,
    generation: Generation,
    worker: Worker,
    request: MeshRequest,
    templates: Templates,
    ledger: Ledger,
) -> None:
    """Pin a mesh that exists, or that is defined or copied now. Answer with it or its groups."""
    if worker.failed and worker.failed.request != request.request:
        worker.failed = None
    if conflict := generation.conflict(request.name, request.turn, job.now):
        raise conflict
    if request.wants:
        grants.check_wants(generation, worker, [identity for identity, _ in request.wants])
    world_size = len(generation.seats)
    pinned = job.record.pins.get(request.name)
    stored = pinned or job.record.meshes.get(request.name)
    version, new = stored.version + 1 if stored else 1, None
    if (mine := request.definition) and not (stored and _same(stored.mesh, mine, world_size)):
        mine.fit(world_size)
        if stored and (pinned or stored.applied):
            first = generation.pinned_by.get(request.name)
            error = errors.two_definitions(worker.claim, request, stored, first)
            raise _conflict(job, generation, request, error)
        new = MeshVersion(mine, version, applied=False)
    elif request.template and not (
        stored and (stored.applied or stored.template == request.template)
    ):
        if pinned:
            first = generation.pinned_by.get(request.name)
            error = template_wording.other_origin(worker.claim, request, pinned, first)
            raise _conflict(job, generation, request, error)
        template = templates.get(request.template, worker.stream.templates if worker.stream else ())
        template.mesh.fit(world_size)
        copy = Mesh(request.name, template.mesh.dims, template.mesh.ranks, template.mesh.flatten)
        new = MeshVersion(copy, version, False, request.template, template.version)
    if new:
        ledger.admit_mesh(job, worker, new.mesh)
        job.write(PutMesh(stored := new))
    assert stored
    if not pinned:
        _check_fit(stored, world_size)
        job.write(Pin(stored))
        generation.pinned_by[request.name] = worker.claim, request.site
    if request.wants:
        acquire = Acquire(request.request, request.wants, request.name, request.site, request.turn)
        grants.on_acquire(job, generation, worker, acquire)
    else:
        job.send(worker, MeshReply(request.request, stored))


def _check_fit(stored: MeshVersion, world_size: int) -> None:
    try:
        stored.mesh.fit(world_size)
    except InvalidMeshError as error:
        raise (
            template_wording.copy_does_not_fit(stored, error) if stored.template else error
        ) from None


def _same(stored: Mesh, asked: Mesh, world_size: int) -> bool:
    try:
        return stored == asked or stored.fit(world_size) == asked.fit(world_size)
    except InvalidMeshError:
        return False


def _conflict(
    job: Job, generation: Generation, request: MeshRequest, error: MeshConflictError
) -> MeshConflictError:
    """Also fails the ranks that agree with the stored version, which would wait for this one."""
    key = (request.name, request.turn)
    generation.conflicts = {k: f for k, f in generation.conflicts.items() if job.now < f.until}
    generation.conflicts[key] = Fault(error, job.now + grants.FAULT_SECONDS)
    _fail_waiters(job, generation, key, error)
    return error


def _fail_waiters(
    job: Job, generation: Generation, key: tuple[str, int], error: MeshConflictError
) -> None:
    for group in generation.awaited():
        for waiter in list(group.waiting.values()):
            if waiter.request and (waiter.request.mesh, waiter.request.turn) == key:
                grants.fail(job, waiter, error)
