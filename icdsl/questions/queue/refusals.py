"""Why a job never runs."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache

from icdsl.base.wording import counted, first_few
from icdsl.questions.allocate.plan import Refusal
from icdsl.questions.allocate.problem import resources_of
from icdsl.questions.queue.calendar import Calendar
from icdsl.questions.queue.demands import Demands
from icdsl.questions.queue.plan import Run
from icdsl.questions.queue.problem import JobClass


def refusals(demands: Demands, runs: Sequence[Run], expired: Container[str]) -> tuple[Refusal, ...]:
    problem, done = demands.problem, {run.job: run for run in runs if not run.preempted}
    found = list(problem.barred.values())
    endless = [run.job for run in done.values() if run.end is None]
    endless += [name for name, each in problem.occupants.items() if each.end == float("inf")]
    ended = {*done, *problem.occupants}.difference(endless)
    never = cache(lambda cls: _never_fits(demands, cls))
    for each in (each for each in problem.requests if each.name not in done):
        unmet = [x.job for x in each.after if x.job not in ended]
        blockers: Sequence[str] = ()
        if why := never(each.cls):
            cause, reason, remedy = why
        elif each.name in expired:
            what = "start within its reservation" if each.cls.reservation else "end by its deadline"
            cause, reason, remedy = "deadline", f"it cannot {what}", "raise its priority, or shorten its time limit"
        elif unmet or (each.after and not endless):
            blockers = unmet or [x.job for x in each.after]
            cause, reason = "not-eligible", f"it waits for {first_few([f'`{x}`' for x in blockers], 4)}"
            if any(x in done or x in problem.occupants for x in blockers):
                reason, remedy = f"{reason}, of which no end is known", "plan again when that is known"
            else:
                reason, remedy = f"{reason}, which cannot run", "mend that first"
        else:
            cause, reason, remedy = (
                "nodes-busy",
                "what it needs is held by jobs with no known end",
                "give them time limits",
            )
            blockers = endless[:8]
        found.append(Refusal(each.name, cause, f"{reason}; {remedy}", blockers=tuple(blockers), remedy=remedy))
    return tuple(found)


def _never_fits(demands: Demands, cls: JobClass) -> tuple[str, str, str] | None:
    """The code, the reason and the remedy, if it does not fit even when nothing else runs."""
    demand, idle = demands.of(cls), Calendar(demands)
    if idle.earliest(demand, 0):
        return None
    if idle.earliest(replace(demand, charges={}), 0):
        return "over-quota", f"it asks for more than the quota of `{cls.job.team}`", "raise the quota"
    if idle.earliest(replace(demand, charges={}, lenders={}), 0):
        return "not-lent", "it asks for more than the domains lend", "raise `lend`"
    wanted, there = resources_of(cls.job.tasks)[0], sum(len(host.devices) for host in demands.problem.hosts)
    if wanted > there:
        return "no-fit", f"it asks for {wanted:,g} devices, and the nodes have {there:,}", "ask for less, or add nodes"
    if group := next((each for each in demand.orders[0] if not each.nodes), None):
        reason = f"no node has the devices, CPUs, memory, partition and labels that its tasks `{group.tasks.name}` need"
        return "no-fit", reason, "ask for less, or add such a node"
    copies = counted(sum(each.count for each in demand.orders[0]), "task")
    return "no-fit", f"its {copies} would not fit even on idle nodes", "ask for less, or add nodes"
