"""The software that runs a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from icdsl.base.diagnostics import Diagnostic
from icdsl.base.units import BANDWIDTH, BYTES, FLOP_RATE, SHARE, TIME
from icdsl.spec.calibration import Calibration
from icdsl.spec.parallel import SCHEDULE_NAMES, Parallel
from icdsl.spec.schema import Block, fields_of, setting

DISPATCHERS = ("all_to_all", "deepep", "hybridep")

#: The fields that a serving engine shares with a training stack.
_SERVING_FIELDS = (
    "serving",
    "calibration",
    "matmul_efficiency",
    "fp8_efficiency",
    "cast_passes",
    "attention_efficiency",
    "elementwise_passes",
    "routing_passes",
    "kernel_overhead",
    "workspace",
)


def _share(help: str, default: float) -> Any:
    return setting(help, SHARE, default=default, minimum=None if default else 0, maximum=1)


def _time(help: str) -> Any:
    return setting(help, TIME, default=0, minimum=0)


@dataclass(frozen=True, kw_only=True)
class Dispatcher(Block):
    """Kernels that send a token once to each scale-up domain with any of its experts, and forward it there."""

    multiprocessors: int = setting("Those of a device that its kernels take.", default=20)
    copy_rate: float | None = setting("The rate at which each of those moves tokens, if it limits them.", BANDWIDTH)
    copy_time: float = _time("What each copy of a token takes one of them, beside that.")
    efficiency: float = _share("Share of a link's rate that it reaches.", 1.0)
    latency: float = _time("Fixed time of a dispatch or a combine.")
    fp8: bool = setting("Whether a job below 16 bits dispatches in FP8. Results return in 16 bits.", default=False)


@dataclass(frozen=True, kw_only=True)
class Serving(Block):
    """How an engine batches requests, and what its host adds to the kernels' time."""

    engine: str | None = setting(
        "Which engine this is. Plans keep its rules, and export to no other.", choices=("vllm", "sglang", "trtllm")
    )
    batch_tokens: int = setting(
        "The most tokens of prompts in one step. A longer prompt runs in chunks.", default=8192, maximum=2**20
    )
    mixes_prefill: bool = setting("Whether requests go on decoding in a step that has a prompt.", default=True)
    memory_share: float = _share("Part of a device's memory for weights, workspace and cache.", 0.9)
    step_overhead: float = _time("Fixed time of each step.")
    token_overhead: float = _time("Time that sampling each token adds to its step.")
    request_overhead: float = _time("Time to receive a request and begin its reply.")
    tokenize_time: float = _time("What each token of its prompt adds to that.")
    launch_time: float = _time("The host's time to launch each kernel of a step with a prompt, beside the device.")
    delivery_time: float = _time("The host's time to send each token to its user, beside the device.")
    reduce_latency: float | None = setting(
        "Fixed time of its own all-reduce among up to 8 devices of a scale-up domain, if it has one.", TIME, minimum=0
    )
    cache_efficiency: float | None = setting(
        "Share of `memory_bandwidth` at which it reads the cache; by default that for weights.", SHARE, maximum=1
    )
    block_efficiency: float = _share("On a device with FP4: the rate of FP8 with block scales over plain FP8.", 1.0)
    expert_efficiency: float = _share("The rate of experts' grouped GEMMs over that of a dense one.", 1.0)
    expert_diversity: float = _share("Part of a batch's tokens that choose experts independently of the others.", 1.0)
    expert_imbalance: float = _share("With no `loads`, what doubling `expert` adds to a device's peak of prompts.", 0)
    waiting_steps: float = setting("Under load, steps that pass before it takes a new request.", default=1, minimum=0)
    burst_tokens: float = setting("Under load, tokens of prompts that a new request finds ahead.", default=0, minimum=0)
    burst_share: float = _share("Part of the other running requests that it finds ahead as well.", 0)
    rank_overhead: float = _time("What a step loses to keeping the ranks of data-parallel attention together.")
    draft_overhead: float = _time("The host's time for each token that a step drafts.")
    handoff_time: float = _time("Disaggregated: the fixed time to hand a request from prefill to decode.")
    handoff_steps: float = setting(
        "Disaggregated, with `clients`: times per token that pass before decode sends the first.", default=0, minimum=0
    )
    handoff_burst_share: float = _share("Disaggregated: part of the `clients` ahead of a request, at low load.", 0)
    dispatch: Dispatcher | None = setting("Its kernels that take many tokens to their experts, if it has any.")
    low_latency_dispatch: Dispatcher | None = setting("Those for few tokens, which send a copy for each expert.")
    overlaps_batches: bool = setting("Whether it can hide dispatch behind a second batch's compute.", default=False)


