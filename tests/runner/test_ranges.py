"""Ranges, the warning `unmeasured`, and the figures for each device."""

import json
import re

import numpy as np
import pytest

import icdsl
from icdsl.calibrate.training import calibrate_training
from icdsl.questions.ranges import interval
from icdsl.report.output.terminal import summary

NET = "layers = 4, hidden = 2048, ffn = 8192, heads = 16, vocab = 32000"
MAMBA = "mamba { heads = 32, head_dim = 64, state_dim = 128, groups = 8 }"


def training(device="std.h100", software="std.megatron_core", more="", model=NET, batch=8):
    return f"""{more}
cluster pod {{ nodes n {{ type extends std.dgx_h100 {{ device = {device} }}, count = 1 }} }}
job j {{
  model {{ {model} }}, software = {software}, sequence = 2048, global_batch = {batch}
  parallel {{ tensor = 2, pipeline = 1, context = 1, micro_batch = 1, recompute = "none", sharding = "zero1" }}
}}
segment q {{ job = j, on = pod }}
"""


def serving(pipeline=1, concurrency=8):
    return f"""
cluster pod {{ nodes n {{ type = std.dgx_h100, count = 1 }} }}
serve q {{
  model {{ {NET} }}, on = pod, prompt = 512, output = 64, replicas = 1, concurrency = {concurrency}
  disaggregate = false, parallel {{ tensor = 1, pipeline = {pipeline} }}
}}
"""


def ask(text, name="q"):
    return icdsl.plan(icdsl.loads(text), only=name).answers[name]


def unmeasured(answer):
    return " ".join(each.message for each in answer.findings if (each.severity, each.code) == ("warning", "unmeasured"))


def width(answer, metric="step_time"):
    low, high = answer.ranges[metric]
    assert low <= answer.metrics[metric] <= high
    return high / low


@pytest.fixture(scope="module")
def usual():
    return ask(training())


@pytest.mark.parametrize("runs", [4, 9, 60])
def test_a_range_holds_four_further_runs_in_five(runs):
    draws = np.random.default_rng(0).lognormal(0.05, 0.2, (1000, runs + 1))
    ranges = [interval(row[1:].tolist()) for row in draws]
    assert 0.77 < np.mean([low <= new <= high for new, (low, high) in zip(draws[:, 0], ranges, strict=True)]) < 0.9


def test_a_measured_kind_of_run_has_narrow_ranges(usual):
    assert not unmeasured(usual) and 1 < width(usual) < 1.5 and 1 < width(usual, "peak_memory") < 1.5
    assert usual.ranges["tokens_per_second"][0] == pytest.approx(8 * 2048 / usual.ranges["step_time"][1])


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"device": "std.tpu_v5p"}, "the device `std.tpu_v5p`"),
        ({"device": "fast", "more": "device fast extends std.h100 { peak { bf16 = 2 PFLOP/s } }"}, "the device `fast`"),
        ({"device": "std.a100_80gb"}, "`std.megatron_core` on the device `std.a100_80gb`"),
        (
            {"software": "s", "more": "software s extends std.megatron_core { matmul_efficiency = 70 % }"},
            "software `s`",
        ),
        ({"model": f"{NET}, {MAMBA}"}, "mamba layers"),
    ],
)
def test_what_is_new_is_named_and_widens_the_range(usual, given, named):
    answer = ask(training(**given))
    assert answer.verified and named in unmeasured(answer) and width(answer) > 1.2 * width(usual)


def test_a_price_or_a_setting_is_nothing_new(usual):
    more = "device d extends std.h100 { price = 9 USD/h }\nsoftware s extends std.megatron_core { data_overlap = 0 % }"
    answer = ask(training("d", "s", more))
    assert not unmeasured(answer) and width(answer) == pytest.approx(width(usual))


