"""Stand-ins for three operators, each doing to a pod what the named release's source does.

They make the Job or StatefulSets that the operator would. The real controllers make the pods.
"""

import copy
import uuid

INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
LWS = "leaderworkerset.sigs.k8s.io"


def jobset_of(runtime, trainjob):
    """Kubeflow Trainer 2.3: its plugins `torch` and `jobset`."""
    name, trainer = trainjob["metadata"]["name"], trainjob["spec"]["trainer"]
    assert trainjob["spec"]["runtimeRef"]["name"] == runtime["metadata"]["name"]
    assert "torch" in runtime["spec"]["mlPolicy"]
    spec = copy.deepcopy(runtime["spec"]["template"]["spec"])
    [replicated] = spec["replicatedJobs"]
    job = replicated["template"]
    assert job["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    job["spec"] |= dict.fromkeys(("completions", "parallelism"), trainer["numNodes"])
    [container] = job["spec"]["template"]["spec"]["containers"]
    assert replicated["name"] == container["name"] == "node"
    container |= {key: trainer[key] for key in ("command", "args")}
    container["env"] = [
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": "29500"},
    ]
    return {"metadata": {"name": name}, "spec": spec}


def job_of(jobset, restarts=0):
    """JobSet 0.12: its webhook's defaults, and `constructJob`."""
    metadata = jobset["metadata"]
    [replicated] = jobset["spec"]["replicatedJobs"]
    spec = {"completionMode": "Indexed", **copy.deepcopy(replicated["template"]["spec"])}
    spec["template"]["spec"]["subdomain"] = metadata["name"]
    spec["template"]["metadata"]["labels"] |= {
        "jobset.sigs.k8s.io/jobset-name": metadata["name"],
        "jobset.sigs.k8s.io/jobset-uid": metadata.setdefault("uid", str(uuid.uuid4())),
        "jobset.sigs.k8s.io/restart-attempt": str(restarts),
    }
    name = f"{metadata['name']}-{replicated['name']}-0"
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def statefulsets_of(lws):
    """LeaderWorkerSet 0.10: one for the leaders, and one for the workers of each."""
    name, group = lws["metadata"]["name"], lws["spec"]["leaderWorkerTemplate"]

    def statefulset(own_name, start, replicas, selector, annotations):
        template = copy.deepcopy(group["workerTemplate"])
        selector = {f"{LWS}/name": name, **selector}
        template["metadata"]["labels"] |= {**selector, f"{LWS}/template-revision-hash": "5c7f9d8b4"}
        template["metadata"]["annotations"] = {f"{LWS}/size": str(group["size"]), **annotations}
        spec = {
            "serviceName": name,
            "ordinals": {"start": start},
            "replicas": replicas,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": selector},
            "template": template,
        }
        metadata = {"name": own_name}
        return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}

    yield statefulset(name, 0, lws["spec"]["replicas"], {f"{LWS}/worker-index": "0"}, {})
    for index in range(lws["spec"]["replicas"]):
        leader, selector = f"{name}-{index}", {f"{LWS}/group-index": str(index)}
        yield statefulset(leader, 1, group["size"] - 1, selector, {f"{LWS}/leader-name": leader})
