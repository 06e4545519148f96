"""The bytes in flight, updated lazily when a rate changes, as with the virtual time of fair queueing.

The local bundles of a queue move alike, so their group has one count of bytes moved per flow. A bundle's own count
takes that over when the group changes. Each flow has a finish tag: its bundle's count when it ends. The bundle holds
the flow with the least tag, and a heap the others.
"""

import numpy as np

from icdsl.base.jit import compiled
from icdsl.base.spans import tail
from icdsl.sim.engine.heap import Record, pop, push
from icdsl.sim.engine.network import FlowNetwork, is_bottleneck


@compiled
def count_bytes(net: FlowNetwork, q: int) -> None:
    """Bring a group's count up to now, before its level or its bundles change."""
    queue, group, now = net.queues[q], net.groups[q], net.solver[0].now
    moved = queue.level * (now - group.counted_at) if queue.level > 0 else 0.0
    group.count = group.count + moved if is_bottleneck(queue) else 0.0
    group.counted_at = now


@compiled
def catch_up(net: FlowNetwork, b: int) -> None:
    """Bring a bundle's count and history up to now, before its flows or its bottleneck change."""
    bundle, now = net.bundles[b], net.solver[0].now
    group = net.groups[bundle.queue]
    count_bytes(net, bundle.queue)
    bundle.count += group.count - bundle.mark
    bundle.mark = group.count
    if bundle.link != group.link and now > bundle.seen_at:
        if bundle.link >= 0:
            history = net.histories[b]
            if bundle.seen_at - bundle.period_start > history.end - history.start:
                history.start, history.end, history.link = bundle.period_start, bundle.seen_at, bundle.link
        bundle.link, bundle.period_start = group.link, bundle.seen_at
    bundle.seen_at = now


@compiled
def regroup(net: FlowNetwork, q: int) -> None:
    """Sum up a group anew. Its count starts again from 0, so that a large one cannot swamp a small flow."""
    queue, group = net.queues[q], net.groups[q]
    weight, fewest_bytes = 0.0, np.inf
    for s in range(queue.first_local, queue.first_remote):
        bundle = net.bundles[net.slots[s].bundle]
        bundle.count += group.count - bundle.mark
        bundle.mark, left = 0.0, bundle.finish_tag - bundle.count
        weight += net.slots[s].coefficient * bundle.flows
        fewest_bytes = fewest_bytes if fewest_bytes < left else left
    group.count, group.finish_tag, group.end_hop = 0.0, fewest_bytes, 0
    queue.local_weight, queue.is_regrouped = weight, False
    net.solver[0].work += queue.first_remote - queue.first_local


@compiled
def add_flow(net: FlowNetwork, b: int, t: int, size: float) -> None:
    bundle = net.bundles[b]
    tag = bundle.count + size
    if bundle.flows == 0 or tag < bundle.finish_tag:
        t, bundle.task = bundle.task, t
        tag, bundle.finish_tag = bundle.finish_tag, tag
    if bundle.flows:
        push(tail(net.tags, net.histories[b].first_tag), t, tag)
    bundle.flows += 1


@compiled
def remove_first_flow(net: FlowNetwork, b: int, task: Record, now: float) -> None:
    """Its bottleneck is that of the bundle's present period or of its longest, whichever held the task for longer."""
    bundle, began = net.bundles[b], task.ready + task.delay
    task.bottleneck = bundle.link
    if bundle.period_start > began:
        history = net.histories[b]
        if history.end - max(history.start, began) > now - bundle.period_start:
            task.bottleneck = history.link
    bundle.flows -= 1
    if bundle.flows:
        tags = tail(net.tags, net.histories[b].first_tag)
        bundle.finish_tag = tags[1].key
        bundle.task = pop(tags)
