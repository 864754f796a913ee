"""Orders, threads, transfers and timeouts on groups that sharing has merged."""

import copy
import gc
import queue
import re
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate

from meshkeeper import UnsafeSharingError
from meshkeeper._torch import handles
from tests.client.run.helpers import MERGED, PAIR, findings, gathered, no_lanes, on_a_pair, start
from tests.support.waiting import wait_until


def total(group, value, **arguments):
    tensor = torch.tensor([float(value)])
    if work := dist.all_reduce(tensor, group=group, **arguments):
        work.wait()
    return tensor.item()


def in_a_thread(function, *arguments):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(*arguments)))
    thread.start()
    thread.join()
    return results[0]


def side_by_side(function, *arguments):
    """Each call's result or exception."""
    with ThreadPoolExecutor(len(arguments)) as pool:
        futures = [pool.submit(function, *each) for each in arguments]
    return [future.exception() or future.result() for future in futures]


def sums_in_opposite_orders(groups):
    """Legal on two groups. Each rank's second thread starts once its first is in the call."""
    calling = threading.Event()

    def work(index):
        if index == dist.get_rank():
            calling.set()
        else:
            calling.wait()
            time.sleep(0.2)  # The skew under test.
        return total(groups[index], 100**index)

    return side_by_side(work, [0], [1])


@pytest.mark.parametrize("scope", MERGED)
def test_threads_in_opposite_orders_fail_on_all_members(server, ranks, scope):
    def program(me, new_group):
        groups = [new_group(), new_group()]
        errors = sums_in_opposite_orders(groups)
        with pytest.raises(UnsafeSharingError):
            total(groups[0], 1)
        return errors

    for errors in on_a_pair(ranks, scope, program):
        for error in errors:
            assert isinstance(error, UnsafeSharingError)
            assert error.ranks == (0, 1)
            assert re.search(r"1 is all_reduce at \S*test_guard.py:\d+ on duplicate", str(error))
    rules = ranks.folder / "advised.yaml"
    rules.write_text(str(error).partition("--rules:\n")[2])
    separated = on_a_pair(
        ranks, scope, lambda me, new: sums_in_opposite_orders([new(), new()]), rules=rules
    )
    assert separated == [[2, 200]] * 2


def test_side_channels_over_the_world_need_no_rule(server, ranks):
    def program(me, new_group):
        return sums_in_opposite_orders([new_group(), new_group()])

    assert on_a_pair(ranks, "world", program) == [[2, 200]] * 2


@pytest.mark.parametrize("scope", MERGED)
def test_a_disagreement_that_only_one_member_sees(server, ranks, scope):
    def program(me, new_group):
        mine, theirs = new_group(), new_group()
        total(mine, 1)
        errors = []

        def attempt(group, is_late):
            time.sleep(0.5 * is_late)  # The skew under test.
            with pytest.raises(UnsafeSharingError) as caught:
                total(group, 1)
            errors.append(str(caught.value))

        thread = threading.Thread(target=attempt, args=(theirs, me.rank == 1))
        thread.start()
        attempt(mine, me.rank == 0)
        thread.join()
        return errors

    for errors in on_a_pair(ranks, scope, program):
        assert ["in different orders" in text for text in errors] == [True] * 2


def mesh_of_the_pair():
    return DeviceMesh("cpu", [PAIR], mesh_dim_names=("one", "all"))


def start_by_hand(mesh, value):
    work = dist.all_reduce(
        tensor := torch.tensor([value]), group=mesh["all"].get_group(), async_op=True
    )
    return lambda: work.wait() and tensor.item()


def start_functional(mesh, value):
    return funcol.all_reduce(torch.tensor([value]), "sum", mesh.get_group("all")).item


def start_dtensor(mesh, value):
    partial = DTensor.from_local(torch.tensor([value]), copy.deepcopy(mesh["all"]), [Partial()])
    return partial.redistribute(placements=[Replicate()], async_op=True).to_local().item


