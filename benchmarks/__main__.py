"""`python -m benchmarks`: runs the parts, and writes results.md, results.json and scale.png."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from meshkeeper_proto.limits import MAX_SHARED_WORLD_SIZE
from tests.support.programs import require

from . import commits, costly, goodput, hang, neighbour, plot, restarts, scale
from .processes import BenchmarkError
from .results import Row, table
from .script import SMALLEST_WORLD, Wiring

# The parts that need torch import it themselves: it takes seconds.


def _meshes(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import meshes

    for size in args.real_ranks:
        yield from meshes.measure(folder / str(size), size, args.repeats or 60)


def _one_rank(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import one_rank

    yield from one_rank.measure(folder, max(args.sizes), args.repeats or 3)


def _guard(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import guard

    yield from guard.measure(folder, args.repeats or 200)


def _transfers(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import transfers

    yield from transfers.measure(folder, args.repeats or 200)


def _commits(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    yield from commits.measure(folder, args.repeats or 60)


def _checkpoints(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import checkpoints

    yield from checkpoints.measure(folder, args.repeats or 5)


def _links(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import links

    yield from links.measure(folder, args.link_mebibytes, args.repeats or 20)


def _watching(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    from . import watching

    yield from watching.measure(folder, args.repeats or 20)


def _gpu_memory(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    import torch

    from . import group_memory

    if torch.cuda.device_count():
        yield from group_memory.measure(folder, args.repeats or 3)


def _scale(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    costs = scale.measure(folder, args.sizes, args.repeats or 3, args.stores, args.wiring)
    plot.draw(costs, args.out / "scale.png")
    yield from scale.rows(costs)


def _neighbour(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    size, store = min(max(args.sizes), MAX_SHARED_WORLD_SIZE), args.stores[-1]
    yield from neighbour.measure(folder, size, store, args.wiring, args.repeats or 1)


def _costly(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    yield from costly.measure(folder, args.repeats or 3)


def _restarts(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    yield from restarts.measure(folder, max(args.sizes), args.wiring)


def _hang(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    for size in sorted(set(args.sizes)):
        yield from hang.measure(folder, size, args.wiring, args.repeats or 1)


def _goodput(args: argparse.Namespace, folder: Path) -> Iterator[Row]:
    yield from goodput.measure(folder, min(*args.sizes, 1000), args.repeats or 200)


PARTS = {
    "meshes": _meshes,
    "one-rank": _one_rank,
    "guard": _guard,
    "transfers": _transfers,
    "commits": _commits,
    "checkpoints": _checkpoints,
    "links": _links,
    "watching": _watching,
    "gpu-memory": _gpu_memory,
    "scale": _scale,
    "neighbour": _neighbour,
    "costly": _costly,
    "restarts": _restarts,
    "hang": _hang,
    "goodput": _goodput,
}


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parse(arguments)
    results: dict[str, list[Row]] = {}
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        for part in args.parts:
            # Not in /tmp, which may be memory, where a write to the store costs nothing.
            with tempfile.TemporaryDirectory(dir=args.out) as folder:
                results[part] = list(PARTS[part](args, Path(folder).resolve()))
            print(_section(part, results[part]), flush=True)
            _write(args.out, results)
    except (BenchmarkError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    print(f"The results are in {args.out}.")
    return 0


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--real-ranks", nargs="+", type=_multiple_of(4), default=[4, 8], metavar="N")
    add(
        "--sizes",
        nargs="+",
        type=_multiple_of(SMALLEST_WORLD),
        default=[1024, 16_384, 131_072],
        metavar="N",
        help="numbers of simulated ranks; all but scale and hang use only the largest",
    )
    add("--link-mebibytes", type=_multiple_of(1), default=256, metavar="N")
    add("--stores", nargs="+", choices=scale.STORES, default=list(scale.STORES))
    add("--ranks-per-stream", type=_multiple_of(1), default=8, metavar="N", help="1: no sidecars")
    add("--streams-per-connection", type=_multiple_of(1), default=1, metavar="N")
    add(
        "--repeats",
        type=_multiple_of(1),
        metavar="N",
        help="default: 60 for meshes and commits, 200 for guard and transfers,"
        " 20 for links and watching, 1 for neighbour and hang, else 3",
    )
    add("--out", type=Path, default=Path("build/bench"), metavar="FOLDER")
    args = parser.parse_args(arguments)
    args.wiring = Wiring(args.ranks_per_stream, args.streams_per_connection)
    if sys.platform != "linux":
        parser.error("the benchmarks read CPU time and memory as Linux gives them")
    if "etcd" in args.stores and {"scale", "neighbour"} & set(args.parts):
        try:
            require("etcd")
        except (pytest.skip.Exception, pytest.fail.Exception):
            parser.error("etcd is not installed: run `make etcd`, or pass --stores SQLite")
    return args


def _multiple_of(step: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if int(text) < 1 or int(text) % step:
            raise argparse.ArgumentTypeError(f"{text} is not a positive multiple of {step}")
        return int(text)

    return number


def _section(part: str, rows: list[Row]) -> str:
    return f"## {part}\n\n{table(rows) if rows else 'Not measured: there is no GPU.'}\n"


def _write(out: Path, results: dict[str, list[Row]]) -> None:
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "cores": len(os.sched_getaffinity(0)),
        "GiB": round(psutil.virtual_memory().total / 2**30),
        "Python": platform.python_version(),
        **{package: version(package) for package in ("torch", "grpcio", "protobuf")},
    }
    described = ", ".join(f"{name}: {value}" for name, value in machine.items())
    sections = [_section(part, rows) for part, rows in results.items()]
    (out / "results.md").write_text("\n".join([f"# Results\n\n{described}\n", *sections]), "utf-8")
    parts = {
        part: [{**dataclasses.asdict(row), "ratio": row.ratio, "met": row.met} for row in rows]
        for part, rows in results.items()
    }
    (out / "results.json").write_text(json.dumps({"machine": machine, "parts": parts}, indent=1))


if __name__ == "__main__":
    sys.exit(main())
