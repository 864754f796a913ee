"""The benchmarks run, at tiny sizes, and notice wrong answers. Nothing here is timed."""

import json

import pytest

from benchmarks import group_memory
from benchmarks.__main__ import main
from benchmarks.crowd import check_answers
from benchmarks.processes import BenchmarkError
from benchmarks.results import Figure, Row, interleaved
from benchmarks.script import Wiring, record
from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from tests.support.programs import require


def run(out, *arguments):
    assert main([*arguments, "--repeats", "1", "--out", str(out)]) == 0
    parts = json.loads((out / "results.json").read_text())["parts"]
    rows = [row for rows in parts.values() for row in rows]
    table = (out / "results.md").read_text()
    for row in rows:
        assert row["work"] in table
        assert row["ours"]["samples"]
    return [row["work"] for row in rows]


@pytest.mark.slow
def test_real_ranks(cores, tmp_path):
    works = run(tmp_path, "--parts", "meshes", "one-rank", "--real-ranks", "4", "--sizes", "256")
    assert {"A training step, 4 ranks", "One rank's work for a 4-D mesh of 256"} <= set(works)


@pytest.mark.long
def test_the_guard_and_transfers(cores, tmp_path):
    works = run(tmp_path, "--parts", "guard", "transfers")
    assert "A guarded step of FSDP2" in works
    assert "A send and receive of 4 floats on a client's group" in works


@pytest.mark.long
def test_commits(cores, tmp_path):
    assert "`commit` of 1,000 DTensors of 16 KiB" in run(tmp_path, "--parts", "commits")


@pytest.mark.long
def test_links(cores, tmp_path):
    works = run(tmp_path, "--parts", "links", "--link-mebibytes", "1")
    assert "A broadcast of 1 MiB over a link" in works


@pytest.mark.long
def test_watching(cores, tmp_path):
    assert "From a hang to its verdict" in run(tmp_path, "--parts", "watching")


@pytest.mark.long
def test_simulated_ranks(tmp_path):
    require("etcd")
    works = run(tmp_path, "--parts", "scale", "neighbour", "--sizes", "256")
    assert "256 simulated ranks reconnect on etcd: CPU" in works
    assert "The slowest `/metrics` meanwhile" in works
    assert (tmp_path / "scale.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_a_hang_among_simulated_ranks(tmp_path):
    works = run(tmp_path, "--parts", "hang", "--sizes", "256")
    assert "From one stuck rank among 256 simulated ranks to its verdict" in works


@pytest.mark.long
def test_a_month_of_failures(tmp_path):
    assert "goodput after a month of 256 jobs" in run(
        tmp_path, "--parts", "goodput", "--sizes", "256"
    )


@pytest.mark.long
def test_what_must_not_burden_a_coordinator(tmp_path):
    parts = "costly", "restarts"
    works = run(tmp_path, "--parts", *parts, "--sizes", "256")
    assert "The same while 32 such meshes are applied" in works
    assert "Peak memory after restart 3 of 256 ranks" in works


@pytest.mark.nccl
def test_group_memory_grows_with_the_communicators(cores, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_COMMUNICATOR_BYTES", str(2**20))
    rows = group_memory.measure(tmp_path, 1)
    for memory, communicators, _ in (rows[:3], rows[3:]):
        assert (communicators.ours.median, communicators.theirs.median) == (2, 12)
        assert 0 < memory.ours.median < memory.theirs.median / 2


def test_grants_may_come_in_pieces_but_must_be_right():
    right = record(256, Wiring(1)).join[0][1].hears
    (whole,) = pb.CoordinatorBatch.FromString(right).messages

    def pieces(grants):
        parts = (pb.Grants(request=whole.grants.request, grants=[grant]) for grant in grants)
        messages = (pb.CoordinatorMessage(worker=whole.worker, grants=part) for part in parts)
        return [pb.CoordinatorBatch(messages=[message]).SerializeToString() for message in messages]

    grants = list(whole.grants.grants)
    check_answers(right, pieces(grants))
    stale = pb.Grant(key=grants[0].key, tag=grants[0].tag, n=1)
    for wrong in (grants[::-1], grants[:-1], [stale, *grants[1:]]):
        with pytest.raises(BenchmarkError):
            check_answers(right, pieces(wrong))


def test_a_goal_is_judged_by_the_medians():
    ours, theirs = Figure([0.002, 0.003, 0.9], "s"), Figure([0.002], "s")
    assert Row("work", ours, "stock", theirs, 1.4).cells() == [
        "work",
        "3 ms (2 to 900)",
        "stock: 2 ms",
        "1.5",
        "at most 1.4: **missed**",
    ]
    assert Row("work", ours, "stock", theirs, 1.6).met
    assert Row("work", ours, limit=0.004).met
    assert not Row("work", ours, limit=0.002).met


def test_every_contender_goes_first_in_turn():
    assert "".join(interleaved("abc", 3)) == "abcbcacab"


@pytest.mark.parametrize("flags", [["--sizes", "1000"], ["--real-ranks", "6"], ["--repeats", "0"]])
def test_a_size_that_does_not_fit_is_refused(flags, capsys):
    with pytest.raises(SystemExit):
        main(flags)
    assert "not a positive multiple" in capsys.readouterr().err