# After the first mesh, only rank 1 changes its handle. After the third, both do.
@pytest.mark.parametrize(
    ("begin", "last_used"),
    [(start_by_hand, 0), (start_by_hand, 2), (start_functional, 0), (start_dtensor, 2)],
)
def test_one_thread_in_opposite_orders_fails_on_all_members(server, ranks, begin, last_used):
    def program(me):
        start(me)
        meshes = [mesh_of_the_pair() for _ in range(3)]
        if me.rank in PAIR:
            assert begin(meshes[last_used], 1.0)() == 2
            with pytest.raises(UnsafeSharingError, match="in different orders"):
                begin(meshes[me.rank], 100.0**me.rank), begin(meshes[1 - me.rank], 1.0)()
        me.sync()

    ranks.run(program, 3)


def test_a_member_that_has_promised_stops_when_it_gets_there(server, ranks):
    def program(me, new_group):
        first, second = new_group(), new_group()
        if me.rank == 0:
            finish = dist.all_reduce(torch.ones(1), group=second, async_op=True).wait
            me.signal("started")
        else:
            me.wait_for("started")
            finish = lambda: total(first, 100)  # noqa: E731
        with pytest.raises(UnsafeSharingError, match="in different orders"):
            finish()

    on_a_pair(ranks, "subgroup", program)


@pytest.mark.slow
def test_compiled_code_uses_its_own_handle(server, ranks):
    def program(me):
        start(me)
        meshes = [mesh_of_the_pair() for _ in range(2)]
        if me.rank in PAIR:

            @torch.compile(backend="aot_eager", fullgraph=True)
            def on_second(tensor):
                partial = DTensor.from_local(tensor, second, [Partial()])
                return partial.full_tensor() + funcol.all_reduce(tensor, "sum", group)

            second, group = meshes[1]["all"], meshes[1].get_group("all")
            with import_module("torch._dynamo.config").patch(error_on_recompile=True):
                assert [on_second(torch.ones(1)).item() for _ in range(2)] == [4, 4]
            with pytest.raises(UnsafeSharingError, match="in different orders"):
                on_second(torch.ones(1)) if me.rank else total(meshes[0].get_group("all"), 1)
        me.sync()

    ranks.run(program, 3)


def test_a_repeated_mesh_is_saved_with_its_tags(server, ranks):
    def program(me, extra):
        start(me)
        mesh = [init_device_mesh("cpu", (2, 2)) for _ in range(1 + extra)][-1]
        path = me.folder / f"tensor-{me.rank}"
        if extra:
            torch.save(DTensor.from_local(torch.ones(1), mesh, [Partial()] * 2), path)
        summed = torch.load(path, weights_only=False).full_tensor().item()
        me.sync()
        return summed, [group.group_name for group in mesh.get_all_groups()]

    saved = ranks.run(lambda me: program(me, 1))
    assert ranks.run(lambda me: program(me, 0)) == saved
    assert [summed for summed, _ in saved] == [4] * 4


@pytest.mark.parametrize("scope", ["world", *MERGED])
def test_racing_dtensors_are_never_silently_wrong(server, ranks, scope):
    def program(me, new_group):
        meshes = [DeviceMesh.from_group(new_group(), "cpu", mesh_dim_names=(n,)) for n in "ab"]
        sums = [], []

        def work(index):
            for step in range(30):
                time.sleep(0.002 * ((step + index + me.rank) % 3))
                local = torch.tensor([100.0**index])
                partial = DTensor.from_local(local, meshes[index], [Partial()])
                sums[index].append(partial.full_tensor().item())

        return sums, [type(outcome) for outcome in side_by_side(work, [0], [1])]

    for (small, large), outcomes in on_a_pair(ranks, scope, program):
        assert set(small) <= {2}
        assert set(large) <= {200}
        assert len(small + large) == 60 or (scope != "world" and UnsafeSharingError in outcomes)


@pytest.mark.parametrize("scope", MERGED)
def test_hand_overs_are_no_alarm_and_leave_no_keys(server, ranks, scope):
    def program(me, new_group):
        first, second = new_group(), new_group()
        store, keys = dist.distributed_c10d._get_default_store(), []
        with ThreadPoolExecutor(4) as pool:
            for step in range(25):
                assert in_a_thread(total, first, step) == 2 * step
                assert pool.submit(total, second, step).result() == 2 * step
                inline = me.rank == step % 2
                assert (total(first, 1) if inline else in_a_thread(total, first, 1)) == 2
                assert total(second, 2, async_op=True) == 4
                keys.append(store.num_keys())
        assert keys[-1] <= keys[0] + 4  # The first claim makes a few.
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(1, 1, bias=False), process_group=first
        )
        in_a_thread(model(torch.tensor([[float(me.rank)]])).sum().backward)
        return model.module.weight.grad.item()

    assert on_a_pair(ranks, scope, program) == [0.5, 0.5]


