"""Each fabric's figures against its closed forms, and against a plain search of its graph."""

import math
from dataclasses import astuple

import networkx as nx
import pytest
from network.clusters import NIC, cluster_text, flow, network, question, simulate

from icdsl import lang
from icdsl.base.diagnostics import SpecError
from icdsl.collectives import Network
from icdsl.network.fabric.figures import figures


def measure(net):
    """Switches, ports, cables, diameter, and bisection in NICs."""
    _, *counts, bisection = astuple(figures(net.topology, net.router.links.bundles))
    return (*counts, pytest.approx(bisection / NIC, rel=1e-4))


def test_one_switch():
    assert measure(network(count=10, nics=2)) == (1, 20, 20, 2, 10)


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_leaf_spine(ratio):
    leaves, down = 6, 8
    up = down // ratio
    net = network(f'shape = "leaf_spine", nodes_per_leaf = {down}, oversubscription = {ratio}, spines = 2', 48)
    assert measure(net) == (leaves + 2, leaves * (down + 2 * up), leaves * (down + up), 4, leaves * up / 2)


@pytest.mark.parametrize(
    ("sizes", "nodes", "leaves", "uplinks", "spines"),
    [
        ("radix = 64", 31, 8, 32, 4),
        ("leaf = std.sn5600, oversubscription = 3", 64, 8, 12, 2),
        ("leaf = std.qm9700, oversubscription = 4", 64, 16, 8, 2),
        ("leaf = std.qm9700, oversubscription = 4", 51, 16, 8, 2),
        ("leaf = std.qm9700", 128, 32, 32, 16),
    ],
)
def test_a_prime_number_of_uplinks_does_not_buy_a_spine_for_each(sizes, nodes, leaves, uplinks, spines):
    net = network(
        f'shape = "rail_optimized", {sizes}', nodes, nics=8, devices=8, node="scale_up { bandwidth = 1 TB/s }"
    )
    layout = net.topology.layout
    assert (layout.leaves, layout.uplinks, layout.spines) == (leaves, uplinks, spines)
    assert layout.uplink_bandwidth == NIC or "oversubscription" in sizes


@pytest.mark.parametrize(
    ("sizes", "nodes", "switches"),
    [
        ('shape = "fat_tree"', 4, 1),
        ('shape = "fat_tree"', 16, 4 + 4 + 4),
        ('shape = "fat_tree"', 256, 64 + 64 + 64),
        ('shape = "leaf_spine", tiers = 3', 32, 8 + 8 + 8),
    ],
)
def test_three_tiers_of_large_switches_are_sized_to_the_nodes_and_do_not_block(sizes, nodes, switches):
    net = network(f"{sizes}, leaf = std.qm9700", nodes, nics=8, devices=8, node="scale_up { bandwidth = 1 TB/s }")
    count, *_, bisection = measure(net)
    assert (count, bisection) == (switches, nodes * 4)
    assert max(switch.ports for switch in net.topology.switches) <= 64


def test_leaf_spine_of_three_tiers():
    """16 leaves of 4 down and 4 up, in 4 pods of 4 spines, under 8 cores of 8 ports."""
    assert measure(network('shape = "leaf_spine", radix = 8, tiers = 3', 64)) == (40, 320, 192, 6, 32)


