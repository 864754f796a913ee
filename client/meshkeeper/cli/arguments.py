"""The command line's grammar."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from meshkeeper_proto.limits import MAX_TIMEOUT_SECONDS, MAX_WORLD_SIZE
from meshkeeper_proto.model.text import quoted
from meshkeeper_proto.release import RELEASE

from .commands import (
    archive,
    changes,
    completion,
    describe,
    diagnose,
    events,
    get,
    goodput,
    hosts,
    launch,
    local,
)
from .coordinator import DEFAULT_TIMEOUT
from .demo import main as demo
from .output import listing
from .ui import command as ui

Command = Callable[[argparse.Namespace], int | None]


def parse(words: list[str]) -> argparse.Namespace:
    """The arguments, with the function that carries them out as `command`."""
    parser = argparse.ArgumentParser(
        prog="meshkeeper",
        description="Define meshes, and see what the jobs that use them are doing.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"meshkeeper {RELEASE}")
    _add_connection(parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    _add_operator_commands(commands)

    beside = _add(commands, "local", "run a command beside a private coordinator", local.local)
    beside.usage = "meshkeeper local [-f FILE] -- COMMAND..."
    beside.add_argument("-f", "--file", action=_Once, help="a mesh file to apply first")
    beside.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to run")
    purpose = "compare Meshkeeper with stock torch on CPU ranks, or see a hang being named"
    demo.add_arguments(_add(commands, "demo", purpose, demo.demo))
    script = _add(commands, "completion", "print a shell's completions", completion.print_script)
    script.add_argument("shell", choices=completion.SHELLS)
    # Only for the help: `main` hands these two over before any parsing.
    for name, purpose in (
        ("launch", "run a script as torchrun does, and restart it after kills, hangs and losses"),
        ("run", "under a launcher: watch an unchanged script, or report or share its groups"),
    ):
        misplaced = partial(_refuse_misplaced, parser, name)
        _add(commands, name, purpose, misplaced).add_argument("words", nargs=argparse.REMAINDER)

    completion.answer_the_shell(parser)
    defaults = argparse.Namespace(address=None, timeout=None, output=None, watch=None, command=None)
    args = parser.parse_args(words, defaults)
    if args.command is describe.describe and args.host is not None:
        if args.name != "host":
            parser.error("describe takes one name, or `host NAME`")
        args.command = hosts.describe_host
    if args.command is None:
        parser.exit(2, parser.format_help())
    if args.command is local.local:
        args.words = args.words[1:] if args.words[:1] == ["--"] else args.words
        if not args.words or not args.words[0]:
            beside.error("give the command to run")
    return args


def _refuse_misplaced(parser: argparse.ArgumentParser, name: str, _: argparse.Namespace) -> None:
    parser.error(f"`{name}` must be the first argument")


def _add_operator_commands(commands: Any) -> None:
    def add(under: Any, name: str, purpose: str, command: Command) -> argparse.ArgumentParser:
        return _add_connection(_add(under, name, purpose, command))

    purpose = "store the meshes and templates of a file, all or none"
    apply = add(commands, "apply", purpose, changes.apply)
    apply.add_argument(
        "-f", "--file", required=True, action=_Once, help="YAML or JSON; - is standard input"
    )

    lists = _add_listing(add(commands, "get", "list jobs, meshes, groups and more", get.get))
    kinds = lists.add_subparsers(dest="kind", required=True)
    for kind in listing.KINDS:
        one = _add_listing(add(kinds, kind, f"list {kind}", get.get))
        is_template = kind == "templates"
        metavar, only = ("NAME", "only this one") if is_template else ("JOB", "only this job's")
        name = one.add_argument("name", nargs="?", metavar=metavar, help=only)
        completion.offer(name, kind if is_template else "jobs")

    purpose = "draw a mesh, show who waits for whom in a job, or show a host's faults"
    show = _add_output(add(commands, "describe", purpose, describe.describe))
    name = show.add_argument("name", metavar="NAME", help="JOB, JOB/NAME, or the word `host`")
    completion.offer(name, "jobs", "meshes")
    host = show.add_argument("host", nargs="?", metavar="HOST", help="after `host`: its name")
    completion.offer(host, "hosts")

    ui.add_arguments(add(commands, "ui", "serve a read-only page about the jobs", ui.ui))

    purpose = "say which ranks a hung or slow job is waiting for"
    why = _add_output(add(commands, "diagnose", purpose, diagnose.diagnose))
    _add_job(why)

    timeline = _add_output(add(commands, "events", "show a job's timeline", events.events))
    _add_job(timeline)
    timeline.add_argument("--follow", action="store_true", help="keep printing new events")

    _add_job(_add_output(add(commands, "goodput", "say where a job's time went", goodput.goodput)))

    for verb, purpose, command in (
        ("cordon", "give a host no more seats in any job", hosts.cordon),
        ("uncordon", "let a host have seats again", hosts.uncordon),
    ):
        host = add(commands, verb, purpose, command).add_argument("host", metavar="HOST")
        completion.offer(host, "hosts")

    evict = add(commands, "evict", "make a rank of a running job count as lost", changes.evict)
    _add_job(evict)
    evict.add_argument("rank", metavar="RANK", type=_rank)

    drain = add(
        commands, "drain", "have a host leave a job, which goes on without it", launch.drain
    )
    _add_job(drain)
    drain.add_argument("host", metavar="HOST", help="its MESHKEEPER_NODE_NAME, or its host name")

    purpose = "delete a template, or a mesh or a job that is not in use"
    delete = add(commands, "delete", purpose, changes.delete)
    delete.add_argument("kind", choices=tuple(changes.NAME_CHECKS))
    completion.offer(delete.add_argument("name", metavar="NAME"))

    export = add(commands, "export", "write all durable state to an archive", archive.export)
    export.add_argument("file", metavar="FILE", help="- is standard output")
    load = add(commands, "import", "load the jobs of an archive", archive.load)
    load.add_argument("file", metavar="FILE", help="- is standard input")


def _add(commands: Any, name: str, purpose: str, command: Command) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.", allow_abbrev=False
    )
    parser.set_defaults(command=command)
    return parser


def _add_job(parser: argparse.ArgumentParser) -> None:
    completion.offer(parser.add_argument("job", metavar="JOB"), "jobs")


# These flags may stand at several levels, so no level has a default to overwrite another's value.
def _add_connection(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--address",
        default=argparse.SUPPRESS,
        help="HOST:PORT or unix:PATH, comma separated "
        "(default: MESHKEEPER_ADDRESS, else 127.0.0.1:7470)",
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=argparse.SUPPRESS,
        metavar="SECONDS",
        help=f"how long to keep trying (default: {DEFAULT_TIMEOUT:g}, less if nothing listens)",
    )
    return parser


def _add_output(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "-o", "--output", choices=("json", "yaml"), default=argparse.SUPPRESS, help="for scripts"
    )
    return parser


def _add_listing(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    purpose = "keep printing the entries that change"
    parser.add_argument(
        "-w", "--watch", action="store_true", default=argparse.SUPPRESS, help=purpose
    )
    return _add_output(parser)


class _Once(argparse.Action):
    """Refuses a second `-f`, where argparse would silently drop the first file."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        if getattr(namespace, self.dest) is not None:
            parser.error(f"{option} takes one file; join several with a line of '---'")
        setattr(namespace, self.dest, values)


def _rank(text: str) -> int:
    if text.isascii() and text.isdigit() and len(text) < 10 and int(text) < MAX_WORLD_SIZE:
        return int(text)
    raise argparse.ArgumentTypeError(f"{quoted(text)} is not a rank")


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= MAX_TIMEOUT_SECONDS:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{quoted(text)} is not a number of seconds above 0")
