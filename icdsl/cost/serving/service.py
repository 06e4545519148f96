"""What every cost of serving depends on, beside the split and the concurrency."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise

import numpy as np

from icdsl.base.arrays import Ints
from icdsl.base.diagnostics import Diagnostic
from icdsl.cost.kernels import Kernels, sustained, with_stand_ins
from icdsl.cost.serving.weights import Stored, stored_layers
from icdsl.model.transformer import blocks
from icdsl.readers.models.checkpoint import WIDTHS, Checkpoint, Format
from icdsl.readers.models.transformer import Transformer
from icdsl.spec import Device, Software
from icdsl.spec.schema import Block
from icdsl.spec.software import Serving

#: The chance that a token from a model's own multi-token prediction layer is kept, if those before it were. It is
#: fitted to DeepSeek-R1's published runs, whose prompts are random tokens.
OWN_ACCEPTANCE = 0.69


@dataclass(frozen=True)
class Layout:
    """A replica has `pipeline` stages, each of `data` tensor groups that attend to requests of their own.

    A stage's experts and their `spare_experts` copies lie in `expert` groups, each divided over the rest.
    """

    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    data: int = 1
    spare_experts: int = 0
    draft_tokens: int = 0

    @property
    def stage_devices(self) -> int:
        return self.tensor * self.data

    @property
    def devices(self) -> int:
        return self.stage_devices * self.pipeline

    @property
    def expert_tensor(self) -> int:
        return self.stage_devices // self.expert

    @property
    def dispatches(self) -> bool:
        """Whether tokens go only to the devices that hold their experts. If not, every device needs all tokens."""
        return self.data > 1 and self.expert_tensor == 1


@dataclass(frozen=True, kw_only=True)
class Service:
    """A model and its requests, on one type of device under one engine."""

    model: Transformer
    device: Device
    software: Software
    precision: str
    cache_precision: str
    #: What the model's files describe. Another `precision` than its own replaces it.
    checkpoint: Checkpoint | None = None
    #: Mean tokens of a request.
    prompt: float
    output: float
    #: The share of a prompt that is cached.
    cached: float = 0
    #: From `expert` and `spare_experts`, the busiest device's load over the mean. With none, that is 1.
    imbalance: Callable[[int, int], float] | None = None
    #: With none, the model's own multi-token prediction layer drafts.
    draft_model: Transformer | None = None
    acceptance: float = OWN_ACCEPTANCE

    @property
    def prefilled(self) -> float:
        """The tokens of a prompt that are not cached. Its last is always computed."""
        return max(1, self.prompt * (1 - self.cached))

    @property
    def receiving_time(self) -> float:
        """What the host does for a request before its prefill can begin."""
        return self.engine.request_overhead + self.engine.tokenize_time * self.prompt

    def tokens_per_step(self, layout: Layout) -> float:
        """What a request gains in a step, on average: the drafts up to the first that is refused, and one more."""
        return sum(self.acceptance**kept for kept in range(layout.draft_tokens + 1))

    @cached_property
    def drafter(self) -> tuple[tuple[Stored, ...], Ints]:
        """As `stages` gives them, the operators that draft one token."""
        if self.draft_model:
            return stages(self.draft_model, Checkpoint.plain(self.precision), 1)
        *own, _ = stored_layers(replace(self.model, mtp_layers=1), self.stored)[-1]
        return tuple(own), np.ones((1, len(own)), np.int64)

    @property
    def engine(self) -> Serving:
        assert self.software.serving
        return self.software.serving

    @cached_property
    def stored(self) -> Checkpoint:
        return as_stored(self.checkpoint, self.precision)

    @cached_property
    def kernels(self) -> Kernels:
        """In 16 bits."""
        device = self._measured
        assert device.peak and device.memory_bandwidth and device.multiprocessors
        peak = device.peak
        wide = self.precision if WIDTHS[self.precision] == 2 else "bf16" if peak.bf16 else "fp16"
        rate = sustained(device, self.software, wide)
        assert rate and device.memory_efficiency
        bandwidth = device.memory_efficiency * device.memory_bandwidth
        return Kernels(self.software, rate, None, peak.fp32 or rate, bandwidth, device.multiprocessors)

    def narrow_rate(self, format: Format) -> float | None:
        """The sustained rate below 16 bits. With none, a weight-only kernel widens the weights as it reads them."""
        peak, scaling = self.device.peak, format.block_format
        assert peak
        if not format.activations or (format.microscaled and not peak.fp4):
            return None
        if scaling and scaling not in self.device.block_formats:
            return None
        rate = sustained(self._measured, self.software, format.activations)
        return rate and rate * (self.engine.block_efficiency if self.converts_scales(format) else 1)

    def converts_scales(self, format: Format) -> bool:
        """Matrix units that have FP4 are built for scales that are powers of two. FP8 with a 32-bit scale for each
        square block, as DeepSeek's, then takes one more kernel, and is multiplied more slowly."""
        assert self.device.peak
        return bool(self.device.peak.fp4) and format.activations == "fp8" and min(format.block) > 1

    @cached_property
    def _measured(self) -> Device:
        return with_stand_ins(self.device)[0]

    @property
    def read_efficiency(self) -> float:
        assert self.device.memory_bandwidth
        return self.device.read_efficiency or self.kernels.bandwidth / self.device.memory_bandwidth

    @property
    def kernel_slowness(self) -> float:
        return self.device.graph_slowness or self.device.kernel_slowness

    def read_bandwidth(self, of: str) -> float:
        """For "weights", which many short kernels read, or the KV "cache", which one long kernel reads."""
        assert self.device.memory_bandwidth
        share = self.engine.cache_efficiency if of == "cache" else None
        return (share or self.read_efficiency) * self.device.memory_bandwidth

    @property
    def assumptions(self) -> tuple[str, ...]:
        name, (_, found) = self.device.name, with_stand_ins(self.device)
        formats = dict.fromkeys(chain(*(each.own + each.routed for each in stages(self.model, self.stored, 1)[0])))
        for format in (each for each in formats if each.width < 2 and not self.narrow_rate(each)):
            why = f"`{name}` has no matrix units for them" if format.activations else "their kernels are weight-only"
            found.append(f"{format.precision} weights are stored so, and multiplied in 16 bits: {why}")
        return tuple(found)


