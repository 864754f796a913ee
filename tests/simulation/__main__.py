"""Runs many schedules, or traces one: `python -m tests.simulation --seed N`."""

import argparse
import time
from collections import Counter
from functools import partial
from multiprocessing import Pool

from tests.simulation import world
from tests.simulation.elastic import world as elastic
from tests.simulation.hangs import world as hangs
from tests.simulation.links import world as links
from tests.simulation.nodes import world as nodes


def _kind_of(simulate, seed):
    return simulate(seed).plan.kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="as many as there are cores")
    parser.add_argument("--seed", type=int, help="print every message of this one schedule")
    parser.add_argument("--elastic", action="store_true", help="jobs with spares, that resize")
    parser.add_argument("--links", action="store_true", help="jobs with a link between them")
    parser.add_argument("--hangs", action="store_true", help="jobs in which one rank stops")
    parser.add_argument("--nodes", action="store_true", help="launches whose nodes come and go")
    args = parser.parse_args()
    kinds_of_job = ((args.elastic, elastic), (args.links, links), (args.hangs, hangs))
    kinds_of_job += ((args.nodes, nodes),)
    simulate = next((module for is_chosen, module in kinds_of_job if is_chosen), world).simulate
    if args.seed is not None:
        simulate(args.seed, verbose=True)
        return
    began = time.monotonic()
    with Pool(args.processes) as pool:
        seeds = range(args.first, args.first + args.schedules)
        kinds = Counter(pool.imap_unordered(partial(_kind_of, simulate), seeds, chunksize=200))
    print(
        f"{kinds.total()} schedules, no violation, {time.monotonic() - began:.0f} s: {dict(kinds)}"
    )


if __name__ == "__main__":
    main()
