import re
import time

import pytest
from playwright.sync_api import expect

from meshkeeper_proto.v1 import nodes_pb2 as pb
from tests.support.browser import Ui
from tests.support.nodes import RawNode

pytestmark = pytest.mark.slow


def test_the_newest_checkpoints_are_shown_once_there_are_any(cli, server, later, visit):
    (node := later(RawNode(server))).start()
    page = visit(f"{later(Ui(cli)).url}#job=job-42")
    expect(page.locator("#nodes")).to_be_visible()
    expect(page.locator("#checkpoints")).to_have_count(0)
    saved = pb.SavedCheckpoint(path="/run/<img src=x>", saved_at=time.time() - 600)
    node.update(checkpoint_status=pb.CheckpointStatus(in_memory=saved, problem="can't write it"))
    rows = [re.compile(row) for row in ("In memory/run/<img src=x>.*ago", "At storagenone yet")]
    expect(page.locator("#checkpoints tbody tr")).to_have_text(rows)
    expect(page.locator("#checkpoints")).to_contain_text("The job can't write it")
