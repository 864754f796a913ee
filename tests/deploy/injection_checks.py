"""The chart's policy on a real API server, and real ranks in the pods that come out of it."""

import json

import pytest

from tests.deploy import operators
from tests.deploy.chart import EXAMPLE_VALUES, MODES, example, find
from tests.deploy.pods import Pod
from tests.deploy.test_pods import install, lose_a_pod, shorten, tls_secret
from tests.support.certificates import Authority
from tests.support.etcd import free_ports
from tests.support.waiting import wait_until

LABEL = {"meshkeeper/coordinator": "meshkeeper"}
OURS = "-lmeshkeeper/coordinator"
VALUES = {**EXAMPLE_VALUES, "injection": {"enabled": True}}
TRAINER = {"name": "trainer", "image": "trainer"}


def pod(metadata=None, **spec):
    metadata = metadata or {"name": "solo", "labels": LABEL}
    spec = {"containers": [TRAINER], "automountServiceAccountToken": False, **spec}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def admit(cluster, manifest):
    return json.loads(cluster.create(manifest, "--dry-run=server").stdout)["spec"]


def refusal(cluster, manifest):
    return cluster.create(manifest, "--dry-run=server", check=False).stderr


def inject(cluster, values=VALUES):
    cluster.install(values)
    await_injection(cluster)


def await_injection(cluster):
    """The API server takes a moment to compile a policy, and a namespace to get its account."""
    wait_until(lambda: cluster.get("serviceaccounts")["items"])
    wait_until(lambda: "initContainers" in admit(cluster, pod()), what="the policy to apply")


def variables(container):
    names = [one["name"] for one in container["env"]]
    assert len(names) == len(set(names))
    return {one["name"]: one.get("value") or one["valueFrom"] for one in container["env"]}


def token_of(spec):
    reference = variables(spec["initContainers"][-1])["MESHKEEPER_TOKEN"]["secretKeyRef"]
    return f"{reference['name']}/{reference['key']}"


