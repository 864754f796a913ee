"""The coordinator's rules for links, one message at a time."""

from dataclasses import replace

import pytest

from meshkeeper_proto.errors import (
    GroupMismatchError,
    InvalidMeshError,
    MissingRanksError,
    RankLostError,
)
from meshkeeper_proto.limits import MAX_LINK_MEMBERS, MAX_LINKS_PER_WORKER
from meshkeeper_proto.model.link import LinkDefinition, LinkSide
from meshkeeper_proto.model.ranks import Ranks
from meshkeeper_proto.protocol.links import LinkNews, LinkPhase, LinkState
from meshkeeper_server.core.links import standing
from meshkeeper_server.leader import records


def link(name="weights", backend="gloo", **jobs):
    sides = (LinkSide(job, ranks and Ranks.of(ranks)) for job, ranks in jobs.items())
    return LinkDefinition(name, tuple(sides), backend)


PAIR = link(trainer=[0], engine=None)


def ask(worker, definition=PAIR):
    worker.request += 1
    site = f"{worker.claim.job}.py:7"
    say(worker, LinkState(definition, worker.request, LinkPhase.ASKING, site, "hub:1"))


def say(worker, state=None, **changes):
    worker.state = replace(state or worker.state, **changes)
    worker.send(worker.state)


def news(worker, field):
    heard = [message for message in worker.heard() if isinstance(message, LinkNews)]
    return [value for message in heard if (value := getattr(message, field))]


def error(worker, kind):
    (found,) = news(worker, "error")
    assert type(found) is kind
    return found


def build(*workers):
    for worker in workers:
        ask(worker)
    (grant,) = {grant for worker in workers for grant in news(worker, "grant")}
    for worker in workers:
        say(worker, phase=LinkPhase.LIVE, grant=grant)
    return grant


def listed(story, *jobs, scope=None):
    return story.core.links_of(jobs or story.core.records, story.now, scope)


def kinds(story, job):
    timeline = sorted(story.job(job).record.timeline.values(), key=lambda entry: entry.number)
    return [entry.kind for entry in timeline if "link" in entry.kind]


@pytest.fixture
def trainer(story):
    return story.join(2, "trainer")[0]


@pytest.fixture
def engines(story):
    return story.join(2, "engine")


def test_the_tag_hashes_only_the_name_and_the_set_of_jobs():
    assert PAIR.key == "mk-link-d56c496f67720649bb19fe13"
    assert link(backend="nccl", engine=[3, 1], trainer=None).key == PAIR.key
    others = link("other", trainer=[0], engine=None), link(trainer=[0], engine=None, third=None)
    assert PAIR.key not in {other.key for other in others}


def test_a_new_leader_takes_up_a_live_link_and_its_stored_tag_wins(story, trainer, engines):
    first = build(trainer, *engines)
    assert (first.tag, first.number, first.sizes) == (PAIR.key, 1, (1, 2))
    for job, record in records.decode(story.disk).items():
        renamed = replace(record.links[PAIR.key], tag="an-older-tag")
        story.disk.update(records.encode({job: [renamed]}).put)
    story.restart()
    for worker in (trainer, *engines):
        worker.reconnect()
        say(worker)
    story.wait(1)
    assert [(each.condition.value, each.size) for each in listed(story)] == [("live", 3)]
    assert not news(trainer, "ended") and kinds(story, "trainer") == ["linked"]
    second = build(trainer, *engines)
    assert (second.tag, second.number) == ("an-older-tag", 2) and second.id != first.id


def test_a_member_out_of_reach_ends_nothing_but_a_restart_does(story, trainer, engines):
    build(trainer, *engines)
    engines[1].disconnect()
    story.wait(4)
    assert [(heard.lost, heard.ended) for heard in trainer.heard(LinkNews)] == [((2,), "")]
    engines[1].reconnect()
    say(engines[1])
    story.wait(1)
    assert [(heard.lost, heard.ended) for heard in trainer.heard(LinkNews)] == [((), "")]
    for engine in engines:
        engine.disconnect()
    story.wait(4)
    bigger = story.join(3, "engine")
    story.wait(1)
    assert "engine has restarted" in news(trainer, "ended")[0]
    assert kinds(story, "trainer") == kinds(story, "engine") == ["linked", "unlinked"]
    assert build(*bigger, trainer).sizes == (1, 3)


def test_a_mismatch_reaches_a_late_member_once_and_spares_one_that_is_right(
    story, trainer, engines
):
    wrong = link(engine=None, trainer=[0])
    ask(trainer)
    ask(engines[0], wrong)
    text = str(error(trainer, GroupMismatchError))
    assert "{trainer: 0, engine: all} on gloo, at trainer.py:7" in text
    assert "{engine: all, trainer: 0} on gloo, at engine.py:7" in text
    ask(engines[1], wrong)
    assert [str(error(engine, GroupMismatchError)) for engine in engines] == [text, text]
    ask(trainer)
    ask(engines[0], link(trainer=[0], engine=[0]))
    error(trainer, GroupMismatchError)
    assert build(trainer, *engines)


