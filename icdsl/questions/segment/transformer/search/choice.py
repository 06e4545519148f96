"""The search's finalists and the baseline in the simulator, and why each of the others lost."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from icdsl.answer import Baseline, Finding
from icdsl.base.budget import Budget
from icdsl.base.codec import encode
from icdsl.base.diagnostics import Severity
from icdsl.base.units import TIME, show
from icdsl.cost.training.split import decisions, to_dict
from icdsl.questions.planner import OVERRULE, Candidate, Comparison, Simulated
from icdsl.questions.segment.decisions import literal
from icdsl.questions.segment.metrics import failures
from icdsl.questions.segment.pipeline_check import BASELINE_NO_FIT
from icdsl.questions.segment.transformer.candidate import PricedPlan
from icdsl.questions.segment.transformer.conditions import conditions_of
from icdsl.questions.segment.transformer.details import BaselinePlan, RunnerUp, TransformerDetails
from icdsl.questions.segment.transformer.measure import Measured, measure
from icdsl.questions.segment.transformer.networks import Networks
from icdsl.questions.segment.transformer.plan import Plan
from icdsl.questions.segment.transformer.problem import Problem
from icdsl.questions.segment.transformer.search.uniform import Search
from icdsl.sim.engine import Stopped

#: A difference in one kind of time is named if it is at least this part of the step.
NOTABLE = 0.002
#: From so many devices on a simulation takes most of a second. A finalist is then left out if the cost model has it
#: `OUT_OF_REACH` behind a simulated step, since it could hardly be 1% ahead in the simulator.
MANY_DEVICES, OUT_OF_REACH = 2048, 0.03
#: Of the time that is left, what the user's own baseline may take.
BASELINE_SHARE = 0.5


@dataclass(frozen=True)
class SimulatedPlan(Simulated):
    #: The step's seconds, by what they are spent on.
    time: Mapping[str, float] = field(default_factory=dict)


@dataclass
class Simulations:
    """Simulates each plan at most once."""

    problem: Problem
    networks: Networks
    budget: Budget
    done: dict[Plan, SimulatedPlan] = field(default_factory=dict)
    #: The whole runs of the plans that are near the fastest, of which one is likely to be chosen.
    runs: dict[Plan, Measured] = field(default_factory=dict)

    def of(self, candidate: Candidate[Plan]) -> SimulatedPlan | None:
        """None once there is no time left for it."""
        plan, question = candidate.plan, self.problem.question
        if plan not in self.done and not self.budget.interrupted:
            self.budget.report(f"simulating plan {len(self.done) + 1}")
            network = self.networks.of(plan.cube).network
            try:
                measured = measure(self.problem, plan, network, should_stop=lambda: bool(self.budget.interrupted))
            except Stopped:
                return None
            failed = failures(question, measured.metrics, measured.measurement)
            self.done[plan] = SimulatedPlan(measured.step_time, failed, time=measured.time_by_kind())
            self.runs[plan] = measured
            longest = min(run.value for run in self.done.values()) * (1 + OVERRULE)
            for slower in [each for each, run in self.runs.items() if run.step_time > longest]:
                del self.runs[slower]
        return self.done.get(plan)

    def contenders(self, search: Search) -> list[Candidate[Plan]]:
        """The finalists, and then other interleavings of the first while one could still overrule them all.

        Chunks of unequal size stall a pipeline in ways that the cost model does not see, so it errs on the fast side.
        """
        finalists = search.finalists
        contenders = []
        for candidate in (found.candidate(self.problem) for found in finalists):
            if self._in_reach(candidate):
                contenders.append(candidate)
                self.of(candidate)

        def to_beat() -> float:
            return min((run.value for run in map(self.of, contenders) if run), default=-math.inf) * (1 - OVERRULE)

        if finalists and finalists[0].value < to_beat():
            for found in search.variants(finalists[0].split, ["interleave"], to_beat()):
                if found not in finalists and found.value < to_beat():
                    contenders.append(found.candidate(self.problem))
        return contenders

    def _in_reach(self, candidate: Candidate[Plan]) -> bool:
        if candidate.plan in self.done or self.problem.space.devices < MANY_DEVICES:
            return True
        return all(run.failures or candidate.value < run.value * (1 + OUT_OF_REACH) for run in self.done.values())

    def runners_up(self, chosen: Candidate[Plan], finalists: list[Candidate[Plan]]) -> Iterator[RunnerUp]:
        for other in [each for each in finalists if each.plan != chosen.plan][: max(1, len(finalists) - 1)]:
            theirs, ours = self.of(other) if self._in_reach(other) else None, self.of(chosen)
            side = "faster" if other.value < chosen.value else "slower"
            reason = f"{abs(other.value / chosen.value - 1):.1%} {side} in the cost model"
            if theirs and ours and theirs.failures and not ours.failures:
                reason = theirs.failures[0].message
            elif theirs and ours and theirs.value >= ours.value:
                reason = f"{theirs.value / ours.value - 1:.1%} slower" + _differences(theirs, ours, ": ")
            elif theirs and ours and chosen.preferred:
                reason += f", but {chosen.preferred.replace('this one', 'the chosen plan')}"
            elif theirs and ours:
                reason += f", and under {OVERRULE:.0%} faster in the simulator"
            simulated = theirs.value if theirs else None
            yield RunnerUp(parallel=other.plan.parallel, value=other.value, simulated=simulated, reason=reason)


def _differences(slower: SimulatedPlan, faster: SimulatedPlan, lead: str) -> str:
    """Where the first spends more than the second, and where less, the largest first; after `lead`, if anywhere."""
    more = {kind: slower.time.get(kind, 0) - faster.time.get(kind, 0) for kind in (*slower.time, *faster.time)}
    notable = [kind for kind in sorted(more, key=lambda kind: -more[kind]) if abs(more[kind]) >= NOTABLE * faster.value]
    parts = [f"{show(abs(more[kind]), TIME)} {'more' if more[kind] > 0 else 'less'} {kind}" for kind in notable]
    return lead + ", ".join(parts) if parts else ""


def contrast(chosen: Plan, other: Plan) -> str:
    if not other.uniform:
        return "with stages that differ"
    ours, theirs = decisions(chosen.split).items(), decisions(other.split).items()
    differing = (f"{name} {literal(own)}" for name, own in theirs if (name, own) not in ours)
    return ", ".join(differing).replace('"', "") or "other cuts"


@dataclass(frozen=True)
class Reference:
    """The plan to compare with, if there is one."""

    name: str
    found: Candidate[Plan] | None
    findings: tuple[Finding, ...] = ()
    #: Those of its own software, if it has one.
    apart: Simulations | None = None

    def simulated(self, simulations: Simulations) -> SimulatedPlan | None:
        return (self.apart or simulations).of(self.found) if self.found else None


def reference_of(search: Search) -> Reference:
    """The question's `baseline`, for which the search need not have run; or else the best plan with even cuts."""
    problem, findings, apart = search.problem, [], None
    if given := problem.question.baseline:
        if given.software:
            problem = problem.with_software(given.software)
            apart = Simulations(problem, search.networks, search.budget)
        # The user runs it already, so it need keep no reserve and no `require`.
        theirs = problem.with_space(pins=given.parallel, cuts=given.stage_cuts, chunks=given.chunks)
        theirs = replace(theirs, reserve=0, memory_required=np.inf, native_loss=False)
        with search.budget.share(BASELINE_SHARE) as share:
            aside = replace(search, budget=share).aside
            name, plans = "your baseline", aside(theirs)
            if not plans and not share.interrupted and (plans := aside(replace(theirs, reserve=-np.inf))):
                findings.append(BASELINE_NO_FIT)
    else:
        name, plans = "even cuts", _even(search)
    if not plans:
        why = "there was no time to find a" if search.budget.stopped or search.budget.timed_out else "memory allows no"
        findings.append(Finding("note", "no-baseline", f"{why} plan with {name}"))
    return Reference(name, plans[0].candidate(problem) if plans else None, tuple(findings), apart)


