"""A serving plan as LeaderWorkerSets under its own engine, with the router and a Service in front."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from icdsl.answer import Answer
from icdsl.base.diagnostics import Diagnostic
from icdsl.exports import manifests
from icdsl.exports.manifests import BLANK, manifest
from icdsl.exports.serving import routers, trtllm
from icdsl.exports.serving.commands import Command, variable
from icdsl.exports.serving.pods import LABEL, NAME, Pods, Workload, pods_of
from icdsl.exports.serving.servers import Deployment, Server
from icdsl.exports.training.launch import refuse

_ROUTER = "router"
#: LeaderWorkerSet gives each Pod these.
_LEADER, _RANK, _RANK_LABEL = "LWS_LEADER_ADDRESS", "LWS_WORKER_INDEX", "leaderworkerset.sigs.k8s.io/worker-index"
_GROUP_LABEL = "leaderworkerset.sigs.k8s.io/group-index"


def write(answer: Answer) -> str:
    pods = pods_of(answer, "Kubernetes")
    deployment = pods.deployment
    if deployment.engine is trtllm.ENGINE and any(len(each.processes) > 1 for each in deployment.servers):
        reason = "TensorRT-LLM starts a replica on several nodes with MPI"
        refuse("Kubernetes", [(reason, "export it to `dynamo`, whose operator does that")])
    items = [*pods.preamble(), *(_replicas(pods, each) for each in pods.workloads)]
    entry = {LABEL: _ROUTER} if deployment.routed else {LABEL: pods.workloads[0].name, _RANK_LABEL: "0"}
    if deployment.routed:
        leaders = []
        for workload in pods.workloads:
            for index, server in enumerate(workload.servers):
                host = f"{NAME}-{workload.name}-{index}.{NAME}-{workload.name}"
                if deployment.weighted and server.replica.role != "prefill":
                    # HAProxy looks a name up once, and a Service's address outlasts its Pod.
                    host = f"{NAME}-{workload.name}-replica{index}"
                    selector = {LABEL: workload.name, _GROUP_LABEL: str(index), _RANK_LABEL: "0"}
                    items.append(_service(host, selector, deployment.port_of(_at(server, host).head)))
                leaders.append(_at(server, host))
        items.append(_router(replace(deployment, servers=tuple(leaders))))
    return manifests.listing([*items, _service(NAME, entry, deployment.port)])


def advice(answer: Answer) -> Iterator[Diagnostic]:
    pods = pods_of(answer, "Kubernetes")
    router = f" (in `{NAME}-{_ROUTER}`, with each container's command)" * pods.deployment.routed
    return pods.advice(f"an image with {pods.deployment.engine.title}{router}")


def _at(server: Server, leader: str) -> Server:
    """A Pod has all its ports to itself, and finds its address and its rank in its environment."""
    head = replace(server.head, host=leader, slot=0)
    worker = replace(head, host=variable("POD_IP"), rank=variable(_RANK))
    return replace(server, processes=(head, *[worker] * (len(server.processes) - 1)))


def _replicas(pods: Pods, workload: Workload) -> dict[str, Any]:
    deployment, size = pods.deployment, len(workload.first.processes)
    server = _at(workload.first, variable(_LEADER if size > 1 else "POD_IP"))
    templates = []
    for process in server.processes[:2]:
        command = deployment.engine.command(deployment, server, process)
        assert command
        container = _container("server", command) | {"env": [manifests.field("POD_IP", "status.podIP")]}
        if not process.rank:
            container |= _ready(deployment.port_of(process))
        templates.append(pods.template(workload, container, manifests.DATA | manifests.SHARED_MEMORY))
    group = {"size": size, "restartPolicy": "RecreateGroupOnPodRestart", "workerTemplate": templates.pop()}
    if templates:
        group["leaderTemplate"] = templates.pop()
    spec = {"replicas": len(workload.servers), "leaderWorkerTemplate": group}
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", f"{NAME}-{workload.name}", spec=spec)


def _router(deployment: Deployment) -> dict[str, Any]:
    """There is one, since it counts the requests in flight itself."""
    containers = [_container(*each) | {"image": BLANK} for each in routers.commands(deployment).items()]
    containers[-1] |= _ready(deployment.port)
    labels = {LABEL: _ROUTER}
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    return manifest("apps/v1", "Deployment", f"{NAME}-{_ROUTER}", spec=spec)


def _service(name: str, selector: dict[str, str], port: int) -> dict[str, Any]:
    return manifest("v1", "Service", name, spec={"selector": selector, "ports": [{"port": port}]})


def _container(name: str, command: Command) -> dict[str, Any]:
    return {"name": name, "command": ["sh", "-c", "\n".join(command.lines("exec"))]}


def _ready(port: int) -> dict[str, Any]:
    return {"readinessProbe": {"tcpSocket": {"port": port}}}
