"""Max-min fair rates within one class, by incremental water-filling along the bottleneck structure.

A queue is *settled* when it is no bottleneck and is not overloaded, or when it is full and no remote bundle is faster
than its local ones. The rates are max-min fair exactly when every queue is settled.

To settle a queue is to find its water level, which is its fair share, make the remote bundles above that level local,
and update the other queues on their routes. Of those, only a bottleneck or an overloaded one becomes dirty. A level
depends only on lower levels, so dirty queues are settled lowest first, and a change spreads no further than the rates
that it moves.
"""

import numpy as np

from icdsl.base.jit import compiled
from icdsl.sim.engine.heap import Record, Records, least, pop, push, set_key, stack
from icdsl.sim.engine.network import (
    FlowNetwork,
    add_remote,
    dirty_queues,
    is_bottleneck,
    make_local,
    make_remote,
    remove_remote,
    touched_queues,
)
from icdsl.sim.engine.progress import catch_up, count_bytes, regroup

# Loads and rates this close count as equal: far above rounding noise, which must not pass for a change.
RATE_TOLERANCE = 1e-12
# The routes of more local bundles than this are copied to one place, since their level changes more often than they do.
_FEW_BUNDLES = 2


@compiled
def enter(net: FlowNetwork, b: int) -> None:
    """Add an idle bundle, with the queue that offers it least as a first guess at its bottleneck."""
    bundle = net.bundles[b]
    tightest, rate = -1, np.inf
    for h in range(bundle.first_hop, bundle.end_hop):
        add_remote(net, b, h)
        queue, coefficient = net.queues[net.hops[h].queue], net.hops[h].coefficient
        local, present = queue.first_remote - queue.first_local, queue.first_free - queue.first_local
        spare = max(queue.allowance - queue.remote_load, queue.allowance / present) / coefficient
        offer = queue.level * local / (local + 1) if local else spare
        if offer < rate or tightest < 0:
            tightest, rate = h, offer
    q = net.hops[tightest].queue
    count_bytes(net, q)
    if not is_bottleneck(net.queues[q]):
        net.queues[q].level = rate
    bundle.count, bundle.mark, bundle.seen_at = 0.0, net.groups[q].count, net.solver[0].now
    make_local(net, bundle, tightest)


@compiled
def reweigh(net: FlowNetwork, bundle: Record, added: int) -> None:
    """Load the route with the flows that have been added to a bundle, or take it off the route if it has none left."""
    q = bundle.queue
    queue, c = net.queues[q], q % len(net.classes)
    _pass_on(net, c, net.hops, bundle.first_hop + 1, bundle.end_hop, added * queue.level, queue.level)
    _touch(net, c, q)
    queue.is_regrouped = True
    if added > 0:
        queue.local_weight = 0.0
    if bundle.flows == 0:
        make_remote(net, bundle.first_hop)
        for h in range(bundle.first_hop, bundle.end_hop):
            remove_remote(net, h)
    _review(net, c, q)
    net.solver[0].work += 8 * (bundle.end_hop - bundle.first_hop)


@compiled
def _review(net: FlowNetwork, c: int, q: int) -> None:
    """Make a queue dirty whose local bundles have changed, unless it has none left and is within its allowance."""
    queue = net.queues[q]
    if not queue.is_dirty:
        reset_threshold(queue)
        if queue.remote_load > queue.dirty_above:
            mark_dirty(net, c, q)
        else:
            queue.local_weight = 0.0
            set_key(net.due, q, np.inf)


@compiled
def mark_dirty(net: FlowNetwork, c: int, q: int) -> None:
    """A bottleneck that has gained a flow comes first, since the overload of other queues may pass as it settles."""
    queue, level = net.queues[q], 0.0
    if is_bottleneck(queue):
        share = (queue.allowance - queue.remote_load) / queue.local_weight
        level = min(queue.level, share) if queue.local_weight > 0 else -1.0
    queue.is_dirty, queue.dirty_above = True, np.inf
    push(dirty_queues(net, c), q, level)


@compiled
def reset_threshold(queue: Record) -> None:
    queue.dirty_above = -np.inf if is_bottleneck(queue) else queue.allowance * (1 + RATE_TOLERANCE)


@compiled
def _touch(net: FlowNetwork, c: int, q: int) -> None:
    if not net.queues[q].is_touched:
        net.queues[q].is_touched = True
        stack(touched_queues(net, c), q)


@compiled
def settle_lowest(net: FlowNetwork, c: int) -> None:
    """Settle the lowest dirty queue of a class, or put it back if it turns out not to be the lowest."""
    dirty = dirty_queues(net, c)
    q = pop(dirty)
    queue = net.queues[q]
    if queue.is_regrouped:
        regroup(net, q)
    net.solver[0].work += 16

    level = 0.0
    if is_bottleneck(queue):
        level = max(queue.allowance - queue.remote_load, 0.0) / queue.local_weight
        if abs(level - queue.level) * queue.local_weight <= RATE_TOLERANCE * queue.allowance:
            level = queue.level
    may_limit_more = not is_bottleneck(queue) or queue.remote_rate > level * (1 + RATE_TOLERANCE)
    if may_limit_more:
        level = _water_level(net, q, level)
        if least(dirty) * (1 + RATE_TOLERANCE) < level < (queue.level if is_bottleneck(queue) else np.inf):
            push(dirty, q, level)
            return
    _set_level(net, c, q, level)
    if may_limit_more:
        _limit_faster_than(net, c, q, level)
        if queue.is_regrouped:
            regroup(net, q)
    group = net.groups[q]
    is_moving = is_bottleneck(queue) and 0 < level < np.inf
    set_key(net.due, q, group.counted_at + (group.finish_tag - group.count) / level if is_moving else np.inf)
    queue.is_dirty = False
    reset_threshold(queue)
    _touch(net, c, q)