def test_a_pod_keeps_all_that_it_had(cluster):
    own = [
        {"name": "MESHKEEPER_JOB", "value": "mine"},
        {"name": "MESHKEEPER_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
    ]
    mounts = [{"name": "data", "mountPath": "/data"}]
    spec = {
        "containers": [
            {**TRAINER, "name": "logs"},
            {**TRAINER, "env": own, "volumeMounts": mounts},
        ],
        "initContainers": [{**TRAINER, "name": "first", "ports": [{"containerPort": 80}]}],
        "volumes": [{"name": "data", "secret": {"secretName": "data", "defaultMode": 0o400}}],
        "imagePullSecrets": [{"name": "own"}, {"name": "both"}],
        "securityContext": {"supplementalGroups": [2_000_000_000]},
    }
    inject(cluster, {**VALUES, "image": {"pullSecrets": ["both", "ours"]}})
    before, after = admit(cluster, pod({"name": "solo"}, **spec)), admit(cluster, pod(**spec))
    assert token_of(after) == "meshkeeper-tokens/job.mine"
    assert after["initContainers"].pop()["restartPolicy"] == "Always"
    assert after["volumes"].pop() == {"name": "meshkeeper", "emptyDir": {}}
    assert after["imagePullSecrets"].pop() == {"name": "ours"}
    assert after["securityContext"]["supplementalGroups"].pop() == 65532
    logs, trainer = after["containers"]
    assert trainer["volumeMounts"].pop() == logs.pop("volumeMounts")[0]
    names = [f"MESHKEEPER_{name}" for name in ("ADDRESS", "JOB", "HOST", "NODE_NAME")]
    assert list(variables(logs)) == names
    assert variables(logs)["MESHKEEPER_NODE_NAME"]["fieldRef"]["fieldPath"] == "spec.nodeName"
    assert [trainer["env"].pop(0) for _ in range(2)] == [logs["env"][0], logs["env"][3]]
    del logs["env"]
    assert after == before
    grouped = admit(cluster, pod(securityContext={"fsGroup": 5}))
    assert grouped["securityContext"] == {"fsGroup": 5}
    assert admit(cluster, pod(**grouped)) == grouped


def test_only_labelled_pods_of_the_named_namespaces_are_changed_or_refused(cluster):
    inject(cluster)
    nameless = {"generateName": "any-", "labels": LABEL}
    assert "give the pod a MESHKEEPER_JOB" in refusal(cluster, pod(nameless))
    assert "SECRET/KEY" in refusal(
        cluster, pod({"name": "a", "labels": LABEL, "annotations": {"meshkeeper/token": "sweep"}})
    )
    chosen = admit(cluster, pod({**nameless, "annotations": {"meshkeeper/token": "sweep/key"}}))
    assert token_of(chosen) == "sweep/key"
    for labels in ({}, {"meshkeeper/coordinator": "another"}):
        assert "initContainers" not in admit(cluster, pod({**nameless, "labels": labels}))

    home, cluster.namespace = cluster.namespace, "default"
    assert "initContainers" not in admit(cluster, pod())
    cluster.namespace = home
    bare = {**MODES["bare"], "injection": {"enabled": True, "namespaces": ["default"]}}
    cluster.install(bare)
    cluster.namespace = "default"
    await_injection(cluster)
    [sidecar] = admit(cluster, pod(nameless))["initContainers"]
    assert "env" not in sidecar
    assert f"--upstream=meshkeeper.{home}.svc:7470" in sidecar["args"]
    cluster.namespace = home
    cluster.uninstall()


def test_the_sidecar_fits_the_restricted_level_and_reaches_a_coordinator_with_tls(
    cluster, namespace, tmp_path
):
    level = "pod-security.kubernetes.io/enforce=restricted"
    values = {
        "auth": {"jobs": ["solo"]},
        "tls": {"secret": "tls", "requireClientCertificate": True},
        "injection": {"enabled": True, "tlsSecret": "sidecar-tls"},
    }
    inject(cluster, values)
    cluster.kubectl("label", "namespace", cluster.namespace, level)
    context = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    trainer = {**TRAINER, "command": ["meshkeeper"], "args": ["get", "jobs"]}
    spec = admit(cluster, pod(containers=[{**trainer, "securityContext": context}]))
    authority = Authority(tmp_path)
    namespace.add_secret("tls", tls_secret(authority, "meshkeeper.default.svc", "localhost"))
    namespace.add_secret("sidecar-tls", tls_secret(authority))
    serve(cluster, namespace, values)
    # No DNS leads from the name in the certificate to the coordinator.
    name = {"name": "MESHKEEPER_TLS_SERVER_NAME", "value": "meshkeeper.default.svc"}
    spec["initContainers"][0]["env"].append(name)
    assert Pod(namespace, {"spec": spec}).main.process.wait(60) == 0


def serve(cluster, namespace, values=VALUES):
    """Starts a coordinator, where the injected sidecars look for it."""
    [coordinator] = install(namespace, values)
    namespace.names[f"meshkeeper.{cluster.namespace}.svc"] = coordinator.ip
    return coordinator


def pods_of(cluster, job):
    """The Job's pods, which are then deleted as for a restart."""
    cluster.create(job, "--validate=strict")
    uid = cluster.get("job", job["metadata"]["name"])["metadata"]["uid"]
    pods = cluster.pods(job["spec"]["completions"], f"-lbatch.kubernetes.io/controller-uid={uid}")
    cluster.kubectl("delete", "job", job["metadata"]["name"])
    return sorted(pods, key=lambda pod: pod["spec"]["hostname"])


def test_a_plain_job_is_named_as_itself(cluster):
    inject(cluster)
    job = find(example("job.yaml"), "Job")
    job["spec"]["template"] = pod({"labels": LABEL}, restartPolicy="Never")
    del job["spec"]["template"]["apiVersion"], job["spec"]["template"]["kind"]
    for one in pods_of(cluster, job):
        env = variables(one["spec"]["containers"][0])
        uid = one["metadata"]["ownerReferences"][0]["uid"]
        assert (env["MESHKEEPER_JOB"], env["MESHKEEPER_RUN_ID"]) == ("job-42", uid)


def example_jobset():
    objects = example("trainjob.yaml")
    return operators.jobset_of(find(objects, "TrainingRuntime"), find(objects, "TrainJob"))


@pytest.mark.long
def test_the_trainjob_s_spare_takes_over_from_a_killed_pod(cluster, namespace, cores):
    inject(cluster)
    found = pods_of(cluster, operators.job_of(example_jobset()))
    coordinator, first = serve(cluster, namespace), found[0]["spec"]
    namespace.names |= {f"{first['hostname']}.{first['subdomain']}": "127.0.0.1"}
    namespace.names |= {"29500": free_ports(1)[0]}
    for one in found:
        shorten(one["spec"]["containers"][0])
    lose_a_pod([Pod(namespace, one, index) for index, one in enumerate(found)])
    assert "job-43 has finished" in coordinator.main.log.read_text()


def test_each_restart_of_a_jobset_is_another_launch(cluster):
    inject(cluster)
    jobset = example_jobset()
    for restarts in (0, 1):
        for one in pods_of(cluster, operators.job_of(jobset, restarts)):
            env = variables(one["spec"]["containers"][0])
            launch = f"{jobset['metadata']['uid']}.{restarts}"
            assert (env["MESHKEEPER_JOB"], env["MESHKEEPER_RUN_ID"]) == ("job-43", launch)


def test_each_group_of_a_leaderworkerset_is_a_job(cluster):
    inject(cluster)
    group = {"size": 2, "workerTemplate": {"metadata": {"labels": LABEL}, "spec": pod()["spec"]}}
    lws = {"metadata": {"name": "lws"}, "spec": {"replicas": 2, "leaderWorkerTemplate": group}}
    for statefulset in operators.statefulsets_of(lws):
        cluster.create(statefulset, "--validate=strict")
    found = [variables(one["spec"]["containers"][0]) for one in cluster.pods(4, OURS)]
    assert [env["MESHKEEPER_JOB"] for env in found] == ["lws-0", "lws-0", "lws-1", "lws-1"]
    assert len({env["MESHKEEPER_RUN_ID"] for env in found}) == 1
