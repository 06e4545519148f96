"""A plan as a Bash fragment: the environment, and the arguments of Megatron-LM's `pretrain_gpt.py`.

Only numbers and words of our own go into it. No name that a user chose does.

The cuts and `interleave` become `--pipeline-model-parallel-layout`, such as "Et*3|(t*4|)*6t*5L", with an `m` for each
MTP layer. Megatron has no argument for `data`: it follows from the number of ranks, which the first line gives. Context
parallelism takes the ring, but `all_gather` in sliding-window layers and `a2a` with attention sinks.
`--tp-comm-overlap` is set only within a scale-up domain, with `UB_SKIPMC=1` unless every `scale_up` has `reduction`.

This export chooses the kernels, so it refuses a plan that was priced for another `framework`, or for a software that
hides traffic which Megatron does not.
"""

from collections.abc import Iterator

from icdsl.answer import Answer
from icdsl.cost.kernels import FORMATS
from icdsl.cost.training.split import ZERO1
from icdsl.exports.training import megatron_experts, megatron_memory, megatron_model, megatron_numerics
from icdsl.exports.training.launch import Launch, only_1f1b, only_plain_lora, pin, read, refuse
from icdsl.exports.training.megatron_memory import FSDP
from icdsl.questions.segment.transformer.flags import layout
from icdsl.spec.parallel import ORDERS

#: The most queues that a device has for its streams.
MOST_CONNECTIONS = 32

#: A block's own scale gives gradients the range for which one scale for the whole tensor needs E5M2.
_RECIPES = {
    "fp8": ("--fp8-format hybrid",),
    "mxfp8": ("--fp8-format e4m3", "--fp8-recipe mxfp8"),
    "nvfp4": ("--fp4-format e2m1", "--fp4-recipe nvfp4"),
}


def write(answer: Answer) -> str:
    launch = read(answer)
    refuse_unsupported(launch)
    if launch.tuning.rank:
        refuse("Megatron-LM", [("`pretrain_gpt.py` has no LoRA", "export it to `megatron-bridge`")])
    lines = [f"# Start {launch.devices} ranks: their count is what sets data = {launch.data}."]
    lines += [f"# Note: {note}." for note in notes(launch)]
    lines += [f"export {name}={value}" if value else f"unset {name}" for name, value in environment(launch).items()]
    lines.append("MEGATRON_ARGS=(")
    for heading, section in arguments(launch).items():
        if flags := list(section):
            lines += [f"  {line}" for line in (f"# {heading}", *flags)]
    return "\n".join([*lines, ")", ""])


def refuse_unsupported(launch: Launch) -> None:
    rules = (
        _model_unsupported,
        _split_unsupported,
        _software_unsupported,
        _kernel_unsupported,
        only_plain_lora,
        megatron_memory.unsupported,
        megatron_experts.unsupported,
    )
    refuse("Megatron-Core", (reason for rule in rules for reason in rule(launch)))


def arguments(launch: Launch) -> dict[str, Iterator[str]]:
    """By heading."""
    model = launch.model
    return {
        "Split": _split(launch),
        "Batch": _batch(launch),
        "Memory": megatron_memory.arguments(launch),
        "Precision": _precision(launch),
        "Overlap": _overlap(launch),
        "Kernels": _kernels(launch),
        "Model": megatron_model.shape(model, launch.sequence),
        "Attention": megatron_model.attention(model),
        "Experts": megatron_model.experts(model),
        "Numerics": megatron_numerics.arguments(model),
    }


def environment(launch: Launch) -> dict[str, int | None]:
    """None unsets a variable. One queue starts a collective before the kernel that hides it, but FSDP needs more."""
    variables: dict[str, int | None] = {}
    if launch.sharding in FSDP:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = None
    elif launch.tensor * launch.context > 1:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = 1
    elif launch.overlap_experts:
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = MOST_CONNECTIONS
    # Transformer Engine's overlap raises where there is no multicast, unless it is told to use CUDA IPC.
    if "tensor" in launch.hidden_traffic and not launch.multicast:
        variables["UB_SKIPMC"] = 1
    return variables


