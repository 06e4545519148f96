"""Aggregation: jobs reduced to what the optimizer must tell apart, so that thousands of them become a few classes.

Identical jobs are one *class*. A class runs in one of its *modes*: on a type of device, within a level. A mode needs
a *gang*, which is so many of each *item* within one *zone* of that level. An item is what goes on one node.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.questions.allocate.problem import ADDITIVE, Problem, can_host, devices_of, resources_of
from icdsl.questions.allocate.requests import accepts, is_eligible, selection
from icdsl.questions.allocate.state.domain_limits import NO_HOME, DomainLimits
from icdsl.questions.allocate.state.hardware import ANYWHERE, NO_TEAM, UNLIMITED, WHOLE, Counts, Hardware, Request
from icdsl.spec import Job
from icdsl.spec.hosts import Tenant
from icdsl.spec.job import SCOPES, Tasks
from icdsl.spec.selectors import UNIQUE

T = TypeVar("T")
_RESOURCES = ("devices", "cpus", "memory")
_LEVELS = (*SCOPES, ANYWHERE)
#: With more items than this, the linear programs work on rounded ones.
_MOST_ITEMS = 600
#: The sizes of node that rounding tells apart, besides the largest.
_NODE_SIZES = 4
_LOOSE: dict[str, Any] = {"level": ANYWHERE, "team_id": NO_TEAM, "spread": None}

#: Amounts, by the index of a goal or a limit.
Amounts = tuple[tuple[int, float], ...]


class TaskCopies(NamedTuple):
    """Copies of one task. Each takes `share` of so many `devices`, all of one of the `types`."""

    copies: int
    devices: int
    share: int
    types: tuple[int, ...]


class Spread(NamedTuple):
    """At most so many of one job's copies lie in each zone of a level."""

    level: str
    most: int
    #: It differs for each group of tasks of each gang, so that the item serves that one alone.
    tag: int


class Item(NamedTuple):
    """One copy of a task or, for a job within a node, all its copies."""

    cpus: int
    memory: int
    pieces: tuple[TaskCopies, ...]
    #: An index into `JobClasses.masks`: the nodes that may take it.
    mask: int
    level: str
    #: If no two groups of tasks may share an item: its job, and the first of that job's groups that it holds.
    owner: tuple[int, int] | None = None
    team_id: int = 0
    spread: Spread | None = None
    #: Among domains, whether it is a running job, which takes nothing more from its domain when it moves.
    running: bool = False
    extended: Counts = ()

    @property
    def size(self) -> tuple[int, int, int]:
        return sum(each.copies * each.devices * each.share for each in self.pieces), self.cpus, self.memory


class Gang(NamedTuple):
    level: str
    #: An item and its count, for each group of tasks.
    parts: tuple[tuple[int, int], ...]


class Mode(NamedTuple):
    gang: int
    #: The one type of device that it runs on, if that matters.
    type: int | None
    within: str
    value: float
    gains: Amounts
    charges: Amounts
    #: Whether it meets the job's `prefer_within`, and whether a looser mode has as much value.
    preferred: bool
    optional: bool
    #: Whether the job may then lie in several domains.
    spans: bool = False

    @property
    def total_gain(self) -> float:
        """Of two modes of one job, that with less gives less to some goal: its value, or a `require` on `value`."""
        return sum(amount for _, amount in self.gains)

    @property
    def quality(self) -> tuple[float, bool, bool]:
        return self.value, self.preferred, not self.spans


@dataclass
class JobClass:
    """`modes` has the best first. `needs` has one entry for each group of tasks, with its count."""

    goal: int
    modes: tuple[Mode, ...]
    needs: tuple[tuple[Request, int], ...]
    size: tuple[int, int, int]
    jobs: list[int] = field(default_factory=list)
    #: The number of its own domain, and whether it has traffic that links between domains would carry.
    home: int = NO_HOME
    has_traffic: bool = False

    @cached_property
    def copies(self) -> list[Request]:
        """What each needs."""
        return [need for need, count in self.needs for _ in range(count)]


