"""What a whole cluster costs and draws, its idle nodes and its network included."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from icdsl.base.units import TIME, show
from icdsl.lang import catalogue
from icdsl.spec import Cluster, Node, Prices
from icdsl.spec.prices import ENERGY_PRICE


@dataclass(frozen=True)
class Totals:
    """Each is None where a device lacks the figure."""

    #: USD a second.
    cost: float | None
    power: float | None
    assumptions: tuple[str, ...]


def totals_of(cluster: Cluster, network_cost: float, network_power: float) -> Totals:
    """Devices are rented, with their hosts and their power. The network is bought, and pays for its own."""
    nodes: dict[Node, int] = {}
    for group in cluster.nodes:
        nodes[group.type] = nodes.get(group.type, 0) + group.node_count
    usual = catalogue("prices")
    assert isinstance(usual, Prices) and usual.lifetime and usual.electricity
    own = (cluster.fabric and cluster.fabric.prices) or usual
    lifetime = own.lifetime or usual.lifetime
    electricity = usual.electricity if own.electricity is None else own.electricity
    cost, power = _of_devices(nodes, "price"), _of_devices(nodes, "power")
    assumptions = []
    if cost is not None:
        cost += network_cost / lifetime + network_power * electricity
        if network_cost or network_power:
            terms = f"{show(lifetime, TIME)}, with power at {show(electricity, ENERGY_PRICE)}"
            assumptions.append(f"cluster_cost spreads the network's price over {terms}")
    if power is not None:
        power += network_power + math.fsum(count * (node.host_power or 0) for node, count in nodes.items())
        if any(node.host_power is None for node in nodes):
            assumptions.append("cluster_power leaves out the hosts of nodes that have no `host_power`")
    return Totals(cost, power, tuple(assumptions))


def _of_devices(nodes: Mapping[Node, int], field: str) -> float | None:
    held = {node: count * node.device_count for node, count in nodes.items() if node.device_count}
    if not held or any(getattr(node.device, field, None) is None for node in held):
        return None
    return math.fsum(getattr(node.device, field) * count for node, count in held.items())
