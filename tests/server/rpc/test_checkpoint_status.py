"""What a node says of its job's checkpoints reaches the timeline, `describe` and the metrics."""

import math
import time

import pytest

from meshkeeper_proto.errors import InvalidConfigError
from meshkeeper_proto.v1 import nodes_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2 import NameRequest
from tests.client.cli.commands import Cli
from tests.support.calls import Operator
from tests.support.nodes import RawNode, node_state


def test_operators_see_the_newest_checkpoints_and_what_a_restart_has_loaded(server):
    def report(round_number, **fields):
        loaded = {"restored": old, "restored_in": round_number, "restored_from": "memory"}
        node.update(checkpoint_status=pb.CheckpointStatus(**loaded, **fields))
        node.flush(20)

    now = time.time()
    old, new = (pb.SavedCheckpoint(path=f"/run/{age}", saved_at=now - age) for age in (600, 60))
    with RawNode(server) as node:
        node.start()
        assert server.metric("meshkeeper_storage_lag_seconds") is None
        report(1)
        node.update(failures=[pb.WorkerFailure(rank=0, exit_code=1)])
        node.stop()
        node.start(2)
        report(2)
        report(2, in_memory=new, stored=old, behind_since=now - 300, problem="can't write /run/60")
        entries = server.call("GetTimeline", NameRequest(name="job-42")).entries
        assert [(e.source, e.count) for e in entries if e.kind == "restored"] == [("memory", 1)]
        assert 300 <= server.metric("meshkeeper_storage_lag_seconds") < 600
        assert 60 <= server.metric("meshkeeper_checkpoint_age_seconds", place="memory") < 600
        cli = Cli(MESHKEEPER_ADDRESS=server.address)
        text = " ".join(cli.ok("describe", "job-42").split())
        for part in (
            "In memory: /run/60, saved",
            "At storage: /run/600,",
            "it can't write /run/60",
        ):
            assert part in text
        assert cli.json("describe", "job-42")["job"]["checkpoints"]["memory"]["path"] == "/run/60"
    for bad in ({"problem": "\x1b[2J"}, {"behind_since": math.nan}, {"restored_in": 1}):
        state = node_state(checkpoint_status=pb.CheckpointStatus(**bad))
        with pytest.raises(InvalidConfigError):
            Operator(server.address).call("Attend", state)
