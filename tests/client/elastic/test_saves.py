"""A save that straddles a failure or a change of size fails, and the saves after it work."""

import os
import sys
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from meshkeeper import MeshkeeperError
from meshkeeper._torch.patches import saves
from tests.client.elastic.kit import lose_contact, start_spares
from tests.client.kit import join, total
from tests.support.waiting import wait_until


def own_state(value):
    return {f"rank-{dist.get_rank()}": torch.full((4,), float(value))}


def load(folder):
    """The value of each tensor that the checkpoint lists."""
    names = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(4) for name in names}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return {name: tensor[0].item() for name, tensor in state.items()}


def whole(value, world_size):
    return {f"rank-{rank}": value for rank in range(world_size)}


class HeldWriter(dcp.FileSystemWriter):
    """Its write begins only when `release` returns."""

    def __init__(self, folder, release):
        super().__init__(folder)
        self.release, self.is_held = release, threading.Event()

    def write_data(self, *arguments):
        self.is_held.set()
        self.release()
        return super().write_data(*arguments)


def until_the_group_is_gone():
    group = dist.group.WORLD
    return lambda: wait_until(lambda: dist.group.WORLD is not group, 60)


def assert_given_up(future):
    assert isinstance(future.exception(60), dist.DistError)
    assert "checkpoint was given up" in str(future.exception())


@pytest.mark.parametrize("is_stuck", [False, True], ids=["late", "stuck"])
def test_a_save_fails_if_the_job_shrinks_or_grows(server, ranks, is_stuck):
    """A stuck save outlasts the recovery's wait, and goes on only in the next attempt."""

    def run(me):
        saves.WAIT_SECONDS = 0 if is_stuck else 60
        future, next_attempt = None, threading.Event()
        with join() as client:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    client.get_mesh("job", (-1,), ("dp",))
                    size = dist.get_world_size()
                    assert not future or is_stuck or future.done()
                    next_attempt.set()
                    assert total(1) == size
                    if future:
                        assert_given_up(future)
                    if me.launch == 1 or attempt.number == 2:
                        dcp.async_save(own_state(2), checkpoint_id=me.folder / "last").result()
                        continue
                    next_attempt = threading.Event()
                    release = next_attempt.wait if is_stuck else until_the_group_is_gone()
                    writer = HeldWriter(me.folder / f"straddles-{size}", release)
                    future = dcp.async_save(own_state(1), storage_writer=writer)
                    writer.is_held.wait()
                    attempt.commit()
                    if me.rank == 2:
                        me.die()
                    me.signal(f"saving-{size}")
                    while True:
                        attempt.commit()

    first = ranks.start(run, 3)
    ranks.wait_for("saving-2")
    spare = start_spares(ranks, run)
    first.results([2]), spare.results()
    assert sorted(path.name for path in ranks.folder.glob("straddles-*")) == [
        "straddles-2",
        "straddles-3",
    ]
    assert not list(ranks.folder.glob("straddles-*/*"))
    assert load(ranks.folder / "last") == whole(2, 3)


def test_the_end_of_an_attempt_waits_for_a_save_that_the_script_forgets(server, ranks):
    def run(me):
        main = threading.main_thread()

        def is_waiting():
            return sys._current_frames()[main.ident].f_back.f_code.co_name == "result"

        with join() as client:
            for attempt in client.attempts():
                with attempt:
                    writer = HeldWriter(me.folder / "saved", lambda: wait_until(is_waiting))
                    dcp.async_save(own_state(1), storage_writer=writer)

    ranks.run(run, 2)
    assert load(ranks.folder / "saved") == whole(1, 2)


@pytest.mark.parametrize("save", ["save", "async_save"])
@pytest.mark.parametrize("steps_after", [0, 1])
def test_a_job_that_commits_first_and_so_loses_its_last_save_raises(
    server, ranks, save, steps_after
):
    def run(me):
        with join() as client:
            for attempt in client.attempts(shrink_after=0):
                with attempt:
                    done = attempt.restore(client.get_mesh("job", (-1,), ("dp",)), "dp") or 0
                    for step in range(done + 1, 2 + steps_after):
                        attempt.commit(step)
                        if step == 1:
                            release = me.die if me.rank == 1 else lambda: None
                            writer = HeldWriter(me.folder / "saved", release)
                            getattr(dcp, save)(own_state(1), storage_writer=writer).result()
            me.signal("after the loop")

    def outcome(me):
        try:
            return run(me)
        except MeshkeeperError as error:
            return str(error)

    error, _ = ranks.start(outcome, 2).results([1])
    ranks.wait_for("after the loop")
    if steps_after:
        assert error is None
    else:
        assert f"without its last checkpoint, {ranks.folder / 'saved'}" in error


