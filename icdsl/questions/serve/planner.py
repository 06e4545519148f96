"""The planner of a model's replicas."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cmp_to_key
from typing import TYPE_CHECKING

from icdsl.answer import Finding
from icdsl.base.budget import DEFAULT_GAP, Budget
from icdsl.base.codec import encode
from icdsl.base.units import SHARE, show
from icdsl.cost.serving.replica import Role
from icdsl.milp import Solution
from icdsl.model.transformer import model_graph
from icdsl.questions.fabric import with_costs
from icdsl.questions.measurement import Measurement
from icdsl.questions.options import Options
from icdsl.questions.planner import Bound, Candidate, Comparison, Infeasible, PlanMilp, Planner, SearchResult, improves
from icdsl.questions.runner import choose
from icdsl.questions.serve import check
from icdsl.questions.serve.details import Details
from icdsl.questions.serve.measure import measure, measure_exactly
from icdsl.questions.serve.plan import Plan
from icdsl.questions.serve.problem import MetricLimits, Problem, problem_of
from icdsl.questions.serve.search import comparison, shortfall
from icdsl.questions.serve.search.candidates import PriceTables
from icdsl.questions.serve.search.corrections import (
    PIPELINE_MARGIN,
    PlacedMix,
    dominated,
    simulated_mix,
    with_corrections,
)
from icdsl.questions.serve.search.formulation import MixProgram
from icdsl.questions.serve.search.mixes import MixSearch
from icdsl.questions.serve.space import choices, layouts, modes, pins_of, scope
from icdsl.questions.serve.validate import every_split_cuts, past_context
from icdsl.spec import Requirement, Serve
from icdsl.spec.network import TOKEN_METRICS

if TYPE_CHECKING:
    import networkx as nx


_AT_A_RATE = "; of the requests, only that the replicas carry their rate, so headroom for latency shows as a gap"


class ServePlanner(Planner[Plan]):
    stored = Plan

    def __init__(self, question: Serve, budget: Budget) -> None:
        self.question, self.problem = question, problem_of(question)

    def given(self) -> Measurement:
        question, problem = self.question, self.problem
        demand = problem.demand.rate or question.clients
        idle = "no demand is given, as in `requests { per_second = 40 }`: any rate will do"
        assumptions = (*problem.assumptions, *[idle] * bool(question.minimize and not demand))
        return Measurement(problem.fixed_metrics, assumptions=assumptions)

    def search(self, options: Options, budget: Budget) -> SearchResult[Plan] | Infeasible[Plan]:
        search = MixSearch(PriceTables(self.problem, budget), options.solver, budget)
        if self.problem.demand.rate:
            return self._for_rate(search, options.exact)[2]
        limits, found, bound = _best_plans(search, _constraints(self.problem), options.exact)
        if not found:
            return self._without_plan(search, bound)
        baseline = comparison.baseline(search, limits, found, options.exact)
        plans = [*found, baseline] if baseline and False in modes(self.question) else found

        def compare(candidate: Candidate[Plan]) -> Comparison:
            budget.report("tracing throughput against TPOT")
            chosen = _placed(plans, candidate)
            details = Details(curve=comparison.curve(search, limits, chosen), search={"simulated": len(found)})
            return replace(comparison.against(baseline, chosen, budget.gap), details=encode(details))

        return replace(self._result(plans, bound), compare=compare)

    def milp(self, budget: Budget) -> PlanMilp[Plan] | SearchResult[Plan] | Infeasible[Plan]:
        """That of the set of compatible replicas in which the best plan lies."""
        search = MixSearch(PriceTables(self.problem, budget), Options.solver, budget)
        if self.problem.demand.rate:
            limits, found, result = self._for_rate(search, exact=False)
        else:
            limits, found, bound = _best_plans(search, _constraints(self.problem), exact=False)
            result = self._result(found, bound) if found else self._without_plan(search, bound)
        if isinstance(result, Infeasible) or not found:
            return result
        compatible, compare = _placed(found, choose(self.question, result)[0]).mix.compatible, result.compare
        bound = result.bound.value * (1 if self.problem.minimizes else -1)
        written = MixProgram(self.problem, compatible, limits)

        def read(solution: Solution, unchanged: bool, options: Options, budget: Budget) -> SearchResult[Plan]:
            own = MixSearch(replace(search.tables, budget=budget), options.solver, budget)
            placed = simulated_mix(own, written.read(solution), limits, options.exact)
            # A caller's constraint can hold the rate's variable below the rate of the replicas that were chosen. The
            # solver's bound is then not one on this plan, and the runner would take the difference for a tolerance.
            holds = solution.bound <= placed.value + DEFAULT_GAP * abs(placed.value)
            within = "the plans of this one MILP, under all its constraints"
            result = self._result([placed], max(bound, solution.bound) if holds else bound, within)
            if self.problem.demand.rate:
                return replace(result, compare=lambda chosen: Comparison(compare(found[0].candidate).baseline))
            baseline = comparison.baseline(own, limits, [placed], options.exact)
            return replace(result, compare=lambda chosen: comparison.against(baseline, placed, budget.gap))

        decisions = {"replicas": written.replicas, "tokens_per_second": [written.rate]}
        candidates = [encode(each.setting()) for each in compatible.candidates]
        fixed = {"disaggregate": compatible.disaggregated, "candidates": candidates}
        return PlanMilp(written.program, decisions, fixed, read)

    def structural_errors(self, plan: Plan) -> Iterable[Finding]:
        return check.structural_errors(self.problem, plan)

    def measure(self, plan: Plan, options: Options, budget: Budget) -> Measurement:
        budget.report("checking the plan")
        problem = self.problem
        findings = [*check.violations(problem, plan.replicas), *check.idle(problem, plan.replicas), *_too_long(problem)]
        findings += check.spanning(problem, plan.replicas)
        findings += [Finding("warning", each.code, each.message) for each in problem.demand.warnings]
        if not (found := measure_exactly(problem, plan, budget.cancelled) if options.exact else measure(problem, plan)):
            return Measurement(findings=[*findings, Finding("error", "not-simulated", "the simulation was cancelled")])
        return Measurement(findings=findings) | found.measurement()

    def graphs(self) -> "dict[str, nx.Graph[str]]":
        model = model_graph(self.problem.model, round(self.problem.demand.prompt))
        return {"cluster": self.problem.network.topology.graph(), "model": model}

    def _for_rate(
        self, search: MixSearch, exact: bool
    ) -> tuple[MetricLimits, list[PlacedMix], SearchResult[Plan] | Infeasible[Plan]]:
        """The limits as the MILP takes them, the plans that compete, and the result."""
        from icdsl.questions.serve.search import for_rate
        from icdsl.questions.serve.search.fleets import FleetSearch

        asked, budget = _constraints(self.problem), search.budget
        limits = for_rate.limits_at_rate(self.problem, asked)
        if causes := _impossible(self.problem):
            return limits, [], Infeasible(causes)
        fleets, bound = FleetSearch(search, limits, exact), for_rate.bound(search, limits)
        plans = for_rate.accepted(fleets) if bound < math.inf else []
        if not plans and fleets.gave_up:
            return limits, fleets.simulated, self._result(fleets.simulated, bound)
        if not plans:
            budget.report("looking for the highest rate that can be had")
            fleets.search = replace(search, budget=replace(budget.afresh(), work=2**31))
            pinned = self._pinned(budget)
            findings, best, proved = for_rate.explain(fleets, asked, proved=bound == math.inf or bool(pinned))
            return limits, [], Infeasible(findings, encode(Details(best=best)), pinned, proved)
        simulated, baseline = len(fleets.simulated), fleets.baseline()
        plans += [baseline] if baseline and False in modes(self.question) else []

        def compare(candidate: Candidate[Plan]) -> Comparison:
            against = comparison.against(baseline, _placed(plans, candidate), budget.gap)
            return replace(against, details=encode(Details(search={"simulated": simulated})))

        return limits, plans, replace(self._result(plans, bound), compare=compare)

    def _result(self, plans: Sequence[PlacedMix], bound: float, within: str = "") -> SearchResult[Plan]:
        """`bound` is on the search's minimized value. Of equal plans the first leads, which is not disaggregated."""
        alike = self.problem.needs_like_prefill and True in modes(self.question)
        within = within or scope(self.question, self.problem.model) + "; prefill replicas that are alike" * alike
        within += _AT_A_RATE * bool(self.problem.demand.rate)
        return SearchResult(
            Bound(self.problem.goal, bound, within)
            if self.problem.minimizes
            else Bound("tokens_per_second", -bound, within, "maximize"),
            _candidates(plans),
            lambda candidate: _placed(plans, candidate).simulation,
        )

    def _without_plan(self, search: MixSearch, bound: float) -> SearchResult[Plan] | Infeasible[Plan]:
        problem, budget = self.problem, search.budget
        if causes := _impossible(problem):
            return Infeasible(causes)
        if bound < math.inf:
            return self._result([], bound)
        budget.report("looking for the nearest feasible limits")
        unlimited = replace(search, budget=replace(budget.afresh(), work=2**31))
        findings, best = shortfall.explain(unlimited, _constraints(problem))
        return Infeasible(findings, encode(Details(best=best)), self._pinned(budget))

    def _pinned(self, budget: Budget) -> Plan | None:
        """The plan, if the question leaves no choice. A rate needs no `concurrency`."""
        problem, question = self.problem, self.question
        pins = pins_of(question, "both")
        splits = layouts(problem.model, replace(pins, data=pins.data or (1,)))
        loads = choices(question.clients or pins.concurrency or problem.demand.rate or None)
        if len(splits) == len(loads) == len(choices(question.replicas)) == 1:
            forced = MixSearch(PriceTables(problem, budget, forced=True), Options.solver, budget)
            if mix := forced.best(MetricLimits(), modes(question)[0]).mix:
                return simulated_mix(forced, mix, MetricLimits(), exact=False).plan
        return None


