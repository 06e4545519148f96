"""The tasks as arrays, and how the end of one releases those that wait for it."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from icdsl.base.jit import compiled, entry_point
from icdsl.sim.engine.heap import NODE, Integers, Records, least, push, stack, unstack
from icdsl.sim.engine.model import Tasks

TASK = np.dtype(
    [
        ("ready", "f8"),
        ("delay", "f8"),
        ("size", "f8"),  # what is left to move when it next arrives
        ("finish", "f8"),
        ("bundle", "i4"),  # -1 if it has nothing to move
        ("waits_for", "i4"),  # the number of unfinished tasks before it
        ("first_edge", "i4"),  # the head of a linked list of the tasks after it; 0 ends a list
        ("bottleneck", "i4"),
    ],
    align=True,
)
EDGE = np.dtype([("later", "i4"), ("next", "i4")], align=True)


class TaskState(NamedTuple):
    tasks: Records
    edges: Records
    upcoming: Integers  # a stack of the tasks that wait for none, earliest on top, which keeps `arrivals` small
    released: Integers  # a stack of the tasks whose ready time has become known
    arrivals: Records  # a heap of tasks by when their bytes start to move


def new_schedule(tasks: Tasks, flows: NDArray[np.int64], bundles: NDArray[np.int64]) -> TaskState:
    """A schedule at time 0, in which task `flows[i]` moves its bytes in bundle `bundles[i]`."""
    count = len(tasks.start)
    dependencies = np.require(tasks.dependencies, np.int64, ["C", "W"]).reshape(-1, 2)
    start, delay, size = (
        np.require(column, np.float64, ["C", "W"]) for column in (tasks.start, tasks.delay, tasks.size)
    )
    free = np.flatnonzero(np.bincount(dependencies[:, 1], minlength=count) == 0)
    with np.errstate(over="ignore"):
        earliest_first = free[np.argsort(start[free] + delay[free], kind="stable")]
    schedule = TaskState(
        tasks=np.zeros(count, TASK),
        edges=np.empty(len(dependencies) + 1, EDGE),
        upcoming=np.concatenate(([len(free)], earliest_first[::-1]), dtype=np.int32),
        released=np.zeros(count + 1, np.int32),
        arrivals=np.zeros(len(flows) + 1, NODE),
    )
    if count:
        _fill(schedule.tasks, schedule.edges, start, delay, size, dependencies)
    schedule.tasks["bundle"][flows] = bundles
    return schedule


@entry_point
def _fill(
    tasks: Records,
    edges: Records,
    start: NDArray[np.float64],
    delay: NDArray[np.float64],
    size: NDArray[np.float64],
    dependencies: NDArray[np.int64],
) -> None:
    for e in range(len(dependencies)):
        earlier, later = dependencies[e, 0], dependencies[e, 1]
        edges[e + 1].later, edges[e + 1].next = later, tasks[earlier].first_edge
        tasks[earlier].first_edge = e + 1
        tasks[later].waits_for += 1
    for t in range(len(tasks)):
        task = tasks[t]
        task.ready, task.delay, task.size, task.finish = start[t], delay[t], size[t], np.inf
        task.bundle = task.bottleneck = -1


@compiled
def has_released(schedule: TaskState) -> bool:
    """Whether a task is released. An upcoming one is, as soon as it would be the next arrival."""
    if schedule.upcoming[0]:
        task = schedule.tasks[schedule.upcoming[schedule.upcoming[0]]]
        if task.ready + task.delay < least(schedule.arrivals):
            stack(schedule.released, unstack(schedule.upcoming))
    return bool(schedule.released[0])


@compiled
def release(schedule: TaskState) -> None:
    """Start one released task. A pure delay shares nothing, so it ends here and never becomes an event."""
    t = unstack(schedule.released)
    task = schedule.tasks[t]
    if task.bundle < 0:
        finish(schedule, t, task.ready + task.delay)
    else:
        push(schedule.arrivals, t, task.ready + task.delay)


@compiled
def finish(schedule: TaskState, t: int, time: float) -> None:
    task = schedule.tasks[t]
    task.finish, task.size = max(time, task.ready + task.delay), 0.0
    e = task.first_edge
    while e:
        edge = schedule.edges[e]
        later = schedule.tasks[edge.later]
        later.ready = max(later.ready, task.finish)
        later.waits_for -= 1
        if later.waits_for == 0:
            stack(schedule.released, edge.later)
        e = edge.next
