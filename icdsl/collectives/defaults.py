"""Fills what a cluster leaves out from the catalogue, and says what was assumed."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from icdsl.base.units import BANDWIDTH, show
from icdsl.lang import catalogue
from icdsl.network.cabling.resolving import resolve_file
from icdsl.network.fabric.custom import Custom
from icdsl.network.fabric.links import TransportCosts
from icdsl.network.fabric.sizing import Clos, nic_count
from icdsl.network.fabric.topology import Topology
from icdsl.spec import Cluster, Node, Transport
from icdsl.spec.schema import Block

Filled = TypeVar("Filled", bound=Block)


def complete(cluster: Cluster) -> tuple[Cluster, Transport, list[str]]:
    """The cluster with its nodes' gaps filled, its whole transport, and the assumptions."""
    found = resolve_file(cluster)
    cluster = found.cluster
    roce, server = catalogue("roce"), catalogue("pcie_server")
    assert isinstance(roce, Transport) and isinstance(server, Node) and server.scale_up
    infiniband = bool(cluster.fabric and cluster.fabric.has_infiniband)
    usual = catalogue("infiniband") if infiniband else roce
    assert isinstance(usual, Transport)
    transport = _fill(cluster.transport, roce) if cluster.transport else usual
    if cluster.transport and transport.link_layer == "ideal" and any(cluster.transport.ethernet_settings()):
        transport = replace(transport, link_layer="ethernet")
    assumptions, groups = list(found.assumptions), []
    if sum(group.node_count for group in cluster.nodes) > 1:
        assumptions += ["no fabric given: one non-blocking switch"] * (cluster.fabric is None)
        assumptions += [f"no transport given: {usual.name}"] * (cluster.transport is None)
        if infiniband and transport.link_layer == "ethernet":
            assumptions.append("the switches are InfiniBand's, but are priced under the Ethernet of the `transport`")
    for group in cluster.nodes:
        node = group.type
        if node.scale_up is None and node.device_count > 1:
            node = replace(node, scale_up=server.scale_up)
            speed = show(server.scale_up.bandwidth, BANDWIDTH)
            assumptions.append(f"no `scale_up` given for the nodes `{group.name}`: PCIe, at {speed} for each device")
        if node.scale_up and not node.scale_up.pcie and node.scale_up_devices < node.device_count:
            node = replace(node, scale_up=replace(node.scale_up, pcie=server.scale_up.bandwidth))
            speed = show(server.scale_up.bandwidth, BANDWIDTH)
            assumptions.append(f"no `pcie` given for the nodes `{group.name}`: {speed} between devices with no link")
        if node.cpus is None and transport.core_bandwidth:
            node = replace(node, cpus=server.cpus)
            assumptions.append(f"no `cpus` given for the nodes `{group.name}`: {server.cpus:g} cores run the transport")
        groups.append(replace(group, type=node))
    return replace(cluster, nodes=tuple(groups)), transport, assumptions


def wiring_assumptions(topology: Topology) -> Iterator[str]:
    """Where the wiring gives a part less than it could carry."""
    nics, fabric, layout = topology.nics, topology.fabric, topology.layout
    if idle := int((topology.nic_cables == 0).sum()):
        yield f"the fabric has no place for {idle:,} NICs, which stay idle"
    if isinstance(layout, Custom):
        if split := int((topology.nic_cables > 1).sum()):
            yield f"{split:,} NICs have several cables, which share the NIC's bandwidth evenly"
        return
    fastest = nics.bandwidth.max(initial=0)
    if (ports := ((fabric.leaf and fabric.leaf.bandwidth) or math.inf) * fabric.cables_per_nic) < fastest:
        yield f"NICs of {show(fastest, BANDWIDTH)} run at the {show(ports, BANDWIDTH)} of the leaf's ports"
    if (fabric.oversubscription or 1) > 1 and fabric.scatter is None and isinstance(layout, Clos) and layout.uplinks:
        yield "nodes fill the leaves in order, which spares the uplinks; for a busy cluster, write `scatter = 100 %`"
    is_rated = any(switch and switch.bandwidth for switch in (fabric.leaf, fabric.spine))
    if not (is_rated and isinstance(layout, Clos) and layout.uplinks and (ratio := fabric.oversubscription)):
        return
    if not math.isclose(speed := layout.uplink_bandwidth, layout.uplink_speed):
        yield (
            f"for an `oversubscription` of {ratio:g}, each leaf's {layout.uplinks} uplinks are "
            f"slowed to {show(speed, BANDWIDTH)}; at full speed it is {ratio * speed / layout.uplink_speed:.3g}"
        )


def transport_costs(topology: Topology, transport: Transport) -> TransportCosts:
    """`transport` is complete."""
    given: Any = transport
    own = [node.scale_up.latency if node.scale_up else None for node in topology.types]
    latency = np.array([given.scale_up_latency if each is None else each for each in own], np.float64)
    lossy = transport.link_layer != "ideal"
    reached = np.array([node.scale_up.library_efficiency if node.scale_up and lossy else 1 for node in topology.types])
    serving = [(transport.cores_per_nic or np.inf) * max(1, nic_count(node)) for node in topology.types]
    cores = np.minimum([node.cpus or 0.0 for node in topology.types], serving)[topology.node_type]
    return TransportCosts(
        efficiency=given.efficiency * given.mtu / (given.mtu + given.header),
        latency=given.latency,
        hop_latency=given.hop_latency if topology.fabric.latency is None else topology.fabric.latency,
        relay_latency=given.relay_latency,
        queue_pairs=given.queue_pairs,
        scale_up_efficiency=given.scale_up_efficiency,
        scale_up_latency=latency[topology.node_type],
        library_efficiency=reached[topology.node_type],
        host_bandwidth=cores * transport.core_bandwidth if transport.core_bandwidth else None,
    )


def _fill(block: Filled, default: Filled) -> Filled:
    changes = {}
    for each in fields(block):
        own, usual = getattr(block, each.name), getattr(default, each.name)
        if "rule" in each.metadata and own in (None, ()):
            changes[each.name] = usual
        elif isinstance(own, Block) and usual is not None:
            changes[each.name] = _fill(own, usual)
    return replace(block, **changes)
