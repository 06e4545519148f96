"""The cheapest fleet that the simulator of requests accepts at a rate, by best-first search.

Each kind of replica is sized by itself: a bisection finds the fewest that keep the limits, with the other role made
ideal. That gives the rate that one may be sent, with the headroom that this traffic needs. Kinds are sized a step at
a time, and only while they could still be the cheapest. The MILP turns those rates into a mix, which is placed and
simulated whole. If that misses a limit, the role at fault is sent less, and the MILP is solved again.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from icdsl.base.arrays import Bools, Floats
from icdsl.cost.serving.replica import Role
from icdsl.questions.serve.engines import transfer_refusals
from icdsl.questions.serve.problem import MetricLimits, Problem
from icdsl.questions.serve.search.candidates import PricedReplica, PriceTable, ReplicaType
from icdsl.questions.serve.search.comparison import swept
from icdsl.questions.serve.search.compatible import CompatibleReplicas
from icdsl.questions.serve.search.corrections import PlacedMix, simulated_mix
from icdsl.questions.serve.search.mixes import TIE, MixSearch
from icdsl.questions.serve.space import OPEN_CONCURRENCY, choices, pins_of
from icdsl.questions.serve.traffic.arrivals import stretch_of
from icdsl.questions.serve.traffic.latencies import MOST_GROWTH, latencies_of
from icdsl.questions.serve.traffic.servers import grid_of, server_of
from icdsl.sim.requests.inputs import Grid, Server, StepTimes
from icdsl.spec import Serve

#: For each way to serve: the choices of kinds that get a MILP, and the plans of one choice that are simulated.
_MOST_CHOICES, _MOST_SIMULATED = 24, 8
#: A kind is sized on a part of the fleet that has no more requests in flight, replicas and ranks than these.
_MOST_IN_FLIGHT, _MOST_REPLICAS, _FEWEST_RANKS = 2700, 128, 4
#: A pool that only adds to another's replicas is sized as if it were alone, up to this many times the cluster.
_SLOWER_POOL = 8
#: The work that simulating so many requests stands for.
_REQUESTS_A_WORK = 200


@dataclass(eq=False)
class Sizing:
    """The bisection for one kind of replica. Counts below `least` miss a limit, and `enough` keeps them all."""

    candidate: PricedReplica
    least: int
    most: int
    enough: int | None = None
    stride: int = 1
    misses: int = 0
    #: The latencies of `most` replicas, if those were simulated.
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return self.least <= self.most and self.least != self.enough

    @property
    def next_count(self) -> int:
        """Small counts come first, in growing strides. After two misses, all devices show whether any count will do."""
        if self.enough is None and self.misses == 2:
            return self.most
        return min(self.least + self.stride - 1, self.most if self.enough is None else (self.least + self.enough) // 2)

    def record(self, count: int, accepted: bool) -> None:
        if accepted:
            self.enough = count
        else:
            self.least, self.stride, self.misses = count + 1, 2 * self.stride, self.misses + 1


@dataclass(eq=False)
class FleetSearch:
    """Its problem has a rate, and `limits` are in terms that the MILP takes."""

    search: MixSearch
    limits: MetricLimits
    exact: bool = False
    #: The servers of the kinds that were sized, which no rate changes.
    servers: dict[PricedReplica, Server] = field(default_factory=dict)
    #: Every plan that was simulated.
    simulated: list[PlacedMix] = field(default_factory=list)
    #: Whether it gave up on some fleet before that ran out of devices.
    gave_up: bool = False
    _sizings: dict[Role, list[Sizing]] = field(default_factory=dict)

    @property
    def problem(self) -> Problem:
        return self.search.problem

    @cached_property
    def tokens(self) -> float:
        """The demand, in output tokens a second."""
        assert self.problem.demand.rate
        return self.problem.demand.rate * self.problem.demand.output

    def cheapest(self, disaggregated: bool, pipelined: bool, below: float = math.inf) -> PlacedMix | None:
        """The best plan that is accepted and has a value below that, among those with a pipeline or those without."""
        roles = [self.sizings(role) for role in (("prefill", "decode") if disaggregated else ("both",))]
        return self._cheapest_of(roles, self._allowed(roles, pipelined), pipelined, below)

    def baseline(self) -> PlacedMix | None:
        """The best of the small splits, repeated."""
        sizings = self.sizings("both")
        tried = swept([ReplicaType(each.candidate.pool, each.candidate.layout) for each in sizings])
        pipelined = all(each.candidate.layout.pipeline > 1 for each in sizings)
        return self._cheapest_of([sizings], tried, pipelined, math.inf)

    def _cheapest_of(
        self, roles: Sequence[Sequence[Sizing]], untried: Bools, pipelined: bool, below: float
    ) -> PlacedMix | None:
        goal, best = self.problem.goal, None
        below = min(below, self.limits.most(goal) / Serve.METRICS[goal].unit * (1 + 4 * TIE))
        for _ in range(_MOST_CHOICES):
            if not (places := self._next_choice(roles, untried, below, self._devices)):
                break
            untried[places] = False
            chosen = [own[place] for own, place in zip(roles, places, strict=True)]
            # Where one pool is too small, the others may add replicas of their best kinds.
            for kinds in dict.fromkeys((tuple(chosen), self._with_other_pools(chosen, roles, pipelined))):
                if placed := self._settled(kinds, below):
                    best, below = placed, placed.value
        else:
            self.gave_up = True
        return best

    def sizings(self, role: Role) -> list[Sizing]:
        if role not in self._sizings:
            self._sizings[role] = list(self._unsized(getattr(self.search.tables, role)))
        return self._sizings[role]

    def _unsized(self, table: PriceTable) -> Iterator[Sizing]:
        """Each kind at its highest rate, or at each concurrency that is listed. No fewer replicas carry the demand."""
        question, role, rates = self.problem.question, table.role, table.rows["rate"]
        allowed = table.rows["peak_memory"] <= self.limits.most("peak_memory")
        counts = choices((role == "prefill" and question.prefill and question.prefill.replicas) or None)
        counts = counts or choices(question.replicas)
        for number, kind in enumerate(table.kinds):
            own = np.flatnonzero(allowed & (table.kind == number))
            if not len(own):
                continue
            listed = pins_of(question, role).concurrency
            rows = own if listed and role != "prefill" else own[[rates[own].argmax()]]
            for candidate in map(table.candidate, rows.tolist()):
                if role == "prefill":
                    fitting = min(self.search.tables.replica(role, kind).max_requests, OPEN_CONCURRENCY)
                    bounded = listed or "peak_memory" in self.limits.high
                    concurrency = candidate.concurrency if bounded else max(fitting, candidate.concurrency)
                    candidate = replace(candidate, concurrency=concurrency, load=0)
                least = math.ceil(self.tokens / candidate.rate * (1 - TIE))
                most = int(min(self._devices // kind.layout.devices, max(counts, default=math.inf)))
                most *= _SLOWER_POOL if len(self.problem.services) > 1 else 1
                least = max(least, min(counts, default=1) if role == "both" else 1)
                yield Sizing(candidate, least, most, stride=1 + least // 8)

    def _allowed(self, roles: Sequence[Sequence[Sizing]], pipelined: bool) -> Bools:
        """[kind of each role]: the choices that the engine can launch."""
        layouts = [[each.candidate.layout for each in own] for own in roles]
        staged = _outer([np.array([each.pipeline > 1 for each in own], float) for own in layouts]) > 0
        allowed = staged == pipelined
        if len(roles) > 1:
            refused = [any(transfer_refusals(self.problem.rules, one, to)) for one in layouts[0] for to in layouts[1]]
            allowed &= ~np.array(refused, bool).reshape(allowed.shape)
        return np.asarray(allowed)

    def _next_choice(
        self, roles: Sequence[Sequence[Sizing]], untried: Bools, below: float, most: float
    ) -> tuple[int, ...]:
        """The cheapest kinds that are left, sized. Empty if none could have a value below that on `most` devices."""
        while untried.any() and not self.search.budget.stopped:
            values = _outer([np.array([self._value(each) for each in own], float) for own in roles])
            sizes = _outer([np.array([each.least * each.candidate.layout.devices for each in own]) for own in roles])
            values[~untried | (sizes > most)] = math.inf
            places = tuple(map(int, np.unravel_index(values.argmin(), values.shape)))
            if values[places] >= below * (1 - TIE):
                return ()
            unsized = [own[place] for own, place in zip(roles, places, strict=True) if own[place].is_open]
            if not unsized:
                return places
            # Beside a plan that is known, one run of the most replicas that could beat it rules most kinds out.
            sizing, spare = unsized[0], below - values[places]
            if sizing.enough is None and spare < math.inf:
                self._probe(sizing, min(sizing.least + int(spare / self.search.expense(sizing.candidate)), sizing.most))
            else:
                self._probe(sizing, sizing.next_count)
        self.gave_up |= bool(untried.any())
        return ()

    def _value(self, sizing: Sizing) -> float:
        return sizing.least * self.search.expense(sizing.candidate) if sizing.least <= sizing.most else math.inf

    def _with_other_pools(
        self, chosen: Sequence[Sizing], roles: Sequence[Sequence[Sizing]], pipelined: bool
    ) -> tuple[Sizing, ...]:
        kinds, home = list(chosen), {each.candidate.pool for each in chosen}
        wanted = sum(each.least * each.candidate.layout.devices for each in chosen)
        for pool in self.problem.services if wanted > min(each.devices for each in home) else ():
            for own in roles:
                role, rules = own[0].candidate.role, self.problem.rules
                if any(each.candidate.pool is pool and each.candidate.role == role for each in kinds):
                    continue
                others = [each.candidate.layout for each in kinds if each.candidate.role != role]
                layouts = [each.candidate.layout for each in own]
                pairs = [[(one, to)[:: 1 if role == "prefill" else -1] for to in others] for one in layouts]
                allowed = [
                    each.candidate.pool is pool
                    and (pipelined or layout.pipeline == 1)
                    and not any(any(transfer_refusals(rules, *pair)) for pair in its)
                    for each, layout, its in zip(own, layouts, pairs, strict=True)
                ]
                kinds += [own[place] for place in self._next_choice([own], np.array(allowed), math.inf, math.inf)]
        return tuple(kinds)

    def _settled(self, kinds: Sequence[Sizing], below: float) -> PlacedMix | None:
        """The MILP's mix of these kinds, with as much more headroom as the whole plan needs."""
        search, rates = (
            self.search,
            {each.candidate: min(self.tokens / each.least, each.candidate.rate) for each in kinds},
        )
        misses: list[tuple[str, float]] = []
        for attempt in range(_MOST_SIMULATED):
            candidates = tuple(replace(each, rate=rate * (1 + TIE)) for each, rate in rates.items())
            found = search.best_of([CompatibleReplicas(candidates[0].role != "both", candidates)], self.limits)
            if not found.mix or found.value >= below * (1 - TIE):
                return None
            mix = search.tie_broken(found.mix, self.limits)
            placed = simulated_mix(search, mix, self.limits, self.exact, self.simulated)
            self.simulated += [placed] * all(each.plan != placed.plan for each in self.simulated)
            if not placed.excess:
                return placed
            stalled = [name == placed.missed and excess <= placed.excess for name, excess in misses[-2:]] == [True] * 2
            if search.budget.interrupted or stalled:
                break
            misses.append((placed.missed, placed.excess))
            # One more replica at first, and then more and more.
            for role in _at_fault(placed):
                share = self.tokens / mix.capacity(role) / (1.001 + 0.01 * attempt**2)
                rates |= {each: rate * share for each, rate in rates.items() if each.role == role}
        self.gave_up = True
        return None

    def _probe(self, sizing: Sizing, count: int) -> None:
        """Simulates so many of a kind, or a part of that fleet at its share of the rate."""
        problem, candidate = self.problem, sizing.candidate
        assert problem.demand.rate
        server, in_flight = self._server(candidate), self.tokens * candidate.token_time
        part = min(1, _MOST_IN_FLIGHT / max(in_flight, 1), _MOST_REPLICAS / count)
        replicas = math.ceil(part * count)
        ranks = min(server.ranks, max(_FEWEST_RANKS, math.ceil(part * count * server.ranks / replicas)))
        part = replicas * ranks / (count * server.ranks)
        stretch = stretch_of(problem.demand, part * problem.demand.rate, part * in_flight, excerpt=True)
        servers = [replace(server, ranks=ranks)] * replicas
        if candidate.role == "prefill":
            stretch = replace(stretch, traffic=replace(stretch.traffic, outputs=np.ones_like(stretch.traffic.outputs)))
        elif candidate.role == "decode":
            instant = StepTimes(*(0 * table for table in vars(server.times).values()))
            servers.insert(0, Server(times=instant, role="prefill", concurrency=OPEN_CONCURRENCY, batch_tokens=2**40))
        router = problem.router([(candidate.role, candidate.concurrency)])
        found = latencies_of(stretch, servers, self._grid, router, problem.service.engine)
        if candidate.role == "prefill" and count * candidate.layout.devices > candidate.pool.devices_in("domain"):
            # Most KV caches will cross the fabric.
            bandwidth = problem.bandwidth(candidate.pool, candidate.layout) or math.inf
            found = replace(found, delay=found.delay + problem.request_cache / bandwidth)
        self.search.budget.spend(len(stretch.traffic.prompts) // _REQUESTS_A_WORK)
        late = any(value > self.limits.most(name) for name, value in found.metrics.items() if "_time" in name)
        sizing.record(count, not (late or found.refused or found.growth > MOST_GROWTH))
        if found.refused:
            sizing.least = sizing.most + 1
        elif count == sizing.most:
            sizing.metrics = found.metrics

    @cached_property
    def _devices(self) -> float:
        return min(sum(pool.devices for pool in self.problem.services), self.limits.most("devices"))

    @cached_property
    def _grid(self) -> Grid:
        return grid_of(self.problem.demand)

    def _server(self, candidate: PricedReplica) -> Server:
        if candidate not in self.servers:
            replica = self.search.tables.replica(candidate.role, ReplicaType(candidate.pool, candidate.layout))
            self.servers[candidate] = server_of(replica, candidate.concurrency, self._grid)
        return self.servers[candidate]


def _outer(values: Sequence[Floats]) -> Floats:
    """[one of each]: their sums."""
    return np.add.outer(*values) if len(values) > 1 else values[0]


def _at_fault(placed: PlacedMix) -> tuple[Role, ...]:
    """The roles that need more headroom."""
    measured = placed.measured
    if not measured.transfers:
        return ("both",)
    if measured.transfers.carried < 1 or placed.missed == "transfer_time":
        return "prefill", "decode"
    if placed.missed.startswith(("token_time", "peak_memory")):
        return ("decode",)
    assert measured.open_loop
    return ("decode",) if measured.open_loop.waits_for_decode(placed.missed) else ("prefill",)
