"""The discrete-event loop: take all the events of one instant, solve the rates once, and go to the next instant."""

from collections.abc import Callable
from functools import cache

import numpy as np

from icdsl.base.jit import compiled, entry_point
from icdsl.sim.engine.arbitration import refresh_allowances, take_turn
from icdsl.sim.engine.heap import least, pop, push, set_key
from icdsl.sim.engine.network import FlowNetwork, dirty_queues, is_bottleneck
from icdsl.sim.engine.progress import add_flow, catch_up, remove_first_flow
from icdsl.sim.engine.schedule import TaskState, finish, has_released, release
from icdsl.sim.engine.sharing import enter, mark_dirty, reweigh, settle_lowest

# Events this close, relative to the clock, are one instant: rounding must not split symmetric traffic.
TIME_TOLERANCE = 1e-12

# Work is counted in hops visited, at a few nanoseconds each.
WORK_PER_CALL = 1_000_000
_WORK_PER_STEP = 10


@cache
def event_loop(several_classes: bool) -> Callable[[TaskState, FlowNetwork], bool]:
    """Most runs have one class, and need not wait for the arbitration among several to be compiled."""

    @entry_point
    def advance(schedule: TaskState, net: FlowNetwork) -> bool:
        """Run one slice of work, and say whether the clock has reached `until`."""
        solver = net.solver[0]
        solver.work = 0
        while solver.work < WORK_PER_CALL:
            solver.work += _WORK_PER_STEP
            horizon, arrival, due = solver.now * (1 + TIME_TOLERANCE), least(schedule.arrivals), net.due[1].key
            solver.is_settled &= due <= horizon and due < np.inf
            if solver.is_settled:
                _end_flows(schedule, net, horizon)
            elif has_released(schedule):
                release(schedule)
            elif solver.now >= solver.until:
                if solver.reroutes:
                    _suspend(schedule, net)
                return True
            elif arrival <= horizon and arrival < solver.until:
                t = pop(schedule.arrivals)
                if several_classes:
                    refresh_allowances(net, schedule.tasks[t].bundle)
                _begin_flow(schedule, net, t)
            else:
                while dirty_queues(net, solver.turn)[0].item and solver.work < WORK_PER_CALL:
                    settle_lowest(net, solver.turn)
                if solver.work >= WORK_PER_CALL or (several_classes and take_turn(net)):
                    continue
                solver.now = max(solver.now, min(arrival, net.due[1].key, solver.until))
                solver.is_settled = True
        return False

    return advance


@compiled
def _begin_flow(schedule: TaskState, net: FlowNetwork, t: int) -> None:
    task, now = schedule.tasks[t], net.solver[0].now
    bundle = net.bundles[task.bundle]
    if bundle.first_hop == bundle.end_hop:
        finish(schedule, t, now)
        return
    if bundle.flows:
        catch_up(net, task.bundle)
    else:
        enter(net, task.bundle)
    add_flow(net, task.bundle, t, task.size)
    reweigh(net, bundle, 1)


@compiled
def _end_flows(schedule: TaskState, net: FlowNetwork, horizon: float) -> None:
    """End those flows of the first due queue that end by `horizon`."""
    q, now = net.due[1].item, net.solver[0].now
    queue, group = net.queues[q], net.groups[q]
    reach = max(group.finish_tag, group.count + queue.level * (horizon - group.counted_at))
    set_key(net.due, q, np.inf)
    # Backwards, because the last local bundle takes the slot of one that leaves.
    for s in range(np.int64(queue.first_remote) - 1, np.int64(queue.first_local) - 1, -1):
        b = net.slots[s].bundle
        bundle = net.bundles[b]
        flows, count = bundle.flows, bundle.count
        if bundle.finish_tag - count > reach:
            continue
        catch_up(net, b)
        if bundle.link < 0:
            bundle.link = group.link
        while bundle.flows and bundle.finish_tag - count <= reach:
            t = bundle.task
            remove_first_flow(net, b, schedule.tasks[t], now)
            finish(schedule, t, now)
        reweigh(net, bundle, bundle.flows - flows)
        if bundle.flows == 0:
            bundle.link = -1
            net.histories[b].start = net.histories[b].end = 0.0
    if is_bottleneck(queue) and not queue.is_dirty:
        mark_dirty(net, q % len(net.classes), q)


@compiled
def _suspend(schedule: TaskState, net: FlowNetwork) -> None:
    """Turn every flow back into an arrival, with the bytes that it has left, for the next Links to take up."""
    now = net.solver[0].now
    for b in range(len(net.bundles)):
        bundle = net.bundles[b]
        if bundle.flows:
            catch_up(net, b)
        while bundle.flows:
            task = schedule.tasks[bundle.task]
            task.size = max(bundle.finish_tag - bundle.count, 0.0)
            push(schedule.arrivals, bundle.task, now)
            remove_first_flow(net, b, task, now)