@pytest.mark.parametrize("k", [4, 6, 8])
def test_fat_tree(k):
    hosts = k**3 // 4
    net = network(f'shape = "fat_tree", radix = {k}', hosts)
    assert measure(net) == (5 * k**2 // 4, 5 * hosts, 3 * hosts, 6, hosts / 2)


def test_rail_optimized():
    """Two groups of four rails, each leaf with 4 down and 4 up. A node reaches any other on one of its rails."""
    net = network('shape = "rail_optimized", radix = 8', 8, nics=4, devices=4, node="scale_up { bandwidth = 1 TB/s }")
    assert measure(net) == (8 + 4, 96, 64, 4, 16)


@pytest.mark.parametrize(("n", "levels"), [(4, 2), (2, 4), (4, 3)])
def test_bcube(n, levels):
    hosts = n**levels
    net = network(f'shape = "bcube", radix = {n}', hosts, nics=levels)
    assert measure(net) == (levels * hosts // n, levels * hosts, levels * hosts, 2 * levels, hosts / 2)


def test_the_tiers_of_a_bcube_are_its_levels():
    assert measure(network('shape = "bcube", tiers = 2', 16, nics=4)) == (8, 64, 64, 4, 16)


def test_a_fat_tree_puts_so_many_nodes_under_each_leaf():
    net = network('shape = "fat_tree", nodes_per_leaf = 3', 12, nics=2, devices=2)
    assert [switch.ports for switch in net.topology.switches if switch.tier == "leaf"] == [12] * 4


def test_ecube():
    """The cut is across the axis with the fewest ports."""
    net = network('shape = "ecube", dimensions = [4, 6], ports = [1, 3]', 24, nics=4)
    assert measure(net) == (6 + 4, 96, 96, 4, 12)


@pytest.mark.parametrize("sides", [[8], [4, 6], [4, 4, 4]])
def test_torus(sides):
    hosts, axes = math.prod(sides), len(sides)
    net = network(f'shape = "torus", dimensions = {sides}', hosts, nics=2 * axes)
    assert measure(net) == (0, 0, axes * hosts, sum(sides) // 2, 2 * hosts / max(sides))


def test_dragonfly():
    """With a switches in a group and h global ports on each, a * h + 1 groups have one cable between each two."""
    p, a, h = 3, 3, 1
    groups = a * h + 1
    hosts, inner = groups * a * p, groups * (a * (a - 1) + a * h) // 2
    net = network(f'shape = "dragonfly", nodes_per_leaf = {p}, leaves_per_group = {a}, global_links = {h}', hosts)
    assert measure(net) == (groups * a, hosts + 2 * inner, hosts + inner, 5, (groups / 2) ** 2)


def test_a_dragonfly_is_not_padded_with_switches_that_have_no_nodes():
    """33 leaves make two groups of 17, where a full group has 32."""
    assert len(network('shape = "dragonfly", leaf = std.qm9700', 65, nics=8).topology.switches) == 34


def test_custom():
    links = """shape = "custom"
      link a { from = "s-[0-3]", to = "left" }
      link b { from = "s-[4-7]", to = "right" }
      link trunk { from = "left", to = "right", count = 3, bandwidth = 200 Gb/s }"""
    assert measure(network(links)) == (2, 14, 11, 3, 1.5)


SHAPES = ["leaf_spine", "fat_tree", "rail_optimized", "bcube", "torus", "dragonfly"]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [2, 7, 30])
def test_derived_sizes_join_every_node_within_the_radix(shape, count):
    radix = "" if shape == "torus" else ", radix = 16"
    net = network(f'shape = "{shape}"{radix}', count, nics=4, devices=2)
    topology = net.topology
    assert all(switch.ports <= 16 for switch in topology.switches)
    cables = nx.Graph(topology.hops.tolist())
    assert nx.is_connected(cables)
    adapters = len(topology.adapter_node)

    def farthest(a):
        passable = cables if topology.relay else cables.subgraph([a, *range(adapters, max(cables) + 1)])
        near = nx.single_source_shortest_path_length(passable, a)
        others = (b for b in range(adapters) if topology.adapter_node[b] != topology.adapter_node[a])
        return max(1 + min(near.get(last, math.inf) for last in cables[b]) for b in others)

    assert measure(net)[3] == max(map(farthest, range(adapters)))


def test_a_named_switch_sets_the_radix():
    net = network('shape = "leaf_spine", leaf { ports = 8, bandwidth = 400 Gb/s }', 16)
    assert [switch.tier for switch in net.topology.switches] == ["leaf"] * 4 + ["spine"] * 2


def test_a_named_switch_keeps_the_ratio_that_is_asked_for_and_says_how():
    fabric = 'shape = "leaf_spine", nodes_per_leaf = 4, leaf = std.sn4700, oversubscription = '
    uneven, even = network(fabric + "3"), network(fabric + "2")
    assert measure(uneven)[-1] == 4 / 3 and "at full speed it is 2" in uneven.assumptions[-1]
    assert measure(even)[-1] == 2 and not any("full speed" in each for each in even.assumptions)


def test_a_leaf_that_holds_back_the_nics_is_named():
    assert "12.5 GB/s of the leaf's ports" in network("leaf = std.sn2700").assumptions[0]


@pytest.mark.parametrize(
    ("more", "transport", "latency"),
    [("", "roce", 1e-6 + 2 * 10e-6), (", latency = 1 us", "roce", 3e-6), ("", "ideal", 0)],
)
def test_a_long_cable_takes_as_long_as_light_unless_a_latency_is_given(more, transport, latency):
    answer = simulate(flow("f", 0, 1, size="1e-9 B"), f"cable_length = 2 km{more}", transport=f"= std.{transport}")
    assert answer.metrics["time"] == pytest.approx(latency)


def test_cables_that_differ_only_in_length_are_not_taken_for_one_another():
    links = """shape = "custom"
      link a { from = "s-0", to = "left" }, link b { from = "s-1", to = "right" }
      link near { from = "left,right", to = "near", bandwidth = 400 Gb/s, length = 100 m }
      link far { from = "left,right", to = "far", bandwidth = 400 Gb/s, length = 1 km }"""
    answer = simulate(flow("f", 0, 1, size="1e-9 B"), links, 2, transport="= std.roce")
    assert answer.metrics["time"] == pytest.approx(1e-6 + 2 * 0.3e-6 + 2 * (0.5e-6 + 5e-6) / 2)


def test_nvl72_joins_eighteen_nodes():
    cluster = lang.loads("cluster c { nodes n { type = std.gb200_nvl72, count = 36 } }").declarations["c"]
    assert Network(cluster).topology.device_domain.tolist() == [0] * 72 + [1] * 72


def test_the_graph_has_every_part():
    text = cluster_text('shape = "leaf_spine", nodes_per_leaf = 2', 4, nics=2, devices=2)
    graph = Network(lang.loads(text).declarations["c"]).topology.graph()
    kinds = [kind for _, kind in graph.nodes(data="kind")]
    assert [kinds.count(kind) for kind in ("node", "device", "nic", "scale_up", "switch")] == [4, 8, 8, 4, 4]
    assert sum(count for *_, count in graph.edges(data="cables", default=0)) == 16


@pytest.mark.parametrize(
    ("fabric", "count", "nics", "remedy", "mended"),
    [
        ('shape = "switch", radix = 4', 8, 1, "8 ports", 'shape = "switch", radix = 8'),
        ('shape = "fat_tree", radix = 4', 17, 1, "a radix of 6", 'shape = "fat_tree", radix = 6'),
        ('shape = "leaf_spine", radix = 4, tiers = 2', 16, 1, "`tiers = 3`", 'shape = "leaf_spine", radix = 4'),
        ('shape = "bcube", radix = 2', 16, 2, "a radix of 4", 'shape = "bcube", radix = 4'),
        ('shape = "bcube", radix = 2, tiers = 2', 16, 4, "4 tiers", 'shape = "bcube", radix = 2, tiers = 4'),
        ('shape = "bcube", tiers = 3', 16, 2, "at most 2 tiers", 'shape = "bcube", tiers = 2'),
        ('shape = "leaf_spine", tiers = 1', 16, 1, '"switch"', 'shape = "switch"'),
        ('shape = "ecube"', 16, 2, "[4, 4], ports = [1, 1]", 'shape = "ecube", dimensions = [4, 4], ports = [1, 1]'),
        ('shape = "torus", dimensions = [3, 3]', 16, 4, "[4, 4] would", 'shape = "torus", dimensions = [4, 4]'),
        ('shape = "torus", dimensions = [4, 4]', 16, 2, "4 NICs", 'shape = "torus", dimensions = [16]'),
        ('shape = "dragonfly", radix = 2', 64, 1, "a radix of 8", 'shape = "dragonfly", radix = 8'),
    ],
)
def test_a_fabric_that_cannot_be_wired_names_sizes_that_can(fabric, count, nics, remedy, mended):
    traffic = 'collective c { op = "all_reduce", size = 1 MB }'
    with pytest.raises(SpecError) as caught:
        question(traffic, fabric, count, nics=nics)
    (error,) = caught.value.diagnostics
    assert error.code == "cannot-wire" and error.span and remedy in error.help
    question(traffic, mended, count, nics=nics)
