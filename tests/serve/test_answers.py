"""What each field and each limit does to an answer."""

import json
from pathlib import Path

import pytest
from serve.cases import DGX, PLAIN, ask, boxes, codes, message, pinned, text

import icdsl
from icdsl import spec as schema

ROOT = Path(__file__).parents[2]
TOGETHER = f"{PLAIN}, disaggregate = false\n"


def test_totals_by_hand():
    one, three = (ask(pinned(tensor=2, replicas=count)) for count in (1, 3))
    rate = 3 * one.metrics["tokens_per_second"]
    wanted = {"tokens_per_second": rate, "requests_per_second": rate / 200, "devices": 6, "cost": 18, "power": 4200}
    wanted |= {"cost_per_million_tokens": 18 / 3600 * 1e6 / rate, "energy_per_million_tokens": 4200e6 / rate}
    assert {name: three.metrics[name] for name in wanted} == pytest.approx(wanted)
    assert three.metrics["cache_per_token"] == 2 * 32 * 8 * 128 * 2 and "transfer_time" not in three.metrics
    assert three.verified and codes(three) == {"loaded-first-token", "idle-devices"}


@pytest.mark.parametrize(
    ("change", "metric"),
    [('precision = "fp8"', "token_time"), ('cache_precision = "fp8"', "cache_per_token")],
)
def test_narrower_values_take_less(change, metric):
    assert ask(pinned() + change).metrics[metric] < ask(pinned()).metrics[metric]


def test_lengths_and_software_count():
    usual = ask(pinned()).metrics
    assert ask(pinned(), lengths="prompt = 4000, output = 200").metrics["first_token_time"] > usual["first_token_time"]
    assert ask(pinned(), lengths="prompt = 2000, output = 900").metrics["peak_memory"] > usual["peak_memory"]
    assert ask(pinned() + "software = std.trtllm").metrics["token_time"] != usual["token_time"]


def test_popular_experts_slow_a_replica_with_expert_parallelism():
    loads = f"loads = {[[9, 1, 1, 1, 1, 1, 1, 1]] * 32}"
    even, skewed = (ask(pinned(8, 1, 8, 64) + each, model="std.mixtral_8x7b") for each in ("", loads))
    assert skewed.metrics["tokens_per_second"] < 0.9 * even.metrics["tokens_per_second"]


def test_requests_past_the_kv_capacity_wait_for_their_first_token():
    full, over = (ask(pinned(concurrency=count)) for count in (1000, 2000))
    assert over.verified and "requests-queue" in codes(over)
    assert over.metrics["token_time"] == pytest.approx(full.metrics["token_time"])
    assert over.metrics["first_token_time"] > 2 * full.metrics["first_token_time"]


@pytest.mark.parametrize(
    "limit",
    [
        "token_time <= 10 ms",
        "first_token_time <= 100 ms",
        "peak_memory <= 30 GiB",
        "cost <= 12 USD/h",
        "power <= 2 kW",
        "devices <= 5",
        "tokens_per_second <= 3000",
    ],
)
def test_a_limit_constrains_the_plan(limit):
    answer = ask(f"{TOGETHER}require a: {limit}")
    assert answer.verified and answer.objective.bound < 0.95 * ask(TOGETHER).objective.value


def test_the_cheapest_plan_meets_the_demand_and_no_more():
    one = ask(pinned()).metrics["tokens_per_second"]
    body = "parallel { tensor = 1, pipeline = 1 }, concurrency = 8, disaggregate = false"
    answer = ask(f'{body}, minimize = "cost", require a: tokens_per_second >= {2.5 * one}')
    assert (answer.status, answer.objective.metric, answer.objective.value) == ("optimal", "cost", pytest.approx(9))


def test_a_limit_on_the_cost_of_a_token_leaves_the_dear_devices_idle():
    cluster = f"{DGX}\nnodes dear {{ type extends std.dgx_h100 {{ device {{ price = 90 USD/h }} }}, count = 1 }}"
    free, limit = ask(TOGETHER, cluster), ask(TOGETHER).metrics["cost_per_million_tokens"] * 1.01
    held = ask(f"{TOGETHER}require a: cost_per_million_tokens <= {limit} USD", cluster)
    assert (free.metrics["devices"], held.metrics["devices"], held.verified) == (16, 8, True)


