"""An `allocate` question as plain data, with every file read, and the plans that answer it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from icdsl.base.shape import Maybe, expect
from icdsl.spec import Allocate, Cluster, Job
from icdsl.spec.domain import Domain, DomainLink
from icdsl.spec.hosts import DeviceType, Host
from icdsl.spec.job import Tasks

if TYPE_CHECKING:
    from icdsl.questions.allocate.sites import Sites

DOMAIN_METRICS = ("spanning", "borrowed", "domain_load", "domain_spread", "span_slowdown", "transfer_cost")


@dataclass(frozen=True, slots=True)
class Speed:
    """A job's speed on one type of device, in any unit that all its types share. `apart` is at most `together`."""

    #: With all its tasks on one node, and on several.
    together: float
    apart: float


#: The types of device that a job can run on, one of which serves all its tasks. None if all types are alike to it.
Speeds = Mapping[DeviceType, Speed] | None


@dataclass(frozen=True)
class Site:
    """A cluster, with its nodes that take work and those that do not."""

    name: str
    cluster: Cluster
    hosts: tuple[Host, ...]
    left_out: tuple[Host, ...] = ()
    domain: str | None = None
    #: The site as its cluster states it, if its nodes have been put in the partitions that the jobs name.
    stated: "Site | None" = None

    @property
    def realm(self) -> tuple[str, str]:
        """Its domain. A cluster that is in none counts as a domain of its own."""
        return ("domain", self.domain) if self.domain else ("cluster", self.name)


@dataclass(frozen=True)
class Problem:
    """Jobs have distinct names. Jobs and nodes are known by their indexes in `jobs` and `hosts`."""

    question: Allocate
    sites: tuple[Site, ...]
    jobs: tuple[Job, ...]
    #: For each job.
    speeds: tuple[Speeds, ...]
    assumptions: tuple[str, ...] = ()
    #: The sites as their owners describe them.
    sources: "Sites | None" = None

    def identifiers(self, cluster: str, node: str, devices: Sequence[int]) -> tuple[str, ...]:
        return self.sources.identifiers(cluster, node, devices) if self.sources else ()

    @cached_property
    def domains(self) -> Mapping[str, Domain]:
        """By the name that their sites and placements have."""
        return {each.name or each.authority: each for each in self.question.on if isinstance(each, Domain)}

    @cached_property
    def _domain_names(self) -> Mapping[str, str]:
        return {each.authority: name for name, each in self.domains.items()} | {name: name for name in self.domains}

    def domain_of(self, named: str | Domain | None) -> str | None:
        """The key in `domains` of what a job or a link names, if the question is asked on it."""
        if isinstance(named, Domain):
            return next((name for name, each in self.domains.items() if each.authority == named.authority), None)
        return self._domain_names.get(named) if named else None

    @cached_property
    def links(self) -> Mapping[frozenset[str], DomainLink]:
        """By the names of their ends. One to a domain that the question is not asked on is left out."""
        return {
            frozenset((name, peer)): link
            for name, domain in self.domains.items()
            for link in domain.links
            if (peer := self.domain_of(link.peer))
        }

    @property
    def federated(self) -> bool:
        """Whether the question has domains, or treats its clusters as such."""
        asks = any(each.metric in DOMAIN_METRICS for each in self.question.requirements)
        return bool(self.domains) or asks or self.question.prefer == "balanced"

    @property
    def most_load(self) -> float:
        """Of any one domain."""
        required = self.question.requirements
        return min(
            (each.value for each in required if (each.metric, each.relation) == ("domain_load", "<=")), default=1
        )

    @cached_property
    def limits_domains(self) -> bool:
        """Whether some domain gives less than all that it has free."""
        return self.most_load < 1 or any(each.lend for each in self.domains.values())

    def domains_of(self, job: Job) -> frozenset[str] | None:
        """Those that a job must stay in, if it says."""
        return frozenset(filter(None, map(self.domain_of, job.domains))) if job.domains else None

    @cached_property
    def hosts(self) -> tuple[Host, ...]:
        return tuple(host for site in self.sites for host in site.hosts)

    @cached_property
    def host_sites(self) -> tuple[Site, ...]:
        """The site of each of `hosts`."""
        return tuple(site for site in self.sites for _ in site.hosts)

    @cached_property
    def host_index(self) -> Mapping[tuple[str, str], int]:
        """By the names of cluster and node."""
        return {
            (site.name, host.name): at for at, (site, host) in enumerate(zip(self.host_sites, self.hosts, strict=True))
        }

    @property
    def most_moves(self) -> int:
        """`moves`, or else what the requirements allow."""
        limits = [each.value for each in self.question.requirements if (each.metric, each.relation) == ("moved", "<=")]
        given = self.question.moves
        return max(0, int(min(limits, default=0) if given is None else min([given, *limits])))

    @cached_property
    def widest(self) -> Mapping[DeviceType, int]:
        """Each type of device, with the most of it that one node has."""
        most: dict[DeviceType, int] = {}
        for devices in {tuple(map(id, host.devices)): host.devices for host in self.hosts}.values():
            for device, count in Counter(devices).items():
                most[device] = max(count, most.get(device, 0))
        return most

    def yields(self, index: int) -> Speeds:
        """A job's speeds on the types that it may use, over the best that it can reach: the share of its value."""
        job, speeds = self.jobs[index], self.speeds[index]
        users = [tasks for tasks in job.tasks if tasks.device_count]
        if speeds is None or not users:
            return None
        reached = {}
        for device, speed in speeds.items():
            if device in self.widest and all(accepts(tasks, device) for tasks in users):
                holds = devices_of(job) <= self.widest[device] + 1e-9 and not any(tasks.apart for tasks in job.tasks)
                reached[device] = speed if holds else Speed(speed.apart, speed.apart)
        best = max((speed.together for speed in reached.values()), default=0)
        return {
            device: Speed(speed.together / best, speed.apart / best)
            for device, speed in reached.items()
            if speed.together > 0
        }


