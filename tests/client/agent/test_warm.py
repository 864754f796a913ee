"""A warm start gives a cold one's results, whatever the script does before its imports."""

import os
import signal
import site

import pytest

from tests.support.waiting import wait_until

# An installed package. As it loads, it reads all that a script might have changed.
PACKAGE = """
import json, os, random, sys, time
loaded_at = time.time()
if os.path.exists("fail-once"):
    os.remove("fail-once")
    raise OSError("the disk is away")
try:
    import decimal
except ImportError:
    decimal = None
seen = [os.environ.get("MODE"), os.getcwd(), sys.path[0], json.loads.__name__, bool(decimal)]
seen.append(os.environ["RANK"])
drawn = random.random()
"""
SCRIPT = """
import time
started_at = time.time()
import json, os, random, sys
def parse(text): ...
folder, case = sys.argv[1], sys.argv[2 + int(os.environ["LOCAL_RANK"])]
exec(case)
import package
result = [package.seen, random.random() if "seed" in case else None]
start = {"pid": os.getpid(), "case": case, "result": result}
with open(f"{folder}/starts", "a") as starts:
    starts.write(json.dumps({**start, "was_early": package.loaded_at < started_at}) + "\\n")
time.sleep(3600)
"""
HARMLESS = ["pass", "import mine"]
HARMFUL = [
    "os.environ['MODE'] = 'fast'",
    "import sets_a_variable",
    "random.seed(0)",
    "os.chdir('/')",
    "sys.path.insert(0, '/')",
    "sys.modules['decimal'] = None",
    "json.loads = parse",
]


@pytest.fixture
def start(idle_cluster):
    folder = idle_cluster.folder
    version = os.path.relpath(site.getusersitepackages(), site.getuserbase())
    (installed := folder / "base" / version).mkdir(parents=True)
    (installed / "package.py").write_text(PACKAGE)
    (folder / "mine.py").write_text("open('mine.log', 'a').write('x')")
    (folder / "sets_a_variable.py").write_text("import os; os.environ['MODE'] = 'slow'")
    (folder / "script.py").write_text(SCRIPT)
    idle_cluster.env |= {"PYTHONUSERBASE": str(folder / "base"), "PYTHONPATH": str(installed)}

    def launch(name, cases, *flags):
        flags += ("--nproc-per-node", len(cases))
        return idle_cluster.start(name, *flags, program=("script.py", folder, *cases))

    return launch


@pytest.mark.slow
def test_a_package_is_imported_early_only_if_it_would_have_seen_the_same(idle_cluster, start):
    cases = [*HARMLESS, *HARMFUL]
    node, count = start("a", cases), len(cases)
    cold = idle_cluster.starts(count)
    node.standbys(count)
    os.kill(cold[0]["pid"], signal.SIGKILL)
    warm = idle_cluster.starts(2 * count)[count:]
    assert {s["case"]: s["result"] for s in warm} == {s["case"]: s["result"] for s in cold}
    assert {s["case"] for s in cold + warm if s["was_early"]} == set(HARMLESS)
    assert (idle_cluster.folder / "mine.log").read_text() == "xx"


def test_a_module_starts_warm_too(idle_cluster, start):
    node = idle_cluster.start("a", program=("-m", "script", idle_cluster.folder, "pass"))
    node.standbys(1)
    os.kill(idle_cluster.starts(1)[0]["pid"], signal.SIGKILL)
    assert idle_cluster.starts(2)[1]["was_early"]


def test_a_standby_is_dropped_once_the_script_is_edited(idle_cluster, start):
    node = start("a", ["pass"])
    node.standbys(1)
    (idle_cluster.folder / "script.py").write_text(f"import os; os.environ['MODE'] = 'new'{SCRIPT}")
    os.kill(idle_cluster.starts(1)[0]["pid"], signal.SIGKILL)
    assert idle_cluster.starts(2)[1]["result"][0][0] == "new"


def test_a_standby_whose_import_fails_starts_cold(idle_cluster, start):
    node = start("a", ["pass"])
    (cold,) = idle_cluster.starts(1)
    (failing := idle_cluster.folder / "fail-once").touch()
    wait_until(lambda: not failing.exists())
    os.kill(cold["pid"], signal.SIGKILL)
    assert not idle_cluster.starts(2)[1]["was_early"]
    assert node.output.count("restarts its workers") == 1
    assert "the disk is away" not in node.output


@pytest.mark.slow
def test_a_standby_is_dropped_once_its_rank_has_changed(idle_cluster, server, start):
    nodes = [start(name, ["pass"], "--nnodes", "1:2", f"--node-rank={name}") for name in "01"]
    nodes[1].standbys(1)
    nodes[0].kill()
    assert idle_cluster.starts(3)[2]["result"][0][-1] == "0"
