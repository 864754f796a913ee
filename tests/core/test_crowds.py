from meshkeeper_server.core.presence import CROWD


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
    assert [text for _, text in story.job().history.lost] == ["rank 0 (node-0, pid 100) was lost"]
