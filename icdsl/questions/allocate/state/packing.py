"""A plan during the search: where each admitted job runs, and how good that is."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from icdsl.base.arrays import Bools, Floats
from icdsl.base.budget import Budget
from icdsl.questions.allocate.plan import Move, Placement, Plan
from icdsl.questions.allocate.state.domain_limits import DomainUsage
from icdsl.questions.allocate.state.free_capacity import Binding, FreeCapacity, Policy
from icdsl.questions.allocate.state.hardware import WHOLE, Request
from icdsl.questions.allocate.state.job_classes import JobClass, JobClasses, Mode

#: Sums that differ by less than this share are equal but for rounding.
ROUNDING = 1e-9
#: Nodes that are looked at in a unit of work, and what a scan costs before the first.
_SCANNED, _SCAN = 20_000, 8_500


class Allocation(NamedTuple):
    mode: Mode
    bindings: Sequence[Binding]


class Residents(defaultdict[int, dict[int, None]]):
    """The jobs on each node, in their order of arrival."""

    def __init__(self) -> None:
        super().__init__(dict)

    def add(self, job: int, bindings: Iterable[Binding | None]) -> None:
        for node, _ in filter(None, bindings):
            self[node][job] = None

    def remove(self, job: int, bindings: Iterable[Binding | None]) -> None:
        for node, _ in filter(None, bindings):
            self[node].pop(job, None)


class Packing:
    """It starts with no job admitted, and with each running job that may move where it runs."""

    def __init__(self, classes: JobClasses) -> None:
        self.classes, self.available = classes, FreeCapacity(classes)
        self.allocated: dict[int, Allocation] = {}
        self.gains: Floats = np.zeros(len(classes.caps))
        self.charges = [0.0] * len(classes.limits)
        self.cost, self.moved, self.preferred = 0.0, 0, 0
        self.usage = DomainUsage(classes.domains)
        #: Gangs for which there has been no capacity since any was last given back, each with its home if that matters.
        self._refused: set[tuple[int, int]] = set()
        running = enumerate(classes.movables, len(classes.problem.jobs))
        self.origins = {job: Binding(each.node, tuple(sorted(each.tenant.devices))) for job, each in running}
        for job, origin in self.origins.items():
            self.allocated[job] = Allocation(self.class_of(job).modes[0], [origin])

    def copy(self) -> Self:
        twin = copy(self)
        twin.available, twin.allocated, twin._refused = self.available.copy(), dict(self.allocated), set()
        twin.gains, twin.charges, twin.usage = self.gains.copy(), list(self.charges), self.usage.copy()
        return twin

    def with_classes(self, classes: JobClasses) -> Self:
        """A copy that places more jobs by these classes, which are its own but for what they exclude."""
        twin = self.copy()
        twin.classes = twin.available.classes = classes
        return twin

    def class_of(self, job: int) -> JobClass:
        return self.classes.all[self.classes.index_of[job]]

    def goal_of(self, job: int) -> int:
        return self.classes.all[self.classes.index_of[job]].goal

    def needs(self, job: int) -> Iterator[Request]:
        """Of each copy."""
        return iter(self.class_of(job).copies)

    def score(self) -> Floats:
        """Each goal, then the ties from the fewest moves on. The first that differs decides."""
        ties = (-self.moved, self.preferred, -self.usage.spanning, -self.usage.link_cost, -self.usage.away)
        return np.append(np.minimum(self.gains, self.classes.caps), ties)

    def waste(self) -> float:
        """What the question's `prefer` would lessen."""
        prefer = self.classes.problem.question.prefer
        if prefer == "even":
            return float(np.square(self.available.loads()).sum())
        if prefer == "balanced":
            return self.usage.imbalance()
        available = self.available
        return self.cost if prefer == "cheapest" else float(available.volume[available.in_use()].sum() / WHOLE)

    def beats(self, other: "Packing") -> bool:
        return compare(np.append(self.score(), -self.waste()), np.append(other.score(), -other.waste())) > 0

    def improves_on(self, other: "Packing") -> bool:
        """In the goals, and not in a tie-break alone."""
        goals = len(self.gains)
        return compare(self.score()[:goals], other.score()[:goals]) > 0

    @property
    def value(self) -> float:
        """Of all priorities together."""
        return math.fsum(alloc.mode.value for alloc in self.allocated.values())

    def allocate(self, job: int, alloc: Allocation) -> None:
        """Nothing is checked."""
        self.allocated[job] = alloc
        self._record(job, alloc, 1)

    def release(self, job: int) -> Allocation:
        alloc = self.allocated.pop(job)
        self._record(job, alloc, -1)
        self._refused.clear()
        return alloc

    def take(self, job: int, bindings: Sequence[Binding | None], times: int) -> None:
        """Only the capacity of the copies that are placed. With `times` of -1, it is given back."""
        for at, need in enumerate(self.class_of(job).copies):
            if binding := bindings[at]:
                self.available.take(need, binding, times)

    def _record(self, job: int, alloc: Allocation, times: int) -> None:
        self.take(job, alloc.bindings, times)
        if job in self.origins:
            self.moved += times * (alloc.bindings[0] != self.origins[job])
            return
        for goal, amount in alloc.mode.gains:
            self.gains[goal] += times * amount
        for limit, amount in alloc.mode.charges:
            self.charges[limit] += times * amount
        self.preferred += times * alloc.mode.preferred
        if self.classes.domains.active:
            cls = self.class_of(job)
            self.usage.record(cls.home, cls.has_traffic, zip(self.needs(job), alloc.bindings, strict=True), times)
        if self.classes.priced:
            self.cost += times * self._price(job, alloc.bindings)

    def _price(self, job: int, bindings: Sequence[Binding]) -> float:
        hardware = self.classes.hardware
        pairs = zip(self.needs(job), bindings, strict=True)
        held = ((hardware.type[node, devices[0]], len(devices), need) for need, (node, devices) in pairs if devices)
        return sum(float(hardware.prices[kind]) * count * need.share / WHOLE for kind, count, need in held)

    def within_limits(self, mode: Mode) -> bool:
        limits = self.classes.limits
        return not limits or all(
            self.charges[at] + amount <= limits[at] * (1 + ROUNDING) for at, amount in mode.charges
        )

    def accept(self, job: int, mode: Mode, bindings: Sequence[Binding]) -> bool:
        """Admit a job to these bindings, in the best mode that they make, if they are free and all limits allow it."""
        modes, zones = self.class_of(job).modes, self.classes.hardware.zones
        for better in () if mode is modes[0] else modes[: modes.index(mode)]:
            if better.type == mode.type and len({zones[better.within][binding.node] for binding in bindings}) == 1:
                mode = better
                break
        if not self.within_limits(mode):
            return False
        self.allocate(job, Allocation(mode, bindings))
        over = self.cost > self.classes.most_cost * (1 + ROUNDING) + 1e-15 or self.moved > self.classes.most_moves
        over = over or (self.classes.domains.limited and bool(np.any(self.usage.exceeded())))
        for node, _ in bindings:
            over = over or self.available.is_overcommitted(node)
        if over or self._meets_rival(job, bindings):
            self._record(job, self.allocated.pop(job), -1)
            return False
        return True

    def _meets_rival(self, job: int, bindings: Sequence[Binding]) -> bool:
        """Running jobs that stay where they are may share a node as they did."""
        if len((hardware := self.classes.hardware).team_ids) == 1:
            return False
        team_id = self.class_of(job).needs[0][0].team_id
        if not any(self.available.blocked[node, team_id] for node, _ in bindings):
            return False
        return bindings[0] != self.origins.get(job) or any(
            binding.node == bindings[0].node and binding != self.origins.get(other)
            for other, alloc in self.allocated.items()
            if hardware.rivals[team_id, self.class_of(other).needs[0][0].team_id]
            for binding in alloc.bindings
        )

    def admit(self, job: int, policy: Policy, modes: Iterable[Mode] | None = None, inside: Bools | None = None) -> bool:
        """Place a job greedily, in the first of its modes that finds capacity: anywhere, or on the nodes `inside`."""
        domains, cls = self.classes.domains, self.class_of(job)
        for mode in cls.modes if modes is None else modes:
            if (key := (mode.gang, cls.home * domains.limited)) not in self._refused and self.within_limits(mode):
                bound = domains.active and job not in self.origins
                allowance = self.usage.allowance(cls.home, policy == "balanced") if bound else None
                bindings = self.available.find(self.classes.gangs[mode.gang], policy, allowance, inside)
                if bindings and self.accept(job, mode, bindings):
                    return True
                if not bindings and inside is None:
                    self._refused.add(key)
        return False

    def spend(self, budget: Budget) -> None:
        """Spend the work that has been done since the last call."""
        work = self.available.scans * (self.classes.hardware.count + _SCAN) // _SCANNED
        if work:
            budget.spend(work)
            self.available.scans = 0

    def plan(self) -> Plan:
        """With no refusals yet."""
        problem, placements, moves = self.classes.problem, [], []
        for index, (_, bindings) in sorted(self.allocated.items()):
            places = [(problem.host_sites[node], problem.hosts[node].name, devices) for node, devices in bindings]
            if index not in self.origins:
                for (_, tasks, at), (site, node, devices) in zip(self.classes.copies_of(index), places, strict=True):
                    place = (problem.jobs[index].name, tasks.name, at, site.name, node, devices, float(tasks.share))
                    placements.append(Placement(*place, site.identifiers(node, devices), domain=site.domain))
            elif bindings[0] != self.origins[index]:
                movable, (site, node, devices) = self.classes.movables[index - len(problem.jobs)], places[0]
                moves.append(Move(movable.tenant.name, site.name, problem.hosts[movable.node].name, node, devices))
        return Plan(tuple(placements), (), tuple(moves))


def compare(one: Floats, other: Floats) -> int:
    """The sign of the first difference that is more than rounding.

    >>> compare(np.array([1, 0.1 + 0.2, 5]), np.array([1, 0.3, 7]))
    -1
    """
    differs = np.flatnonzero(np.abs(one - other) > ROUNDING * np.maximum(np.abs(one), np.abs(other)) + 1e-12)
    return int(np.sign(one[differs[0]] - other[differs[0]])) if len(differs) else 0
