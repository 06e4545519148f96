"""Which replica gets a request, by the policies that vLLM's and SGLang's routers share, and which of its ranks."""

from typing import Any

from icdsl.base.jit import compiled
from icdsl.sim.requests.state import DECODE, NONE, State, entry_of


@compiled
def route(s: State, which: int, request: Any) -> int:
    """The replica: one that prefills or, if `which` is 1, one that only decodes."""
    router = s.routers[which]
    chosen = router.first + router.turn % router.count
    router.turn += 1
    return int(_cache_aware(s, which, request, chosen) if router.cache_aware else chosen)


@compiled
def count(s: State, request: Any, change: int) -> None:
    """Changes the load of each replica at which the router now counts this request."""
    own = s.ranks[request.rank].replica
    if s.replicas[own].role == DECODE:
        s.replicas[own].load += change
        s.replicas[s.ranks[request.sender].replica].load += change * s.totals[0].counts_late
    elif not s.totals[0].counts_late:
        s.replicas[own].load += change
        if request.target != NONE:
            s.replicas[request.target].load += change


@compiled
def least_loaded_rank(s: State, number: int) -> int:
    """An engine gives a request to the rank that has the fewest."""
    replica = s.replicas[number]
    rank = replica.first_rank
    for other in range(rank + 1, rank + replica.ranks):
        if s.ranks[other].load < s.ranks[rank].load:
            rank = other
    return int(rank)


@compiled
def _cache_aware(s: State, which: int, request: Any, chosen: int) -> int:
    """The router knows where it sent each prefix, and not what a replica has evicted since."""
    router, most = s.routers[which], 0
    for other in range(router.first, router.first + router.count):
        most = max(most, s.replicas[other].load)
        if s.replicas[other].load < s.replicas[chosen].load:
            chosen = other
    least, matched = s.replicas[chosen].load, 0
    while matched < request.blocks and s.heads[which, s.blocks[request.first_block + matched]]:
        matched += 1
    balanced = most - least <= router.balance_abs or most <= least * router.balance_rel
    if balanced and matched * s.totals[0].block_tokens > router.cache_threshold * request.prompt:
        at, chosen = s.heads[which, s.blocks[request.first_block + matched - 1]], NONE
        while at:
            owner = s.entries[at].owner
            if chosen == NONE or s.replicas[owner].load < s.replicas[chosen].load:
                chosen = owner
            at = s.entries[at].next
    for position in range(request.first_block, request.first_block + request.blocks):
        entry_of(s, which, s.blocks[position], chosen)
    return chosen
