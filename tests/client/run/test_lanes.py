"""Groups that must stay apart, in small copies of the frameworks' patterns."""

import functools
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import meshkeeper
from tests.client.kit import usage
from tests.client.run.helpers import are_merged, findings, gathered, live_groups, start, totals
from tests.support.waiting import wait_until

RULES = """
- {name: writer, site: "test_lanes.py:make_writer_group"}
- {name: metrics, group_desc: metrics_*, lane: common}
- {name: no-overlap, group_desc: fsdp_reduce_scatter, lane: none}
"""


def make_writer_group():
    return dist.new_group()


def sums(group, size):
    tensors = [torch.full((size,), float(step)) for step in range(30)]
    for tensor in tensors:
        dist.all_reduce(tensor, group=group)
    return [tensor.mean().item() for tensor in tensors]


@pytest.mark.parametrize(("mode", "built"), [("audit", 6), ("share", 4)])
def test_the_users_rules(server, ranks, tmp_path, mode, built):
    rules = tmp_path / "rules.yaml"
    rules.write_text(RULES)

    def program(me):
        start(me, mode, rules)
        writers = [make_writer_group() for _ in range(2)]
        for description in ("metrics_a", "metrics_b", "fsdp_reduce_scatter"):
            dist.new_group(group_desc=description)
        dist.destroy_process_group(writers[0])
        writers[0] = make_writer_group()
        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(sums, [*writers, None], [1, 100, 1000]))

    assert ranks.run(program, 2) == [[[2.0 * step for step in range(30)]] * 3] * 2
    report = findings(ranks, mode)
    assert totals(report) == (6, 3, built)
    assert [(group["rule"], group["lane"], group["requested"]) for group in report["groups"]] == [
        ("writer", "writer", 2),
        ("writer", "writer#2", 1),
        ("metrics", "metrics", 2),
        ("no-overlap", "", 1),
    ]


def as_if_in(path, source):
    """The function `__init__` in `source`, as though it were written in the installed `path`."""
    names = {"dist": dist}
    exec(compile(source, f"/site-packages/{path}", "exec"), names)
    return names["__init__"]


def test_the_built_in_rules(server, ranks):
    source = "def __init__(**arguments): return dist.new_group(**arguments)"
    megatron = "megatron/core/parallel_state.py"
    requests = [
        (megatron, "DATA_PARALLEL_GROUP_WITH_CP", "megatron-gradients"),
        (megatron, "DATA_PARALLEL_GROUP_WITH_CP_AG", "megatron-all-gather"),
        (megatron, "PIPELINE_MODEL_PARALLEL_GROUP", "megatron-pipeline"),
        (megatron, "DATA_PARALLEL_GROUP_GLOO", "megatron-gloo"),
        (megatron, "EMBEDDING_GROUP", "side-channel"),
        ("torchtitan/components/checkpointer/dcp.py", None, "torchtitan-checkpoint"),
        ("torchtitan/distributed/parallelism_context.py", "mesh_ep", "torchtitan-experts"),
        ("torchrec/metrics/cpu_offloaded_metric_module.py", None, "torchrec-metrics"),
    ]

    def program(me):
        start(me)
        groups = [as_if_in(path, source)(group_desc=desc) for path, desc, _ in requests]
        return len({group.group_name for group in groups}), [gathered(group) for group in groups]

    assert ranks.run(program, 2) == [(len(requests), [[0, 1]] * len(requests))] * 2
    assert [group["rule"] for group in findings(ranks)["groups"]] == [r for _, _, r in requests]


def test_a_data_loaders_epochs_do_not_pile_up_groups(server, ranks):
    def program(me):
        start(me)
        loader = DataLoader(IterableWrapper([1, 2]))
        descriptors = []
        for _ in range(20):
            assert [int(item) for item in loader] == [1, 2]
            descriptors.append(usage()["descriptors"])
        # A group takes 5. The guard opens a connection or two, once.
        wait_until(lambda: usage()["descriptors"] < descriptors[0] + 5, 20, "the groups to close")
        me.sync()
        return live_groups()

    assert ranks.run(program, 2) == [1, 1]
    assert [group["rule"] for group in findings(ranks)["groups"]] == ["torch-dataloader"]


def test_a_side_channel_is_a_hand_made_gloo_group_over_the_world(server, ranks, tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("- {name: merge, group_desc: merged, lane: none}")

    def program(me):
        start(me, rules=rules)
        groups = [dist.new_group(), dist.new_group([1, 0], backend="gloo")]
        groups.append(dist.new_group(group_desc="merged"))
        groups.append(init_device_mesh("cpu", (2,), backend_override={0: "gloo"}).get_group())
        assert [are_merged(group, dist.group.WORLD) for group in groups] == [
            False,
            False,
            True,
            True,
        ]
        assert not are_merged(*groups[:2])
        assert are_merged(*(dist.new_subgroups(1)[0] for _ in range(2)))
        # A side channel can fail alone.
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="monitoredBarrier"):
                dist.monitored_barrier(groups[0], timedelta(milliseconds=50))
        return gathered(dist.group.WORLD)

    assert ranks.run(program, 2) == [[0, 1]] * 2


@pytest.mark.parametrize("members", [None, [0, 1]], ids=["world", "subgroup"])
def test_checkpoints_are_saved_in_the_background_of_ddp(server, ranks, members):
    """On the world a built-in rule covers it. On a subgroup it takes the audit's."""
    rules = ranks.folder / "rules.yaml"

    def program(me, mode):
        if mode == "audit":
            meshkeeper.audit(write_rules=rules)
        else:
            meshkeeper.share("job", rules=members and rules)
        dist.init_process_group("gloo")
        training = members and dist.new_group(members)
        saving = dist.new_group(members, backend="gloo")
        if me.rank < 2:
            torch.manual_seed(0)
            model = DistributedDataParallel(torch.nn.Linear(4, 4), process_group=training)
            for step in range(2):
                path = me.folder / f"{mode}-{step}"
                saved = dcp.async_save(model.state_dict(), checkpoint_id=path, process_group=saving)
                for _ in range(10):
                    model(torch.full((4,), float(me.rank))).sum().backward()
                saved.result()
        dist.barrier()
        return model.module.weight.grad.unique().tolist() if me.rank < 2 else None

    for mode in ("audit", "share") if members else ("share",):
        results = ranks.run(functools.partial(program, mode=mode), 3 if members else 2)
        assert results[:2] == [[10.0]] * 2
        assert (ranks.folder / f"{mode}-1" / ".metadata").exists()
