"""The simulated step: by hand, against the cost model, and folded against exact."""

import pytest
from segment.jobs import SMALL, ask, finding, pins

MIXTURE = f"{SMALL}, experts = 8, top_k = 2"
SPLITS = {
    "data": (SMALL, pins(data=8)),
    "zero1": (SMALL, pins(data=8, sharding="zero1")),
    "zero2": (SMALL, pins(data=8, sharding="zero2")),
    "zero3": (SMALL, pins(data=8, sharding="zero3")),
    "tensor": (SMALL, pins(tensor=4, data=2)),
    "sequence": (SMALL, pins(tensor=4, data=2, sequence_parallel=True, recompute="full")),
    "context": (SMALL, pins(context=4, tensor=2)),
    "pipeline": (f"{SMALL.replace('4096', '32768')}, tied_embeddings = true", pins(pipeline=4, data=2)),
    "interleaved": (SMALL, pins(pipeline=2, tensor=2, data=2, interleave=2)),
    "nested": (SMALL, pins(pipeline=2, data=4, order="tp-cp-pp-dp")),
    "experts": (MIXTURE, pins(data=8, expert=8)),
    "divided experts": (MIXTURE, pins(data=4, pipeline=2, expert=2, expert_tensor=2)),
}


@pytest.mark.parametrize("interleave", [1, 2, 4])
def test_the_bubble_is_the_textbook_share(interleave):
    model = "layers = 16, hidden = 16384, ffn = 65536, heads = 64, vocab = 8"
    parallel = pins(pipeline=4, interleave=interleave)
    time = ask(
        model, batch=8, sequence=2048, parallel=parallel, device="memory = 1 TB", segment='cuts = "even"'
    ).details["time"]
    assert time["pipeline bubble"] / time["compute"] == pytest.approx((4 - 1) / (8 * interleave), rel=0.04)


@pytest.mark.parametrize("name", SPLITS)
def test_the_cost_model_the_folded_and_the_exact_step_agree(name):
    model, parallel = SPLITS[name]
    job = {"nodes": 2, "batch": 16, "sequence": 8192, "parallel": parallel, "segment": 'cuts = "even"'}
    folded, exact = ask(model, **job), ask(model, exact=True, **job)
    assert folded.verified and exact.verified
    assert finding(folded, "folded") and "folded" not in [each.code for each in exact.findings]
    assert folded.metrics["step_time"] == pytest.approx(exact.metrics["step_time"], rel=0.01)
    for tier, used in exact.details["network"]["utilization"].items():
        assert folded.details["network"]["utilization"][tier] == pytest.approx(used, rel=0.01)
    assert folded.objective.value == pytest.approx(folded.metrics["step_time"], rel=0.03)


def test_a_thin_fabric_slows_the_step():
    job = {"nodes": 4, "devices": 2, "parallel": pins(data=8), "job": "software = std.megatron_2021"}
    fabric = 'fabric {{ shape = "leaf_spine", nodes_per_leaf = 2, oversubscription = {} }}'
    full, thin = (ask(cluster=fabric.format(ratio), **job).details["time"] for ratio in (1, 4))
    assert thin["compute"] == full["compute"] and thin["data traffic"] > 1.5 * full["data traffic"]


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("tensor_overlap", "sequence"),
        ("context_overlap", "context"),
        ("expert_overlap", "experts"),
        ("data_overlap", "zero1"),
    ],
)
def test_overlap_follows_the_software(field, name):
    model, parallel = SPLITS[name]
    kind = field.replace("_overlap", " traffic")
    blocking, hidden = (
        ask(
            model,
            nodes=2,
            sequence=8192,
            parallel=parallel,
            job=f"software extends std.megatron_core {{ {field} = {share} % }}",
        )
        for share in (0, 90)
    )
    assert hidden.details["time"][kind] < 0.7 * blocking.details["time"][kind]
    assert hidden.metrics["step_time"] < blocking.metrics["step_time"]


@pytest.mark.parametrize(
    ("model", "parallel"),
    [
        (SMALL, pins(tensor=8, sequence_parallel=True)),
        (f"{SMALL}, latent {{ kv_rank = 64, rope_dim = 16, value_dim = 64 }}", SPLITS["sequence"][1]),
        (f"{SMALL}, window = 256", pins(context=8)),
    ],
    ids=["across nodes", "latent attention", "window"],
)
def test_what_megatron_cannot_overlap_is_not_hidden(model, parallel):
    plain = "software extends std.megatron_core { tensor_overlap = 0 %, context_overlap = 0 % }"
    assert len({ask(model, nodes=2, parallel=parallel, job=job).metrics["step_time"] for job in ("", plain)}) == 1