def devices_of(job: Job) -> float:
    """Fractions are counted."""
    return sum(tasks.count * tasks.device_count * tasks.share for tasks in job.tasks)


def price_of(device: DeviceType) -> float | None:
    return device.device.price if device.device else None


def can_host(source: Host, target: Host) -> bool:
    """Whether a running job may move: to a node of its partition, with no taint that it does not bear already."""
    related = not source.partitions or not set(source.partitions).isdisjoint(target.partitions)
    return related and set(target.taints) <= set(source.taints)


def accepts(tasks: Tasks, device: DeviceType) -> bool:
    """Whether a device is of a kind and a type that the tasks take."""
    of_kind = not tasks.kinds or device.kind in tasks.kinds
    return of_kind and (not tasks.types or any(map(device.is_called, tasks.type_names)))


def hosts_tasks(host: Host, tasks: Tasks) -> bool:
    """Whether a node has the sort of device that tasks name, be it that they take none. Any node has the kind "cpu"."""
    if not tasks.device_count and not tasks.types and (not tasks.kinds or "cpu" in tasks.kinds):
        return True
    return any(accepts(tasks, device) for device in host.devices)


def in_partition(host: Host, job: Job) -> bool:
    return not job.partition or any(name.strip() in host.partitions for name in job.partition.split(","))


@dataclass(frozen=True, slots=True)
class Placement:
    """One copy of a task on its node. `share` is of each of its devices."""

    job: str
    task: str
    copy: int
    domain: str | None
    cluster: str
    node: str
    devices: tuple[int, ...]
    share: float
    #: Of its node, and then of each device. They follow from the rest.
    identifiers: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Move:
    """A running job that leaves the node `source` for these devices of `node`, in the same cluster."""

    job: str
    cluster: str
    source: str
    node: str
    devices: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Refusal:
    job: str
    code: str
    reason: str
    #: The requirements that cannot all hold, the jobs that took its room, and what would admit it.
    conflict: tuple[str, ...] = ()
    blockers: tuple[str, ...] = ()
    remedy: str = ""


_PLACEMENT = {"job": str, "task": str, "copy": float, "domain": Maybe(str), "cluster": str, "node": str}
_WHY = {"conflict": Maybe([str]), "blockers": Maybe([str]), "remedy": Maybe(str)}
_LISTS = ("devices", "identifiers", "conflict", "blockers")
_PLAN = {
    "placements": [{**_PLACEMENT, "devices": [float], "share": float, "identifiers": Maybe([str])}],
    "refused": [{"job": str, "code": str, "reason": str, **_WHY}],
    "moves": Maybe([{"job": str, "cluster": str, "source": str, "node": str, "devices": [float]}]),
}


@dataclass(frozen=True)
class Plan:
    """Every decision. One that was read from a file may break any rule but its shape."""

    placements: tuple[Placement, ...]
    refused: tuple[Refusal, ...] = ()
    moves: tuple[Move, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {part: [_written(record) for record in getattr(self, part)] for part in _PLAN}

    @classmethod
    def from_dict(cls, plan: Mapping[str, Any]) -> "Plan":
        """Raises `SpecError` if the plan has not the shape that `to_dict` gives."""
        expect(plan, _PLAN, "plan")
        return cls(
            tuple(Placement(*_read(Placement, entry)) for entry in plan["placements"]),
            tuple(Refusal(*_read(Refusal, entry)) for entry in plan["refused"]),
            tuple(Move(*_read(Move, entry)) for entry in plan.get("moves") or ()),
        )


def _written(record: Any) -> dict[str, Any]:
    return {key: list(getattr(record, key)) if key in _LISTS else getattr(record, key) for key in record.__slots__}


def _read(kind: Any, entry: Mapping[str, Any]) -> list[Any]:
    return [tuple(entry.get(key) or ()) if key in _LISTS else entry.get(key) for key in kind.__slots__]
