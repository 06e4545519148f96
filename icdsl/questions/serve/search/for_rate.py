"""Plans for a rate: the fleets that are accepted, the bound on them, and what can be had if there is none."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from icdsl.answer import Finding
from icdsl.base.units import show
from icdsl.cost.serving.replica import Role
from icdsl.questions.serve.problem import MetricLimits, Problem
from icdsl.questions.serve.search.corrections import PIPELINE_MARGIN, PlacedMix
from icdsl.questions.serve.search.fleets import FleetSearch
from icdsl.questions.serve.search.mixes import TIE, MixSearch
from icdsl.questions.serve.search.shortfall import without_any_plan
from icdsl.questions.serve.space import modes
from icdsl.spec import Requirement, Serve

#: At a given rate, each of these metrics is one of the MILP's sums, times or over the tokens a second.
_PER_TOKEN = {"cost_per_million_tokens": "cost", "energy_per_million_tokens": "power"}
_SUMS = ("tokens_per_second", "requests_per_second", "devices", "nodes", "cost", "power")
#: The highest rate that can be had is found to within this ratio, and sought down to this share of the capacity.
_PRECISION, _LEAST_SHARE = 1.03, 1e-3


def limits_at_rate(problem: Problem, asked: Sequence[Requirement]) -> MetricLimits:
    """The replicas must carry the rate. What they could carry beyond it is headroom, and meets no limit."""
    assert problem.demand.rate
    tokens, own = problem.demand.rate * problem.demand.output, []
    for each in asked:
        if each.metric in _PER_TOKEN:
            own.append(replace(each, metric=_PER_TOKEN[each.metric], value=each.value * tokens / 1e6))
        elif each.metric == "tokens_per_second_per_device" and each.value > 0:
            relation: Literal["<=", ">="] = "<=" if each.relation == ">=" else ">="
            own.append(replace(each, metric="devices", relation=relation, value=tokens / each.value))
        elif not each.metric.endswith("_per_second"):
            own.append(each)
    limits = MetricLimits.of(own)
    return replace(limits, low={**limits.low, "tokens_per_second": tokens})


def bound(search: MixSearch, limits: MetricLimits) -> float:
    """A plan is accepted only if it carries the rate in a steady state. So the MILP of that alone is a relaxation."""
    sums = [{name: value for name, value in side.items() if name in _SUMS} for side in (limits.low, limits.high)]
    return min(search.best(MetricLimits(*sums), mode).bound for mode in modes(search.problem.question))


def accepted(fleets: FleetSearch, first_only: bool = False) -> list[PlacedMix]:
    """The best first, and of equals the colocated. A pipeline is sought only where it would win by its margin."""
    found: list[PlacedMix] = []
    for pipelined in (False, True):
        below = found[0].value * (1 - PIPELINE_MARGIN) if found else math.inf
        for disaggregated in reversed(modes(fleets.problem.question)):
            fleets.search.budget.report(f"sizing {'disaggregated' if disaggregated else 'colocated'} replicas")
            if placed := fleets.cheapest(disaggregated, pipelined, below):
                found, below = [placed, *found], placed.value * (1 + 4 * TIE)
            if found and first_only:
                return found
    return found


def explain(
    fleets: FleetSearch, asked: Sequence[Requirement], *, proved: bool
) -> tuple[list[Finding], dict[str, float], bool]:
    """The highest rate that a plan is accepted at and, where some plan carries this one, the limits that it misses.

    Last, whether there is proved to be no plan: it was already, or even a replica that is nearly idle misses a limit.
    """
    if causes := without_any_plan(fleets.search):
        return causes, {}, True
    problem, findings, best = fleets.problem, [], {}
    assert problem.demand.rate
    names = ", ".join(f"`{each.name}`" for each in asked if not each.metric.endswith("_per_second"))
    top = min(problem.demand.rate, _capacity(fleets.search))
    low, latencies = float(f"{top * _LEAST_SHARE:.3g}"), [each for each in asked if "_time" in each.metric]
    idle = _at_rate(fleets, latencies, low) if top > 0 else None
    in_time = bool(idle and accepted(idle, first_only=True))
    most = _highest_rate(fleets, asked, low, top) if in_time else None
    proved |= not (in_time or fleets.search.budget.interrupted)
    wanted = f"no fleet {'' if proved else 'that was simulated '}carries {show(problem.demand.rate)} requests a second"
    wanted += f" within {names}" * bool(names)
    if most:
        best = {"requests_per_second": most, "tokens_per_second": float(f"{most * problem.demand.output * 0.9995:.4g}")}
        wanted += f", and the most that can be had is {show(most)}, or {show(best['tokens_per_second'])} tokens"
    elif 0 < top < problem.demand.rate:
        wanted += f", and none carries more than {show(top)} at any latency"
    findings.append(Finding("error", "out-of-reach", wanted))
    for each in (each for each in latencies if each.relation == "<="):
        if each.value < (figure := _least_latency(fleets, each.metric)) < math.inf:
            best[each.metric] = float(f"{figure * 1.0005:.4g}")
            findings.append(_too_slow(each, "at this rate the largest fleets", figure))
        elif idle and not in_time and each.value < (figure := _least_latency(idle, each.metric)) < math.inf:
            findings.append(_too_slow(each, "nearly idle replicas", figure))
    return findings, best, proved


def _too_slow(limit: Requirement, fleets: str, figure: float) -> Finding:
    unit = Serve.METRICS[limit.metric].dimension
    required = f"`{limit.name}` requires {limit.metric} <= {show(limit.value, unit)}"
    return Finding("error", "out-of-reach", f"{required}, and {fleets} give {show(figure, unit)} at best")


def _least_latency(fleets: FleetSearch, metric: str) -> float:
    """Among the sizings that reached all the devices. Disaggregated, they are of the role that decides this metric."""
    own: Role = "prefill" if metric.startswith("first") else "decode"
    roles = [fleets.sizings(own if apart else "both") for apart in modes(fleets.problem.question)]
    return min((each.metrics.get(metric, math.inf) for sizings in roles for each in sizings), default=math.inf)


def _at_rate(fleets: FleetSearch, asked: Sequence[Requirement], rate: float) -> FleetSearch:
    own = replace(fleets.problem, demand=replace(fleets.problem.demand, rate=rate))
    slower = replace(fleets.search, tables=replace(fleets.search.tables, problem=own))
    return FleetSearch(slower, limits_at_rate(own, asked), servers=fleets.servers)


def _highest_rate(fleets: FleetSearch, asked: Sequence[Requirement], low: float, missed: float) -> float | None:
    """By bisection, on rates of three figures. The one that comes back was accepted.

    It begins near the top, since a limit on the cost of a token also fails at a rate that is too low.
    """
    met = None
    while missed > (met or low) * _PRECISION and not fleets.search.budget.interrupted:
        rate = float(f"{max(math.sqrt((met or low) * missed), missed / 2):.3g}")
        met, missed = (rate, missed) if accepted(_at_rate(fleets, asked, rate), first_only=True) else (met, rate)
    return met


def _capacity(search: MixSearch) -> float:
    """The most requests a second of any plan at full load."""
    problem = search.problem
    full = replace(
        problem, demand=replace(problem.demand, rate=None), question=replace(problem.question, minimize=None)
    )
    own = replace(search, tables=replace(search.tables, problem=full))
    return -min(own.best(MetricLimits(), mode).bound for mode in modes(problem.question)) / problem.demand.output
