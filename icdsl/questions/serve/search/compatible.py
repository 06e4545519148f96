"""The sets of candidates that can be mixed freely, since any mix of one set keeps every limit on latency and memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from icdsl.base.arrays import Bools, Floats
from icdsl.cost.serving.service import Layout
from icdsl.questions.serve.engines import transfer_refusals
from icdsl.questions.serve.pools import NodePool
from icdsl.questions.serve.problem import MetricLimits, Problem
from icdsl.questions.serve.queueing import MOST_LOAD
from icdsl.questions.serve.search.candidates import PricedReplica, PriceTable, PriceTables


@dataclass(frozen=True)
class Corrections:
    """What the simulator showed of earlier plans, and the cost model had not."""

    #: The least time to allow for a transfer.
    transfer_time: float = 0.0
    #: The share of the replicas' rate that the network carries.
    carried: float = 1.0
    #: Whether all replicas lie in one scale-up domain, so that no KV cache crosses the fabric.
    local: bool = False
    #: The most tokens a second whose KV caches one replica can send, and receive in one copy.
    outflow: float = math.inf
    inflow: float = math.inf
    #: The most prefill replicas, replicas that are larger than a scale-up domain, and devices.
    senders: float = math.inf
    spanning: float = math.inf
    devices: float = math.inf
    #: In a closed loop, the least that prefill can carry over what decode can.
    surplus: float = 0.0


UNCORRECTED = Corrections()


@dataclass(frozen=True)
class CompatibleReplicas:
    disaggregated: bool
    candidates: tuple[PricedReplica, ...]
    corrections: Corrections = UNCORRECTED
    #: How many replicas share the `clients`, if there are any. Prefill replicas are not counted.
    sharing: int = 0


def compatible_sets(
    tables: PriceTables, limits: MetricLimits, disaggregated: bool, corrections: Corrections = UNCORRECTED
) -> list[CompatibleReplicas]:
    """Among them they hold a best plan under these limits."""
    if not disaggregated:
        allowed = tables.both.within(limits, "first_token_time", "token_time", "peak_memory")
        return colocated_sets(tables.both, allowed, corrections)
    pools = list(tables.problem.services)
    scopes: list[NodePool | None] = [pool for pool in pools if tables.problem.scale_up(pool)]
    if not corrections.local and (len(pools) > 1 or len(pools[0].domains) > 1 or (pools[0].type.nics and not scopes)):
        scopes.insert(0, None)
    cases = product(scopes, _pairings(tables))
    return list(dict.fromkeys(each for case in cases for each in _disaggregated(tables, limits, corrections, *case)))


def colocated_sets(
    table: PriceTable, allowed: Bools, corrections: Corrections = UNCORRECTED
) -> list[CompatibleReplicas]:
    return [
        CompatibleReplicas(False, table.best(own), corrections, count) for count, own in _by_sharing(table, allowed)
    ]


def _by_sharing(table: PriceTable, allowed: Bools) -> Iterator[tuple[int, Bools]]:
    counts = table.rows["sharing"]
    return ((count, allowed & (counts == count)) for count in np.unique(counts[allowed]).tolist())


def _pairings(tables: PriceTables) -> list[tuple[Bools, Bools]]:
    """By kind, the maximal bicliques of senders and receivers: the largest sets in which any may send to any."""
    engine, senders, receivers = tables.problem.rules, tables.prefill.kinds, tables.decode.kinds
    ours, theirs = ({each.layout for each in kinds} for kinds in (senders, receivers))
    reach = {one: frozenset(to for to in theirs if not any(transfer_refusals(engine, one, to))) for one in ours}
    closed = set[frozenset[Layout]]()
    for reached in set(reach.values()):
        closed |= {reached, *(reached & each for each in closed)}
    masks = (
        ([reach[each.layout] >= own for each in senders], [each.layout in own for each in receivers])
        for own in filter(None, closed)
    )
    return [(np.array(sending), np.array(receiving)) for sending, receiving in sorted(masks, reverse=True)]


def _disaggregated(
    tables: PriceTables,
    limits: MetricLimits,
    corrections: Corrections,
    within: NodePool | None,
    paired: tuple[Bools, Bools],
) -> Iterator[CompatibleReplicas]:
    """TTFT is prefill, the transfer and the wait for KV cache at decode, and any prefill may serve any decode.

    So there is a set for each reserve: the part of the limit on TTFT that is kept for what follows prefill.
    """
    problem, prefill, decode = tables.problem, tables.prefill, tables.decode
    if problem.question.clients and "first_token_time" in limits.high:
        # Or the clients would pile up at prefill.
        corrections = replace(corrections, surplus=max(1, corrections.surplus))
    (sending, can_send), (receiving, can_receive) = (_ends(problem, each, limits, within) for each in (prefill, decode))
    senders = can_send & paired[0][prefill.kind] & (prefill.rows["peak_memory"] <= limits.most("peak_memory"))
    receivers = can_receive & paired[1][decode.kind] & decode.within(limits, "token_time")
    receivers &= decode.rows["peak_memory"] <= limits.most("peak_memory")
    delay = np.maximum(receiving, corrections.transfer_time)[decode.kind] + decode.rows["first_token_time"]
    if problem.question.clients:
        delay += problem.service.engine.handoff_steps * decode.rows["token_time"]
    headroom = limits.most("first_token_time") - problem.service.engine.handoff_time - prefill.rows["first_token_time"]
    senders &= sending[prefill.kind] <= headroom
    # A reserve can rise to the next headroom for nothing: only past that does a prefill candidate drop out.
    steps = np.unique(headroom[senders])
    tokens = MOST_LOAD * problem.demand.output
    # Each rank of data-parallel attention moves KV caches of its own.
    ours, theirs = (np.array([each.data for _, each in table.kinds]) for table in (prefill, decode))
    outflow = np.minimum(tokens * ours / sending, corrections.outflow)
    inflow = np.minimum(tokens * theirs / receiving, corrections.inflow / _copies(problem, decode))
    for count, own in _by_sharing(decode, receivers):
        last, reached = None, np.unique(np.searchsorted(steps, np.unique(delay[own])))
        for reserve in steps[reached[reached < len(steps)]][::-1]:
            # From the largest reserve down, a set is new only if prefill gains by it.
            if (sends := prefill.best(senders & (headroom >= reserve), outflow)) != last:
                last, receives = sends, decode.best(own & (delay <= reserve), inflow)
                for alike in [(each,) for each in sends] if problem.needs_like_prefill else [sends]:
                    carried = tuple(replace(each, rate=each.rate * corrections.carried) for each in alike + receives)
                    yield CompatibleReplicas(True, carried, replace(corrections, local=within is not None), count)


def _ends(problem: Problem, table: PriceTable, limits: MetricLimits, within: NodePool | None) -> tuple[Floats, Bools]:
    """By kind, the least seconds that a KV cache takes to leave or enter it; and the rows that may transfer one."""
    bandwidth = [problem.bandwidth(*kind, within) for kind in table.kinds]
    seconds = problem.request_cache * _copies(problem, table) / np.array(bandwidth)
    inside = [
        not within or (pool is within and pool.footprint(layout).unit != "domain") for pool, layout in table.kinds
    ]
    return seconds, (np.array(inside, bool) & (seconds <= limits.most("transfer_time")))[table.kind]


def _copies(problem: Problem, table: PriceTable) -> Floats:
    """By kind, the copies of each KV cache that it sends or receives."""
    decodes = table.role == "decode"
    return np.array([problem.cache_copies(each.tensor) if decodes else 1 for _, each in table.kinds])
