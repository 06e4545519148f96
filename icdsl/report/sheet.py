"""One answer in words and figures: first what every kind of question has, then its own sections."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import get_args

from icdsl.answer import Answer, Finding
from icdsl.base.diagnostics import Severity
from icdsl.base.units import SHARE
from icdsl.questions.requirements import Required
from icdsl.report import lead, params
from icdsl.report.charts import Chart
from icdsl.report.parts import (
    Reading,
    Section,
    assignments,
    figure,
    known_metrics,
    metric_of,
    readings,
    requirements,
    words,
)
from icdsl.report.sections import network

#: The modules of `sections`: one for each kind of question, or for the "form" in its details.
_MODULES = ("segment", "profiled", "layered", "place", "prophet", "allocate", "queue", "serve", "simulate", "study")
_STOPS = {
    "work": "the search spent its work",
    "time": "at the time limit, so another run may differ; `--time-limit` allows longer",
    "cancelled": "cancelled before the search was over",
}
#: Findings of one code that are shown. A plan with a stage missing has one for each operator.
_MOST_ALIKE = 10


@dataclass(frozen=True)
class Sheet:
    name: str
    answer: Answer
    verdict: str
    #: The answer in one sentence, and in a few more how far it can be trusted.
    headline: str
    assurance: str
    gauge: tuple[str, Chart] | None
    #: The metrics that no section shows.
    readings: list[Reading]
    #: The question's own paragraphs on what the answer beats, and how surely. The terminal shows these alone.
    margins: list[str]
    #: Errors and warnings.
    findings: list[Finding]
    #: The plan's decisions and what it meets; and how it was found and proved. A label and a sentence each.
    decisions: list[tuple[str, str]]
    method: list[tuple[str, str]]
    sections: list[Section]
    notes: list[Finding]


def sheet(name: str, answer: Answer) -> Sheet:
    form = answer.details.get("form", answer.question)
    module = import_module(f"icdsl.report.sections.{form}") if form in _MODULES else None
    sections = [*(module.sections(answer) if module else ())]
    titles = {section.title for section in sections}
    sections += (section for section in network.sections(answer) if section.title not in titles)
    elsewhere = {reading.key for section in sections for reading in section.readings}
    elsewhere.update(key for section in sections for key in section.covers)
    ordered = dict.fromkeys((*known_metrics(answer), *answer.metrics))
    own = module.headline(answer) if module and answer.status != "infeasible" else ""
    findings = list(_findings(answer))
    # Where there is no plan to use, the notes say what to do about it.
    urgent = [each for each in findings if each.severity != "note" or not answer.verified]
    return Sheet(
        name=name,
        answer=answer,
        verdict=_verdict(answer),
        headline=own or lead.without_plan(answer),
        assurance=lead.assurance(answer),
        gauge=lead.gauge(answer),
        readings=readings(answer, (key for key in ordered if key not in elsewhere)),
        margins=list(module.assurance(answer)) if module and hasattr(module, "assurance") else [],
        findings=urgent,
        decisions=list(_decisions(answer)),
        method=list(_method(answer)),
        sections=sections,
        notes=findings[len(urgent) :],
    )


def _verdict(answer: Answer) -> str:
    if answer.status == "infeasible":
        return "infeasible"
    if not answer.plan:
        return "no plan"
    if answer.status == "unknown":
        return "not accepted"
    return f"{answer.status}, {'verified' if answer.verified else 'but not accepted'}"


def _decisions(answer: Answer) -> Iterator[tuple[str, str]]:
    plan = (answer.plan.get("best") or {}).get("plan", {}) if answer.question == "study" else answer.plan
    if parallel := plan.get("parallel"):
        yield "Split", assignments(parallel.items())
    if cube := plan.get("fabric"):
        yield "Fabric", assignments(cube.items())
    if answer.objective and answer.baseline:
        yield "Baseline", _comparison(answer, answer.objective.metric)
    if required := requirements(answer):
        yield "Requires", "; ".join(_requirement(answer, each) for each in required)
    points = answer.plan.get("points") if answer.question == "study" else None
    varied = points[0]["params"] if points else ()
    if fixed := {name: value for name, value in answer.params.items() if name not in varied}:
        yield "Params", params.listed(answer, fixed)


def _method(answer: Answer) -> Iterator[tuple[str, str]]:
    if objective := answer.objective:
        value, bound = (_shown(answer, objective.metric, each) for each in (objective.value, objective.bound))
        modelled = f"{words(objective.metric)} is {value} in the cost model"
        if math.isfinite(objective.bound):
            yield "Gap", f"{figure(objective.gap, SHARE)}: {modelled}, and no plan in scope does better than {bound}"
        else:
            yield "Gap", f"unknown: {modelled}, and no bound was proved"
        yield "Scope", objective.scope
    if answer.method:
        yield "Found by", answer.method
    if answer.stopped in _STOPS:
        yield "Stopped", _STOPS[answer.stopped]


def _requirement(answer: Answer, each: Required) -> str:
    limit = f"{each.metric} {each.relation} {_shown(answer, each.metric, each.value)}"
    return f"{each.name} ({limit}) {'holds' if each.holds else 'does not hold'}"


def _comparison(answer: Answer, metric: str) -> str:
    assert answer.baseline
    theirs, ours, how = lead.beside_baseline(answer)
    if not 0 < theirs < math.inf:
        return answer.baseline.name
    side = lead.change(ours, theirs)
    return f"{answer.baseline.name}: {_shown(answer, metric, theirs)} {how}; this plan's {words(metric)} is {side}"


def _findings(answer: Answer) -> Iterator[Finding]:
    """Errors first."""
    alike: dict[tuple[Severity, str], list[Finding]] = {}
    for finding in sorted(answer.findings, key=lambda each: get_args(Severity).index(each.severity)):
        alike.setdefault((finding.severity, finding.code), []).append(finding)
    for (severity, code), findings in alike.items():
        yield from findings[:_MOST_ALIKE]
        if len(findings) > _MOST_ALIKE:
            yield Finding(severity, code, f"and {len(findings) - _MOST_ALIKE:,} more of these, which the JSON lists")


def _shown(answer: Answer, key: str, value: float) -> str:
    metric = metric_of(answer, key)
    return figure(value * metric.unit, metric.dimension)