def test_prefill_has_pins_of_its_own():
    own = "prefill { parallel { tensor = 2 }, replicas = 3, concurrency = 4 }"
    answer = ask(pinned(concurrency=64, replicas=4, apart="true") + own)
    found = sorted((each["role"], each["parallel"]["tensor"], each["concurrency"]) for each in answer.plan["replicas"])
    assert answer.verified and found == [("decode", 1, 64), *[("prefill", 2, 4)] * 3]


def test_busy_excluded_and_unfit_nodes_take_no_replica():
    cluster = """nodes n { type = std.dgx_h100, count = 3 }, exclude = "n-0", running r { node = "n-2", devices = [1] }
        nodes f { type { device = std.alveo_u55c, nics { bandwidth = 100 Gb/s } }, count = 1 }"""
    answer = ask(TOGETHER, cluster)
    assert answer.verified and {name[:3] for each in answer.plan["replicas"] for name in each["devices"]} == {"n-1"}


def test_an_imported_inventory_is_served_from(tmp_path):
    (tmp_path / "nodes.csv").write_text("name,gpus,gpu_type\na,4,H100\nb,2,H200\n")
    (tmp_path / "site.icn").write_text(text(TOGETHER, 'inventory = "nodes.csv"'))
    answer = icdsl.plan(icdsl.load(tmp_path / "site.icn")).answers["q"]
    assert answer.verified and answer.metrics["devices"] == 6


def test_a_replica_on_several_nodes_stays_in_its_rack():
    cluster = 'nodes n { type extends std.gb200_nvl72 { scale_up { nodes = 3 } }, count = 6 }, exclude = "n-4"'
    answer = ask("parallel { tensor = 8, pipeline = 1 }, concurrency = 8, disaggregate = false", cluster)
    nodes = [sorted({name[:3] for name in each["devices"]}) for each in answer.plan["replicas"]]
    assert nodes == [["n-0", "n-1"], ["n-3", "n-5"]] and "unmeasured" in codes(answer)


def test_the_baseline_and_the_curve():
    answer = ask("parallel { pipeline = 1 }, require a: token_time <= 30 ms", model="std.llama3_70b")
    alone = "parallel {{ tensor = {}, pipeline = 1 }}, disaggregate = false, require a: token_time <= 30 ms"
    swept = {size: ask(alone.format(size), model="std.llama3_70b").objective.value for size in (2, 4, 8)}
    assert answer.baseline.value == pytest.approx(max(swept.values())) and answer.baseline.value > 2 * swept[2]
    assert answer.baseline.name == f"replicas of tensor = {max(swept, key=swept.get)}"
    assert answer.objective.value >= answer.baseline.value
    (chosen,) = [each for each in answer.details["curve"] if each["chosen"]]
    for name in ("token_time", "tokens_per_second_per_device", "cost_per_million_tokens"):
        assert chosen[name] == pytest.approx(answer.metrics[name])
    rates = [each["tokens_per_second_per_device"] for each in answer.details["curve"] if not each["disaggregate"]]
    assert len(rates) > 5 and rates == sorted(rates)


@pytest.mark.parametrize(
    ("metric", "relation", "unit"),
    [("token_time", "<=", "s"), ("first_token_time", "<=", "s"), ("cost", "<=", "USD/h")],
)
def test_the_best_achievable_value_is_achievable(metric, relation, unit):
    def limited(value):
        return ask(f"{TOGETHER}require a: {metric} {relation} {value} {unit}")

    answer = limited(1e-6)
    assert answer.status == "infeasible" and metric in message(answer, "out-of-reach")
    best = answer.details["best"][metric]
    assert limited(best).verified and limited(best * 0.998).status == "infeasible"


def test_limits_that_clash_are_each_given_their_best():
    answer = ask(f"{TOGETHER}require a: cost <= 3 USD/h, require b: tokens_per_second >= 8000")
    assert answer.status == "infeasible" and set(answer.details["best"]) == {"cost", "tokens_per_second"}


@pytest.mark.parametrize(
    ("named", "code", "words"),
    [
        ({"model": "std.llama3_405b"}, "no-fit", "does not fit"),
        ({"lengths": "prompt = 200000, output = 10"}, "sequence-too-long", "context of 131,072"),
        ({"body": "replicas = 9"}, "too-few-devices", "cannot hold 9"),
        ({"body": "parallel { tensor = 16 }"}, "too-few-devices", "16 devices"),
        ({"body": "require a: cache_per_token <= 1 KB"}, "out-of-reach", "128 KiB"),
    ],
)
def test_the_cause_is_named(named, code, words):
    answer = ask(**named)
    assert answer.status == "infeasible" and words in message(answer, code) and answer.metrics["cache_per_token"]


