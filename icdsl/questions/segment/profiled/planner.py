"""The planner of a profiled graph."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import networkx as nx

from icdsl.answer import Baseline, Finding
from icdsl.base.budget import Budget
from icdsl.base.codec import encode
from icdsl.base.diagnostics import SpecError
from icdsl.base.render import printable
from icdsl.milp import Solution
from icdsl.questions.fabric import with_network
from icdsl.questions.measurement import Measurement
from icdsl.questions.options import Options
from icdsl.questions.planner import Bound, Candidate, Comparison, Infeasible, PlanMilp, Planner, SearchResult, Simulated
from icdsl.questions.ranges import unmeasured_step, with_ranges
from icdsl.questions.segment.metrics import failures
from icdsl.questions.segment.profiled import check, explain, formulation
from icdsl.questions.segment.profiled.details import ProfiledDetails
from icdsl.questions.segment.profiled.groups import OperatorSplit, groups_of
from icdsl.questions.segment.profiled.plan import ProfiledPlan, ProfiledStage
from icdsl.questions.segment.profiled.problem import Problem, problem_of
from icdsl.questions.segment.profiled.search import Search
from icdsl.questions.segment.profiled.traffic import measured, modelled
from icdsl.readers.models.profile import Id
from icdsl.spec import Segment

_TEXTS = ("name", "colour")
_BASELINE = "cuts that balance compute alone"


class ProfiledPlanner(Planner[ProfiledPlan]):
    stored = ProfiledPlan

    def __init__(self, question: Segment, budget: Budget) -> None:
        self.question, self.problem = question, problem_of(question)
        self._simulated = cache(lambda plan, exact: measured(self.problem, plan, exact=exact))

    def given(self) -> Measurement:
        return Measurement(assumptions=self.problem.assumptions, details=encode(ProfiledDetails(form="profiled")))

    def search(self, options: Options, budget: Budget) -> SearchResult[ProfiledPlan] | Infeasible[ProfiledPlan]:
        problem, search = self.problem, Search(self.problem, options.solver, budget)
        if misfits := tuple(explain.misfits(problem, search.groups)):
            return Infeasible(misfits)
        baseline = search.baseline()
        search.find()
        search.prove()
        bound = Bound("step_time", search.bound, problem.scope)
        if search.best is None:
            return Infeasible([explain.no_fit(problem)]) if search.closed else SearchResult(bound)
        splits = [search.best, *filter(None, self._rivals(baseline, options, budget))]

        def simulate(candidate: Candidate[ProfiledPlan]) -> Simulated | None:
            if budget.interrupted:
                return None
            budget.report("simulating the candidates")
            step_time = self._simulated(candidate.plan, options.exact).step_time
            whole = partial(self.measure, candidate.plan, options, budget)
            return Simulated(step_time, failures(self.question, {"step_time": step_time}, whole))

        candidates = [_candidate(problem, split) for split in splits]
        return SearchResult(bound, candidates, simulate, lambda _: self._compare(baseline, options, search.proof))

    def milp(self, budget: Budget) -> PlanMilp[ProfiledPlan] | Infeasible[ProfiledPlan]:
        """That of the whole split. Its decision `stage` has a variable for each node, in the order of the file."""
        problem, groups = self.problem, groups_of(self.problem)
        if misfits := tuple(explain.misfits(problem, groups)):
            return Infeasible(misfits)
        places = formulation.places_of(groups)
        if (size := formulation.size(groups, places[-1].stage + 1)) > formulation.LARGEST:
            message = f"the MILP would have about {size:,} coefficients, and the limit is {formulation.LARGEST:,}"
            raise SpecError(self.question.diagnostic(None, "too-large", message, "split over fewer devices"))
        program = formulation.SplitProgram(groups, places, groups.floor)
        stages = program.stage_variables()

        def read(solution: Solution, unchanged: bool, options: Options, budget: Budget) -> SearchResult[ProfiledPlan]:
            scope = f"{problem.scope}, under the MILP's constraints"
            bound = Bound("step_time", max(groups.floor, solution.bound * program.unit), scope)
            split, baseline = program.split(solution), Search(problem, options.solver, budget).baseline()
            candidates = [_candidate(problem, split)] if split else []
            return SearchResult(bound, candidates, compare=lambda _: self._compare(baseline, options, None))

        return PlanMilp(program.program, {"stage": [stages[group] for group in groups.of.tolist()]}, {}, read)

    def structural_errors(self, plan: ProfiledPlan) -> Iterable[Finding]:
        return check.structural_errors(self.problem, plan)

    def measure(self, plan: ProfiledPlan, options: Options, budget: Budget) -> Measurement:
        problem = self.problem
        budget.report("simulating the pipeline" if problem.site else "checking the plan")
        period = self._simulated(plan, options.exact)
        memories = (load.memory for load, stage in zip(period.loads, plan.stages, strict=True) if not stage.cpu)
        metrics = {"step_time": period.step_time, "peak_memory": max(memories, default=0.0)}
        stages, cuts = tuple(explain.stages(problem, plan, period)), tuple(explain.cuts(problem, plan, period))
        details = ProfiledDetails(stages=stages, cuts=cuts, capacity=problem.capacity)
        figures = Measurement(metrics, check.violations(problem, plan), details=encode(details))
        figures = with_ranges(figures, unmeasured_step("a pipeline of a profiled graph"))
        return with_network(figures, period.run, self.question) if period.run else figures

    def graphs(self) -> "dict[str, nx.Graph[str]]":
        problem = self.problem
        # `repr` keeps the ids 1 and "1" apart.
        operators, names = problem.profile.operators, [repr(each.id) for each in problem.profile.operators]
        model: nx.DiGraph[str] = nx.DiGraph()
        for name, operator in zip(names, operators, strict=True):
            traits = {key: value for key, value in vars(operator).items() if key != "id" and value is not None}
            model.add_node(name, **traits | {key: printable(str(traits[key])) for key in traits.keys() & _TEXTS})
        for tensor, cost in zip(problem.profile.tensors, problem.costs, strict=True):
            size = {} if tensor.size is None else {"size": tensor.size}
            for reader in tensor.readers:
                model.add_edge(names[tensor.source], names[reader], cost=cost, **size)
        return {"model": model} | ({"cluster": problem.site.network.topology.graph()} if problem.site else {})

    def _rivals(self, baseline: OperatorSplit | None, options: Options, budget: Budget) -> list[OperatorSplit | None]:
        """What the simulator may prefer on a cluster. Where links differ, the best plan for the slowest is one."""
        problem = self.problem
        if problem.site is None or budget.interrupted:
            return []
        if len(problem.site.prices) == 1:
            return [baseline]
        cautious = Search(replace(problem, price=problem.site.prices[-1]), options.solver, budget.afresh())
        cautious.find()
        best = cautious.best
        return [baseline, best and replace(best, value=modelled(problem, _candidate(problem, best).plan).step_time)]

    def _compare(self, baseline: OperatorSplit | None, options: Options, proof: str | None) -> Comparison:
        details = ProfiledDetails(proof=proof)
        if baseline is None:
            finding = Finding("note", "no-baseline", f"there is no baseline: no {_BASELINE} were found that fit")
            return Comparison(None, [finding], encode(details))
        plan = _candidate(self.problem, baseline).plan
        simulated = self._simulated(plan, options.exact).step_time if self.problem.site else None
        return Comparison(Baseline(_BASELINE, baseline.value, simulated), details=encode(details))


def _candidate(problem: Problem, split: OperatorSplit) -> Candidate[ProfiledPlan]:
    """On a cluster, the stages of each kind take its devices in order."""
    members: list[list[Id]] = [[] for _ in split.cpu]
    for operator, stage in zip(problem.profile.operators, split.home.tolist(), strict=True):
        members[stage].append(operator.id)
    free = [iter(problem.site.accelerators), iter(problem.site.cpus)] if problem.site else None
    stages = (
        ProfiledStage("cpu" if cpu else "accelerator", tuple(ids), (next(free[cpu]),) if free else ())
        for cpu, ids in zip(split.cpu, members, strict=True)
    )
    return Candidate(ProfiledPlan(tuple(stages)), split.value, split.method)
