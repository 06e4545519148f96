import pytest
from lossless.racks import TWO_LEAVES, flow, incast, messages, simulate, took

import icdsl

#: At 400 Gb/s over 100 m, with packets of 4096 bytes.
HEADROOM = (301 + 2.16 * 100) * 400 + 2.72 * 4096
EARLY_PAUSE = "class bulk { xoff = 100 KB }"
#: Four senders on one leaf meet at a node of the other. `bystander` shares only the links between the leaves.
BESIDE_AN_INCAST = incast(4, target=8) + flow("bystander", 0, 9)
#: Room for 100 packets, so two flows have windows of 50.
HUNDRED_PACKETS = "ecn { kmin = 409600 B, kmax = 409600 B }"
#: At their longest, these have bytes from more ingresses than they have flows.
SPINE_QUEUES = """
cluster pod {
  nodes gpu { type = std.dgx_h100, count = 32 }
  fabric { shape = "leaf_spine", leaf = std.sn5600, oversubscription = 2, routing = "ecmp" }
}
simulate q { on = pod, flow save { from = "gpu-[1-31]/0", to = "gpu-0/0", size = 500 MB } }
"""


@pytest.mark.parametrize(
    ("settings", "buffer", "shortfall"),
    [
        ("class a { headroom = 100 KB }", "64 MB", HEADROOM - 100e3),
        ("class a { headroom = 218 KB }", "64 MB", 0),
        ("pfc = true", "1 MB", 8 * HEADROOM - 1e6),
        ("pfc = true, class a {}, class b {}", "2 MB", 16 * HEADROOM - 2e6),
        ("pfc = true, class a {}, class b { pfc = false }", "2 MB", 0),
    ],
)
def test_headroom_against_cable_and_buffer(settings, buffer, shortfall):
    fabric = f"cable_length = 100 m, leaf {{ buffer = {buffer} }}"
    answer = simulate(incast(1) + "require fits: headroom_shortfall <= 0 B", settings, fabric=fabric, nodes=8)
    assert answer.metrics["headroom_shortfall"] == pytest.approx(shortfall)
    assert bool(messages(answer, "headroom-shortfall")) == (shortfall > 0) != answer.verified


@pytest.mark.parametrize(("alpha", "senders"), [(12.5, 2), (12.5, 6), (100, 2)])
def test_each_ingress_pauses_at_its_share_of_the_free_buffer(alpha, senders):
    """With ECN out of reach, each of n holds h = alpha (30 MB - n h)."""
    fabric = f"cable_length = 100 m, leaf {{ buffer = {8 * HEADROOM + 30e6} B, pfc_alpha = {alpha} % }}"
    metrics = simulate(incast(senders, size="50 MB"), "ecn { kmin = 1 GB }", fabric=fabric, nodes=8).metrics
    held = senders * alpha / 100
    assert (metrics["pfc_ports"], metrics["max_queue"]) == (1, pytest.approx(30e6 * held / (1 + held), rel=0.05))
    assert metrics["time"] == pytest.approx(senders * 1e-3), "pauses lose no time"


def test_a_pause_holds_a_bystander_to_the_pace_of_the_incast():
    answer = simulate(BESIDE_AN_INCAST + "require none: pfc_victims <= 0", EARLY_PAUSE, fabric=TWO_LEAVES)
    assert [took(answer, "bystander"), took(answer, "f1")] == pytest.approx([0.080, 0.080], rel=0.03)
    assert answer.details["network"]["lossless"]["victims"] == ["bystander"] and not answer.verified
    assert "leaf-1 -> s-8/nic0" in messages(answer, "pfc-victims")[0] and messages(answer, "pfc-before-ecn")


def test_a_victim_is_free_once_the_incast_is_over():
    """It moves 1 GB in the 80 ms of the incast, and its second in 20."""
    answer = simulate(incast(4, target=8) + flow("bystander", 0, 9, "2 GB"), EARLY_PAUSE, fabric=TWO_LEAVES)
    assert took(answer, "bystander") == pytest.approx(0.100, rel=0.01)


