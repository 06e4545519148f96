"""First fit and best fit decreasing: the baseline, the first plans, and the backfill of what a plan leaves free."""

from collections import defaultdict
from collections.abc import Container, Mapping
from typing import Literal

from icdsl.questions.allocate.state.free_capacity import Policy
from icdsl.questions.allocate.state.job_classes import JobClass, JobClasses
from icdsl.questions.allocate.state.packing import Allocation, Packing

#: Within a priority: the most value for their size first, or the largest.
Order = Literal["dense", "large"]


def in_queue_order(classes: JobClasses, policy: Policy) -> Packing:
    """What a scheduler does: by priority and then in the queue's order, blind to speeds and to preferences."""
    packing = Packing(classes)
    loosest = []
    for cls in classes.all:
        by_type = {(mode.spans, mode.type or 0): mode for mode in cls.modes if not mode.optional}
        loosest.append([mode for _, mode in sorted(by_type.items())])
    for job in sorted(range(len(classes.problem.jobs)), key=packing.goal_of):
        packing.admit(job, policy, loosest[classes.index_of[job]])
    return packing


def ordered(classes: JobClasses, order: Order) -> list[JobClass]:
    """The classes of the queued jobs that have a mode, by priority."""
    hardware = classes.hardware
    totals = [max(1.0, float(each.sum(dtype=float))) for each in (hardware.free, hardware.cpus, hardware.memory)]

    def key(cls: JobClass) -> tuple[float, ...]:
        size = max(1e-18, *(need / total for need, total in zip(cls.size, totals, strict=True)))
        density = float(f"{cls.modes[0].value / size:.6g}") if order == "dense" else cls.modes[0].value > 0
        return cls.goal, -density, *(-part for part in cls.size)

    return sorted((cls for cls in classes.all[: classes.queued] if cls.modes), key=key)


def fill(
    packing: Packing, job_classes: list[JobClass], policy: Policy, proposed: Mapping[int, Allocation] | None = None
) -> Packing:
    """Add jobs, a priority at a time: first those with `proposed` bindings that are still free, then any that fit.

    So no job is refused for the sake of a lower one, whatever was proposed.
    """
    proposed = proposed or {}
    tiers: dict[int, list[JobClass]] = defaultdict(list)
    for cls in job_classes:
        tiers[cls.goal].append(cls)
    for tier in tiers.values():
        for job in (job for cls in tier for job in cls.jobs if job in proposed and job not in packing.allocated):
            packing.accept(job, *proposed[job])
        for cls in tier:
            for job in cls.jobs:
                if job not in packing.allocated and not packing.admit(job, policy):
                    break
    return packing


def above(packing: Packing, goal: int, also: Container[int] = ()) -> Packing:
    """A copy with only the jobs of earlier goals and of the classes `also`, and the running jobs as they have moved."""
    if not (goal or also or packing.origins):
        return Packing(packing.classes)
    kept = packing.copy()
    for job in [job for job in kept.allocated if kept.goal_of(job) >= goal and kept.classes.index_of[job] not in also]:
        kept.release(job)
    return kept
