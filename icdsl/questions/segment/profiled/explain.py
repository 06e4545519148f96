"""Why a plan takes the time that it does, or why there is none."""

from collections.abc import Iterator

import numpy as np

from icdsl.answer import Finding
from icdsl.base.units import BYTES, show
from icdsl.base.wording import first_few
from icdsl.questions.segment.profiled import check
from icdsl.questions.segment.profiled.details import NamedNode, ProfiledCut, StagePeriod
from icdsl.questions.segment.profiled.groups import OperatorGroups
from icdsl.questions.segment.profiled.plan import ProfiledPlan
from icdsl.questions.segment.profiled.problem import Problem
from icdsl.questions.segment.profiled.traffic import Period

#: Operators that are named in a message, and misfits that get one.
_NAMED, _MOST_MISFITS = 3, 20


def stages(problem: Problem, plan: ProfiledPlan, period: Period) -> Iterator[StagePeriod]:
    step_time, operators = period.step_time, problem.profile.operators
    index = {each.id: at for at, each in enumerate(operators)}
    for stage, load in zip(plan.stages, period.loads, strict=True):
        own = sorted(map(index.__getitem__, stage.operators))
        ends = tuple(NamedNode(operators[at].id, operators[at].name) for at in (*own[:1], *own[1:][-1:]))
        yield StagePeriod(load.compute, load.receiving + load.sending, step_time - load.total, load.memory, ends)


def cuts(problem: Problem, plan: ProfiledPlan, period: Period) -> Iterator[ProfiledCut]:
    operators, tensors = problem.profile.operators, problem.profile.tensors
    for (source, target), crossing in check.crossings(problem, plan).items():
        sizes = [size for each in crossing if (size := tensors[each].size) is not None]
        costliest = operators[tensors[max(crossing, key=problem.costs.__getitem__)].source]
        yield ProfiledCut(
            source=source,
            target=target,
            tensors=len(crossing),
            bytes=sum(sizes) if len(sizes) == len(crossing) else None,
            time=period.transfers[source, target],
            costliest=NamedNode(costliest.id, costliest.name),
        )


def misfits(problem: Problem, groups: OperatorGroups) -> Iterator[Finding]:
    """What shows with no search that nothing fits. A CPU would take anything."""
    if problem.cpus:
        return
    operators, has = problem.profile.operators, _allowance(problem)
    for group in np.flatnonzero(groups.size > groups.memory)[:_MOST_MISFITS]:
        members = sorted((operators[at] for at in np.flatnonzero(groups.of == group)), key=lambda each: -each.size)
        if unsupported := next((each for each in members if not each.supported), None):
            why = f"{unsupported} fits no device: no accelerator supports it"
        elif members[0].size > problem.memory:
            why = f"{members[0]} fits no device: it needs {show(members[0].size, BYTES)}, {has}"
        else:
            names = first_few(members, _NAMED)
            size = show(sum(each.size for each in members), BYTES)
            why = f"{names} must share a device, and fit none: they need {size}, {has}"
        yield Finding("error", "no-fit", f"{why}, and there is no CPU")
    if groups.size.max() <= groups.memory and groups.size.sum() > groups.memory * groups.accelerators:
        yield no_fit(problem)


def no_fit(problem: Problem) -> Finding:
    size = show(sum(operator.size for operator in problem.profile.operators), BYTES)
    message = f"none of the {problem.scope} fits: the graph needs {size}, {_allowance(problem)}"
    return Finding("error", "no-fit", message)


def _allowance(problem: Problem) -> str:
    if problem.memory < problem.capacity:
        return f"and the question allows an accelerator {show(problem.memory, BYTES)}"
    return f"and an accelerator has {show(problem.memory, BYTES)}"
