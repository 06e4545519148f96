"""Plans for a rate and a tail."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from serve.cases import PLAIN, ask, boxes, codes, message, pinned, text

import icdsl
from icdsl.base.budget import Budget
from icdsl.questions.serve.problem import problem_of
from icdsl.questions.serve.search.candidates import PriceTables
from icdsl.questions.serve.traffic.servers import grid_of, server_of
from icdsl.sim.requests.inputs import Traffic
from icdsl.sim.requests.simulation import simulate

ONE = "parallel { tensor = 1, pipeline = 1 }, "
TOGETHER = ONE + "disaggregate = false\n"


def at(rate, more=""):
    return f"requests {{ per_second = {rate}, {more} }}\n"


@pytest.fixture
def traced(tmp_path):
    """Forty conversations of six turns, each of which begins with the one before."""
    random, lines = np.random.default_rng(0), []
    for talk in range(40):
        for turn, time in enumerate(random.uniform(0, 40) + random.exponential(4, 6).cumsum(), 1):
            ids = [100 * talk + block for block in range(2 * turn)]
            lengths = {"input_length": 1024 * turn, "output_length": int(random.integers(1, 200))}
            lines.append(json.dumps({"timestamp": round(1000 * time), **lengths, "hash_ids": ids}))
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return f'trace = "{(tmp_path / "trace.jsonl").as_posix()}"'


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("split", "clients"), [({}, 1), ({}, 48), ({"tensor": 2}, 16), ({"pipeline": 2}, 16)])
def test_the_simulator_agrees_with_the_closed_loop_model(split, clients, engine):
    problem = problem_of(icdsl.loads(text(f"{pinned(**split)}software = std.{engine}")).questions["q"])
    tables, grid = PriceTables(problem, Budget()), grid_of(problem.demand)
    replica, count = tables.replica("both", tables.both.kinds[0]), 60 * clients
    outputs = np.random.default_rng(0).integers(160, 241, count)
    traffic = Traffic(np.zeros(count), np.full(count, 2000), outputs, clients=clients)
    served = simulate(traffic, [server_of(replica, clients, grid)], grid, overhead=problem.service.receiving_time)
    rate = outputs.sum() / (served.arrivals + served.request_time).max()
    assert rate == pytest.approx(replica.load(clients).tokens_per_second[0], rel=0.08)


def test_latencies_rise_from_those_of_an_idle_replica():
    idle = ask(pinned(concurrency=1)).metrics
    quiet, busy = (ask(f"{TOGETHER}replicas = 1, {at(rate)}").metrics for rate in (0.01, 8))
    for name in ("first_token_time", "token_time", "request_time"):
        assert quiet[f"{name}_p50"] == pytest.approx(idle[name], rel=0.02)
        assert quiet[name] < busy[f"{name}_p50"] < busy[f"{name}_p90"] < busy[f"{name}_p99"]
    assert (busy["requests_per_second"], busy["tokens_per_second"]) == (8, 1600)


def test_a_tail_costs_more_than_a_mean_and_no_smaller_fleet_keeps_it():
    def sized(limit, more=""):
        return ask(
            f'{TOGETHER}minimize = "cost", require a: requests_per_second >= 30, require b: {limit} <= 0.15 s, {more}'
        )

    mean, tail = sized("first_token_time"), sized("first_token_time_p99")
    assert mean.verified and tail.verified and tail.metrics["first_token_time_p99"] <= 0.15
    assert tail.objective.bound == mean.objective.bound <= mean.metrics["cost"] < tail.metrics["cost"]
    fewer = sized("first_token_time_p99", f"replicas = {len(tail.plan['replicas']) - 1}")
    assert fewer.status == "infeasible" and fewer.metrics["first_token_time_p99"] > 0.15


def test_the_most_that_can_be_had_can_be_had():
    body = f"{TOGETHER}replicas = 2, require a: token_time_p90 <= 20 ms, "
    answer = ask(body + at(1000))
    most = answer.details["best"]["requests_per_second"]
    assert answer.status == "infeasible" and f"{most:g}" in message(answer, "out-of-reach")
    assert "overloaded" in codes(answer) and ask(body + at(most)).verified


def test_only_a_proof_makes_a_rate_infeasible():
    body = f"{TOGETHER}replicas = [1, 2], {at(8)}, require a: first_token_time_p99 <= "
    tried, proved = ask(body + "0.1 s"), ask(body + "1 ms")
    assert (tried.status, proved.status) == ("unknown", "infeasible")
    assert tried.details["best"]["requests_per_second"] < 8 and "was simulated" in message(tried, "out-of-reach")


def test_a_rate_and_a_limit_that_are_both_out_of_reach_are_both_named():
    answer = ask(f"{TOGETHER}replicas = [1, 2], {at(1000)}, require a: first_token_time_p99 <= 1 ms")
    rate, limit = (each.message for each in answer.findings if each.code == "out-of-reach")
    assert "none carries more than" in rate and "`a` requires" in limit and "nearly idle replicas give" in limit


def test_percentiles_have_ranges():
    answer = ask(f"{TOGETHER}replicas = 1, {at(5)}")
    for name in ("first_token_time_p99", "token_time_p50"):
        assert answer.ranges[name][0] < answer.metrics[name] < answer.ranges[name][1]


def test_a_cheapest_plan_takes_the_fewest_nodes_and_shares_its_requests():
    body = f'{PLAIN}, disaggregate = true, minimize = "cost", {at(110)}'
    answer = ask(body, "nodes n { type = std.dgx_h100, count = 8 }")
    assert answer.verified and answer.metrics["nodes"] == math.ceil(answer.metrics["devices"] / 8) > 1
    for role in ("prefill", "decode"):
        shares = [each["share"] for each in answer.plan["replicas"] if each["role"] == role]
        assert shares == pytest.approx([1 / len(shares)] * len(shares))


def test_a_trace_of_lengths_alone_arrives_at_random(tmp_path):
    (path := tmp_path / "lengths.csv").write_text("time,prompt,output\n" + "0,2000,200\n" * 2000)
    untimed = ask(f"{TOGETHER}replicas = 1, " + at(5, f'trace = "{path.as_posix()}"'), lengths="")
    poisson = ask(f"{TOGETHER}replicas = 1, " + at(5))
    assert untimed.metrics["first_token_time"] == pytest.approx(poisson.metrics["first_token_time"], rel=0.1)


def test_a_callers_constraint_joins_the_milp_of_a_rate():
    formulation = icdsl.formulate(icdsl.loads(text(TOGETHER + at(20))), "q")
    formulation.problem += sum(formulation.decisions["replicas"]) >= 5
    answer = icdsl.solve(formulation).answers["q"]
    assert answer.verified and answer.metrics["devices"] == 5 > answer.baseline.value


def test_a_part_of_a_large_fleet_stands_for_the_whole(monkeypatch):
    body = f"{TOGETHER}replicas = 8, {at(60)}"
    whole = ask(body)
    monkeypatch.setattr("icdsl.questions.serve.open_loop.MOST_REPLICAS", 4)
    part = ask(body)
    assert "folded" in codes(part) - codes(whole) and part.details["groups"][0]["requests_per_second"] == 7.5
    assert part.metrics["token_time"] == pytest.approx(whole.metrics["token_time"], rel=0.05)


def test_a_second_pool_makes_up_what_the_first_lacks_and_is_sent_less():
    cluster = boxes(2) + "nodes old { type { device = std.a100_80gb, nics { bandwidth = 400 Gb/s } }, count = 4 }"
    answer = ask(TOGETHER + at(36), cluster)
    shares = {each["devices"][0].partition("-")[0]: each["share"] for each in answer.plan["replicas"]}
    assert answer.verified and answer.objective.metric == "devices" and shares["n"] > 1.3 * shares["old"]


def test_shared_prefixes_save_devices_under_the_router_of_the_plan(traced):
    body = TOGETHER + at(30, traced) + "require a: first_token_time_p90 <= 0.3 s\n"
    spec = icdsl.loads(text(body, lengths=""))
    planned = icdsl.plan(spec)
    cached, plain = planned.answers["q"], ask(body + "prefix_caching = false", lengths="")
    assert cached.metrics["devices"] < plain.metrics["devices"] and plain.metrics["cache_hit_rate"] == 0
    assert 0.4 < cached.metrics["cache_hit_rate"] <= 15 / 21
    saved = planned.to_dict()
    saved["answers"]["q"]["plan"]["router"]["policy"] = "round_robin"
    assert icdsl.verify(spec, saved).answers["q"].metrics["cache_hit_rate"] < cached.metrics["cache_hit_rate"]


def test_requests_past_the_context_are_counted_and_named(traced):
    model = "model short extends std.llama3_8b { context = 6000 }\n"
    spec = icdsl.loads(model + text(f"{TOGETHER}requests {{ {traced} }}", model="short", lengths=""))
    answer = icdsl.plan(spec).answers["q"]
    assert answer.verified and "40 requests of 240" in (said := message(answer, "sequence-too-long"))
    assert "lines 6, 12, 18, 24, 30 and 35 more" in said


@pytest.mark.parametrize(
    ("body", "lengths", "said"),
    [
        ("require a: token_time_p99 <= 1 s", "prompt = 9, output = 9", "needs a rate"),
        (at(1, "clients = 2"), "prompt = 9, output = 9", "closed loop"),
        (at(1, 'trace = "t.csv"'), "prompt = 9", "gives each request's prompt"),
        (at(1), "prompt = 9", "mean tokens of its `output`"),
    ],
)
def test_fields_that_do_not_go_together(body, lengths, said):
    with pytest.raises(icdsl.SpecError, match=said):
        icdsl.loads(text(body, lengths=lengths))


MIXED = "nodes new { type = std.dgx_h100, count = 1 }, nodes old { type = std.dgx_a100, count = 1 }"


def verified_with(answer, spec, **router):
    edited = replace(answer, plan=answer.plan | {"router": router}, digest=None)
    return icdsl.verify(icdsl.loads(spec), icdsl.Result({"q": edited})).answers["q"]


def test_a_full_load_on_unlike_replicas_needs_a_weighted_router():
    body = f"{TOGETHER}require a: token_time <= 20 ms, "
    answer = ask(body, MIXED)
    assert answer.plan["router"]["weighted"] and "uneven-replicas" not in codes(answer)
    assert "evens those out" in message(verified_with(answer, text(body, MIXED)), "uneven-replicas")
    assert "bad-router" in codes(verified_with(answer, text(body + at(1), MIXED), weighted=True), "error")
    assert not ask(body + "concurrency = 8", MIXED).plan["router"]["weighted"]


def test_sglangs_router_goes_round_prefill_replicas_that_are_alike():
    body = f"{ONE}disaggregate = true, software = std.{{}}"
    ours, theirs = (
        ask(body.replace("{}", each), MIXED, lengths="prompt = 8000, output = 20") for each in ("sglang", "vllm")
    )
    kinds = [[each["role"] for each in answer.details["groups"]].count("prefill") for answer in (ours, theirs)]
    assert kinds == [1, 2] and "prefill replicas that are alike" in ours.objective.scope
    assert [each.plan["router"]["policy"] for each in (ours, theirs)] == ["round_robin", "cache_aware"]
    assert "equal shares" in message(
        verified_with(theirs, text(body.replace("{}", "sglang"), MIXED, lengths="prompt = 8000, output = 20")),
        "uneven-replicas",
    )
