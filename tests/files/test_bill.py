"""Bills that are worked out by hand, from a price list in which each part has a digit of its own."""

import pytest
from files.sites import flows, refusal, simulate

import icdsl

PRICES = """
prices digits {
  fibre = 0.001 USD/m
  speed fast {
    bandwidth = 400 Gb/s, reach = 3 m
    port { price = 1 USD, power = 1 W }, nic { price = 100 USD, power = 10 W }, copper { price = 1e4 USD }
    pluggable { price = 1e6 USD, power = 100 W }, co_packaged { price = 1e8 USD, power = 1000 W }
  }
}
"""
TWO_LEAVES = 'shape = "leaf_spine", nodes_per_leaf = 2, spines = 1'


def bill(fabric, prices="digits", speed=400, nics=1, more=""):
    text = f"""{PRICES}{more}
node server {{ nics {{ count = {nics}, bandwidth = {speed} Gb/s }} }}
cluster site {{ nodes s {{ type = server, count = 4 }}, fabric {{ {fabric}, prices = {prices} }} }}"""
    return simulate(text, flows(("s-0", "s-1")))


def totals(answer):
    return pytest.approx((answer.metrics["network_cost"], answer.metrics["network_power"]), abs=1e-5)


def counts(answer):
    return {line["item"]: line["count"] for line in answer.details["network"]["bill"]}


def test_short_cables_are_copper_and_long_ones_fibre():
    answer = bill(TWO_LEAVES)
    assert counts(answer) == {
        "400 Gb/s switch port": 12,
        "400 Gb/s NIC": 4,
        "400 Gb/s copper cable": 4,
        "30 m fibre": 4,
        "400 Gb/s pluggable transceiver": 8,
    }
    assert totals(answer) == (8_04_04_12.12, 852)
    assert not any("estimates" in each for each in answer.assumptions)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ('optics = "pluggable"', (16_00_04_12.132, 1652)),
        ('optics = "co_packaged"', (12_04_00_04_12.132, 12452)),
        ('optics = ["copper", "co_packaged"]', (8_00_04_04_12.12, 8052)),
        ("cable_length = 2 m", (8_04_12, 52)),
    ],
)
def test_the_user_chooses_the_optics(choice, expected):
    assert totals(bill(f"{TWO_LEAVES}, {choice}")) == expected


def test_copper_past_its_reach_is_a_warning():
    answer = bill(f'{TWO_LEAVES}, optics = "copper"')
    (finding,) = (each for each in answer.findings if each.code == "past-reach")
    assert "4 of the cables" in finding.message and totals(answer) == (8_04_12, 52)


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("ports = 32", (4_04_32, 72)),
        ("ports = 32, price = 7 USD", (4_04_07, 72)),
        ("price = 7 USD, power = 3 W", (4_04_07, 43)),
        ("buffer = 1 MB", (4_04_04, 44)),
    ],
)
def test_a_switch_of_a_given_size_is_bought_whole(switch, expected):
    assert totals(bill(f"leaf {{ {switch} }}")) == expected


def test_a_torus_has_no_switches_and_no_packaged_optics():
    answer = bill('shape = "torus", dimensions = [4], optics = "co_packaged"', nics=2)
    assert totals(answer) == (8_00_08_00.012, 880)


def test_a_link_takes_the_slowest_parts_that_carry_it():
    assert counts(bill('shape = "switch"', "std.prices", speed=150))["200 Gb/s NIC"] == 4
    faster = bill('shape = "switch"', speed=1000)
    assert counts(faster)["400 Gb/s NIC"] == 12 and "past-prices" in [each.code for each in faster.findings]


def test_one_price_of_the_catalogue_can_be_replaced():
    mine = "prices mine extends std.prices { speed g400 { nic { price = 0 USD } } }"
    usual, own = (bill('shape = "switch"', prices, more=mine) for prices in ("std.prices", "mine"))
    nic = next(speed.nic for speed in icdsl.catalogue("prices").speeds if speed.name == "g400")
    assert usual.metrics["network_cost"] - own.metrics["network_cost"] == 4 * nic.price
    assert all(any("estimates" in each for each in answer.assumptions) for answer in (usual, own))


