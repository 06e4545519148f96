"""The checker: an allocation's rules and metrics. It reads the problem and the plan, and not how that was found."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from operator import attrgetter

from icdsl.answer import Finding
from icdsl.base import limits
from icdsl.base.units import BYTES, NUMBER, SHARE, show
from icdsl.questions.allocate.check.domains import UNITS, DomainAccounts, exceeds, tenancy_violations
from icdsl.questions.allocate.plan import Move, Placement, Plan
from icdsl.questions.allocate.problem import Problem, can_host, price_of
from icdsl.questions.allocate.requests import accepts, hosts_tasks, is_selected
from icdsl.questions.allocate.sites import Site
from icdsl.questions.allocate.tenancy import has_unnamed_use
from icdsl.spec import Job
from icdsl.spec.hosts import DeviceType, Host, Tenant
from icdsl.spec.job import Tasks
from icdsl.spec.selectors import counts_of

#: Figures that differ by this share, or by this part of a core or a device, differ by rounding alone.
_RELATIVE, _ABSOLUTE = 1e-9, 1e-6


@dataclass
class _Use:
    """What the plan adds to one node. A running job that leaves counts against it."""

    cpus: float = 0
    memory: float = 0
    shares: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    extended: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: Copies and running jobs, and how many of them must be alone.
    holders: int = 0
    exclusive: int = 0

    def add(self, holder: Tasks | Tenant, devices: tuple[int, ...], times: int = 1) -> None:
        self.cpus += times * holder.cpus
        self.memory += times * holder.memory
        self.holders += times
        self.exclusive += times * holder.exclusive
        for name, count in counts_of(holder.extended) if isinstance(holder, Tasks) else holder.extended:
            self.extended[name] += times * count
        for device in devices:
            self.shares[device] += times * holder.share


class Checker:
    """`violations` lists what breaks a rule. The figures mean something only if there is none."""

    def __init__(self, problem: Problem, plan: Plan) -> None:
        self.problem, self.plan = problem, plan
        self._placed = plan.by_job()
        self._uses: dict[int, _Use] = defaultdict(_Use)
        self._free: dict[int, list[float]] = {}
        #: Of each admitted job, by its index: its value where it runs, and the devices that it has of each type.
        self.values: dict[int, float] = {}
        self.devices: dict[int, dict[DeviceType, float]] = {}
        #: The admitted jobs whose `prefer_within` is not met.
        self.scattered: list[str] = []
        found = (self._queue(), self._jobs(), self._moves(), self._capacities(), self._quotas(), self._domains())
        messages = (message for each in found for message in each)
        self.violations = [Finding("error", code, message) for code, message in islice(messages, limits.ERRORS)]

    def _queue(self) -> Iterator[tuple[str, str]]:
        mentions = Counter(refusal.job for refusal in self.plan.refused)
        mentions.update(self._placed.keys())
        for name, count in mentions.items():
            if name not in self.problem.job_index:
                yield "unknown-job", f"the queue has no job `{name}`"
            elif count > 1:
                yield "job-unsettled", f"`{name}` is refused, and is also placed or refused again"
        for name in (name for name in self.problem.job_index if name not in mentions):
            yield "job-unsettled", f"`{name}` is neither placed nor refused"

    def _jobs(self) -> Iterator[tuple[str, str]]:
        for name, placements in self._placed.items():
            if name not in self.problem.job_index:
                continue
            job = self.problem.jobs[self.problem.job_index[name]]
            groups = {tasks.name: tasks for tasks in job.tasks}
            violations = list(_copies(job, placements))
            if barrier := self.problem.barriers.get(name):
                violations.append(("not-eligible", f"`{name}` is placed, but {barrier.reason}"))
            for each in placements:
                violations += self._copy(job, groups[each.task], each) if each.task in groups else ()
            yield from violations or self._together(job, placements)

    def _copy(self, job: Job, tasks: Tasks, placement: Placement) -> Iterator[tuple[str, str]]:
        node = self.problem.host_index.get((placement.cluster, placement.node))
        what = f"`{job.name}.{tasks.name}`"
        if node is None or placement.domain != self.problem.host_sites[node].domain:
            yield "unknown-node", f"{what} is on `{placement.node}` of `{placement.cluster}`, which takes no work"
            return
        host = self.problem.hosts[node]
        if violation := _devices(what, host, placement.devices, tasks.device_count):
            yield violation
            return
        self._uses[node].add(tasks, placement.devices)
        if not math.isclose(placement.share, tasks.share, rel_tol=_ABSOLUTE):
            yield "wrong-devices", f"{what} asks for {show(tasks.share, SHARE)} of a device, not {placement.share:g}"
        # A copy's devices are by now known to be of one type.
        if not (accepts(tasks, host.devices[placement.devices[0]]) if placement.devices else hosts_tasks(host, tasks)):
            yield "wrong-devices", f"{what} does not take the sort of device that it has on `{host.name}`"
        if not host.is_in(job.partition):
            yield "node-forbidden", f"{what} is on `{host.name}`, which is not in the partition `{job.partition}`"
        if not is_selected(host, tasks):
            yield (
                "node-forbidden",
                f"{what} is on `{host.name}`, which its node list, selector or a reservation rules out",
            )
        if job.domains and placement.domain not in (self.problem.domains_of(job) or ()):
            yield "outside-domain", f"{what} is on `{host.name}` of `{placement.cluster}`, outside its `domains`"
        if host.taints and (taints := host.untolerated(tasks.tolerations, uses_devices=bool(tasks.device_count))):
            yield "node-forbidden", f"{what} does not tolerate the taint `{taints[0]}` of `{host.name}`"

    def _together(self, job: Job, placements: list[Placement]) -> Iterator[tuple[str, str]]:
        """The rules that bind a job's copies to one another."""
        problem, number = self.problem, self.problem.job_index[job.name]
        nodes = [problem.host_index[each.cluster, each.node] for each in placements]

        def zones(level: str) -> int:
            return len({_zone(level, problem.host_sites[node], problem.hosts[node]) for node in nodes})

        if job.within and zones(job.within) > 1:
            yield "not-within", f"`{job.name}` must be within one {job.within}, and is in {zones(job.within)}"
        for tasks in filter(attrgetter("spread"), job.tasks):
            own = (node for node, each in zip(nodes, placements, strict=True) if each.task == tasks.name)
            counts = Counter(_zone(str(tasks.spread), problem.host_sites[node], problem.hosts[node]) for node in own)
            if (most := max(counts.values())) > tasks.max_together:
                message = f"has {most} copies in one {tasks.spread}, and may have {tasks.max_together}"
                yield "not-spread", f"`{job.name}.{tasks.name}` {message}"
        if job.prefer_within and zones(job.prefer_within) > 1:
            self.scattered.append(job.name)
        devices = self.devices[number] = {}
        for at, each in enumerate(placements):
            if each.devices:
                device_type = problem.hosts[nodes[at]].devices[each.devices[0]]
                devices[device_type] = devices.get(device_type, 0) + len(each.devices) * each.share
        self.values[number] = job.value
        if problem.speeds[number] is not None and (relative_speeds := problem.relative_speeds(number)) is not None:
            speed = relative_speeds.get(next(iter(devices))) if len(devices) == 1 else None
            earned = (speed.together if zones("node") == 1 else speed.apart) if speed else 0
            self.values[number] *= earned
            if not earned:
                names = " and ".join(f"`{device_type.name}`" for device_type in devices)
                yield "wrong-devices", f"`{job.name}` needs one type of device that it is known to run on, not {names}"

    def _moves(self) -> Iterator[tuple[str, str]]:
        moves, problem = self.plan.moves, self.problem
        if len(moves) > problem.most_moves:
            yield "bad-move", f"{len(moves):,} running jobs move, and the limit is {problem.most_moves:,}"
        parts: dict[tuple[str, str], list[tuple[Host, Tenant]]] = defaultdict(list)
        for site in problem.sites if moves else ():
            for host in site.all_hosts:
                for tenant in host.running:
                    parts[site.name, tenant.name].append((host, tenant))
        for move in moves:
            yield from self._move(move, parts.pop((move.cluster, move.job), []))

    def _move(self, move: Move, parts: list[tuple[Host, Tenant]]) -> Iterator[tuple[str, str]]:
        source, target = (self.problem.host_index.get((move.cluster, name)) for name in (move.source, move.node))
        what = f"the running job `{move.job}`"
        if source is None or [host.name for host, _ in parts] != [move.source] or not parts[0][1].movable:
            yield "bad-move", f"{what} is not on `{move.source}` alone, or may not move, or moves twice"
        elif target is None:
            yield "unknown-node", f"{what} moves to `{move.node}` of `{move.cluster}`, which takes no work"
        else:
            (old, tenant), new = parts[0], self.problem.hosts[target]
            if violation := _devices(what, new, move.devices, len(tenant.devices)):
                yield violation
                return
            if {old.devices[at] for at in tenant.devices} != {new.devices[at] for at in move.devices}:
                yield "bad-move", f"{what} would change its type of device"
            if not can_host(old, new):
                yield "node-forbidden", f"{what} would leave its partition, or meet a new taint, on `{new.name}`"
            self._uses[source].add(tenant, tenant.devices, -1)
            self._uses[target].add(tenant, move.devices)

    def _capacities(self) -> Iterator[tuple[str, str]]:
        for node, use in self._uses.items():
            host = self.problem.hosts[node]
            sums = [("cores", use.cpus, host.free_cpus, NUMBER), ("memory", use.memory, host.free_memory, BYTES)]
            sums += [(f"device {at}", share, host.free[at], SHARE) for at, share in use.shares.items()]
            sums += [(f"`{name}`", count, host.free_of(name), NUMBER) for name, count in use.extended.items()]
            is_exclusive = use.exclusive or (use.holders > 0 and any(each.exclusive for each in host.running))
            if is_exclusive and use.holders + len(host.running) + has_unnamed_use(host) > 1:
                yield "overcommitted", f"`{host.name}` is shared, and a job on it is `exclusive`"
            for what, taken, free, unit in sums:
                if exceeds(taken, free or 0):
                    amounts = f"{show(taken, unit)} of its {what}, and has {show(free or 0, unit)} free"
                    yield "overcommitted", f"`{host.name}` gives {amounts}"

    def _quotas(self) -> Iterator[tuple[str, str]]:
        """A team that is over its quota already is at fault only if it gets more."""
        if not self.problem.question.quotas:
            return
        before, added = (defaultdict[tuple[str | None, str], float](float) for _ in range(2))
        for site in self.problem.sites:
            for tenant in (tenant for host in site.all_hosts for tenant in host.running):
                for name, amount in _amounts(tenant, len(tenant.devices)).items():
                    before[tenant.account, name] += amount
        for job in (self.problem.jobs[number] for number in self.values):
            for tasks in job.tasks:
                for name, amount in _amounts(tasks, tasks.device_count).items():
                    added[job.team, name] += tasks.count * amount
        for quota in self.problem.question.quotas:
            for name, unit in UNITS.items():
                key, most = (quota.holder, name), getattr(quota, name)
                if most is not None and added[key] and exceeds(held := before[key] + added[key], most):
                    amounts = f"{show(held, unit)} of `{name}`, and its quota is {show(most, unit)}"
                    yield "over-quota", f"the team `{quota.holder}` would hold {amounts}"

    def _domains(self) -> Iterator[tuple[str, str]]:
        yield from tenancy_violations(self.problem, self.plan)
        if self.problem.limits_domains:
            yield from self.accounts.violations()

    @cached_property
    def accounts(self) -> DomainAccounts:
        jobs = (self.problem.jobs[number] for number in self.values)
        return DomainAccounts(self.problem, [(job, self._placed[job.name]) for job in jobs])

    @property
    def lent(self) -> dict[tuple[str, str], float]:
        """By the name of a domain that has `lend`, and by resource."""
        lenders = (name for name, domain in self.problem.domains.items() if domain.lend)
        accounts = ((name, self.accounts.of.get(("domain", name))) for name in lenders)
        return {(name, resource): own.lent[resource] if own else 0.0 for name, own in accounts for resource in UNITS}

    def free(self, node: int) -> list[float]:
        """The share of each device that the plan leaves."""
        if node not in self._free:
            shares, free = self._uses[node].shares, self.problem.hosts[node].free
            self._free[node] = [max(0.0, each - shares.get(at, 0)) for at, each in enumerate(free)]
        return self._free[node]

    def in_use(self, node: int) -> bool:
        host, use = self.problem.hosts[node], self._uses[node]
        devices = len(host.devices) - sum(self.free(node))
        return max(host.used_cpus + use.cpus, (host.used_memory + use.memory) / 2**30, devices) > _ABSOLUTE / 2

    def cpus_left(self, node: int) -> float | None:
        host, use = self.problem.hosts[node], self._uses[node]
        return None if host.cpus is None else max(0.0, round(host.cpus - host.used_cpus - use.cpus, 6))

    def metrics(self) -> dict[str, float]:
        """In SI units, as a `require` is."""
        given = [(device_type, count) for devices in self.devices.values() for device_type, count in devices.items()]
        stranded, loads = [], []
        for node, host in enumerate(self.problem.hosts):
            use, free = self._uses[node], sum(self.free(node))
            cpus, devices = host.used_cpus + use.cpus, len(host.devices) - free
            if self.in_use(node):
                stranded.append(free)
            loads.append(devices / len(host.devices) if host.devices else min(1, cpus / host.cpus) if host.cpus else 0)
        metrics = {
            "value": math.fsum(self.values.values()),
            "devices": round(math.fsum(count for _, count in given), 9),
            "admitted": len(self.values),
            "moved": len(self.plan.moves),
            "stranded": round(math.fsum(stranded), 6),
            "load_spread": statistics.pstdev(loads) if loads else 0.0,
        }
        if self.problem.widest and all(price_of(device_type) is not None for device_type in self.problem.widest):
            metrics["cost"] = math.fsum((price_of(device_type) or 0) * count for device_type, count in given)
        if self.problem.federated:
            metrics |= self.accounts.metrics()
        # A sum that meets a `require` but for rounding meets it.
        for each in self.problem.question.requirements:
            if math.isclose(metrics.get(each.metric, math.nan), each.value, rel_tol=2 * _RELATIVE):
                metrics[each.metric] = each.value
        return metrics


