"""A plan is one that its engine launches, and the export runs it as it was priced."""

import re

import pytest
from serve.cases import ask, codes, pinned, text

import icdsl
from icdsl import questions
from icdsl.base.budget import Budget
from icdsl.questions.options import Options

SGLANG = "software = std.sglang\n"
A100S = "nodes n { type = std.dgx_a100, count = 2 }"
LATENT = 'precision = "fp8", disaggregate = false, parallel { tensor = 8, pipeline = 2 }\n'
APART = pinned(tensor=8, replicas=2, apart="true")


def own(heads=12, ffn=1536, vocab=6144):
    return f"{{ layers = 4, hidden = {64 * heads}, ffn = {ffn}, heads = {heads}, vocab = {vocab} }}"


def spec(body, **sizes):
    return icdsl.loads(f"model m {own(**sizes)}\n" + text(body, model="m"))


def refusal(answer, to):
    with pytest.raises(icdsl.SpecError, match="cannot run this plan") as caught:
        icdsl.export(answer, to)
    return str(caught.value)


def values(script, flag):
    return re.findall(rf"{flag} (\S+)", script)


def test_a_plan_goes_only_to_the_engine_that_was_priced():
    assert "software = std.sglang" in refusal(ask(pinned()), "sglang")
    assert "software = std.vllm" in refusal(ask(pinned() + SGLANG), "vllm")
    assert "TensorRT-LLM" in refusal(ask(pinned() + "software = std.trtllm"), "vllm")


@pytest.mark.parametrize(
    ("other", "flags"), [("dgx_b200", 2), ("dgx_a100", 2), ("dgx_h200", 0)], ids=["newer", "older", "same chip"]
)
def test_generations_that_hand_over_a_cache_agree_on_its_layout(other, flags):
    cluster = f"nodes a {{ type = std.dgx_h100, count = 1 }}, nodes b {{ type = std.{other}, count = 1 }}"
    assert values(icdsl.export(ask(APART, cluster), "vllm"), "--attention-backend") == ["FLASHINFER"] * flags
    assert values(icdsl.export(ask(APART + SGLANG, cluster), "sglang"), "--page-size") == ["64"] * flags


def test_a_latent_cache_on_a100s_has_16_bits():
    default, asked = (ask(LATENT + each, A100S, "std.deepseek_v3") for each in ("", 'cache_precision = "fp8"'))
    assert set(values(icdsl.export(default, "vllm"), "--kv-cache-dtype")) == {"bfloat16"}
    assert default.metrics["cache_per_token"] == 70_272 and "without FP8" in refusal(asked, "vllm")


def test_quantized_weights_compute_in_the_type_of_their_cache():
    assert values(icdsl.export(ask(pinned() + 'precision = "int4"'), "vllm"), "--dtype") == ["bfloat16"]
    assert "no fp16 KV cache" in refusal(ask(pinned() + 'cache_precision = "fp16"'), "vllm")
    assert "no int4 KV cache" in refusal(ask(pinned() + SGLANG + 'cache_precision = "int4"'), "sglang")


def test_sglangs_share_of_memory_leaves_out_the_workspace():
    body = pinned(concurrency=3) + SGLANG + 'precision = "fp8"'
    answer = ask(body, model="std.llama3_70b", lengths="prompt = 16000, output = 500")
    (share,), memory = values(icdsl.export(answer, "sglang"), "--mem-fraction-static"), 80 * 2**30
    held = answer.details["groups"][0]["memory"]
    assert held["weights"] + held["cache"] <= float(share) * memory
    assert float(share) + held["workspace"] / memory == pytest.approx(answer.facts["memory_share"], abs=1e-4)


def test_pins_that_the_engine_refuses_are_priced_and_not_exported():
    for body, flag in (
        (pinned(tensor=4, expert=2), "--ep-size"),
        (pinned(pipeline=2, replicas=2, apart="true"), "--pp-size"),
    ):
        ours, theirs = (ask(body + each, model="std.mixtral_8x7b") for each in ("", SGLANG))
        assert ours.verified and "cannot-launch" in codes(ours, "warning") and refusal(ours, "vllm")
        assert set(values(icdsl.export(theirs, "sglang"), flag)) == {"2"}


@pytest.mark.parametrize(
    "body",
    [
        "parallel { tensor = [2, 3], pipeline = 1 }, replicas = 3, disaggregate = true",
        "parallel { tensor = [2, 5, 6], pipeline = 1 }, prefill { parallel { tensor = [3, 4] } }, disaggregate = true",
        "parallel { tensor = 1, pipeline = [1, 2] }, replicas = 4, disaggregate = true",
        "parallel { tensor = 1, pipeline = 2 }",
    ],
)
def test_an_open_decision_is_one_that_launches(body):
    answer = icdsl.plan(spec(body)).answers["q"]
    assert answer.verified and "cannot-launch" not in codes(answer) and icdsl.export(answer, "vllm")


@pytest.mark.parametrize(("sizes", "code"), [({}, "cannot-launch"), ({"ffn": 1024}, "bad-split")])
def test_an_edit_that_the_engine_refuses_is_caught(sizes, code):
    replicas = [
        {"role": role, "parallel": {"tensor": len(at)}, "concurrency": 4, "devices": [f"n-0/{each}" for each in at]}
        for role, at in (("prefill", (0, 1)), ("decode", (2, 3, 4)))
    ]
    saved = {"format": 1, "answers": {"q": {"question": "serve", "status": "feasible", "plan": {"replicas": replicas}}}}
    assert code in codes(icdsl.verify(spec("", **sizes), saved).answers["q"], "error")


def test_tensor_divides_the_mlp_and_the_vocabulary():
    with pytest.raises(icdsl.SpecError, match="MLP's width of 1024"):
        spec(pinned(tensor=3), ffn=1024)
    body = "parallel { tensor = [2, 3], pipeline = 1 }, replicas = 1, disaggregate = false"
    assert icdsl.plan(spec(body, vocab=1024)).answers["q"].metrics["devices"] == 2


def test_an_exact_simulation_can_be_cancelled():
    question = icdsl.loads(text(APART, A100S)).questions["q"]
    answer = questions.plan(question, Options(exact=True), Budget(cancelled=lambda: True))
    assert answer.stopped == "cancelled" and "not-simulated" in codes(answer, "error")


def test_amds_gpus_get_no_backend_that_is_built_for_cuda():
    cluster = "nodes a { type = std.dgx_h200, count = 1 }, nodes b { type = std.mi300x_platform, count = 1 }"
    assert values(icdsl.export(ask(APART, cluster), "vllm"), "--attention-backend") == ["TRITON_ATTN"] * 2
    sparse = ask(APART + '\nprecision = "fp8"', cluster, "std.deepseek_v3_2")
    assert "sparse attention" in refusal(sparse, "vllm")


def test_tensorrt_llm_keeps_off_amds_gpus():
    body = "software = std.trtllm, parallel { tensor = 1, pipeline = 1 }, disaggregate = false"
    amd = "nodes a { type = std.mi300x_platform, count = 1 }\n"
    mixed, alone = ask(body, amd + "nodes n { type = std.dgx_h100, count = 1 }"), ask(body, amd)
    assert {each["device"] for each in mixed.details["groups"]} == {"std.h100"}
    assert "cannot-launch" in codes(alone, "warning") - codes(mixed)
