"""The `meshkeeper run` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from meshkeeper_proto.errors import MeshkeeperError
from meshkeeper_proto.model.text import printable

from .._switch import audit, share
from .._watch import note_exit_call, watch
from . import relaunching
from .program import prepare_program, run_program


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a script, or a module with -m")
    try:
        if not options.module:
            os.stat(command[0])
    except OSError as error:
        parser.error(f"can't open '{printable(command[0])}': {error.strerror}")
    try:
        if options.share:
            share(report=options.report, rules=options.rules)
        elif not options.watch or options.report or options.rules or options.write_rules:
            audit(report=options.report, rules=options.rules, write_rules=options.write_rules)
        if options.watch:
            watch()
        if options.watch and not options.share:
            relaunching.install()
    except MeshkeeperError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        return 2
    prepare_program(command, module=options.module)
    try:
        return run_program(command, module=options.module)
    except SystemExit as error:
        note_exit_call(error)
        raise


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="meshkeeper run",
        usage="%(prog)s [--watch] [--share | --write-rules FILE] [--report FILE] [--rules FILE] "
        "(SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a training script unchanged, and list the process groups that it creates "
        "more than once. Start it with the script's own launcher, as in: "
        "torchrun ... -m meshkeeper run SCRIPT",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="only let the coordinator watch the job MESHKEEPER_JOB, for `meshkeeper diagnose`",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--share",
        action="store_true",
        help="build each group once, through the coordinator, for the job MESHKEEPER_JOB",
    )
    mode.add_argument(
        "--write-rules",
        metavar="FILE",
        help="write the rules that make --share safe for what the audit saw",
    )
    parser.add_argument(
        "--report",
        metavar="FILE",
        help="write the findings as JSON: rank 0 does, or every rank if FILE contains {rank}",
    )
    parser.add_argument("--rules", metavar="FILE", help="your own rules for groups to keep apart")
    parser.add_argument("-m", "--module", action="store_true", help="run a module, not a script")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
