from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import icdsl
from icdsl import catalogue
from icdsl.collectives import Network
from icdsl.cost.serving.links import links_of
from icdsl.cost.serving.memory import cache_bytes, memory_of
from icdsl.cost.serving.replica import Replica
from icdsl.cost.serving.service import Layout, Service, layout_violation, stage_layers, validate_device, validate_engine
from icdsl.cost.serving.step import experts_read
from icdsl.model.operator import Experts
from icdsl.model.transformer import operators
from icdsl.readers.models.transformer import read_model
from icdsl.spec import Cluster, Device, Nodes, Peak, Software
from icdsl.spec.schema import Block, fields_of
from icdsl.spec.software import Serving

SMALL, LARGE, MIXTRAL, DEEPSEEK = (
    read_model(catalogue(name)) for name in ("llama3_8b", "llama3_70b", "mixtral_8x7b", "deepseek_v3")
)
VLLM = catalogue("vllm")
BASE = Service(
    model=SMALL,
    device=catalogue("h100"),
    software=VLLM,
    precision="bf16",
    cache_precision="bf16",
    prompt=1000,
    output=500,
)


@cache
def links(layout, transport="roce"):
    cluster = Cluster(nodes=(Nodes(name="n", type=catalogue("dgx_h100"), count=2),), transport=catalogue(transport))
    return links_of(Network(cluster), np.arange(layout.devices), layout)


def replica(*split, role="both", **changes):
    return Replica(replace(BASE, **changes), Layout(*split), links(Layout(*split)), role)


def token_time(*split, concurrency=1, **changes):
    return replica(*split, **changes).load(concurrency).token_time[0]


def engine(**changes):
    return replace(VLLM, serving=replace(VLLM.serving, **changes))


def parameters(model):
    return sum(operator.parameters for operator in operators(model).values())


@pytest.mark.parametrize(
    ("model", "precision", "size"), [(LARGE, "bf16", 327_680), (LARGE, "fp8", 163_840), (DEEPSEEK, "bf16", 70_272)]
)
def test_cache_for_each_token(model, precision, size):
    assert cache_bytes(model, precision) == size


def test_a_window_bounds_the_cache_and_its_reading():
    windowed = replace(SMALL, window=100, full_layers=(0, 1))
    assert cache_bytes(windowed, "bf16", 1000) == 4096 * (2 * 1000 + 30 * 100)
    whole, bounded = (replica(model=each, role="decode").breakdown(8)["cache"] for each in (SMALL, windowed))
    assert bounded / whole == pytest.approx((2 * 1250 + 30 * 100) / (32 * 1250))


@pytest.mark.parametrize(("model", "tensor", "copies"), [(LARGE, 8, 1), (LARGE, 16, 2), (DEEPSEEK, 8, 8)])
def test_devices_repeat_heads_and_latents(model, tensor, copies):
    memory = memory_of(replace(BASE, model=model), Layout(tensor), 10)
    assert memory.request[0] * tensor == copies * cache_bytes(model, "bf16", 10)


@pytest.mark.parametrize("model", [SMALL, MIXTRAL, DEEPSEEK])
def test_the_stages_hold_every_weight_once(model):
    memory = memory_of(replace(BASE, model=model), Layout(pipeline=5), 1)
    assert memory.weights.sum() == pytest.approx(2 * parameters(model))
    assert memory.request.sum() == cache_bytes(model, "bf16")


def test_layers_left_over_avoid_the_last_stage():
    assert stage_layers(10, 4) == (2, 3, 3, 2) and stage_layers(11, 4) == (3, 3, 3, 2) and stage_layers(7, 1) == (7,)


def test_the_kv_cache_limits_the_running_requests():
    one = replica()
    assert one.memory.peak(one.max_requests) <= 0.9 * 80 * 2**30 < one.memory.peak(one.max_requests + 1)
    assert replica(cache_precision="fp8").max_requests in (2 * one.max_requests, 2 * one.max_requests + 1)
    assert replica(role="prefill").max_requests > one.max_requests
    assert replica(model=LARGE).max_requests == 0 < replica(model=LARGE, precision="int4").max_requests


def bare(bandwidth, rate):
    """A device and an engine with no cost but reading or computing."""
    device = Device(
        memory=1e12,
        memory_bandwidth=bandwidth,
        peak=Peak(bf16=rate),
        matmul_efficiency=1,
        memory_efficiency=1,
        multiprocessors=1,
    )
    return {"device": device, "software": Software(serving=Serving())}


