"""The simulator of requests, against cases solved by hand and queueing theory's closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest

from icdsl.sim.requests.inputs import Grid, Routing, Server, StepTimes, Traffic
from icdsl.sim.requests.simulation import simulate

GRID = Grid(*[np.array([0.0, 1.0])] * 3)
ZERO = np.zeros((2, 2))


def server(fixed=0.0, decode=0.0, prefill=0.0, context=0.0, drain=0.0, shared=0.0, **settings):
    """A step takes `fixed`, and the others for each request that decodes, each prompt token and each token read."""
    seconds = fixed + np.array([[0, prefill], [decode, decode + prefill]])
    times = StepTimes(seconds, np.array([[0, 0], [0, context]]), ZERO, ZERO + drain, ZERO + shared)
    return Server(times=times, **{"concurrency": 1000, "batch_tokens": 10**6, **settings})


def traffic(arrivals, prompts=1, outputs=1, blocks=(), **more):
    arrivals = np.array(arrivals, float)
    prompts, outputs = (np.broadcast_to(each, len(arrivals)) for each in (prompts, outputs))
    flat = np.array([block for each in blocks for block in each], int)
    return Traffic(arrivals, prompts, outputs, flat, np.array([len(each) for each in blocks], int), 10, **more)


def poisson(rate, count=100_000):
    return np.random.default_rng(1).exponential(1 / rate, count).cumsum()


def exponential(mean, count=100_000):
    return np.random.default_rng(2).geometric(1 / mean, count)


def test_a_prompt_is_prefilled_in_chunks_beside_the_decodes():
    served = simulate(traffic([0, 2.5], [10, 25], [6, 1]), [server(1, prefill=0.1, batch_tokens=10)], GRID)
    # The second waits until 3, and its chunks take 2, 2 and 1.5, in each of which the first gains a token.
    assert served.first_token_time.tolist() == pytest.approx([2, 6])
    assert served.request_time.tolist() == pytest.approx([9.5, 6])


def test_a_prompt_that_has_steps_of_its_own_holds_the_decodes_up():
    replica = server(1, prefill=0.1, batch_tokens=10, mixes_prefill=False)
    served = simulate(traffic([0, 2.5], [10, 25], [6, 1]), [replica], GRID)
    # The first has two tokens at 3, none more until the second's chunks end at 8.5, and then needs four.
    assert served.first_token_time.tolist() == pytest.approx([2, 6])
    assert served.request_time.tolist() == pytest.approx([12.5, 6])


def test_tokenizing_delays_a_request_by_its_own_length():
    served = simulate(traffic([0, 0], [10, 30]), [server(1)], GRID, tokenize_time=0.1)
    assert served.first_token_time.tolist() == pytest.approx([2, 4])


@pytest.mark.parametrize(("late", "chosen"), [(False, [0, 1, 0, 1]), (True, [0, 1, 1, 1])])
def test_a_router_that_counts_late_sends_a_burst_to_one_replica(late, chosen):
    """The first request still decodes when the three others come at once."""
    fleet = [server(1, role="prefill")] * 2 + [server(1, role="decode")] * 2
    served = simulate(traffic([0, 5, 5, 5], 1, 20), fleet, GRID, Routing(counts_late=late))
    assert served.first_server.tolist() == chosen
    assert np.bincount(served.last_server[1:], minlength=4)[3] == (3 if late else 2)


def test_a_busy_host_takes_a_request_in_late():
    served = simulate(traffic([0, 2.5], 1, [9, 1]), [server(1, lag_steps=2)], GRID)
    assert served.first_token_time.tolist() == [1, 3.5]


def test_decoding_slows_as_the_context_grows():
    served = simulate(traffic([0], 100, 201), [server(context=1)], GRID)
    assert served.request_time[0] == pytest.approx(sum(range(101, 301)))


def test_m_d_1_waits_as_pollaczek_and_khinchine_say():
    served = simulate(traffic(poisson(0.7)), [server(1, concurrency=1)], GRID)
    assert served.first_token_time.mean() == pytest.approx(1 + 0.7 / (2 * 0.3), rel=0.03)


def test_m_m_1_has_an_exponential_tail():
    served = simulate(traffic(poisson(0.6), exponential(1000)), [server(prefill=1e-3, concurrency=1)], GRID)
    for share in (0.5, 0.9, 0.99):
        assert np.quantile(served.request_time, share) == pytest.approx(-math.log(1 - share) / 0.4, rel=0.05)


def test_slots_of_a_batch_are_the_servers_of_erlangs_m_m_c():
    served = simulate(traffic(poisson(2), 1, exponential(200)), [server(1 / 200, concurrency=3)], GRID)
    assert served.first_token_time.mean() == pytest.approx(4 / 9 + 1.5 / 200, rel=0.06)


def test_a_batch_whose_time_grows_with_its_size_is_processor_sharing():
    served = simulate(traffic(poisson(0.6), 1, 201), [server(decode=1 / 200)], GRID)
    assert served.request_time.mean() == pytest.approx(1 / 0.4, rel=0.04)


def test_a_closed_loop_keeps_littles_law():
    served = simulate(traffic(np.zeros(4000), 50, exponential(20, 4000), clients=8), [server(1, 0.1, 0.01)] * 2, GRID)
    assert served.request_time.mean() * 4000 / (served.arrivals + served.request_time).max() == pytest.approx(8, 0.01)


def test_round_robin_overloads_a_slow_replica_and_the_fewest_in_flight_does_not():
    fleet, requests = [server(1, concurrency=1), server(4, concurrency=1)], traffic(poisson(0.8, 5000))
    even, weighted = (simulate(requests, fleet, GRID, Routing(policy)) for policy in ("round_robin", "cache_aware"))
    assert even.requests.tolist() == [2500, 2500]
    assert even.request_time.mean() > 100 * weighted.request_time.mean()
    assert weighted.requests[1] < 5000 * 0.25 / 0.8


def test_ranks_step_together_and_a_lone_one_does_not_pay_for_the_others():
    wide = [server(1, prefill=0.1, shared=0.5, ranks=2)]
    assert simulate(traffic([0, 0], [10, 10]), wide, GRID).first_token_time.tolist() == pytest.approx([2, 2])
    assert simulate(traffic([0, 0], [10, 5]), wide, GRID).first_token_time.tolist() == pytest.approx([1.75, 1.75])
    assert simulate(traffic([0], 10), wide, GRID).first_token_time.tolist() == pytest.approx([1.5])


def test_a_pipeline_takes_the_next_chunk_before_the_last_has_left():
    served = simulate(traffic([0, 0], 20), [server(1, drain=3, batch_tokens=10)], GRID)
    assert served.first_token_time.tolist() == [5, 7]


@pytest.mark.parametrize(("capacity", "hits"), [(100, [0, 0, 20]), (45, [0, 0, 10]), (35, [0, 0, 0])])
def test_a_prefix_is_reused_until_it_is_evicted_from_its_end(capacity, hits):
    requests = traffic([0, 100, 200], [25, 30, 25], blocks=[[0, 1], [2, 3, 4], [0, 1]])
    served = simulate(requests, [server(prefill=1, capacity=capacity)], GRID)
    assert served.hits.tolist() == hits
    assert served.first_token_time[2] == 25 - hits[2]


def test_running_requests_share_their_blocks():
    served = simulate(traffic([0, 0], 22, 3, blocks=[[0, 1], [0, 1]]), [server(1, capacity=35)], GRID)
    assert served.request_time.tolist() == [3, 3]
    assert served.peak_tokens[0] <= 30


def test_the_router_follows_a_prefix_until_the_loads_differ_too_much():
    requests, fleet = traffic(np.arange(4), 25, 100, blocks=[[0, 1]] * 4), [server(1)] * 2
    assert simulate(requests, fleet, GRID, Routing(balance_abs_threshold=64)).requests.tolist() == [4, 0]
    assert simulate(requests, fleet, GRID, Routing(balance_abs_threshold=1)).requests.tolist() == [2, 2]


def test_the_newest_request_is_preempted_and_one_that_can_never_fit_is_refused():
    served = simulate(traffic([0, 0, 0], [10, 10, 60], 30), [server(1, capacity=50)], GRID)
    assert served.preemptions.tolist() == [0, 1, 0]
    # Both run for 15 steps. The second is prefilled again when the first ends, and has 15 tokens to go.
    assert served.request_time.tolist() == [30, 46, math.inf]
    assert served.peak_tokens[0] == 50


def test_drafts_that_are_accepted_save_steps():
    served = simulate(traffic(1e4 * np.arange(500), 1, 1001), [server(1, drafts=2, acceptance=0.5)], GRID)
    steps = served.request_time - 1
    assert steps.mean() == pytest.approx(1000 / 1.75, rel=0.005)
    assert steps.std() == pytest.approx(math.sqrt(1000 * 0.6875 / 1.75**3), rel=0.1)


def test_kv_caches_queue_for_a_link_and_for_room_at_decode():
    prefill, decode = server(1, role="prefill", link_time=0.2), server(1, role="decode")
    requests = traffic([0, 0], 10, 6)
    served = simulate(requests, [prefill, decode], GRID)
    assert (served.first_token_time.tolist(), served.request_time.tolist()) == ([3, 5], [8, 10])
    served = simulate(requests, [prefill, replace(decode, capacity=20)], GRID)
    assert (served.first_token_time.tolist(), served.handover_time.tolist()) == ([3, 10], [2, 9])


@pytest.mark.parametrize("seed", range(20))
def test_every_request_ends_and_no_cache_overflows_under_pressure(seed):
    random = np.random.default_rng(seed)
    prompts, family = random.integers(1, 60, 300), random.integers(0, 5, 300)
    blocks = [6 * each + np.arange(prompt // 10) for each, prompt in zip(family, prompts, strict=True)]
    requests = traffic(
        poisson(0.5, 300), prompts, random.integers(1, 60, 300), blocks, clients=[None, 9][seed % 3 == 0]
    )
    one = server(0.1, 0.01, 0.01, capacity=140, state=3, ranks=1 + seed % 3, batch_tokens=32, concurrency=5)
    one = replace(one, drafts=seed % 4, acceptance=0.7, link_time=0.01)
    fleet = [replace(one, role=role) for role in (("both", "both"), ("prefill", "prefill", "decode"))[seed % 2]]
    served = simulate(requests, fleet, GRID, Routing(balance_abs_threshold=2))
    assert (served.first_token_time > 0).all()
    assert (served.first_token_time <= served.request_time).all()
    assert np.isfinite(served.request_time).all()
    assert served.peak_tokens.max() <= 140 + 1e-6
