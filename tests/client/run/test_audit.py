"""What an audit says about the use of duplicates, and the rules that it writes."""

import atexit
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import meshkeeper
from meshkeeper.run._audit.report import AuditReport
from meshkeeper.run._rules import load_rules, without_built_in
from meshkeeper_proto.errors import InvalidConfigError
from tests.client.kit import init_world, on_both_backends, tensor
from tests.client.run.helpers import findings, start

PAIR = [1, 2]  # Rank 0, which prints the summary, is no member.


def audited(program, rules=None, write_to=lambda me: me.folder / "written.yaml"):
    def run(me):
        report = me.folder / "audit-{rank}.json"
        meshkeeper.audit(report=report, rules=rules, write_rules=write_to(me))
        init_world(timeout=None)
        result = program(me)
        dist.barrier()
        atexit._run_exitfuncs()
        return result

    return run


def shared(program):
    def run(me):
        start(me, "share", me.folder / "written.yaml")
        result = program(me)
        dist.barrier()
        return result

    return run


def written(path):
    return without_built_in(load_rules(path))


def total(group, value=1.0):
    summed = tensor([value])
    dist.all_reduce(summed, group=group)
    return summed.item()


def pair(name):
    return dist.new_group(PAIR, group_desc=name)


def unsafe_uses(me):
    """Each hazard in turn. Two groups that are destroyed together meet no later ones."""
    results = []

    def duplicates(name, **arguments):
        return [pair("plain"), dist.new_group(PAIR, group_desc=name, **arguments)]

    def destroy(groups):
        for group in groups:
            dist.destroy_process_group(group)

    groups = duplicates("threads")
    if me.rank in PAIR:
        with ThreadPoolExecutor(1) as thread:
            other = thread.submit(lambda: [total(groups[1], 100.0) for _ in range(10)])
            results += [[total(groups[0]) for _ in range(10)], other.result()]
    destroy(groups)

    groups = duplicates("transfers")
    tensors = [torch.tensor([float(me.rank * value)]) for value in (1, 10)]
    if me.rank == 1:
        for work in [dist.isend(tensors[at], 2, groups[at]) for at in (0, 1)]:
            work.wait()
    elif me.rank == 2:
        for at in (1, 0):
            dist.recv(tensors[at], group=groups[at])
        results.append([each.item() for each in tensors])
    destroy(groups)

    groups = duplicates("order")
    if me.rank in PAIR:
        for _ in range(21):  # The orders part only after the last of the regular comparisons.
            total(groups[0]), total(groups[1])
        order = (0, 1) if me.rank == 1 else (1, 0)
        for work in [dist.all_reduce(tensors[at], group=groups[at], async_op=True) for at in order]:
            work.wait()
        results.append([each.item() for each in tensors])
    destroy(groups)

    groups = duplicates("timeout", timeout=timedelta(seconds=30))
    if me.rank in PAIR:
        results.append(total(groups[1]))
    destroy(groups)
    return results


def test_each_unsafe_merge_is_named_and_its_rule_makes_sharing_right(server, ranks):
    launch = ranks.start(audited(unsafe_uses), 3)
    results = launch.results()
    assert results[2] == [[2] * 10, [200] * 10, [1, 10], [2, 20], 2]
    reasons = ["order", "threads", "timeout", "transfers"]
    assert sorted({hazard["reason"] for hazard in findings(ranks, "audit")["unsafe"]}) == reasons
    assert sorted(rule.group_desc for rule in written(ranks.folder / "written.yaml")) == reasons
    summary = launch.output(0)
    assert "they are used by different threads" in summary
    assert "- {name: apart, site: '" in summary
    assert "builds each of them once" not in summary
    assert ranks.run(shared(unsafe_uses), 3) == results


def test_safe_duplicates_are_still_recommended(ranks):
    def program(me):
        first, second = (dist.new_group([0, 1], timeout=timedelta(hours=n)) for n in (1, 2))
        lone = dist.new_group([0])
        if me.rank < 2:
            model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=first)
            for _ in range(10):
                model(torch.ones(1)).backward()
                total(second)
            for tag, group in enumerate((first, second)):
                (dist.recv if me.rank else dist.send)(torch.ones(1), 1 - me.rank, group, tag)
        if me.rank == 0:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(total, lone).result()

    (ranks.folder / "written.yaml").write_text("- {name: stale, site: gone.py}")
    launch = ranks.start(audited(program), 3)
    launch.results()
    assert "`meshkeeper run --share` builds each of them once" in launch.output(0)
    assert findings(ranks, "audit")["unsafe"] == written(ranks.folder / "written.yaml") == []


