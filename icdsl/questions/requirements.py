"""Each `require`, tested against an answer's metrics."""

from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Any

from icdsl.answer import Finding
from icdsl.base.units import show
from icdsl.spec.schema import Question


def record(question: Question, metrics: Mapping[str, float]) -> list[dict[str, Any]]:
    """Each requirement and whether it holds, as plain JSON."""
    return [
        {
            **{key: getattr(each, key) for key in ("name", "metric", "relation")},
            "value": each.value / question.METRICS[each.metric].unit,
            "holds": each.metric in metrics and bool(each.holds(_in_si(question, metrics, each.metric))),
        }
        for each in question.requirements
    ]


def judge(question: Question, metrics: Mapping[str, float]) -> Iterator[Finding]:
    """An error for each requirement that the metrics do not meet."""
    for requirement in question.requirements:
        metric, dimension = requirement.metric, question.METRICS[requirement.metric].dimension
        wanted = f"`{requirement.name}` requires {metric} {requirement.relation} {show(requirement.value, dimension)}"
        if metric not in metrics:
            yield Finding("error", "requirement-unmeasured", f"{wanted}, but this answer has no such figure")
        elif not requirement.holds(figure := _in_si(question, metrics, metric)):
            yield Finding("error", "requirement-failed", f"{wanted}, but it is {show(figure, dimension)}")


def _in_si(question: Question, metrics: Mapping[str, float], name: str) -> float:
    """A converted figure is rounded as a limit is, so that one of exactly 24 USD/h meets a limit of 24 USD/h."""
    unit = question.METRICS[name].unit
    return metrics[name] if unit == 1 else float(Fraction(f"{metrics[name]:.12g}") / Fraction(1 / unit))
