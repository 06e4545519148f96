"""The max-min problem as arrays: which flows cross which links, and where each is bottlenecked.

- A *bundle* is the flows of one route and class. They have the same rate, so they are one variable.
- A *link* here is one that can limit a flow.
- A *queue* is one class on one link, and is one constraint. Its index is `link * classes + class`.
- A *hop* is a bundle crossing a queue. The hops of a bundle are consecutive, and its bottleneck is the first.
- A *slot* is a hop in its queue's list. A bundle with flows is *local* to one queue, its bottleneck, and *remote* at
  the others on its route, since it is limited elsewhere. The slots of a queue run: local, remote, free.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from icdsl.base.jit import compiled
from icdsl.base.spans import tail
from icdsl.sim.engine.heap import Integers, Record, Records

BUNDLE = np.dtype(  # one cache line
    [
        ("count", "f8"),  # bytes moved per flow, until its bottleneck's count was `mark`
        ("mark", "f8"),
        ("finish_tag", "f8"),  # the count at which its first flow ends
        ("seen_at", "f8"),  # its bottleneck has not changed since
        ("period_start", "f8"),  # `link` was its bottleneck from then until `seen_at`
        ("link", "i4"),  # among all links, or -1
        ("task", "i4"),  # of its first flow
        ("flows", "i4"),
        ("queue", "u4"),  # its bottleneck, whose level is the rate of each of its flows
        ("first_hop", "u4"),
        ("end_hop", "u4"),
    ],
    align=True,
)
HISTORY = np.dtype(
    [
        ("start", "f8"),  # of a bundle's longest period with one bottleneck, before the present one
        ("end", "f8"),
        ("link", "i4"),
        ("first_tag", "u4"),  # where the heap of its flows but the first starts in `tags`
    ],
    align=True,
)
QUEUE = np.dtype(  # one cache line
    [
        ("remote_load", "f8"),
        ("remote_rate", "f8"),  # no remote bundle is faster than this
        ("dirty_above", "f8"),  # a remote load above this makes the queue dirty
        ("allowance", "f8"),
        ("level", "f8"),  # the rate of its local bundles
        ("local_weight", "f8"),  # the sum of their coefficients times their flows, as of when it last settled
        ("first_local", "u4"),
        ("first_remote", "u4"),
        ("first_free", "u4"),
        ("is_dirty", "?"),
        ("is_touched", "?"),  # for good, if no other class depends on its usage
        ("is_regrouped", "?"),  # its local bundles or their flows have changed
        ("is_stale", "?"),  # it is empty, and its allowance is out of date
    ],
    align=True,
)
GROUP = np.dtype(  # the local bundles of a queue
    [
        ("count", "f8"),  # bytes moved per flow
        ("counted_at", "f8"),
        ("finish_tag", "f8"),  # the count at which the first of their flows ends
        ("link", "i4"),  # among all links
        ("first_hop", "u4"),  # a copy of their remote hops is in `gathered` from here,
        ("end_hop", "u4"),  # up to here, or 0 if there is none
        ("room", "u4"),
    ],
    align=True,
)
HOP = np.dtype([("coefficient", "f8"), ("queue", "u4"), ("slot", "u4")], align=True)
SLOT = np.dtype([("coefficient", "f8"), ("bundle", "u4"), ("hop", "u4")], align=True)
CLASS = np.dtype(
    [
        ("weight", "f8"),
        ("tolerance", "f8"),  # its published usage may lag by this share of the rest of the link
        ("tier", "i8"),  # classes are sorted by tier, and the lowest is served first
        ("has_peers", "?"),  # in its tier
    ],
    align=True,
)
SOLVER = np.dtype(
    [
        ("now", "f8"),
        ("until", "f8"),
        ("turn", "i8"),
        ("quiet_turns", "i8"),
        ("sweeps", "i8"),
        ("work", "i8"),
        ("gathered", "i8"),  # how much of that array is taken
        ("error", "f8"),
        ("is_settled", "?"),  # the rates are still those that held up to `now`
        ("reroutes", "?"),  # the flows leave the network at `until`, to enter the next one
    ],
    align=True,
)


class FlowNetwork(NamedTuple):
    bundles: Records
    histories: Records  # [bundle]
    tags: Records  # the bundles' heaps, end to end
    queues: Records
    groups: Records  # [queue]
    hops: Records
    gathered: Records  # copies of hops, each with its coefficient times its flows
    slots: Records
    classes: Records
    capacity: NDArray[np.float64]  # [link]
    published: NDArray[np.float64]  # each queue's usage, as the other classes know it
    dirty: Records  # for each class in turn, a heap of the queues to settle, lowest level first
    touched: Integers  # for each class in turn, a stack of the queues whose usage the other classes have yet to see
    due: Records  # a tournament tree of the queues, by when their first flow ends
    solver: Records  # one SOLVER


@compiled
def dirty_queues(net: FlowNetwork, c: int) -> Records:
    return tail(net.dirty, c * (len(net.capacity) + 1))


@compiled
def touched_queues(net: FlowNetwork, c: int) -> Integers:
    return tail(net.touched, c * (len(net.capacity) + 1))


@compiled
def is_bottleneck(queue: Record) -> bool:
    return bool(queue.first_remote > queue.first_local)


@compiled
def add_remote(net: FlowNetwork, b: int, h: int) -> None:
    hop = net.hops[h]
    queue = net.queues[hop.queue]
    slot = net.slots[queue.first_free]
    slot.coefficient, slot.bundle, slot.hop = hop.coefficient, b, h
    hop.slot = queue.first_free
    queue.first_free += 1


@compiled
def remove_remote(net: FlowNetwork, h: int) -> None:
    hop = net.hops[h]
    queue = net.queues[hop.queue]
    queue.first_free -= 1
    slot, last = net.slots[hop.slot], net.slots[queue.first_free]
    slot.coefficient, slot.bundle, slot.hop = last.coefficient, last.bundle, last.hop
    net.hops[last.hop].slot = hop.slot
    has_remotes = queue.first_free > queue.first_remote
    queue.remote_load *= has_remotes
    queue.remote_rate *= has_remotes


@compiled
def make_local(net: FlowNetwork, bundle: Record, h: int) -> None:
    """Make this hop its bundle's bottleneck."""
    hop, first = net.hops[h], net.hops[bundle.first_hop]
    queue = net.queues[hop.queue]
    _swap(net.hops, net.slots, hop.slot, queue.first_remote)
    bundle.queue = hop.queue
    queue.first_remote += 1
    queue.is_regrouped = True
    net.slots[hop.slot].hop, net.slots[first.slot].hop = bundle.first_hop, h
    hop.coefficient, first.coefficient = first.coefficient, hop.coefficient
    hop.queue, first.queue = first.queue, hop.queue
    hop.slot, first.slot = first.slot, hop.slot


@compiled
def make_remote(net: FlowNetwork, h: int) -> None:
    """Make a local bundle remote."""
    queue = net.queues[net.hops[h].queue]
    queue.first_remote -= 1
    queue.is_regrouped = True
    _swap(net.hops, net.slots, net.hops[h].slot, queue.first_remote)


@compiled
def _swap(hops: Records, slots: Records, i: int, j: int) -> None:
    one, other = slots[i], slots[j]
    one.coefficient, other.coefficient = other.coefficient, one.coefficient
    one.bundle, other.bundle = other.bundle, one.bundle
    one.hop, other.hop = other.hop, one.hop
    hops[one.hop].slot = i
    hops[other.hop].slot = j
