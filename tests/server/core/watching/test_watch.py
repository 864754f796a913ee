"""From the workers' reports to verdicts, events and Blames, through the core."""

import gc
import weakref

import pytest

from meshkeeper_proto.protocol import messages as m
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_server.core.facts.diagnosis import Cause
from meshkeeper_server.core.status import timeline
from meshkeeper_server.core.status.snapshot import diagnosis_of
from meshkeeper_server.core.watching.reports import MAX_REPORTS_PER_SECOND
from tests.server.core.story import group
from tests.server.core.watching.programs import Call, Run, groups_of_mesh

ROWS, COLUMNS = [(0, 1), (2, 3)], [(0, 2), (1, 3)]
STEP = {rank: [Call(ROWS[rank // 2]), Call(COLUMNS[rank % 2])] for rank in range(4)}


class Watched:
    """A job whose ranks report and answer as real workers do."""

    def __init__(self, story, step=STEP):
        self.step, self.latency = step, 0.0
        self.story = story
        self.workers = story.join(len(step))
        for worker in self.workers:
            worker.hello(watched=True)
        self.silent = set()
        self.blames = {rank: [] for rank in step}
        self.probes = 0
        self.run, self.since = Run(step), story.now

    def send(self, rank, **fields):
        worker = self.workers[rank]
        worker.send(m.Progress(worker.generation, **fields))

    def report(self, rank, **fields):
        still = self.story.now - self.since - self.latency
        self.send(rank, positions=self.run.positions(rank, still), still_seconds=still, **fields)

    def hang(self, programs):
        self.run, self.since = Run({**self.step, **programs}), self.story.now
        self.wait(1)
        for rank in self.run.blocked:
            self.report(rank)

    def move_on(self, say_so=True):
        blocked = self.run.blocked
        self.run, self.since = Run(self.step), self.story.now
        for rank in blocked if say_so else ():
            self.send(rank)

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.story.wait(0.1)
            for rank, worker in enumerate(self.workers):
                for message in worker.heard():
                    self.answer(rank, message)

    def answer(self, rank, message):
        self.probes += isinstance(message, m.Probe)
        if isinstance(message, m.Blame):
            self.blames[rank].append(message.text)
        elif rank in self.silent or not isinstance(message, m.Probe):
            return
        elif message.pid:
            self.send(rank, probe=message.id, pid=message.pid, stack=(f"{message.pid}.py:1 in f",))
        else:
            self.report(rank, probe=message.id, stack=("data.py:31 in read_shard",) * message.stack)

    def train(self, seconds, shares, signatures=(1, 1, 1, 1), operations=20):
        for _ in range(seconds // 2):
            self.wait(2)
            for rank, (share, signature) in enumerate(zip(shares, signatures, strict=True)):
                self.send(rank, pace=m.Pace(2, 2 * share, operations, signature))

    @property
    def diagnosis(self):
        return diagnosis_of(self.story.job())

    @property
    def verdict(self):
        return self.diagnosis.verdict.value, *self.diagnosis.culprit_ranks

    @property
    def kinds(self):
        return [entry.kind for entry in timeline.entries(self.story.job().record)][1:]


@pytest.fixture
def job(story):
    return Watched(story)


def test_a_stall_is_named_in_time_told_once_and_taken_back(job):
    job.hang({3: []})
    job.wait(3.8)
    assert job.verdict == ("healthy",)
    job.wait(1.2)
    assert job.verdict == ("stalled", 3) and job.diagnosis.blocked == (0, 1, 2)
    job.wait(60)
    assert [len(texts) for texts in job.blames.values()] == [1, 1, 1, 0]
    assert job.blames[0][0].replace("for 6 s", "for 5 s").splitlines() == [
        "job-42 has been stalled for 5 s. Ranks 0-2 wait for rank 3 (node-3, pid 103):",
        "  rank 0 is in all_reduce #1 (float32[8]) of ranks 0,2, at train.py:1; "
        "rank 2 has not started it",
        "  rank 2 is in all_reduce #1 (float32[8]) of ranks 2-3, at train.py:0; "
        "rank 3 has not started it",
        "  rank 3 is in no operation, and is at data.py:31 in read_shard",
    ]
    job.move_on()
    job.wait(0.2)
    assert job.verdict == ("healthy",) and job.kinds == ["stalled", "resumed"]
    job.hang({0: []})
    job.wait(5)
    assert job.verdict == ("stalled", 0) and len(job.blames[1]) == 2


def test_among_many_alike_the_same_few_witnesses_suffice_though_answers_come_late(story):
    dims = groups_of_mesh([8, 16, 4])
    job = Watched(story, {r: [Call(g) for dim in dims for g in dim if r in g] for r in range(512)})
    job.hang({77: []})
    job.latency = 0.3
    job.wait(5)
    assert job.verdict == ("stalled", 77) and len(job.diagnosis.blocked) == 511
    assert job.probes < 256


def test_ranks_of_a_large_job_are_not_probed_while_their_reports_trickle_in(story):
    rows = [tuple(range(first, first + 100)) for first in range(0, 1100, 100)]
    world = tuple(range(1100))
    job = Watched(story, {rank: [] for rank in world})
    job.run.programs.update({rank: [Call(rows[rank // 100])] for rank in world if rank % 100})
    job.wait(4)
    for index, rank in enumerate(sorted(job.run.blocked, key=lambda rank: rank % 100)):
        job.report(rank)
        job.wait(0.1 * (index % 50 == 0))
    job.wait(3)
    assert job.verdict == ("stalled", *world[::100]) and job.probes < 300


def test_a_rank_that_does_not_answer_is_named_and_then_lost(job):
    job.silent = {3}
    job.hang({3: []})
    job.wait(5.5)
    assert job.verdict == ("stalled", 3) and job.diagnosis.culprits[0].cause is Cause.SILENT
    job.workers[3].disconnect()
    job.wait(5)
    assert job.verdict == ("lost", 3) and len(job.blames[0]) == 1


def test_a_neighbour_on_its_host_gives_the_stack_of_a_silent_rank(story):
    story.worker = lambda rank, size, job, make=story.worker: _on_one_host(make(rank, size, job))
    job = Watched(story)
    job.silent = {3}
    job.hang({3: []})
    job.wait(5.5)
    assert job.diagnosis.culprits[0].location.stack == ("103.py:1 in f",)


def _on_one_host(actor):
    actor.claim = m.Claim("job-42", actor.claim.rank, 4, "node", actor.claim.pid)
    return actor


def test_a_rank_that_freezes_after_it_reported_a_wait_is_named(job):
    job.hang({3: []})
    job.wait(1)
    job.silent = {2}
    job.send(1)
    job.run = Run({**STEP, 2: STEP[2][:1]})
    job.wait(9)
    assert job.verdict == ("stalled", 2)


def test_a_report_that_is_out_of_date_gives_no_verdict_and_the_probes_end(job):
    job.hang({3: []})
    job.move_on(say_so=False)
    job.wait(10)
    probes = job.probes
    job.wait(60)
    assert job.verdict == ("healthy",) and job.kinds == [] and job.probes == probes


def test_a_long_wait_for_another_job_gives_no_verdict_and_few_probes(job):
    job.hang({0: [*STEP[0], Call((0, 4), "recv", peer=4)], 4: []})
    job.wait(60)
    assert job.verdict == ("healthy",) and 0 < job.probes <= 12


def test_a_pause_of_the_coordinator_is_not_a_ranks_silence(job):
    job.silent = {3}
    job.hang({3: []})
    job.wait(2)
    job.story.now += 60
    job.wait(0.5)
    assert job.verdict == ("healthy",)


def test_a_rank_out_of_reach_is_no_culprit_while_nobody_is_blocked(job):
    job.train(10, [0.5] * 4)
    job.workers[3].disconnect()
    job.train(60, [0.5] * 4)
    assert job.verdict == ("healthy",) and job.kinds == ["lost"] and job.probes == 0


def test_a_wait_is_followed_through_a_request_for_a_group(job):
    job.workers[2].acquire(group(2, 3))
    job.hang({0: [Call((0, 2))], 1: [], 2: [], 3: []})
    job.wait(6)
    assert job.verdict == ("stalled", 3) and job.diagnosis.blocked == (0, 2)


def test_a_new_leader_names_the_culprit_and_no_rank_that_is_slow_to_reconnect(job):
    job.hang({3: []})
    job.wait(6)
    job.story.restart()
    assert job.verdict == ("unknown",)
    for rank in (0, 1, 3, 2):
        job.workers[rank].reconnect(watched=True)
        if rank != 3:
            job.report(rank)
        job.wait(1.5)
        assert job.verdict in [("healthy",), ("stalled", 3)]
    assert job.verdict == ("stalled", 3) and job.kinds == ["stalled"]


def test_a_rank_twice_as_slow_is_named_after_the_window_until_it_catches_up(job):
    job.train(18, [0.5, 0.5, 0.98, 0.45])
    assert job.verdict == ("healthy",)
    job.train(8, [0.5, 0.5, 0.98, 0.45])
    (culprit,) = job.diagnosis.culprits
    assert job.verdict == ("slow", 2) and culprit.location.stack and round(culprit.slowdown) == 2
    job.train(10, [0.5] * 4)
    assert job.verdict == ("healthy",) and job.kinds == ["slow", "resumed"]
    assert job.probes == 1 and not any(job.blames.values())


def test_uneven_stages_pauses_and_noise_are_not_slow(job):
    job.train(60, [0.3, 0.3, 0.95, 0.95], signatures=(1, 1, 2, 2))
    job.train(24, [1] * 4, operations=0)
    job.train(60, [0.02, 0.02, 0.02, 0.1])
    job.train(10, [0, 0, 0, 1])
    job.train(60, [0.2] * 4)
    job.train(60, [0.6, 0.6, 0.6, 0.85])
    assert job.kinds == [] and job.probes == 0


def test_without_data_the_verdict_is_unknown(story):
    workers = story.join(2)
    assert diagnosis_of(story.job()).verdict.value == "unknown"
    for worker in workers:
        worker.hello(watched=True)
    assert diagnosis_of(story.job()).verdict.value == "healthy"
    for worker in workers:
        worker.leave()
    assert diagnosis_of(story.job()).verdict.value == "unknown"


def test_reports_past_the_rate_or_of_another_generation_are_dropped(job):
    job.run = Run({**STEP, 3: []})
    job.story.now = 100.0
    for _ in range(MAX_REPORTS_PER_SECOND):
        job.send(2)
    job.report(2)
    job.workers[1].send(m.Progress("earlier", positions=job.run.positions(1, 100)))
    job.wait(10)
    assert job.probes == 0
    job.report(2)
    job.wait(2)
    assert job.verdict == ("stalled", 3)


def test_a_job_that_ends_in_a_hang_has_not_resumed_and_its_watch_is_freed(job):
    job.hang({3: []})
    job.wait(6)
    gc.disable()
    try:
        watch = weakref.ref(job.story.core._watches._by_job["job-42"])
        for worker in job.workers:
            worker.disconnect()
        job.story.wait(5)
        assert watch() is None
    finally:
        gc.enable()
    assert job.verdict == ("unknown",) and job.kinds == ["stalled", "lost", "ended"]


def _post_mortem(job):
    return pb.Diagnosis.FromString(job.story.status().post_mortem)


def _end(job):
    for worker in job.workers:
        worker.disconnect()
    job.story.wait(5)


TIMEOUT = m.Crash("RuntimeError: Timed out waiting 600000ms", secondary=True)


@pytest.mark.parametrize("victims", ["raise", "recover"])
def test_a_hang_that_times_out_keeps_its_culprit_and_its_start(job, victims):
    job.hang({3: []})
    job.wait(20)
    since = job.diagnosis.since
    assert not job.diagnosis.timed_out
    blocked, job.run = job.run.blocked, Run({rank: [] for rank in STEP})
    for rank in blocked:
        job.send(rank)
        if victims == "raise":
            job.workers[rank].send(TIMEOUT)
        else:
            job.workers[rank].recover()
    for _ in range(20):
        job.wait(1)
        assert job.verdict == ("stalled", 3) and job.diagnosis.since == since
    assert job.diagnosis.timed_out and "resumed" not in job.kinds
    _end(job)
    found = _post_mortem(job)
    assert "ended while stalled" in found.headline and found.culprits[0].rank == 3


def test_the_first_failure_is_the_cause_though_its_peers_errors_arrive_first(job):
    cause = m.Crash("ValueError: the loss is NaN", ("train.py:97 in main",), "train.py:97 in main")
    job.workers[0].send(m.Crash("RuntimeError: Connection closed by peer", secondary=True))
    job.wait(2)
    job.workers[1].send(cause)
    _end(job)
    first = next(e for e in timeline.entries(job.story.job().record) if e.kind == "failed")
    assert list(first.ranks.sequence()) == [1] and first.user_frame == cause.user_frame
    found = _post_mortem(job)
    assert [culprit.rank for culprit in found.culprits] == [1]
    assert "at train.py:97 in main, failed with ValueError: the loss is NaN" in found.headline


def test_ranks_that_are_all_killed_at_once_have_no_culprit(job):
    _end(job)
    found = _post_mortem(job)
    assert "lost at once" in found.headline and not found.culprits


def test_a_rank_that_does_not_exit_is_named_only_after_the_longer_wait(job):
    job.run = Run({rank: [] for rank in STEP})
    for worker in job.workers[:3]:
        worker.leave()
    job.wait(28)
    assert job.verdict == ("healthy",)
    job.wait(5)
    assert job.verdict == ("stalled", 3)
    job.workers[3].leave()
    job.wait(1)
    assert job.kinds == ["stalled", "finished"] and not job.story.status().failed


def test_a_job_is_quiet_only_if_it_has_issued_operations_before(job):
    job.run = Run({rank: [] for rank in STEP})
    job.train(60, [1] * 4, operations=0)
    assert job.verdict == ("healthy",)
    job.train(2, [0.5] * 4)
    job.since = job.story.now
    job.train(28, [1] * 4, operations=0)
    assert job.verdict == ("healthy",)
    job.train(4, [1] * 4, operations=0)
    ((ranks, location),) = job.diagnosis.stacks
    assert job.verdict == ("quiet",) and ranks == (0, 1, 2, 3) and location.stack
    job.train(4, [0.5] * 4)
    assert job.verdict == ("healthy",) and job.kinds == ["quiet", "resumed"]
