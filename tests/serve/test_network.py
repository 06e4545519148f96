"""The cache on the fabric."""

from collections import Counter

import pytest
from serve.cases import ask, boxes, codes, pinned

from icdsl.cost.serving.service import Layout
from icdsl.lang import catalogue
from icdsl.questions.serve.transfers import merged, pieces
from icdsl.readers.transformer import read_model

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
    for _, target, share in parts(read_model(catalogue(name)), Layout(4, 3), Layout(16)):
        received[target] += share
    assert received == pytest.approx(dict.fromkeys(range(16), copies / 16))
