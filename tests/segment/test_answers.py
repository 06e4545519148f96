"""The `segment` question, as a user asks it."""

import pytest
from segment.jobs import SMALL, ask, finding, layers, pins, spec

import icdsl
from icdsl.questions.segment.transformer.splits import layouts
from icdsl.questions.segment.transformer.validate import space_of

GIB = 2**30
WIDE = "hidden = 4096, ffn = 11008, heads = 32"


@pytest.fixture(scope="module")
def llama():
    return ask("std.llama3_70b", nodes=8, devices=8, batch=128, sequence=8192)


def test_a_real_job_is_proven_checked_and_simulated(llama):
    objective, metrics = llama.objective, llama.metrics
    assert (llama.stopped, llama.verified) == ("gap", True)
    assert objective.gap <= 0.01 and (llama.status == "optimal") == (objective.gap <= 1e-4)
    assert objective.bound <= objective.value <= llama.baseline.value
    assert metrics["step_time"] == pytest.approx(objective.value, rel=0.02)
    assert metrics["peak_memory"] <= 0.9 * 80 * GIB and sum(layers(llama)) == 80
    assert metrics["tokens_per_second"] == pytest.approx(128 * 8192 / metrics["step_time"])
    flops = 6 * (metrics["parameters"] - 128_256 * 8192) + 12 * 80 * 8192 * 8192
    assert metrics["mfu"] == pytest.approx(flops * metrics["tokens_per_second"] / (64 * 989.4e12), rel=1e-3)


def test_the_details_add_up(llama):
    details = llama.details
    assert sum(details["time"].values()) == pytest.approx(llama.metrics["step_time"])
    assert max(sum(stage["memory"].values()) for stage in details["stages"]) == llama.metrics["peak_memory"]
    assert max(bar["finish"] for bar in details["timeline"]) == pytest.approx(llama.metrics["step_time"])
    assert len(details["runners_up"]) == 4
    assert all("slower" in each["reason"] or "simpler" in each["reason"] for each in details["runners_up"])


def test_the_same_spec_gives_the_same_answer():
    assert ask().to_dict() == ask().to_dict()


