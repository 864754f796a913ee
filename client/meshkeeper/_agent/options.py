"""The flags of `meshkeeper launch`: torchrun's own, and a few more."""

from __future__ import annotations

import argparse
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.launcher.api import LaunchConfig

from meshkeeper_proto.errors import InvalidConfigError, InvalidMeshError
from meshkeeper_proto.model.text import check_job_name, printable, quoted
from meshkeeper_proto.v1 import nodes_pb2 as pb

from .._arguments import settings
from .._runtime import addresses
from ..run._rules import load_rules
from .rendezvous import BACKEND
from .terms import JoinTimes, digest, launch_terms
from .worker_main import is_this_python

_REPLACED_BACKENDS = ("static", "c10d")


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    config: LaunchConfig
    script: str
    program: str
    arguments: list[str]
    """With `program`, the command that torchrun would give a worker."""
    job: str
    terms: pb.LaunchTerms
    join_seconds: float
    node_rank: int | None
    own_address: str
    store_port: int
    has_shutdown_timeout: bool
    is_warm: bool
    share: bool
    rules: str
    check: str
    on_failure: str
    drain_status: int
    checkpoint_memory: int | None
    notices: list[str]
    """Of flags that have no effect, each to follow the job's name."""


def parse(words: Sequence[str]) -> LaunchOptions:
    args = _parser().parse_args(words)
    nodes = _node_range(args)
    _refuse_what_cannot_apply(args)
    command = [args.training_script, *args.training_script_args]
    if args.rdzv_id != "none":
        command.append(args.rdzv_id)
    config, program, arguments = _as_torchrun_would(args)
    is_watched = is_this_python([program, *arguments])
    _refuse_what_cannot_run(args, program, is_watched)
    times = JoinTimes.of(config.rdzv_configs)
    terms = launch_terms(command, nodes, times.last_call)
    is_named = args.job is not None or settings.job(None) or args.rdzv_id != "none"
    if args.standalone or (nodes[1] == 1 and not is_named and not settings.run_id()):
        terms.id = secrets.token_hex(8)  # The same command elsewhere is no spare of this one.
    terms.MergeFrom(
        pb.LaunchTerms(
            max_restarts=args.max_restarts,
            hang_timeout=args.hang_timeout,
            replace_slow=args.replace_slow,
        )
    )
    job = settings.job(args.job) or _default_job(args, terms)
    config.rdzv_backend, config.run_id = BACKEND, job if args.rdzv_id == "none" else args.rdzv_id
    if args.rules:
        load_rules(args.rules)  # A mistake in it would otherwise end each worker.
    return LaunchOptions(
        config=config,
        script=args.training_script,
        program=program,
        arguments=arguments,
        job=job,
        terms=terms,
        join_seconds=times.join,
        node_rank=args.node_rank,
        own_address=_own_address(args, nodes[1]),
        store_port=args.master_port or 0,
        has_shutdown_timeout=getattr(args, "shutdown_timeout", None) is not None
        or "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" in os.environ,
        is_warm=is_watched and not args.no_warm,
        share=args.share,
        rules=os.path.abspath(args.rules) if args.rules else "",
        check=args.check or "",
        on_failure=args.on_failure or "",
        drain_status=args.drain_status,
        checkpoint_memory=args.checkpoint_memory,
        notices=list(_notices(args, is_watched)),
    )


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = torchrun.get_args_parser()
    parser.prog = "meshkeeper launch"
    parser.usage = (
        "%(prog)s [torchrun's flags] [--job JOB] [--hang-timeout S] ... SCRIPT [ARGS ...]"
    )
    parser.description = (
        "Run a script as torchrun does, and restart it after a kill, a hang or the loss of a node. "
        "Run the same command on every node."
    )
    # It matters here whether these were given, which torchrun's defaults would hide.
    unset = ("max_restarts", "node_rank", "master_addr", "master_port")
    parser.set_defaults(**{name: os.environ.get(f"PET_{name.upper()}") for name in unset})
    add = parser.add_argument_group("Meshkeeper's flags").add_argument
    add("--job", help="the job's name (default: MESHKEEPER_JOB, --rdzv-id, or the script's)")
    add(
        "--hang-timeout",
        type=_seconds,
        metavar="S",
        help="restart after any hang of S seconds (default: only after a deadlock or a timeout)",
    )
    add(
        "--replace-slow",
        type=_seconds,
        metavar="S",
        help="give a node's seat to a spare once one of its ranks has been slow for S seconds",
    )
    add("--no-warm", action="store_true", help="keep no standby interpreters for restarts")
    add("--share", action="store_true", help="build each process group once, as `run --share` does")
    add("--rules", metavar="FILE", help="with --share: your own rules for groups to keep apart")
    add(
        "--check",
        metavar="CMD",
        help="a shell command that must succeed before this node is seated, and after its fault",
    )
    add(
        "--on-failure",
        metavar="CMD",
        help="a shell command that gets each failure as JSON on its standard input, on one node",
    )
    add(
        "--drain-status",
        type=_exit_status,
        default=0,
        metavar="N",
        help="exit with N after `meshkeeper drain`, for a scheduler that takes 0 for the job's end",
    )
    # argparse refuses an ambiguous abbreviation even among the script's own arguments.
    add("--h", "--c", action="help", help=argparse.SUPPRESS)
    add(
        "--checkpoint-memory",
        type=_size,
        metavar="SIZE",
        help="this node's memory for meshkeeper:// files, as in 200GiB (default: a quarter of all)",
    )
    return parser


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is no size, such as 512MiB or 200GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))