def test_memory_is_as_sure_as_the_stack_s_was_measured(usual):
    sharded = training(software="std.fsdp").replace("tensor = 2", "tensor = 1").replace("zero1", "zero3")
    assert width(ask(training("std.a100_80gb")), "peak_memory") == pytest.approx(width(usual, "peak_memory"))
    assert width(ask(sharded), "peak_memory") > 2 * width(usual, "peak_memory")


def test_serving():
    plain, piped, alone = ask(serving()), ask(serving(pipeline=2)), ask(serving(concurrency=1))
    assert set(plain.ranges) == {"token_time", "first_token_time", "tokens_per_second", "peak_memory"}
    assert not unmeasured(plain) and "has a pipeline in serving" in unmeasured(piped)
    assert width(piped, "token_time") > width(plain, "token_time")
    assert width(piped, "peak_memory") == pytest.approx(width(plain, "peak_memory"))
    assert width(alone, "first_token_time") < width(plain, "first_token_time")


def test_ranges_are_saved_verified_and_shown():
    spec = icdsl.loads(training())
    result = icdsl.plan(spec)
    saved = icdsl.Result.from_dict(json.loads(json.dumps(result.to_dict())))
    assert saved.answers["q"].ranges == icdsl.verify(spec, saved).answers["q"].ranges == result.answers["q"].ranges
    assert re.search(r"step time .* likely [\d.]+ to [\d.]+ ms", summary(saved, colour=False))
    assert "Four real runs in five should have a step time of" in saved._repr_html_()


def test_a_study_and_a_replay_have_their_plan_s_ranges(usual):
    text = "param batch = 8\n" + training(batch="batch")
    text += "study s { ask = q, vary { batch = [8, 16] } }\nsimulate r { plan = q }\n"
    assert ask(text, "s").ranges == usual.ranges
    assert width(ask(text, "r")) == pytest.approx(width(usual))


def test_calibration_narrows_the_range_of_like_runs_alone(tmp_path):
    before = ask(training("std.a100_80gb"))
    head = "layers,hidden,ffn,heads,vocab,seq,gpu,gpus,tp,pp,dp,micro_batch,global_batch,recompute,sharding,step_time_s"
    rows = [head]
    for batch in (8, 16, 32, 64, 128):
        step = 1.15 * ask(training("std.a100_80gb", batch=batch)).metrics["step_time"]
        rows.append(f"4,2048,8192,16,32000,2048,A100-80GB,8,2,1,4,1,{batch},none,zero1,{step:.5f}")
    (tmp_path / "runs.csv").write_text("\n".join(rows))
    text, _ = calibrate_training([tmp_path / "runs.csv"])
    after = ask(training("measured_a100_80gb", "measured_megatron_core", text))
    assert not unmeasured(after) and width(after) < 1.2 < width(before)
    assert after.ranges["step_time"][0] < 1.15 * before.metrics["step_time"] < after.ranges["step_time"][1]
    assert "on the device `std.b200`" in unmeasured(ask(training("std.b200", "measured_megatron_core", text)))


@pytest.mark.parametrize("ends", ["step_time = [90 %]", "step_time = [110 %, 120 %]", "token_time = [90 %, 110 %]"])
def test_a_range_that_cannot_be_used_is_refused(ends):
    with pytest.raises(icdsl.SpecError, match="_time"):
        icdsl.loads(f"software s extends std.megatron_core {{ calibration {{ devices = [std.h100], {ends} }} }}")


def test_rates_for_each_device_are_counted_as_megatron_logs_them(usual):
    metrics, (layers, hidden, ffn, vocab, sequence) = usual.metrics, (4, 2048, 8192, 32000, 2048)
    token = 6 * (layers * (4 * hidden**2 + 3 * hidden * ffn + hidden * sequence) + hidden * vocab)
    assert metrics["devices"] == 8 and metrics["tokens_per_second_per_device"] == metrics["tokens_per_second"] / 8
    assert metrics["flops_per_device"] == pytest.approx(token * metrics["tokens_per_second_per_device"], rel=1e-3)