def against_baseline(reference: Reference, simulations: Simulations, chosen: Candidate[Plan]) -> Comparison:
    problem, found, findings = simulations.problem, reference.found, list(reference.findings)
    if not found:
        return Comparison(findings=findings)
    simulated, ours = reference.simulated(simulations), simulations.of(chosen)
    if simulated and ours:
        gain, given = 1 - ours.value / simulated.value, bool(problem.question.baseline)
        low, high = conditions_of(problem, [stage.split for stage in chosen.plan.stages]).ratios["step_time"]
        error = (high - low) / 2
        within = f", which is within the prediction's error of ±{error:.0%}" * (NOTABLE <= gain < error)
        if gain >= 0:
            message = f"{gain:.1%} less time than {reference.name}{within}"
            message += _differences(simulated, ours, "; the baseline has ") * given
        else:
            message = f"{-gain:.1%} more time than your baseline, which the job's pins or the reserve rule out"
        if given or within:
            severity: Severity = "note" if gain > -0.01 else "warning"
            findings.append(Finding(severity, "against-baseline", f"this plan takes {message}"))
    plan = BaselinePlan(to_dict(found.plan.split), tuple(found.plan.layers), simulated.time if simulated else {})
    baseline = Baseline(reference.name, found.value, simulated.value if simulated else None)
    return Comparison(baseline, findings, encode(TransformerDetails(baseline=plan)))


def _even(search: Search) -> list[PricedPlan]:
    """Where the question gives its cuts, the baseline has as many stages."""
    problem, cuts = search.problem, search.problem.space.cuts
    if isinstance(cuts, tuple):
        each, more = divmod(len(problem.layers), len(cuts))
        even = tuple(each + (stage < more) for stage in range(len(cuts)))
        return search.aside(problem.with_space(cuts=even)) if each else search.best
    if cuts == "even":
        return search.best
    if not search.finds_even:
        return search.aside(problem.with_space(cuts="even"))
    return [search.even] if search.even else []