def test_an_asynchronous_call_on_another_handle_does_not_wait_for_the_peer(server, ranks):
    def program(me, new_group):
        _, second = new_group(), new_group()
        tensor, before = torch.ones(1), time.monotonic()
        if me.rank == 1:
            me.wait_for("started")
        work = dist.all_reduce(tensor, group=second, async_op=True)
        me.signal("started")
        work.wait()
        return tensor.item(), time.monotonic() - before < 8  # It would give up after 10 s.

    assert on_a_pair(ranks, "subgroup", program) == [(2, True)] * 2


def test_workers_that_take_turns_as_they_like_are_no_alarm(server, ranks):
    def program(me, new_group):
        first, _ = new_group(), new_group()
        jobs, results = [queue.Queue(), queue.Queue()], queue.Queue()

        def serve(inbox):
            for value in iter(inbox.get, None):
                results.put(total(first, value))

        for inbox in jobs:
            threading.Thread(target=serve, args=(inbox,), daemon=True).start()
        sums = []
        for step in range(6):
            jobs[(step + me.rank) % 2].put(step)
            sums.append(results.get(timeout=30))
        return sums

    assert on_a_pair(ranks, "subgroup", program) == [[0, 2, 4, 6, 8, 10]] * 2


def test_a_peer_that_never_comes_is_torchs_timeout(server, ranks):
    def program(me, new_group):
        _, second = (new_group(timeout=timedelta(seconds=1)) for _ in range(2))
        if me.rank == 0:
            (error,) = side_by_side(total, (second, 1))
            assert "Timed out" in str(error)

    on_a_pair(ranks, "subgroup", program)


def test_a_frozen_store_does_not_stop_a_change_of_handle(server, ranks):
    def program(me):
        start(me)
        _, second = (dist.new_group([1, 2], timedelta(seconds=2)) for _ in range(2))
        me.sync()
        me.signal(f"built-{me.rank}")
        me.wait_for("frozen")
        result = total(second, 1) if me.rank else None
        me.signal(f"summed-{me.rank}")
        me.sync()
        return result

    launch = ranks.start(program, 3)
    for rank in range(3):
        ranks.wait_for(f"built-{rank}")
    launch.send(0, signal.SIGSTOP)
    ranks.signal("frozen")
    for rank in (1, 2):
        ranks.wait_for(f"summed-{rank}")
    launch.send(0, signal.SIGCONT)
    assert launch.results() == [None, 2, 2]


def test_one_member_of_four_disagrees_after_training_with_fsdp2(server, ranks):
    rules = no_lanes(ranks)

    def program(me):
        start(me, rules=rules)
        meshes = [DeviceMesh.from_group(dist.new_group(), "cpu") for _ in range(2)]
        model = fully_shard(torch.nn.Linear(4, 4), mesh=meshes[0])
        for _ in range(2):
            in_a_thread(model(torch.ones(4)).sum().backward)
        assert model.bias.grad.full_tensor().tolist() == [2] * 4

        def work(index):
            time.sleep(0.5 * (index != (me.rank == 3)))  # The skew under test.
            return total(meshes[index].get_group(), 1)

        outcomes = side_by_side(work, [0], [1])
        me.sync()
        return [(type(error), 3 in error.ranks) for error in outcomes]

    assert ranks.run(program) == [[(UnsafeSharingError, True)] * 2] * 4


def test_the_guard_needs_no_coordinator(server, ranks):
    def program(me, new_group):
        groups = [new_group(), new_group()]
        me.signal(f"built-{me.rank}")
        me.wait_for("stopped")
        return [type(error) for error in sums_in_opposite_orders(groups)]

    def stop():
        for rank in PAIR:
            ranks.wait_for(f"built-{rank}")
        server.kill()
        ranks.signal("stopped")

    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(stop)
        assert on_a_pair(ranks, "subgroup", program) == [[UnsafeSharingError] * 2] * 2
        stopping.result()