def _copies(job: Job, placements: list[Placement]) -> Iterator[tuple[str, str]]:
    wanted = [(tasks.name, copy) for tasks in job.tasks for copy in range(tasks.count)]
    if (found := [(each.task, each.copy) for each in placements]) != wanted:
        asked, given = Counter(wanted), Counter(found)
        for task, copy in islice(asked - given, 1):
            yield "partial-job", f"`{job.name}` runs without copy {copy} of its task `{task}`"
        for task, copy in islice(given - asked, 1):
            yield "partial-job", f"`{job.name}` has no copy {copy} of a task `{task}`, or has it twice"


def _devices(what: str, host: Host, devices: tuple[int, ...], count: int) -> tuple[str, str] | None:
    for index in devices:
        if not 0 <= index < len(host.devices):
            return "unknown-device", f"{what} has device {index} of `{host.name}`, which has {len(host.devices)}"
    if len(devices) != count or len(set(devices)) != count:
        return "wrong-devices", f"{what} needs {count} distinct devices, and has {list(devices)}"
    if count > 1 and len({host.devices[index] for index in devices}) > 1:
        return "wrong-devices", f"{what} has devices of several types on `{host.name}`"
    return None


def _zone(level: str, site: Site, host: Host) -> Hashable:
    if level == "domain":
        return site.domain_key
    return site.name, host.zone(level)


def _amounts(holder: Tasks | Tenant, devices: int) -> dict[str, float]:
    return {"devices": devices * holder.share, "cpus": holder.cpus, "memory": holder.memory}
