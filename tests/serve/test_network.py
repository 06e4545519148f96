"""The cache on the fabric."""

from collections import Counter

import pytest
from serve.cases import ask, boxes, codes, pinned

from icdsl.cost.serving.service import Layout
from icdsl.lang import catalogue
from icdsl.questions.serve.traffic.kv_cache import Request, merged, pieces
from icdsl.readers.models.transformer import read_model

#: Seconds for the cache of 2,000 tokens of Llama 8B at 400 Gb/s.
WIRE = 2000 * 131_072 / 50e9
IDEAL = "transport = std.ideal"


def apart(prefills, decodes, cluster, more=""):
    return ask(
        pinned(replicas=prefills + decodes, apart="true") + f"prefill {{ replicas = {prefills} }}\n{more}", cluster
    )


def test_one_transfer_takes_the_wires_time_and_delays_the_first_token():
    fast, slow = (apart(1, 1, boxes(2, speed, IDEAL)).metrics for speed in (400, 80))
    assert (fast["transfer_time"], slow["transfer_time"]) == pytest.approx((WIRE, 5 * WIRE))
    assert slow["first_token_time"] - fast["first_token_time"] == pytest.approx(4 * WIRE)


def test_three_senders_share_one_receivers_link():
    assert apart(3, 1, boxes(4, more=IDEAL)).metrics["transfer_time"] == pytest.approx(3 * WIRE)


def test_a_thin_spine_shows():
    def transfer(ratio):
        fabric = f'fabric {{ shape = "leaf_spine", nodes_per_leaf = 4, oversubscription = {ratio} }}\n{IDEAL}'
        return apart(4, 4, boxes(8, more=fabric)).metrics["transfer_time"]

    # Each leaf has two of the senders, and at 4:1 one uplink.
    assert (transfer(1), transfer(4)) == pytest.approx((WIRE, 2 * WIRE))


def test_the_transport_shows():
    roce, tcp = (apart(2, 1, boxes(3, more=f"transport = std.{name}")) for name in ("roce", "tcp"))
    assert 2 * WIRE < roce.metrics["transfer_time"] < tcp.metrics["transfer_time"]


def test_a_slow_network_caps_the_rate():
    answer = apart(1, 1, boxes(2, 1, IDEAL))
    assert answer.metrics["requests_per_second"] == pytest.approx(0.95 / (400 * WIRE))
    assert answer.objective.value == pytest.approx(answer.metrics["tokens_per_second"])
    assert "network-bound" in codes(answer, "warning")


def test_a_plan_that_incast_makes_late_is_planned_again():
    body = "parallel { tensor = 1, pipeline = 1 }, disaggregate = true, require a: first_token_time <= 0.15 s"
    answer = ask(body, boxes(8, 200, IDEAL), lengths="prompt = 2000, output = 20")
    assert answer.verified and answer.details["search"]["simulated"] > 1 and "overruled" in codes(answer)
    assert answer.objective.value < answer.objective.bound


def test_a_limit_on_the_transfer_is_never_infeasible():
    answer = apart(1, 1, boxes(2), "require a: transfer_time <= 1 us")
    assert answer.plan and answer.status != "infeasible" and codes(answer, "error") == {"requirement-failed"}


def test_replicas_that_share_a_thin_spine_are_priced_together():
    fabric = 'fabric { shape = "leaf_spine", nodes_per_leaf = 3, oversubscription = 6 }'
    body = "parallel { tensor = 2, pipeline = 1 }, disaggregate = false, require a: token_time <= 20 ms"
    answer = ask(body, boxes(12, 50, fabric))
    assert answer.verified and "overruled" in codes(answer) and answer.objective.gap > 0.1


@pytest.mark.parametrize(("name", "copies"), [("llama3_70b", 2), ("deepseek_v3", 16)])
@pytest.mark.parametrize("parts", [pieces, merged])
def test_each_receiver_gets_its_share(name, copies, parts):
    received = Counter()
    for _, target, share in parts(Request(read_model(catalogue(name)), "bf16", 1), Layout(4, 3), Layout(16)):
        received[target] += share
    assert received == pytest.approx(dict.fromkeys(range(16), copies / 16))


