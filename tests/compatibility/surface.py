"""What a release offers to programs, and which changes to that would break one.

`python -m tests.compatibility.surface` writes the pinned file anew, from the release's own code.
"""

import ast
import json
import re
import tempfile
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

import grpc
from prometheus_client.parser import text_string_to_metric_families

from meshkeeper_proto.v1 import meshkeeper_pb2 as pb
from meshkeeper_proto.v1.meshkeeper_pb2_grpc import CoordinatorStub
from tests.compatibility.releases import extract
from tests.support.waiting import wait_until

PINNED = Path(__file__).with_name("surface-0.2.0.json")
_ROUTES = ("/healthz", "/readyz", "/metrics")


def survey(release):
    surface = json.loads(release.python(Path(__file__).with_name("inventory.py")))
    project = (release.root / "pyproject.toml").read_text()
    scripts = project.partition("[project.scripts]")[2].partition("\n[")[0]
    surface["scripts"] = dict.fromkeys(re.findall(r"^([\w-]+) = ", scripts, re.MULTILINE), "script")
    surface["routes"], surface["metrics"] = {}, {}
    with (
        tempfile.TemporaryDirectory() as folder,
        release.coordinator(Path(folder) / "store.db") as coordinator,
        release.sidecar(coordinator) as sidecar,
    ):
        wait_until(lambda: _get(coordinator, "/readyz")[0] == 200)
        _run_a_job(coordinator)
        for name, service in (("coordinator", coordinator), ("sidecar", sidecar)):
            for route in _ROUTES:
                surface["routes"][f"{name} GET {route}"] = f"status {_get(service, route)[0]}"
            surface["metrics"].update(_metrics(name, _get(service, "/metrics")[1]))
    return surface


def promised(release):
    """The release's surface, without the names and variables that its manual never mentions."""
    surface = survey(release)
    manual = " ".join(page.read_text() for page in (release.root / "docs").rglob("*.md"))
    for part in ("python", "environment"):
        surface[part] = {
            name: what for name, what in surface[part].items() if _last_word(name) in manual
        }
    # A sidecar sends these fields only to a coordinator that asks for them, and none does now.
    fields = surface["protobuf"].items()
    surface["protobuf"] = {name: what for name, what in fields if "Others" not in name + what}
    return surface


def _last_word(name):
    """`with` is how a manual shows `__enter__` and `__exit__`."""
    word = name.partition(" is a ")[0].rpartition(".")[2]
    return "with" if word.startswith("__") else word


def _get(service, route):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://{service.http}{route}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, ""


def _run_a_job(coordinator):
    """One rank with one group, since a job's metrics have no labels until there is a job."""
    hello = pb.Hello(epoch=1, job="job", world_size=1, host="host", join=pb.Join(request=1))
    identity = pb.Identity(ranks=pb.RankList(blocks=[pb.RankBlock()]), backend="gloo")
    acquire = pb.Acquire(request=2, wants=[pb.Want(identity=identity)])
    answers = []

    def batches():
        for count, body in enumerate(({"hello": hello}, {"acquire": acquire}), 1):
            yield pb.WorkerBatch(messages=[pb.WorkerMessage(worker=1, **body)])
            wait_until(lambda count=count: len(answers) >= count)

    with grpc.insecure_channel(coordinator.address, [("grpc.enable_http_proxy", 0)]) as channel:
        for batch in CoordinatorStub(channel).Work(batches(), timeout=60):
            answers += [message.WhichOneof("body") for message in batch.messages]
            if len(answers) == 2:
                break
    assert answers == ["joined", "grants"]


def _metrics(service, text):
    for family in text_string_to_metric_families(text):
        # The others are the metrics library's own.
        ours = family.name.startswith("meshkeeper_") and not family.name.endswith("_created")
        for sample in family.samples if ours else ():
            labels = ", ".join(sorted(sample.labels))
            yield f"{service} {sample.name}", f"{family.type} {{{labels}}}"
            for label in sample.labels.keys() & {"kind", "request"}:
                yield f"{service} {sample.name} {label}={sample.labels[label]}", "label value"


def breaks(old, new):
    """One line for each thing of `old` that a program can't count on in `new`."""
    return [
        f"{part}: {name} was {was!r}, and is {new[part].get(name, 'gone')!r}"
        for part, entries in old.items()
        for name, was in entries.items()
        if name not in new[part] or not _serves(was, new[part][name])
    ]


def _serves(was, now):
    if was == now:
        return True
    if was.startswith("(") and now.startswith("("):
        return _accepts_the_same_calls(was, now)
    if was.startswith("needs "):
        return now == "needs nothing" or not _needs(now) - _needs(was)
    return now.startswith(f"{was}, by default ")


def _needs(text):
    return Counter(text.removeprefix("needs ").split(", "))


def _accepts_the_same_calls(was, now):
    (old_order, old), (new_order, new) = _parameters(was), _parameters(now)
    kept = all(name in new and default in (None, new[name]) for name, default in old.items())
    optional = all(default or name in old for name, default in new.items())
    return kept and optional and new_order[: len(old_order)] == old_order


def _parameters(signature):
    """The names that can be given by position, and the default of each that can be by name."""
    signature = re.sub(r"<[^<>]*>", "...", signature)  # Such as a dataclass's <factory>.
    found = ast.parse(f"def f{signature}: pass").body[0].args
    order = [argument.arg for argument in [*found.posonlyargs, *found.args]]
    defaults = [None] * (len(order) - len(found.defaults)) + found.defaults + found.kw_defaults
    names = [f"/{a.arg}" for a in found.posonlyargs] + [
        a.arg for a in found.args + found.kwonlyargs
    ]
    by_name = {name: d and ast.unparse(d) for name, d in zip(names, defaults, strict=True)}
    stars = {star: "any" for star, a in (("*", found.vararg), ("**", found.kwarg)) if a}
    return order, {**by_name, **stars}


def main():
    with tempfile.TemporaryDirectory() as folder:
        surface = promised(extract(folder))
    PINNED.write_text(json.dumps(surface, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
