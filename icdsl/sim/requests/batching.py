"""A replica's scheduler: continuous batching with chunked prefill, first come first served, as in vLLM.

Every running request decodes in each step, and prompts fill it up to `batch_tokens`; or, as in SGLang, prompts have
steps of their own, which go first. A request is admitted when its whole prompt fits the KV cache. When the cache runs
out, the newest is preempted, and later prefilled again. Steps that only decode are alike until a request ends or
arrives, so a run of them is one event.
"""

import math
from typing import Any

from icdsl.base.arrays import Floats
from icdsl.base.jit import compiled
from icdsl.sim.requests import kv_cache
from icdsl.sim.requests.router import count
from icdsl.sim.requests.state import DECODE, LEAVES_PREFILL, NONE, PREFILL, REACHES_DECODE, State, schedule

#: The most steps in a run, all of which are priced at the context of its middle.
MOST_STEPS = 64
#: Tokens: sums of a fractional pace fall short of a whole output by less.
_ROUNDING = 1e-6


@compiled
def begin_steps(s: State, number: int, now: float) -> None:
    """Chooses each rank's batch. The slowest rank sets the time."""
    replica = s.replicas[number]
    steps, tokens, slowest, shared, busiest, drain = float(MOST_STEPS), 0.0, 0.0, 0.0, 0.0, 0.0
    prefilled = 0.0
    for at in range(replica.first_rank, replica.first_rank + replica.ranks):
        rank = s.ranks[at]
        _preempt(s, replica, rank)
        decodes, context, prefills, position, slot = 0, 0.0, 0.0, 0.0, 0
        while slot < rank.running or _admit(s, replica, at, prefills < replica.batch_tokens, now):
            request = s.requests[s.running[rank.slots + slot]]
            slot += 1
            if request.todo:
                request.chunk = min(request.todo, replica.batch_tokens - prefills)
                prefills += request.chunk
                position += request.chunk * (request.prompt + request.made - request.todo + request.chunk / 2)
                steps = 1.0
            else:
                decodes += 1
                context += request.prompt + request.made
                if request.output - request.made < steps * request.pace:
                    steps = max(1.0, math.ceil((request.output - request.made) / request.pace - _ROUNDING))
        kv_cache.evict(s, rank, replica.capacity)
        if not rank.running:
            continue
        rank.paused = prefills > 0 and not replica.mixes_prefill
        if rank.paused:
            decodes = 0
        if decodes and replica.capacity - rank.used < steps * decodes * replica.lookahead:
            steps = max(1.0, (replica.capacity - rank.used) // (decodes * replica.lookahead))
        row, column = _locate(s.decodes, float(decodes)), _locate(s.prefills, prefills)
        middle = context / max(decodes, 1) + (steps - 1) / 2 * replica.gain
        seconds = _between(s.seconds, replica.table, row, column)
        seconds += _between(s.decode_context, replica.table, row, _locate(s.contexts, middle))
        seconds += _between(s.prefill_context, replica.table, column, _locate(s.contexts, position / max(prefills, 1)))
        tokens, prefilled = tokens + decodes + prefills, prefilled + prefills
        if seconds > slowest or not busiest:
            slowest, busiest = seconds, decodes + prefills
            shared = _between(s.shared, replica.table, row, column)
            drain = _between(s.drain, replica.table, row, column)
    replica.steps = int(steps) if tokens else 0
    if tokens:
        others = (tokens - busiest) / (busiest * max(replica.ranks - 1, 1))
        replica.began, replica.seconds, replica.drain = now, slowest - shared * max(0.0, 1 - others), drain
        if not prefilled:
            replica.bare = replica.seconds
        schedule(s, len(s.requests) + number, now + steps * replica.seconds)


@compiled
def end_steps(s: State, number: int, now: float) -> None:
    replica = s.replicas[number]
    for at in range(replica.first_rank, replica.first_rank + replica.ranks):
        rank, kept = s.ranks[at], 0
        for slot in range(rank.running):
            index = s.running[rank.slots + slot]
            request, then, made = s.requests[index], now, 0.0
            if request.chunk:
                request.todo -= request.chunk
                request.chunk = 0
                if not request.todo and not request.made:
                    made, then = 1.0, now + replica.drain
                    request.first = then
            elif not request.todo and not rank.paused:
                made = replica.steps * request.pace
            request.made += made
            if replica.role != PREFILL:
                request.held += made
                rank.used += made
            rank.peak = max(rank.peak, rank.used)
            if request.made >= request.output - _ROUNDING:
                _free(s, replica, rank, request)
                leave(s, at, request, then)
            elif replica.role == PREFILL and request.made:
                request.sender, request.sent, request.event = at, request.held, LEAVES_PREFILL
                schedule(s, index, then)
            else:
                s.running[rank.slots + kept] = index
                kept += 1
        # KV caches that arrived during the step join the next.
        for slot in range(rank.running, rank.running + rank.fetched):
            s.running[rank.slots + kept] = s.running[rank.slots + slot]
            kept += 1
        rank.running, rank.fetching, rank.fetched = kept, rank.fetching - rank.fetched, 0


@compiled
def wake(s: State, number: int, now: float) -> None:
    """Has the replica choose a new batch as soon as its current step ends."""
    replica = s.replicas[number]
    if not replica.steps:
        schedule(s, len(s.requests) + number, now)
    elif replica.steps > 1 and replica.seconds > 0:
        replica.steps = min(replica.steps, max(1, math.ceil((now - replica.began) / replica.seconds)))
        schedule(s, len(s.requests) + number, max(now, replica.began + replica.steps * replica.seconds))


@compiled
def leave(s: State, rank: int, request: Any, now: float) -> None:
    """In a closed loop, its client sends the next."""
    totals = s.totals[0]
    request.finish = now
    s.ranks[rank].load -= 1
    count(s, request, -1)
    if totals.closed and totals.issued < len(s.requests):
        s.requests[totals.issued].arrival = now
        schedule(s, totals.issued, now + totals.overhead)
        totals.issued += 1


@compiled
def _free(s: State, replica: Any, rank: Any, request: Any) -> None:
    rank.used -= request.held
    if replica.role != DECODE:
        kv_cache.release(s, rank, request)


@compiled
def _preempt(s: State, replica: Any, rank: Any) -> None:
    while replica.lookahead and rank.running and rank.used + rank.running * replica.lookahead > replica.capacity:
        rank.running -= 1
        index = s.running[rank.slots + rank.running]
        request = s.requests[index]
        _free(s, replica, rank, request)
        request.preempted += 1
        request.next, rank.head = rank.head, index
        if request.next == NONE:
            rank.tail = index


@compiled
def _admit(s: State, replica: Any, at: int, has_budget: bool, now: float) -> bool:
    """Whether one more request now runs. One whose KV cache is at prefill has it fetched first, and keeps a slot."""
    rank = s.ranks[at]
    while rank.head != NONE and rank.running + rank.fetching < replica.concurrency:
        index = rank.head
        request = s.requests[index]
        remote = request.event == LEAVES_PREFILL
        if not has_budget and not remote:
            break
        hit, unheld, tokens = 0, 0, request.prompt + request.made
        held = tokens + replica.state
        if replica.role != DECODE:
            hit, unheld = kv_cache.look_up(s, at, request)
            held -= request.blocks * s.totals[0].block_tokens
        if rank.used + held + unheld + (rank.running + rank.fetching + 1) * replica.lookahead > replica.capacity:
            break
        rank.head, request.held = request.next, held
        rank.used += held
        if remote:
            _fetch(s, replica, rank, index, now)
            continue
        if replica.role != DECODE:
            kv_cache.take(s, rank, request)
        request.todo = max(1.0, tokens - max(hit, request.cached))
        if not request.preempted:
            request.hit = tokens - request.todo
        s.running[rank.slots + rank.running] = index
        rank.running += 1
        return True
    return False


@compiled
def _fetch(s: State, replica: Any, rank: Any, index: int, now: float) -> None:
    """Each end's links carry one KV cache after another."""
    request = s.requests[index]
    sender, size = s.ranks[request.sender], request.prompt + replica.state
    sender.link_free = max(sender.link_free, now) + size * s.replicas[sender.replica].link_time
    rank.link_free = max(rank.link_free, now) + size * replica.link_time
    request.event = REACHES_DECODE
    rank.fetching += 1
    schedule(s, index, max(sender.link_free, rank.link_free, now + size * replica.transfer_time))


@compiled
def _locate(axis: Floats, value: float) -> tuple[int, float]:
    """The interval of an axis that holds a value, or its last, and how far along that the value lies."""
    low = 0
    while low + 2 < len(axis) and axis[low + 1] <= value:
        low += 1
    return low, (value - axis[low]) / (axis[low + 1] - axis[low])


@compiled
def _between(tables: Floats, table: int, row: tuple[int, float], column: tuple[int, float]) -> float:
    (i, down), (j, across) = row, column
    upper = tables[table, i, j] + across * (tables[table, i, j + 1] - tables[table, i, j])
    lower = tables[table, i + 1, j] + across * (tables[table, i + 1, j + 1] - tables[table, i + 1, j])
    return float(upper + down * (lower - upper))
