"""Turning watching on and off, crashes, and coordinators that are away."""

import subprocess
import sys
import textwrap

import pytest
import torch.distributed as dist

import meshkeeper
from meshkeeper import InvalidConfigError
from meshkeeper._health.watching import other_processes
from meshkeeper._runtime import process
from tests.client import kit
from tests.client.watching.jobs import await_verdict, command, functions, verdict
from tests.support.ranks import free_port
from tests.support.waiting import wait_until

SCRIPT = """
import sys, torch, torch.distributed as dist

def train():
    first, second = dist.new_group([0, 1]), dist.new_group([0, 1])
    dist.all_reduce(total := torch.ones(1), group=first)
    print(f"result {int(total)} {first.group_name} {second.group_name}\\n", end="", flush=True)
    if sys.argv[1:] == [str(dist.get_rank())]:
        raise ValueError("the loss is NaN")
    dist.barrier()

dist.init_process_group("gloo")
train()
dist.destroy_process_group()
"""


def watched(tmp_path, address, *arguments):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    return subprocess.run(
        [*kit.torchrun(2), "-m", "meshkeeper", "run", "--watch", script, *arguments],
        env=kit.script_environment(MESHKEEPER_ADDRESS=address, MESHKEEPER_JOB="job"),
        capture_output=True,
        text=True,
        timeout=120,
    )


def failures(server, job="job"):
    def failed():
        return [event for event in command(server, "events", job) if event["kind"] == "failed"]

    return wait_until(failed, what="a failure on the timeline")


@pytest.mark.slow
def test_with_no_coordinator_a_watched_script_runs_as_ever_after_one_warning(cores, tmp_path):
    run = watched(tmp_path, f"127.0.0.1:{free_port()}")
    assert run.returncode == 0, run.stderr
    assert kit.noise(run.stdout) == ["result 2 1 2"] * 2
    (warning,) = kit.noise(run.stderr)
    assert "job is not watched: no coordinator answers" in warning


@pytest.mark.slow
def test_the_exception_that_ends_a_watched_script_is_on_the_timeline(cores, server, tmp_path):
    assert watched(tmp_path, server.address, "1").returncode != 0
    first = failures(server)[0]
    assert first["ranks"] == [1]
    assert "ValueError: the loss is NaN" in first["text"]
    assert functions(first) == ["<module>", "train"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_that_a_watched_script_starts_are_watched(cores, server, tmp_path, method):
    source = f"""
    import torch.distributed as dist, torch.multiprocessing as mp

    def train(rank):
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=rank, world_size=1)
        raise KeyError("no such shard")

    if __name__ == "__main__":
        mp.start_processes(train, start_method="{method}")
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(source))
    env = kit.script_environment(MESHKEEPER_ADDRESS=server.address, MESHKEEPER_JOB="job")
    command_line = [sys.executable, "-m", "meshkeeper", "run", "--watch", script]
    subprocess.run(command_line, env=env, capture_output=True, timeout=120)
    assert "no such shard" in failures(server)[0]["text"]


def test_an_exception_is_reported_before_the_client_closes(server, ranks):
    def in_a_block():
        with kit.join(job="block"):
            raise ValueError("first")

    def beside_another_client():
        with (
            kit.join(job="beside"),
            pytest.raises(ValueError, match="second"),
            kit.join(job="beside"),
        ):
            raise ValueError("second")

    def through_a_finally():
        kit.join("user-made", job="finally")
        try:
            raise ValueError("third")
        finally:
            dist.destroy_process_group()

    def on_rank(me):
        with pytest.raises(SystemExit), kit.join(job="fine"):
            kit.refusal(ZeroDivisionError, divmod, 1, 0)
            sys.exit(0)
        kit.refusal(ValueError, in_a_block)
        beside_another_client()
        kit.refusal(ValueError, through_a_finally)

    ranks.run(on_rank, 1)
    for job, text in (("block", "first"), ("beside", "second"), ("finally", "third")):
        (failure,) = failures(server, job)
        assert f"ValueError: {text}" in failure["text"]
    assert "failed" not in [event["kind"] for event in command(server, "events", "fine")]


@pytest.mark.parametrize("variable", ["MESHKEEPER_WATCH", "TORCH_FR_BUFFER_SIZE"])
def test_without_watching_or_the_recorder_the_verdict_is_unknown(server, ranks, variable):
    def on_rank(me):
        with kit.join():
            kit.total(1)
            me.signal("joined")
            me.wait_for("asked")

    launch = ranks.start(on_rank, 2, env={variable: "0"})
    ranks.wait_for("joined")
    assert verdict(server) == ("unknown", [])
    ranks.signal("asked")
    launch.results()


def test_a_misspelt_switch_is_refused(monkeypatch):
    monkeypatch.setenv("MESHKEEPER_WATCH", "nope")
    assert "MESHKEEPER_WATCH is 'nope'" in kit.refusal(InvalidConfigError, meshkeeper.watch, "job")


@pytest.mark.slow
def test_a_worker_knows_its_own_standstill_and_tells_a_coordinator_that_comes_back(server, ranks):
    def on_rank(me):
        meshkeeper.watch("job")  # It makes way for the script's own client.
        kit.init_world()
        me.wait_for("watched")
        with kit.join() as client:
            group = client.new_group([0, 1], lane="loss")
            me.signal(f"joined {me.rank}")
            me.wait_for("frozen")
            for _ in range(100):
                kit.total(1, group)
            if me.rank == 1:
                return me.wait_for("named"), kit.total(1, group)
            work = dist.all_reduce(kit.tensor([1]), group=group, async_op=True)
            watching = process.current().membership.watching
            standstill = wait_until(lambda: watching.standstill)
            assert standstill.seconds >= 1
            assert [position.name for position in standstill.groups] == [group.group_name]
            me.signal("stands still")
            work.wait()
            return wait_until(lambda: watching.standstill is None)

    launch = ranks.start(on_rank, 2)
    await_verdict(server, "healthy")
    ranks.signal("watched")
    ranks.wait_for("joined 0")
    ranks.wait_for("joined 1")
    server.freeze()
    ranks.signal("frozen")
    ranks.wait_for("stands still")
    server.kill()
    server.start()
    await_verdict(server, "stalled", [1])
    assert "on_rank" in functions({"stack": other_processes.stack_of("job", launch.pid(1)).lines})
    assert other_processes.stack_of("another-job", launch.pid(1)).lines == ()
    ranks.signal("named")
    launch.results()