@dataclass(frozen=True, kw_only=True)
class Software(Block):
    """A training stack or, with `serving`, an inference engine. Start from one in the catalogue."""

    framework: str | None = setting(
        "Whose kernels these figures describe. An export holds a plan to it.",
        choices=("megatron", "deepspeed", "torch", "torchtitan"),
    )
    flash_attention: bool = setting("Whether attention is fused and causal, and stores no scores.", default=True)
    dropout: bool = setting("Whether it applies dropout, and stores the masks.", default=False)
    matmul_efficiency: float = _share("Its matrix multiplications' rate over the device's sustained rate.", 1.0)
    fp8_efficiency: float = _share("What is left of that share below 16 bits, on an H100.", 1.0)
    cast_passes: float = setting("Times that FP8 reads or writes an activation to scale it.", default=0, minimum=0)
    attention_efficiency: float = _share("Fused attention's rate over the sustained rate, on an H100.", 1.0)
    attention_backward: float = setting("Time of fused attention's backward pass over its forward pass.", default=2.5)
    attention_feed: float | None = setting(
        "The rate that a multiprocessor's own memory can feed, if fused attention waits for it.", FLOP_RATE
    )
    elementwise_passes: float = setting(
        "Memory traffic of norms, activations and the optimizer, over the least possible.", default=1
    )
    routing_passes: float = setting("Times that a token is copied on its way to and from an expert.", default=2)
    kernel_overhead: float = setting("Fixed time of each kernel.", TIME, default=0, minimum=0)
    launch_time: float = _time("The host's time to dispatch each operation, beside the device.")
    expert_launch_time: float = _time("What each local expert adds to that, if its matrices are launched on their own.")
    cast_launch_time: float = _time("What a matrix below 16 bits adds to it, for its casts.")
    paired_launch_time: float = _time("What a layer of experts adds under `overlap_experts`, to switch streams.")
    cuda_graphs: bool = setting("Whether it replays CUDA graphs in place of launches.", default=False)
    graphed_experts: bool = setting("Whether those graphs hold the experts too, at fixed shapes.", default=False)
    tensor_overlap: float = _share("Part of sequence-parallel traffic in a scale-up domain that can hide.", 0)
    latent_overlap: bool = setting("Whether it still hides in a model with latent attention.", default=True)
    context_overlap: float = _share("Part of context-parallel traffic that can hide, in layers with no window.", 0)
    expert_overlap: float = _share("Part of the traffic to and from experts that can hide.", 0)
    paired_overlap: float = _share("Part of the rest that can hide under `overlap_experts`; 0 % if it has none.", 0)
    data_overlap: float = _share("Part of the replicas' gradient and weight traffic that can hide.", 0)
    pipeline_overlap: bool = setting("Whether an interleaved stage computes while it sends.", default=False)
    scatter_gather: bool = setting("Whether a tensor group divides what it sends to the next stage.", default=False)
    gradient_bytes: float = setting(
        "All copies of a parameter's gradient.", BYTES, unit_optional=True, default=4, maximum=8
    )
    fp16_gradient_bytes: float | None = setting(
        "The same in FP16, if it differs.", BYTES, unit_optional=True, maximum=8
    )
    fully_shard: bool = setting(
        "Whether it shards as torch's FSDP does, which keeps the shards beside whole copies.", default=False
    )
    frees_gradients: bool = setting("Whether gradients exist only from the backward pass to the update.", default=False)
    foreach_optimizer: bool = setting("Whether its update makes a copy of one of Adam's moments.", default=False)
    offloads_shards: tuple[str, ...] = setting(
        "What goes to the host with the optimizer, where `sharding` divides it.",
        default=(),
        choices=("gradients", "weights"),
    )
    adapter_passes: float = setting(
        "Times that LoRA reads or writes a matrix's input and output.", default=2, minimum=0
    )
    activation_factor: float = setting("Memory that activations take, over their own size.", default=1, minimum=1)
    logit_copies: float = setting(
        "Memory that the loss takes, over that of 16-bit logits: 1 if fused, less if chunked.", default=3, minimum=0
    )
    transformer_engine: bool = setting(
        "Whether its layers hold memory as Transformer Engine's do: with narrow operands, and buffers for gradients.",
        default=False,
    )
    fragmentation: float = setting(
        "What its allocator holds beyond the tensors, over one layer's activations.", SHARE, default=0, minimum=0
    )
    workspace: float = setting("Memory that the runtime takes on a device.", BYTES, default=0, minimum=0)
    schedules: tuple[str, ...] = setting(
        "The pipeline schedules that it can run.", default=("1f1b",), choices=SCHEDULE_NAMES
    )
    dispatchers: tuple[str, ...] = setting(
        "The ways in which it can send tokens to experts.", default=("all_to_all",), choices=DISPATCHERS
    )
    deepep: Dispatcher | None = setting("The costs of that dispatcher.")
    hybridep: Dispatcher | None = setting("The costs of that one.")
    parallel: Parallel | None = setting("The candidates for each decision that a job leaves open.")
    serving: Serving | None = setting("What makes it an inference engine, for `serve` and not for a job.")
    calibration: Calibration | None = setting("The runs that `icdsl calibrate` fitted it to, and the fit's error.")

    def conflicts(self) -> Iterator[Diagnostic]:
        for name in DISPATCHERS[1:]:
            if name in self.dispatchers and not getattr(self, name):
                message = f"`{name}` is among the `dispatchers`, but its costs are not given"
                yield self.diagnostic("dispatchers", "missing-field", message, f"add a `{name}` block")
        if self.graphed_experts and not (self.cuda_graphs or self.serving):
            message = "`graphed_experts` needs `cuda_graphs`"
            yield self.diagnostic("graphed_experts", "unused-field", message, "add `cuda_graphs = true`")
        yield from self.calibration.unused(serving=bool(self.serving)) if self.calibration else ()
        written = self.origin.fields if self.origin else {}
        for name, field in fields_of(Software).items():
            given = name in written or getattr(self, name) != field.default
            if self.serving and given and name not in _SERVING_FIELDS:
                message = f"`{name}` describes training, and this software is a serving engine"
                yield self.diagnostic(name, "unused-field", message, "leave it out")
