"""Pods: what those that run hold, and those that wait as jobs, by the rules of kube-scheduler and gang schedulers.

A pod holds what the scheduler counts: its containers and sidecars, or its largest init container, and its overhead. One
with a slice of a GPU holds a whole one, since nothing says which GPU it is on or how much memory it takes.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import islice, product

from icdsl.readers.inventory.entries import JsonValue
from icdsl.readers.inventory.kubernetes_affinity import REQUIRED, Pod, apply_affinities
from icdsl.readers.inventory.kubernetes_claims import Claims, Unsupported
from icdsl.readers.inventory.kubernetes_values import (
    TPU_TOPOLOGY,
    Objects,
    alternatives,
    divided,
    first,
    moment,
    requests_of,
    texts,
)
from icdsl.readers.inventory.listing import DeviceCount, Listing, NodeAllocation
from icdsl.spec.hosts import NO_OTHERS, Tenant
from icdsl.spec.job import Job, Tasks
from icdsl.spec.queued import Dependency, Queued
from icdsl.spec.schema import Origin
from icdsl.spec.selectors import UNIQUE, Extended, written

#: The labels and annotations by which gang schedulers tie pods together.
_GROUP_KEYS = (
    "scheduling.x-k8s.io/pod-group",
    "pod-group.scheduling.sigs.k8s.io",
    "scheduling.k8s.io/group-name",
    "scheduling.volcano.sh/group-name",
    "kueue.x-k8s.io/pod-group-name",
    "gang.scheduling.koordinator.sh/name",
    "pod-group-name",
)
_GROUP_KEYS_OF_TPUS = ("batch.kubernetes.io/job-name", "job-name", "leaderworkerset.sigs.k8s.io/group-key")
_TOTAL_COUNT = "kueue.x-k8s.io/pod-group-total-count"
#: The annotations by which a pod asks KAI or Run:ai for a part of a GPU.
_FRACTIONS = ("gpu-fraction", "gpu-memory")
#: Schedulers that keep quotas of their own or hand out the devices themselves, which a Binding would skip.
_NOT_SKIPPED = re.compile(r"(?:kai|runai|hami|koord)-scheduler|yunikorn")
#: Controllers that recreate a pod elsewhere when it is evicted, and owners whose pods belong to their node.
_REPLACERS, _OF_A_NODE = {"ReplicaSet", "StatefulSet", "Job", "ReplicationController"}, {"DaemonSet", "Node"}
#: Selectors are multiplied out into at most so many alternatives.
_MOST_ALTERNATIVES = 256
#: A pod's deadline is at most 2^31 - 1 seconds.
_LONGEST = 2**31


def read_pods(objects: Objects, claims: Claims, listing: Listing) -> None:
    listing.has_jobs |= bool(objects.of("Pod"))
    pods, groups = list[Pod](), defaultdict[tuple[str, str, bool], list[Pod]](list)
    for item in (each for each in objects.of("Pod") if each["status"]["phase"].text() not in ("Succeeded", "Failed")):
        metadata = item["metadata"]
        pod = Pod(item, metadata["name"].text(), metadata["namespace"].text(), item["spec"]["nodeName"].text())
        if not pod.name:
            metadata["name"].refuse("the pod's name")
        if pod.node:
            _running(pod, claims)
        if listing.purpose == "waiting" and (pod.node or not metadata["deletionTimestamp"]):
            pods.append(pod)
            groups[pod.namespace, (group := _group(pod)) or pod.name, bool(group)].append(pod)
    for claim, node, count in claims.unheld():
        name = claim["metadata"]["name"].text()
        listing.add_claim(NodeAllocation(Tenant(name, movable=False, preemptible=False), node, claim.where, (count,)))
    apply_affinities(pods, listing.hosts)
    for (namespace, name, is_group), members in groups.items():
        if not all(pod.node for pod in members):
            _waiting(name, members, objects.find("PodGroup", namespace, name) if is_group else None, claims)


def _group(pod: Pod) -> str:
    """The hosts of a TPU slice start together, whether or not a gang scheduler knows it."""
    metadata, spec = pod.item["metadata"], pod.item["spec"]
    named = first(metadata["labels"], _GROUP_KEYS) or first(metadata["annotations"], _GROUP_KEYS)
    named = named or spec["schedulingGroup"]["podGroupName"].text() or spec["workloadRef"]["podGroup"].text()
    return named or (first(metadata["labels"], _GROUP_KEYS_OF_TPUS) if _slice_hosts(spec) > 1 else "")


def _slice_hosts(spec: JsonValue) -> int:
    """Of the TPU slice that a pod asks for. Each pod takes all the chips of its host."""
    if not re.fullmatch(r"[0-9]{1,4}(x[0-9]{1,4}){1,2}", topology := spec["nodeSelector"][TPU_TOPOLOGY].text()):
        return 0
    chips = requests_of(spec).get("google.com/tpu", 0)
    return int(math.prod(map(int, topology.split("x"))) // chips) if chips else 0


def _takes(spec: JsonValue) -> tuple[list[DeviceCount], float, float, Extended]:
    """Devices, cores, memory, and all else, of which a place among the node's pods and each host port are part."""
    amounts = requests_of(spec)
    counts, extended = divided(amounts, spec)
    sidecars = (each for each in spec["initContainers"] if each["restartPolicy"].text() == "Always")
    ports = (port for each in (*spec["containers"], *sidecars) for port in each["ports"] if port["hostPort"])
    names = dict.fromkeys(f"{UNIQUE}{x['protocol'].text() or 'TCP'}-{x['hostPort'].text()}" for x in ports)
    cpus = math.ceil(round(amounts.get("cpu", 0) * 1000, 3)) / 1000
    return counts, cpus, amounts.get("memory", 0.0), (*extended, *((name, 1.0) for name in (*names, "pods")))


