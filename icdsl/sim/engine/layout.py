"""From routes to a FlowNetwork, less the links that cannot limit a flow.

Those are the infinite, the unused and, of the steady links that one bundle has to itself, all but the tightest. With
`any_bottleneck` that goes too, if a shared link is as tight.
The rest are numbered in order of first use, so that a route's queues lie close together in memory.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.base.jit import compiled, entry_point
from icdsl.base.spans import spans, zeros
from icdsl.sim.engine.heap import NODE, Records
from icdsl.sim.engine.model import Links
from icdsl.sim.engine.network import BUNDLE, CLASS, GROUP, HISTORY, HOP, QUEUE, SLOT, SOLVER, FlowNetwork

# From this many on, finding the links that are alike costs less than it may save.
_MANY_FLOWS_PER_BUNDLE = 16


class Bundles(NamedTuple):
    rows: Ints  # of the routes
    classes: Ints
    sizes: Ints  # the most flows that each will have


_LINK = np.dtype(
    [
        ("capacity", "f8"),
        ("users", "i4"),  # the entries that cross it, and one more if its capacity changes
        ("number", "i4"),  # its index among the links that are kept, plus 1; or 0
    ]
)


class _Routes(NamedTuple):
    rows: Ints  # these three are the Bundles
    classes: Ints
    sizes: Ints
    offsets: Ints  # these three are a CSR matrix
    columns: Ints
    coefficients: Floats
    links: Records


def idle_network(
    first: Links, changing: Ints, bundles: Bundles, classes: Records, any_bottleneck: bool
) -> tuple[FlowNetwork, Ints]:
    """A network with no flows; and the index in it, or -1, of each link whose capacity will be `changing`."""
    matrix, links = first.routes, np.zeros(len(first.capacity), _LINK)
    links["capacity"], links["users"][changing] = first.capacity, 1
    if bundles.sizes.sum() > _MANY_FLOWS_PER_BUNDLE * len(bundles.rows):
        steady = links["users"] == 0
        redundant = _redundant(matrix[bundles.rows], np.where(steady, first.capacity, np.inf))
        links["capacity"][redundant & steady] = np.inf
    offsets, columns = (np.ascontiguousarray(each, np.int64) for each in (matrix.indptr, matrix.indices))
    routes = spans(_Routes(*bundles, offsets, columns, np.ascontiguousarray(matrix.data, np.float64), links))
    count = len(bundles.rows)
    link_count, hop_count = _choose_links(routes, any_bottleneck and not len(changing)) if count else (0, 0)
    queue_count = link_count * len(classes)
    network = zeros(
        FlowNetwork,
        bundles=(count, BUNDLE),
        histories=(count, HISTORY),
        tags=(int(bundles.sizes.sum()), NODE),
        queues=(queue_count, QUEUE),
        groups=(queue_count, GROUP),
        hops=(hop_count, HOP),
        gathered=(hop_count, HOP),
        slots=(hop_count, SLOT),
        classes=(len(classes), CLASS),
        capacity=(link_count, np.float64),
        published=(queue_count, np.float64),
        dirty=(queue_count + max(1, len(classes)), NODE),
        touched=(queue_count + len(classes), np.int32),
        due=(2 * max(1, queue_count), NODE),
        solver=(1, SOLVER),
    )
    network.classes[:] = classes
    network.due["key"] = np.inf
    if count:
        _lay_out(routes, spans(network))
    return network, links["number"][changing] - np.int64(1)


def _redundant(routes: csr_array, capacity: Floats) -> Bools:
    """The links that carry the same as another of no more capacity. Columns are compared by random projections."""
    draws = np.random.default_rng(0).uniform(1, 2, routes.shape[0])
    loads, users = draws @ routes, draws @ routes.sign()
    used = np.flatnonzero(users)
    order = used[np.lexsort((capacity[used], loads[used], users[used]))]
    redundant = np.zeros(len(capacity), bool)
    redundant[order[1:]] = (np.diff(loads[order]) == 0) & (np.diff(users[order]) == 0)
    return redundant


@entry_point
def _choose_links(routes: _Routes, any_bottleneck: bool) -> tuple[int, int]:
    """Number the links to keep. Returns how many there are, and the most hops that they need."""
    for b in range(len(routes.rows)):
        for entry in _entries(routes, b):
            routes.links[routes.columns[entry]].users += 1
    link_count = hop_count = 0
    for b in range(len(routes.rows)):
        tightest, own_rate, shared_rate = -1, np.inf, np.inf
        for entry in _entries(routes, b):
            link, coefficient = routes.links[routes.columns[entry]], routes.coefficients[entry]
            if coefficient == 0 or link.capacity == np.inf:
                continue
            rate = link.capacity / coefficient
            if link.users > 1:
                shared_rate = shared_rate if shared_rate < rate else rate
                hop_count += 1
                link_count += link.number == 0
                link.number = link.number if link.number else link_count
            elif tightest < 0 or rate < own_rate:
                tightest, own_rate = entry, rate
        if tightest >= 0 and not (any_bottleneck and shared_rate <= own_rate < np.inf):
            link_count, hop_count = link_count + 1, hop_count + 1
            routes.links[routes.columns[tightest]].number = link_count
    return link_count, hop_count


@entry_point
def _lay_out(routes: _Routes, net: FlowNetwork) -> None:
    """Copy the routes, and give each queue a slot per hop.

    A link that a route names twice gets one hop. Until the slots are given, `first_remote` is a queue's latest hop + 1.
    """
    h = tag = 0
    count = len(net.classes)
    for b in range(len(net.bundles)):
        bundle = net.bundles[b]
        bundle.first_hop, net.histories[b].first_tag, bundle.link = h, tag, -1
        for entry in _entries(routes, b):
            link, coefficient = routes.links[routes.columns[entry]].number - 1, routes.coefficients[entry]
            if link < 0 or coefficient == 0:
                continue
            q = link * count + routes.classes[b]
            queue = net.queues[q]
            if queue.first_remote > bundle.first_hop:
                net.hops[queue.first_remote - 1].coefficient += coefficient
                continue
            net.hops[h].coefficient, net.hops[h].queue = coefficient, q
            net.groups[link * count].link = routes.columns[entry]
            h += 1
            queue.first_remote = h
            queue.first_free += 1
        bundle.end_hop = h
        tag += routes.sizes[b]
    slot = 0
    for link in range(len(net.capacity)):
        net.capacity[link] = routes.links[net.groups[link * count].link].capacity
        last_tier = users = 0
        for c in range(count):
            if net.queues[link * count + c].first_free:
                last_tier, users = net.classes[c].tier, users * (net.classes[c].tier == last_tier) + 1
        for c in range(count):
            queue = net.queues[link * count + c]
            net.groups[link * count + c].link = net.groups[link * count].link
            slot_count = queue.first_free
            queue.first_local = queue.first_remote = queue.first_free = slot
            queue.allowance = queue.dirty_above = net.capacity[link]
            queue.is_touched = net.classes[c].tier == last_tier and users == 1
            slot += slot_count


@compiled
def _entries(routes: _Routes, b: int) -> range:
    return range(routes.offsets[routes.rows[b]], routes.offsets[routes.rows[b] + 1])