def _exit_status(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,3}", text) and int(text) < 256):
        raise argparse.ArgumentTypeError(f"{quoted(text)} is no exit status from 0 to 255")
    return int(text)


def _seconds(text: str) -> float:
    try:
        return settings.seconds("it", float(text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{quoted(text)} is no number of seconds above 0"
        ) from None


def _node_range(args: argparse.Namespace) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", args.nnodes.strip())
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise InvalidConfigError(
            f"--nnodes is {quoted(args.nnodes)}; write N or MIN:MAX, from 1 up"
        )
    nodes = int(match[1]), int(match[2] or match[1])
    if args.standalone and nodes[1] > 1:
        raise InvalidConfigError(f"--standalone can't apply to --nnodes {args.nnodes}")
    return nodes


def _refuse_what_cannot_apply(args: argparse.Namespace) -> None:
    if args.rdzv_backend not in (*_REPLACED_BACKENDS, BACKEND):
        raise InvalidConfigError(
            f"--rdzv-backend {quoted(args.rdzv_backend)} can't apply: nodes meet through the "
            "coordinator, at MESHKEEPER_ADDRESS. Leave the flag out."
        )
    if args.run_path:
        raise InvalidConfigError("--run-path can't apply: each worker is an interpreter of its own")
    if args.start_method != "spawn":
        raise InvalidConfigError("--start-method can't apply: it is only for --run-path")
    if args.rules and not args.share:
        raise InvalidConfigError("--rules can't apply without --share")
    for name in ("max_restarts", "node_rank", "master_port"):
        if not 0 <= (getattr(args, name) or 0) < (1 << 16 if name == "master_port" else 1 << 32):
            raise InvalidConfigError(f"--{name.replace('_', '-')} can't be {getattr(args, name)}")
    if settings.per_node_launch():
        raise InvalidConfigError(
            "MESHKEEPER_NODE_RANK and MESHKEEPER_NODES can't apply: `launch` numbers the nodes"
        )


def _refuse_what_cannot_run(args: argparse.Namespace, program: str, is_watched: bool) -> None:
    if not shutil.which(program):
        raise InvalidConfigError(f"there is no program {printable(program)} that can be run")
    if not (args.module or args.no_python or os.path.exists(args.training_script)):
        raise InvalidConfigError(f"there is no script {printable(args.training_script)}")
    if args.share and not is_watched:
        raise InvalidConfigError("--share can't apply with --no-python or PYTHON_EXEC")


def _notices(args: argparse.Namespace, is_watched: bool) -> Iterator[str]:
    if args.rdzv_backend == "c10d" or args.rdzv_endpoint:
        yield "needs no --rdzv-backend or --rdzv-endpoint: its nodes meet through the coordinator"
    if not is_watched and (args.hang_timeout or args.replace_slow):
        yield (
            "sees hangs and slow ranks only if its program calls meshkeeper.watch(), "
            "because of --no-python or PYTHON_EXEC"
        )


def _own_address(args: argparse.Namespace, most_nodes: int) -> str:
    """All nodes get the same `--master-addr`, but any of them may come to have the store."""
    master = (args.master_addr or "").strip("[]")
    is_master = args.node_rank == 0 or (most_nodes == 1 and master and addresses.is_own(master))
    return str(args.local_addr or (master if is_master else "")).strip("[]")


def _as_torchrun_would(args: argparse.Namespace) -> tuple[LaunchConfig, str, list[str]]:
    # With any other backend, torchrun warns of flags that do apply here.
    plain = {"rdzv_backend": "static", "max_restarts": args.max_restarts or 0, "node_rank": 0}
    try:
        config, program, arguments = torchrun.config_from_args(
            argparse.Namespace(**{**vars(args), **plain})
        )
    except (ValueError, OSError) as error:
        raise InvalidConfigError(printable(str(error))) from None
    if config.nproc_per_node < 1:
        raise InvalidConfigError(f"--nproc-per-node can't be {config.nproc_per_node}")
    return config, str(program), arguments


def _default_job(args: argparse.Namespace, terms: pb.LaunchTerms) -> str:
    """The same on all of a launch's nodes, and another for each run of a sweep."""
    name = args.training_script if args.module else Path(args.training_script).stem
    if args.rdzv_id != "none":
        with suppress(InvalidMeshError):  # torchrun takes any text.
            return check_job_name(args.rdzv_id)
    stem = re.sub(r"[^A-Za-z0-9._-]", "-", name).strip("._-")[:64] or "job"
    return f"{stem}-{digest([terms.id, terms.command])[:6]}"