def test_a_decode_step_reads_the_weights_and_the_batchs_cache():
    read = 2 * (parameters(SMALL) - 128256 * 4096) + 4 * 1250 * 131_072
    assert token_time(concurrency=4, role="decode", **bare(1e12, 1e30)) == pytest.approx(read / 1e12, rel=0.005)


def test_a_prefill_multiplies_each_weight_and_attends_causally():
    flops = 2 * 8000 * (parameters(SMALL) - 2 * 128256 * 4096) + 32 * 2 * 8000**2 * 4096
    alone = replica(prompt=8000, **bare(1e30, 1e15)).unloaded_first_token_time
    assert alone == pytest.approx(flops / 1e15, rel=0.01)


@pytest.mark.parametrize(("count", "top_k", "groups", "tokens"), [(64, 4, 1, 10), (256, 8, 8, 16), (128, 8, 4, 4)])
def test_experts_read_match_a_draw(count, top_k, groups, tokens):
    chosen = np.random.default_rng(0).random((500, tokens, count)).argsort(-1) < top_k
    busiest = chosen.any(1).reshape(500, groups, -1).sum(-1).max(-1).mean()
    assert experts_read(Experts(count, top_k, ()), groups, np.array([tokens]))[0] == pytest.approx(busiest, rel=0.05)


def test_imbalance_slows_only_experts_that_lie_apart():
    def alone(expert, **changes):
        return replica(8, 1, expert, model=MIXTRAL, **changes).unloaded_first_token_time

    assert min(alone(8), alone(8, imbalance=lambda *_: 2)) > 1.2 * alone(8, imbalance=lambda *_: 1)
    assert alone(1, imbalance=lambda *_: 2) == alone(1)


