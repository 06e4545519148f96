"""Why each job was refused, and what would admit it.

A job is tried on the nodes as the plan leaves them, as they were before it, and as they would be if idle. The first
state in which it fits tells whose capacity it lacks. If it fits in none, its own requirements conflict.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from icdsl.base.arrays import Bools, Floats
from icdsl.base.budget import Budget
from icdsl.base.hostlist import listed
from icdsl.base.units import TIME, show
from icdsl.base.wording import first_few
from icdsl.questions.allocate.check.domains import UNITS
from icdsl.questions.allocate.explain.conflict import Conflict
from icdsl.questions.allocate.explain.domains import DomainAllowances
from icdsl.questions.allocate.explain.fit import Demand, FitTester, JobFit, NodeCapacity, NodeTable
from icdsl.questions.allocate.explain.holders import HolderSizes
from icdsl.questions.allocate.plan import Plan, Refusal
from icdsl.questions.allocate.problem import Problem, Speeds, resources_of
from icdsl.questions.allocate.tenancy import are_rivals, has_unnamed_use, separated_teams
from icdsl.readers.network.survey import in_natural_order
from icdsl.spec import Job
from icdsl.spec.hosts import Tenant
from icdsl.spec.queued import Moment, seconds_until
from icdsl.spec.selectors import Extended
from icdsl.trust.clock import now, written

_NAMES_SHOWN, _NAMES_KEPT = 4, 32
#: Conflicts are sought for this share of the time limit in any case, and then until only so much of it is left.
_GRACE, _SPARED = 0.1, 0.2
#: Seconds for which refusals are explained even if the run has been cancelled, or its time is over.
_LEAST_TIME = 0.25
#: Sets of jobs that are tried for fewer blockers: for one refusal, and for all, among at most so many jobs.
_SETS_TRIED, _ALL_SETS_TRIED, _MOST_HOLDERS = 1024, 4096, 64
_IN_USE = "jobs that the inventory does not name"


class Occupancy(NamedTuple):
    """What a job holds of one node. A job that was running has no priority."""

    job: str
    devices: tuple[int, ...]
    share: float
    cpus: float
    memory: float
    priority: int | None = None
    team: str | None = None
    extended: Extended = ()
    ends: Moment | None = None


#: What one job holds, by node.
Holdings = list[tuple[int, Occupancy]]


def refusals(problem: Problem, plan: Plan, budget: Budget) -> tuple[Refusal, ...]:
    """One for each job with no placement, in the order of the queue. Identical jobs are explained once."""
    admitted = {placement.job for placement in plan.placements}
    explainer = _Explainer(problem, plan, budget)
    known: dict[object, Refusal] = {}
    alike: dict[object, Refusal] = {}
    found, teams = [], {*separated_teams(problem.question), *(quota.holder for quota in problem.question.quotas)}
    for job, speeds in zip(problem.jobs, problem.speeds, strict=True):
        if job.name in problem.barriers:
            found.append(problem.barriers[job.name])
        elif job.name not in admitted:
            home = (bool(job.home), problem.domain_of(job.home)) if problem.limits_domains else None
            team = job.team if job.team in teams else None
            rest = (job.within, job.partition, team, job.priority, home, problem.domains_of(job))
            if (key := (id(job.tasks), id(speeds), rest)) not in known:
                if (same := (job.tasks, id(speeds), rest)) not in alike:
                    refusal = explainer.refusal(job, speeds)
                    alike[same] = replace(refusal, reason=f"{refusal.reason}; {refusal.remedy}")
                known[key] = alike[same]
            found.append(replace(known[key], job=job.name))
    return tuple(found)


def demand_of(problem: Problem, job: Job, speeds: Speeds) -> Demand:
    types = None if speeds is None else tuple(speeds)
    return Demand(job.tasks, job.within, job.partition, types, problem.domains_of(job))


class _Explainer:
    def __init__(self, problem: Problem, plan: Plan, budget: Budget) -> None:
        self._problem, self._plan, self._budget = problem, plan, budget
        self._started, self._admitted = time.monotonic(), len({each.job for each in plan.placements})
        self._separated = bool(separated_teams(problem.question))
        self._sets_left = _ALL_SETS_TRIED
        self._unblocked: dict[tuple[str | None, bool], Bools] = {}

    def refusal(self, job: Job, speeds: Speeds) -> Refusal:
        if self._budget.interrupted and time.monotonic() - self._started > _LEAST_TIME:
            reason = "it was not admitted, and the run stopped before the reason was looked for"
            return Refusal(job.name, "unexplained", reason, remedy="allow more time")
        demand = demand_of(self._problem, job, speeds)
        if self._nodes.idle.excludes(demand):
            return self._conflict(job, demand)
        if not self._nodes.idle.fits(demand):
            reason = "each group of its tasks fits the idle nodes, but no way was found to place them all together"
            return Refusal(job.name, "no-fit", reason, tuple(t.name for t in job.tasks), remedy="ask for fewer copies")
        if over := self._over_quota(job):
            return over
        left, limits = self._after.only(self._clear_of_rivals(job, placed=True)), self._allowances
        if left.fits(demand):
            fit = left.find(demand) if limits and not left.only(limits.open_to(job, now=True)).fits(demand) else None
            return (limits.refusal(job, fit) if limits and fit else None) or self._passed_over(job)
        willing = limits.open_to(job, now=False) if limits else None
        if self._separated and (fit := self._after.only(willing).find(demand)):
            return self._kept_apart(job, fit)
        before = self._before.only(willing).only(self._clear_of_rivals(job, placed=False))
        if fit := before.find(demand, self._ordered(demand, self._displacement_order, self._placed_sizes)):
            return self._taken(job, demand, fit)
        order = self._ordered(demand, self._occupancy_order, self._held_sizes)
        if fit := self._nodes.idle.only(willing).find(demand, order):
            return self._busy(job, demand, fit)
        if limits and (fit := self._nodes.idle.find(demand)) and (unlent := limits.refusal(job, fit)):
            return unlent
        reason = "no way was found to place all its tasks in what is left"
        return Refusal(job.name, "no-room", reason, remedy="ask for fewer copies")

    def _ordered(self, demand: Demand, order: Floats, sizes: HolderSizes) -> Floats:
        """For one copy, the nodes on which the fewest jobs could free enough of each resource come first."""
        if sum(tasks.count for tasks in demand.tasks) > 1:
            return order
        ends = sizes.fewest(resources_of(demand.tasks), self._after)
        return np.lexsort((order, ends)).argsort().astype(np.float64)

    def _conflict(self, job: Job, demand: Demand) -> Refusal:
        budget, spent = self._budget, time.monotonic() - self._started
        if budget.cancelled() or (
            budget.time_left < _SPARED * budget.time_limit and spent > _GRACE * budget.time_limit
        ):
            reason = "it does not fit even on idle nodes"
            return Refusal(job.name, "no-fit", reason, remedy="allow more time to learn why")
        conflict = Conflict(demand, self._nodes.idle)
        remedies = list(conflict.remedies())
        if self._whole and (fit := self._whole.idle.find(demand, np.arange(float(len(self._whole.hosts))))):
            hosts = [host for node in fit if (host := self._whole.hosts[node]).down]
            states = ", ".join(dict.fromkeys(str(host.down) for host in hosts))
            remedies += [f"return {listed(host.name for host in hosts)} to service ({states})"] * bool(hosts)
        remedy = ", or ".join(remedies) or "no single change admits it: add nodes that have what it asks for"
        return Refusal(job.name, "no-fit", conflict.reason, conflict.names, remedy=remedy)

    def _over_quota(self, job: Job) -> Refusal | None:
        quota = next((each for each in self._problem.question.quotas if each.holder == job.team), None)
        if quota is None:
            return None
        occupancies = self._by_team[quota.holder]
        held = np.sum([(0, 0, 0), *((len(h.devices) * h.share, h.cpus, h.memory) for h in occupancies)], axis=0)
        for (field, unit), has, needs in zip(UNITS.items(), held.tolist(), resources_of(job.tasks), strict=True):
            limit = getattr(quota, field)
            if limit is not None and needs and has + needs > limit * (1 + 1e-9):
                names = tuple(dict.fromkeys(h.job for h in occupancies if getattr(h, field))) if needs <= limit else ()
                reason = f"it asks for {show(needs, unit)} of the {show(limit, unit)} `{field}`"
                reason += f" in the quota of `{job.team}`"
                reason += f", and {_names(names)} hold {show(has, unit)}" if names else ""
                remedy = f"raise that quota to {show(has + needs, unit)}"
                return Refusal(job.name, "over-quota", reason, (f"quota.{field}",), names[:_NAMES_KEPT], remedy)
        return None

    def _passed_over(self, job: Job) -> Refusal:
        required = self._problem.question.requirements
        limits = [each for each in required if each.relation == "<=" and each.metric not in ("moved", "domain_load")]
        if names := tuple(each.name for each in limits):
            reason = f"it fits in what is left, but the plan must keep {_names(names)}"
            return Refusal(job.name, "over-limit", reason, names, remedy="loosen that requirement")
        reason = "it fits in what is left, and the search stopped before it was placed"
        return Refusal(job.name, "not-reached", reason, remedy="allow more time")

    def _clear_of_rivals(self, job: Job, *, placed: bool) -> Bools | None:
        """The nodes on which no rival of the job runs, and if `placed`, none has been placed."""
        if not self._separated:
            return None
        if (job.team, placed) not in self._unblocked:
            clear = self._unblocked[job.team, placed] = np.ones(len(self._problem.hosts), bool)
            for (team, new), nodes in self._team_nodes.items():
                if new <= placed and are_rivals(self._problem.question, job.team, team):
                    clear[nodes] = False
        return self._unblocked[job.team, placed]

    def _kept_apart(self, job: Job, fit: JobFit) -> Refusal:
        question, rivals = self._problem.question, dict[int, list[Occupancy]]()
        for node in fit:
            present = (*self._running(node), *self._placed.get(node, ()))
            if own := [each for each in present if are_rivals(question, job.team, each.team)]:
                rivals[node] = own
        names = tuple(dict.fromkeys(each.job for own in rivals.values() for each in own))
        teams = {job.team, *(each.team for own in rivals.values() for each in own)}
        rules = [f"separate.{each.name}" for each in question.separate if job.team in each.teams]
        rules += ["isolate"] * (not teams.isdisjoint(question.isolate))
        nodes = listed(self._nodes.hosts[node].name for node in rivals)
        reason = f"it fits on {nodes}, but it must not share a node with {_names(names)}"
        named = tuple(name for name in names if name != _IN_USE)[:_NAMES_KEPT]
        return Refusal(job.name, "rival-tenant", reason, tuple(rules), named, "wait for that to end, or let them share")

    def _taken(self, job: Job, demand: Demand, fit: JobFit) -> Refusal:
        blockers, nodes = self._blockers(job, fit, self._before, self._placed)
        if self._admitted <= _MOST_HOLDERS:
            blockers, nodes = self._fewer(demand, blockers, self._newcomers) or (blockers, nodes)
        names = tuple(dict.fromkeys(each.job for each in blockers))
        top = max((each.priority or 0 for each in blockers), default=job.priority)
        rank = "of higher priority" if top > job.priority else "which the plan prefers"
        reason = f"the free capacity of {nodes} went to {_names(names)}, {rank}"
        remedy = (
            f"withdraw {'that job' if len(names) == 1 else 'those jobs'}, or give this one a `priority` above {top}"
        )
        return Refusal(job.name, "no-room", reason, (), names[:_NAMES_KEPT], remedy)

    def _busy(self, job: Job, demand: Demand, fit: JobFit) -> Refusal:
        everyone = {node: [*self._running(node), *self._placed.get(node, ())] for node in fit}
        blockers, nodes = self._blockers(job, fit, self._nodes.idle, everyone)
        blockers, nodes = self._fewer(demand, blockers, self._holders) or (blockers, nodes)
        names = tuple(dict.fromkeys(each.job for each in sorted(blockers, key=lambda each: each.priority is not None)))
        admitted = " or is admitted" * any(each.priority is not None for each in blockers)
        reason = f"what already runs{admitted} leaves too little free: {_names(names)} on {nodes}"
        named = tuple(name for name in names if name != _IN_USE)[:_NAMES_KEPT]
        return Refusal(job.name, "nodes-busy", reason, (), named, f"wait for that to end{self._end_of(blockers)}")

    def _end_of(self, blockers: Sequence[Occupancy]) -> str:
        """When the last of them ends, if that is known."""
        ends, at = [each.ends for each in blockers if each.ends is not None], self._problem.question.at or now()
        if not ends or len(ends) < len(blockers):
            return ""
        last = max(ends, key=lambda each: seconds_until(each, at))
        return f", by {written(last)}" if isinstance(last, datetime) else f", in {show(last, TIME)}"

    def _fewer(
        self, demand: Demand, blockers: Sequence[Occupancy], holders: Sequence[Holdings]
    ) -> tuple[list[Occupancy], str] | None:
        """The smallest set of jobs whose end would let it in, with its nodes, if one is smaller than `blockers`."""
        if self._separated or self._allowances or len(holders) > _MOST_HOLDERS:
            return None
        count = len({each.job for each in blockers})
        sets = (chosen for size in range(1, count) for chosen in combinations(holders, size))
        for chosen in islice(sets, min(_SETS_TRIED, self._sets_left)):
            self._sets_left -= 1
            held = [each for own in chosen for each in own]
            if fit := _less(self._after, held, -1).find(demand):
                nodes = {self._nodes.hosts[node].name for node, _ in held if node in fit}
                return [each for _, each in held], listed(sorted(nodes, key=in_natural_order))
        return None

    @cached_property
    def _newcomers(self) -> list[Holdings]:
        return _by_job(self._placed)

    @cached_property
    def _holders(self) -> list[Holdings]:
        return _by_job(self._tenants) + self._newcomers

    def _blockers(
        self, job: Job, fit: JobFit, tester: FitTester, occupancies: dict[int, list[Occupancy]]
    ) -> tuple[list[Occupancy], str]:
        """A minimal set of jobs whose end would let this one in, and the nodes that they are on."""
        blockers, nodes = list[Occupancy](), list[str]()
        for node, copies in fit.items():
            free, before = tester.free_on(node), len(blockers)
            by_job = defaultdict(list)
            for each in occupancies.get(node, ()):
                by_job[each.job].append(each)
            for own in sorted(by_job.values(), key=lambda own: (-(own[0].priority or 0), _size(own[0]))):
                left: NodeCapacity | None = (without := _without(free, own))
                for tasks, usable in copies:
                    left = left and left.less(tasks, usable)
                if left and not are_rivals(self._problem.question, job.team, own[0].team):
                    free = without
                else:
                    blockers += own
            nodes += [self._nodes.hosts[node].name] * (len(blockers) > before)
        return blockers, listed(sorted(nodes, key=in_natural_order))

    def _running(self, node: int) -> list[Occupancy]:
        """With the moves made, and one more for all that is in use and has no owner."""
        named, idle, tester = self._tenants[node], self._nodes.idle.free_on(node), self._before.free_on(node)
        rest = _without(idle, named)
        shares = ((at, one - other) for at, (one, other) in enumerate(zip(rest.devices, tester.devices, strict=True)))
        unnamed = [Occupancy(_IN_USE, (at,), share, 0, 0) for at, share in shares if share > 1e-9]
        counts = tuple(
            (name, x - tester.extended[name]) for name, x in rest.extended.items() if x > tester.extended[name]
        )
        unnamed.append(Occupancy(_IN_USE, (), 0, rest.cpus - tester.cpus, rest.memory - tester.memory, extended=counts))
        return [*named, *unnamed] if counts or has_unnamed_use(self._problem.hosts[node]) else list(named)

    @cached_property
    def _nodes(self) -> NodeTable:
        return NodeTable(self._problem.hosts, self._problem.host_sites, self._problem.scarce)

    @cached_property
    def _allowances(self) -> DomainAllowances | None:
        return DomainAllowances(self._problem, self._plan, self._nodes) if self._problem.limits_domains else None

    @cached_property
    def _team_nodes(self) -> dict[tuple[str | None, bool], list[int]]:
        """The nodes of each team's running jobs, and with True, of those that the plan places."""
        found: dict[tuple[str | None, bool], list[int]] = defaultdict(list)
        found[None, False] = [node for node, host in enumerate(self._problem.hosts) if has_unnamed_use(host)]
        for new, occupancies in ((False, self._tenants), (True, self._placed)):
            for node, each in ((node, each) for node, own in occupancies.items() for each in own):
                found[each.team, new].append(node)
        return found

    @cached_property
    def _whole(self) -> NodeTable | None:
        """With the nodes that are left out, last; if there are any."""
        out = [(host, site) for site in self._problem.sites for host in site.left_out]
        sites = [*self._problem.host_sites, *(site for _, site in out)]
        return (
            NodeTable([*self._problem.hosts, *(host for host, _ in out)], sites, self._problem.scarce) if out else None
        )

    @cached_property
    def _moved(self) -> list[tuple[int, Occupancy, int, Occupancy]]:
        """Each moved job's old node and occupancy, and its new ones."""
        moved = []
        for move in self._plan.moves:
            source, target = (self._problem.host_index[move.cluster, name] for name in (move.source, move.node))
            tenant = next(each for each in self._problem.hosts[source].running if each.name == move.job)
            old = self._occupancy(tenant)
            moved.append((source, old, target, old._replace(devices=move.devices)))
        return moved

    @cached_property
    def _tenants(self) -> dict[int, list[Occupancy]]:
        tenants = {at: list(map(self._occupancy, host.running)) for at, host in enumerate(self._problem.hosts)}
        for source, old, target, new in self._moved:
            tenants[source].remove(old)
            tenants[target].append(new)
        return tenants

    @cached_property
    def _placed(self) -> dict[int, list[Occupancy]]:
        jobs, placed = {job.name: job for job in self._problem.jobs}, defaultdict(list)
        for each in self._plan.placements:
            job = jobs[each.job]
            tasks = job.tasks[0] if len(job.tasks) == 1 else next(t for t in job.tasks if t.name == each.task)
            held = (each.devices, each.share, tasks.cpus, tasks.memory)
            occupancy = Occupancy(job.name, *held, job.priority, job.team, self._problem.scarce.taken_by(tasks))
            placed[self._problem.host_index[each.cluster, each.node]].append(occupancy)
        return placed

    @cached_property
    def _by_team(self) -> dict[str | None, list[Occupancy]]:
        occupancies = defaultdict(list)
        hosts = (host for site in self._problem.sites for host in site.all_hosts)
        for each in (tenant for host in hosts for tenant in host.running):
            occupancies[each.account].append(self._occupancy(each))
        for occupancy in (occupancy for own in self._placed.values() for occupancy in own):
            occupancies[occupancy.team].append(occupancy)
        return occupancies

    @cached_property
    def _before(self) -> FitTester:
        hosts, moved = self._problem.hosts, self._moved
        devices = np.array([free for host in hosts for free in host.free], np.float64)
        amounts = np.array([(host.free_cpus or 0, host.free_memory or 0) for host in hosts], np.float64).reshape(-1, 2)
        tester = FitTester(
            self._nodes, devices, amounts[:, 0], amounts[:, 1], self._nodes.extended(self._nodes.scarce.free)
        )
        vacated = _less(tester, ((node, old) for node, old, _, _ in moved), -1)
        return _less(vacated, ((node, new) for _, _, node, new in moved))

    @cached_property
    def _after(self) -> FitTester:
        return _less(self._before, ((node, each) for node, own in self._placed.items() for each in own))

    @cached_property
    def _placed_sizes(self) -> HolderSizes:
        return _sizes(self._placed)

    @cached_property
    def _held_sizes(self) -> HolderSizes:
        return _sizes(self._tenants, self._placed)

    @cached_property
    def _displacement_order(self) -> Floats:
        """By node, an order in which the jobs of the plan are best displaced: low priorities, and then few of them."""
        ranks = np.full((2, len(self._problem.hosts)), -np.inf)
        for node, own in self._placed.items():
            ranks[:, node] = len({each.job for each in own}), max(each.priority or 0 for each in own)
        return np.lexsort(ranks).argsort().astype(np.float64)

    @cached_property
    def _occupancy_order(self) -> Floats:
        """By node, how many jobs would have to end there. One on several nodes frees them all, and counts in parts."""
        jobs = np.array([has_unnamed_use(host) * _MOST_HOLDERS for host in self._problem.hosts], np.float64)
        for own in self._holders:
            nodes = list({node for node, _ in own})
            jobs[nodes] += 1 / len(nodes)
        return jobs + [1e-6 * (len(host.free) - sum(host.free)) for host in self._problem.hosts]

    def _occupancy(self, tenant: Tenant) -> Occupancy:
        held = (tenant.devices, tenant.share, tenant.cpus, tenant.memory)
        return Occupancy(tenant.name, *held, None, tenant.account, self._problem.scarce.taken_by(tenant), tenant.ends)


