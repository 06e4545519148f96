"""From a mix to a plan: each replica on its devices.

Any prefill replica may send to any decode replica. So each role is spread evenly over the nodes in use: every leaf then
keeps some caches to itself, and uses its uplinks in both directions.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TypeVar

from icdsl.questions.serve.candidates import Candidate
from icdsl.questions.serve.formulation import Mix
from icdsl.questions.serve.plan import Placed, Plan
from icdsl.questions.serve.pools import Footprint, Pool
from icdsl.questions.serve.problem import Problem

Item = TypeVar("Item")


def place(problem: Problem, mix: Mix) -> Plan:
    found = sorted((pair for pool in mix.nodes for pair in _in_pool(pool, mix)), key=lambda pair: pair[1])
    return tuple(
        Placed(each.role, each.layout, each.concurrency, tuple(problem.names[n] for n in numbers), each.load or None)
        for each, numbers in found
    )


def _in_pool(pool: Pool, mix: Mix) -> Iterator[tuple[Candidate, list[int]]]:
    alike: dict[Footprint, dict[Candidate, int]] = defaultdict(dict)
    for candidate, count in mix.counts.items():
        if candidate.pool is pool:
            alike[pool.footprint(candidate.layout)][candidate] = count
    waiting = {footprint: _spread(counts) for footprint, counts in alike.items()}
    shared, domains = _spread(mix.nodes[pool]), iter(pool.domains)

    def on_nodes(footprint: Footprint, nodes: list[int]) -> tuple[Candidate, list[int]]:
        candidate = next(waiting[footprint])
        return candidate, pool.ranks(candidate.layout, nodes)

    def in_domain(pattern: tuple[int, ...], nodes: Iterator[int]) -> Iterator[tuple[Candidate, list[int]]]:
        for size in pattern:
            if size > 1:
                yield on_nodes(Footprint("node", size), list(islice(nodes, size)))
                continue
            first = next(nodes)
            for devices in next(shared):
                yield next(waiting[Footprint("device", devices)]), list(range(first, first + devices))
                first += devices

    # Replicas of several domains come first, so that they straddle the fewest leaves.
    for footprint in sorted((each for each in alike if each.unit == "domain"), reverse=True):
        for _ in range(sum(alike[footprint].values())):
            yield on_nodes(footprint, [node for domain in islice(domains, footprint.size) for node in domain])
    for pattern in _spread(mix.domains[pool]):
        yield from in_domain(pattern, iter(next(domains)))


def _spread(counts: Mapping[Item, int]) -> Iterator[Item]:
    """Each item so many times, with the copies of each as evenly spaced as can be.

    >>> "".join(_spread({"p": 2, "d": 4}))
    'dpddpd'
    """
    places = [((copy + 0.5) / count, item) for item, count in counts.items() for copy in range(count)]
    return (item for _, item in sorted(places, key=lambda pair: pair[0]))
