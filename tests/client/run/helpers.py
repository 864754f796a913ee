import json

import torch.distributed as dist

import meshkeeper
from tests.client.kit import device, init_world, members

PAIR = [0, 1]
MERGED = ["default", "subgroup"]
"""The scopes of `on_a_pair` in which duplicates become one group."""
NO_LANES = '- {name: merge, site: "*", lane: none}\n'


def start(me, mode="share", rules=None, **arguments):
    """Turn the switch on, unless `mode` is "stock", and then start as any script does."""
    report = me.folder / f"{mode}-{{rank}}.json"
    if mode == "share":
        meshkeeper.share("job", report=report, rules=rules)
    elif mode == "audit":
        meshkeeper.audit(report=report, rules=rules)
    init_world(**{"timeout": None, **arguments})


def findings(ranks, mode="share", rank=0):
    return json.loads((ranks.folder / f"{mode}-{rank}.json").read_text())


def totals(report):
    return report["requested"], report["distinct"], report["built"]


def gathered(group):
    return members(group)


def live_groups():
    """The handles of one shared group have its name, and so count as one."""
    return len(set(dist.distributed_c10d._world.pg_names.values())) - 1


def are_merged(*groups):
    """Whether they are different objects over one backend."""
    backends = {group._get_backend(device()) for group in groups}
    return len(set(groups)) == len(groups) and len(backends) == 1


def no_lanes(ranks):
    """A rules file under which all duplicates are merged."""
    rules = ranks.folder / "no-lanes.yaml"
    rules.write_text(NO_LANES)
    return rules


def new_pair(**arguments):
    return dist.new_group(PAIR, **arguments)


def on_a_pair(ranks, scope, program, rules=None):
    """Run `program(me, new_group)` on two sharing ranks, where `new_group` makes a group of both.

    They are a "subgroup", or the "world", or a world whose duplicates are the "default" group.
    """
    if scope == "default" and not rules:
        rules = no_lanes(ranks)

    def on_rank(me):
        start(me, rules=rules)
        result = program(me, new_pair) if me.rank in PAIR else None
        me.sync()
        return result

    return ranks.run(on_rank, 3 if scope == "subgroup" else 2)[:2]
