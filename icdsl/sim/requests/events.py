"""The loop over events: a request arrives, leaves prefill or reaches decode, or a replica ends its steps."""

import math

from icdsl.base.jit import compiled, entry_point
from icdsl.sim.requests import kv_cache
from icdsl.sim.requests.batching import begin_steps, end_steps, leave, wake
from icdsl.sim.requests.router import count, least_loaded_rank, route
from icdsl.sim.requests.state import ARRIVES, NONE, PREFILL, REACHES_DECODE, State, next_event, schedule


@entry_point
def run(s: State, most_events: int) -> None:
    """Goes on from where it stopped, until nothing is left to happen or so many events have."""
    totals = s.totals[0]
    for _ in range(most_events):
        if not totals.events:
            return
        item = next_event(s)
        now = s.times[item]
        if item >= len(s.requests):
            end_steps(s, item - len(s.requests), now)
            begin_steps(s, item - len(s.requests), now)
            continue
        request = s.requests[item]
        if request.event == ARRIVES and not totals.closed and item + 1 < len(s.requests):
            schedule(s, item + 1, s.requests[item + 1].arrival + totals.overhead)
        if request.event == REACHES_DECODE:
            rank = s.ranks[request.rank]
            s.running[rank.slots + rank.running + rank.fetched] = item
            rank.fetched += 1
            request.first = now
        if request.event == REACHES_DECODE or not _enqueue(s, item, now):
            _leave_sender(s, item, now)
        wake(s, s.ranks[request.rank].replica, now)


@compiled
def _enqueue(s: State, index: int, now: float) -> bool:
    """At the rank that the router picks. False if no KV cache there could hold it, and it is refused."""
    request = s.requests[index]
    if request.event == ARRIVES:
        request.rank = least_loaded_rank(s, route(s, 0, request))
        if s.routers[1].count and request.output > 1:
            request.target = route(s, 1, request)
    else:
        count(s, request, -1)
        s.ranks[request.sender].load -= 1
        request.handed, request.rank = now, least_loaded_rank(s, request.target)
    count(s, request, 1)
    rank = s.ranks[request.rank]
    replica = s.replicas[rank.replica]
    rank.load += 1
    replica.served += 1
    if replica.steps:
        request.lag += replica.lag_steps * replica.bare
    output = 1 if replica.role == PREFILL else request.output
    if request.prompt + output + replica.state + 2 * replica.lookahead > replica.capacity:
        leave(s, request.rank, request, now)
        request.first = request.finish = math.inf
        return False
    # The steps that its drafts take are a renewal process, which is near to normal.
    left = max(request.output - 1, 1)
    steps = left / replica.gain + request.luck * math.sqrt(left * replica.variance / replica.gain**3)
    request.pace = min(max(left / max(steps, 1.0), 1.0), max(replica.lookahead, 1))
    request.next = NONE
    if rank.head == NONE:
        rank.head = index
    else:
        s.requests[rank.tail].next = index
    rank.tail = index
    return True


@compiled
def _leave_sender(s: State, index: int, now: float) -> None:
    request = s.requests[index]
    if request.sender != NONE:
        sender = s.ranks[request.sender]
        sender.used -= request.sent
        kv_cache.release(s, sender, request)
        wake(s, sender.replica, now)
