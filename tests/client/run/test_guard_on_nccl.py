"""On NCCL an operation only joins a queue, and one that is aborted returns rubbish and no error."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import meshkeeper
from meshkeeper import UnsafeSharingError
from tests.client.kit import device, init_world, tensor, total
from tests.client.run.helpers import no_lanes
from tests.client.run.test_guard import in_a_thread, side_by_side
from tests.client.torch.test_nccl import configured

pytestmark = pytest.mark.nccl


def summed(value, group):
    torch.cuda.set_device(device())
    return total(value, group)


@pytest.mark.parametrize("eager", [False, True], ids=["lazy", "eager"])
def test_no_member_of_a_race_gets_a_wrong_sum(server, ranks, eager):
    rules = no_lanes(ranks)

    def program(me):
        def duplicates(channels):
            """Each number of channels gives a group of its own."""
            options = configured(max_ctas=channels)
            return [dist.new_group(pg_options=options) for _ in range(2)]

        def attempt(group, value, is_late):
            time.sleep(0.5 * is_late)  # The skew under test.
            try:
                return summed(value, group)
            except UnsafeSharingError as error:
                return type(error), error.ranks

        meshkeeper.share("job", rules=rules)
        init_world(eager)
        refused = [(UnsafeSharingError, (0, 1))] * 2

        first, second = duplicates(1)
        assert [summed(1, first), in_a_thread(summed, 2, second), summed(3, first)] == [2, 4, 6]
        # Both members change threads, so both are stopped before they start.
        assert side_by_side(attempt, (first, 1, me.rank), (second, 100, 1 - me.rank)) == refused

        # Rank 1 stays on its main thread, and already waits for the device when rank 0 objects.
        first, second = duplicates(2)
        assert summed(1, first) == 2
        outcomes = []
        thread = threading.Thread(
            target=lambda: outcomes.append(attempt(second, 100, me.rank * 2 + 0.4))
        )
        thread.start()
        outcomes.append(attempt(first, 1, 2 - me.rank * 2))
        thread.join()
        assert outcomes == refused

        assert total(1) == 2
        dist.destroy_process_group()

    ranks.run(program, 2)


def test_transfers_are_compared_since_nccl_has_no_tags(server, ranks):
    def program(me):
        meshkeeper.share("job")
        init_world()
        groups, transfer = [dist.new_group(), dist.new_group()], dist.recv if me.rank else dist.send

        def exchange(at):
            transfer(message := tensor([0 if me.rank else at + 1]), 1 - me.rank, groups[at])
            return message.item()

        assert [exchange(at) for at in (0, 1, 1, 0)] == [1, 2, 2, 1]
        with pytest.raises(UnsafeSharingError, match="in different orders"):
            exchange(me.rank)
            me.wait_for("never")  # A small send may end at once. The error interrupts this wait.
        me.sync()

    ranks.run(program, 2)


def test_an_abort_of_one_handle_is_an_error_for_the_others(server, ranks):
    def program(me):
        meshkeeper.share("job")
        init_world()
        first, second, third = (dist.new_group(pg_options=configured(max_ctas=1)) for _ in range(3))
        assert total(1, first) == 2
        first.shutdown()
        assert total(1, second) == 2
        me.sync()
        dist.distributed_c10d._abort_process_group(second)
        with pytest.raises(UnsafeSharingError, match="was aborted"):
            total(1, third)
        assert total(1) == 2
        dist.distributed_c10d._abort_process_group()

    ranks.run(program, 2)