@pytest.mark.parametrize(
    ("traffic", "settings"),
    [
        (BESIDE_AN_INCAST, "pfc = true"),
        (incast(4, target=8) + flow("bystander", 0, 9, more='class = "other"'), EARLY_PAUSE + ", class other {}"),
        (incast(4, target=8) + flow("bystander", 9, 0), EARLY_PAUSE),
    ],
    ids=["ECN acts first", "another class", "the other direction"],
)
def test_who_is_no_victim(traffic, settings):
    answer = simulate(traffic, settings, fabric=TWO_LEAVES)
    assert took(answer, "bystander") == pytest.approx(0.020) and answer.metrics["pfc_victims"] == 0


@pytest.mark.parametrize(("retransmission", "again"), [("go_back_n", 8 / 3 / 50), ("selective", 8 / 3 / 50**2)])
def test_without_pfc_congestion_costs_retransmission(retransmission, again):
    """One packet in 3 W^2 / 8 is lost. Going back N sends a window of W again for it."""
    answer = simulate(incast(2), f'pfc = false, retransmission = "{retransmission}", {HUNDRED_PACKETS}')
    assert answer.metrics["retransmitted"] == pytest.approx(2e9 * again)
    assert 1 <= answer.metrics["time"] / (0.040 * (1 + again)) < 1.05
    assert answer.metrics["pfc_ports"] == 0 and "for lack of PFC" in messages(answer, "packet-loss")[0]


def test_without_congestion_nothing_is_lost():
    answer = simulate(flow("a", 1, 0) + flow("b", 1, 2), "pfc = false")
    assert answer.metrics["retransmitted"] == 0 and answer.metrics["time"] == pytest.approx(0.040)


def test_a_pause_without_headroom_drops_packets():
    """Each of two ingresses holds 50 packets, so the queue stops at 100, as above."""
    short, enough = (simulate(incast(2), f"class a {{ xoff = 204800 B, {more} }}") for more in ("headroom = 1 KB", ""))
    assert [short.metrics["time"], enough.metrics["time"]] == pytest.approx([0.040 * (1 + 8 / 3 / 50), 0.040], rel=1e-3)
    assert "for lack of headroom" in messages(short, "packet-loss")[0]


def test_a_port_is_hot_only_while_a_fault_slows_it():
    """For 20 ms at half speed a flow with a window of 100 packets moves 0.5 GB, and must send 8 / 300 of it again."""
    fault = 'fault slow { target = "leaf-1:spine-0", start = 1 s, end = 1.02 s, capacity = 50 % }'
    fabric = 'shape = "leaf_spine", nodes_per_leaf = 1, spines = 1, cable_length = 1 m'
    answer = simulate(flow("f", 0, 1, "100 GB") + fault, f"pfc = false, {HUNDRED_PACKETS}", fabric=fabric, nodes=2)
    assert answer.metrics["retransmitted"] == pytest.approx(0.5e9 * 8 / 300)


@pytest.mark.parametrize(("fabric", "severity"), [("", "note"), ("leaf { buffer = 80 MB }", "warning")])
def test_a_pause_with_no_victim_is_a_warning_only_if_the_buffer_is_known(fabric, severity):
    answer = simulate(incast(4, size="50 MB"), "ecn { kmin = 1 GB }", fabric=fabric)
    assert [each.severity for each in answer.findings if each.code == "pfc-before-ecn"] == [severity]


def test_a_queue_that_never_paused_is_under_its_limit():
    answer = icdsl.plan(icdsl.loads(SPINE_QUEUES)).answers["q"]
    steady = [each for each in answer.details["network"]["lossless"]["queues"] if not each["pauses"]]
    assert steady and all(each["queue"] < each["limit"] for each in steady)
