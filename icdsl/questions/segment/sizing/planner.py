"""The planner of a transformer's split together with its number of nodes, its batch, or both."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from icdsl.answer import Baseline, Finding
from icdsl.base.budget import Budget
from icdsl.base.codec import Count, decode, encode
from icdsl.base.diagnostics import SpecError
from icdsl.base.units import TIME, show
from icdsl.base.wording import counted
from icdsl.questions import runner
from icdsl.questions.measurement import Measurement
from icdsl.questions.options import Options
from icdsl.questions.planner import Bound, Candidate, Comparison, Infeasible, PlanMilp, Planner, SearchResult, Simulated
from icdsl.questions.segment.sizing.search import Size, Sizes, SizeSearch
from icdsl.questions.segment.sizing.validate import baseline_devices, device_counts
from icdsl.questions.segment.transformer.details import TransformerDetails
from icdsl.questions.segment.transformer.networks import Networks
from icdsl.questions.segment.transformer.plan import Plan, StoredPlan
from icdsl.questions.segment.transformer.planner import TransformerPlanner, scope_of, with_room_for_loss
from icdsl.questions.segment.transformer.search.choice import reference_of
from icdsl.questions.segment.transformer.search.uniform import Search
from icdsl.questions.segment.transformer.splits import NoSplit, layouts
from icdsl.spec import Segment

if TYPE_CHECKING:
    import networkx as nx

#: Of the time limit, what the search of the sizes may take. The rest is for the chosen size's own plan.
_SIZING_SHARE = 0.75
#: Sizes that are planned and simulated, until one meets the requirements in the simulator too.
_MOST_TRIED = 4


class StoredSizedPlan(StoredPlan, frozen=True, omit_defaults=True):
    """With the batch that was chosen."""

    global_batch: Count | None = None


@dataclass(frozen=True)
class SizedPlan:
    plan: Plan
    batch: int


@dataclass(frozen=True)
class _Planned:
    """One size's own search, and the plan that it chose."""

    size: Size
    found: SearchResult[Plan]
    chosen: Candidate[Plan]
    notes: list[Finding]

    @property
    def run(self) -> Simulated | None:
        return self.found.simulate(self.chosen)