def test_a_save_that_begins_during_a_recovery_is_not_taken_for_a_lone_process(server, ranks):
    """It also holds for `recover()`, and for a thread of the script's own."""

    def run(me):
        def save_alone():
            wait_until(lambda: not dist.is_initialized())
            with pytest.raises(dist.DistError, match="given up"):
                dcp.save(own, checkpoint_id=me.folder / "saved")
            me.signal("refused")

        with join() as client:
            own = own_state(1)
            if me.rank == 0:
                threading.Thread(target=save_alone).start()
            else:
                me.wait_for("refused")
            client.recover()

    ranks.run(run, 2)
    assert not (ranks.folder / "saved").exists()


def test_a_failed_save_leaves_no_old_metadata_and_no_group_or_plan_behind(server, ranks):
    def run(me):
        def save(value, writer):
            planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
            lane = client.new_group(lane="saves")
            state = own_state(value)
            return dcp.async_save(state, storage_writer=writer, planner=planner, process_group=lane)

        folder = me.folder / "latest"
        with join() as client:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts():
                with attempt:
                    if me.launch == 0 and attempt.number == 0:
                        save(1, dcp.FileSystemWriter(folder)).result()
                        me.wait_for("go")
                        # Rank 1 overwrites its file, and rank 0 never does.
                        written = (folder / "__1_0.distcp").stat().st_mtime_ns
                        me.sync()

                        def die_once_the_peer_wrote(written=written):
                            wait_until(
                                lambda: (folder / "__1_0.distcp").stat().st_mtime_ns != written
                            )
                            me.die()

                        release = die_once_the_peer_wrote if me.rank == 0 else lambda: None
                        save(2, HeldWriter(folder, release)).result()
                    assert not (folder / ".metadata").exists()
                    save(3, dcp.FileSystemWriter(folder)).result()

    first, spare = ranks.start(run, 2), start_spares(ranks, run)
    ranks.signal("go")
    first.results([0]), spare.results()
    assert load(ranks.folder / "latest") == whole(3, 2)


def test_a_save_waits_for_a_stuck_one_in_the_same_folder(server, ranks):
    class StuckWriter(dcp.FileSystemWriter):
        """Like a storage library that the client can't interrupt."""

        def write_data(self, *arguments):
            self.is_stuck.set()
            wait_until(lambda: len(saves._running) == 2)
            time.sleep(0.2)  # The time in which the second save would finish, if it went ahead.
            (self.path / "__0_0.distcp").write_bytes(b"late")
            return super().write_data(*arguments)

    def run(me):
        saves.WAIT_SECONDS = 0
        writer = StuckWriter(me.folder / "saved")
        writer.is_stuck = threading.Event()
        with join() as client:
            for attempt in client.attempts():
                with attempt:
                    if attempt.number == 0:
                        future = dcp.async_save(own_state(1), storage_writer=writer)
                        writer.is_stuck.wait()
                        lose_contact()
                    dcp.save(own_state(2), checkpoint_id=me.folder / "saved")
                    assert_given_up(future)

    ranks.run(run, 1)
    assert load(ranks.folder / "saved") == whole(2, 1)


@pytest.mark.slow
def test_saves_in_a_helper_process_work_after_a_spare_takes_over(server, ranks):
    def run(me):
        with join() as client:
            me.signal(f"known-{os.getpid()}")
            for attempt in client.attempts():
                with attempt:
                    is_first = me.launch == 0 and attempt.number == 0
                    dcp.async_save(
                        own_state(1 if is_first else 2),
                        checkpoint_id=me.folder / ("first" if is_first else "second"),
                        process_group=client.new_group(lane="saves"),
                        async_checkpointer_type=AsyncCheckpointerType.PROCESS,
                    ).result()
                    if is_first:
                        me.signal(f"saved-{me.rank}")
                        me.wait_for("go")
                        if me.rank == 0:
                            me.die()

    first, spare = ranks.start(run, 2), start_spares(ranks, run)
    for signal in ("saved-0", "saved-1"):
        ranks.wait_for(signal)
    helpers = [child for rank in (0, 1) for child in psutil.Process(first.pid(rank)).children()]
    ranks.signal("go")
    first.results([0]), spare.results()
    assert len(helpers) == 2
    wait_until(lambda: not any(h.is_running() and h.status() != "zombie" for h in helpers))
    assert (load(ranks.folder / "first"), load(ranks.folder / "second")) == (
        whole(1, 2),
        whole(2, 2),
    )