@pytest.mark.parametrize("role", ["both", "prefill", "decode"])
@pytest.mark.parametrize(
    ("model", "split"), [(SMALL, (1,)), (LARGE, (4, 4)), (LARGE, (16,)), (MIXTRAL, (8, 1, 4)), (DEEPSEEK, (8, 2, 8))]
)
@pytest.mark.parametrize(("prompt", "output"), [(100, 100), (20_000, 300), (500, 1)])
def test_load_only_slows_a_request_and_never_the_replica(role, model, split, prompt, output):
    one = replica(*split, role=role, model=model, precision="fp8", prompt=prompt, output=output)
    load = one.load(np.arange(1, one.max_requests + 4))
    for figures in (load.token_time, load.first_token_time, load.peak_memory):
        assert (np.diff(figures) >= -1e-12 * figures[1:]).all()
    assert (load.requests_per_second >= 0.99 * np.maximum.accumulate(load.requests_per_second)).all()
    assert load.token_time[-1] == load.token_time[-4] and load.first_token_time[-1] > load.first_token_time[-4]
    timed = (load.first_token_time if role == "prefill" else load.token_time)[one.max_requests // 2]
    assert sum(one.breakdown(one.max_requests // 2 + 1).values()) == pytest.approx(timed)


def test_requests_in_flight_are_rate_times_latency():
    load = replica().load(asked := np.array([1, 10, 100, 5000]))
    assert load.requests_per_second * (load.first_token_time + 499 * load.token_time) == pytest.approx(asked)
    assert load.tokens_per_second == pytest.approx(500 * load.requests_per_second)


@pytest.mark.parametrize("split", [(2,), (2, 2)])
def test_no_replica_outruns_its_two_halves(split):
    both, prefill, decode = (
        replica(*split, role=role).load(np.arange(1, 500)).requests_per_second.max()
        for role in ("both", "prefill", "decode")
    )
    assert 0.5 / (1 / prefill + 1 / decode) < both < min(prefill, decode)


def test_long_prompts_queue_before_a_step_outgrows_its_budget():
    one = replica(prompt=8192, output=10)
    assert one.max_requests == 11 < one.memory.max_requests
    assert one.load(60).token_time[0] < 1.1 * one.unloaded_first_token_time


def test_a_pipeline_adds_throughput_and_does_not_speed_a_token():
    assert 1 < token_time(4, 2, model=LARGE) / token_time(4, model=LARGE) < 1.1
    one, two = (replica(4, stages, model=LARGE, role="prefill").load(64).requests_per_second[0] for stages in (1, 2))
    assert 1.8 < two / one < 2


def test_a_tensor_group_pays_for_leaving_its_node_and_for_its_transport():
    inside, across = (replica(tensor, model=LARGE).breakdown(16)["collectives"] for tensor in (8, 16))
    over_tcp = Replica(replace(BASE, model=LARGE), Layout(16), links(Layout(16), "tcp")).breakdown(16)["collectives"]
    assert 2 * inside < across < over_tcp / 1.5


def test_a_small_model_gains_little_from_many_devices():
    assert 1.5 < token_time(1) / token_time(8) < 3 and token_time(16) > token_time(8)


@pytest.mark.parametrize("name", ["vllm", "sglang", "trtllm"])
def test_each_newer_gpu_is_faster(name):
    gpus = ("a100_40gb", "a100_80gb", "h100", "h200", "b200")
    times = [token_time(8, concurrency=16, model=LARGE, device=catalogue(g), software=catalogue(name)) for g in gpus]
    assert times == sorted(times, reverse=True) and times[0] < 4 * times[-1]


def figures(**changes):
    one = replica(4, **{"model": MIXTRAL, "precision": "fp8", **changes})
    load = one.load(64)
    return one.max_requests, load.token_time[0], load.first_token_time[0]


#: One tensor group of H100s shows none of these. The cases of `tests/fields` do.
ELSEWHERE = ("engine", "rank_", "draft_", "handoff_", "dispatch", "low_latency_", "overlaps_", "expert_imbalance")
ELSEWHERE += ("block_",)


@pytest.mark.parametrize("field", [name for name in fields_of(Serving) if not name.startswith(ELSEWHERE)])
def test_each_field_of_an_engine_counts(field):
    value = getattr(VLLM.serving, field)
    other = (not value) if isinstance(value, bool) else type(value)(value / 2)
    assert figures(software=engine(**{field: other})) != figures()


@pytest.mark.parametrize(
    "field", [name for name in fields_of(Software) if name not in ("serving", "parallel", "calibration")]
)
def test_an_engine_uses_or_refuses_each_field_of_a_stack(field):
    value = getattr(VLLM, field)
    other = (not value) if isinstance(value, bool) else ("x",) if isinstance(value, tuple) else (value or 1) / 2
    changed = replace(VLLM, **{field: other})
    refused = [each.code for each in changed.conflicts()]
    assert refused == ([] if figures(software=changed) != figures() else ["unused-field"])


@pytest.mark.parametrize(
    "changes", [{"read_efficiency": 0.5}, {"read_efficiency": None, "memory_efficiency": 0.7}, {"kernel_slowness": 2}]
)
def test_a_devices_serving_fields_count(changes):
    assert token_time(device=replace(BASE.device, **changes)) > 1.05 * token_time()


@pytest.mark.parametrize("precision", ["fp8", "int8", "fp4"])
def test_without_its_rate_a_precision_only_stores_the_weights(precision):
    device = catalogue("b200")
    lacking = replace(device, peak=replace(device.peak, **{precision: None}))
    native, stored = (replica(device=each, precision=precision, prompt=4000) for each in (device, lacking))
    assert native.max_requests == stored.max_requests
    assert native.unloaded_first_token_time < 0.85 * stored.unloaded_first_token_time
    assert not native.service.assumptions and "multiplied in 16 bits" in stored.service.assumptions[0]


@pytest.mark.parametrize(
    ("model", "split", "decision"),
    [
        (SMALL, (3,), "tensor"),
        (replace(SMALL, heads=24), (12,), "tensor"),
        (SMALL, (1, 33), "pipeline"),
        (SMALL, (2, 1, 2), "expert"),
        (MIXTRAL, (16, 1, 16), "expert"),
        (MIXTRAL, (2, 1, 4), "expert"),
        (MIXTRAL, (16, 3, 8), None),
    ],
)
def test_splits_that_an_engine_refuses(model, split, decision):
    assert (layout_violation(model, Layout(*split)) or [None])[0] == decision


def test_what_cannot_serve():
    def codes(device, precision):
        return [each.code for each in validate_device(Block(), catalogue(device), precision)]

    assert [each.code for each in validate_engine(Block(), catalogue("fsdp"))] == ["wrong-software"]
    assert codes("alveo_u55c", "bf16") == ["missing-field"] and not codes("a100_80gb", "fp8")
    assert codes("grace", "int8") == codes("tpu_v4", "fp16") == ["unsupported-precision"]


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("job j { model = std.llama3_8b, sequence = 8, global_batch = 8, software = std.vllm }", "wrong-software"),
        ("software s extends std.vllm { dropout = false }", "unused-field"),
        ("software s extends std.vllm { parallel { tensor = 2 } }", "unused-field"),
    ],
)
def test_an_engine_does_not_train(text, code):
    with pytest.raises(icdsl.SpecError) as caught:
        icdsl.loads(text)
    assert [each.code for each in caught.value.diagnostics] == [code]
