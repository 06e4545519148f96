"""The time of one step, in which some requests decode a token each and others prefill a chunk of their prompts.

A kernel reads and computes at once, but not perfectly: it takes the root of the sum of the two times' squares. Its
activations, its fixed time and the collectives come on top. Arrays have an element for each batch.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from icdsl.base.arrays import Floats, Ints
from icdsl.cost.kernels import TILE
from icdsl.cost.serving.memory import inner_width
from icdsl.cost.serving.service import Layout, Service, stages
from icdsl.cost.serving.weights import Stored
from icdsl.cost.training.compute import ELEMENTWISE_KERNELS
from icdsl.model.operator import STREAM_PASSES, VALUE_BYTES, Experts, Mixer, Positions
from icdsl.readers.models.checkpoint import WIDTHS, Format
from icdsl.readers.models.transformer import Transformer

if TYPE_CHECKING:
    from icdsl.cost.serving.links import Links

#: "arithmetic" is what computing adds to the reading of weights and the KV cache.
CAUSES = ("weights", "cache", "arithmetic", "activations", "collectives", "dispatch", "kernels", "drafts", "host")
#: The rows in a tile of a kernel that widens its weights, as Marlin does. Such kernels are made for small batches.
WIDENING_TILE = 16
#: The rate of experts with weight-only kernels over that of experts in 16 bits. In aiconfigurator's measurements of 128
#: experts on an H200, MXFP4 reaches 413 TFLOP/s with its padding, and BF16 648.
WEIGHT_ONLY_EXPERTS = 0.64
#: Choosing experts, sorting tokens by expert, the experts' activation, and the weighted sum of their outputs.
ROUTING_KERNELS = 4
#: The host works beside the device. Their times join as this norm: equal ones take a fifth longer than either.
HOST_NORM = 4
#: The fewest tokens that a step divides into two overlapped batches, as in vLLM.
_FEWEST_PAIRED = 32

Terms = Iterator[tuple[str, Floats | float]]


class Batch(NamedTuple):
    """One step of one tensor group: the requests that decode, and the tokens of the prompts' chunks.

    Under data-parallel attention all ranks step together, and this is the batch of the busiest. A request counts once
    in `decodes`, however many tokens the layout drafts for it. It gains `Service.tokens_per_step` on average.
    """

    decodes: Floats
    prefills: Floats
    #: Where in their sequences each lie.
    decode_context: Positions
    prefill_context: Positions
    #: The mean rank's tokens over this one's: 1 if all are as busy, and 1 / `data` if the others are idle.
    fill: Floats | float = 1


def step(service: Service, layout: Layout, links: "Links", batch: Batch) -> dict[str, Floats]:
    """Seconds [stage, batch] by cause, with the drafting and verifying of `layout.draft_tokens`. A pure function."""
    engine, drafts, decodes = service.engine, layout.draft_tokens, batch.decodes
    operators = stages(service.model, service.stored, layout.pipeline)
    device = _DeviceWork(service, layout, batch, 1 + drafts)
    times = device.forward(links, service.model, *operators)
    if links.overlaps:
        half = _DeviceWork(
            service, layout, batch._replace(decodes=decodes / 2, prefills=batch.prefills / 2), 1 + drafts
        )
        paired = {cause: 2 * each for cause, each in half.forward(links, service.model, *operators).items()}
        paired["dispatch"] = _outlasting(sum(paired.values()) - paired["dispatch"], paired["dispatch"])
        gains = (sum(paired.values()) < sum(times.values())) & (device.tokens >= _FEWEST_PAIRED)
        times = {cause: np.where(gains, paired[cause], times[cause]) for cause in CAUSES}
    if drafts:
        # The first pass takes in all of the step's tokens, and each further one a token of each request.
        further = _DeviceWork(service, layout, batch._replace(prefills=0 * batch.prefills), 1)
        for work, passes in ((device, 1), (further, (drafts - 1) * (decodes > 0))):
            drafting = work.forward(links, service.draft_model or service.model, *service.drafter)
            times["drafts"] += passes * sum(drafting.values())
        times["drafts"] += engine.draft_overhead * drafts * (decodes > 0)

    # A step of decodes alone is replayed as one graph, and needs no launches.
    launches = device.kernels(*operators) * engine.launch_time * (batch.prefills > 0)
    times["host"] += _outlasting(sum(times.values()), launches)
    times["host"] += engine.step_overhead + engine.rank_overhead * (layout.data > 1)
    times["host"][-1] += engine.token_overhead * decodes * (1 + drafts)
    times["host"][-1] += _outlasting(sum(each[-1] for each in times.values()), engine.delivery_time * decodes)
    return times


def experts_read(experts: Experts, groups: int, tokens: Floats, imbalance: float = 1) -> Floats:
    """How many experts the busiest of `groups` must read, if so many tokens choose independently.

    >>> experts_read(Experts(8, 2, ()), 1, np.array([1, 2, 100])).round(2).tolist()
    [2.0, 3.5, 8.0]
    """
    held = experts.count / groups
    touched = 1 - (1 - min(1, imbalance * experts.top_k / experts.count)) ** tokens
    return np.minimum(held * touched + _deviations(groups) * np.sqrt(held * touched * (1 - touched)), held)


def _deviations(count: int) -> float:
    """Blom's estimate of how many deviations the largest of so many like values lies above their mean."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


