"""Each point's row, its rank, and whether it is on the Pareto front, by a sweep in lexicographic order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from icdsl.questions.requirements import judge
from icdsl.spec import Study
from icdsl.spec.study import Goal
from icdsl.study.outcome import PointResult
from icdsl.study.plan import Row

#: Figures that agree to this many digits tie, so that a rounding error never decides before the next objective does.
_DIGITS = 10


def row_of(params: Mapping[str, Any], outcome: PointResult, design: Study | None, goals: Sequence[Goal]) -> Row:
    figures = {name: value for name, value in vars(outcome).items() if name not in ("finished", "answer")}
    figures["warnings"] = tuple(outcome.warnings)
    return judged(Row(params=params, **figures), design, goals)


def judged(row: Row, design: Study | None, goals: Sequence[Goal]) -> Row:
    """A point is verified if its own answer is, it meets the `design`'s requirements, and it has every objective."""
    code, reason = row.code, row.reason
    if row.verified and design:
        if failed := list(judge(design, row.metrics)):
            code, reason = failed[0].code, "; ".join(finding.message for finding in failed)
        elif lacking := [goal.metric for goal in goals if goal.metric not in row.metrics]:
            meaning = design.METRICS[lacking[0]].help.rstrip(".")
            code, reason = "objective-unmeasured", f"this answer has no figure for `{lacking[0]}` ({meaning})"
    return replace(row, verified=row.verified and code is None, code=code, reason=reason)


def score(row: Row, goals: Sequence[Goal]) -> tuple[float, ...]:
    """Less is better, in each place."""
    signed = (row.metrics[metric] * (1 if sense == "minimize" else -1) for metric, sense in goals)
    return tuple(float(f"{value:.{_DIGITS}g}") for value in signed)


def rank(rows: list[Row], goals: Sequence[Goal]) -> int | None:
    """Gives the accepted rows of the list their `rank` and `pareto`, and returns the index of the best."""
    order = sorted((score(row, goals), index) for index, row in enumerate(rows) if row.verified)
    # Only an earlier point can dominate one, and then so does a point of the front.
    front, size = np.empty((len(goals), len(order))), 0
    previous, is_on_front = None, False
    for place, (figures, index) in enumerate(order, 1):
        if figures != previous:
            is_on_front = not (front[:, :size] <= np.array(figures)[:, None]).all(axis=0).any()
            front[:, size] = figures
            size += is_on_front
        rows[index], previous = replace(rows[index], rank=place, pareto=is_on_front), figures
    return order[0][1] if order else None