def _candidates(plans: Sequence[PlacedMix]) -> list[Candidate[Plan]]:
    """The best first, but for those with a pipeline."""
    ranked = sorted(plans, key=cmp_to_key(_order))
    plain, staged = ([each.candidate for each in ranked if each.pipelined == has] for has in (False, True))
    if not (plain and staged):
        return plain + staged
    why = f"no measured run has a pipeline, so one must win by {show(PIPELINE_MARGIN, SHARE)}"
    preferred = why * ranked[0].pipelined
    return [
        *(replace(each, preferred=preferred) for each in plain),
        *(replace(each, margin=PIPELINE_MARGIN) for each in staged),
    ]


def _order(one: PlacedMix, other: PlacedMix) -> int:
    return improves(other.value, one.value) - improves(one.value, other.value)


def _placed(plans: Sequence[PlacedMix], candidate: Candidate[Plan]) -> PlacedMix:
    return next(each for each in plans if each.plan is candidate.plan)


def _best_plans(
    search: MixSearch, asked: list[Requirement], exact: bool
) -> tuple[MetricLimits, list[PlacedMix], float]:
    """The limits, the plans that were simulated, and a lower bound on the value of all plans."""
    limits, found, bound = MetricLimits.of(asked), list[PlacedMix](), math.inf
    for disaggregated in () if _impossible(search.problem) else modes(search.problem.question):
        if found and search.budget.interrupted:
            return limits, found, -math.inf
        search.budget.report(f"planning {'disaggregated' if disaggregated else 'colocated'} prefill and decode")
        first = search.best(limits, disaggregated)
        bound = min(bound, first.bound)
        if not dominated(first.value, found):
            found += with_corrections(search, first, limits, exact)
    if any(each.pipelined for each in found):
        search.budget.report("planning without pipelines")
        plain, known = replace(search, tables=replace(search.tables, unpipelined=True)), [each.plan for each in found]
        for disaggregated in modes(search.problem.question):
            first = plain.best(limits, disaggregated)
            if not dominated(first.value, [each for each in found if not each.pipelined]):
                found += [each for each in with_corrections(plain, first, limits, exact) if each.plan not in known]
    if not found and any(each.metric == "transfer_time" for each in asked):
        # A simulated figure proves nothing impossible: the best plan comes back, and is not accepted.
        return _best_plans(search, [each for each in asked if each.metric != "transfer_time"], exact)
    return limits, found, bound


