"""Derives the sizes that a fabric leaves out, or says which sizes would work. It is arithmetic, and needs no numpy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import Literal, NoReturn, TypeVar

from icdsl.base.diagnostics import SpecError
from icdsl.network.cabling.resolving import resolve_file
from icdsl.network.fabric.custom import Custom, resolve_links
from icdsl.spec import Cluster, Fabric, Node, Switch

#: The radix of switches that the fabric says nothing about. It doubles until the nodes fit.
USUAL_RADIX = 64
MOST_CABLES = 8_000_000
#: How many counts of a leaf's nodes, and of its uplinks, are tried in order to save spines.
_NEARBY = 64

Sized = TypeVar("Sized")


@dataclass(frozen=True)
class Star:
    """One switch."""


@dataclass(frozen=True)
class Clos:
    """Leaves under spines. With `cores`, the spines of each pod lead on to a third tier.

    The counts are those of one plane, and in a rail-only fabric of one rail of it.
    """

    #: What is assigned to the leaves in order, `per_leaf` at a time: nodes, devices' NICs, or the NICs of each rail.
    fill: Literal["nodes", "adapters", "rails"]
    per_leaf: int
    leaves: int
    uplinks: int
    uplink_bandwidth: float
    #: What an uplink's ports could carry.
    uplink_speed: float
    leaves_per_pod: int
    spines: int
    #: Core switches above each spine.
    cores: int

    @property
    def switches(self) -> int:
        return self.leaves + (_parts(self.leaves, self.leaves_per_pod) + self.cores) * self.spines


@dataclass(frozen=True)
class Grid:
    """Nodes on a grid, with `ports` NICs on each axis. Each line of it has a switch, or is a ring if `torus`."""

    dimensions: tuple[int, ...]
    ports: tuple[int, ...]
    torus: bool = False


@dataclass(frozen=True)
class Dragonfly:
    nodes_per_leaf: int
    leaves_per_group: int
    groups: int
    #: Cables between each two groups.
    between_groups: int


Layout = Star | Clos | Grid | Dragonfly | Custom


@dataclass(frozen=True)
class _Hosts:
    """What a fabric must connect. Per-node figures are those of the node that has most, and bandwidths a cable's."""

    count: int
    nics: int
    fewest_nics: int
    all_nics: int
    adapters: int
    most_adapters: int
    nics_per_adapter: int
    nic_bandwidth: float
    bandwidth: float


def fabric_of(cluster: Cluster) -> Fabric:
    """With the cables of its file, if it names one. Raises SpecError as `resolve_file` does."""
    return resolve_file(cluster).cluster.fabric or Fabric()


def nic_count(node: Node) -> int:
    return node.nics.count if node.nics else 0


def adapter_count(node: Node) -> int:
    """An adapter is the NICs that some devices use together. Each device uses only its own, unless nodes relay."""
    return max(1, min(node.device_count, nic_count(node)))


def size_fabric(cluster: Cluster) -> Layout:
    """Raises SpecError if the fabric cannot be wired. Every node must have NICs."""
    cluster = resolve_file(cluster).cluster
    fabric = fabric_of(cluster)
    if fabric.shape == "custom":
        return resolve_links(cluster, fabric)
    hosts = _hosts(cluster, fabric)
    if (cables := hosts.all_nics * fabric.cables_per_nic) > MOST_CABLES:
        _refuse(fabric, None, f"its NICs have {cables:,} cables, and the limit is {MOST_CABLES:,}", "use fewer")
    sizers = {"switch": _star, "bcube": _bcube, "ecube": _ecube, "torus": _torus, "dragonfly": _dragonfly}
    return sizers.get(fabric.shape, _clos)(fabric, hosts)


