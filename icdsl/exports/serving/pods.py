"""A plan's replicas as Pods, for Kubernetes's own workloads and for Dynamo's.

Each process is a Pod, with its nodes' `resource` and `taints`. A replica is held to its nodes, though not its Pods in
rank order. In an NVL72 it keeps to one rack, and a Pod that has its node to itself claims NVLink through a
ComputeDomain.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.diagnostics import Diagnostic
from icdsl.exports import manifests
from icdsl.exports.manifests import BLANK, GIVE_NAMES, RACK, REQUIRED
from icdsl.exports.serving import sglang, trtllm, vllm
from icdsl.exports.serving.servers import REFRESH, Deployment, Server, deployment_of
from icdsl.exports.training.launch import refuse
from icdsl.questions.hosts import HostFacts
from icdsl.questions.serve.details import Facts
from icdsl.questions.serve.engines import Refusal

NAME = "serve"
#: The label that holds a workload's name.
LABEL = "icdsl/workload"
_ENGINES = {each.name: each for each in (vllm.ENGINE, sglang.ENGINE, trtllm.ENGINE)}


@dataclass(frozen=True)
class Workload:
    """Replicas whose Pods are alike. Each process is a Pod."""

    name: str
    servers: list[Server]

    @property
    def first(self) -> Server:
        return self.servers[0]


@dataclass(frozen=True)
class Pods:
    deployment: Deployment
    #: The `nodes` block of each node in use.
    groups: Mapping[str, HostFacts]

    @cached_property
    def named(self) -> bool:
        """Whether each replica is held to its very nodes. If not, any like ones do."""
        return all(group.named for group in self.groups.values())

    @cached_property
    def racked(self) -> bool:
        """Whether scale-up links join any two of the nodes."""
        return len({group.racks[node] for node, group in self.groups.items()}) < len(self.groups)

    @cached_property
    def workloads(self) -> list[Workload]:
        """Nodes that each hold as many like replicas, and nothing else, can stand for one another."""
        alike, held = defaultdict[object, list[Server]](list), defaultdict[str, Counter[object]](Counter)
        for server in self.deployment.servers:
            for node in _nodes(server):
                held[node][self._kind(server)] += 1
        for server in self.deployment.servers:
            nodes, kind = _nodes(server), self._kind(server)
            where: object = nodes if self.named or server.racked else ()
            if self.named and len(nodes) == len(held[nodes[0]]) == 1:
                where = id(self.groups[nodes[0]]), held[nodes[0]][kind]
            alike[kind, where].append(server)
        roles = {"both": "worker", "prefill": "prefill", "decode": "decode"}
        return [Workload(f"{roles[each[0].replica.role]}{index}", each) for index, each in enumerate(alike.values())]

    def _kind(self, server: Server) -> object:
        replica = server.replica
        return replica.role, server.layout, replica.concurrency, len(server.processes), self.claims(server)

    def claims(self, server: Server) -> bool:
        """Whether its Pods claim NVLink to other nodes, which only one Pod of a node can."""
        return self.racked and all(self.deployment.hosts[node] == 1 for node in _nodes(server))

    def preamble(self) -> list[dict[str, Any]]:
        return [manifests.paths(NAME, self.deployment.paths), *[manifests.compute_domain(NAME)] * self.racked]

    def template(self, workload: Workload, container: dict[str, Any], volumes: Mapping[str, Any]) -> dict[str, Any]:
        server, labels = workload.first, {LABEL: workload.name}
        affinity: dict[str, Any] = {}
        if self.named:
            affinity = manifests.on_nodes(_nodes(*workload.servers))
        elif server.racked:
            affinity = {"podAffinity": {REQUIRED: [{"labelSelector": {"matchLabels": labels}, "topologyKey": RACK}]}}
        groups, devices = [self.groups[node] for node in _nodes(server)], len(server.head.devices)
        spec = manifests.pod(
            NAME, container, devices, groups, affinity=affinity, racked=self.claims(server), volumes=volumes
        )
        return {"metadata": {"labels": labels}, "spec": spec}

    def advice(self, images: str) -> Iterator[Diagnostic]:
        deployment = self.deployment
        yield from deployment.advice()
        paths = " and ".join(deployment.paths)
        message = f"replace each `{BLANK}`: {images}, the claim of the volume at /data, and {paths}"
        remedy = "add your site's RDMA resources to the containers, or traffic between nodes uses TCP"
        yield Diagnostic("launch-flags", message, help=remedy, severity="note")
        if self.racked and not deployment.of("both") and not all(map(self.claims, deployment.servers)):
            message = "Pods that share a node cannot claim NVLink to others, so their KV cache takes the NICs"
            yield Diagnostic("launch-flags", message, help="plan replicas that fill their nodes", severity="warning")


def pods_of(answer: Answer, target: str) -> Pods:
    """For the engine that was priced."""
    facts = decode(answer.facts, Facts, "facts")
    if facts.engine not in _ENGINES:
        remedy = "extend `std.vllm`, `std.sglang` or `std.trtllm` as `software`, and plan again"
        refuse(target, [("the answer does not say which engine was priced", remedy)])
    deployment = deployment_of(answer, _ENGINES[facts.engine or ""])
    groups = {node: group for group in facts.hosts for node in group.racks if node in deployment.hosts}
    if len(groups) < len(deployment.hosts):
        refuse(target, [("the answer does not describe its nodes", REFRESH)])
    pods = Pods(deployment, groups)
    refuse(target, dict.fromkeys(_unsupported(pods)))
    return pods


def _nodes(*servers: Server) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.host for server in servers for each in server.processes))


def _unsupported(pods: Pods) -> Iterator[Refusal]:
    if not pods.named and len({group.device for group in pods.deployment.facts.hosts}) > 1:
        yield "the cluster has several types of device, and nothing holds a replica to its own", GIVE_NAMES
    for server in pods.deployment.servers:
        nodes = _nodes(server)
        yield from manifests.pod_refusals(nodes if pods.named else (), [pods.groups[node] for node in nodes])
        if server.racked and not pods.claims(server):
            reason = "a replica fills its nodes unevenly, and only one Pod of a node can claim NVLink to others"
            yield reason, "pin `parallel` to whole nodes"
        if server.racked and len(server.racks) > 1 and not pods.named:
            yield "a replica spans racks, and nothing holds its Pods to them", GIVE_NAMES