def _split(launch: Launch) -> Iterator[str]:
    yield f"--tensor-model-parallel-size {launch.tensor}"
    if launch.sequence_parallel:
        yield "--sequence-parallel"
    yield f"--pipeline-model-parallel-size {launch.pipeline}"
    if launch.pipeline > 1:
        # Megatron takes the interleaving from the layout, and refuses a second way to say it.
        yield f'--pipeline-model-parallel-layout "{layout(launch.layers, launch.model.mtp_layers)}"'
    yield f"--context-parallel-size {launch.context}"
    if launch.context > 1:
        yield f"--cp-comm-type {' '.join(_context_exchanges(launch))}"
    if launch.model.experts:
        yield f"--expert-model-parallel-size {launch.expert}"
        yield f"--expert-tensor-parallel-size {launch.expert_tensor}"
    if ORDERS[launch.order] == "tp-cp-pp-dp":
        yield "--use-tp-pp-dp-mapping"


def _context_exchanges(launch: Launch) -> list[str]:
    """One for the whole model, or one for each layer. The ring can follow neither a window nor a sink."""
    model, full = launch.model, set(launch.model.full_layers)
    if model.sinks:
        return ["a2a"]
    slides = model.window and not model.chunked
    exchanges = ["all_gather" if slides and layer not in full else "p2p" for layer in range(model.layers)]
    return exchanges if len(set(exchanges)) > 1 else exchanges[:1]


def _batch(launch: Launch) -> Iterator[str]:
    yield f"--seq-length {launch.sequence}"
    yield f"--micro-batch-size {launch.micro_batch}"
    yield f"--global-batch-size {launch.global_batch}"


def _precision(launch: Launch) -> Iterator[str]:
    weights = "fp16" if launch.precision == "fp16" else "bf16"
    gradients = "fp32" if launch.gradient_bytes == 4 else weights
    yield f"--{weights}"
    yield from _RECIPES.get(launch.precision, ())
    # The default recipe scales by earlier steps' maxima, which a dropped output cannot be made again with.
    if launch.precision == "fp8" and {"moe_act", "layernorm"}.intersection(launch.modules):
        yield "--fp8-recipe tensorwise"
    if gradients != "fp16":
        yield "--accumulate-allreduce-grads-in-fp32" if gradients == "fp32" else "--grad-reduce-in-bf16"
    if launch.sharding in FSDP:
        yield f"--megatron-fsdp-main-grads-dtype {gradients}"


def _overlap(launch: Launch) -> Iterator[str]:
    if "tensor" in launch.hidden_traffic:
        yield "--tp-comm-overlap"
    if "data" in launch.overlaps:
        yield "--overlap-grad-reduce"
        if launch.sharding >= ZERO1:
            yield "--overlap-param-gather"
    if launch.interleave > 1 and "pipeline" not in launch.overlaps:
        yield "--no-overlap-p2p-communication"
    yield from megatron_experts.overlap(launch)


def _kernels(launch: Launch) -> Iterator[str]:
    yield "--transformer-impl transformer_engine"
    if launch.flash_attention:
        yield "--use-flash-attn"
        # Otherwise every sample carries a mask of the sequence squared, which fused attention does not read.
        yield "--no-create-attention-mask-in-dataloader"
    yield f"--attention-backend {'auto' if launch.flash_attention else 'unfused'}"
    yield "--cross-entropy-loss-fusion"
    for place in ("attention", "hidden"):
        yield f"--{place}-dropout {0.1 if launch.dropout else 0.0}"
    if launch.model.experts:
        yield from megatron_experts.dispatch(launch)
        yield "--moe-grouped-gemm"
        yield "--moe-permute-fusion"
    yield from megatron_experts.graphs(launch)


def notes(launch: Launch) -> Iterator[str]:
    yield from megatron_numerics.notes(launch.model)
    if "tensor" in launch.hidden_traffic and launch.multicast is None:
        yield "the answer does not say whether the GPUs have multicast; with NVSwitch from Hopper on, unset UB_SKIPMC"
    yield from megatron_memory.notes(launch)


