"""A table's links as the ports that send on them. A link of several cables is as bad as the worst of them."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.network.fabric.links import SECONDS_PER_METRE, LinkTable
from icdsl.sim.lossless.dcbx import NegotiatedPfc, negotiate
from icdsl.sim.lossless.headroom import Headroom, reserve, usual_buffer
from icdsl.spec import Switch, Transport

_LEVELS = {"leaf": 1, "spine": 2, "core": 3}
#: Stages order the links of a path: a sender's own, those that go up, those that go across, and those that go down.
OWN, ACROSS = 0, 4


def ingress_alpha(alpha: Floats, speed: Floats) -> Floats:
    """A port that is `speed` times as fast as a NIC gets as many times the share, until that is all that is free."""
    return np.maximum(alpha, np.minimum(1, alpha * speed))


def pause_point(ingresses: Floats, alpha: Floats, xoff: Floats, pool: Floats) -> Floats:
    """The queue at which so many like ingresses pause, if they feed only its port."""
    return np.minimum(ingresses * xoff, pool * ingresses * alpha / (1 + ingresses * alpha))


class Ports:
    """Arrays are by link. An *element* is an adapter or a switch, or as many like switches as the table merges."""

    def __init__(self, table: LinkTable, transport: Transport, pfc_alpha: float | None = None) -> None:
        """`pfc_alpha` takes the place of every switch's own."""
        self.table, self.transport, self.topology = table, transport, table.topology
        self.adapters = len(self.topology.adapter_node)
        self.classes, self._pfc_alpha = transport.all_classes, pfc_alpha
        self.tuned = pfc_alpha is not None
        #: By class.
        self.xoff: Floats = np.array([each.xoff or np.inf for each in self.classes])

    @cached_property
    def pfc(self) -> NegotiatedPfc:
        return negotiate(self.topology, self.transport)

    @cached_property
    def headroom(self) -> Headroom:
        return reserve(self.topology, self.transport, self.pfc.lossless)

    @cached_property
    def tail(self) -> Ints:
        """The element that each link leaves, or -1 if it is no part of the fabric."""
        return self._padded(self._element[self.topology.hops.ravel()[self.table.arc]], -1)

    @cached_property
    def head(self) -> Ints:
        return self._padded(self._element[self.topology.hops.ravel()[self.table.arc ^ 1]], -1)

    @cached_property
    def copies(self) -> Ints:
        """By element: how many it stands for."""
        return np.bincount(self._element)

    @cached_property
    def width(self) -> Ints:
        return self._padded(self.table.width, 1)

    @cached_property
    def rate(self) -> Floats:
        """Of one cable, on the wire."""
        return self._padded(self.topology.cables.bandwidth[self.table.arc // 2], 0)

    @cached_property
    def stage(self) -> Ints:
        level = np.array([0] * self.adapters + [_LEVELS[switch.tier] for switch in self.topology.switches])
        low, high = (level[self.topology.hops.ravel()[end]] for end in (self.table.arc, self.table.arc ^ 1))
        return self._padded(np.select([low == 0, low < high, low == high], [OWN, low, ACROSS], 2 * ACROSS - low), OWN)

    @cached_property
    def injects(self) -> Bools:
        """The links that leave a node."""
        injects: Bools = (self.stage == OWN) & (self.tail >= 0)
        return injects

    @cached_property
    def delay(self) -> Floats:
        """The time to cross it, which is no less than light takes."""
        light = self.topology.cables.length.repeat(2) * SECONDS_PER_METRE
        return self._worst(np.maximum(light, self.table.costs.hop_latency))

    @cached_property
    def lanes(self) -> float:
        """The flows, as congestion control counts them, among which a transfer is split: some on each cable."""
        cables = self.width[self.injects].sum() / max(1, len(np.unique(self.tail[self.injects])))
        return (1.0 if self.topology.relay else max(1.0, float(cables))) * self.table.costs.queue_pairs

    @cached_property
    def lossy(self) -> Bools:
        """[L, K]"""
        if self.transport.link_layer == "infiniband":
            return np.zeros((self.table.count, len(self.classes)), bool)
        return self._worst(~self.pfc.lossless.repeat(2, 0))

    @cached_property
    def overflows(self) -> Bools:
        """[L, K]: whether the port at its far end has too little headroom to pause it without loss."""
        short = np.concatenate((np.zeros(self.adapters, bool), self.headroom.switch_shortfall > 0))
        far_end = short[self.topology.hops[:, ::-1].ravel()]
        return self._worst(far_end[:, None] | (self.headroom.port_shortfall > 0).repeat(2, 0))

    @cached_property
    def payload_share(self) -> float:
        """Of the bytes that a packet takes."""
        assert self.transport.mtu and self.transport.header is not None
        return self.transport.mtu / (self.transport.mtu + self.transport.header)

    @cached_property
    def pool(self) -> Floats:
        """By element: the bytes that its queues share. A node that relays has as many as a usual switch."""
        return self._by_element(self.headroom.pool, float(usual_buffer(self.nic_rate)))

    @cached_property
    def stated(self) -> Bools:
        """By element: whether its `buffer` is given."""
        return self._by_element(self.headroom.stated, 0) > 0

    @cached_property
    def switch_alpha(self) -> Floats:
        """By switch: its `pfc_alpha`."""
        usual = Switch().pfc_alpha
        return np.array(
            [self._pfc_alpha or (each.type.pfc_alpha if each.type else usual) for each in self.topology.switches]
        )

    @cached_property
    def nic_rate(self) -> float:
        """Of the slowest cable that leaves a node."""
        return float(self.rate[self.injects].min(initial=np.inf))

    @cached_property
    def element_alpha(self) -> Floats:
        return self._by_element(self.switch_alpha, self._pfc_alpha or Switch().pfc_alpha)

    @cached_property
    def alpha(self) -> Floats:
        """The share of the free buffer at which the ingress at its far end pauses."""
        return ingress_alpha(self.element_alpha[self.head], self.rate / self.nic_rate)

    def pause_point(self, link: Ints, of_class: Ints, ingresses: Floats, held: Floats | float = 0.0) -> Floats:
        """For these ports, each with its switch's buffer to itself.

        One that `held` so many bytes without a pause had at least the ingresses that this takes.
        """
        alpha, xoff, pool = self.element_alpha[self.tail[link]], self.xoff[of_class], self.pool[self.tail[link]]
        each = np.minimum(xoff, alpha * np.maximum(1, pool - held))
        return pause_point(np.maximum(ingresses, held // each + 1), alpha, xoff, pool)

    @cached_property
    def credits(self) -> Floats:
        """What an InfiniBand port must be able to take in to keep its cable full, estimated as PFC's headroom is."""
        return self._worst(self.headroom.need.repeat(2))

    @cached_property
    def _element(self) -> Ints:
        cell = self.table.bundles.cell
        return np.arange(len(cell)) if self.table.hashed else cell

    def _by_element(self, by_switch: NDArray[Any], of_adapter: float) -> Floats:
        """The least among the switches that it stands for."""
        least = np.where(np.arange(len(self.copies)) < self.adapters, of_adapter, np.inf)
        np.minimum.at(least, self._element[self.adapters :], by_switch.astype(np.float64))
        return least

    def _worst(self, by_arc: NDArray[Any]) -> NDArray[Any]:
        bundles = self.table.bundles
        if not self.table.hashed and len(by_arc):
            by_arc = np.maximum.reduceat(by_arc[bundles.arcs], bundles.first_arc[:-1])
        return self._padded(by_arc, 0)

    def _padded(self, by_fabric_link: NDArray[Any], fill: int) -> NDArray[Any]:
        before = np.full((self.table.first_fabric, *by_fabric_link.shape[1:]), fill, by_fabric_link.dtype)
        return np.concatenate((before, by_fabric_link))
