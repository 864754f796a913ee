"""The Compose file's services as local processes, the dashboard's queries, and the rules."""

import json
import math
import re
import socket
import subprocess
import sys
import urllib.parse
from pathlib import Path
from unittest.mock import ANY

import pytest
import yaml

from meshkeeper import MeshClient, MissingRanksError
from tests.deploy.chart import CHART, run
from tests.deploy.pods import fetch, loopback_address, translate
from tests.support.etcd import free_ports
from tests.support.programs import ROOT, require

COMPOSE = ROOT / "deploy/compose"
DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
LINKED = {"a": [0], "b": [1]}


@pytest.fixture(scope="module")
def services():
    config = run("docker-compose", "-f", COMPOSE / "compose.yaml", "config", "--format=json")
    return json.loads(config.stdout)["services"]


def mounts(service):
    return {v["target"]: Path(v["source"]) for v in service["volumes"] if v["type"] == "bind"}


class Stack:
    """Compose's etcd, coordinator and Prometheus."""

    def __init__(self, namespace, services):
        self.ip = ip = loopback_address()
        names = {
            "0.0.0.0": ip,
            "127.0.0.1": ip,
            "etcd:2379": f"{ip}:2379",
            "coordinator:": f"{ip}:",
            "/var/lib/etcd": namespace.folder / "etcd",
            "scrape_interval: 5s": "scrape_interval: 500ms",
        }
        etcd, serve = (
            [translate(word, names) for word in services[name]["command"][skip:]]
            for name, skip in (("etcd", 1), ("coordinator", 0))
        )
        peers = f"--listen-peer-urls=http://127.0.0.1:{free_ports(1)[0]}"
        namespace.run("etcd", [require("etcd"), *etcd, peers])
        self.coordinator = namespace.run("coordinator", ["meshkeeper-server", *serve])
        for target, source in mounts(services["prometheus"]).items():
            (namespace.folder / Path(target).name).write_text(translate(source.read_text(), names))
        command = [require("prometheus"), "--config.file=prometheus.yml"]
        command += [f"--web.listen-address={ip}:9090", "--storage.tsdb.path=metrics"]
        self.prometheus = namespace.run("prometheus", command)

    def api(self, route, **parameters):
        body = fetch(f"http://{self.ip}:9090/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
        return body and json.loads(body)["data"]

    def await_(self, expression):
        self.prometheus.await_(lambda: (self.api("query", query=expression) or {}).get("result"))

    def panels(self, jobs):
        """What each panel gets, by legend, with the variables filled in as Grafana does it."""
        variables = {"$training_job": jobs, "$__rate_interval": "5m", "$__range": "3600s"}
        shown = {}
        for panel in DASHBOARD["panels"]:
            for target in panel.get("targets", []):
                answer = self.api("query", query=translate(target["expr"], variables))
                assert answer, f"Prometheus refused {target['expr']}"
                series = shown.setdefault(panel["title"], {})
                for one in answer["result"]:
                    labels = {f"{{{{{key}}}}}": value for key, value in one["metric"].items()}
                    legend = translate(target.get("legendFormat", ""), {**labels, "{{": "?"})
                    series[legend] = float(one["value"][1])
        return shown


class Positive:
    def __eq__(self, value):
        return 0 < value < math.inf


def recovering(me):
    """Rank 3 is killed once, and the others keep the two groups that it wasn't in."""
    client = MeshClient(job="a")
    client.get_mesh("a")
    client.link("weights", LINKED)
    if me.launch == 0:
        me.signal(f"started-{me.rank}")
        me.wait_for("killed")
        client.recover()
        client.get_mesh("a")
    if me.rank == 3:
        me.wait_for("reuse")
        client.new_group([2, 3])
    me.wait_for("never")


def stuck(me):
    """Rank 0 waits for rank 1: first until a deadline, then for good."""
    client = MeshClient(job="b")
    client.link("weights", LINKED)
    if me.rank == 0:
        with pytest.raises(MissingRanksError):
            MeshClient(job="b", timeout=0.5).new_group([0, 1], lane="alone")
        client.new_group([0, 1], lane="alone")
    me.wait_for("never")


@pytest.mark.slow
def test_every_query_of_the_dashboard_answers_for_real_jobs(namespace, services, ranks, tmp_path):
    stack = Stack(namespace, services)
    env = {"MESHKEEPER_ADDRESS": f"{stack.ip}:7470", "MESHKEEPER_WATCH": "0"}
    dims = [{"name": "dp", "size": -1}, {"name": "tp", "size": 2}]
    meshes = tmp_path / "meshes.yaml"
    meshes.write_text(yaml.safe_dump_all({"name": name, "dims": dims} for name in "ab"))
    stack.await_("meshkeeper_leader == 1")
    assert stack.coordinator.exec("meshkeeper", "apply", "-f", meshes, **env).returncode == 0
    stack.await_("count(meshkeeper_generations_total) == 2")

    first = ranks.start(recovering, env=env)
    ranks.start(stuck, 2, env=env)
    for rank in range(4):
        ranks.wait_for(f"started-{rank}")
    stack.await_("meshkeeper_groups_built_total == 4")
    first.kill(3)
    ranks.signal("killed")
    ranks.start(recovering, only=[3], env=env)
    stack.await_("meshkeeper_groups_rebuilt_total == 3 and meshkeeper_groups_kept_total == 2")
    ranks.signal("reuse")
    stack.await_("meshkeeper_reuse_hits_total > 0")
    stack.await_("meshkeeper_oldest_wait_seconds > 1")

    instance, some = f"{stack.ip}:7471", Positive()
    expected = {
        "Live groups": {"": 6},
        "Workers connected": {"": 6},
        "Workers missing": {"": 0},
        "Oldest wait": {"": some},
        "Errors": {"": 1},
        "Leaders": {"": 1},
        "Live groups by job and backend": {"a gloo": 5, "b gloo": 1},
        "Live groups now": {"a": 5, "b": 1},
        "Time hung": {"a": 0, "b": 0, "a quiet": 0, "b quiet": 0},
        "Blocked ranks and culprits": {
            "a blocked": 0,
            "a culprits": 0,
            "b blocked": 0,
            "b culprits": 0,
        },
        "Slowdown": {"a": 0, "b": 0},
        "Jobs by verdict": {"unknown": 2},
        "Groups built": {"a": 6, "b": 0},
        "Groups connected and never used": {
            "a connected": 5,
            "a never used": 0,
            "b connected": 1,
            "b never used": 0,
        },
        "Reuse hits": {"a": some, "b": 0},
        "Waiting requests": {"a": 0, "b": 1},
        "Oldest wait by job": {"a": 0, "b": some},
        "Errors by kind, per 5 minutes": {"b MissingRanksError": 1},
        "Workers connected and expected": {
            "a connected": 4,
            "a expected": 4,
            "b connected": 2,
            "b expected": 2,
        },
        "New generations, per 5 minutes": {"a": 2, "b": 1},
        "Groups kept and rebuilt by recoveries": {
            "a kept": 2,
            "a rebuilt": 3,
            "b kept": 0,
            "b rebuilt": 0,
        },
        "Nodes and spare nodes": {"a seated": 0, "a spare": 0, "b seated": 0, "b spare": 0},
        "Restarts of all workers": {"a": 0, "b": 0},
        "Time waiting for nodes": {"a": 0, "b": 0},
        "Goodput": {"a": 0, "b": 0},
        "Time lost, by cause": ANY,
        "Faults by host": {socket.gethostname(): 1},
        "Spares": {"a": 0, "b": 0},
        "Ranks dropped": {"a": 0, "b": 0},
        "Spares used, resizes and evictions": {
            f"{job} {what}": 0 for job in "ab" for what in ("spares used", "resizes", "evictions")
        },
        "Links by state": {"a live": 1, "b live": 1},
        "Links built and broken": {"a built": 1, "b built": 1},
        "Leadership": {instance: 1},
        "Request latency, 99th percentile": {"join": some, "acquire": some},
        "Store commit latency": {"median": some, "99th percentile": some},
        "Store errors, per 5 minutes": {instance: 0},
        "Memory": {instance: some},
        "CPU": {instance: some},
    }
    assert stack.panels(".+") == expected
    assert stack.panels("a")["Time lost, by cause"]["a unknown"] == some
    assert not [
        legend
        for panel in stack.panels("b").values()
        for legend in panel
        if legend[:2] in ("a", "a ")
    ]
    assert stack.panels("b")["Live groups"] == {"": 1}

    [_, selector] = DASHBOARD["templating"]["list"]
    series, label = selector["query"].removeprefix("label_values(").rstrip(")").split(", ")
    assert stack.api(f"label/{label}/values", **{"match[]": series}) == ["a", "b"]

    # Only a job that saves through meshkeeper:// has the second.
    exported = {*stack.api("label/__name__/values"), "meshkeeper_storage_lag_seconds"}
    [group] = stack.api("rules")["groups"]
    assert set(re.findall(r"meshkeeper_\w+", str([r["query"] for r in group["rules"]]))) <= exported

    first.kill(0)
    stack.prometheus.await_(lambda: stack.panels("a")["Workers missing"] == {"": 1})


def test_compose_provisions_grafana_with_files_that_exist(services):
    files = {Path(target): source for target, source in mounts(services["grafana"]).items()}
    loaded = {
        target.parent.name: yaml.safe_load(files[target].read_text())
        for target in files
        if "provisioning" in target.parts
    }
    [provider], [source] = loaded["dashboards"]["providers"], loaded["datasources"]["datasources"]
    home = Path(services["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"])
    assert home.parent == Path(provider["options"]["path"])
    assert json.loads(files[home].read_text()) == DASHBOARD
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    assert {port["host_ip"] for s in services.values() for port in s.get("ports", [])} == {
        "127.0.0.1"
    }


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_dashboard_is_what_its_generator_prints():
    printed = subprocess.check_output([sys.executable, ROOT / "deploy/grafana/dashboard.py"])
    assert json.loads(printed) == DASHBOARD, "run `make dashboard`"


def test_the_rules_pass_their_checks_and_stories():
    assert "10 rules found" in run("promtool", "check", "rules", CHART / "files/alerts.yaml").stdout
    run("promtool", "test", "rules", Path(__file__).with_name("alert_stories.yaml"))
