"""Runs many schedules, or traces one: `python -m tests.simulation --seed N`."""

import argparse
import time
from collections import Counter
from multiprocessing import Pool

from tests.simulation.world import simulate


def _kind_of(seed):
    return simulate(seed).plan.kind


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--processes", type=int, help="as many as there are cores")
    parser.add_argument("--seed", type=int, help="print every message of this one schedule")
    args = parser.parse_args()
    if args.seed is not None:
        simulate(args.seed, verbose=True)
        return
    began = time.monotonic()
    with Pool(args.processes) as pool:
        seeds = range(args.first, args.first + args.schedules)
        kinds = Counter(pool.imap_unordered(_kind_of, seeds, chunksize=200))
    print(
        f"{kinds.total()} schedules, no violation, {time.monotonic() - began:.0f} s: {dict(kinds)}"
    )


if __name__ == "__main__":
    main()
