"""The opening of a report, in words for a reader who will go no further."""

import math
from collections import Counter
from collections.abc import Iterator

from icdsl.answer import Answer
from icdsl.base.units import SHARE
from icdsl.report.parts import counted, figure, words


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
    return " ".join([*_acceptance(answer), *_baseline(answer), *_gap(answer), *_findings(answer)])


def beside_baseline(answer: Answer) -> tuple[float, float, str]:
    """The baseline's figure and the plan's, like with like: both simulated, or both in the cost model."""
    assert answer.baseline and answer.objective
    theirs, ours = answer.baseline.simulated, answer.metrics.get(answer.objective.metric)
    if theirs is None or ours is None:
        return answer.baseline.value, answer.objective.value, "in the cost model"
    return theirs, ours, "simulated"


def change(ours: float, theirs: float) -> str:
    share = ours / theirs - 1
    return f"{figure(abs(share), SHARE)} {'less' if share < 0 else 'more'}" if round(share, 4) else "the same"


def _acceptance(answer: Answer) -> Iterator[str]:
    if answer.plan and not answer.verified and answer.status != "infeasible":
        yield "This answer is not accepted: do not act on it."


def _baseline(answer: Answer) -> Iterator[str]:
    if not (answer.baseline and answer.objective):
        return
    theirs, ours, _ = beside_baseline(answer)
    if 0 < theirs < math.inf and math.isfinite(ours):
        side = change(ours, theirs)
        joint = "as" if side == "the same" else "than"
        yield f"On {words(answer.objective.metric)} it is {side} {joint} the baseline ({answer.baseline.name})."


def _gap(answer: Answer) -> Iterator[str]:
    if not (objective := answer.objective):
        return
    if not (math.isfinite(objective.bound) and math.isfinite(objective.gap)):
        yield "How near it is to the best plan is not known."
    elif answer.status == "optimal" and round(objective.gap, 4) == 0:
        yield "It is proved the best plan in scope, by the cost model."
    else:
        gap = figure(math.ceil(objective.gap * 1e4 - 1e-6) / 1e4, SHARE)
        yield f"It is proved within {gap} of the best plan in scope, by the cost model."
    if answer.verified:
        yield "An independent check accepts it."


def _findings(answer: Answer) -> Iterator[str]:
    counts = Counter(finding.severity for finding in answer.findings)
    if serious := [counted(counts[severity], severity) for severity in ("error", "warning") if counts[severity]]:
        yield f"The findings below have {' and '.join(serious)}."
