"""A real API server, with its controllers and no kubelet."""

import contextlib
import json
import secrets

from tests.deploy.chart import helm, run
from tests.deploy.pods import Namespace
from tests.support.certificates import Authority
from tests.support.etcd import EtcdCluster, free_ports
from tests.support.programs import require
from tests.support.waiting import wait_until

CONTROLLERS = (
    "deployment,replicaset,statefulset,job,disruption,serviceaccount,garbagecollector,podgc,"
    "nodelifecycle,taint-eviction-controller"
)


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

    def create(self, manifest, *flags, **options):
        return self.kubectl(
            "create", *flags, "-ojson", "-f-", stdin=json.dumps(manifest), **options
        )

    def await_definitions(self):
        # `kubectl wait` fails on a definition that has no conditions yet.
        path = "-ojsonpath={.items[*].status.conditions[?(@.type=='Established')].status}"
        count = len(self.kubectl("get", "crd", "-oname").stdout.split())
        wait_until(
            lambda: self.kubectl("get", "crd", path, check=False).stdout.count("True") == count
        )

    def install(self, values):
        arguments = ("upgrade", "--install", "-n", self.namespace, "meshkeeper")
        helm(*arguments, values=values, env=self._env)

    def uninstall(self):
        run("helm", "uninstall", "-n", self.namespace, "meshkeeper", env=self._env)

    def pods(self, count, *flags):
        wait_until(lambda: len(self.get("pods", *flags)["items"]) == count, what=f"{count} pods")
        return self.get("pods", *flags)["items"]

    def finish(self, pod, phase, exit_code=None):
        """What a kubelet reports when a pod's containers have exited."""
        status = {"phase": phase}
        if exit_code is not None:
            container = {"name": pod["spec"]["containers"][0]["name"]}
            container["state"] = {"terminated": {"exitCode": exit_code}}
            status["containerStatuses"] = [container]
        patch = json.dumps({"status": status})
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", patch)


@contextlib.contextmanager
def control_plane(folder):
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
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        ]
        processes.run("api", api).await_(
            lambda: cluster.kubectl("get", "--raw=/readyz", check=False).returncode == 0
        )
        controllers = [
            require("kube-controller-manager"),
            f"--kubeconfig={cluster.config}",
            f"--controllers={CONTROLLERS}",
            # No kubelet reports, so a node stays as a test describes it.
            "--node-monitor-grace-period=1h",
            "--leader-elect=false",
            "--secure-port=0",
            f"--flex-volume-plugin-dir={folder}",
        ]
        processes.run("controllers", controllers)
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.create(operator_kind(kind))
        cluster.await_definitions()
        yield cluster
