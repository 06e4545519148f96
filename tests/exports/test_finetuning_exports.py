"""Each export carries a job's fine-tuning, or refuses it."""

import json
from functools import cache

import pytest
from segment import jobs

import icdsl
from icdsl import exports

LORA, OPTIMIZER, ACTIVATIONS = "lora { rank = 8 }", 'offload = ["optimizer"]', 'offload = ["activations"]'


@cache
def planned(software, job, sharding="zero1", **more):
    return jobs.ask(parallel=jobs.pins(data=4, sharding=sharding, **more), job=f"software = std.{software}, {job}")


def test_bridge_fine_tunes_and_the_cluster_script_asks_for_the_base_model():
    answer = planned("megatron_core", LORA)
    script = icdsl.export(answer, "megatron-bridge")
    assert 'LoRA(dim=8, target_modules=["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]' in script
    assert "finetune(planned()" in script and "Megatron checkpoint" in icdsl.export(answer, "slurm")


def test_only_the_formats_that_take_the_plan_are_offered():
    answer = planned("megatron_core", LORA)
    assert exports.offered(answer, "megatron-bridge") and not exports.offered(answer, "megatron")


def test_a_refusal_does_not_point_to_a_format_that_refuses_too():
    with pytest.raises(icdsl.SpecError, match="export it to `torch`"):
        icdsl.export(planned("hf_trainer", f"{LORA}, {OPTIMIZER}", "zero3", shard_group=2), "megatron")


def test_bridge_offloads_all_of_the_optimizer():
    script = icdsl.export(planned("megatron_core", OPTIMIZER, shard_group=2), "megatron-bridge")
    assert (
        "optimizer.optimizer_offload_fraction = 1.0" in script
        and "ddp.num_distributed_optimizer_instances = 2" in script
    )


def test_torch_has_hsdp_and_offload_and_leaves_adapters_to_the_script():
    document = json.loads(icdsl.export(planned("hf_trainer", f"{LORA}, {OPTIMIZER}", "zero3", shard_group=2), "torch"))
    assert document["data_parallel"]["mesh"]["mesh_shape"] == [2, 2] and "offload_policy" in document["data_parallel"]
    assert document["assumed"]["lora"]["rank"] == 8


@pytest.mark.parametrize(
    ("target", "software", "job", "pins", "reason"),
    [
        ("megatron", "megatron_core", LORA, {}, "no LoRA"),
        ("megatron", "megatron_core", "document_length = 100", {}, "spans the whole sequence"),
        ("megatron", "megatron_core", ACTIVATIONS, {"recompute": "full"}, "beside recomputation"),
        ("megatron-bridge", "megatron_core", "frozen_layers = 2", {}, "freezes a part"),
        ("torchtitan", "torchtitan", 'lora { rank = 8, base_precision = "nf4" }', {}, "in nf4"),
        ("torchtitan", "torchtitan", ACTIVATIONS, {}, "offloads no activations"),
        ("deepspeed", "megatron_core", OPTIMIZER, {"shard_group": 2}, "over all the replicas"),
        ("torch", "megatron_core", OPTIMIZER, {"shard_group": 2}, "only `fully_shard`"),
    ],
)
def test_what_a_target_lacks_is_refused(target, software, job, pins, reason):
    with pytest.raises(icdsl.SpecError) as refusal:
        icdsl.export(planned(software, job, **pins), target)
    assert any(reason in each.message for each in refusal.value.diagnostics)