class MovableJob(NamedTuple):
    """A running job that may move. It is the job `len(problem.jobs) + index`, and of a class with no value."""

    node: int
    tenant: Tenant
    item: int


class JobClasses:
    """The *goals* are met in order: each `require ... >=`, up to its value, and then each priority's value.

    With `distinct`, no two jobs share a class, and no two groups of tasks an item.
    """

    def __init__(self, problem: Problem, *, distinct: bool = False) -> None:
        self.problem, self.hardware = problem, Hardware(problem)
        self.domains = DomainLimits(problem, self.hardware)
        self.masks: list[Bools] = []
        self._sizes: dict[Gang, Floats] = {}
        self._tags: dict[Hashable, int] = {}
        self._masks: dict[Hashable, int] = {}
        self._items: dict[Item, int] = {}
        self._gangs: dict[Gang, int] = {}
        required = problem.question.requirements
        self.floors = [each for each in required if each.relation == ">=" and each.metric in ADDITIVE]
        self.priorities = sorted({job.priority for job in problem.jobs}, reverse=True)
        tiers = {*map(self._tier, problem.jobs), *((-priority, False) for priority in self.priorities)}
        self._goal = {tier: at for at, tier in enumerate(sorted(tiers), len(self.floors))}
        #: The goal that is each priority's value.
        self.value_goals = [self._goal[-priority, False] for priority in self.priorities]
        #: The most of each goal that counts.
        self.caps = np.array([each.value for each in self.floors] + [math.inf] * len(tiers))
        limits = self._limits()
        self._limit = {key: at for at, key in enumerate(limits)}
        self.limits = list(limits.values())
        self.most_cost = max(0.0, problem.upper_limit("cost", math.inf))
        self.most_moves = problem.most_moves
        self.priced = self.most_cost < math.inf or problem.question.prefer == "cheapest"

        self.all: list[JobClass] = []
        self.index_of: list[int] = []
        known, known_shapes, shapes = dict[Hashable, int](), dict[Hashable, int](), dict[int, int]()
        limited = {team for team, _ in limits}
        for index, job in enumerate(problem.jobs):
            team = job.team if job.team in limited or self.hardware.team_id(job.team) else None
            places = (job.within, self._preferred(job), job.partition, id(problem.speeds[index]), self._ties(job))
            terms = (job.value, job.priority, team, job.name in problem.barriers)
            if id(job.tasks) not in shapes:
                shapes[id(job.tasks)] = _number(known_shapes, tuple(map(_key, job.tasks)))
            key = index if distinct else (shapes[id(job.tasks)], terms, places)
            if (cls := _number(known, key)) == len(self.all):
                self.all.append(self._job_class(index, index if distinct else None))
            self.all[cls].jobs.append(index)
            self.index_of.append(cls)
        #: The classes from here on are those of running jobs.
        self.queued = len(self.all)
        self.movables = [self._movable(*each) for each in self.hardware.movable()] if self.most_moves else []
        self.is_rounded = len(self._items) > _MOST_ITEMS
        #: For each gang, one that is no smaller and one that is no larger, of which there are few.
        self.larger, self.smaller = self._rounded()
        self.items, self.gangs = list(self._items), list(self._gangs)

    @cached_property
    def loosened(self) -> list[int]:
        """For each gang, its `smaller` one with no level, rivals or spread, so that many items become one."""
        loose = {}
        for number in dict.fromkeys(self.smaller):
            items = ((self.items[item]._replace(**_LOOSE), count) for item, count in self.gangs[number].parts)
            gang = Gang(ANYWHERE, tuple((_number(self._items, item), count) for item, count in items))
            loose[number] = _number(self._gangs, gang)
        self.items[:], self.gangs[:] = self._items, self._gangs
        return [loose[number] for number in self.smaller]

    def _rounded(self) -> tuple[list[int], list[int]]:
        """Items that differ only a little in cores and memory count as the most of each, or as the least."""
        items, gangs = list(self._items), list(self._gangs)
        if not self.is_rounded:
            return list(range(len(gangs))), list(range(len(gangs)))
        # No item may round down to a size that fits a common size of node which the item itself does not.
        cores, bytes_ = _common(self.hardware.cores), _common(self.hardware.bytes)
        fits = [(bisect_left(cores, item.cpus), bisect_left(bytes_, item.memory)) for item in items]
        for steps in (32, 16, 8, 4, 2, 1):
            buckets: dict[Hashable, list[int]] = defaultdict(list)
            for at, item in enumerate(items):
                sizes = (int(steps * math.log2(size + 1)) for size in (item.cpus, item.memory))
                buckets[*sizes, fits[at], *item[2:]].append(at)
            if len(buckets) <= _MOST_ITEMS // 2:
                break

        def by(pick: Callable[[Iterator[int]], int]) -> list[int]:
            stands_for: dict[int, int] = {}
            for members in buckets.values():
                cpus, memory = pick(items[at].cpus for at in members), pick(items[at].memory for at in members)
                item = items[members[0]]._replace(cpus=cpus, memory=memory)
                stands_for |= dict.fromkeys(members, _number(self._items, item))
            coarse = (Gang(level, tuple((stands_for[item], count) for item, count in parts)) for level, parts in gangs)
            return [_number(self._gangs, gang) for gang in coarse]

        return by(max), by(min)

    def _ties(self, job: Job) -> tuple[int, bool, frozenset[str] | None]:
        """A job's home, whether its traffic matters, and the domains that it must stay in."""
        has_traffic = self.domains.active and bool(job.model or job.traffic)
        return self.domains.home(job), has_traffic, self.problem.domains_of(job)

    def of(self, job: int) -> JobClass:
        return self.all[self.index_of[job]]

    def copies_of(self, job: int) -> Iterator[tuple[int, Tasks, int]]:
        """Each copy, in the order of its bindings: the index of its group of tasks, that group, and its number."""
        return ((at, tasks, n) for at, tasks in enumerate(self.problem.jobs[job].tasks) for n in range(tasks.count))

    def size(self, gang: Gang) -> Floats:
        """Its devices, cores and memory."""
        if gang not in self._sizes:
            parts = np.array([(count, *self.items[at].size) for at, count in gang.parts], float)
            self._sizes[gang] = parts[:, 0] @ parts[:, 1:]
        return self._sizes[gang]

    def is_spread(self, cls: JobClass) -> bool:
        """Whether its copies must lie apart, from one another or from other jobs'."""
        items = (self.items[item] for mode in cls.modes for item, _ in self.gangs[mode.gang].parts)
        return any(item.spread or any(name.startswith(UNIQUE) for name, _ in item.extended) for item in items)

    def _tier(self, job: Job) -> tuple[int, bool]:
        """A priority's jobs of no value count by number, as a goal of its own, so that no lower one displaces them."""
        return -job.priority, job.priority > self.priorities[-1] and not self.problem.full_value(job)

    def _limits(self) -> dict[tuple[str | None, str], float]:
        """What is left of each team's quota, and each `require ... <=` under no team."""
        held: dict[tuple[str | None, str], float] = defaultdict(float)
        sites = self.problem.sites if self.problem.question.quotas else ()
        for tenant in (each for site in sites for host in site.all_hosts for each in host.running):
            held[tenant.account, "devices"] += len(tenant.devices) * tenant.share
            held[tenant.account, "cpus"] += tenant.cpus
            held[tenant.account, "memory"] += tenant.memory
        limits: dict[tuple[str | None, str], float] = {}
        for quota in self.problem.question.quotas:
            for resource in _RESOURCES:
                if (most := getattr(quota, resource)) is not None:
                    limits[quota.holder, resource] = max(0.0, most - held[quota.holder, resource])
        for each in self.problem.question.requirements:
            if each.relation == "<=" and each.metric in (*ADDITIVE, "spanning"):
                limits[None, each.metric] = max(0.0, min(each.value, limits.get((None, each.metric), math.inf)))
        return limits

    def _job_class(self, index: int, owner: int | None) -> JobClass:
        job = self.problem.jobs[index]
        needs = tuple((self.hardware.request(each, job.team), each.count) for each in job.tasks)
        cpus, memory = sum(x.cpus * count for x, count in needs), sum(x.memory * count for x, count in needs)
        modes = () if job.name in self.problem.barriers else self._modes(index, owner)
        ranked = sorted(modes, key=lambda x: (-x[1].value, -x[0], not x[1].preferred, x[1].spans))
        size = (round(devices_of(job) * WHOLE), cpus, memory)
        return JobClass(self._goal[self._tier(job)], tuple(x for _, x in ranked), needs, size, [], *self._ties(job)[:2])

    def _preferred(self, job: Job) -> str | None:
        """A job with traffic prefers one rack, unless it speaks of leaves or pods."""
        talks = self.hardware.has_racks and (job.model or job.traffic) and job.within not in ("leaf", "pod")
        return job.prefer_within or ("rack" if talks else None)

    def _modes(self, index: int, owner: int | None) -> Iterator[tuple[float, Mode]]:
        """Each mode with the job's value in it."""
        job, relative_speeds = self.problem.jobs[index], self.problem.relative_speeds(index)
        options: list[tuple[int | None, float, float]] = [(None, 1.0, 1.0)]
        if relative_speeds is not None:
            options = [(self.hardware.types.index(at), x.together, x.apart) for at, x in relative_speeds.items()]
        alone = sum(tasks.count for tasks in job.tasks) == 1
        required = _LEVELS.index("node" if alone else job.within or ANYWHERE)
        preferred = min(required, _LEVELS.index(wish)) if (wish := self._preferred(job)) else -1
        domain_level = _LEVELS.index("domain" if self.domains.active and self.domains.count > 1 else ANYWHERE)
        tightest = max((_LEVELS.index(tasks.apart) + 1 for tasks in job.tasks if tasks.apart), default=0)
        for device, together, apart in options:
            loosest = required if apart else 0
            levels = {loosest, preferred, domain_level, 0 if together > apart else loosest}
            for level in sorted(level for level in levels if tightest <= level <= loosest):
                value = job.value * (apart if level else together)
                spans = level > domain_level
                amounts = {"value": value, "devices": devices_of(job), "admitted": 1.0, "spanning": float(spans)}
                gain = amounts[self.problem.question.maximize]
                floors = tuple((at, amounts[each.metric]) for at, each in enumerate(self.floors))
                counts = "value" in (self.problem.question.maximize, *(each.metric for each in self.floors))
                optional = level < loosest and not (counts and level == 0 and together > apart)
                optional &= level != domain_level or (None, "spanning") not in self._limit
                gang = self._gang(job, device, _LEVELS[level], owner)
                gains = (*floors, (self._goal[self._tier(job)], 1.0 if self._tier(job)[1] else gain))
                traits = (level <= preferred, optional, spans)
                yield value, Mode(gang, device, _LEVELS[level], gain, gains, self._charges(job, amounts), *traits)

    def _charges(self, job: Job, amounts: dict[str, float]) -> Amounts:
        drawn: dict[tuple[str | None, str], float] = {(None, metric): amount for metric, amount in amounts.items()}
        if job.team:
            drawn |= zip(((job.team, name) for name in _RESOURCES), resources_of(job.tasks), strict=True)
        return tuple((self._limit[key], amount) for key, amount in drawn.items() if key in self._limit and amount)

    def _gang(self, job: Job, device: int | None, within: str, owner: int | None) -> int:
        level = within if within != "node" and self.hardware.zones[within].any() else ANYWHERE
        owners = [None if owner is None else (owner, at) for at in range(len(job.tasks))]
        items = [self._item(job, tasks, device, level, own) for tasks, own in zip(job.tasks, owners, strict=True)]
        counts = [tasks.count for tasks in job.tasks]
        if within == "node" and sum(counts) > 1:
            pairs = list(zip(items, counts, strict=True))
            cpus = min(UNLIMITED, sum(item.cpus * count for item, count in pairs))
            memory = min(UNLIMITED, sum(item.memory * count for item, count in pairs))
            pieces = tuple(item.pieces[0]._replace(copies=count) for item, count in pairs)
            mask = self._mask(np.logical_and.reduce([self.masks[item.mask] for item in items]))
            extended = sum((Counter({k: x * count for k, x in item.extended}) for item, count in pairs), Counter[str]())
            joined = Item(cpus, memory, pieces, mask, level, items[0].owner, items[0].team_id)
            items, counts = [joined._replace(extended=tuple((k, min(x, UNLIMITED)) for k, x in extended.items()))], [1]
        whole = (*items, *counts, *((tasks.apart, tasks.max_together) for tasks in job.tasks), self.domains.home(job))
        for at, tasks in enumerate(job.tasks):
            if tasks.apart:
                tag = _number(self._tags, (whole, at))
                items[at] = items[at]._replace(spread=Spread(tasks.apart, tasks.max_together, tag))
        numbers = (_number(self._items, item) for item in items)
        return _number(self._gangs, Gang(level, tuple(zip(numbers, counts, strict=True))))

    def _item(self, job: Job, tasks: Tasks, device: int | None, level: str, owner: tuple[int, int] | None) -> Item:
        domains = self.problem.domains_of(job)
        devices = (tasks.kinds, tasks.types, tasks.resource, bool(tasks.device_count))
        key = (devices, tasks.tolerations, selection(tasks), job.partition, domains)
        if key not in self._masks:
            nodes = self.hardware.where(lambda site, host: is_eligible(host, job, tasks))
            inside = self.hardware.where(lambda site, host: domains is None or site.domain in domains)
            self._masks[key] = self._mask(nodes & inside & self.hardware.selected(tasks))
        types = [at for at, each in enumerate(self.hardware.types) if device in (None, at) and accepts(tasks, each)]
        need = self.hardware.request(tasks, job.team)
        piece = TaskCopies(1, tasks.device_count, need.share, tuple(types) if tasks.device_count else ())
        return Item(
            need.cpus, need.memory, (piece,), self._masks[key], level, owner, need.team_id, extended=need.extended
        )

    def _mask(self, nodes: Bools) -> int:
        if (number := self._masks.setdefault(nodes.tobytes(), len(self.masks))) == len(self.masks):
            self.masks.append(nodes)
        return number

    def _movable(self, node: int, tenant: Tenant) -> MovableJob:
        source, home = self.problem.hosts[node], self.problem.host_sites[node]
        if (key := (home.name, source.taints, source.partitions)) not in self._masks:
            self._masks[key] = self._mask(self.hardware.where(lambda site, to: site is home and can_host(source, to)))
        need = self.hardware.request(tenant, tenant.account)
        types = tuple(int(self.hardware.type[node, at]) for at in tenant.devices[:1])
        pieces, mask = (TaskCopies(1, len(tenant.devices), need.share, types),), self._masks[key]
        shape = Item(need.cpus, need.memory, pieces, mask, ANYWHERE, team_id=need.team_id, running=self.domains.active)
        item = _number(self._items, shape._replace(extended=need.extended))
        gang = _number(self._gangs, Gang(ANYWHERE, ((item, 1),)))
        mode = Mode(gang, None, "node", 0.0, (), (), False, False)
        self.all.append(JobClass(-1, (mode,), ((need, 1),), shape.size, [len(self.index_of)]))
        self.index_of.append(len(self.all) - 1)
        return MovableJob(node, tenant, item)


def _key(tasks: Tasks) -> Hashable:
    """All of a group of tasks that bears on where it can run."""
    sizes = (tasks.count, tasks.devices, tasks.share, tasks.cpus, tasks.memory)
    nodes = (tasks.kinds, tasks.types, tasks.resource, tasks.tolerations, selection(tasks))
    return sizes, nodes, tasks.apart, tasks.max_together, tasks.exclusive, tasks.extended


def _common(sizes: Ints) -> list[int]:
    """Those that most nodes have, and the largest, in order."""
    counts = Counter(sizes.tolist())
    return sorted({max(counts, default=0), *(size for size, _ in counts.most_common(_NODE_SIZES))})


def _number(known: dict[T, int], key: T) -> int:
    """In order of first appearance."""
    return known.setdefault(key, len(known))