def _owners(pod: Pod) -> set[str]:
    return {owner["kind"].text() for owner in pod.item["metadata"]["ownerReferences"]}


def _priority(pod: Pod) -> int:
    return int(pod.item["spec"]["priority"].number(-(2**31)) or 0)


def _running(pod: Pod, claims: Claims) -> None:
    spec, listing = pod.item["spec"], pod.item.listing
    (counts, cpus, memory, extended), claimed = _takes(spec), claims.held(pod.item)
    if claimed is None and not counts:
        listing.unmeasured[pod.node] = frozenset({"devices"})
    is_tied = spec["nodeSelector"] or spec["resourceClaims"] or any(x[REQUIRED] for _, x in spec["affinity"].members())
    started, limit = moment(pod.item["status"]["startTime"]), spec["activeDeadlineSeconds"].number()
    tenant = Tenant(
        f"{pod.namespace}/{pod.name}".lstrip("/"),
        cpus=cpus,
        memory=memory,
        account=pod.namespace or None,
        movable=bool(_owners(pod) & _REPLACERS) and not is_tied,
        extended=extended,
        priority=_priority(pod),
        preemptible=not _owners(pod) & _OF_A_NODE and not _group(pod),
        ends=started + timedelta(seconds=min(limit, _LONGEST)) if started and limit else None,
        listed_as=f"{pod.namespace}/{pod.name}/{pod.item['metadata']['uid'].text()}",
    )
    listing.add_claim(NodeAllocation(tenant, pod.node, spec["nodeName"].where, (*counts, *(claimed or ()))))


def _waiting(name: str, members: list[Pod], group: JsonValue | None, claims: Claims) -> None:
    """A group's least members are one job. Each of the rest is a job that starts once they have."""
    listing, namespace = members[0].item.listing, members[0].namespace
    pods = sorted((pod for pod in members if not pod.node), key=_is_held)
    spec, hosts = group["spec"] if group else None, _slice_hosts(pods[0].item["spec"])
    stated = spec and (spec["minMember"].number() or spec["schedulingPolicy"]["gang"]["minCount"].number())
    least = int(stated or pods[0].item["metadata"]["annotations"][_TOTAL_COUNT].number() or len(members))
    if hosts > 1 or (spec and (spec["minTaskMember"] or spec["subGroups"] or spec["subGroupPolicy"])):
        least = max(least, len(members))
    elif len(members) > 1 and not stated and least == len(members):
        listing.assume("a group of pods whose PodGroup is not listed needs all its members")
    needed = max(0, least - (len(members) - len(pods)))
    if spec and spec["networkTopology"]["mode"].text() == "hard":
        pods[0].unsupported.append("a hard `networkTopology`")
    if hosts > 1 and (len(members) > hosts or len(pods) < len(members)):
        pods[0].unsupported.append("several TPU slices, or a part of one")
    missing = max(least, hosts) - len(members)
    held = f"{missing:,} of the pods that must start with it do not exist yet" if missing > 0 else None
    if group and "volcano" in group["apiVersion"].text() and group["status"]["phase"].text() == "Pending":
        held = held or "Volcano's queue has not admitted its PodGroup"

    def add(title: str, own: list[Pod], after: str | None = None) -> str:
        title = f"{namespace}/{title}" if title in listing.waiting else title
        job = _job(title, own, claims, held, after, has_group=bool(group))
        listing.add_job(replace(job, within="rack") if hosts > 1 else job, own[0].item["metadata"]["name"].where)
        return title

    gang = add(name, pods[:needed]) if needed else None
    for pod in pods[needed:]:
        add(pod.name, [pod], gang)


def _is_held(pod: Pod) -> bool:
    return bool(pod.item["spec"]["schedulingGates"])


