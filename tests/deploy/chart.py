"""The chart's modes, and the programs that read the files under deploy/."""

import json
import subprocess

import yaml

from tests.support.programs import ROOT, require

CHART = ROOT / "deploy/helm/meshkeeper"
EXAMPLES = ROOT / "examples/kubernetes"
EXAMPLE_VALUES = {"auth": {"jobs": ["job-42", "job-43"]}}

ETCD = {"endpoints": ["etcd-0:2379", "etcd-1:2379"]}
MODES = {
    "sqlite": {},
    "etcd": {"etcd": ETCD},
    "bare": {
        "auth": {"enabled": False},
        "injection": {"enabled": True, "namespaces": ["a", "b"], "resources": None},
        "dashboard": {"enabled": False},
        "persistence": {"existingClaim": "mine"},
        "networkPolicy": {"enabled": True, "clients": [], "scrapers": []},
    },
    "everything": {
        **EXAMPLE_VALUES,
        "meshes": [{"name": name, "dims": [{"name": "dp", "size": -1}]} for name in ("a", "b")],
        "image": {"repository": "example.org/meshkeeper", "tag": "1", "pullSecrets": ["pull"]},
        "retention": "30d",
        "etcd": {
            **ETCD,
            "prefix": "team-a",
            "tlsSecret": "etcd-tls",
            "clientCertificate": True,
            "user": "meshkeeper",
            "passwordSecret": "etcd-user",
            "compact": True,
        },
        "tls": {"secret": "tls", "requireClientCertificate": True},
        "injection": {"enabled": True, "tlsSecret": "sidecar-tls"},
        "networkPolicy": {"enabled": True},
        "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
        "prometheusRule": {"enabled": True, "labels": {"release": "monitoring"}},
        "ipv6": True,
        "podAnnotations": {"team": "a"},
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "system", "operator": "Exists"}],
    },
}


def run(program, *arguments, stdin="", check=True, **options):
    command = [require(program), *map(str, arguments)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def helm(*arguments, values, **options):
    return run("helm", *arguments, CHART, "--values=-", stdin=json.dumps(values), **options)


def render(values, *flags):
    text = helm("template", *flags, "meshkeeper", values=values).stdout
    return list(filter(None, yaml.safe_load_all(text)))


def example(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


def find(objects, kind, name=None):
    [found] = [o for o in objects if o["kind"] == kind and name in (None, o["metadata"]["name"])]
    return found
