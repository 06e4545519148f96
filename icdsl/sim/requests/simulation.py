"""Sets the simulator's records up, runs it, and reads each request's times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from icdsl.base.arrays import Floats, Ints, starts
from icdsl.base.jit import compile_aside
from icdsl.sim.requests import events, state
from icdsl.sim.requests.inputs import Grid, Routing, Server, StepTimes, Traffic

#: Events between two calls of `checkpoint`.
_EVENTS = 200_000
_ROLES = {"both": state.BOTH, "prefill": state.PREFILL, "decode": state.DECODE}
#: The fields of a server that its record has as they are.
_COPIED = ("capacity", "state", "link_time", "transfer_time", "lag_steps", "ranks", "batch_tokens", "mixes_prefill")


@dataclass(frozen=True)
class Served:
    """By request, in seconds from its arrival. One that fits no KV cache of its replica takes for ever."""

    arrivals: Floats
    first_token_time: Floats
    request_time: Floats
    #: The part of `first_token_time` that follows prefill: the wait for free KV cache at decode, and the transfer.
    handover_time: Floats
    #: The tokens of its prompt that were not prefilled, and the times that it was preempted.
    hits: Floats
    preemptions: Ints
    #: The servers that it began and ended on.
    first_server: Ints
    last_server: Ints
    #: By server: the requests that it was sent, and the most tokens that requests held on one of its ranks.
    requests: Ints
    peak_tokens: Floats


def simulate(
    traffic: Traffic,
    servers: Sequence[Server],
    grid: Grid,
    routing: Routing | None = None,
    *,
    overhead: float = 0,
    tokenize_time: float = 0,
    checkpoint: Callable[[], None] = lambda: None,
) -> Served:
    """Servers that decode come last. `checkpoint` may raise, to stop the run.

    Receiving a request takes `overhead`, and `tokenize_time` for each token of its prompt, which delays no other.
    """
    s = _state(traffic, servers, grid, routing or Routing(), overhead)
    s.requests["lag"] = tokenize_time * traffic.prompts
    compile_aside(events.run, lambda: events.run(s, 0), checkpoint)
    while s.totals["events"][0]:
        checkpoint()
        events.run(s, _EVENTS)
    arrivals, first, handed = (s.requests[name] for name in ("arrival", "first", "handed"))
    return Served(
        arrivals.copy(),
        first - arrivals + s.requests["lag"],
        s.requests["finish"] - arrivals + s.requests["lag"],
        np.where(handed > 0, first - handed, 0),
        s.requests["hit"].copy(),
        s.requests["preempted"].copy(),
        s.ranks["replica"][np.where(handed > 0, s.requests["sender"], s.requests["rank"])],
        s.ranks["replica"][s.requests["rank"]],
        s.replicas["served"].copy(),
        np.maximum.reduceat(s.ranks["peak"], s.replicas["first_rank"]),
    )


def _state(traffic: Traffic, servers: Sequence[Server], grid: Grid, routing: Routing, overhead: float) -> state.State:
    count, tables = len(traffic.prompts), list(dict.fromkeys(each.times for each in servers))
    requests, replicas = _requests(traffic), _replicas(servers, tables, count)
    ranks = np.zeros(replicas["ranks"].sum(), state.RANK)
    ranks["replica"], ranks["head"] = np.repeat(np.arange(len(servers)), replicas["ranks"]), state.NONE
    slots = starts(replicas["concurrency"][ranks["replica"]])
    ranks["slots"] = slots[:-1]
    decoders = sum(each.role == "decode" for each in servers)
    thresholds = routing.cache_threshold, routing.balance_abs_threshold, routing.balance_rel_threshold
    ends = (0, len(servers) - decoders), (len(servers) - decoders, decoders)
    routers = np.array([(*thresholds, *span, routing.policy == "cache_aware", 0) for span in ends], state.ROUTER)
    # The first arrivals are in order, and so are a heap already.
    issued = min(traffic.clients or 1, count)
    heap, places = np.zeros((2, count + len(servers) + 1), np.int64)
    heap[1 : issued + 1], places[:issued] = np.arange(issued), np.arange(issued) + 1
    late = routing.counts_late and decoders > 0
    return state.State(
        requests,
        ranks,
        replicas,
        routers,
        np.array([(overhead, traffic.block_tokens, late, bool(traffic.clients), issued, issued, 0)], state.TOTALS),
        np.zeros(slots[-1], np.int64),
        np.array(traffic.blocks, np.int64),
        np.zeros(len(traffic.blocks), np.int64),
        np.zeros((state.CACHES + 1, traffic.blocks.max(initial=0) + 1), np.int64),
        np.zeros((state.CACHES + 1) * len(traffic.blocks) + 1, state.ENTRY),
        heap,
        places,
        np.concatenate((requests["arrival"] + overhead, np.zeros(len(servers)))),
        *(np.array(axis, np.float64) for axis in grid),
        *(np.array([getattr(each, name) for each in tables], np.float64) for name in vars(tables[0])),
    )


def _requests(traffic: Traffic) -> np.ndarray:
    requests = np.zeros(len(traffic.prompts), state.REQUEST)
    requests["arrival"], requests["prompt"], requests["output"] = traffic.arrivals, traffic.prompts, traffic.outputs
    requests["cached"], requests["sender"] = np.rint(traffic.prefix * traffic.prompts), state.NONE
    requests["target"] = state.NONE
    requests["luck"] = np.random.default_rng(0).standard_normal(len(requests))
    if len(traffic.blocks):
        requests["first_block"], requests["blocks"] = starts(traffic.block_counts)[:-1], traffic.block_counts
    return requests


def _replicas(servers: Sequence[Server], tables: list[StepTimes], requests: int) -> np.ndarray:
    kinds = list(dict.fromkeys(servers))
    rows = np.zeros(len(kinds), state.REPLICA)
    for row, server in zip(rows, kinds, strict=True):
        for name in _COPIED:
            row[name] = getattr(server, name)
        # [n]: the chance that a step gives more than n tokens.
        more = server.acceptance ** np.arange(server.drafts + 1)
        row["gain"], row["variance"] = more.sum(), max(0, more @ (2 * np.arange(len(more)) + 1) - more.sum() ** 2)
        row["lookahead"] = len(more) * (server.role != "prefill")
        row["role"], row["table"] = _ROLES[server.role], tables.index(server.times)
        row["concurrency"] = min(server.concurrency, requests)
    replicas = rows[[kinds.index(each) for each in servers]]
    replicas["first_rank"] = starts(replicas["ranks"])[:-1]
    return replicas