@on_both_backends
def test_one_file_serves_members_that_ask_on_different_lines(server, ranks, tmp_path):
    def program(me):
        first = dist.new_group(PAIR)
        second = dist.new_group(PAIR) if me.rank == 1 else pair(None)
        third = pair(None)  # The same line as `second` on rank 2, and not on rank 1.
        if me.rank == 1:  # Rank 2 sees nothing amiss.
            with ThreadPoolExecutor(1) as thread:
                return [total(first), thread.submit(total, second).result(), total(third)]
        return [total(group) for group in (first, second, third) if me.rank in PAIR]

    given = tmp_path / "given.yaml"
    given.write_text('[{"name": "mine", "group_desc": "x"}]')
    # As on nodes that share no disk.
    on_own_node = audited(program, given, lambda me: me.folder / f"node-{me.rank}.yaml")
    results = ranks.run(on_own_node, 3, env={"LOCAL_RANK": 0})
    assert len({frozenset(written(ranks.folder / f"node-{rank}.yaml")) for rank in range(3)}) == 1
    (ranks.folder / "node-0.yaml").rename(ranks.folder / "written.yaml")
    names = [rule.name for rule in written(ranks.folder / "written.yaml")]
    assert names == ["apart", "apart", "mine"]
    assert ranks.run(shared(program), 3) == results == [[], [2] * 3, [2] * 3]


def test_a_killed_job_leaves_the_rule_for_a_duplicate_of_the_default_group(ranks, tmp_path):
    given = tmp_path / "given.yaml"
    given.write_text("- {name: merge, members: world, lane: none}")

    def program(me):
        mesh = DeviceMesh.from_group(dist.new_group(group_desc="a[0]*"), "cpu")
        thread = threading.Thread(target=total, args=[mesh.get_group()])
        thread.start()
        total(None)
        thread.join()
        me.sync()
        me.die()

    ranks.run(audited(program, given), 2, dead=[0, 1])
    advised, kept = written(ranks.folder / "written.yaml")
    assert (advised.group_desc, kept.name) == ("a[[]0][*]", "merge")
    assert findings(ranks, "audit")["unsafe"][0]["sites"][1] == "the default group"


def test_groups_that_pile_up_are_pointed_out(ranks):
    def program(me):
        for _ in range(6):
            dist.new_group()
            dist.destroy_process_group(dist.new_group([0]))

    launch = ranks.start(audited(program), 2)
    launch.results()
    (leak,) = findings(ranks, "audit")["leaks"]
    assert (leak["ranks"], leak["undestroyed"]) == ([0, 1], 6)
    line = f"made 6 times and never destroyed, the group of ranks 0-1 (gloo): {leak['site']}"
    assert line in launch.output(0)


def test_a_fake_world_is_audited_without_a_store(ranks):
    def program(me):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        meshkeeper.audit(report=me.folder / "report.json", write_rules=me.folder / "written.yaml")
        for requests in (2, 0):  # A second world keeps what the first has found.
            dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
            for group in [dist.new_group([0, 1]) for _ in range(requests)]:
                dist.send(torch.ones(1), 1, group)
            dist.destroy_process_group()

    ranks.run(program, 1)
    assert len(json.loads((ranks.folder / "report.json").read_text())["unsafe"]) == 1
    assert len(written(ranks.folder / "written.yaml")) == 1


@pytest.mark.parametrize(
    ("name", "sharing", "message"),
    [
        ("rules.yaml", True, "only an audit can write rules"),
        ("{rank}.yaml", False, "one rules file serves all ranks"),
        ("report.json", False, "a file each"),
        (".", False, "can't write the rules to .* not a regular file"),
    ],
)
def test_rules_that_cannot_be_written_are_refused_at_once(tmp_path, name, sharing, message):
    with pytest.raises(InvalidConfigError, match=message):
        AuditReport(tmp_path / "report.json", shared=sharing, write_rules=tmp_path / name)