def spine(ratio, per_leaf=4, routing="adaptive"):
    shape = f'shape = "leaf_spine", nodes_per_leaf = {per_leaf}, oversubscription = {ratio}, routing = "{routing}"'
    return f"fabric {{ {shape} }}"


def test_a_network_that_caps_the_rate_never_shortens_the_first_token():
    body = pinned(replicas=8, concurrency=32, apart="true") + "prefill { replicas = 4 }"
    answers = [ask(body, boxes(8, 100, spine(ratio)), lengths="prompt = 8000, output = 20") for ratio in (1, 8, 16, 64)]
    times = [each.metrics["first_token_time"] for each in answers]
    assert times == sorted(set(times))
    # An M/D/1 queue at 95% keeps each of four senders' requests for 0.95² / (2 x 0.05) of the time between them.
    parts, between = answers[-1].details["first_token"], 4 / answers[-1].metrics["requests_per_second"]
    assert 0.95 * 9.025 * between < parts["wait for the network"] <= 9.025 * between


def test_a_plan_that_the_network_makes_late_is_slowed_down():
    body = pinned(replicas=8, concurrency=32, apart="true") + "prefill { replicas = 4 }\n"
    full, timely = (
        ask(body + limit, boxes(8, 25, spine(4)), lengths="prompt = 8000, output = 20")
        for limit in ("", "require a: first_token_time <= 4 s")
    )
    assert timely.verified and full.metrics["first_token_time"] > 4
    assert 0.7 < timely.metrics["tokens_per_second"] / full.metrics["tokens_per_second"] < 1


def test_a_tight_limit_keeps_a_plan_under_one_leaf():
    body, lengths = "disaggregate = true, require a: first_token_time <= ", "prompt = 8192, output = 50"
    answer, late = (ask(body + limit, boxes(8, 25, spine(4)), lengths=lengths) for limit in ("0.56 s", "0.5 s"))
    assert answer.verified and answer.metrics["devices"] <= 4
    assert late.status == "unknown" and codes(late, "error") == {"requirement-failed"}


def test_a_plan_that_the_network_caps_gives_way_to_more_receivers():
    nodes = "nodes n { type extends std.dgx_h100 { nics { count = 2 } }, count = 8 }\n"
    body = "disaggregate = true, parallel { tensor = 8, pipeline = 1 }, require a: token_time <= 40 ms\n"
    free, first = (
        ask(body + pins, nodes + spine(16, 3), "std.llama3_70b", "prompt = 4000, output = 150")
        for pins in ("", "replicas = 8, prefill { replicas = 7 }")
    )
    assert first.objective.bound == pytest.approx(free.objective.bound) and "overruled" in codes(free)
    assert free.metrics["tokens_per_second"] > 1.3 * first.metrics["tokens_per_second"]


def test_replicas_on_several_nodes_lie_under_one_leaf_each():
    answer = ask(pinned(tensor=2, replicas=2), boxes(6, 50, spine(6, 3)))
    assert [each["devices"] for each in answer.plan["replicas"]] == [["n-0/0", "n-1/0"], ["n-3/0", "n-4/0"]]


def test_a_replica_that_would_miss_a_limit_between_leaves_is_left_out():
    body = "parallel { tensor = 2, pipeline = 1 }, disaggregate = false, concurrency = 8\n"
    limit = ask(body + "replicas = 1", boxes(6, 50, spine(6, 3))).metrics["token_time"]
    answer = ask(body + f"require a: token_time <= {1.01 * limit} s", boxes(6, 50, spine(6, 3)))
    assert answer.verified and len(answer.plan["replicas"]) == 2


def test_a_replicas_own_traffic_is_simulated():
    adaptive, ecmp = (
        ask(pinned(tensor=16), "nodes n { type = std.dgx_h100, count = 2 }\n" + spine(1, 1, routing))
        for routing in ("adaptive", "ecmp")
    )
    assert ecmp.metrics["first_token_time"] > adaptive.metrics["first_token_time"] and "max_queue" in ecmp.metrics
