"""A cluster in words, for a reader who has not seen its spec."""

from collections import Counter

import numpy as np

from icdsl.base.wording import counted, line_rate
from icdsl.network.fabric.sizing import Clos
from icdsl.network.fabric.topology import Topology

_SHAPES = {
    "leaf_spine": "a leaf-spine fabric",
    "rail_optimized": "a rail-optimized fabric",
    "rail_only": "a rail-only fabric",
    "fat_tree": "a fat-tree",
    "bcube": "a BCube",
    "ecube": "an ECube",
    "custom": "a custom fabric",
}
_MOST_TYPES = 4


def describe(topology: Topology) -> str:
    """Such as "256 h100 in 32 nodes, with 400 Gb/s NICs, on a leaf-spine fabric of 16 leaf and 8 spine switches"."""
    devices = Counter[str]()
    for group in topology.cluster.nodes:
        if (device := group.type.device) and group.type.device_count:
            devices[device.name.removeprefix("std.") or device.kind] += group.node_count * group.type.device_count
    text = counted(len(topology.node_names), "node")
    if devices:
        types = " and ".join(f"{count:,} {name}" for name, count in devices.items())
        text = f"{types if len(devices) <= _MOST_TYPES else counted(devices.total(), 'device')} in {text}"
    if len(topology.node_names) < 2 or not len(topology.hops):
        return text
    speeds = dict.fromkeys(line_rate(end(topology.nics.bandwidth)) for end in (np.min, np.max))
    return f"{text}, with {' to '.join(speeds)} NICs, on {_fabric(topology)}"


def _fabric(topology: Topology) -> str:
    fabric, layout = topology.fabric, topology.layout
    models = dict.fromkeys(each.name.removeprefix("std.") for each in (fabric.leaf, fabric.spine) if each and each.name)
    named = f" ({', '.join(models)})" * bool(models)
    if fabric.shape == "switch":
        return f"one switch{named}"
    text = _SHAPES.get(fabric.shape, f"a {fabric.shape}")
    if tiers := Counter(switch.tier for switch in topology.switches):
        counts = " and ".join(f"{count:,} {tier}" for tier, count in tiers.items())
        text += f" of {counts} {'switch' if tiers.total() == 1 else 'switches'}{named}"
    if (fabric.planes or 1) > 1:
        text += f" in {fabric.planes} planes"
    if isinstance(layout, Clos) and layout.uplinks:
        ratio = fabric.oversubscription or 1
        text += f", oversubscribed {ratio:g}:1" if ratio > 1 else ", non-blocking"
    return text