class SizingPlanner(Planner[SizedPlan]):
    """With `minimize`, the least `training_cost`. Without, the batch that gives the most tokens a second."""

    stored = StoredSizedPlan

    def __init__(self, question: Segment, budget: Budget) -> None:
        self.question, self._budget = question, budget
        self._sizes, self._planners = Sizes(replace(question, baseline=None)), dict[Size, TransformerPlanner]()
        self._whole = [Size(question.cluster.device_count, batch) for batch in question.trained.batches]
        self._theirs: Comparison | None = None

    def given(self) -> Measurement:
        return self._planner(self._whole[0]).given()

    def search(self, options: Options, budget: Budget) -> SearchResult[SizedPlan] | Infeasible[SizedPlan]:
        # A time limit must not cost the user their baseline.
        self._theirs = self._own_run(budget) if self.question.baseline else None
        return self._cheapest(options, budget) if self.question.minimize else self._fastest(options, budget)

    def _fastest(self, options: Options, budget: Budget) -> SearchResult[SizedPlan] | Infeasible[SizedPlan]:
        outcomes = [self._planned(size, options, budget) for size in self._whole if self._has_split(size)]
        if all(isinstance(each, Infeasible) for each in outcomes):
            return self._nothing_fits(options, budget)
        planned = [each for each in outcomes if isinstance(each, _Planned)]
        steps = {each.size: each.found.bound.value for each in planned}
        most = max((self._value(size, step) if step else math.inf for size, step in steps.items()), default=math.inf)
        within = f"each of the job's batches; {planned[0].found.bound.scope}" if planned else ""
        bound = Bound("tokens_per_second", math.inf if None in outcomes else most, within, "maximize")
        return self._result(bound, sorted(planned, key=lambda each: -self._value(each.size, each.chosen.value)))

    def _cheapest(self, options: Options, budget: Budget) -> SearchResult[SizedPlan] | Infeasible[SizedPlan]:
        with budget.share(_SIZING_SHARE) as share:
            search = SizeSearch(self._sizes, share, options.solver)
            search.run()
        counts = f"every count of the cluster's first nodes up to {len(device_counts(self.question)):,}, and each batch"
        within = scope_of(with_room_for_loss(self._sizes.problem(self._whole[0])))
        bound = Bound("training_cost", search.bound, f"{counts}; {within}")
        if not (fastest := search.fastest()):
            return self._nothing_fits(options, budget) if search.bound == math.inf else SearchResult(bound)
        planned = []
        for size in search.accepted()[:_MOST_TRIED] or [fastest]:
            if isinstance(outcome := self._planned(size, options, budget), _Planned):
                planned.append(outcome)
                if not (outcome.run and outcome.run.failures):
                    break
        found = self._result(bound, planned, search)
        if search.bound < math.inf:
            return found
        days = show(self._sizes.metrics(fastest, search.steps[fastest])["training_time"], TIME)
        message = f"no count of these nodes meets every `require`; the fastest that was found takes {days}"
        return replace(found, bound=bound._replace(value=0), out_of_reach=[Finding("error", "out-of-reach", message)])

    def _result(
        self, bound: Bound, planned: list[_Planned], search: SizeSearch | None = None
    ) -> SearchResult[SizedPlan]:
        by_plan = {SizedPlan(each.chosen.plan, each.size.batch): each for each in planned}

        def simulate(candidate: Candidate[SizedPlan]) -> Simulated | None:
            own = by_plan[candidate.plan]
            return own.run and replace(own.run, value=self._value(own.size, own.run.value))

        def compare(candidate: Candidate[SizedPlan]) -> Comparison:
            own = by_plan[candidate.plan]
            details = {key: value for key, value in own.found.compare(own.chosen).details.items() if key != "baseline"}
            details |= encode(TransformerDetails(sizes=tuple(search.curve()) if search else None))
            theirs = self._theirs or Comparison(self._baseline(planned, search))
            return Comparison(theirs.baseline, [*own.notes, *theirs.findings], details)

        def contrast(chosen: SizedPlan, other: SizedPlan) -> str:
            return f"{counted(len(other.plan.devices), 'device')} and a batch of {other.batch:,}"

        candidates = [
            Candidate(plan, self._value(own.size, own.chosen.value), own.chosen.method) for plan, own in by_plan.items()
        ]
        return SearchResult(bound, candidates, simulate, compare, contrast)

    def _own_run(self, budget: Budget) -> Comparison:
        """The user's own split, at the first batch."""
        first = self._whole[0]
        size = Size(baseline_devices(self.question) or first.devices, first.batch)
        problem = self._sizes.problem(size)
        problem = replace(problem, question=replace(problem.question, baseline=self.question.baseline))
        reference = reference_of(Search(problem, Networks(self.question.cluster), budget))
        found = Baseline(reference.name, self._value(size, reference.found.value)) if reference.found else None
        return Comparison(found, reference.findings)

    def _baseline(self, planned: list[_Planned], search: SizeSearch | None) -> Baseline:
        """The fastest size, or else the first batch."""
        if search and (fastest := search.fastest()):
            name = f"the fastest plan, on {counted(fastest.devices, 'device')}"
            return Baseline(name, self._value(fastest, search.steps[fastest]))
        own = min(planned, key=lambda each: self._whole.index(each.size))
        return Baseline(f"a batch of {own.size.batch:,}", self._value(own.size, own.chosen.value))

    def _value(self, size: Size, step: float) -> float:
        return self._sizes.metrics(size, step)[self.question.minimize or "tokens_per_second"]

    def _planned(self, size: Size, options: Options, budget: Budget) -> _Planned | Infeasible[Plan] | None:
        """None if the search stopped before it had a plan."""
        own = budget.afresh()
        found = self._planner(size).search(options, own)
        budget.timed_out |= own.interrupted == "time"
        if isinstance(found, Infeasible):
            return found
        return _Planned(size, found, *runner.choose(self.question, found)) if found.candidates else None

    def _has_split(self, size: Size) -> bool:
        try:
            layouts(self._sizes.problem(size).space)
        except NoSplit:
            return False
        return True

    def _nothing_fits(self, options: Options, budget: Budget) -> SearchResult[SizedPlan] | Infeasible[SizedPlan]:
        """Why not, on the most devices."""
        counts = device_counts(self.question)[::-1][: None if self.question.minimize else 1]
        sizes: Iterator[Size] = (Size(devices, each.batch) for devices in counts for each in self._whole)
        found = self._planner(next(filter(self._has_split, sizes), self._whole[0])).search(options, budget)
        if isinstance(found, Infeasible):
            return Infeasible(found.findings, found.details)
        return SearchResult(Bound("training_cost", 0, found.bound.scope))

    def _planner(self, size: Size) -> TransformerPlanner:
        if size not in self._planners:
            problem = self._sizes.problem(size)
            self._planners[size] = TransformerPlanner(problem.question, self._budget, problem)
        return self._planners[size]

    def planner_of(self, sized: SizedPlan) -> TransformerPlanner:
        devices = len(sized.plan.devices) if self.question.minimize else self._whole[0].devices
        return self._planner(Size(devices, sized.batch))

    def milp(self, budget: Budget) -> PlanMilp[SizedPlan]:
        message = "each count of nodes and each batch has a MILP of its own"
        remedy = "leave out `minimize`, and give one `global_batch`"
        raise SpecError(self.question.diagnostic("minimize", "too-large", message, remedy))

    def structural_errors(self, plan: SizedPlan) -> Iterable[Finding]:
        if plan.batch not in self.question.trained.batches:
            return [Finding("error", "bad-split", f"the plan's `global_batch` of {plan.batch:,} is none of the job's")]
        return self.planner_of(plan).structural_errors(plan.plan)

    def measure(self, plan: SizedPlan, options: Options, budget: Budget) -> Measurement:
        """Nodes that the cheapest plan leaves idle are no waste, but the cluster's figures count them."""
        figures = self.planner_of(plan).measure(plan.plan, options, budget)
        kept = [each for each in figures.findings if each.code != "idle-devices" or not self.question.minimize]
        counts, used = device_counts(self.question), len(plan.plan.devices)
        if self.question.minimize and used < counts[-1]:
            message = (
                f"the cluster's cost and power and the network's bill are of all {len(counts):,} nodes; "
                f"to price what the plan needs, plan again on {bisect_left(counts, used) + 1:,}"
            )
            kept.append(Finding("note", "whole-cluster", message))
        return replace(figures, findings=kept)

    def graphs(self) -> "dict[str, nx.Graph[str]]":
        return self._planner(self._whole[0]).graphs()

    def load(self, document: Mapping[str, Any]) -> SizedPlan:
        batch = decode(document, StoredSizedPlan, "plan").global_batch
        return SizedPlan(Plan.from_dict(document), batch or self._whole[0].batch)

    def save(self, plan: SizedPlan) -> dict[str, Any]:
        return plan.plan.to_dict() | {"global_batch": plan.batch}