def as_stored(checkpoint: Checkpoint | None, precision: str) -> Checkpoint:
    return checkpoint if checkpoint and checkpoint.precision == precision else Checkpoint.plain(precision)


def stage_layers(layers: int, pipeline: int) -> tuple[int, ...]:
    """Layers on each stage. As in vLLM, those left over go to the stages just before the last, which has the head."""
    each, rest = divmod(layers, pipeline)
    return tuple(each + (pipeline - 1 - rest <= stage < pipeline - 1) for stage in range(pipeline))


@lru_cache(maxsize=256)
def stages(model: Transformer, checkpoint: Checkpoint, pipeline: int) -> tuple[tuple[Stored, ...], Ints]:
    """The model's distinct operators, and [stage, operator] how many of each a stage runs."""
    prologue, *stack, epilogue = stored_layers(model, checkpoint)
    spans = pairwise(accumulate(stage_layers(model.layers, pipeline), initial=0))
    held = [Counter(chain(*stack[start:end])) for start, end in spans]
    held[0].update(prologue)
    held[-1].update(epilogue)
    distinct = tuple(dict.fromkeys(chain(prologue, *stack, epilogue)))
    return distinct, np.array([[stage[each] for each in distinct] for stage in held], np.int64)


def cut_blocks(model: Transformer, checkpoint: Checkpoint, layout: Layout) -> list[tuple[str, str]]:
    """Each degree that cuts weights which share a scale, and how, as words that follow the split."""
    distinct, _ = stages(model, checkpoint, 1)
    return [cut for each in distinct for cut in each.cuts(layout.tensor, layout.expert_tensor)]


def layout_violation(model: Transformer, layout: Layout) -> tuple[str, str] | None:
    """The decision that an engine would refuse, and why, as words that follow its value."""
    expert, slots = layout.expert, model.experts + layout.spare_experts
    if not model.experts and (decision := "expert" if expert > 1 else "data" * (layout.data > 1)):
        return decision, "needs a model with experts"
    for rule in blocks(model).divisors:
        degree, decision = getattr(layout, rule.degree) or 1, rule.degree.removeprefix("expert_")
        number = slots if rule.degree == "expert" else rule.number
        if number % degree and rule.serving != "multiple":
            return decision, f"does not divide {rule.what}"
        if number % degree and degree % number:
            return decision, f"neither divides {rule.what} nor is a multiple of them"
    if layout.pipeline > model.layers:
        return "pipeline", f"is more than the model's {model.layers} layers"
    if layout.pipeline > 1 and layout.draft_tokens:
        return "pipeline", "does not go with drafted tokens"
    if layout.stage_devices % expert:
        return "expert", f"does not divide `tensor = {layout.tensor}`" + f" x `data = {layout.data}`" * (
            layout.data > 1
        )
    return None


def validate_engine(owner: Block, software: Software) -> Iterator[Diagnostic]:
    """`owner` is the block whose `software` this is."""
    if not software.serving:
        message = f"`{software.name or 'software'}` is a training stack, and cannot serve"
        yield owner.diagnostic(
            "software", "wrong-software", message, "use or extend std.vllm, std.sglang or std.trtllm"
        )


def validate_device(owner: Block, device: Device, precision: str) -> Iterator[Diagnostic]:
    """`owner` is the block whose `precision` this is."""
    fields = ("memory", "memory_bandwidth", "peak")
    if absent := " and ".join(f"`{name}`" for name in fields if getattr(device, name) is None):
        yield device.diagnostic(None, "missing-field", f"a device that serves needs {absent}", f"add {absent}")
        return
    has = [name for name in ("bf16", "fp16") if getattr(device.peak, name)]
    if not has or (WIDTHS[precision] == 2 and precision not in has):
        message = f"`{device.name}` has no {precision if has else '16-bit'} rate"
        remedy = f'use "{has[0]}", or add it to its `peak`' if has else "add `bf16` or `fp16` to its `peak`"
        yield owner.diagnostic("precision", "unsupported-precision", message, remedy)
