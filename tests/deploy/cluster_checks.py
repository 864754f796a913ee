"""The chart and the example Jobs on a real API server, with its controllers and no kubelet."""

import json

import pytest

from tests.deploy.chart import ETCD, EXAMPLES, MODES, example, find, helm
from tests.support.waiting import wait_until


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_installs_under_the_restricted_pod_security_level(cluster, mode):
    label = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl("label", "namespace", cluster.namespace, label)
    version = json.loads(cluster.kubectl("get", "--raw=/version").stdout)["gitVersion"]
    flags = ("-n", cluster.namespace, f"--kube-version={version}")
    manifest = helm("template", *flags, "meshkeeper", values=MODES[mode]).stdout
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


def test_the_job_replaces_only_a_failed_pod_and_completes_without_its_late_spare(cluster):
    cluster.kubectl("create", "--validate=strict", "-f", EXAMPLES / "job.yaml")
    failed, *others = sorted(cluster.pods(3), key=index_of)
    assert "batch.kubernetes.io/controller-uid" in failed["metadata"]["labels"]
    cluster.finish(failed, "Failed")
    waiting_pod(cluster, 0)
    for pod in others:
        assert waiting_pod(cluster, index_of(pod))["metadata"] == pod["metadata"]

    # The other pod may still be writing its part of the last checkpoint.
    cluster.finish(others[0], "Succeeded")
    wait_until(lambda: cluster.get("job", "job-42")["status"].get("succeeded"))
    assert not cluster.get("job", "job-42")["status"].get("conditions")
    cluster.finish(others[1], "Succeeded")
    cluster.kubectl("wait", "job/job-42", "--for=condition=Complete")
    cluster.pods(0, "--field-selector=status.phase=Pending")


def add_node(cluster, name, ready):
    status = {"conditions": [{"type": "Ready", "status": ready}]}
    cluster.create(
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
    )


def schedule(cluster, pod, node):
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod["metadata"]["name"]}}
    cluster.create({**binding, "target": {"kind": "Node", "name": node}})
    cluster.finish(pod, "Running")


def waiting_pod(cluster, index):
    label = f"-lbatch.kubernetes.io/job-completion-index={index}"
    [pod] = cluster.pods(1, label, "--field-selector=status.phase=Pending")
    return pod


def test_an_eviction_or_a_drain_uses_up_no_retry_and_a_crash_does(cluster):
    job = find(example("job.yaml"), "Job")
    job["spec"]["backoffLimit"] = 0
    cluster.create(job, "--validate=strict")
    pod = waiting_pod(cluster, 1)
    add_node(cluster, cluster.namespace, "True")
    schedule(cluster, pod, cluster.namespace)
    metadata = {"name": pod["metadata"]["name"]}
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata})
    url = f"/api/v1/namespaces/{cluster.namespace}/pods/{metadata['name']}/eviction"
    cluster.kubectl("create", f"--raw={url}", "-f-", stdin=eviction)
    cluster.finish(pod, "Failed")
    drained = waiting_pod(cluster, 1)
    assert "--drain-status=75" in drained["spec"]["containers"][0]["args"]
    cluster.finish(drained, "Failed", exit_code=75)
    replacement = waiting_pod(cluster, 1)
    assert not cluster.get("job", "job-42")["status"].get("failed")
    cluster.finish(replacement, "Failed", exit_code=1)
    cluster.kubectl("wait", "job/job-42", "--for=condition=Failed")


@pytest.mark.timeout(300)
def test_a_lost_nodes_pod_is_evicted_soon_and_replaced_once_the_node_is_out_of_service(cluster):
    job = find(example("job.yaml"), "Job")
    cluster.create(job)
    # The manual's advice for clusters in which nothing removes a lost node.
    del job["spec"]["podFailurePolicy"]
    cluster.create({**job, "metadata": {"name": "no-policy"}})

    def pods(job, count):
        labels = f"-lbatch.kubernetes.io/job-completion-index=1,batch.kubernetes.io/job-name={job}"
        return cluster.pods(count, labels, "--field-selector=status.phase=Pending")

    [pod], [other] = pods("job-42", 1), pods("no-policy", 1)
    # With no healthy node at all, Kubernetes evicts nothing.
    add_node(cluster, "healthy", "True")
    add_node(cluster, "lost", "Unknown")
    for one in (pod, other):
        schedule(cluster, one, "lost")
    wait_until(
        lambda: "deletionTimestamp" in cluster.get("pod", pod["metadata"]["name"])["metadata"]
    )
    pods("no-policy", 1)
    pods("job-42", 0)
    cluster.kubectl("taint", "node", "lost", "node.kubernetes.io/out-of-service:NoExecute")
    pods("job-42", 1)
    assert not cluster.get("job", "job-42")["status"].get("failed")
