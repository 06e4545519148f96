"""Plans before the simulator. One that it faults is planned again with what the run showed."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from icdsl.questions.serve.candidates import Kind
from icdsl.questions.serve.formulation import Mix
from icdsl.questions.serve.measure import Measured, measure
from icdsl.questions.serve.menus import Lesson
from icdsl.questions.serve.placement import place
from icdsl.questions.serve.plan import Plan
from icdsl.questions.serve.problem import Limits
from icdsl.questions.serve.search import TIE, Found, Search
from icdsl.questions.standing import OVERRULE
from icdsl.spec import Serve

#: Plans that are simulated for each value of `disaggregate`, and corrected searches that look for them.
MOST_TRIALS, _MOST_SEARCHES = 8, 32
#: A transfer is allowed this much more than it took, so that the next plan's, which differs a little, fits too.
_MARGIN = 1.02
#: A limit that is missed by less than this share is met: prices pass through two units.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Trial:
    """A mix, placed and simulated. Both values are minimized."""

    mix: Mix
    plan: Plan
    measured: Measured
    value: float
    simulated: float
    #: By what share it misses the limit that it misses most.
    excess: float


def tried(search: Search, mix: Mix, limits: Limits, exact: bool, earlier: Sequence[Trial] = ()) -> Trial:
    """A plan that is among the `earlier` is not simulated again."""
    mix = search.matched(mix, limits)
    plan = place(search.problem, mix)
    measured = next((each.measured for each in earlier if each.plan == plan), None) or measure(
        search.problem, plan, exact
    )
    figures = {name: value * Serve.METRICS[name].unit for name, value in measured.metrics.items()}
    misses = [
        max(limits.least(name) - value, value - limits.most(name)) / (abs(value) or 1)
        for name, value in figures.items()
    ]
    excess = max(miss if math.isfinite(miss) or miss < 0 else math.inf for miss in misses)
    simulated = mix.cost if search.problem.question.minimize else -figures["tokens_per_second"]
    return Trial(mix, plan, measured, search.value(mix, limits), simulated, excess if excess > _ROUNDING else 0)


def trials(search: Search, first: Found, limits: Limits, exact: bool) -> list[Trial]:
    """The cost model's best, and if the simulator faults that, its corrections."""
    done: list[Trial] = []
    pending, asked = [(search, Lesson(), first)], set[object]()
    while pending and len(done) < MOST_TRIALS and not (done and search.budget.stopped):
        own, lesson, found = pending.pop(min(range(len(pending)), key=lambda at: pending[at][2].value))
        if not found.mix or any(not each.excess and each.simulated <= found.value for each in done):
            break
        trial = tried(own, own.polished(found.mix, limits), limits, exact, done)
        done += [trial] * all(each.plan != trial.plan for each in done)
        for taught, learnt in _corrections(own, lesson, trial, limits):
            if (key := (frozenset(taught.tables.placed.items()), learnt)) not in asked and len(asked) < _MOST_SEARCHES:
                asked.add(key)
                pending.append((taught, learnt, taught.best(limits, found.mix.menu.apart, learnt)))
    return done


def verdict(found: list[Trial]) -> Trial:
    """The cost model's best of those that keep the limits, unless the simulator finds another clearly better."""
    if not (passed := [each for each in found if not each.excess]):
        return min(found, key=lambda each: each.excess)
    least = min(each.value for each in passed)
    # Of equals the first is taken, which does not disaggregate.
    modelled = next(each for each in passed if each.value <= least + TIE * abs(least))
    simulated = min(passed, key=lambda each: each.simulated)
    return simulated if simulated.simulated < modelled.simulated - OVERRULE * abs(modelled.simulated) else modelled


def _corrections(search: Search, lesson: Lesson, trial: Trial, limits: Limits) -> Iterator[tuple[Search, Lesson]]:
    measured, transfers = trial.measured, trial.measured.transfers
    modelled = {(each.role, Kind(each.pool, each.layout)): each for each in trial.mix.counts}
    slower = {}
    for group in measured.groups:
        kind = Kind(group.pool, group.replica.layout)
        own = modelled[group.replica.role, kind]
        if group.first_token_time + group.token_time > (own.first_token_time + own.token_time) * (1 + TIE):
            slower[kind] = group.replica.links
    if slower:
        yield replace(search, tables=replace(search.tables, placed={**search.tables.placed, **slower})), lesson
    if transfers and (trial.excess or transfers.carried < 1) and not trial.mix.menu.local:
        yield search, Lesson(local=True)
    if slower or not transfers or not trial.excess or not math.isfinite(transfers.mean):
        return
    rate, took = measured.metrics["tokens_per_second"], measured.metrics["transfer_time"]
    late = max(
        measured.metrics["first_token_time"] - limits.most("first_token_time"), took - limits.most("transfer_time")
    )
    if late <= 0:
        yield search, replace(lesson, carried=lesson.carried * min(1, rate / trial.mix.rate))
        return
    yield search, replace(lesson, transfer_time=took * _MARGIN)
    if (senders := len(transfers.slowest)) > 1:
        for share in dict.fromkeys((max(0.5, 1 - late / took), 1 - late / took)):
            yield search, replace(lesson, senders=max(1, min(senders - 1, math.floor(senders * share))))
