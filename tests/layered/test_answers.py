"""Whole answers: what they choose, what they honour, and what they say."""

import json
from pathlib import Path

import pytest
from layered.networks import CHAIN, FORK, MIXED, answer, codes, spec

import icdsl
from icdsl.report.output.pages import page
from icdsl.report.output.terminal import summary

HERE = Path(__file__).parent
TWO_STAGES = "parallel { pipeline = 2, micro_batch = 16 }"


def splits(found):
    return {name: split for stage in found.plan["stages"] for name, split in stage["parallel"].items()}


def test_vgg_splits_convolutions_by_batch_and_dense_layers_across():
    result = icdsl.plan(icdsl.load(HERE.parents[1] / "specs/vgg.icn", params={"nodes": 2, "batch": 128}))
    found = result.answers["split"]
    assert found.status == "optimal" and found.verified and found.details["search"]["milps"]
    assert splits(found)["conv2_1"] == {"by": "batch", "tensor": 1, "data": 8}
    assert splits(found)["fc6"]["tensor"] == 8
    ours, *pure = found.details["strategies"]
    assert len(pure) == 3 and found.baseline.simulated == min(each["simulated"] for each in pure) > ours["simulated"]
    assert found.metrics["step_time"] == ours["simulated"] == pytest.approx(found.objective.value, rel=0.05)
    for shown in (summary(result, colour=False), page(result, "VGG", ".html"), page(result, "VGG", ".md")):
        assert all(words in shown for words in ("pure layer-based", "pure cross-layer", "How the layers are divided"))


def test_one_layer_on_one_device_by_hand():
    layer = 'layer a { kind = "custom", flops = 1 TFLOP, parameters = 1_000_000, input = 1000, output = 500 }'
    loaded = spec(layer, nodes="nodes a { type = box, count = 1 }", batch=4, job="parallel { micro_batch = 4 }")
    chip, found = loaded.declarations["chip"], icdsl.plan(loaded).answers["q"]
    rate, bandwidth = chip.peak.bf16 * chip.matmul_efficiency, chip.memory_bandwidth * chip.memory_efficiency
    rate *= loaded.declarations["lean"].matmul_efficiency
    forward = 4e12 / rate + (4 * 3000 + 2e6) / bandwidth + 1e-6 * chip.kernel_slowness
    # The data needs no gradient. Then 6 bytes a parameter to add up gradients, and 38 for Adam.
    assert found.metrics["step_time"] == pytest.approx(2 * forward + 44e6 / bandwidth)
    assert found.metrics["peak_memory"] == 18e6 + 4 * 3000


def test_a_cut_carries_each_tensor_once_and_a_stage_accounts_for_the_step():
    job = "parallel { tensor = 1, micro_batch = 16 }"
    found = answer(FORK, job=job, segment="cuts = [1, 3]")
    (cut,) = found.details["cuts"]
    assert (cut["after"], cut["tensors"], cut["bytes"]) == ("stem", ["stem"], 2 * 64 * (64 * 512 * 2))
    assert cut["seconds"] > cut["bytes"] / 12.5e9
    for stage in found.details["stages"]:
        assert min(stage["compute"], stage["traffic"], stage["idle"]) > 0
        assert stage["compute"] + stage["traffic"] + stage["idle"] == pytest.approx(found.metrics["step_time"])


def test_a_tensor_that_skips_a_stage_crosses_both_cuts():
    found = answer(FORK, nodes="nodes a { type = box, count = 3 }", segment="cuts = [1, 1, 2]")
    assert [cut["tensors"] for cut in found.details["cuts"]] == [["stem"], ["stem", "left"]]


def test_the_heavier_stage_gets_the_faster_device():
    found = answer(FORK, nodes=MIXED, job=TWO_STAGES, segment="cuts = [2, 2]")
    assert [stage["devices"] for stage in found.plan["stages"]] == [["b-0/0"], ["a-0/0"]]


def test_folding_agrees_with_every_flow():
    loaded = spec(FORK, devices=2, job="parallel { pipeline = 2, tensor = 2, micro_batch = 16 }")
    result = icdsl.plan(loaded)
    folded, exact = result.answers["q"], icdsl.verify(loaded, result, exact=True).answers["q"]
    assert exact.metrics["step_time"] == pytest.approx(folded.metrics["step_time"], rel=0.01)
    for tier, used in exact.details["network"]["utilization"].items():
        assert folded.details["network"]["utilization"][tier] == pytest.approx(used, rel=0.01)
    assert "folded" in codes(folded, "note") and "folded" not in codes(exact, "note")


def test_uniform_and_even_cuts():
    found = answer(devices=2, job="parallel { pipeline = 2 }", segment='uniform = true, cuts = "even"')
    assert found.verified and [len(stage["operators"]) for stage in found.plan["stages"]] == [2, 2]
    assert len({(split["tensor"], split["data"]) for split in splits(found).values()}) == 1