def test_an_eviction_ends_a_link_of_which_the_rank_is_a_member(story, trainer, engines):
    build(trainer, *engines)
    for rank, is_member in ((1, False), (0, True)):
        story.core.evict("trainer", rank, 0, story.now)
        story.wait(1)
        assert bool(news(engines[0], "ended")) is is_member


def test_another_mapping_does_not_break_a_live_link(story, engines):
    trainers = story.join(2, "trainer")
    build(trainers[0], *engines)
    ask(trainers[1], link(trainer=[1], engine=None))
    assert "rank 0 of trainer holds" in str(error(trainers[1], GroupMismatchError))
    story.wait(1)
    assert trainers[0].heard() == [] and listed(story)[0].condition.value == "live"


def test_a_timeout_says_who_is_missing(story, trainer, engines):
    ask(trainer)
    ask(engines[0])
    say(trainer)
    assert "rank 1 of engine did not ask" in news(trainer, "waiting")[0]
    story.wait(2)
    say(trainer, phase=LinkPhase.TIMED_OUT)
    late = error(trainer, MissingRanksError)
    assert late.ranks == (1,) and "waited 2 s for engine" in str(late)
    ask(engines[1])
    assert not news(engines[0], "grant")


def test_naming_a_job_shows_nothing_of_it_until_it_agrees(story, trainer, engines):
    trainer.stream.scope = {"trainer"}
    texts = set()
    for job in ("engine", "absent"):
        ask(trainer, link(trainer=[0], **{job: [5]}))
        story.wait(1)
        say(trainer, phase=LinkPhase.TIMED_OUT)
        texts.add(str(error(trainer, MissingRanksError)).replace(job, "JOB"))
    assert len(texts) == 1
    ask(trainer, far := link(trainer=[0], engine=[5]))
    ask(engines[0], far)
    assert error(trainer, InvalidMeshError).ranks == (5,)


def test_a_third_job_can_neither_enter_nor_block_nor_see_a_link(story, trainer, engines):
    (third,) = story.join(1, "third")
    ask(third)
    assert "is no member" in str(error(third, InvalidMeshError))
    ask(third, link(trainer=[0], engine=None, third=None))
    grant = build(trainer, *engines)
    say(third, trainer.state, phase=LinkPhase.FAILED, grant=grant)
    story.wait(1)
    assert trainer.heard() == [] and not news(third, "grant")
    (own,) = listed(story, "third", scope={"third"})
    assert own.tag != grant.tag and {side.is_running for side in own.wait.missing} == {None}


def test_a_worker_without_a_seat_is_refused(story, trainer):
    stray = story.worker(0, 2, "trainer")
    stray.join()
    ask(stray)
    error(stray, RankLostError)


def test_limits(story, trainer):
    for number in range(MAX_LINKS_PER_WORKER + 1):
        ask(trainer, link(f"link-{number}", trainer=[0], ghost=None))
    assert "limited to 256 links" in str(error(trainer, InvalidMeshError))
    story.join(MAX_LINK_MEMBERS, "huge")
    ask(small := story.join(1, "small")[0], link(small=None, huge=None))
    assert "4097 members" in str(error(small, InvalidMeshError))


def test_deleting_either_job_deletes_the_link(story, trainer, engines):
    build(trainer, *engines)
    say(trainer, phase=LinkPhase.RELEASED)
    for engine in engines:
        engine.leave()
    story.wait(1)
    assert kinds(story, "trainer") == ["linked"]
    assert [each.condition.value for each in listed(story)] == ["idle"]
    story.core.delete_job("engine", story.now)
    story.settle()
    assert listed(story) == [] and not [key for key in story.disk if "/link/" in key]


def test_a_bug_in_one_link_sends_only_its_members_to_reconnect(
    story, trainer, engines, monkeypatch
):
    build(trainer, *engines)
    story.join(1, "other")
    monkeypatch.setattr(standing, "review", lambda *_: 1 / 0)
    story.core.on_tick(story.now + 1)
    streams = {s for effects in story.core.take_effects().values() for s in effects.to_reconnect}
    assert streams == {worker.stream for worker in (trainer, *engines)}


def test_a_job_that_does_not_run_has_the_link_that_waits_for_it(story, trainer):
    ask(trainer)
    assert story.core.with_links(["engine", "other", "trainer"]) == ["engine", "trainer"]