def _software_unsupported(launch: Launch) -> Iterator[tuple[str, str]]:
    """Where Megatron would start, and run something other than what was priced."""
    if launch.framework not in (None, "megatron"):
        yield f"it was priced for {launch.framework}", f"export it to `{launch.framework}`, or use std.megatron_core"
    if launch.document_length and launch.document_length < launch.sequence:
        reason = "attention spans the whole sequence on the pretraining data set that is configured here"
        yield reason, "leave out `document_length`, or plan for `std.torchtitan`"
    if launch.model.latent and "tensor" in launch.hidden_traffic:
        yield "it hides no tensor traffic under latent attention", "set the software's `latent_overlap = false`"
    if "context" in launch.hidden_traffic and launch.model.sinks:
        yield "it hides no context traffic with attention sinks", "set the software's `context_overlap = 0 %`"


def _model_unsupported(launch: Launch) -> Iterator[tuple[str, str]]:
    model, biased = launch.model, megatron_model.has_linear_biases(launch.model)
    yield from megatron_numerics.unsupported(model)
    if others := sorted(set(launch.device_kinds) - {"gpu"}):
        yield f"it runs on GPUs, and the cluster has {others[0].upper()}s", "export it to `torch` or `deepspeed`"
    if model.chunked and launch.sequence > (model.window or 0):
        yield "it has no chunked attention", f"plan again with a `sequence` of at most one chunk, {model.window}"
    if model.mtp_layers and model.rotary and model.rotary.yarn and not (model.latent or model.learned_positions):
        yield "its multi-token prediction takes YaRN only under latent attention", "plan again without `mtp_layers`"
    if model.shared_experts and biased:
        yield "its shared experts have no biases", 'leave "mlp" out of the model\'s `biases`'
    if model.learned_positions and launch.sequence > (model.context or 0):
        yield f"the model learns only {model.context} positions", "raise its `context`, or shorten the `sequence`"
    if model.experts and biased and launch.expert_tensor > 1:
        yield "it does not divide an expert that has biases", pin("expert_tensor = 1")


def _split_unsupported(launch: Launch) -> Iterator[tuple[str, str]]:
    model = launch.model
    yield from only_1f1b(launch)
    if launch.interleave > 1 and launch.pipeline == 2 and "pipeline" not in launch.overlaps:
        yield "it interleaves two stages only if their traffic overlaps compute", pin("interleave = 1")
    if model.experts and launch.tensor > 1 and not launch.sequence_parallel:
        yield "tensor parallelism over experts needs sequence parallelism", pin("sequence_parallel = true")


def _kernel_unsupported(launch: Launch) -> Iterator[tuple[str, str]]:
    model = launch.model
    if launch.gradient_bytes not in (2, 4):
        yield f"a gradient has 2 or 4 bytes, not {launch.gradient_bytes:g}", "change the software's `gradient_bytes`"
    if launch.context > 1 and not launch.flash_attention:
        yield "context parallelism needs flash attention", pin("context = 1")
    if launch.context > 1 and model.sinks and model.kv_heads % (launch.tensor * launch.context):
        reason = f"with attention sinks, tensor × context must divide the {model.kv_heads} key and value heads"
        yield reason, pin("context = 1")
    if narrow := FORMATS.get(launch.precision):
        for what, side in _matrix_sides(launch).items():
            if side % narrow.alignment:
                reason = f"{launch.precision.upper()} needs a multiple of {narrow.alignment} for {what} on a device"
                reason += f", which is {side}"
                yield reason, 'pin a split that leaves a multiple, or plan again with `precision = "bf16"`'


def _matrix_sides(launch: Launch) -> dict[str, int]:
    model, tensor = launch.model, launch.tensor
    return {
        "the tokens of a micro-batch": launch.micro_batch * launch.sequence // launch.context,
        "the residual stream's width": model.hidden,
        "the heads' width": model.heads * model.head_dim // tensor,
        "the MLP's width": model.ffn // tensor if model.dense_layers or not model.experts else 0,
        "the shared experts' width": model.shared_width // tensor,
        "an expert's width": model.expert_ffn // launch.expert_tensor,
    }
