"""What a plan is set beside: the baseline, and the best plans at other times per token."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from icdsl.answer import Answer, Baseline, Finding
from icdsl.base.units import HOURLY, SHARE, show
from icdsl.questions.serve.choice import Trial, tried
from icdsl.questions.serve.formulation import Mix
from icdsl.questions.serve.menus import Lesson, Menu, menus
from icdsl.questions.serve.problem import Limits
from icdsl.questions.serve.search import TIE, Search
from icdsl.questions.serve.space import arrangements

#: Limits on the time per token for which the curve has a plan, and how near to the best each is.
POINTS = 12
_CURVE_GAP = 0.01


def with_baseline(answer: Answer, search: Search, limits: Limits, chosen: Trial) -> Answer:
    """The smallest tensor split that fits and keeps the limits, on each pool, at its best concurrency."""
    table = search.tables.both
    allowed = table.within(limits, "first_token_time", "token_time", "peak_memory")
    kinds = np.unique(table.kind[allowed])
    smallest = {table.kinds[kind].pool: kind for kind in kinds[::-1]}
    menu = Menu(False, table.best(allowed & np.isin(table.kind, list(smallest.values()))))
    same = not chosen.mix.menu.apart and chosen.mix.menu.candidates == menu.candidates
    mix = chosen.mix if same else search.best_of([menu] * bool(smallest), limits).mix
    if not mix:
        message = "the smallest tensor split, repeated, cannot keep the limits: there is no baseline"
        return replace(answer, findings=(*answer.findings, Finding("note", "no-baseline", message)))
    trial = chosen if same else tried(search, mix, limits, exact=False)
    splits = dict.fromkeys(
        f"tensor = {each.layout.tensor}" + f", pipeline = {each.layout.pipeline}" * (each.layout.pipeline > 1)
        for each in mix.counts
    )
    name = f"the smallest split that fits and keeps the limits, repeated ({'; '.join(splits)})"
    answer = replace(answer, baseline=Baseline(name, abs(trial.value), abs(trial.simulated)))
    if trial.excess or trial.simulated >= chosen.simulated - search.budget.gap * abs(chosen.simulated):
        return answer
    by = show(abs(trial.simulated / chosen.simulated - 1), SHARE)
    finding = Finding("warning", "against-baseline", f"the baseline, which does not disaggregate, is {by} better")
    return replace(answer, findings=(*answer.findings, finding))


def curve(search: Search, limits: Limits, chosen: Trial) -> list[dict[str, Any]]:
    """Plans for the whole question under other limits on `token_time`, in the cost model. None is beaten in both."""
    points = []
    for apart in arrangements(search.problem.question):
        mixes = [chosen.mix] * (chosen.mix.menu.apart == apart) + list(_sweep(search, limits, apart))
        best = 0.0
        for point in sorted((_point(mix, mix is chosen.mix) for mix in mixes), key=_order):
            if point["chosen"] or point["tokens_per_second_per_device"] > best * (1 + TIE):
                points.append(point)
            best = max(best, point["tokens_per_second_per_device"])
    return points


def _sweep(search: Search, limits: Limits, apart: bool) -> Iterator[Mix]:
    table = search.tables.decode if apart else search.tables.both
    if len(times := np.unique(table.rows["token_time"])) < 2 and not apart:
        times = times[: len(arrangements(search.problem.question)) - 1]
    limit, left = math.inf, POINTS
    while left and len(times) and limit >= times[0] and not search.budget.stopped:
        own = limits.with_most("token_time", limit)
        if not (mix := search.best_of(menus(search.tables, own, apart, Lesson()), own, _CURVE_GAP).mix):
            return
        yield (mix := search.matched(mix, own))
        # The points that are left divide the rest of the way down in equal ratios.
        reached, left = max(each.token_time for each in mix.counts), left - 1
        limit = min(reached * (times[0] / reached) ** (1 / max(left, 1)) * (1 + TIE), reached * (1 - TIE))


def _point(mix: Mix, chosen: bool) -> dict[str, Any]:
    priced = all(each.pool.device.price is not None for each in mix.counts)
    return {
        "disaggregate": mix.menu.apart,
        "token_time": max(each.token_time for each in mix.counts),
        "tokens_per_second": mix.rate,
        "tokens_per_second_per_device": mix.rate / mix.devices,
        "cost_per_million_tokens": mix.cost * HOURLY * 1e6 / mix.rate if priced else None,
        "replicas": [{**each.described(), "replicas": count} for each, count in mix.counts.items()],
        "chosen": chosen,
    }


def _order(point: dict[str, Any]) -> tuple[float, float, bool]:
    return point["token_time"], -point["tokens_per_second_per_device"], not point["chosen"]
