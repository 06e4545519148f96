"""The opening of a report, in words for a reader who will go no further."""

import math
from collections.abc import Iterator

from icdsl.answer import Answer
from icdsl.base.units import SHARE
from icdsl.report.charts import Chart, stacked
from icdsl.report.parts import figure, metric_of, readings, words

_MODELLED = "in the cost model"
#: Past this, "within" so many percent would be read as a far better guarantee than it is.
_WIDE_GAP = 0.3
#: The questions whose reader decides on the hardware, and so wants its cost first.
_BUYING = ("segment", "study")


def without_plan(answer: Answer) -> str:
    """The headline of an answer whose question has none to give."""
    if answer.status == "infeasible":
        return "No plan can do what was asked."
    if answer.plan:
        return "The plan is accepted." if answer.verified else "The plan is not accepted."
    return {
        "cancelled": "The run was cancelled before it had an answer.",
        "time": "The time limit came before an answer did.",
    }.get(answer.stopped or "", "No answer was found, which does not prove that there is none.")


def assurance(answer: Answer) -> str:
    parts = (_acceptance, _range, _baseline, _gap, _cost)
    return " ".join(sentence for part in parts for sentence in part(answer))


def gauge(answer: Answer) -> tuple[str, Chart] | None:
    """A caption, and the plan beside its baseline. The bound is drawn only against figures of the cost model."""
    if not (answer.objective and answer.baseline):
        return None
    objective, metric = answer.objective, metric_of(answer, answer.objective.metric)
    theirs, ours, how = beside_baseline(answer)
    values = {"this plan": ours * metric.unit, "baseline": theirs * metric.unit}
    if not all(0 <= value < math.inf for value in values.values()) or not any(values.values()):
        return None
    rows = [(label, stacked({label: value})) for label, value in values.items()]
    limits = [("bound", objective.bound * metric.unit)] if how == _MODELLED and 0 <= objective.bound < math.inf else []
    totals = [figure(value, metric.dimension) for value in values.values()]
    return f"{words(objective.metric)}, {how}", Chart(
        metric.dimension, rows, list(values), limits, totals, {"baseline"}
    )


def beside_baseline(answer: Answer) -> tuple[float, float, str]:
    """The baseline's figure and the plan's, like with like: both simulated, or both in the cost model."""
    assert answer.baseline and answer.objective
    theirs, ours = answer.baseline.simulated, answer.metrics.get(answer.objective.metric)
    if theirs is None or ours is None:
        return answer.baseline.value, answer.objective.value, _MODELLED
    return theirs, ours, "simulated"


def change(ours: float, theirs: float) -> str:
    """How one figure compares with another.

    >>> change(9, 10), change(76, 36)
    ('10 % less', '2.11 times as high')
    """
    share = ours / theirs - 1
    if share >= 1:
        return f"{ours / theirs:,.{2 if share < 9 else 1 if share < 99 else 0}f} times as high"
    return f"{figure(abs(share), SHARE)} {'less' if share < 0 else 'more'}" if round(share, 4) else "the same"


def _acceptance(answer: Answer) -> Iterator[str]:
    if answer.plan and not answer.verified and answer.status != "infeasible":
        yield "This answer is not accepted: do not act on it."


def _range(answer: Answer) -> Iterator[str]:
    for each in readings(answer, ("step_time", "token_time")):
        if each.range and any(finding.code == "unmeasured" for finding in answer.findings):
            yield f"No measured run is like this one, so expect a {each.name} anywhere from {each.range}."
        elif each.range:
            yield f"Four real runs in five should have a {each.name} of {each.range}."


def _baseline(answer: Answer) -> Iterator[str]:
    if not (answer.baseline and answer.objective):
        return
    theirs, ours, _ = beside_baseline(answer)
    if 0 < theirs < math.inf and math.isfinite(ours):
        name, metric = answer.baseline.name, words(answer.objective.metric)
        yield f"Against {name if 'baseline' in name else f'the baseline ({name})'}, {metric} is {change(ours, theirs)}."


def _gap(answer: Answer) -> Iterator[str]:
    if not (objective := answer.objective):
        return
    if not (math.isfinite(objective.bound) and math.isfinite(objective.gap)):
        yield "How near it is to the best plan is not known."
    elif answer.status == "optimal" and round(objective.gap, 4) == 0:
        yield "It is proved the best plan in scope, by the cost model."
    elif objective.gap > _WIDE_GAP:
        metric = metric_of(answer, objective.metric)
        bound = figure(objective.bound * metric.unit, metric.dimension)
        yield f"Its bound is loose: all that is proved is that no plan in scope does better than {bound}."
    else:
        gap = figure(max(objective.gap, 1e-4), SHARE)
        yield f"It is proved within {gap} of the best plan in scope, by the cost model."
    if answer.verified:
        yield "An independent check accepts it."


def _cost(answer: Answer) -> Iterator[str]:
    verbs = {"cluster_cost": "costs", "cluster_power": "draws"}
    figures = [f"{verbs[each.key]} {each.shown}" for each in readings(answer, verbs)]
    if figures and answer.question in _BUYING:
        yield f"The whole cluster {' and '.join(figures)}."
