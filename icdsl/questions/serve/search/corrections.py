"""Simulation-based optimization, by best-first search over corrections to the cost model.

Each mix is placed and simulated. If it falls short, the MILP is solved again with constraints taken from that run.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from icdsl.answer import Finding
from icdsl.questions.planner import OVERRULE, Candidate, Simulated
from icdsl.questions.serve.details import NETWORK_WAIT
from icdsl.questions.serve.measure import ServingFigures, measure, measure_exactly
from icdsl.questions.serve.plan import Plan
from icdsl.questions.serve.problem import MetricLimits
from icdsl.questions.serve.search.candidates import ReplicaType
from icdsl.questions.serve.search.compatible import Corrections
from icdsl.questions.serve.search.formulation import Mix
from icdsl.questions.serve.search.mixes import TIE, BestMix, MixSearch
from icdsl.questions.serve.search.placement import placements
from icdsl.spec import Serve

#: Plans that are simulated for each value of `disaggregate`, and corrected searches that look for them.
MOST_SIMULATED, _MOST_SEARCHES = 8, 32
#: Plans that miss their TTFT and are then simulated again at a lower rate.
_MOST_THROTTLED = 2
#: A transfer is allowed this much more than it took, so that the next plan's, which differs a little, fits too.
_MARGIN = 1.02
#: Each further plan for a closed loop has this much more prefill beside its decode.
_SURPLUS_STEP = 1.25
#: No published run of a server has a pipeline. So a plan with one must beat the best without by this share, about the
#: mean error of throughput on runs whose source was left out of the fit.
PIPELINE_MARGIN = 0.15
_METHOD = "a MILP over the priced candidates"
_SIZED_METHOD = "a MILP over replicas that were sized by simulation"


@dataclass(frozen=True)
class PlacedMix:
    """A mix, placed and simulated. Both values are minimized: a cost, or a rate negated."""

    mix: Mix
    plan: Plan
    measured: ServingFigures
    value: float
    simulated: float
    #: The metric whose limit it misses most, and by what share.
    missed: str
    excess: float

    @property
    def pipelined(self) -> bool:
        return any(each.layout.pipeline > 1 for each in self.mix.counts)

    @property
    def candidate(self) -> Candidate[Plan]:
        method = _SIZED_METHOD if self.measured.open_loop else _METHOD
        return Candidate(self.plan, abs(self.value), method, keeps_limits=not self.excess)

    @property
    def simulation(self) -> Simulated:
        failure = Finding("error", "requirement-failed", f"placed and simulated, it misses the limit on {self.missed}")
        return Simulated(abs(self.simulated), (failure,) * bool(self.excess), self.excess)


def simulated_mix(
    search: MixSearch, mix: Mix, limits: MetricLimits, exact: bool, earlier: Sequence[PlacedMix] = ()
) -> PlacedMix:
    """In its best placement. A plan that is among the `earlier` is not simulated again."""
    mix, own = search.right_sized(mix, limits), list[PlacedMix]()
    for plan in placements(search.problem, mix):
        known = next((each.measured for each in (*earlier, *own) if each.plan == plan), None)
        if exact and not known and not search.budget.interrupted:
            known = measure_exactly(search.problem, plan, lambda: bool(search.budget.interrupted))
        own.append(_scored(search, mix, limits, plan, known or measure(search.problem, plan)))
        if dominated(own[0].value, own) or search.budget.interrupted:
            break
    return min(own, key=lambda each: (each.excess, each.simulated))


def _scored(search: MixSearch, mix: Mix, limits: MetricLimits, plan: Plan, measured: ServingFigures) -> PlacedMix:
    figures = {name: value * Serve.METRICS[name].unit for name, value in measured.metrics.items()}
    excess, missed = max((limits.excess(name, value), name) for name, value in figures.items())
    if measured.open_loop and measured.open_loop.overload > excess:
        excess, missed = measured.open_loop.overload, "requests_per_second"
    simulated = search.value(mix, limits) if search.problem.minimizes else -figures["tokens_per_second"]
    # The MILP takes all clients to be decoding, which only bounds the rate of a closed loop.
    value = max(search.value(mix, limits), simulated if search.problem.question.clients else -math.inf)
    return PlacedMix(mix, plan, measured, value, simulated, missed, excess)


def with_corrections(search: MixSearch, first: BestMix, limits: MetricLimits, exact: bool) -> list[PlacedMix]:
    """The cost model's best, and if that falls short in the simulator, the plans of corrected searches."""
    done, throttled = list[PlacedMix](), list[tuple[float, MixSearch, Mix]]()
    pending, asked = [(search, Corrections(), first)], set[object]()
    while pending and len(done) < MOST_SIMULATED and not (done and search.budget.stopped):
        own, corrections, found = pending.pop(min(range(len(pending)), key=lambda at: pending[at][2].value))
        if not found.mix or dominated(found.value, done):
            break
        placed = simulated_mix(own, own.tie_broken(found.mix, limits), limits, exact, done)
        done += [placed] * all(each.plan != placed.plan for each in done)
        share = 1 if search.problem.question.clients else _share_within_ttft(placed.measured, limits)
        if 0 < share < 1:
            mix = own.throttled(placed.mix, share * placed.measured.metrics["tokens_per_second"])
            throttled.append((own.value(mix, limits), own, mix))
        for repriced, tighter in _corrected(own, corrections, placed, limits, share):
            key = frozenset(repriced.tables.placed.items()), tighter
            if key not in asked and len(asked) < _MOST_SEARCHES:
                asked.add(key)
                pending.append((repriced, tighter, repriced.best(limits, found.mix.compatible.disaggregated, tighter)))
    for value, own, mix in sorted(throttled, key=lambda each: each[0])[:_MOST_THROTTLED]:
        if not dominated(value, done) and not search.budget.interrupted:
            done.append(simulated_mix(own, mix, limits, exact, done))
    return done


