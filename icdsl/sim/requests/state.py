"""The simulator's records, and its queue of events: an indexed binary heap."""

from typing import Any, NamedTuple

import numpy as np

from icdsl.base.arrays import Floats, Ints
from icdsl.base.jit import compiled

NONE = -1
BOTH, PREFILL, DECODE = range(3)
#: What a request's next event is.
ARRIVES, LEAVES_PREFILL, REACHES_DECODE = range(3)
#: Each block has a list of the replicas that each of the two routers sent it to, and one of the ranks that ran it.
CACHES = 2


def _record(floats: str, integers: str) -> np.dtype[Any]:
    return np.dtype([(name, "f8") for name in floats.split()] + [(name, "i8") for name in integers.split()])


#: `todo` is what is left to prefill, `made` the output so far and `pace` the tokens that a step adds to it. `held` and
#: `sent` are its KV cache outside shared blocks, on its rank and on the prefill rank that it has left. `target` is
#: the replica that will decode it.
REQUEST = _record(
    "todo chunk made pace held sent arrival first finish handed lag luck hit",
    "prompt output cached first_block blocks event rank sender target next preempted",
)
#: `used` is what requests hold, and `idle` the cached blocks that none does, from `oldest` to `newest`. It is
#: `fetching` so many KV caches, of which the `fetched` wait for the next step. Its queue runs from `head` to `tail`.
#: Its decodes are `paused` in a step that is for prompts alone.
RANK = _record("used idle peak link_free", "replica slots running paused fetching fetched load head tail oldest newest")
#: It is running `steps` steps of `seconds` each. Its last step with no prompt took `bare`. Its router counts `load`.
REPLICA = _record(
    "capacity state gain variance link_time transfer_time began seconds drain bare lag_steps",
    "role table first_rank ranks concurrency batch_tokens lookahead mixes_prefill steps load served",
)
ROUTER = _record("cache_threshold balance_abs balance_rel", "first count cache_aware turn")
#: A block in one of its lists. Entry 0 is no entry, so that memory is touched only as it is used.
ENTRY = np.dtype([(name, "i4") for name in ("owner", "next", "users", "cached", "older", "newer")])
TOTALS = _record("overhead", "block_tokens counts_late closed issued events entries")


class State(NamedTuple):
    requests: Any
    ranks: Any
    replicas: Any
    routers: Any
    totals: Any
    #: Each rank's running requests, oldest first, from its `slots` on.
    running: Ints
    blocks: Ints
    #: For each of `blocks`, its entry on the rank that runs the request.
    taken: Ints
    #: [list, block]: the first entry.
    heads: Ints
    entries: Any
    #: Requests and then replicas: the heap of those with an event, each one's place in it from 1, and its time.
    heap: Ints
    places: Ints
    times: Floats
    decodes: Floats
    prefills: Floats
    contexts: Floats
    #: [table, ...], as `StepTimes` has them.
    seconds: Floats
    decode_context: Floats
    prefill_context: Floats
    drain: Floats
    shared: Floats


@compiled
def _before(times: Floats, one: int, other: int) -> bool:
    """Requests come before replicas at the same moment, so that those that arrive together share a step."""
    return bool(times[one] < times[other] or (times[one] == times[other] and one < other))


@compiled
def schedule(s: State, item: int, time: float) -> None:
    """Gives an item an event, or moves its event earlier."""
    place = s.places[item]
    if not place:
        s.totals[0].events += 1
        place = s.totals[0].events
    s.times[item] = time
    while place > 1 and _before(s.times, item, s.heap[place // 2]):
        s.heap[place] = s.heap[place // 2]
        s.places[s.heap[place]] = place
        place //= 2
    s.heap[place], s.places[item] = item, place


@compiled
def next_event(s: State) -> int:
    size = s.totals[0].events - 1
    first, last, place = s.heap[1], s.heap[size + 1], 1
    s.totals[0].events = size
    while 2 * place <= size:
        child = 2 * place
        if child < size and _before(s.times, s.heap[child + 1], s.heap[child]):
            child += 1
        if _before(s.times, last, s.heap[child]):
            break
        s.heap[place] = s.heap[child]
        s.places[s.heap[place]] = place
        place = child
    s.heap[place], s.places[last] = last, place
    s.places[first] = 0
    return int(first)


@compiled
def entry_of(s: State, which: int, block: int, owner: int) -> int:
    """The owner's entry in one of a block's lists. It is added if there is none."""
    at = np.int64(s.heads[which, block])
    while at and s.entries[at].owner != owner:
        at = s.entries[at].next
    if not at:
        s.totals[0].entries += 1
        at = s.totals[0].entries
        s.entries[at].owner, s.entries[at].next = owner, s.heads[which, block]
        s.heads[which, block] = at
    return int(at)
