"""Kinds of trial that take turns, and the table of their times."""

import argparse
import os
import statistics


def script(description, kinds, default_rounds):
    """The kinds in turn, as often as the command line says."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--rounds", type=int, default=default_rounds, help="of each kind (%(default)s)"
    )
    return [*kinds] * parser.parse_args().rounds


def print_table(heading, kinds, seconds):
    """`seconds` are in the script's order. The first kind is the baseline."""
    print(f"{os.cpu_count()} cores, load average {os.getloadavg()[0]:.1f}")
    print(f"{heading:14} {'fastest':>8} {'median':>8} {'slowest':>8} {'median/none':>12}")
    baseline = statistics.median(seconds[:: len(kinds)])
    for index, kind in enumerate(kinds):
        times = seconds[index :: len(kinds)]
        median = statistics.median(times)
        print(
            f"{kind:14} {min(times):7.3f}s {median:7.3f}s {max(times):7.3f}s "
            f"{median / baseline:11.1f}x"
        )
