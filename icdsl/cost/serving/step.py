"""The time of one step of a batch, in which some requests decode a token each and others prefill a chunk."""

from typing import TYPE_CHECKING

import numpy as np

from icdsl.cost.serving.memory import cached_values, part, shapes, weight_width
from icdsl.cost.serving.service import WIDTHS, Layout, Service, stages
from icdsl.cost.split import Floats
from icdsl.graphs.model import VALUE_BYTES

if TYPE_CHECKING:
    from icdsl.cost.serving.links import Links


def step(service: Service, layout: Layout, links: "Links", decodes: Floats, prefills: Floats) -> dict[str, Floats]:
    """Seconds [stage, batch] by cause."""
    distinct, counts = stages(service.model, layout.pipeline)
    kernels, tokens, tensor = service.kernels, decodes + prefills, layout.tensor
    terms = {
        name: np.zeros((len(distinct), len(tokens)))
        for name in ("weights", "arithmetic", "cache", "collectives", "overhead")
    }
    rate = (kernels.fp8_rate or kernels.rate) * service.software.matmul_efficiency
    for index, operator in enumerate(distinct):
        size = sum(a * b for a, b in shapes(operator, service.model, tensor))
        read, used = size + 0 * tokens, size * (decodes if operator.kind == "head" else tokens)
        if experts := operator.experts:
            one = sum(a * b for a, b in (part(m, tensor) for m in experts.matrices))
            read = read + one * experts.count * (1 - (1 - experts.top_k / experts.count) ** tokens)
            used = used + one * experts.top_k * tokens * service.imbalance.get(layout.expert, 1)
        terms["weights"][index] = read * weight_width(operator, service) / service.read_bandwidth
        terms["arithmetic"][index] = 2 * used / rate
        terms["overhead"][index] = 7 * service.software.kernel_overhead
        if scores := operator.scores:
            keys = decodes * scores.reach(round(service.prompt + service.output / 2))
            terms["cache"][index] = (
                keys * cached_values(service.model, tensor) * WIDTHS[service.cache_precision] / service.read_bandwidth
            )
            terms["arithmetic"][index] += (
                2
                * prefills
                * scores.heads
                / tensor
                * scores.causal_reach(round(service.prompt))
                * (scores.key_dim + scores.value_dim)
                / kernels.rate
                / 0.7
            )
        if links.all_reduce and operator.kind != "head":
            terms["collectives"][index] = links.all_reduce.price(VALUE_BYTES * operator.hidden * tokens)
    return {name: counts @ seconds for name, seconds in terms.items()}
