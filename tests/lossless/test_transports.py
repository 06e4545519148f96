from dataclasses import fields
from functools import cache

import pytest
from lossless.racks import ask, flow, incast, simulate, text, took

import icdsl
from icdsl.spec import TrafficClass, Transport


@pytest.mark.parametrize(
    ("name", "mtu", "header"), [("roce", 4096, 82), ("infiniband", 4096, 26), ("iwarp", 4096, 98), ("tcp", 8960, 78)]
)
def test_headers_take_their_part_of_the_wire(name, mtu, header):
    answer = simulate(incast(1), "efficiency = 100 %, latency = 1 ms, hop_latency = 2 ms", base=name, speed="8 Gb/s")
    assert answer.metrics["time"] == pytest.approx(1 + header / mtu + 0.005)


def test_tcp_is_held_to_the_cores_that_serve_a_nic():
    """Eight cores move 30 Gb/s each, and both ends pay."""
    answer = simulate(flow("f", 1, 0, "3 GB"), "", base="tcp")
    assert answer.metrics["time"] == pytest.approx(0.100, rel=1e-3)
    assert answer.details["network"]["host_core_seconds"] == pytest.approx(2 * 0.8)


def test_infiniband_queues_no_more_than_its_credits():
    traffic = incast(8) + flow("probe", 9, 0, "1 B", "start = 1 ms")
    answer = simulate(traffic, "latency = 0 s, hop_latency = 0 s", base="infiniband", fabric="cable_length = 10 m")
    credits = (301 + 2.16 * 10) * 400 + 2.72 * 4096
    assert answer.metrics["max_queue"] == pytest.approx(credits)
    assert answer.details["network"]["lossless"]["queues"][0]["pauses"]
    assert took(answer, "probe") == pytest.approx(credits / 50e9, rel=1e-3)
    assert answer.metrics["pfc_ports"] == answer.metrics["retransmitted"] == 0


#: Relays, scale-up links, a library's collective, a lossless incast and a lossy one, on hosts that do the work.
EVERYTHING = """
node server {
  device = std.h100, devices = 2, cpus = 64, scale_up { bandwidth = 100 GB/s }
  nics { count = 2, bandwidth = 400 Gb/s }
}
transport base extends std.roce {
  core_bandwidth = 200 Gb/s
  class main { weight = 50 % }, class lossy { pfc = false }
  dcbx nic { target = "s-0", willing = false, pfc = [3] }
}
cluster c {
  nodes s { type = server, count = 16 }
  fabric { shape = "bcube", radix = 4 }
  transport extends base { CHANGE }
}
simulate q {
  on = c
  flow inside { from = "s-9/0", to = "s-9/1", size = 1 GB }
  flow relayed { from = "s-10", to = "s-15", size = 1 KB }
  collective c { op = "all_reduce", size = 1 MB, start = 1 s }
""" + "".join(
    flow(f"{name}{source}", source, 0, more=f'class = "{name}"') for name in ("main", "lossy") for source in (1, 2, 3)
)
CHANGES = {
    "mtu": "mtu = 1024 B",
    "header": "header = 100 B",
    "efficiency": "efficiency = 90 %",
    "latency": "latency = 2 us",
    "hop_latency": "hop_latency = 1 us",
    "relay_latency": "relay_latency = 9 us",
    "core_bandwidth": "core_bandwidth = 1 Gb/s",
    "cores_per_nic": "cores_per_nic = 1, core_bandwidth = 200 Gb/s",
    "scale_up_efficiency": "scale_up_efficiency = 50 %",
    "scale_up_latency": "scale_up_latency = 9 us",
    "queue_pairs": "queue_pairs = 4",
    "classes": "class lossy { pfc = true }",
    "library": "library = std.ideal.library",
    "link_layer": 'link_layer = "infiniband"',
    "pfc": "pfc = false",
    "ecn": "ecn { pmax = 1 % }",
    "dcqcn": "dcqcn { decrease_interval = 50 us }",
    "retransmission": 'retransmission = "selective"',
    "dcbx": "dcbx nic { pfc = false }",
    "weight": "class main { weight = 90 % }",
    "strict": "class lossy { strict = true }",
    "priority": "class main { priority = 5 }",
    "xoff": "class main { xoff = 100 KB }",
    "headroom": "class main { headroom = 1 KB }",
}


@cache
def result(change):
    answer = ask(EVERYTHING.replace("CHANGE", change) + "}")
    return answer.metrics, answer.plan


@pytest.mark.parametrize(
    "field", sorted({each.name for each in fields(Transport) + fields(TrafficClass) if each.metadata})
)
def test_every_field_has_an_effect(field):
    assert result(CHANGES[field]) != result("")


@pytest.mark.parametrize(
    ("base", "settings"),
    [
        ("infiniband", "ecn { pmax = 1 % }"),
        ("infiniband", "dcqcn { gain = 1 % }"),
        ("iwarp", "class a { xoff = 1 MB }"),
        ("roce", "class a { pfc = false, headroom = 1 MB }"),
        ("roce", "cores_per_nic = 2"),
    ],
)
def test_a_field_that_can_have_none_is_warned_of(base, settings):
    assert [each.code for each in icdsl.loads(text(incast(1), settings, base=base)).warnings] == ["unused-field"]