def _size(held: Occupancy) -> tuple[float, float, float]:
    return len(held.devices) * held.share, held.cpus, held.memory


def _sizes(*occupancies: Mapping[int, Sequence[Occupancy]]) -> HolderSizes:
    return HolderSizes((node, *_size(each)) for found in occupancies for node, own in found.items() for each in own)


def _by_job(occupancies: Mapping[int, Sequence[Occupancy]]) -> list[Holdings]:
    """Those of low priority first."""
    found = defaultdict(list)
    for node, each in ((node, each) for node, own in occupancies.items() for each in own):
        found[each.job].append((node, each))
    return sorted(found.values(), key=lambda own: own[0][1].priority or 0)


def _less(tester: FitTester, occupancies: Iterable[tuple[int, Occupancy]], times: int = 1) -> FitTester:
    """With `times` of -1, they are given back."""
    devices, cpus, memory = (each.tolist() for each in (tester.devices, tester.cpus, tester.memory))
    extended = {name: free.copy() for name, free in tester.extended.items()}
    for node, occupancy in occupancies:
        for index in occupancy.devices:
            devices[tester.nodes.first[node] + index] -= times * occupancy.share
        cpus[node] -= times * occupancy.cpus
        memory[node] -= times * occupancy.memory
        for name, count in occupancy.extended:
            extended[name][node] = max(0, extended[name][node] - times * count)
    return FitTester(tester.nodes, np.maximum(devices, 0.0), np.maximum(cpus, 0.0), np.maximum(memory, 0.0), extended)


def _without(free: NodeCapacity, occupancies: Sequence[Occupancy]) -> NodeCapacity:
    devices, extended = list(free.devices), dict(free.extended)
    for occupancy in occupancies:
        extended |= {name: max(0, extended[name] - count) for name, count in occupancy.extended}
        for index in occupancy.devices:
            devices[index] -= occupancy.share
    cpus, memory = free.cpus - sum(h.cpus for h in occupancies), free.memory - sum(h.memory for h in occupancies)
    return NodeCapacity(free.types, devices, max(0.0, cpus), max(0.0, memory), extended, free.scarce)


def _names(names: Sequence[str]) -> str:
    return first_few([name if name == _IN_USE else f"`{name}`" for name in names], _NAMES_SHOWN)
