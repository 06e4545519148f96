"""What a plan sends between scale-up domains in each second of serving, for a simulation of a shared fabric."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from icdsl.collectives import Network, RoutedTraffic
from icdsl.cost.serving.links import links_of
from icdsl.model.transformer import blocks
from icdsl.questions.serve.measure import alike_replicas
from icdsl.questions.serve.plan import Plan
from icdsl.questions.serve.problem import Problem
from icdsl.questions.serve.space import layout_of
from icdsl.questions.serve.traffic.activations import TRAFFIC, legs
from icdsl.questions.serve.traffic.kv_cache import Endpoint, Request, pieces

#: Past this many pairs of ranks, each sender reaches only every so-manyth receiver.
_MOST_PAIRS = 2**14


class Stream(NamedTuple):
    """So many operations of this size in a second."""

    name: str
    traffic: RoutedTraffic
    size: float
    per_second: float


def streams(problem: Problem, plan: Plan, rate: float, network: Network) -> list[Stream]:
    """Of a measured plan, which has each replica's `share`, at so many requests a second on the problem's cluster."""
    return [*_activations(problem, plan, rate, network), *_kv_caches(problem, plan, rate, network)]


def _activations(problem: Problem, plan: Plan, rate: float, network: Network) -> Iterator[Stream]:
    demand, service = problem.demand, problem.service
    operators = [operator for block in blocks(problem.model).stack for operator in block]
    for members, devices, _ in alike_replicas(problem, plan):
        if not np.ptp(network.topology.device_domain[devices[0]]):
            continue
        layout, role = layout_of(members[0]), members[0].role
        drafted = (1 + layout.draft_tokens) / service.tokens_per_step(layout)
        tokens = demand.prompt * (1 - demand.cached) * (role != "decode")
        tokens += demand.output * drafted * (role != "prefill")
        full_steps = (members[0].share or 0) * rate * tokens / layout.data / service.engine.batch_tokens
        in_a_step = {
            "all_reduce": sum(bool(each.sums or each.experts) for each in operators) / layout.pipeline,
            "experts": sum(bool(each.experts) for each in operators) / layout.pipeline,
            "onward": 1,
        }
        links = links_of(network, devices, layout, service)
        for field, name in TRAFFIC.items():
            for traffic, size in legs(problem, layout, links, field):
                yield Stream(name, traffic, size, full_steps * in_a_step[field])


def _kv_caches(problem: Problem, plan: Plan, rate: float, network: Network) -> Iterator[Stream]:
    """Routers choose a request's two replicas independently, so each pair has the product of their shares."""
    if plan.replicas[0].role == "both":
        return
    request = Request(problem.model, problem.service.cache_precision, problem.demand.prompt)
    ranks: dict[str, list[Endpoint]] = {"prefill": [], "decode": []}
    for members, devices, _ in alike_replicas(problem, plan):
        for each, own in zip(members, devices, strict=True):
            ranks[each.role] += Endpoint(layout_of(each), own, each.share or 0).ranks()
    senders, receivers = ranks.values()
    stride = -(-len(senders) * len(receivers) // _MOST_PAIRS)
    flows = [
        (ours.devices[source], theirs.devices[target], stride * ours.rate * theirs.rate * share)
        for (i, ours), (j, theirs) in product(enumerate(senders), enumerate(receivers))
        if (i - j) % stride == 0
        for source, target, share in pieces(request, ours.layout, theirs.layout)
    ]
    traffic = network.sends(*map(np.array, zip(*flows, strict=True)))
    yield Stream("KV cache", traffic, problem.request_cache, rate)
