"""The plans of `segment` and `serve` questions, to run beside one another, faults and other traffic."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from icdsl.answer import Answer, Finding
from icdsl.base.budget import Budget
from icdsl.base.codec import encode
from icdsl.base.hostlist import host_range
from icdsl.base.units import TIME, show
from icdsl.questions import planner_for, runner
from icdsl.questions.measurement import Measurement
from icdsl.questions.options import Options
from icdsl.questions.requirements import judge
from icdsl.questions.segment.sizing.validate import with_batch
from icdsl.questions.segment.transformer.measure import Measured
from icdsl.questions.segment.transformer.plan import Plan
from icdsl.questions.segment.transformer.problem import problem_of
from icdsl.questions.segment.transformer.traffic import Step
from icdsl.questions.simulate.details import SimulateDetails
from icdsl.questions.simulate.service import INTERVALS, Bursts, Service
from icdsl.questions.simulate.traffic import Scheduled
from icdsl.sim.run import Run
from icdsl.sim.workload import Workload
from icdsl.spec import Segment, Serve, Simulate

#: Of the time limit, what the searches for the plans may take.
_PLANNING_SHARE = 0.5
#: Services run for this many times as long as all else would without them; or alone, for so many seconds.
_OUTLASTING, _ALONE = 2.0, 1.0


def planned(question: Simulate, saved: Mapping[str, Any] | None, options: Options, budget: Budget) -> dict[str, Answer]:
    """Each question's answer without its `require`s, on the nodes that earlier ones leave, up to the first error."""
    # Only the replay itself is exact: an unfolded step may take long, and once is enough.
    options, answers, taken = replace(options, exact=False), {}, set[str]()
    share = budget.time_left * _PLANNING_SHARE / len(question.plans)
    for name, own in question.plans.items():
        assert own.on
        if taken:
            own = replace(own, on=replace(own.on, exclude=host_range(sorted(own.on.excluded() | taken))))
        stored = saved if saved is None or isinstance(question.plan, Segment) else saved.get("plans", {}).get(name, {})
        answers[name] = answer = _answer(own, stored, options, budget, share)
        if any(each.severity == "error" for each in answer.findings):
            break
        holders = answer.plan["replicas" if isinstance(own, Serve) else "stages"]
        taken.update(device.rpartition("/")[0] for each in holders for device in each["devices"])
    return answers


def _answer(
    question: Segment | Serve, saved: Mapping[str, Any] | None, options: Options, budget: Budget, seconds: float
) -> Answer:
    def without_plan(why: str) -> tuple[Finding]:
        return (Finding("error", "no-plan", f"`{question.name}` has no plan to replay: {why}"),)

    if question.on and not question.on.device_count:
        why = "the questions before it take all of its nodes; give each a cluster with an `exclude` of the others'"
        return Answer(question="simulate", status="unknown", findings=without_plan(why))
    planner = planner_for(question, budget)
    if saved is not None:
        # What was saved beside the plan, such as the transfers' times, is no part of it.
        return runner.verify(question, planner, planner.save(planner.load(saved)), options, budget)
    found = runner.search(question, planner, options, replace(budget, time_limit=min(seconds, budget.time_left)))
    if found.status in ("infeasible", "unknown"):
        return replace(found, findings=without_plan(found.findings[0].message))
    checked = runner.verify(question, planner, found.plan, options, budget)
    return replace(checked, stopped=found.stopped, findings=(*found.findings, *checked.findings))


class Replay:
    """Adds the steps to a workload, with all their traffic as flows; and later the services."""

    def __init__(self, question: Simulate, answers: Mapping[str, Answer], workload: Workload, *, exact: bool) -> None:
        self._question, self._answers, self._workload = question, answers, workload
        self._steps, self._services = {}, list[tuple[Service, Bursts]]()
        self.scheduled: dict[str, Scheduled] = {}
        for name, own in question.plans.items():
            if isinstance(own, Segment):
                problem = problem_of(with_batch(replace(own, on=question.cluster), answers[name].facts["global_batch"]))
                step = Step(
                    problem, Plan.from_dict(answers[name].plan), workload.network, "exact" if exact else "flows"
                )
                first, marks = workload.compute(0.0), step.add_to(workload)
                self._steps[name], self.scheduled[name] = (step, marks), Scheduled(first, marks.end)

    def add_services(self, run_rest: Callable[[], Run]) -> dict[str, Scheduled]:
        """Call it once all else is in the workload."""
        question, workload, seconds = self._question, self._workload, 0.0
        for name, own in question.plans.items():
            if isinstance(own, Serve):
                if not seconds:
                    ends = run_rest().finish.tolist() if len(workload) else []
                    seconds = _OUTLASTING * max(filter(math.isfinite, ends), default=0) or _ALONE
                service = Service(name, own, self._answers[name], question.cluster, workload.network)
                self._services.append((service, service.add_to(workload, seconds)))
        return {service.name: bursts.whole for service, bursts in self._services}

    def measure(self, run: Run, until: float, known: Iterable[Finding], stop: Callable[[], bool]) -> Measurement:
        """With the plans that ran. A service is judged `until` the other traffic ends."""
        figures, codes = Measurement(), {each.code for each in known}
        for name, answer in self._answers.items():
            figures |= Measurement(findings=list(self._findings(name, codes)), assumptions=answer.assumptions)
        slowdowns = {service.name: service.slowdown(bursts, run, until, stop) for service, bursts in self._services}
        if slowdowns:
            pacing = f"a service sends at its plan's mean rate, in {INTERVALS} bursts, however much they are slowed"
            worst = {"serving_slowdown": most} if math.isfinite(most := max(slowdowns.values())) else {}
            figures |= Measurement(worst, assumptions=[pacing])
        steps = {name: float(run.finish[marks.end]) for name, (_, marks) in self._steps.items()}
        if len(self._answers) > 1:
            alone = {name: self._answers[name].metrics["step_time"] for name in steps}
            said = [
                f"`{name}` takes {show(time, TIME)}, against {show(alone[name], TIME)} alone"
                for name, time in steps.items()
                if math.isfinite(time)
            ]
            said += (f"the traffic of `{name}` takes {own:.3g} times as long" for name, own in slowdowns.items())
            figures |= Measurement(findings=[Finding("note", "shared-fabric", f"together, {'; '.join(said)}")])
        plans = {name: answer.plan for name, answer in self._answers.items()}
        plan = next(iter(plans.values())) if isinstance(self._question.plan, Segment) else {"plans": plans}
        return figures | self._last_step(run, steps) | Measurement(plan=plan)

    def _findings(self, name: str, known: set[str]) -> Iterator[Finding]:
        """The `require`s that a plan fails when it runs alone, and its warnings of kinds not yet `known`."""
        question, answer = self._question.plans[name], self._answers[name]
        warnings = (each for each in answer.findings if each.severity == "warning" and each.code not in known)
        for each in (*judge(question, answer.metrics), *warnings):
            yield replace(each, message=f"in `{question.name or 'plan'}`, {each.message}")

    def _last_step(self, run: Run, steps: Mapping[str, float]) -> Measurement:
        """Its range, and the timeline of each of its stages, if it ended."""
        name = max(steps, key=steps.__getitem__, default=None)
        if name is None or not math.isfinite(steps[name]):
            return Measurement()
        answer, (step, marks) = self._answers[name], self._steps[name]
        low, high = (end * steps[name] / answer.metrics["step_time"] for end in answer.ranges["step_time"])
        timeline = tuple(Measured(step.problem, step.plan, step, marks, run).bars())
        return Measurement(details=encode(SimulateDetails(timeline=timeline)), ranges={"step_time": (low, high)})
