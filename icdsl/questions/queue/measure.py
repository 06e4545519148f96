"""A schedule's waits and utilization."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from icdsl.answer import Finding
from icdsl.base.arrays import Floats
from icdsl.base.codec import encode
from icdsl.base.hostlist import listed
from icdsl.base.wording import counted
from icdsl.questions.measurement import Measurement
from icdsl.questions.queue.details import Details, Interval, Waits
from icdsl.questions.queue.plan import Plan
from icdsl.questions.queue.problem import Problem, size_of_tenant
from icdsl.trust.clock import written

_INTERVALS, _MOST_SUBMITS = 200, 2000


def waits_of(problem: Problem, plan: Plan) -> dict[str, float]:
    """Until the start of the run that is not preempted."""
    return {run.job: problem.by_name[run.job].wait(run.start) for run in plan.runs if not run.preempted}


def summary(name: str, waits: Sequence[float]) -> Waits:
    own = np.array(waits or [0.0])
    return Waits(name, len(waits), float(own.mean()), float(np.percentile(own, 99)), float(own.max()))


def measure(problem: Problem, plan: Plan) -> Measurement:
    waits, requests = waits_of(problem, plan), problem.by_name
    resource = 0 if problem.capacity[0] else 1
    sizes, teams = defaultdict(list), defaultdict(list)
    for name, wait in waits.items():
        cls = requests[name].cls
        sizes[1 << (math.ceil(cls.size[resource]) - 1).bit_length() if cls.size[resource] else 0].append(wait)
        teams[cls.job.team].append(wait)
    timeline, utilization, makespan = _over_time(problem, plan, waits, resource)
    whole, unit = summary("", list(waits.values())), ("device", "CPU")[resource]
    metrics = {"mean_wait": whole.mean, "wait_p99": whole.p99, "max_wait": whole.longest}
    metrics |= {"utilization": utilization, "makespan": makespan, "refused": len(plan.refused)}
    metrics["preempted"] = len(plan.preempted) + len(plan.runs) - len(waits)
    details = Details(
        began=written(problem.now) if problem.is_live else None,
        sizes=tuple(
            summary(f"{x // 2 + 1:,} to " * (x > 2) + counted(x, unit), own) for x, own in sorted(sizes.items())
        ),
        teams=tuple(summary(team or "none", own) for team, own in teams.items() if len(teams) > 1),
        timeline=timeline,
        submits=tuple(max(0.0, requests[run.job].submit) for run in plan.runs if len(plan.runs) <= _MOST_SUBMITS),
    )
    message = f"the waits leave out the jobs that never run: {listed(each.job for each in plan.refused)}"
    findings = [Finding("warning", "jobs-refused", message)] * bool(plan.refused)
    return Measurement(metrics, findings, details={key: part for key, part in encode(details).items() if part})


def _over_time(
    problem: Problem, plan: Plan, waits: dict[str, float], resource: int
) -> tuple[tuple[Interval, ...], float, float]:
    """The timeline, the utilization and the makespan."""
    requests, cut = problem.by_name, {each.job: each.at for each in plan.preempted}
    busy = [(x.start, math.inf if x.end is None else x.end, requests[x.job].cls.size[resource]) for x in plan.runs]
    first = min((max(0.0, requests[run.job].submit) for run in plan.runs), default=0.0)
    last = max((start if end == math.inf else end for start, end, _ in busy), default=0.0)
    if last <= first:
        return (), 0.0, 0.0
    for name, each in problem.occupants.items():
        size = sum(size_of_tenant(tenant)[resource] for node, tenant in each.holds if node is not None)
        busy.append((0.0, cut.get(name, each.end), size))
    waiting = [(run.start - waits[run.job], run.start, 1.0) for run in plan.runs if not run.preempted]
    edges = np.linspace(first, last, _INTERVALS + 1)
    used = _means(np.array(busy), edges) / (problem.capacity[resource] or math.inf)
    rows = np.column_stack([edges[:-1], used, _means(np.array(waiting).reshape(-1, 3), edges)]).round(6).tolist()
    return tuple(Interval(*row) for row in rows), float(used.mean().round(12)), last - first


def _means(spans: Floats, edges: Floats) -> Floats:
    """Between each two edges, of the sum of these (start, end, amount)."""
    starts, ends = (spans[:, at].clip(edges[0], edges[-1]) for at in (0, 1))
    times, changes = np.concatenate([edges[:1], starts, ends]), np.concatenate([[0], spans[:, 2], -spans[:, 2]])
    order = times.argsort(kind="stable")
    integral = np.concatenate([[0], np.cumsum(changes[order].cumsum()[:-1] * np.diff(times[order]))])
    means: Floats = np.diff(np.interp(edges, times[order], integral)) / np.diff(edges)
    return means.clip(0)