def test_two_speeds_cannot_be_alike():
    text = "prices p extends std.prices { speed g400 { bandwidth = 800 Gb/s } }"
    assert refusal(icdsl.loads, text).code == "repeated-speed"


def test_a_plan_has_the_bill_of_its_cluster_and_can_be_held_to_it():
    text = """
cluster site { nodes s { type = std.dgx_h100, count = 2 }, fabric { shape = "rail_optimized" } }
model small { layers = 2, hidden = 1024, ffn = 4096, heads = 8, vocab = 1024 }
job train { model = small, sequence = 512, global_batch = 16, parallel { tensor = 1, pipeline = 1, context = 1 } }
segment split { job = train, on = site, require cheap: network_cost <= 1 USD }
"""
    answer = icdsl.plan(icdsl.loads(text)).answers["split"]
    assert totals(answer) == tuple(
        simulate(text, flows(("s-0", "s-1"))).metrics[f"network_{each}"] for each in ("cost", "power")
    )
    assert not answer.verified


def test_one_node_with_no_fabric_has_no_bill():
    answer = simulate("cluster site { nodes s { type = std.dgx_h100, count = 1 } }", flows(("s-0/0", "s-0/1")))
    assert "network_cost" not in answer.metrics


def training(node="", fabric="", device="price = 2 USD/h, power = 500 W", more=""):
    return icdsl.plan(
        icdsl.loads(f"""{PRICES}
device chip {{ memory = 80 GiB, memory_bandwidth = 2 TB/s, peak {{ bf16 = 300 TFLOP/s }}, {device} }}
node server {{ device = chip, nics {{ bandwidth = 400 Gb/s }}, {node} }}
cluster site {{
  nodes s {{ type = server, count = 3 }}, exclude = "s-2"
  fabric {{ cable_length = 1 m, prices extends digits {{ {fabric} }} }}
}}
model tiny {{ layers = 2, hidden = 256, ffn = 512, heads = 4, vocab = 1024 }}
segment q {{ job {{ model = tiny, sequence = 1000, global_batch = 2, parallel {{ data = 2 }} }}, on = site, {more} }}
""")
    ).answers["q"]


def test_the_whole_cluster_has_its_idle_nodes_its_hosts_and_its_network():
    metrics = training("host_power = 200 W", "lifetime = 10101 h, electricity = 2 USD/kWh").metrics
    assert (metrics["network_cost"], metrics["network_power"]) == (3 * 10_101, 33)
    cost, power, seconds = 3 * 2 + 3 + 0.066, 3 * 700 + 33, metrics["step_time"]
    wanted = {
        "cluster_cost": cost,
        "cluster_power": power,
        "cluster_cost_per_step": cost * seconds / 3600,
        "cluster_energy_per_step": power * seconds,
        "cluster_cost_per_million_tokens": 500 * cost * seconds / 3600,
        "cluster_energy_per_million_tokens": 500 * power * seconds,
    }
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted)


def test_what_is_not_known_of_the_cluster_is_said_or_left_out():
    answer = training(device="power = 500 W")
    assert answer.metrics["cluster_power"] == 1533 and any("host_power" in each for each in answer.assumptions)
    assert not [name for name in answer.metrics if name.startswith("cluster_cost")]


@pytest.mark.parametrize(("limit", "holds"), [(9, True), (8.99, False)])
def test_a_limit_on_the_hourly_cost_is_in_the_same_unit(limit, holds):
    terms = "lifetime = 10101 h, electricity = 0 USD/kWh"
    answer = training(fabric=terms, more=f"require budget: cluster_cost <= {limit} USD/h")
    assert answer.verified == holds and answer.details["requirements"][0]["value"] == pytest.approx(limit)
