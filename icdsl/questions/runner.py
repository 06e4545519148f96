"""Runs any planner. Only here are status, gap, `stopped`, `method` and the choice among candidates decided."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from icdsl.answer import Answer, Finding, Objective
from icdsl.base.budget import Budget, Stop
from icdsl.base.units import show
from icdsl.questions.measurement import Measurement
from icdsl.questions.options import Options
from icdsl.questions.planner import ROUNDING, Bound, Candidate, Infeasible, Plan, Planner, SearchResult, improves
from icdsl.spec.document import kind_of
from icdsl.spec.schema import Question

NOT_FOUND = Finding("error", "no-plan", "the search stopped before it found a plan; allow it more time, or pin more")


def plan(question: Question, planner: Planner[Plan], options: Options, budget: Budget) -> Answer:
    """Search, choose, and then check and simulate the plan as it is stored."""
    return answer_to(question, planner, planner.search(options, budget), options, budget)


def search(question: Question, planner: Planner[Plan], options: Options, budget: Budget) -> Answer:
    """Search and choose, for a caller that simulates the plan in its own way."""
    return _decided(question, planner, planner.search(options, budget), budget, finished=False)


def answer_to(
    question: Question,
    planner: Planner[Plan],
    found: SearchResult[Plan] | Infeasible[Plan],
    options: Options,
    budget: Budget,
    *,
    finished: bool = False,
) -> Answer:
    """`finished` says that the search came to its own end, though the gap may be open."""
    answer = _decided(question, planner, found, budget, finished)
    if not answer.plan:
        return with_measurement(answer, planner.given())
    answer = _evaluated(planner, answer, options, budget, saved=False)
    if budget.timed_out and answer.status != "infeasible":
        answer = replace(answer, stopped=stopped(budget, finished=False))
    if isinstance(found, Infeasible) or found.out_of_reach:
        return answer
    if not any(each.keeps_limits for each in found.candidates):
        answer = replace(answer, status="unknown")
    # The search was cut short of a plan that keeps the rules, or the simulation was.
    return replace(answer, stopped=budget.interrupted or answer.stopped) if _has_errors(answer) else answer


def verify(
    question: Question, planner: Planner[Plan], saved: Mapping[str, Any], options: Options, budget: Budget
) -> Answer:
    """Check and simulate a saved plan, of which nothing is known but its decisions."""
    answer = Answer(question=kind_of(question), status="feasible", plan=saved)
    answer = _evaluated(planner, answer, options, budget, saved=True)
    return replace(answer, status="unknown") if _has_errors(answer) else answer


def choose(question: Question, found: SearchResult[Plan]) -> tuple[Candidate[Plan], list[Finding]]:
    """The first candidate that meets every `require` in the simulator, unless another is clearly better there.

    If none meets them, those that miss by least compete. A note says why the cost model's best was passed over.
    """
    candidates, sign = found.candidates, 1 if found.bound.sense == "minimize" else -1
    tried = [(each, run) for each in candidates if (run := found.simulate(each))] if len(candidates) > 1 else []
    if not tried:
        return _modelled_best(found), []
    nearest = min((bool(run.failures), run.excess) for _, run in tried)
    (chosen, ours), *others = [(each, run) for each, run in tried if (bool(run.failures), run.excess) == nearest]
    better = [(each, run) for each, run in others if sign * (ours.value - run.value) > each.margin * abs(ours.value)]
    chosen, ours = min(better, key=lambda pair: sign * pair[1].value, default=(chosen, ours))
    best, theirs = min(tried, key=lambda pair: sign * pair[0].value)
    if not improves(best.value, chosen.value, found.bound.sense):
        return chosen, []
    metric = question.METRICS[found.bound.metric]
    shown = [show(run.value * metric.unit, metric.dimension) for run in (theirs, ours)]
    why = f"its simulated {found.bound.metric} is {shown[0]}, and this plan's is {shown[1]}"
    if chosen.preferred:
        why = f"{chosen.preferred}; {why}"
    if theirs.failures and (not ours.failures or theirs.excess > ours.excess):
        why = theirs.failures[0].message
    which = f" ({differs})" if (differs := found.contrast(chosen.plan, best.plan)) else ""
    return chosen, [Finding("note", "overruled", f"the cost model's best plan{which} was passed over: {why}")]


def with_measurement(answer: Answer, measurement: Measurement) -> Answer:
    own = Measurement(**{name: getattr(answer, name) for name in vars(measurement)})
    return replace(answer, **vars(own | measurement))


def stopped(budget: Budget, *, finished: bool) -> Stop:
    """The clock comes first, because a baseline or a simulation may have been cut short though the gap is closed."""
    return budget.interrupted or ("time" if budget.timed_out else "gap" if finished else "work")


def _has_errors(answer: Answer) -> bool:
    return any(each.severity == "error" for each in answer.findings)


def _decided(
    question: Question,
    planner: Planner[Plan],
    found: SearchResult[Plan] | Infeasible[Plan],
    budget: Budget,
    finished: bool,
) -> Answer:
    answer = Answer(question=kind_of(question), status="infeasible", stopped="gap")
    if isinstance(found, Infeasible):
        pinned = {} if found.pinned is None else planner.save(found.pinned)
        answer = answer if found.proved else replace(answer, status="unknown", stopped=stopped(budget, finished=False))
        return replace(answer, findings=tuple(found.findings), details=found.details, plan=pinned)
    if not found.candidates:
        return replace(answer, status="unknown", stopped=stopped(budget, finished=False), findings=(NOT_FOUND,))
    chosen, overruled = choose(question, found)
    comparison = found.compare(chosen)
    answer = replace(
        answer,
        method=next(each.method for each in found.candidates if each.plan == chosen.plan),
        objective=_objective(chosen.value, found.bound),
        baseline=comparison.baseline,
        findings=(*found.out_of_reach, *overruled, *comparison.findings),
        plan=planner.save(chosen.plan),
        details=comparison.details,
    )
    if found.out_of_reach:
        return answer
    finished = finished or _is_optimal(_modelled_best(found), found, budget.gap)
    optimal = _is_optimal(chosen, found, budget.gap)
    return replace(answer, status="optimal" if optimal else "feasible", stopped=stopped(budget, finished=finished))


def _modelled_best(found: SearchResult[Plan]) -> Candidate[Plan]:
    """Of equals, the first."""
    best, *others = found.candidates
    for each in others:
        best = each if improves(each.value, best.value, found.bound.sense) else best
    return best


def _objective(value: float, bound: Bound) -> Objective:
    """No metric is negative, and a bound is past a plan's value only by a solver's tolerance."""
    proved = max(0.0, min(float(bound.value), value)) if bound.sense == "minimize" else max(float(bound.value), value)
    return Objective(bound.metric, value, proved, _gap(value, proved), bound.scope)


def _gap(value: float, bound: float) -> float:
    low, high = sorted((value, bound))
    return 1 - low / high if 0 < high < math.inf else float(high > 0)


def _is_optimal(candidate: Candidate[Plan], found: SearchResult[Plan], gap: float) -> bool:
    gaps = [_gap(value, bound) for value, bound in found.priorities if bound - value > ROUNDING]
    return candidate.keeps_limits and max([_objective(candidate.value, found.bound).gap, *gaps]) <= gap + ROUNDING


def _evaluated(planner: Planner[Plan], answer: Answer, options: Options, budget: Budget, *, saved: bool) -> Answer:
    plan, measurement = planner.load(answer.plan), planner.given()
    if errors := tuple(planner.structural_errors(plan)):
        return with_measurement(answer, measurement | Measurement(findings=errors))
    measurement |= planner.measure(plan, options, budget)
    return with_measurement(answer, measurement | planner.audit(plan, budget) if saved else measurement)