@pytest.mark.parametrize(("count", "stages"), [(42, 16), (30, 4), (5, 4), (2, 4)])
def test_no_layer_is_dropped_and_no_stage_is_empty(count, stages):
    model = f"layers = {count}, {WIDE}, vocab = 1024"
    answer = ask(model, nodes=stages, devices=1, batch=64, parallel=f"pipeline = {stages}, interleave = 1")
    assert sum(layers(answer)) == count and max(layers(answer)) == -(-count // stages)
    assert all(stage["operators"] for stage in answer.plan["stages"])


def test_a_large_head_takes_the_place_of_layers():
    job = {"nodes": 4, "devices": 1, "batch": 64, "parallel": "pipeline = 4, interleave = 1"}
    best, even, given = (
        ask(f"layers = 30, {WIDE}, vocab = 256000", segment=f"cuts = {cuts}", **job)
        for cuts in ('"best"', '"even"', "[10, 10, 10, 0]")
    )
    assert layers(best)[-1] <= 5 and layers(even) == [8, 8, 7, 7] and layers(given) == [10, 10, 10, 0]
    assert best.baseline.value == even.objective.value > 1.1 * best.objective.value


def test_a_list_gives_the_candidates():
    job = "software extends std.megatron_core { launch_time = 0 s }"
    answer = ask(parallel='tensor = [2, 4], recompute = ["selective", "full"]', job=job)
    assert answer.plan["parallel"]["tensor"] in (2, 4) and answer.plan["parallel"]["recompute"] == "selective"
    assert answer.objective.value > ask(job=job).objective.value


def test_devices_beyond_any_valid_split_stay_idle_and_are_named():
    answer = ask("layers = 2, hidden = 1024, ffn = 4096, heads = 8, vocab = 8192", nodes=17, devices=2, batch=256)
    assert answer.verified and sum(len(stage["devices"]) for stage in answer.plan["stages"]) == 32
    assert finding(answer, "idle-devices") == "the plan uses 32 of 34 devices; these stay idle: n-16"


def test_excluded_nodes_take_no_work():
    answer = ask(nodes=3, devices=2, cluster='exclude = "n-1"')
    assert {name[:3] for stage in answer.plan["stages"] for name in stage["devices"]} == {"n-0", "n-2"}


def test_the_order_of_ranks_keeps_a_pipeline_or_its_replicas_together():
    first_stage = [
        ask(nodes=2, devices=2, parallel=pins(pipeline=2, data=2, order=order)).plan["stages"][0]["devices"]
        for order in ("tp-cp-dp-pp", "tp-cp-pp-dp")
    ]
    assert first_stage == [["n-0/0", "n-0/1"], ["n-0/0", "n-1/0"]]


def test_a_limit_on_memory_binds_the_search():
    free = ask(batch=64)
    limit = int(free.metrics["peak_memory"] * 0.8)
    bound = ask(batch=64, segment=f"require small: peak_memory <= {limit} B")
    assert bound.verified and bound.metrics["peak_memory"] <= limit and bound.objective.value > free.objective.value


def test_a_simulated_limit_that_no_plan_meets_returns_the_best_unverified():
    answer = ask(segment="require fast: step_time <= 1 us")
    assert (answer.status, answer.verified, answer.plan) == ("optimal", False, ask().plan)


def test_the_simulator_overrules_an_interleaving_that_stalls():
    parallel = pins(pipeline=4, interleave=[3, 7], recompute="full")
    answer = ask(
        f"layers = 34, {WIDE}, vocab = 64000", batch=32, sequence=4096, parallel=parallel, segment='cuts = "even"'
    )
    assert "interleave 7" in finding(answer, "overruled")
    assert answer.plan["parallel"]["interleave"] == 3 and answer.status == "feasible" and answer.objective.gap > 0


def test_a_baseline_is_simulated_and_its_time_explained():
    theirs = pins(tensor=4, recompute="full")
    answer = ask(segment=f"baseline {{ parallel {{ {theirs} }} }}")
    assert answer.baseline.simulated == ask(parallel=theirs).metrics["step_time"]
    gain = 1 - answer.metrics["step_time"] / answer.baseline.simulated
    assert f"{gain:.1%} less time" in finding(answer, "against-baseline")
    assert "more recompute" in finding(answer, "against-baseline")


def test_a_baseline_that_cannot_fit_is_still_timed():
    answer = ask("std.llama3_8b", devices=8, segment=f"baseline {{ parallel {{ {pins(data=8)} }} }}")
    assert answer.verified and finding(answer, "baseline-no-fit") and answer.baseline.simulated


def test_the_reserve_binds_our_plans_but_not_a_pinned_one():
    parallel = pins(data=4)
    need = ask(parallel=parallel).metrics["peak_memory"]
    tight, over = (ask(parallel=parallel, device=f"memory = {int(need * share)} B") for share in (1.05, 0.99))
    assert tight.verified and "reserve" in finding(tight, "tight-memory")
    assert over.status == "infeasible" and over.metrics["peak_memory"] == need and over.metrics["step_time"] > 0
    assert ask(device=f"memory = {int(need * 1.05)} B").metrics["peak_memory"] <= 0.9 * need * 1.05


def test_what_cannot_fit_says_by_how_much_and_what_would():
    job = {"devices": 8, "batch": 64, "sequence": 8192}
    answer = ask("std.llama3_70b", **job)
    assert (answer.status, answer.verified, answer.plan) == ("infeasible", False, {})
    assert answer.metrics == {"parameters": 70_553_706_496}
    assert f"({answer.details['shortfall']:.0f} bytes)" in finding(answer, "no-fit")
    assert "use 3 nodes" in finding(answer, "would-fit")
    assert [ask("std.llama3_70b", nodes=nodes, **job).verified for nodes in (2, 3)] == [False, True]


def test_a_pin_that_keeps_it_from_fitting_is_named():
    answer = ask("std.llama3_8b", devices=8, sequence=8192, parallel='tensor = 1, pipeline = 1, sharding = "none"')
    assert answer.status == "infeasible" and "set `sharding =" in finding(answer, "would-fit")


def test_no_time_gives_no_plan_and_no_claim():
    answer = icdsl.plan(spec(), time_limit=1e-9).answers["q"]
    assert (answer.status, answer.stopped, answer.objective) == ("unknown", "time", None)


@pytest.mark.parametrize(
    ("parallel", "message", "remedy"),
    [
        ("tensor = 3", "does not divide the 8 heads", "`tensor` = 2 or 4"),
        ("pipeline = 3", "does not divide the 4 devices", "`pipeline` = 2 or 4"),
        ("pipeline = 16", "would leave a stage empty", "`pipeline` = 4"),
        ("micro_batch = 5", "does not divide the batch of 16", "`micro_batch` = 4 or 8"),
        ("context = 3", "half of the sequence", "`context` = 2 or 4"),
        ("expert = 2", "needs a model with experts", "`expert` = 1"),
        ("tensor = 4, pipeline = 2, data = 1", "must equal 4 devices", "`tensor` = 2, or `pipeline` = 1"),
        ("data = 4, micro_batch = 8", "must divide the batch", "`micro_batch` = 4"),
    ],
)
def test_a_pin_that_does_not_divide_lists_the_nearest_that_do(parallel, message, remedy):
    with pytest.raises(icdsl.SpecError) as raised:
        spec(parallel=parallel)
    (error,) = raised.value.diagnostics
    assert error.code == "bad-split" and message in error.message and remedy in error.help


def test_experts_that_do_not_divide_list_the_nearest():
    with pytest.raises(icdsl.SpecError, match=r"the 8 experts \(try `expert` = 2 or 4"):
        spec(f"{SMALL}, experts = 8, top_k = 2", parallel="expert = 3")


def test_a_callers_own_row_binds_the_milp():
    formulation = icdsl.formulate(spec(parallel=pins(pipeline=4)), "q")
    formulation.problem += formulation.decisions["layers"][1] == 5
    answer = icdsl.solve(formulation).answers["q"]
    assert answer.verified and answer.method == "milp" and layers(answer)[1] == 5


@pytest.mark.parametrize(
    ("model", "job", "decision", "most"),
    [
        (SMALL, "", "context", 4),
        (f"{SMALL}, sinks = true", "", "context", 1),
        (SMALL, "software extends std.megatron_core { flash_attention = false }", "context", 1),
        (f'{SMALL}, experts = 4, top_k = 1, biases = ["mlp"]', "", "expert_tensor", 1),
        (SMALL.replace("4096", "4128"), "", "tensor", 4),
        (SMALL.replace("4096", "4128"), 'precision = "fp8"', "tensor", 2),
    ],
)
def test_only_what_can_launch_is_searched(model, job, decision, most):
    assert getattr(layouts(space_of(spec(model, job=job).questions["q"])), decision).max() == most


def test_loads_slow_and_fill_the_busiest_experts_device():
    model, job = f"{SMALL}, experts = 4, top_k = 1", {"parallel": pins(data=4, expert=4)}
    even, level, skewed = (
        ask(model, segment=loads, **job) for loads in ("", f"loads = {[[5] * 4] * 8}", f"loads = {[[5, 1, 1, 1]] * 8}")
    )
    assert level.metrics == even.metrics
    assert skewed.details["time"]["expert traffic"] > 1.1 * even.details["time"]["expert traffic"]
    assert (
        skewed.metrics["step_time"] > even.metrics["step_time"]
        and skewed.metrics["peak_memory"] > even.metrics["peak_memory"]
    )
    with pytest.raises(icdsl.SpecError, match="3 experts in a layer, but the model has 4"):
        spec(model, segment="loads = [[1, 2, 3]]")


def test_given_cuts_are_set_against_as_many_even_stages():
    answer = ask(nodes=3, devices=1, batch=1, segment="cuts = [6, 2]")
    assert answer.details["baseline"]["layers"] == [4, 4]