@compiled
def _water_level(net: FlowNetwork, q: int, level: float) -> float:
    """The level x at which local_weight * x + sum(weight * min(rate, x) if remote) is the allowance, or inf.

    That sum is concave and piecewise linear, so Newton's method from any `level` steps below the root, and rises to it.
    """
    queue = net.queues[q]
    floor = -1.0
    while True:
        load, weight, below, above = 0.0, queue.local_weight, 0.0, np.inf
        for s in range(queue.first_remote, queue.first_free):
            slot = net.slots[s]
            bundle = net.bundles[slot.bundle]
            rate = net.queues[bundle.queue].level
            if rate <= level:
                load += slot.coefficient * bundle.flows * rate
                below = below if below > rate else rate
            else:
                weight += slot.coefficient * bundle.flows
                above = above if above < rate else rate
        net.solver[0].work += queue.first_free - queue.first_remote
        if weight == 0:
            return np.inf
        level = max((queue.allowance - load) / weight, 0.0)
        if below <= level < above or not level > floor:
            return max(level, floor)
        floor = level


@compiled
def _limit_faster_than(net: FlowNetwork, c: int, q: int, level: float) -> None:
    """Make the bundles faster than `level` local, and sum the others afresh, which clears rounding drift."""
    queue = net.queues[q]
    load = fastest = 0.0
    for s in range(queue.first_remote, queue.first_free):
        slot = net.slots[s]
        bundle = net.bundles[slot.bundle]
        former = bundle.queue
        rate = net.queues[former].level
        if rate <= level * (1 + RATE_TOLERANCE):
            load += slot.coefficient * bundle.flows * rate
            fastest = fastest if fastest > rate else rate
            continue
        catch_up(net, slot.bundle)
        bundle.mark, weight = net.groups[q].count, net.hops[bundle.first_hop].coefficient * bundle.flows
        net.queues[former].remote_load += weight * rate
        net.queues[former].local_weight -= weight
        make_remote(net, bundle.first_hop)
        make_local(net, bundle, slot.hop)
        _review(net, c, former)
        _pass_on(net, c, net.hops, bundle.first_hop + 1, bundle.end_hop, (level - rate) * bundle.flows, level)
    queue.remote_load, queue.remote_rate = load, fastest


@compiled
def _set_level(net: FlowNetwork, c: int, q: int, level: float) -> None:
    """Give the local bundles a new rate, and pass the difference on to the other queues on their routes."""
    queue, group = net.queues[q], net.groups[q]
    count_bytes(net, q)
    added, queue.level = level - queue.level, level
    if added == 0:
        return
    if queue.first_remote - queue.first_local > _FEW_BUNDLES:
        if group.end_hop == 0:
            _gather(net, queue, group)
        _pass_on(net, c, net.gathered, group.first_hop, group.end_hop, added, level)
        return
    for s in range(queue.first_local, queue.first_remote):
        bundle = net.bundles[net.slots[s].bundle]
        _pass_on(net, c, net.hops, bundle.first_hop + 1, bundle.end_hop, added * bundle.flows, level)


@compiled
def _gather(net: FlowNetwork, queue: Record, group: Record) -> None:
    """Copy a group's remote hops end to end. When the array is full, all copies are dropped."""
    solver, needed = net.solver[0], 0
    for s in range(queue.first_local, queue.first_remote):
        bundle = net.bundles[net.slots[s].bundle]
        needed += bundle.end_hop - bundle.first_hop - 1
    if needed > group.room:
        if solver.gathered + needed > len(net.gathered):
            solver.gathered = 0
            for q in range(len(net.groups)):
                net.groups[q].first_hop = net.groups[q].end_hop = net.groups[q].room = 0
        group.first_hop, group.room = solver.gathered, needed
        solver.gathered += needed
    end = np.int64(group.first_hop)
    for s in range(queue.first_local, queue.first_remote):
        bundle = net.bundles[net.slots[s].bundle]
        for h in range(bundle.first_hop + 1, bundle.end_hop):
            copy = net.gathered[end]
            copy.queue, copy.coefficient = net.hops[h].queue, net.hops[h].coefficient * bundle.flows
            end += 1
    group.end_hop = end


@compiled
def _pass_on(net: FlowNetwork, c: int, hops: Records, first: int, end: int, added: float, rate: float) -> None:
    """Add to the bytes per second that cross some remote hops, whose flows now move at `rate`."""
    for h in range(first, end):
        q = hops[h].queue
        queue = net.queues[q]
        queue.remote_rate = queue.remote_rate if queue.remote_rate > rate else rate
        queue.remote_load += hops[h].coefficient * added
        if queue.remote_load > queue.dirty_above:
            mark_dirty(net, c, q)
        _touch(net, c, q)
    net.solver[0].work += end - first
