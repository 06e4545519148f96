"""The constraints that all formulations share: which jobs run, in which mode and zone, and what items they need."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from icdsl.milp.linear import Model
from icdsl.questions.allocate.milp.lending_constraints import LendingConstraints, Slots
from icdsl.questions.allocate.state.free_capacity import Binding, FreeCapacity
from icdsl.questions.allocate.state.hardware import ANYWHERE
from icdsl.questions.allocate.state.job_classes import Mode
from icdsl.questions.allocate.state.packing import Allocation, Packing


class _Claim(NamedTuple):
    """A job of a class in one zone, with the slots that it has for each part of its gang."""

    cls: int
    mode: Mode
    gang: int
    zone: int
    parts: list[list[list[Binding]]]


class _SlotRequest(NamedTuple):
    home: int
    wanted: int
    slots: list[list[Binding]]

    def draw(self, pool: list[list[Binding]]) -> None:
        while pool and len(self.slots) < self.wanted:
            self.slots.append(pool.pop())


class Admission:
    """For the jobs of these classes that `base` has not admitted, and for running jobs that move.

    `available` is the most that they could have. With `optional`, the modes that only meet a preference are there too.
    Without `zoned`, each level counts as one zone, which relaxes the problem. `surrogates` replaces each gang.
    """

    def __init__(
        self,
        model: Model,
        base: Packing,
        available: FreeCapacity,
        job_classes: Iterable[int],
        *,
        surrogates: Sequence[int] | None = None,
        optional: bool = False,
        zoned: bool = True,
    ) -> None:
        self._model, self.base, self._classes = model, base, base.classes
        self._surrogates = surrogates or range(len(base.classes.gangs))
        #: For each level, the zone of each node: for gangs, and for the demand for items.
        self.gang_zones = {level: zones * zoned for level, zones in base.classes.hardware.zones.items()}
        self.zones = dict(self.gang_zones)
        #: The variables: jobs by class and mode, and gangs by their number and zone.
        self.admitted: dict[int, tuple[int, Mode]] = {}
        self.gangs: dict[int, dict[int, int]] = defaultdict(dict)
        #: The terms of each goal, and of the need for each item in each zone.
        self.goals: dict[int, dict[int, float]] = defaultdict(dict)
        self.demand: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)
        #: The most of each item that could be needed.
        self.wanted: dict[int, int] = defaultdict(int)
        self._waiting: dict[int, list[int]] = {}
        for cls in job_classes:
            self._one_mode_each(cls, optional)
        self._whole_gangs(available, zoned)
        self._limits()
        self.lending = LendingConstraints(model, base)
        domains = base.classes.domains
        if domains.limited or (domains.active and optional):
            blind = [level for level in self.zones if level == ANYWHERE or not zoned]
            self.zones |= dict.fromkeys(blind, domains.of_node)
            users = [(at, cls, self._surrogates[mode.gang]) for at, (cls, mode) in self.admitted.items()]
            self.lending.write(available, blind, users, self.gangs, self.demand, self.wanted)

    def _one_mode_each(self, number: int, optional: bool) -> None:
        cls, base = self._classes.all[number], self.base
        jobs = self._waiting[number] = [job for job in cls.jobs if job not in base.allocated or job in base.origins]
        terms = {}
        for at, mode in enumerate(cls.modes):
            if jobs and (optional or not mode.optional):
                variable = self._model.variable("moved" if cls.goal < 0 else "admitted", number, at, high=len(jobs))
                self.admitted[variable], terms[variable] = (number, mode), 1
                for goal, amount in mode.gains:
                    self.goals[goal][variable] = amount
        if len(terms) > 1:
            self._model.row("one_mode", number, terms=terms, high=len(jobs), why="a job is admitted at most once")

    def _whole_gangs(self, available: FreeCapacity, zoned: bool) -> None:
        users: dict[int, dict[int, float]] = defaultdict(dict)
        for variable, (_, mode) in self.admitted.items():
            users[self._surrogates[mode.gang]][variable] = -1
        for number, terms in users.items():
            gang = self._classes.gangs[number]
            jobs = sum(len(self._waiting[self.admitted[variable][0]]) for variable in terms)
            held = available.gang_capacity(gang)
            held = np.minimum(held if zoned else held.sum(keepdims=True), jobs)
            for zone in np.flatnonzero(held).tolist():
                variable = self.gangs[number][zone] = self._model.variable("gangs", number, zone, high=int(held[zone]))
                terms[variable] = 1
                for item, count in gang.parts:
                    self.demand[item, zone][variable] = self.demand[item, zone].get(variable, 0) + count
            for item, count in gang.parts:
                self.wanted[item] += count * min(jobs, int(held.sum()))
            where = "somewhere" if gang.level == ANYWHERE else f"within one {gang.level}"
            self._model.row("gang", number, terms=terms, low=0, high=0, why=f"all of a job's tasks run, {where}")

    def _limits(self) -> None:
        charged: dict[int, dict[int, float]] = defaultdict(dict)
        for variable, (_, mode) in self.admitted.items():
            for limit, amount in mode.charges:
                charged[limit][variable] = amount
        for limit, terms in charged.items():
            unit, left = max(terms.values()), max(0.0, self._classes.limits[limit] - self.base.charges[limit])
            scaled = {variable: amount / unit for variable, amount in terms.items()}
            self._model.row("limit", limit, terms=scaled, high=min(left / unit, 1e12), why="quotas and limits hold")
        if moves := self.moves():
            most = min(self._classes.most_moves, len(moves))
            self._model.row("moves", terms=dict.fromkeys(moves, 1), high=most, why="`moves` limits the moves")

    def moves(self) -> dict[int, int]:
        """The index of the movable job that each variable moves."""
        first = self._classes.queued
        return {variable: cls - first for variable, (cls, _) in self.admitted.items() if cls >= first}

    def claim(self, point: Sequence[float], slots: Slots) -> dict[int, Allocation]:
        """Assign the slots to the jobs that a solution admits, the largest gangs first so that theirs lie together."""
        classes, claims = self._classes, self._claims(point)
        requests: dict[tuple[int, int], list[_SlotRequest]] = defaultdict(list)
        for claim in claims:
            for (item, count), taken in zip(classes.gangs[claim.gang].parts, claim.parts, strict=True):
                requests[item, claim.zone].append(_SlotRequest(classes.all[claim.cls].home, count, taken))
        for (item, zone), own in requests.items():
            self._assign(item, own, self.lending.pools(item, point, slots) or {zone: slots.get((item, zone), [])})
        waiting, claimed = {cls: jobs[::-1] for cls, jobs in self._waiting.items()}, {}
        for claim in claims:
            bindings = [binding for part in claim.parts for slot in part for binding in slot]
            if len(bindings) == sum(count for _, count in classes.all[claim.cls].needs):
                claimed[waiting[claim.cls].pop()] = Allocation(claim.mode, bindings)
        return claimed

    def _claims(self, point: Sequence[float]) -> list[_Claim]:
        """A zone for each job that is admitted. Those that can have one at home choose first."""
        job_classes, domains = self._classes.all, self._classes.domains
        left: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for gang, zones in self.gangs.items():
            for zone, variable in zones.items():
                domain = int(domains.of_zone[self._classes.gangs[gang].level][zone])
                left[gang][domain] += [zone] * int(point[variable] + 1e-6)
        chosen = [pair for variable, pair in self.admitted.items() for _ in range(int(point[variable] + 1e-6))]
        chosen.sort(key=lambda pair: -job_classes[pair[0]].size[0])
        at_home = [left[self._surrogates[mode.gang]].get(job_classes[cls].home, []) for cls, mode in chosen]
        claims = []
        for (cls, mode), first in zip(chosen, [[zones.pop()] if zones else [] for zones in at_home], strict=True):
            gang = self._surrogates[mode.gang]
            if places := first or next((zones for zones in reversed(left[gang].values()) if zones), []):
                claims.append(_Claim(cls, mode, gang, places.pop(), [[] for _ in self._classes.gangs[gang].parts]))
        return claims

    def _assign(self, item: int, requests: list[_SlotRequest], pools: Mapping[int, list[list[Binding]]]) -> None:
        """`pools` has the slots in each domain, or in the one zone. Replicas are assigned round-robin."""
        if spread := self._classes.items[item].spread:
            zones = self._classes.hardware.zones[spread.level]
            slots = sorted((slot for pool in pools.values() for slot in pool), key=lambda slot: zones[slot[0].node])
            for at, request in enumerate(requests):
                request.slots.extend(slots[at :: len(requests)][: request.wanted])
            return
        for request in requests if len(pools) > 1 else ():
            request.draw(pools.get(request.home, []))
        for request in requests:
            for pool in reversed(list(pools.values())) if len(request.slots) < request.wanted else ():
                request.draw(pool)


def scaled(terms: Mapping[int, float]) -> tuple[dict[int, float], float]:
    """The terms over the largest of them, and that unit."""
    unit = max(map(abs, terms.values()), default=0) or 1.0
    return {variable: amount / unit for variable, amount in terms.items()}, unit