def test_a_limit_on_memory_constrains_the_search():
    free = answer(batch=1024)
    limit = int(0.7 * free.metrics["peak_memory"])
    tight = answer(batch=1024, segment=f"require small: peak_memory <= {limit} B")
    assert tight.verified and tight.metrics["peak_memory"] <= limit and tight.objective.value > free.objective.value


def test_a_requirement_that_fails_is_not_infeasible():
    found = answer(segment="require fast: step_time <= 1 us")
    assert found.status == "optimal" and codes(found) == ["requirement-failed"]


def test_the_whole_run_and_the_users_baseline():
    segment = "reliability { mtbf = 1000 h, storage_bandwidth = 1 GB/s }, baseline { parallel { pipeline = 2 } }"
    found = answer(FORK, job="sequence = 64, tokens = 64 * 64 * 1000", segment=segment)
    step = found.metrics["step_time"]
    assert found.metrics["tokens_per_second"] == pytest.approx(64 * 64 / step)
    assert found.metrics["training_time"] == pytest.approx(1000 * step / found.metrics["goodput"])
    assert found.baseline.name == "your baseline" and found.details["strategies"][-1]["pipeline"] == 2


def test_a_baseline_that_does_not_fit_is_timed_all_the_same():
    found = answer(memory="400 MiB", segment='baseline { parallel { data = 2, sharding = "none" } }')
    assert found.verified and found.baseline.simulated and "baseline-no-fit" in codes(found, "warning")


def test_a_layer_that_fits_no_device_is_named():
    found = answer(memory="100 MiB")
    assert found.status == "infeasible" and codes(found) == ["no-fit"] and not found.plan
    assert "`fc` fits no device" in found.findings[0].message and found.metrics["parameters"] > 33e6


def test_layers_that_fit_only_one_at_a_time():
    layer = (
        'layer {} {{ kind = "custom", flops = 1 GFLOP, parameters = 50_000_000, bytes = 1 KB, divisible = false }}\n'
    )
    found = answer("".join(map(layer.format, "abcde")), memory="1 GiB")
    assert found.status == "infeasible" and "each layer fits" in found.findings[0].message


def test_only_a_fully_pinned_plan_may_use_the_reserve():
    pins = 'parallel {{ tensor = 1, data = 1, pipeline = 1, micro_batch = {}, sharding = "none" }}'
    assert "tight-memory" in codes(answer(memory="600 MiB", job=pins.format(1)), "warning")
    assert answer(memory="600 MiB", job=pins.format([1, 2])).status == "infeasible"


def test_a_pinned_plan_that_does_not_fit_still_has_its_figures():
    pins = "parallel { tensor = 1, data = 1, pipeline = 1, micro_batch = 64 }"
    found = answer(memory="100 MiB", job=pins)
    assert found.status == "infeasible" and not found.verified and found.metrics["peak_memory"] > 100 * 2**20


def test_extreme_figures_do_not_upset_the_solver():
    layers = FORK.replace("2 GFLOP", "1 EFLOP")
    assert answer(layers, batch=2**20, memory="1 TiB", job="parallel { micro_batch = 1024 }").verified
    assert answer(link=1e-9, job="parallel { pipeline = 1, tensor = [1, 2], data = [1, 2] }").verified


def test_cancelling_gives_no_false_verdict():
    calls = iter(range(10**6))
    found = icdsl.plan(spec(), cancel=lambda: next(calls) > 5).answers["q"]
    assert (found.status, found.stopped, codes(found)) == ("unknown", "cancelled", ["no-plan"])


def test_a_callers_own_row():
    loaded = spec(job=TWO_STAGES)
    formulation = icdsl.formulate(loaded, "q")
    best = icdsl.solve(formulation).answers["q"]
    assert best.objective.value == pytest.approx(answer(job=TWO_STAGES).objective.value, rel=2e-4)
    assert list(formulation.graphs["model"].edges) == [("c1", "c2"), ("c2", "pool"), ("pool", "fc")]
    formulation.problem += formulation.decisions["c2"][-1] == 1
    forced = icdsl.solve(formulation).answers["q"]
    assert forced.verified and forced.plan["stages"][0]["operators"] == ["c1"] != best.plan["stages"][0]["operators"]


def test_the_launchers_refuse_it():
    with pytest.raises(icdsl.SpecError) as error:
        icdsl.export(answer(CHAIN), "megatron")
    assert error.value.diagnostics[0].code == "cannot-export"


def test_a_stored_plan_verifies_and_is_found_again():
    loaded, stored = icdsl.load(HERE / "format1/fork.icn"), json.loads((HERE / "format1/plan.json").read_text())
    assert icdsl.verify(loaded, stored).accepted
    first, second = (icdsl.plan(loaded).to_dict() for _ in range(2))
    assert first == second and first["answers"]["q"]["plan"].keys() >= stored["answers"]["q"]["plan"].keys()