@pytest.mark.parametrize("scope", ["world", *MERGED])
def test_crossed_transfers_reach_the_right_receive(server, ranks, scope):
    def program(me, new_group):
        groups, received = [new_group(), new_group()], []
        for sender in (0, None):
            values = torch.tensor([[1.0], [2.0]]) * (1 - me.rank)
            if me.rank == 0:
                works = [dist.isend(values[at], 1, groups[at]) for at in (0, 1)]
            else:
                works = [dist.irecv(values[at], sender, groups[at]) for at in (1, 0)]
            for work in works:
                work.wait()
            received.append(values.flatten().tolist())
        return received

    assert on_a_pair(ranks, scope, program) == [[[1, 2]] * 2] * 2


@pytest.mark.parametrize("how", ["asked", "set", "set-by-function"])
def test_a_holders_short_timeout_expires_and_the_others_are_told(server, ranks, how):
    def program(me, new_group):
        short = timedelta(seconds=0.5)
        patient, hasty = new_group(), new_group(timeout=short if how == "asked" else None)
        if how == "set":
            hasty.set_timeout(short)
        elif how != "asked":
            dist.distributed_c10d._set_pg_timeout(short, hasty)
        time.sleep(me.rank)  # The skew under test.
        assert total(patient, 1) == 2
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 500ms"):
                total(hasty, 1)
            me.signal("expired")
        me.wait_for("expired")
        # Rank 1 may find that it has skipped a collective before it hears of the timeout.
        with pytest.raises(
            UnsafeSharingError, match="timed out|orders" if me.rank else "timed out"
        ):
            total(patient, 1)

    on_a_pair(ranks, "subgroup", program)


@pytest.mark.parametrize("scope", MERGED)
def test_ending_one_handle_spares_the_others_and_the_last_frees_the_group(server, ranks, scope):
    def program(me, new_group):
        aborted, shut_down, kept = new_group(), new_group(), new_group()
        dist.distributed_c10d._abort_process_group(aborted)
        shut_down.shutdown()
        dist.destroy_process_group(shut_down)
        assert gathered(kept) == PAIR
        shared = weakref.ref(handles.shared_group(kept))
        gc.disable()
        dist.destroy_process_group(kept if scope == "subgroup" else None)
        del aborted, shut_down, kept
        wait_until(lambda: shared() is None, timeout=5)

    on_a_pair(ranks, scope, program)


def test_a_plugins_groups_are_left_to_torch(server, ranks):
    def program(me):
        dist.Backend.register_backend("acme", dist.ProcessGroupGloo, devices=["cpu"])
        start(me)
        return len({dist.new_group(backend="acme").group_name for _ in range(2)})

    assert ranks.run(program, 2) == [2, 2]
    assert "plugin" in findings(ranks)["unshareable"][0]["reason"]


@pytest.mark.parametrize("scope", ["world", *MERGED])
def test_a_monitored_barrier_that_times_out_spares_the_other_holders(server, ranks, scope):
    def program(me, new_group):
        main = new_group() if scope == "subgroup" else dist.group.WORLD
        for attempt, comes_late in enumerate([True, False]):
            side = new_group()
            dist.monitored_barrier(side, timedelta(seconds=30))
            if me.rank == 1:
                me.wait_for(f"timed-out-{attempt}")
            if me.rank == 0 or comes_late:
                with pytest.raises(RuntimeError, match=r"Rank 1|[Cc]onnection"):
                    dist.monitored_barrier(side, timedelta(seconds=0.3))
            me.signal(f"timed-out-{attempt}")
            assert gathered(main) == PAIR
        dist.monitored_barrier(main, timedelta(seconds=30))

    on_a_pair(ranks, scope, program)


def test_the_guards_thread_ends_with_the_world(server, ranks):
    def program(me, new_group):
        def running():
            return "meshkeeper-guard" in [thread.name for thread in threading.enumerate()]

        assert not running()
        gathered(new_group())
        assert running()
        dist.destroy_process_group()
        wait_until(lambda: not running())

    on_a_pair(ranks, "default", program)
