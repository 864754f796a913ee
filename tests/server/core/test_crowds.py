from meshkeeper_proto.protocol.messages import Acquire
from meshkeeper_server.core.membership.presence import CROWD
from meshkeeper_server.rpc import views
from tests.server.core.story import Story, group


def test_nobody_is_lost_while_a_crowd_returns_to_the_same_leader(story):
    dead, *workers = story.join(CROWD + 10)
    for worker in (dead, *workers):
        worker.disconnect()
    for worker in workers[:5]:
        story.wait(2)
        worker.reconnect()
    for worker in workers[5:]:
        worker.reconnect()
    assert not story.job().history.lost
    story.wait(4)
    assert [event.text for event in views.description(story.status()).lost] == [
        "rank 0 (node-0, pid 100) was lost"
    ]


def test_grants_that_fall_due_together_reach_each_worker_as_one_message():
    story = Story()
    first, second, third = group(0, 1), group(0, 2), group(0, 3)
    w0, *others = story.join(4)
    w0.acquire(first, second, third)
    for worker, wanted in zip(others[:2], (first, second), strict=True):
        story.core.on_message(worker.stream, worker.id, Acquire(9, ((wanted, 0),)), story.now)
    story.settle()
    others[2].acquire(third)
    keys = [[grant.key for grant in message.grants] for message in w0.heard()]
    assert keys == [[first.key, second.key], [third.key]]
    assert [worker.grants() for worker in others] == [[(g.key, 0)] for g in (first, second, third)]
