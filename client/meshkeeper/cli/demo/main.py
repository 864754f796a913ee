"""The demo's flags, which choose one of its three stories."""

from __future__ import annotations

import argparse
import importlib.util
import time

from meshkeeper_proto.errors import InvalidConfigError

from .comparison import compare
from .failures import survive_failures
from .hang import name_a_hang


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "--failures",
        action="store_true",
        help="instead, outlive a kill and a hang, beside torchrun",
    )
    add("--hang", action="store_true", help="instead, hang one of 8 ranks and see it named")
    parser.add_argument(
        "--pause", action="store_true", help="with --hang: keep it hung until you press Enter"
    )


def demo(args: argparse.Namespace) -> None:
    if args.pause and not args.hang:
        raise InvalidConfigError("--pause goes with --hang")
    if importlib.util.find_spec("torch") is None:
        raise InvalidConfigError("the demo's ranks need torch: run `pip install torch`")
    started = time.monotonic()

    def step(text: str) -> None:
        print(f"[{time.monotonic() - started:3.0f} s] {text}", flush=True)

    if args.failures:
        survive_failures(step)
    elif args.hang:
        name_a_hang(step, args.pause)
    else:
        compare(step)
