"""Which groups count as quiet. Nobody dies here, so only what a group was doing can cost it."""

import pytest
import torch
import torch.distributed as dist

from tests.client.recovery.kit import JOB, check_group
from tests.support.waiting import wait_until

ONE = torch.ones(1)
POISON = torch.tensor([666])


def idle(group, rank):
    pass


def uneven_transfers(group, rank):
    for _ in range(3):
        if rank == 0:
            dist.send(POISON, 1, group)
        elif rank == 1:
            dist.recv(POISON.clone(), 0, group)


def received_from_anyone(group, rank):
    if rank == 2:
        dist.send(POISON, 0, group)
    elif rank == 0:
        dist.recv(POISON.clone(), group=group)


def monitored_barrier(group, rank):
    dist.monitored_barrier(group)


def collective_that_all_started(group, rank):
    dist.all_reduce(torch.ones(100_000), group=group, async_op=True)


def collective_that_one_started(group, rank):
    if rank == 1:
        return dist.all_reduce(POISON.repeat(3), group=group, async_op=True)
    return None


def different_collectives(group, rank):
    if rank == 1:
        return dist.broadcast(POISON.clone(), 0, group, async_op=True)
    return dist.all_reduce(POISON.clone(), group=group, async_op=True)


def sends_that_nobody_receives(group, rank):
    return dist.isend(POISON, (rank + 1) % 3, group)


def receives_that_nobody_sends(group, rank):
    return dist.irecv(POISON.clone(), (rank - 1) % 3, group)


def send_and_receive_with_other_tags(group, rank):
    return (
        dist.isend(POISON, (rank + 1) % 3, group),
        dist.irecv(POISON.clone(), (rank - 1) % 3, group, tag=1),
    )


def open_receive_from_anyone(group, rank):
    return dist.irecv(POISON.clone(), group=group)


def receive_whose_work_is_dropped(group, rank):
    if rank == 1:
        dist.irecv(POISON.clone(), 0, group)
    dist.barrier()
    return dist.isend(POISON, 1, group) if rank == 0 else None


def refused_send_and_its_receive(group, rank):
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.isend(torch.ones(4)[::2], (rank + 1) % 3, group)
    return dist.irecv(POISON.clone(), (rank - 1) % 3, group)


def functional_sends_that_nobody_receives(group, rank):
    if send := getattr(torch.ops._c10d_functional, "isend", None):
        return send(POISON.clone(), (rank + 1) % 3, 0, group.group_name)
    return sends_that_nobody_receives(group, rank)


def timed_out(group, rank):
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.irecv(POISON.clone(), 1, group).wait(dist.default_pg_timeout / 1e6)


QUIET = [idle, uneven_transfers, received_from_anyone, monitored_barrier]
QUIET += [collective_that_all_started]
BUSY = [collective_that_one_started, different_collectives, sends_that_nobody_receives]
BUSY += [receives_that_nobody_sends, send_and_receive_with_other_tags, open_receive_from_anyone]
BUSY += [receive_whose_work_is_dropped, refused_send_and_its_receive, timed_out]
BUSY += [functional_sends_that_nobody_receives]


@pytest.mark.slow
def test_exactly_the_quiet_groups_are_kept_and_all_work_afterwards(server, ranks):
    def run(me):
        from meshkeeper import MeshClient

        client = MeshClient(job=JOB)

        def set_up():
            return {use: client.new_group(lane=use.__name__) for use in QUIET + BUSY}

        before = set_up()
        works = [use(group, me.rank) for use, group in before.items()]
        me.sync()
        client.recover()
        after = set_up()
        for group in after.values():
            check_group(group)
        dist.barrier()
        del works
        return [use.__name__ for use in after if after[use] is before[use]]

    assert ranks.run(run, 3) == [[use.__name__ for use in QUIET]] * 3


def test_a_group_stays_usable_and_is_kept_while_a_member_catches_up(server, ranks):
    def run(me):
        from meshkeeper import MeshClient

        client = MeshClient(job=JOB)
        everyone, pair = client.new_group(lane="a"), client.new_group([1, 2])
        total = torch.ones(1)
        if me.rank == 0:
            work = dist.all_reduce(total, group=everyone, async_op=True)
        else:
            wait_until(lambda: client._membership.session.peers_recovering)
            check_group(pair)
            work = dist.all_reduce(total, group=everyone, async_op=True)
            work.wait()
        client.recover()
        assert work.is_completed() and total.item() == 3
        assert client.new_group(lane="a") is everyone and client.new_group([1, 2]) is pair
        check_group(everyone)
        dist.barrier()

    ranks.run(run, 3)


def test_a_rank_that_waits_for_a_parked_one_s_send_or_request_is_freed(server, ranks):
    def run(me):
        from meshkeeper import MeshClient, RankLostError

        client = MeshClient(job=JOB)
        group = client.new_group([0, 1])
        me.sync()
        if me.rank == 1:
            with pytest.raises(RuntimeError):
                dist.recv(ONE.clone(), 0, group)
        elif me.rank == 2:
            with pytest.raises(RankLostError):
                client.new_group([0, 2])
        elif me.rank == 3:
            with pytest.raises(RuntimeError):
                dist.new_group([0, 3], use_local_synchronization=True)
        client.recover()
        if me.rank < 2:
            assert client.new_group([0, 1]) is not group
            check_group(client.new_group([0, 1]))
        check_group(dist.group.WORLD)
        dist.barrier()

    ranks.run(run)


def test_recover_refuses_a_default_group_that_the_user_made(server, ranks):
    def run(me):
        from meshkeeper import MeshClient, MeshkeeperError

        dist.init_process_group("gloo")
        with pytest.raises(MeshkeeperError, match="Leave out init_process_group"):
            MeshClient(job=JOB).recover()
        check_group(dist.group.WORLD)

    ranks.run(run, 2)
