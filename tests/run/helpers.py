import json

import torch
import torch.distributed as dist

import meshkeeper


def start(me, mode="share", rules=None, **arguments):
    """Turn the switch on, unless `mode` is "stock", and then start as any script does."""
    report = me.folder / f"{mode}-{{rank}}.json"
    if mode == "share":
        meshkeeper.share("job", report=report, rules=rules)
    elif mode == "audit":
        meshkeeper.audit(report=report, rules=rules)
    dist.init_process_group("gloo", **arguments)


def findings(ranks, mode="share", rank=0):
    return json.loads((ranks.folder / f"{mode}-{rank}.json").read_text())


def totals(report):
    return report["requested"], report["distinct"], report["built"]


def gathered(group):
    """The members' global ranks, in the order in which a collective sees them."""
    values = [torch.zeros(1) for _ in range(group.size())]
    dist.all_gather(values, torch.tensor([float(dist.get_rank())]), group=group)
    return [int(value) for value in values]


def live_groups():
    return len(dist.distributed_c10d._world.pg_names) - 1