def _hosts(cluster: Cluster, fabric: Fabric) -> _Hosts:
    nodes, port = [group.type for group in cluster.nodes], (fabric.leaf and fabric.leaf.bandwidth) or math.inf
    speeds = [min(node.nics.bandwidth / fabric.cables_per_nic, port) if node.nics else 0.0 for node in nodes]
    return _Hosts(
        count=sum(group.node_count for group in cluster.nodes),
        nics=max(map(nic_count, nodes)),
        fewest_nics=min(map(nic_count, nodes)),
        all_nics=sum(group.node_count * nic_count(group.type) for group in cluster.nodes),
        adapters=sum(group.node_count * adapter_count(group.type) for group in cluster.nodes),
        most_adapters=max(map(adapter_count, nodes)),
        nics_per_adapter=max(_parts(nic_count(node), adapter_count(node)) for node in nodes),
        nic_bandwidth=max(speeds),
        bandwidth=max(speed * nic_count(node) for speed, node in zip(speeds, nodes, strict=True)),
    )


def _refuse(fabric: Fabric, field: str | None, reason: str, remedy: str) -> NoReturn:
    message = f'this "{fabric.shape}" fabric cannot be wired: {reason}'
    raise SpecError(fabric.diagnostic(field, "cannot-wire", message, remedy))