def _constraints(problem: Problem) -> list[Requirement]:
    """The requirements that a choice of replicas can meet. The whole cluster's cost for a token is one on the rate."""
    asked = [each for each in problem.question.requirements if each.metric not in problem.fixed_metrics]
    if any(each.metric in TOKEN_METRICS for each in asked):
        at_one = with_costs(Measurement({"tokens_per_second": 1}), problem.network, problem.question).metrics
        for index, each in enumerate(asked):
            if each.metric in TOKEN_METRICS and each.metric in at_one and each.relation == "<=" and each.value > 0:
                rate = at_one[each.metric] / each.value
                asked[index] = replace(each, metric="tokens_per_second", relation=">=", value=rate)
    return asked


def _too_long(problem: Problem) -> list[Finding]:
    excess = past_context(problem.question, problem.model)
    return [Finding("error", "sequence-too-long", excess)] if excess else []


def _impossible(problem: Problem) -> list[Finding]:
    """What no choice of replicas changes."""
    causes = _too_long(problem)
    question, fixed = problem.question, problem.fixed_metrics
    roles: list[Role] = ["both", "prefill"] if modes(question) == (True,) else ["both"]
    cuts = (every_split_cuts(problem.model, problem.service.stored, pins_of(question, role)) for role in roles)
    causes += [Finding("error", "bad-split", "; ".join(cut)) for cut in dict.fromkeys(cuts) if cut]
    if rate := problem.demand.rate:
        fixed = {**fixed, "requests_per_second": rate, "tokens_per_second": rate * problem.demand.output}
    for each in question.requirements:
        if each.metric in fixed and not each.holds(fixed[each.metric]):
            size = show(fixed[each.metric], Serve.METRICS[each.metric].dimension)
            message = f"`{each.name}` limits {each.metric}, which is {size} for every plan"
            causes.append(Finding("error", "out-of-reach", message))
    return causes
