"""The chart and the example Jobs on a real API server, with its controllers and no nodes."""

import json
import secrets

import pytest

from tests.deploy.chart import ETCD, EXAMPLES, MODES, helm, run
from tests.deploy.pods import Namespace
from tests.support.certificates import Authority
from tests.support.etcd import EtcdCluster, free_ports
from tests.support.programs import require
from tests.support.waiting import wait_until


def operator_kind(kind):
    """A stand-in for one of the Prometheus Operator's kinds, which accepts any spec."""
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


class Cluster:
    def __init__(self, folder):
        self.config = folder / "kubeconfig"
        # Nothing here may reach a cluster of the user's own.
        self._env = {"KUBECONFIG": str(self.config), "HOME": str(folder)}
        self.namespace = "default"

    def kubectl(self, *arguments, **options):
        return run("kubectl", "-n", self.namespace, *arguments, env=self._env, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json").stdout)

    def install(self, values):
        arguments = ("upgrade", "--install", "-n", self.namespace, "meshkeeper")
        helm(*arguments, values=values, env=self._env)

    def uninstall(self):
        run("helm", "uninstall", "-n", self.namespace, "meshkeeper", env=self._env)

    def pods(self, count):
        wait_until(lambda: len(self.get("pods")["items"]) == count, what=f"{count} pods")
        return self.get("pods")["items"]

    def finish(self, pod, phase):
        """What a kubelet reports when a pod's containers have exited."""
        patch = json.dumps({"status": {"phase": phase}})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    authority, token, [port] = Authority(folder), secrets.token_hex(), free_ports(1)
    pair, cluster = authority.issue(), Cluster(folder)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(authority.ca)}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    cluster.config.write_text(json.dumps(config))
    with EtcdCluster(folder) as etcd, Namespace() as processes:
        api = [
            require("kube-apiserver"),
            f"--etcd-servers=http://{etcd.members[0].address}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--tls-cert-file={pair.cert}",
            f"--tls-private-key-file={pair.key}",
            f"--token-auth-file={folder / 'tokens'}",
            "--service-account-issuer=test",
            f"--service-account-key-file={pair.key}",
            f"--service-account-signing-key-file={pair.key}",
            "--service-cluster-ip-range=127.200.0.0/24",
        ]
        processes.run("api", api).await_(
            lambda: cluster.kubectl("get", "--raw=/readyz", check=False).returncode == 0
        )
        controllers = [
            require("kube-controller-manager"),
            f"--kubeconfig={cluster.config}",
            "--controllers=deployment,replicaset,job,disruption,serviceaccount,garbagecollector",
            "--leader-elect=false",
            "--secure-port=0",
            f"--flex-volume-plugin-dir={folder}",
        ]
        processes.run("controllers", controllers)
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.kubectl("create", "-f-", stdin=json.dumps(operator_kind(kind)))
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
        yield cluster


@pytest.fixture
def cluster(control_plane):
    control_plane.namespace = f"test-{secrets.token_hex(4)}"
    control_plane.kubectl("create", "namespace", control_plane.namespace)
    return control_plane


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_installs_under_the_restricted_pod_security_level(cluster, mode):
    label = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl("label", "namespace", cluster.namespace, label)
    manifest = helm("template", "-n", cluster.namespace, "meshkeeper", values=MODES[mode]).stdout
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f-", stdin=manifest)
    cluster.install(MODES[mode])
    replicated = "etcd" in MODES[mode]
    pods = cluster.pods(3 if replicated else 1)
    selector = cluster.get("service", "meshkeeper")["spec"]["selector"]
    assert all(selector.items() <= pod["metadata"]["labels"].items() for pod in pods)
    if replicated:
        wait_until(lambda: cluster.get("pdb", "meshkeeper")["status"]["expectedPods"] == 3)


def test_tokens_survive_upgrades_and_the_volume_survives_all(cluster):
    def tokens():
        data = cluster.get("secret", "meshkeeper-tokens")["data"]
        return {key: value for key, value in data.items() if key != "tokens"}

    cluster.install({"auth": {"jobs": ["kept", "dropped"]}})
    before, volume = tokens(), cluster.get("pvc", "meshkeeper")["metadata"]["uid"]
    for store in ({"etcd": ETCD}, {}):
        cluster.install({**store, "auth": {"jobs": ["kept", "new"]}})
        after = tokens()
        assert after.pop("job.new") not in before.values()
        assert after == {key: before[key] for key in ("operator", "job.kept")}
    cluster.uninstall()
    kept = cluster.get("pvc", "meshkeeper")["metadata"]
    assert kept["uid"] == volume
    assert "deletionTimestamp" not in kept


def index_of(pod):
    return pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]


def test_the_example_job_has_the_name_that_torchrun_is_given(cluster):
    cluster.kubectl("create", "--validate=strict", "-f", EXAMPLES / "job.yaml")
    first = min(cluster.pods(2), key=index_of)
    spec = first["spec"]
    [trainer], [sidecar] = spec["containers"], spec["initContainers"]
    assert f"--master-addr={spec['hostname']}.{spec['subdomain']}" in trainer["args"]
    assert "JOB_COMPLETION_INDEX" in [variable["name"] for variable in trainer["env"]]
    assert "batch.kubernetes.io/controller-uid" in first["metadata"]["labels"]
    assert sidecar["restartPolicy"] == "Always"
    service = cluster.get("service", spec["subdomain"])["spec"]
    assert service["selector"].items() <= first["metadata"]["labels"].items()


def test_the_recovering_job_replaces_only_the_failed_pod(cluster):
    cluster.kubectl("create", "--validate=strict", "-f", EXAMPLES / "job-recover.yaml")
    survivor, failed = sorted(cluster.pods(2), key=index_of)
    cluster.finish(failed, "Failed")
    pending = [pod for pod in cluster.pods(3) if pod["status"]["phase"] == "Pending"]
    same, replacement = sorted(pending, key=index_of)
    assert same["metadata"] == survivor["metadata"]
    assert index_of(replacement) == index_of(failed)
    for pod in pending:
        cluster.finish(pod, "Succeeded")
    cluster.kubectl("wait", "job/job-43", "--for=condition=Complete")