def dominated(value: float, done: Sequence[PlacedMix]) -> bool:
    """Whether a plan that keeps the limits is as good in the simulator as another can be that has this value."""
    return any(not each.excess and each.simulated <= value + TIE * abs(value) for each in done)


def _share_within_ttft(measured: ServingFigures, limits: MetricLimits) -> float:
    """The highest share of a disaggregated plan's rate at which it would meet its TTFT. It may be 0."""
    most = limits.most("first_token_time")
    if not measured.transfers or measured.metrics["first_token_time"] <= most:
        return 1
    return next((share / 100 for share in range(99, 0, -1) if measured.first_token_at(share / 100) <= most), 0)


def _corrected(
    search: MixSearch, corrections: Corrections, placed: PlacedMix, limits: MetricLimits, share: float
) -> Iterator[tuple[MixSearch, Corrections]]:
    measured, transfers = placed.measured, placed.measured.transfers
    modelled = {(each.role, ReplicaType(each.pool, each.layout)): each for each in placed.mix.counts}
    slower = {}
    for group in measured.groups:
        kind = ReplicaType(group.pool, group.replica.layout)
        own = modelled[group.replica.role, kind]
        if search.problem.question.clients and group.queue:
            continue
        if group.first_token_time + group.token_time > (own.first_token_time + own.token_time) * (1 + TIE):
            slower[kind] = group.replica.links
    if slower:
        yield replace(search, tables=replace(search.tables, placed={**search.tables.placed, **slower})), corrections
        if fewer := _fewer_spanning(measured):
            yield search, replace(corrections, spanning=fewer)
    if transfers and search.problem.question.clients:
        surplus = placed.mix.capacity("prefill") / placed.mix.capacity("decode")
        yield search, replace(corrections, surplus=_SURPLUS_STEP * surplus)
        if not (placed.excess and placed.missed == "transfer_time") and transfers.carried == 1:
            return
    queued = placed.excess and measured.first_token.get(NETWORK_WAIT)
    if transfers and share and (transfers.carried < 1 - OVERRULE or queued):
        yield from ((search, each) for each in _spread_wider(corrections, measured, share))
    if transfers and (placed.excess or transfers.carried < 1) and not placed.mix.compatible.corrections.local:
        yield search, Corrections(local=True)
        leaves = search.problem.leaves
        if (near := int((leaves == leaves[0]).sum())) < placed.mix.devices:
            yield search, Corrections(devices=near)
    if slower or not transfers or not placed.excess or not math.isfinite(transfers.mean):
        return
    rate, took = measured.metrics["tokens_per_second"], measured.metrics["transfer_time"]
    late = max(measured.metrics[name] - limits.most(name) for name in ("first_token_time", "transfer_time"))
    if late <= 0:
        yield search, replace(corrections, carried=corrections.carried * min(1, rate / placed.mix.rate))
        return
    yield search, replace(corrections, transfer_time=took * _MARGIN)
    if (senders := len(transfers.slowest)) > 1:
        for share in dict.fromkeys((max(0.5, 1 - late / took), 1 - late / took)):
            yield search, replace(corrections, senders=max(1, min(senders - 1, math.floor(senders * share))))


def _fewer_spanning(measured: ServingFigures) -> int:
    """Of the replicas that are larger than a domain: those that lie under one leaf or, if all or none do, half."""
    wide = [each for each in measured.groups if each.pool.footprint(each.replica.layout).unit == "domain"]
    count = sum(len(each.members) for each in wide)
    inside = sum(len(each.members) for each in wide if not each.straddles)
    return inside if 0 < inside < count else count // 2


def _spread_wider(corrections: Corrections, measured: ServingFigures, share: float) -> Iterator[Corrections]:
    """No replica of a role is to move more KV caches than one did here, on average, at this share of the rate."""
    rate = share * measured.metrics["tokens_per_second"]
    senders, receivers = ([each for each in measured.groups if each.role == role] for role in ("prefill", "decode"))
    copies = max(measured.problem.cache_copies(each.replica.layout.tensor) for each in receivers)
    yield replace(corrections, inflow=rate * copies / sum(len(each.members) for each in receivers))
    yield replace(corrections, outflow=rate / sum(len(each.members) for each in senders))
