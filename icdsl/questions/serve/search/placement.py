"""From a mix to a plan: each replica on its devices.

Any prefill replica may send to any decode replica. So each role is spread evenly over the nodes in use: every leaf then
keeps some KV caches to itself, and uses its uplinks in both directions.
"""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from icdsl.base.arrays import Ints
from icdsl.questions.serve.plan import PlacedReplica, Plan
from icdsl.questions.serve.pools import NodePool, ReplicaFootprint
from icdsl.questions.serve.problem import Problem
from icdsl.questions.serve.search.candidates import PricedReplica
from icdsl.questions.serve.search.formulation import Mix

Item = TypeVar("Item")
Domain = tuple[int, ...]


def placements(problem: Problem, mix: Mix) -> Iterator[Plan]:
    """The likelier first. Keeping replicas under one leaf helps their own traffic, and may hinder the KV transfers."""
    if not any(each.pool.footprint(each.layout).unit == "domain" for each in mix.counts):
        yield _place(problem, mix, aligned=False)
        return
    for aligned in (False, True) if mix.compatible.disaggregated else (True,):
        yield _place(problem, mix, aligned)


def _place(problem: Problem, mix: Mix, aligned: bool) -> Plan:
    leaves = problem.leaves if aligned else np.zeros(len(problem.names), np.int64)
    found = sorted((pair for pool in mix.nodes for pair in _in_pool(pool, mix, leaves)), key=lambda pair: pair[1][0])
    replicas = tuple(_placed(each, tuple(map(problem.names.__getitem__, numbers))) for each, numbers in found)
    return Plan(replicas, problem.router([(each.role, each.concurrency) for each in mix.counts]))


def _placed(each: PricedReplica, names: tuple[str, ...]) -> PlacedReplica:
    return PlacedReplica(
        role=each.role,
        parallel=each.parallel,
        spare_experts=each.layout.spare_experts,
        draft_tokens=each.layout.draft_tokens,
        concurrency=each.concurrency,
        load=each.load or None,
        devices=names,
    )


def _in_pool(pool: NodePool, mix: Mix, leaf_of: Ints) -> Iterator[tuple[PricedReplica, list[int]]]:
    alike: dict[ReplicaFootprint, dict[PricedReplica, int]] = defaultdict(dict)
    for candidate, count in mix.counts.items():
        if candidate.pool is pool:
            alike[pool.footprint(candidate.layout)][candidate] = count
    waiting = {footprint: _spread(counts) for footprint, counts in alike.items()}
    in_node = {size: each for (unit, size), each in waiting.items() if unit == "device"}
    shared, leaves = _spread(mix.nodes[pool]), defaultdict[int, deque[Domain]](deque)
    for domain in pool.domains:
        leaves[leaf_of[domain[0]]].append(domain)

    def on_nodes(footprint: ReplicaFootprint, nodes: list[int]) -> tuple[PricedReplica, list[int]]:
        candidate = next(waiting[footprint])
        return candidate, pool.ranks(candidate.layout, nodes)

    def in_domain(pattern: tuple[int, ...], nodes: Iterator[int]) -> Iterator[tuple[PricedReplica, list[int]]]:
        for size in pattern:
            if size > 1:
                yield on_nodes(ReplicaFootprint("node", size), list(islice(nodes, size)))
                continue
            first = next(nodes)
            for devices in next(shared):
                yield next(in_node[devices]), list(range(first, first + devices))
                first += devices

    # Replicas of several domains come first, so that they straddle the fewest leaves.
    for footprint in sorted((each for each in alike if each.unit == "domain"), reverse=True):
        for taken in islice(_groups(leaves.values(), footprint.size), sum(alike[footprint].values())):
            yield on_nodes(footprint, list(chain(*taken)))
    for pattern, domain in zip(_spread(mix.domains[pool]), chain(*leaves.values()), strict=False):
        yield from in_domain(pattern, iter(domain))


def _groups(leaves: Collection[deque[Item]], size: int) -> Iterator[list[Item]]:
    """Takes groups of this size out of the leaves: first those that lie in one.

    >>> list(_groups([deque("abc"), deque("def")], 2))
    [['a', 'b'], ['d', 'e'], ['c', 'f']]
    """
    for leaf in leaves:
        while len(leaf) >= size:
            yield [leaf.popleft() for _ in range(size)]
    rest = (leaf.popleft() for leaf in leaves for _ in range(len(leaf)))
    while group := list(islice(rest, size)):
        yield group


def _spread(counts: Mapping[Item, int]) -> Iterator[Item]:
    """Each item so many times, with the copies of each as evenly spaced as can be.

    >>> "".join(_spread({"p": 2, "d": 4}))
    'dpddpd'
    """
    places = np.concatenate([np.zeros(0), *((np.arange(count) + 0.5) / count for count in counts.values())])
    items = [item for item, count in counts.items() for _ in range(count)]
    return map(items.__getitem__, np.argsort(places, kind="stable").tolist())
