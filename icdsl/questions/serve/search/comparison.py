"""What a plan is set beside: the baseline, and the best plans at other limits on time per output token (TPOT)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from icdsl.answer import Baseline, Finding
from icdsl.base.arrays import Bools
from icdsl.base.units import HOURLY, SHARE, show
from icdsl.questions.planner import Comparison
from icdsl.questions.serve.details import CurvePoint
from icdsl.questions.serve.pools import NodePool
from icdsl.questions.serve.problem import MetricLimits
from icdsl.questions.serve.search.candidates import PriceTable, ReplicaType
from icdsl.questions.serve.search.compatible import CompatibleReplicas, colocated_sets, compatible_sets
from icdsl.questions.serve.search.corrections import PlacedMix, simulated_mix
from icdsl.questions.serve.search.formulation import Mix
from icdsl.questions.serve.search.mixes import TIE, MixSearch
from icdsl.questions.serve.space import modes

#: Limits on TPOT for which the curve has a plan, and how near to the best each is.
POINTS = 12
_CURVE_GAP = 0.01
#: The baseline's sweep goes up to replicas of so many devices: two usual nodes.
_SWEPT_DEVICES = 16


def swept(kinds: Sequence[ReplicaType]) -> Bools:
    """Of the splits that fit, those that the baseline tries: on each pool, the small ones with the fewest stages."""
    least: dict[NodePool, tuple[int, int]] = {}
    ranks = [(layout.pipeline, max(layout.devices, _SWEPT_DEVICES)) for _, layout in kinds]
    for (pool, _), rank in zip(kinds, ranks, strict=True):
        least[pool] = min(rank, least.get(pool, rank))
    return np.array([rank == least[pool] for (pool, _), rank in zip(kinds, ranks, strict=True)], bool)


def baseline(search: MixSearch, limits: MetricLimits, earlier: Sequence[PlacedMix], exact: bool) -> PlacedMix | None:
    """What a sweep of splits and concurrency finds: the best on each pool, repeated."""
    table = search.tables.both
    allowed = table.within(limits, "first_token_time", "token_time", "peak_memory")
    allowed &= swept(table.kinds)[table.kind]
    mix = search.best_of(list(_repeated(table, allowed)), limits).mix
    return simulated_mix(search, mix, limits, exact, earlier) if mix else None


def against(placed: PlacedMix | None, chosen: PlacedMix, gap: float) -> Comparison:
    """`placed` is the baseline."""
    if not placed:
        message = "no small split, repeated, keeps the limits with prefill and decode colocated: there is no baseline"
        return Comparison(findings=[Finding("note", "no-baseline", message)])
    splits = dict.fromkeys(
        f"tensor = {each.tensor}"
        + f", data = {each.data}" * (each.data > 1)
        + f", pipeline = {each.pipeline}" * (each.pipeline > 1)
        for each in (replica.layout for replica in placed.mix.counts)
    )
    theirs = Baseline(f"replicas of {' and '.join(splits)}", abs(placed.value), abs(placed.simulated))
    if placed.excess and placed.plan != chosen.plan:
        message = "the baseline misses a limit when it is placed and simulated"
        return Comparison(theirs, [Finding("note", "against-baseline", message)])
    if placed.simulated >= chosen.simulated - gap * abs(chosen.simulated):
        return Comparison(theirs)
    by = show(abs(placed.simulated / chosen.simulated - 1), SHARE)
    message = f"the baseline, with prefill and decode colocated, is {by} better"
    return Comparison(theirs, [Finding("warning", "against-baseline", message)])


def _repeated(table: PriceTable, allowed: Bools) -> Iterator[CompatibleReplicas]:
    """One split on each pool, from the one with the highest rate on all of the pool downwards."""
    rates = np.zeros(len(table.kinds))
    np.maximum.at(rates, table.kind[allowed], table.rows["rate"][allowed])
    rates *= [pool.copies(layout) for pool, layout in table.kinds]
    pools = groupby(np.flatnonzero(rates).tolist(), lambda kind: table.kinds[kind].pool)
    by_pool = [sorted(own, key=lambda kind: -rates[kind]) for _, own in pools]
    for rank in range(max(map(len, by_pool), default=0)):
        kinds = [own[min(rank, len(own) - 1)] for own in by_pool]
        yield from colocated_sets(table, allowed & np.isin(table.kind, kinds))


def curve(search: MixSearch, limits: MetricLimits, chosen: PlacedMix) -> tuple[CurvePoint, ...]:
    """The Pareto front of TPOT and throughput for each device, in the cost model, under the question's other limits."""
    points = []
    for disaggregated in modes(search.problem.question):
        mixes = [chosen.mix] * (chosen.mix.compatible.disaggregated == disaggregated)
        table = search.tables.decode if disaggregated else search.tables.both
        if not search.problem.question.clients and (not mixes or len(table.rows) > 1):
            mixes += _sweep(search, limits, disaggregated)
        best = 0.0
        for point in sorted((_point(mix, mix is chosen.mix) for mix in mixes), key=_order):
            if point.chosen or point.tokens_per_second_per_device > best * (1 + TIE):
                points.append(point)
            best = max(best, point.tokens_per_second_per_device)
    return tuple(points)


def _sweep(search: MixSearch, limits: MetricLimits, disaggregated: bool) -> Iterator[Mix]:
    table = search.tables.decode if disaggregated else search.tables.both
    limit, left, least = math.inf, POINTS, table.rows["token_time"].min(initial=math.inf)
    while left and limit >= least and not search.budget.stopped:
        own = replace(limits, high={**limits.high, "token_time": limit})
        if not (mix := search.best_of(compatible_sets(search.tables, own, disaggregated), own, _CURVE_GAP).mix):
            return
        yield (mix := search.right_sized(mix, own))
        # The points that are left divide the rest of the way down in equal ratios.
        reached, left = max(each.token_time for each in mix.counts), left - 1
        limit = min(reached * (least / reached) ** (1 / max(left, 1)) * (1 + TIE), reached * (1 - TIE))


def _point(mix: Mix, chosen: bool) -> CurvePoint:
    priced = all(each.pool.device.price is not None for each in mix.counts)
    return CurvePoint(
        disaggregate=mix.compatible.disaggregated,
        token_time=max(each.token_time for each in mix.counts),
        tokens_per_second=mix.rate,
        tokens_per_second_per_device=mix.rate / mix.devices,
        cost_per_million_tokens=mix.cost * HOURLY * 1e6 / mix.rate if priced else None,
        replicas=tuple(each.setting(count) for each, count in mix.counts.items()),
        chosen=chosen,
    )


def _order(point: CurvePoint) -> tuple[float, float, bool]:
    return point.token_time, -point.tokens_per_second_per_device, not point.chosen