class _DeviceWork:
    """What one device does for each batch, with `width` tokens of each request that decodes."""

    def __init__(self, service: Service, layout: Layout, batch: Batch, width: int) -> None:
        self.service, self.layout, self.batch, self.decoded = service, layout, batch, width * batch.decodes
        self.tokens = self.decoded + batch.prefills
        # With no `loads`, only prompts favour some experts: the tokens of one text choose alike.
        skew = 0 if service.imbalance else service.engine.expert_imbalance * math.log2(layout.expert)
        self.routed = self.tokens + skew * batch.prefills

    def forward(
        self, links: "Links", model: Transformer, distinct: tuple[Stored, ...], counts: Ints
    ) -> dict[str, Floats]:
        """Seconds [stage, batch] by cause, of one pass through `counts` [stage, operator] of the `distinct`."""
        service, layout = self.service, self.layout
        each = np.zeros((len(CAUSES), len(distinct), len(self.tokens)))
        for index, operator in enumerate(distinct):
            for cause, seconds in self._terms(operator):
                each[CAUSES.index(cause), index] += seconds
        # Unlike `@`, this starts no threads, which on a busy machine wait for one another longer than they work.
        times = dict(zip(CAUSES, np.einsum("so,cob->csb", counts.astype(float), each), strict=True))

        stream = VALUE_BYTES * model.hidden * self.tokens
        reduction = _all_reduce(stream, service, layout, links)
        sums = counts @ [each.operator.sums or bool(each.operator.experts) for each in distinct]
        times["collectives"] += np.outer(sums, reduction)
        if links.onward:
            # Each device sends its part of the stream, and the next stage gathers them: half of an all-reduce.
            sent = links.onward.price(links.slowness.onward * model.streams * stream / layout.tensor)
            times["collectives"][:-1] += sent + model.streams * reduction / 2
        times["collectives"][-1] += _all_reduce(VALUE_BYTES * model.vocab * self.decoded, service, layout, links) / 2
        if links.experts:
            # The busiest sender, or the busiest receiver.
            most = np.maximum(self.tokens, self.routed * self.batch.fill * layout.dispatches)
            own = links.slowness.experts * most / layout.tensor
            fastest = np.min([way.price(own) for way in links.experts], axis=0)
            times["dispatch"] += np.outer(counts @ [bool(each.operator.experts) for each in distinct], fastest)
        overhead = service.software.kernel_overhead * service.kernel_slowness
        times["kernels"] += self.kernels(distinct, counts) * overhead
        return times

    def kernels(self, distinct: tuple[Stored, ...], counts: Ints) -> Floats:
        """[stage, 1]."""
        return np.asarray(counts @ [self._kernels(each) for each in distinct])[:, None]

    def _terms(self, stored: Stored) -> Terms:
        service, software, operator = self.service, self.service.software, stored.operator
        rows, values = self.decoded if operator.samples else self.tokens, 0.0
        for part in stored.parts(self.layout.tensor):
            # Half of the multiprocessors idle through the last wave of tiles.
            idle = service.kernels.multiprocessors / 2 * TILE * np.minimum(rows, TILE)
            padded = rows + self._padding(part.format)
            computing = 2 * part.inputs * (part.outputs * padded + idle) / self._rate(part.format)
            yield from self._kernel("weights", part.size, computing)
            values += (1 + software.cast_passes * self._casts(part.format)) * part.inputs + part.outputs
        values += software.elementwise_passes * (STREAM_PASSES * operator.stream + inner_width(operator, self.layout))
        yield "activations", VALUE_BYTES * values * rows / service.kernels.bandwidth
        if operator.experts:
            yield from self._experts(operator.experts, stored)
        if operator.mixer:
            yield from self._mixing(operator.mixer)

    def _kernels(self, stored: Stored) -> int:
        """A matrix multiplication in a narrow precision comes with a kernel that scales its inputs."""
        experts, mixer = stored.operator.experts, stored.operator.mixer
        others = ELEMENTWISE_KERNELS + ROUTING_KERNELS * bool(experts) + (mixer.extra_kernels if mixer else 0)
        formats = stored.own + stored.routed
        return sum(1 + self._casts(each) + self.service.converts_scales(each) for each in formats) + others

    def _experts(self, experts: Experts, stored: Stored) -> Terms:
        service, groups, engine = self.service, self.layout.expert, self.service.engine
        imbalance = service.imbalance(groups, self.layout.spare_experts) if service.imbalance and groups > 1 else 1
        tokens = self.tokens * self.layout.data * self.batch.fill
        slots = replace(experts, count=experts.count + self.layout.spare_experts)
        read = experts_read(slots, groups, np.maximum(0, 1 + (tokens - 1) * engine.expert_diversity), imbalance)
        visits = self.routed * self.layout.data * self.batch.fill * experts.top_k / groups * imbalance
        parts = stored.expert_parts(self.layout.expert_tensor)
        each_row = sum(2 * part.inputs * part.outputs / self._rate(part.format) for part in parts)
        weight_only = parts[0].format.width < 2 and not self._casts(parts[0].format)
        efficiency = engine.expert_efficiency * (WEIGHT_ONLY_EXPERTS if weight_only else 1)
        computing = each_row / efficiency * (visits + read * self._padding(parts[0].format))
        yield from self._kernel("weights", read * sum(part.size for part in parts), computing)
        copied = service.software.routing_passes * 2 * VALUE_BYTES * experts.hidden * visits
        yield "activations", copied / service.kernels.bandwidth

    def _mixing(self, mixer: Mixer) -> Terms:
        service, batch, tensor = self.service, self.batch, self.layout.tensor
        rate = service.kernels.rate * service.software.attention_efficiency / service.device.attention_slowness
        read = batch.decodes * mixer.decode_bytes(batch.decode_context, tensor, WIDTHS[service.cache_precision])
        yield from self._kernel("cache", read, self.decoded * mixer.decode_flops(batch.decode_context, tensor) / rate)
        yield "arithmetic", batch.prefills * mixer.prefill_flops(batch.prefill_context, tensor) / rate
        if moved := mixer.prefill_bytes(batch.prefill_context, tensor):
            yield "activations", batch.prefills * moved / service.kernels.bandwidth

    def _kernel(self, cause: str, read: Floats | float, computing: Floats) -> Terms:
        reading = read / self.service.read_bandwidth(cause)
        yield cause, reading
        yield "arithmetic", np.sqrt(reading**2 + computing**2) - reading

    def _casts(self, format: Format) -> bool:
        return bool(self.service.narrow_rate(format))

    def _padding(self, format: Format) -> float:
        """On average, half of the last tile of a matrix multiplication's rows."""
        widens = format.width < 2 and (format.activations != format.precision or not self._casts(format))
        return (WIDENING_TILE if widens else TILE) / 2

    def _rate(self, format: Format) -> float:
        service = self.service
        return (service.narrow_rate(format) or service.kernels.rate) * service.software.matmul_efficiency


def _all_reduce(size: Floats, service: Service, layout: Layout, links: "Links") -> Floats:
    """The faster of the library's and the engine's own, which scatters and gathers in one kernel."""
    if not links.all_reduce:
        return np.zeros_like(size)
    library, latency = links.all_reduce.price(links.slowness.all_reduce * size), service.engine.reduce_latency
    if not links.direct or latency is None:
        return library
    passes = 2 * links.direct.price(size * (1 - 1 / layout.tensor))
    return np.minimum(library, latency * service.kernel_slowness + passes)


def _outlasting(device: Floats | float, host: Floats) -> Floats:
    """What the host's work adds to the device's."""
    return np.asarray((device**HOST_NORM + host**HOST_NORM) ** (1 / HOST_NORM) - device)