def _job(name: str, pods: list[Pod], claims: Claims, held: str | None, after: str | None, *, has_group: bool) -> Job:
    alike: dict[Tasks, list[str]] = defaultdict(list)
    needs: list[str] = []
    for pod in pods:
        volumes = list(claims.volumes(pod.item))
        needs += ["allocate its `resourceClaims`"] * bool(pod.item["spec"]["resourceClaims"])
        scheduler = pod.item["spec"]["schedulerName"].text()
        if _NOT_SKIPPED.fullmatch(scheduler) or (scheduler == "volcano" and not has_group):
            needs.append("apply its queue's limits, or hand out its devices")
        if None in volumes:
            pod.item.listing.assume(
                "a persistent volume that is not listed, or not bound yet, is reached from any node"
            )
            needs.append("bind or check its persistent volumes")
        tasks = _tasks(pod, claims, list(filter(None, volumes)))
        alike[tasks].append(f"{pod.name}/{pod.item['metadata']['uid'].text()}")
    gates = (gate["name"].text() for pod in pods for gate in pod.item["spec"]["schedulingGates"])
    spec, times = pods[0].item["spec"], [moment(pod.item["metadata"]["creationTimestamp"]) for pod in pods]
    names = [f"main{at + 1 if at else ''}" for at in range(len(alike))]
    queued = Queued(
        "kubernetes",
        tuple((name, tuple(own)) for name, own in zip(names, alike.values(), strict=True)),
        submitted=max(filter(None, times), default=None),
        after=(Dependency(after, "start"),) if after else (),
        held=next((f"it has the gate `{gate[:80]}` in its `schedulingGates`" for gate in gates), held),
        unsupported=next((each for pod in pods for each in pod.unsupported), None),
        needs_scheduler=next(iter(needs), None),
        may_preempt=spec["preemptionPolicy"].text() != "Never",
    )
    return Job(
        name=name,
        origin=Origin(spec.listing.span, {}),
        tasks=tuple(replace(x, name=name, count=len(alike[x])) for name, x in zip(names, alike, strict=True)),
        priority=_priority(pods[0]),
        namespace=pods[0].namespace or None,
        time_limit=spec["activeDeadlineSeconds"].number() or None,
        queued=queued,
    )


def _tasks(pod: Pod, claims: Claims, volumes: list[list[str]]) -> Tasks:
    spec = pod.item["spec"]
    counts, cpus, memory, extended = _takes(spec)
    try:
        counts += claims.wanted(pod.item)
    except Unsupported as error:
        pod.unsupported.append(str(error))
    pod.unsupported += _unsupported(pod, counts)
    labels = ",".join([*(f"{key}={value}" for key, value in texts(spec["nodeSelector"]).items()), *pod.terms])
    either = product([labels], alternatives(spec["affinity"]["nodeAffinity"][REQUIRED]), *volumes)
    selector = [",".join(filter(None, parts)) for parts in islice(either, _MOST_ALTERNATIVES + 1)]
    pod.unsupported += ["too many alternatives for its node"] * (len(selector) > _MOST_ALTERNATIVES)
    main = next(iter(spec["containers"]), spec["containers"])
    words = [str(word.value) for word in (*main["command"], *main["args"])] if main["command"] else []
    device, is_admitted = counts[0] if counts else DeviceCount(0), bool(pod.item["metadata"]["uid"])
    return Tasks(
        devices=device.count,
        cpus=cpus,
        memory=memory,
        kinds=(device.kind,) * bool(counts),
        types=(device.name,) * bool(device.name),
        resource=device.resource or None,
        selector=tuple(selector) if all(selector) else (),
        extended=written((*extended, *Counter(pod.locks).items())),
        tolerations=tuple(map(_toleration, spec["tolerations"])) + (NO_OTHERS,) * is_admitted,
        command=tuple(words) or None,
        image=main["image"].text() or None,
    )


def _unsupported(pod: Pod, counts: list[DeviceCount]) -> Iterator[str]:
    yield from ["several types of device"] * (len(counts) > 1)
    if first(pod.item["metadata"]["annotations"], _FRACTIONS):
        yield "a part of a GPU, by an annotation"
    if any(x["whenUnsatisfiable"].text() == "DoNotSchedule" for x in pod.item["spec"]["topologySpreadConstraints"]):
        yield "`topologySpreadConstraints`"
    if any(x["operator"].text() in ("Gt", "Lt") for x in pod.item["spec"]["tolerations"]):
        yield "a toleration that compares numbers"


def _toleration(entry: JsonValue) -> str:
    key, value, effect = (entry[part].text() for part in ("key", "value", "effect"))
    if effect not in ("", "NoSchedule", "PreferNoSchedule", "NoExecute"):
        entry["effect"].refuse("NoSchedule, PreferNoSchedule or NoExecute")
    is_equal = bool(value or (key and entry["operator"].text() == "Equal"))
    return f"{key or '*'}{'=' * is_equal}{value}{':' * bool(effect)}{effect}"