def test_a_pinned_plan_that_misses_a_limit_keeps_its_figures():
    answer = ask(pinned() + "require a: token_time <= 1 ms")
    assert (answer.status, answer.verified) == ("infeasible", False)
    assert answer.metrics["token_time"] == ask(pinned()).metrics["token_time"]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("parallel { tensor = 3 }", "bad-split"),
        ("parallel { expert = 2 }", "bad-split"),
        ("parallel { data = 2 }", "bad-split"),
        ("replicas = 1, disaggregate = true", "bad-split"),
        ("prefill { replicas = 1 }, disaggregate = false", "unused-field"),
        ("software = std.fsdp", "wrong-software"),
        ("loads = [[1, 2]]", "bad-loads"),
        ("parallel { tensor = range(1, 100), pipeline = range(1, 100) }", "too-large"),
    ],
)
def test_a_mistake_is_located(body, code):
    with pytest.raises(icdsl.SpecError) as caught:
        icdsl.loads(text(body))
    assert [(each.code, each.span.line) for each in caught.value.diagnostics] == [(code, 6)]


def test_cost_needs_a_price():
    device = "device { memory = 80 GB, memory_bandwidth = 2 TB/s, peak { bf16 = 300 TFLOP/s } }"
    with pytest.raises(icdsl.SpecError, match="has no `price`"):
        icdsl.loads(text('minimize = "cost"', f"nodes n {{ type {{ {device} }}, count = 1 }}"))


def test_with_no_time_there_is_still_a_plan_and_no_false_proof():
    answer = icdsl.plan(icdsl.loads(text()), time_limit=1e-6).answers["q"]
    assert (answer.verified, answer.status, answer.stopped) == (True, "feasible", "time")
    assert json.dumps(answer.to_dict(), allow_nan=False) and answer.objective.bound == float("inf")


def test_a_program_builds_the_question_and_adds_a_constraint():
    loaded = icdsl.loads(text(TOGETHER)).questions["q"]
    split = schema.Parallel(tensor=[1, 2], pipeline=1)
    question = schema.Serve(name="q", model=loaded.model, on=loaded.on, prompt=2000, output=200, parallel=split)
    formulation = icdsl.formulate(question, "q")
    assert len(formulation.fixed["candidates"]) == len(formulation.decisions["replicas"])
    whole = icdsl.solve(formulation).answers["q"]
    assert whole.objective.value == pytest.approx(icdsl.plan(question).answers["q"].objective.value)
    formulation.problem += sum(formulation.decisions["replicas"]) <= 2
    fewer = icdsl.solve(formulation).answers["q"]
    assert fewer.verified and len(fewer.plan["replicas"]) == 2


def test_a_limit_on_the_rates_variable_proves_no_plan_optimal():
    question = icdsl.loads(text(TOGETHER))
    best = icdsl.plan(question).answers["q"].objective.value
    formulation = icdsl.formulate(question, "q")
    formulation.problem += formulation.decisions["tokens_per_second"][0] <= 1
    formulation.problem += sum(formulation.decisions["replicas"]) <= 1
    answer = icdsl.solve(formulation).answers["q"]
    assert answer.status == "feasible" and answer.objective.value < best <= answer.objective.bound


def test_a_pinned_split_may_take_more_than_the_engines_share_of_memory():
    def tight(body):
        return ask(f'precision = "fp8"\n{body}', boxes(1), "std.llama3_70b", "prompt = 30000, output = 2000")

    answer = tight(pinned(concurrency=1))
    assert answer.verified and any("`memory_share`" in each for each in answer.assumptions)
    share = answer.facts["memory_share"]
    assert 0.9 <= share - 0.01 < answer.metrics["peak_memory"] / (80 * 2**30) <= share
    assert tight(pinned(concurrency=64)).facts["memory_share"] == 0.98
    assert "no-fit" in codes(tight(""))


def test_a_cluster_with_capacity_for_too_many_replicas_is_refused():
    with pytest.raises(icdsl.SpecError, match="131,072"):
        ask("", "nodes n { type = std.dgx_h100, count = 16385 }")


def test_an_infeasible_milp_names_its_conflict():
    formulation = icdsl.formulate(icdsl.loads(text(TOGETHER)), "q")
    formulation.problem += sum(formulation.decisions["replicas"]) >= 9, "many"
    answer = icdsl.solve(formulation).answers["q"]
    assert answer.status == "infeasible" and "nodes; your constraint `many`" in message(answer, "no-plan")
