"""The figures of a plan that can run, on the devices that it names. It knows nothing of how the plan was found."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, cast

import numpy as np
from msgspec import structs

from icdsl.answer import Finding, Range
from icdsl.base.arrays import Ints
from icdsl.base.codec import encode
from icdsl.base.units import HOURLY, SHARE, TIME, show
from icdsl.cost.serving.links import Links, links_of
from icdsl.cost.serving.replica import Replica
from icdsl.network.cabling.resolving import resolve_file
from icdsl.questions.fabric import with_costs, with_network
from icdsl.questions.hosts import hosts_of
from icdsl.questions.measurement import Measurement
from icdsl.questions.ranges import Conditions, with_ranges
from icdsl.questions.serve.clients import ClosedLoop, Replicas, closed_loop
from icdsl.questions.serve.conditions import conditions_of
from icdsl.questions.serve.details import (
    KV_CACHE_WAIT,
    NETWORK_WAIT,
    Details,
    Facts,
    GroupFigures,
    Precision,
    TransferFigures,
)
from icdsl.questions.serve.engines import portable_backend
from icdsl.questions.serve.plan import PlacedReplica, Plan
from icdsl.questions.serve.pools import NodePool
from icdsl.questions.serve.problem import Problem
from icdsl.questions.serve.queueing import MOST_LOAD, PrefillQueue, wait
from icdsl.questions.serve.space import layout_of
from icdsl.spec.serve import PERCENTILES

if TYPE_CHECKING:
    from icdsl.questions.serve.open_loop import OpenLoop
    from icdsl.questions.serve.traffic.kv_cache import Endpoint, Transfers
    from icdsl.sim.run import Run

_Stop = Callable[[], bool] | None
_TRANSFERS = (
    "any prefill replica may send to any decode replica; all begin at one moment, and each KV cache leaves after its "
    "prefill has ended"
)
_ACTIVATIONS = (
    "replicas that span scale-up domains all exchange a full step's activations at one moment, and no KV transfer "
    "meets that traffic"
)


@dataclass(frozen=True)
class ReplicaGroup:
    """Replicas that are alike in all but their devices, and the figures of each."""

    members: tuple[PlacedReplica, ...]
    #: [member, rank].
    devices: Ints
    pool: NodePool
    replica: Replica
    #: The requests that each holds.
    held: float
    #: The most requests a second, or those of a closed loop.
    rate: float
    #: Its own part of the TTFT.
    first_token_time: float
    token_time: float
    peak_memory: float
    queue: PrefillQueue | None
    #: Whether each lies under several leaves.
    straddles: bool

    @property
    def role(self) -> str:
        return self.members[0].role


@dataclass(frozen=True)
class ServingFigures:
    problem: Problem
    groups: tuple[ReplicaGroup, ...]
    metrics: dict[str, float]
    #: The TTFT, by cause.
    first_token: dict[str, float]
    transfers: "Transfers | None"
    #: The run of the replicas' own traffic, if any crosses the fabric.
    activations: "Run | None"
    plan: Plan
    open_loop: "OpenLoop | None" = None

    def first_token_at(self, share: float) -> float:
        """Disaggregated, at this share of the rate, if transfers took no less time than now."""
        assert self.transfers
        rate, load = share * self.metrics["requests_per_second"], share * self.transfers.load
        return sum(_first_token(self.groups, rate, replace(self.transfers, load=load)).values())

    def measurement(self) -> Measurement:
        problem, transfers, service = self.problem, self.transfers, self.problem.service
        moved = None
        if transfers:
            moved = TransferFigures(problem.request_cache, transfers.mean, transfers.carried, transfers.load)
        traffic, groups = self.open_loop.figures() if self.open_loop else None, tuple(map(_figures, self.groups))
        details = Details(groups=groups, first_token=self.first_token, transfers=moved, traffic=traffic)
        facts = Facts(
            cast(Precision, service.precision),
            cast(Precision, service.cache_precision),
            service.engine.batch_tokens,
            service.engine.memory_share,
            tuple(sorted({group.pool.device.kind for group in self.groups})),
            service.engine.engine,
            problem.model.vocab,
            portable_backend(problem.model, service.cache_precision),
            len({group.pool.device.peak for group in self.groups}) > 1,
            any(group.pool.lacks_fp8 for group in self.groups),
            problem.facts,
            any(group.pool.device.rocm for group in self.groups),
            problem.model.experts,
            problem.demand.prefix_caching,
            hosts_of(resolve_file(problem.question.on).cluster),
        )
        assumptions = [*[_ACTIVATIONS] * bool(self.activations), *[_TRANSFERS] * bool(transfers)]
        records = encode(details), encode(facts), encode(self._with_shares())
        own = Measurement(self.metrics, tuple(self._caveats()), assumptions, *records)
        own = with_ranges(own, self._conditions())
        own |= Measurement(ranges=dict(_percentile_ranges(own)))
        if run := transfers.run if transfers else self.activations:
            return with_network(own, run, problem.question)
        return with_costs(own | Measurement(assumptions=problem.network.assumptions), problem.network, problem.question)

    def _with_shares(self) -> Plan:
        totals = {role: _capacity(self.groups, role) for role in ("both", "prefill", "decode")}
        shares = {id(one): each.rate / (totals[each.role] or 1) for each in self.groups for one in each.members}
        replicas = tuple(structs.replace(each, share=shares[id(each)]) for each in self.plan.replicas)
        return structs.replace(self.plan, replicas=replicas)

    @property
    def _loaded(self) -> bool:
        return bool(self.transfers or self.open_loop) or any(group.members[0].concurrency > 1 for group in self.groups)

    def _conditions(self) -> Conditions:
        nodes = self.problem.network.topology.device_node
        spanning = any(np.ptp(nodes[each.devices], axis=1).any() for each in self.groups)
        replicas = [(self.problem.services[group.pool], group.replica.layout) for group in self.groups]
        apart, overlapped = bool(self.transfers), any(each.replica.links.overlaps for each in self.groups)
        found = conditions_of(
            replicas, loaded=self._loaded, spanning=spanning, disaggregated=apart, overlapped=overlapped
        )
        # An open loop's rate is given.
        groups = {
            name: each for name, each in found.groups.items() if name != "tokens_per_second" or not self.open_loop
        }
        return replace(found, groups=groups)

    def _caveats(self) -> Iterator[Finding]:
        replicas = [group.replica for group in self.groups]
        if self.open_loop:
            yield from self.open_loop.findings()
        elif self._loaded:
            if not self.plan.router.weighted:
                yield from _evened_out([each for each in self.groups if each.role != "prefill"])
            if (
                self.problem.needs_like_prefill
                and len({(e.pool, e.replica.layout) for e in self.groups if e.queue}) > 1
            ):
                message = "the figures are of prefill replicas that differ, to which SGLang's router sends equal shares"
                yield Finding("warning", "uneven-replicas", message)
            unloaded = max(each.unloaded_first_token_time for each in replicas if each.role != "decode")
            message = (
                f"time to first token (TTFT) under load is the least certain figure, since it depends on bursts of "
                f"requests; unloaded, prefill takes {show(unloaded, TIME)}"
            )
            yield Finding("note", "loaded-first-token", message)
        for group in self.groups:
            held, fitting = round(group.held), group.replica.max_requests
            if group.role != "prefill" and held > fitting > 0:
                message = f"a replica holds {held:,} requests and has KV cache for {fitting:,}: the rest queue"
                yield Finding("warning", "requests-queue", message)
        if self.transfers and self.transfers.carried < 1:
            message = f"the network carries the KV caches of only {show(self.transfers.carried, SHARE)} of the requests"
            yield Finding("warning", "network-bound", f"{message} that the replicas could serve")
        if self.transfers and self.transfers.folded:
            yield Finding(
                "note", "folded", "fewer transfers or flows than usual were simulated; `--exact` turns this off"
            )


def _percentile_ranges(found: Measurement) -> Iterator[tuple[str, Range]]:
    """A percentile is taken to err as its mean does."""
    for mean, percentile in product(found.ranges, PERCENTILES):
        if (name := f"{mean}_p{percentile}") in found.metrics and found.metrics[mean]:
            (low, high), scale = found.ranges[mean], found.metrics[name] / found.metrics[mean]
            yield name, (low * scale, high * scale)


def _evened_out(groups: Sequence[ReplicaGroup]) -> Iterator[Finding]:
    """What a router with no weights does to a full load on replicas that hold unlike numbers of requests."""
    held = [each.held for each in groups]
    if min(held) == max(held):
        return
    clients = round(sum(each.held * len(each.members) for each in groups))
    loop = closed_loop(clients, [Replicas(each.replica, len(each.members), each.held) for each in groups])
    later = max(own.first_token_time - each.first_token_time for each, own in zip(groups, loop.replicas, strict=True))
    message = (
        f"the figures are of replicas that hold {min(held):,} to {max(held):,} requests; a router with no weights "
        f"evens those out, which leaves {show(loop.rate / _capacity(groups, 'both', 'decode'), SHARE)} of their rate "
        f"and delays some first tokens by {show(later, TIME)}; set `weighted` to true in `plan.router`"
    )
    yield Finding("warning", "uneven-replicas", message)


def measure_exactly(problem: Problem, plan: Plan, should_stop: Callable[[], bool]) -> ServingFigures | None:
    """With every flow, which may take any time. None once it is stopped."""
    from icdsl.sim.engine import Stopped

    try:
        return measure(problem, plan, True, should_stop)
    except Stopped:
        return None


def measure(problem: Problem, plan: Plan, exact: bool = False, should_stop: _Stop = None) -> ServingFigures:
    (groups, activations), transfers = _groups(problem, plan, exact, should_stop), None
    rate = min(_capacity(groups, "both", "prefill"), _capacity(groups, "both", "decode"))
    simulated = None
    if problem.demand.rate:
        if groups[0].role != "both":
            transfers = _transfers(problem, groups, min(rate, problem.demand.rate), exact, should_stop)
            rate = min(rate, min(rate, problem.demand.rate) * transfers.carried * MOST_LOAD / transfers.load)
        simulated = _open_loop(problem, plan, groups, rate, transfers, exact, should_stop)
        groups, first_token = _settled(groups, simulated), simulated.first_token
        rate = problem.demand.rate if rate * (1 + 1e-9) >= problem.demand.rate else rate
    elif clients := problem.question.clients:
        replicas = [Replicas(each.replica, len(each.members), each.held, each.queue) for each in groups]
        loop = closed_loop(clients, replicas)
        if groups[0].role != "both":
            transfers = _transfers(problem, _settled(groups, loop), loop.rate, exact, should_stop)
            most = loop.rate * transfers.carried if transfers.carried < 1 else np.inf
            loop = closed_loop(clients, replicas, transfers.mean, most)
        groups, rate, first_token = _settled(groups, loop), loop.rate, loop.first_token
    elif groups[0].role == "both":
        first_token = {"prefill": max(group.first_token_time for group in groups)}
    else:
        transfers = _transfers(problem, groups, rate, exact, should_stop)
        rate *= transfers.carried
        first_token = _first_token(groups, rate, transfers)
    metrics = {
        "tokens_per_second": rate * problem.demand.output,
        "first_token_time": sum(first_token.values()),
        "token_time": max(group.token_time for group in groups),
        "requests_per_second": rate,
        "peak_memory": max(group.peak_memory for group in groups),
    }
    metrics["request_time"] = metrics["first_token_time"] + (problem.demand.output - 1) * metrics["token_time"]
    metrics |= simulated.latencies.metrics if simulated else {"cache_hit_rate": problem.demand.cached}
    if transfers or any(each.metric == "transfer_time" for each in problem.question.requirements):
        metrics["transfer_time"] = float(transfers.slowest.max()) if transfers else 0.0
    metrics |= _totals(groups, metrics["tokens_per_second"])
    nodes = problem.network.topology.device_node[np.concatenate([each.devices.ravel() for each in groups])]
    metrics["nodes"] = len(np.unique(nodes))
    return ServingFigures(problem, groups, metrics, first_token, transfers, activations, plan, simulated)


def _open_loop(
    problem: Problem,
    plan: Plan,
    groups: Sequence[ReplicaGroup],
    capacity: float,
    transfers: "Transfers | None",
    exact: bool,
    should_stop: _Stop,
) -> "OpenLoop":
    from icdsl.questions.serve.open_loop import Group, open_loop
    from icdsl.sim.engine import Stopped

    def checkpoint() -> None:
        if should_stop and should_stop():
            raise Stopped

    def link_time(group: ReplicaGroup) -> float:
        layout = group.replica.layout
        size = problem.request_cache * (problem.cache_copies(layout.tensor) if group.role == "decode" else 1)
        return size / bandwidth if transfers and (bandwidth := problem.bandwidth(group.pool, layout)) else np.inf

    own = [Group(e.replica, len(e.members), e.members[0].concurrency, e.token_time, link_time(e)) for e in groups]
    return open_loop(problem, own, plan.router, capacity, transfers.mean if transfers else 0, exact, checkpoint)


def _settled(groups: Sequence[ReplicaGroup], loop: "ClosedLoop | OpenLoop") -> tuple[ReplicaGroup, ...]:
    """With the figures that each has in the loop."""
    return tuple(replace(group, **own._asdict()) for group, own in zip(groups, loop.replicas, strict=True))


def _groups(
    problem: Problem, plan: Plan, exact: bool, should_stop: _Stop
) -> tuple[tuple[ReplicaGroup, ...], "Run | None"]:
    """With the run of those that span scale-up domains. The others have no link in common, so one stands for all."""
    alike, domains = list(alike_replicas(problem, plan)), problem.network.topology.device_domain
    layouts, run = [layout_of(members[0]) for members, _, _ in alike], None
    wide = [index for index, (_, ranks, _) in enumerate(alike) if np.ptp(domains[ranks[0]])]
    links = {
        index: links_of(problem.network, ranks if index in wide else ranks[0], layouts[index], problem.service)
        for index, (_, ranks, _) in enumerate(alike)
    }
    if wide:
        from icdsl.questions.serve.traffic.activations import simulate

        found, run = simulate(problem, [(layouts[at], links[at], len(alike[at][0])) for at in wide], exact, should_stop)
        links.update(zip(wide, found, strict=True))
    return tuple(_group(problem, *each, links[index]) for index, each in enumerate(alike)), run


def _group(
    problem: Problem, members: tuple[PlacedReplica, ...], ranks: Ints, straddles: bool, links: Links
) -> ReplicaGroup:
    first, pool = members[0], problem.pool_of[ranks[0, 0]]
    replica = Replica(problem.services[pool], layout_of(first), links, first.role)
    load, queue = replica.load(first.concurrency), PrefillQueue(replica) if first.role == "prefill" else None
    rate, took = float(load.requests_per_second[0]), float(load.first_token_time[0])
    if queue:
        share = min(first.load or 1, queue.most_load(first.concurrency))
        rate, took = share * queue.peak, float(queue.latency(share))
    token_time, peak_memory = load.token_time.item(), load.peak_memory.item()
    held = first.concurrency
    return ReplicaGroup(members, ranks, pool, replica, held, rate, took, token_time, peak_memory, queue, straddles)


def alike_replicas(problem: Problem, plan: Plan) -> Iterator[tuple[tuple[PlacedReplica, ...], Ints, bool]]:
    """Replicas with the same decisions, pool and borders between domains; their devices; and whether they straddle."""
    numbers, pool_of, domains = problem.numbers, problem.pool_of, problem.network.topology.device_domain
    decided = defaultdict[object, list[PlacedReplica]](list)
    for each in plan.replicas:
        pool = pool_of[numbers[each.devices[0]]]
        decided[
            each.role, each.parallel, each.spare_experts, each.draft_tokens, each.concurrency, each.load, pool
        ].append(each)
    for members in decided.values():
        ranks = np.array([[numbers[name] for name in each.devices] for each in members])
        shapes = np.column_stack((np.ptp(problem.leaves[ranks], axis=1) > 0, np.diff(domains[ranks]) != 0))
        left = np.arange(len(members))
        while len(left):
            same = (shapes[left] == shapes[left[0]]).all(1)
            own, left = left[same], left[~same]
            yield tuple(members[row] for row in own.tolist()), ranks[own], bool(shapes[own[0], 0])


def _capacity(groups: Sequence[ReplicaGroup], *roles: str) -> float:
    return sum(group.rate * len(group.members) for group in groups if group.role in roles)


def _endpoints(groups: Sequence[ReplicaGroup], role: str, rate: float) -> "list[Endpoint]":
    """A role shares the requests among its replicas in proportion to what they can take."""
    from icdsl.questions.serve.traffic.kv_cache import Endpoint

    share, own = rate / _capacity(groups, role), (group for group in groups if group.role == role)
    return [Endpoint(group.replica.layout, devices, share * group.rate) for group in own for devices in group.devices]


def _transfers(
    problem: Problem, groups: Sequence[ReplicaGroup], rate: float, exact: bool, should_stop: _Stop
) -> "Transfers":
    from icdsl.questions.serve.traffic.kv_cache import simulate

    senders, receivers = (_endpoints(groups, role, rate) for role in ("prefill", "decode"))
    return simulate(problem, senders, receivers, exact, should_stop)


def _first_token(groups: Sequence[ReplicaGroup], rate: float, transfers: "Transfers") -> dict[str, float]:
    """At the slowest sender. Of two queues in a row with fixed service times, a request waits as for the busier."""
    share, parts, senders = rate / _capacity(groups, "prefill"), [], []
    for group in groups:
        if group.queue:
            own = share * group.rate
            load = own / group.queue.peak
            queued = max(0.0, float(wait(transfers.load, own) - wait(load, own)))
            parts.append((float(group.queue.latency(load)), queued))
            senders.append(len(group.members))
    times = np.column_stack((np.repeat(parts, senders, axis=0), transfers.slowest))
    prefill, queued, transfer = times[times.sum(1).argmax()].tolist()
    waiting = max(group.first_token_time for group in groups if group.role == "decode")
    prefill += groups[0].replica.service.engine.handoff_time
    return {"prefill": prefill, NETWORK_WAIT: queued, "transfer": transfer, KV_CACHE_WAIT: waiting}


def _totals(groups: Sequence[ReplicaGroup], tokens_per_second: float) -> dict[str, float]:
    devices = sum(group.devices.size for group in groups)
    totals = {"devices": devices, "tokens_per_second_per_device": tokens_per_second / devices}
    for field, metric, unit, each in (("price", "cost", HOURLY, "cost"), ("power", "power", 1, "energy")):
        rates = [getattr(group.pool.device, field) for group in groups]
        if None not in rates:
            total = sum(rate * group.devices.size for rate, group in zip(rates, groups, strict=True))
            totals[metric] = float(f"{total / unit:.12g}")
            totals[f"{each}_per_million_tokens"] = total * 1e6 / tokens_per_second
    return totals


def _figures(group: ReplicaGroup) -> GroupFigures:
    first, replica = group.members[0], group.replica
    fullest = int((replica.memory.weights + replica.memory.workspace).argmax())
    weights, workspace = float(replica.memory.weights[fullest]), float(replica.memory.workspace[fullest])
    return GroupFigures(
        role=first.role,
        replicas=len(group.members),
        device=group.pool.device.name,
        parallel=first.parallel,
        spare_experts=first.spare_experts,
        draft_tokens=first.draft_tokens,
        overlaps_batches=replica.links.overlaps,
        concurrency=first.concurrency,
        room=replica.max_requests,
        requests_per_second=group.rate,
        first_token_time=group.first_token_time,
        token_time=group.token_time,
        memory={"weights": weights, "workspace": workspace, "cache": group.peak_memory - weights - workspace},
        usable_memory=replica.memory.usable,
        time=replica.breakdown(1 if group.queue else group.held),
    )