def _parts(whole: int, part: int) -> int:
    return -(-whole // part)


def radix_of(fabric: Fabric) -> int | None:
    return fabric.radix or (fabric.leaf.ports if fabric.leaf else None)


def _least(fits: Callable[[int], Sized | None], radixes: Sequence[int]) -> tuple[int, Sized] | None:
    return next(((radix, sized) for radix in radixes if (sized := fits(radix)) is not None), None)


_EVEN = (*range(2, 1026, 2), *(2**power for power in range(11, 22)))
_DOUBLING = tuple(USUAL_RADIX * 2**power for power in range(16))


def _star(fabric: Fabric, hosts: _Hosts) -> Layout:
    split = (fabric.leaf or Switch()).cables_per_port(hosts.nic_bandwidth)
    if (radix := radix_of(fabric)) and radix < (ports := _parts(hosts.all_nics, split)):
        remedy = f'it needs {ports:,} ports, or at most {radix * split // hosts.nics} nodes, or shape "leaf_spine"'
        _refuse(fabric, "radix", f"{hosts.all_nics:,} NICs do not fit a switch of {radix} ports", remedy)
    return Star()


def _clos(fabric: Fabric, hosts: _Hosts) -> Layout:
    if fabric.tiers not in (None, 2, 3):
        _refuse(fabric, "tiers", f"`tiers` is {fabric.tiers}", 'it takes 2 or 3; one tier is the shape "switch"')
    spine_ports = fabric.spine.ports if fabric.spine else None
    usual = (3,) if fabric.shape == "fat_tree" else (2, 3)

    def fits(leaf: int, spine: int, tiers: Sequence[int] = (fabric.tiers,) if fabric.tiers else usual) -> Clos | None:
        designs = product(tiers, _uplink_speeds(fabric, hosts))
        return next(filter(None, (_fit_clos(fabric, hosts, leaf, spine, *each) for each in designs)), None)

    radix = radix_of(fabric)
    radixes = (radix,) if radix else _EVEN if fabric.shape == "fat_tree" else _DOUBLING
    if found := _least(lambda each: fits(each, spine_ports or each), radixes):
        copies = (fabric.planes or 1) * (hosts.nics if fabric.shape == "rail_only" else 1)
        if copies * found[1].leaves * found[1].uplinks > MOST_CABLES:
            _refuse(fabric, None, f"it has more than {MOST_CABLES:,} uplinks", "raise `oversubscription`")
        return found[1]
    remedies = [f"a radix of {least[0]}"] if (least := _least(lambda each: fits(each, each), _EVEN)) else []
    if radix and fabric.tiers == 2 and fits(radix, spine_ports or radix, (3,)):
        remedies.append("`tiers = 3`")
    remedies += [f"leaving out `{size}`" for size in ("nodes_per_leaf", "spines") if getattr(fabric, size)]
    ports = " and ".join(str(each) for each in dict.fromkeys((radix, spine_ports)) if each) or "any number of"
    reason = f"{hosts.count:,} nodes with {hosts.all_nics:,} NICs do not fit switches of {ports} ports"
    _refuse(fabric, "radix", reason, "try " + ", or ".join(remedies))


def _uplink_speeds(fabric: Fabric, hosts: _Hosts) -> list[float]:
    """A whole port's first. Split ports reach more switches, but no uplink is made slower than a NIC's cable."""
    named = [switch for switch in (fabric.leaf, fabric.spine) if switch and switch.bandwidth]
    speeds = [min((switch.bandwidth for switch in named if switch.bandwidth), default=hosts.nic_bandwidth)]
    while named and (half := speeds[-1] / 2) >= hosts.nic_bandwidth:
        if any(switch.cables_per_port(half) == switch.cables_per_port(speeds[-1]) for switch in named):
            break
        speeds.append(half)
    return speeds


def _fit_clos(fabric: Fabric, hosts: _Hosts, radix: int, spine_radix: int, tiers: int, speed: float) -> Clos | None:
    """With uplinks of that `speed`."""
    ratio, twins = fabric.oversubscription or 1.0, fabric.leaves_per_nic or 1
    leaf, spine = fabric.leaf or Switch(), fabric.spine or fabric.leaf or Switch()
    fill: Literal["nodes", "adapters", "rails"]
    if fabric.shape == "fat_tree":
        fill, units, rails, cables = "adapters", hosts.adapters, 1, hosts.nics_per_adapter
    elif fabric.shape == "leaf_spine":
        fill, units, rails, cables = "nodes", hosts.count, 1, hosts.nics
    else:
        fill, units, rails, cables = "rails", hosts.count, 1 if fabric.shape == "rail_only" else hosts.nics, 1
    unit_bandwidth = hosts.bandwidth if fill == "nodes" else cables * hosts.nic_bandwidth
    uplinks_per_unit = unit_bandwidth / ratio / speed
    ports_per_unit, split = cables / leaf.cables_per_port(hosts.nic_bandwidth), leaf.cables_per_port(speed)

    def uplinks_of(units: int) -> int:
        return max(1, math.ceil(units * uplinks_per_unit - 1e-9))

    def has_ports(units: int, uplinks: int) -> bool:
        return units * ports_per_unit + uplinks / split <= radix

    per_leaf = (fabric.nodes_per_leaf or 0) * (hosts.most_adapters if fill == "adapters" else 1)
    if not per_leaf:
        most = int(radix / (ports_per_unit + uplinks_per_unit / split) + 1e-9)
        per_leaf = next((each for each in range(most, 0, -1) if has_ports(each, uplinks_of(each))), 0)
        if fabric.shape == "rail_only" and not (fabric.tiers or fabric.spines) and has_ports(units, 0):
            per_leaf = units
    # A fat-tree that states no switch is the textbook's, with one cable between two switches.
    is_textbook = fill == "adapters" and not radix_of(fabric)
    if not is_textbook:
        per_leaf = min(per_leaf, units)
    spine_radix *= spine.cables_per_port(speed)
    is_rated = (leaf.bandwidth or spine.bandwidth) and not fabric.oversubscription

    def above(switches: int, uplinks: int, ports: int) -> int:
        return uplinks if is_textbook else _fewest_above(switches, uplinks, ports)

    def wired(per_leaf: int, spare: int = 0) -> Clos | None:
        leaves = _parts(units, per_leaf) * rails * twins
        if leaves == twins and not is_textbook and not fabric.spines:
            return Clos(fill, per_leaf, leaves, 0, 0.0, 0.0, leaves, 0, 0) if has_ports(per_leaf, 0) else None
        uplinks = _parts(uplinks_of(per_leaf) + spare, fabric.spines or 1) * (fabric.spines or 1)
        if not has_ports(per_leaf, uplinks):
            return None
        bandwidth = speed if is_rated else per_leaf * unit_bandwidth / ratio / (uplinks - spare * (ratio <= 1))
        if tiers == 2:
            spines = fabric.spines or above(leaves, uplinks, spine_radix)
            fits = leaves * uplinks <= spines * spine_radix
            return Clos(fill, per_leaf, leaves, uplinks, bandwidth, speed, leaves, spines, 0) if fits else None
        per_pod = spine_radix // 2 // (uplinks // (fabric.spines or uplinks))
        if not is_textbook:
            per_pod = min(per_pod, max(twins, _parts(leaves, 2)))
        per_pod -= per_pod % twins
        if per_pod == 0 or (pods := _parts(leaves, per_pod)) > spine_radix:
            return None
        spines = fabric.spines or above(per_pod, uplinks, spine_radix // 2)
        cores = above(pods, per_pod * uplinks // spines, spine_radix)
        return Clos(fill, per_leaf, leaves, uplinks, bandwidth, speed, per_pod, spines, cores)

    full = wired(per_leaf) if per_leaf else None
    if not full or is_textbook or fabric.spines:
        return full
    # Full leaves keep most traffic off the spines, so they stay unless half the ports above them would be idle.
    if 2 * full.leaves * full.uplinks * (3 if full.cores else 1) > (full.switches - full.leaves) * spine_radix:
        return full
    # 31 uplinks divide evenly only over 31 spines, so a leaf may do better with spare uplinks or fewer nodes.
    spared = (wired(per_leaf, spare) for spare in range(_NEARBY))
    emptier = () if fabric.nodes_per_leaf else map(wired, range(per_leaf, 0, -1)[:_NEARBY])
    return min(filter(None, chain(spared, emptier)), key=lambda each: each.switches)


def _fewest_above(switches: int, uplinks: int, radix: int) -> int:
    """The fewest switches, but two if it can be, that take the same number of cables from each switch below."""
    least = max(2, _parts(switches * uplinks, radix))
    return next((count for count in range(least, uplinks) if uplinks % count == 0), uplinks)


def _bcube(fabric: Fabric, hosts: _Hosts) -> Layout:
    nics = hosts.fewest_nics
    if fabric.tiers and fabric.tiers > nics:
        _refuse(fabric, "tiers", f"each tier takes a NIC, and a node has {nics}", f"use at most {nics} tiers")
    most = fabric.tiers or nics
    least = next(radix for radix in range(2, hosts.count + 3) if radix**most >= hosts.count)
    radix = fabric.radix or least
    if fabric.leaf and fabric.leaf.ports and not fabric.radix:
        radix = min(fabric.leaf.ports, least if fabric.tiers else max(2, hosts.count))
    levels = next(level for level in range(1, 64) if radix**level >= hosts.count)
    reason = f"{hosts.count:,} nodes need {levels} levels of radix {radix}"
    if levels > nics:
        remedy = f"use a radix of {least}, or {levels} NICs in each node, or at most {radix**nics:,} nodes"
        _refuse(fabric, "radix", reason, remedy)
    if fabric.tiers and levels > fabric.tiers:
        _refuse(fabric, "tiers", reason, f"use a radix of {least}, or {levels} tiers")
    levels = fabric.tiers or levels
    ports = nics // levels
    if radix_of(fabric):
        ports = min(ports, max(1, ((fabric.leaf and fabric.leaf.ports) or radix) // min(radix, hosts.count)))
    return Grid((radix,) * levels, (ports,) * levels)


def _ecube(fabric: Fabric, hosts: _Hosts) -> Layout:
    nics, dimensions, ports = hosts.fewest_nics, fabric.dimensions, fabric.ports
    if not dimensions or not ports:
        sides = _sides(hosts.count, min(nics, 2))
        example = f"`dimensions = {list(sides)}, ports = {[nics // len(sides)] * len(sides)}`"
        _refuse(fabric, None, "it needs `dimensions` and `ports`", f"write, for example, {example}")
    _check_grid(fabric, hosts, dimensions, nics)
    if len(ports) != len(dimensions):
        _refuse(fabric, "ports", f"it has {len(dimensions)} dimensions", "give `ports` one number for each")
    if sum(ports) > nics or any(side > 1 and not count for side, count in zip(dimensions, ports, strict=True)):
        remedy = f"give each dimension at least one, and at most {nics} in all"
        _refuse(fabric, "ports", f"`ports` is {list(ports)}, and a node has {nics} NICs", remedy)
    needed = max(side * count for side, count in zip(dimensions, ports, strict=True))
    if (radix := radix_of(fabric)) and needed > radix:
        _refuse(fabric, "leaf", f"the switch has {radix} ports", f"it needs {needed}, or shorter dimensions")
    return Grid(dimensions, ports)


def _torus(fabric: Fabric, hosts: _Hosts) -> Layout:
    nics = hosts.fewest_nics
    dimensions = fabric.dimensions or _sides(hosts.count, min(3, max(1, nics // 2)))
    _check_grid(fabric, hosts, dimensions, nics // 2)
    axes = max(1, sum(side > 1 for side in dimensions))
    if nics < 2 * axes:
        fewer = f", or use {nics // 2} dimension" + "s" * (nics > 3)
        remedy = f"give each node {2 * axes} NICs" + fewer * (nics > 1)
        _refuse(fabric, "dimensions", f"a node needs two NICs for each dimension, and has {nics}", remedy)
    return Grid(dimensions, tuple(nics // (2 * axes) * 2 * (side > 1) for side in dimensions), torus=True)


def _check_grid(fabric: Fabric, hosts: _Hosts, dimensions: tuple[int, ...], most_axes: int) -> None:
    if len(dimensions) > 32 or math.prod(dimensions) != hosts.count:
        sides = _sides(hosts.count, max(1, min(most_axes, len(dimensions), 32)))
        reason = f"`dimensions` must multiply to the {hosts.count:,} nodes"
        _refuse(fabric, "dimensions", reason, f"{list(sides)} would work")


def _sides(count: int, axes: int) -> tuple[int, ...]:
    """At most `axes` whole numbers, near one another, whose product is `count`."""
    if axes == 1:
        return (count,)
    side = next(side for side in range(int(count ** (1 / axes) + 1e-9), 0, -1) if count % side == 0)
    return (side,) * (side > 1) + _sides(count // side, axes - 1)


def _dragonfly(fabric: Fabric, hosts: _Hosts) -> Layout:
    def fits(radix: int) -> Dragonfly | None:
        """Balanced where it is free to be: a quarter of the ports lead to nodes, half stay in the group."""
        nodes = fabric.nodes_per_leaf or max(1, (radix + 1) // 4 // hosts.nics)
        leaves = _parts(hosts.count, nodes)
        groups = _parts(leaves, fabric.leaves_per_group or 2 * nodes * hosts.nics)
        per_group = fabric.leaves_per_group or _parts(leaves, groups)
        outward = fabric.global_links or nodes * hosts.nics
        if nodes * hosts.nics + per_group - 1 + outward * (groups > 1) > radix or groups > per_group * outward + 1:
            return None
        return Dragonfly(nodes, per_group, groups, per_group * outward // max(1, groups - 1))

    radix, least = radix_of(fabric), _least(fits, _EVEN)
    if sized := fits(radix) if radix else least and least[1]:
        cables = sized.groups * (sized.leaves_per_group**2 + (sized.groups - 1) * sized.between_groups) // 2
        if cables > MOST_CABLES:
            _refuse(fabric, None, f"it has more than {MOST_CABLES:,} cables", "use smaller groups")
        return sized
    remedy = f"a radix of {least[0]} would work" if least else "raise `leaves_per_group` or `global_links`"
    _refuse(fabric, "radix", f"its switches have too few ports to join the groups of {hosts.count:,} nodes", remedy)
