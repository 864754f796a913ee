"""An archive is compared with a job that goes on storing meanwhile."""

from dataclasses import replace

import pytest

from meshkeeper_proto.model.identity import Identity
from meshkeeper_proto.model.mesh import MeshVersion
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_server.core.durable import Activity, DropJob, JobRecord, Pin, PutMesh, Roster, Tag
from meshkeeper_server.core.steps import finish
from meshkeeper_server.leader.merging import Merge
from tests.support.calls import line

ROSTER = Roster("id", 1, "", False, (1,), ("host",), (1,))
RUNNING = ROSTER, Activity(True, 0)
MESH = MeshVersion(line("job", 2), 1, True)
OTHER_MESH = MeshVersion(line("job", 4), 1, True)


def tag(lane, name=None):
    return Tag(Identity(Ranks.of([0]), "gloo", "", lane), name or lane)


def record(*writes):
    job = JobRecord("job")
    for write in writes:
        job.apply(write)
    return job


def worked_out(archived, stored):
    merge = Merge(archived, stored)
    assert finish(merge.work_out())
    return merge


def test_adding_at_once_is_as_applying_each_write():
    archived = record(*RUNNING, PutMesh(MESH), Pin(MESH), tag("both"), tag("old"))
    stored = record(*RUNNING, tag("both"), tag("new"))
    merge = worked_out(archived, stored)
    assert merge.writes == [PutMesh(MESH), tag("old"), Pin(MESH)]
    stored.add(merge.additions)
    expected = record(*RUNNING, tag("both"), tag("new"), *merge.writes)
    assert (stored, stored.size) == (expected, expected.size)


def test_another_generations_pins_are_left_out():
    archived = record(replace(ROSTER, id="earlier"), PutMesh(MESH), Pin(MESH))
    assert worked_out(archived, record(*RUNNING)).writes == [PutMesh(MESH)]


@pytest.mark.parametrize("write", [PutMesh(OTHER_MESH), tag("old", "another name")])
def test_a_contradiction_is_found(write):
    merge = Merge(record(PutMesh(MESH), tag("old")), record(*RUNNING, write))
    assert not finish(merge.work_out())


@pytest.mark.parametrize(
    ("meanwhile", "is_outdated"),
    [
        ([tag("new"), Activity(True, 9)], False),
        ([tag("old")], True),
        ([PutMesh(OTHER_MESH)], True),
        ([Pin(OTHER_MESH)], True),
        ([replace(ROSTER, id="next")], True),
        ([Activity(False, 9)], True),
        ([DropJob(), *RUNNING], True),
    ],
)
def test_only_a_change_that_touches_the_additions_calls_for_another_look(meanwhile, is_outdated):
    stored = record(*RUNNING)
    merge = worked_out(record(*RUNNING, PutMesh(MESH), Pin(MESH), tag("old")), stored)
    for write in meanwhile:
        stored.apply(write)
    assert merge.is_outdated(stored) == is_outdated
