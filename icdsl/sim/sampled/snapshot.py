"""One instant of a run: the rate of each transfer, and the ports at which transfers queue.

A transfer queues at the first of its bottlenecks, since it reaches later ones no faster than they drain. If that is
one of its sender's own links, it waits in the sender's memory and makes no queue. So a ring, or an even all-to-all
on a non-blocking fabric, fills every link and makes none.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from icdsl.base.arrays import Bools, Floats, Ints, spread
from icdsl.sim.engine import ClassPolicy, Links, rates
from icdsl.sim.lossless.ports import ACROSS, OWN, Ports

_NEARLY = 1 - 1e-6


class Snapshot:
    """An *entry* is one transfer's `load` on one link. A *queue* is one class on one of the links that are in use.

    `single` says which transfers are one flow. Only for those is it known where a node relays and where it sends.
    """

    def __init__(
        self, ports: Ports, links: Links, classes: Sequence[ClassPolicy], route: Ints, of_class: Ints, single: Bools
    ) -> None:
        self.ports, self.of_class, self._classes, self.count = ports, of_class, classes, len(route)
        routes = links.routes[route]
        self.transfer: Ints = spread(np.diff(routes.indptr))[0]
        self.link: Ints = routes.indices.astype(np.int64)
        self.load: Floats = routes.data
        in_use = np.bincount(self.link, minlength=len(links.capacity)) > 0
        self._links, self._slot = np.flatnonzero(in_use), (np.cumsum(in_use) - 1)[self.link]
        self._capacity = links.capacity[self._links]
        self.queue: Ints = self._slot * len(classes) + of_class[self.transfer]
        self.queues = len(self._links) * len(classes)
        self.stage = ports.stage[self.link]
        if ports.topology.relay:
            arrived = np.isin(self._visit(ports.tail), self._visit(ports.head))
            relayed = single[self.transfer] & ports.injects[self.link] & arrived
            self.stage = np.where(relayed, ACROSS, self.stage)
        compact = csr_array((self.load, self._slot, routes.indptr), (self.count, len(self._links)))
        self.rate = rates(Links(self._capacity, compact), of_class, classes)
        #: By queue: the bytes that it carries in a second.
        self.used = self.by_queue(self.load * self.rate[self.transfer])

    def by_queue(self, figure: Floats) -> Floats:
        return np.bincount(self.queue, figure, self.queues).astype(np.float64)

    def by_transfer(self, figure: Floats) -> Floats:
        return np.bincount(self.transfer, figure, self.count).astype(np.float64)

    def most(self, figure: NDArray[Any]) -> Floats:
        """For each transfer, the greatest among its entries, or 0."""
        most = np.zeros(self.count)
        np.maximum.at(most, self.transfer, figure.astype(np.float64))
        return most

    def link_and_class(self, queue: Ints) -> tuple[Ints, Ints]:
        slot, of_class = np.divmod(queue, len(self._classes))
        return self._links[slot], of_class

    def capacity(self, queue: Ints) -> Floats:
        return self._capacity[queue // len(self._classes)]

    @cached_property
    def held(self) -> Bools:
        """The entries at which a transfer queues."""
        rate, fastest = self.rate[self.transfer], np.zeros(self.queues)
        np.maximum.at(fastest, self.queue, rate)
        bottleneck = self._full()[self.queue] & (rate >= _NEARLY * fastest[self.queue]) & (rate > 0)
        first = np.full(self.count, 2 * ACROSS)
        np.minimum.at(first, self.transfer[bottleneck], self.stage[bottleneck])
        held: Bools = bottleneck & (self.stage == first[self.transfer]) & (self.stage != OWN)
        return held

    @cached_property
    def injected(self) -> Floats:
        """By transfer: the bytes that enter the fabric for each of its own. It is 1 for a flow."""
        return self.by_transfer(self.load * ((self.stage == OWN) & self.ports.injects[self.link]))

    def along_path(self, figure: Floats) -> Floats:
        """For each transfer, the sum over the entries of a path, as a mean over its paths."""
        return self.by_transfer(self.load * figure) / np.where(self.injected > 0, self.injected, 1)

    def backlog(self, hot: Ints, begin: Floats, end: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """For these queues: how fast and how far they would grow unchecked, and the span in which their link is busy.

        It counts as busy while two transfers cross it, or one that is too fast for it alone.
        """
        own = self.stage == OWN
        offered = self.load * self._alone(own)[self.transfer]
        # Transfers that share one of their own links are cut in proportion.
        asked = np.bincount(self._slot, offered * own)[self._slot]
        crowding = self.most(np.divide(asked, self._capacity[self._slot], out=0 * asked, where=own & (offered > 0)))
        rate = np.maximum(self.rate, self._alone(own) / np.maximum(1, crowding))
        used, slot = self.used[hot], hot // len(self._classes)
        growth = np.maximum(0, self.by_queue(self.load * rate[self.transfer])[hot] - used)
        crossing = np.flatnonzero(np.isin(self._slot, slot))
        crossing = crossing.repeat(1 + (_NEARLY * offered > self._capacity[self._slot])[crossing])
        slots, transfer = self._slot[crossing], self.transfer[crossing]

        def second_least(time: Floats) -> Floats:
            order = np.lexsort((time[transfer], slots))
            first, past = (np.searchsorted(slots[order], slot, side) for side in ("left", "right"))
            return time[transfer[order[np.minimum(first + 1, past - 1)]]]

        # Unchecked, the senders would be done in the share used / offered of that time.
        since, until = second_least(begin), -second_least(-end)
        return growth, growth * (until - since) * used / (used + growth), since, until

    def upstream(self, entries: Bools) -> Bools:
        """The entries by which transfers reach those, back to their senders."""
        leaves, enters = self._visit(self.ports.tail), self._visit(self.ports.head)
        passed = self.ports.head[self.link] >= 0
        found, front = np.zeros(len(entries), bool), entries
        while front.any():
            front = passed & ~found & ~entries & np.isin(enters, leaves[front & (self.stage != OWN)])
            found |= front
        return found

    def _visit(self, element: Ints) -> Ints:
        """For each entry, a number for its transfer and one end of its link."""
        return self.transfer * (len(self.ports.copies) + 1) + element[self.link] + 1

    def _alone(self, entries: Bools) -> Floats:
        """The rate of each transfer with these links to itself, or 0 if one is down or none is a limit."""
        with np.errstate(divide="ignore"):
            pace = self.most(np.where(entries, self.load / self._capacity[self._slot], 0))
        return np.divide(1, pace, out=np.zeros(self.count), where=pace > 0)

    def _full(self) -> Bools:
        """The queues that have all that their link allows them: it is full, and no other class should yield."""
        used = self.used.reshape(len(self._links), -1)
        full = np.repeat((used.sum(1) >= _NEARLY * self._capacity)[:, None], len(self._classes), 1)
        ranks = [(each.strict, each.weight > 0) for each in self._classes]
        level = used / [each.weight or 1.0 for each in self._classes]
        for own, rank in enumerate(ranks):
            for other, its_rank in enumerate(ranks):
                if its_rank == rank:
                    full[:, own] &= level[:, own] >= _NEARLY * level[:, other]
                elif its_rank < rank:
                    full[:, own] &= used[:, other] <= (1 - _NEARLY) * self._capacity
        return full.ravel()
