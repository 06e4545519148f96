"""A `serve` question as plain data."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial

import numpy as np

from icdsl.base.arrays import Ints
from icdsl.base.units import HOURLY, SHARE, show
from icdsl.collectives import Network
from icdsl.cost.serving.memory import cache_and_state, cache_bytes, cache_copies, memory_of
from icdsl.cost.serving.replica import Role
from icdsl.cost.serving.service import OWN_ACCEPTANCE, Layout, Service, cut_blocks
from icdsl.lang import catalogue
from icdsl.model.transformer import blocks
from icdsl.questions.serve.demand import Demand, demand_of
from icdsl.questions.serve.details import ModelFacts
from icdsl.questions.serve.engines import (
    COMPRESSED_BACKEND,
    counts_late,
    device_refusals,
    model_facts,
    needs_fp8_device,
    needs_hopper,
    portable_backend,
    replica_refusals,
    transfer_refusals,
)
from icdsl.questions.serve.plan import Router
from icdsl.questions.serve.pools import NodePool
from icdsl.questions.serve.precision import Weights, served_weights
from icdsl.questions.serve.space import layouts, modes, pins_of
from icdsl.questions.serve.validate import serving_pools
from icdsl.readers.experts.loads import loads_of
from icdsl.readers.models.transformer import Transformer, read_model
from icdsl.spec import Requirement, Serve, Software

#: Past this share of a device's memory an engine may not start: the driver keeps some for itself.
_SAFE_SHARE = 0.98
#: A limit that is missed by less than this share is met: prices pass through two units.
_ROUNDING = 1e-12
#: The router follows a prefix until the replicas' requests in flight differ by these thresholds.
_FOLLOWING = Router(balance_abs_threshold=8, balance_rel_threshold=1.5)


@dataclass(frozen=True)
class MetricLimits:
    """The least and the most that each metric may be, in SI units."""

    low: Mapping[str, float] = field(default_factory=dict)
    high: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, requirements: Iterable[Requirement]) -> "MetricLimits":
        ranked = sorted(requirements, key=lambda each: each.value)
        low = {each.metric: each.value for each in ranked if each.relation == ">="}
        return cls(low, {each.metric: each.value for each in reversed(ranked) if each.relation == "<="})

    def least(self, metric: str) -> float:
        return self.low.get(metric, -math.inf)

    def most(self, metric: str) -> float:
        return self.high.get(metric, math.inf)

    def excess(self, metric: str, value: float) -> float:
        """The share by which this value misses its limits."""
        miss = max(self.least(metric) - value, value - self.most(metric)) / (abs(value) or 1)
        return math.inf if math.isnan(miss) else miss if miss > _ROUNDING else 0


@dataclass(frozen=True, eq=False)
class Problem:
    question: Serve
    model: Transformer
    weights: Weights
    demand: Demand
    network: Network
    #: The pools that can serve, each with the service on its type of device.
    services: Mapping[NodePool, Service]
    assumptions: tuple[str, ...]
    _copies: dict[int, float] = field(default_factory=dict)

    @property
    def service(self) -> Service:
        """Any of them, for what does not depend on the device."""
        return next(iter(self.services.values()))

    @property
    def goal(self) -> str:
        """The metric that is optimized. A rate decides the tokens a second."""
        return self.question.minimize or ("devices" if self.demand.rate else "tokens_per_second")

    @property
    def minimizes(self) -> bool:
        return self.goal != "tokens_per_second"

    def expense(self, pool: NodePool, layout: Layout) -> float:
        """What a replica adds to a goal that is minimized: its devices, or USD an hour."""
        return layout.devices * (1 if self.goal == "devices" else (pool.device.price or 0) / HOURLY)

    @property
    def at_full_load(self) -> bool:
        return not (self.demand.rate or self.question.clients)

    @property
    def needs_like_prefill(self) -> bool:
        """Whether prefill replicas get equal shares, with no simulation of requests to show what that does."""
        return counts_late(self.service.engine.engine) and not self.demand.rate

    def router(self, kinds: Collection[tuple[Role, int]]) -> Router:
        """For the role and concurrency of each kind of replica. TensorRT-LLM's own router cannot follow prefixes."""
        engine, roles = self.service.engine.engine, [role for role, _ in kinds]
        weighted = self.at_full_load and len({held for role, held in kinds if role != "prefill"}) > 1
        # A router that counts late sends a whole burst to one replica, so like ones do better in turn.
        if counts_late(engine) and "both" not in roles and (weighted or len(set(roles)) == len(roles)):
            return Router("round_robin", weighted=weighted)
        return _FOLLOWING if self.demand.shares_blocks and engine != "trtllm" else Router(weighted=weighted)

    @cached_property
    def rules(self) -> str | None:
        """The engine whose rules a plan must keep. There is none if the pins break them, whatever else is decided."""
        engine = self.service.engine.engine
        both, prefill, decode = (self._accepted(engine, role) for role in ("both", "prefill", "decode"))
        pairs = (not any(transfer_refusals(engine, ours, theirs)) for ours in prefill for theirs in decode)
        return engine if any(any(pairs) if apart else both for apart in modes(self.question)) else None

    def splits(self, role: Role) -> list[Layout]:
        """Those that the pins, the checkpoint's blocks and the engine allow."""
        return self._accepted(self.rules, role)

    def _accepted(self, engine: str | None, role: Role) -> list[Layout]:
        model, stored = self.model, self.service.stored
        whole = (each for each in layouts(model, pins_of(self.question, role)) if not cut_blocks(model, stored, each))
        return [each for each in whole if not any(replica_refusals(engine, role, each, model.vocab, self.facts))]

    @cached_property
    def facts(self) -> ModelFacts:
        return replace(model_facts(self.model, self.weights), draft_model=bool(self.service.draft_model))

    @cached_property
    def names(self) -> list[str]:
        """Of all the cluster's devices, by number."""
        return self.question.on.device_names()

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @cached_property
    def pool_of(self) -> dict[int, NodePool]:
        """By the number of each device that can serve."""
        return {
            node + index: pool
            for pool in self.services
            for domain in pool.domains
            for node in domain
            for index in range(pool.node_devices)
        }

    @cached_property
    def leaves(self) -> Ints:
        """[device]: the switch to which its node's first NIC is wired. Nodes that have none count as one leaf."""
        topology = self.network.topology
        nics, (near, far) = topology.nics, np.sort(topology.cables.ends, axis=1).T
        access = (near < len(nics.node)) & (far >= len(nics.node))
        leaf = np.full(len(topology.node_names), np.iinfo(np.int64).max)
        np.minimum.at(leaf, nics.node[near[access]], far[access])
        return leaf[topology.device_node]

    @cached_property
    def request_cache(self) -> float:
        """The bytes of KV cache and state that prefill hands to decode, in one copy."""
        return cache_bytes(self.model, self.service.cache_precision, self.demand.prompt)

    def cache_copies(self, tensor: int) -> float:
        """The copies of those that a tensor group fetches."""
        if tensor not in self._copies:
            self._copies[tensor] = cache_copies(self.model, self.service.cache_precision, self.demand.prompt, tensor)
        return self._copies[tensor]

    def bandwidth(self, pool: NodePool, layout: Layout, within: NodePool | None = None) -> float:
        """Of the links by which the devices that hold one request reach another replica, if they have them alone."""
        costs, topology = self.network.costs, self.network.topology
        ranks = np.reshape(pool.first_ranks(layout), (layout.pipeline, layout.data, layout.tensor))[:, 0]
        if within:
            return ranks.size * self.scale_up(within) * costs.scale_up_efficiency
        nics, adapters = topology.nics, np.unique(topology.terminal_adapter[ranks])
        first, end = np.searchsorted(nics.adapter, adapters), np.searchsorted(nics.adapter, adapters, "right")
        return float(nics.bandwidth[first] @ (end - first)) * costs.efficiency

    def scale_up(self, pool: NodePool) -> float:
        """The bandwidth of a device's scale-up links. The network assumes some where a node gives none."""
        topology = self.network.topology
        links = topology.types[topology.node_type[topology.device_node[pool.domains[0][0]]]].scale_up
        return links.bandwidth if links else 0.0

    @cached_property
    def fixed_metrics(self) -> dict[str, float]:
        """Those that no decision changes."""
        tokens = self.demand.prompt + self.demand.output
        cache, state = cache_and_state(self.model, self.service.cache_precision, tokens)
        parameters = sum(each.parameters for each in blocks(self.model).operators.values())
        return {"parameters": parameters, "cache_per_token": cache, "state_per_request": state}


def problem_of(question: Serve) -> Problem:
    model, software = read_model(question.model), question.software or catalogue("vllm")
    assert isinstance(software, Software)
    weights, demand = served_weights(question.model, question.precision), demand_of(question, model)
    assumptions = ["no software given: std.vllm"] * (not question.software) + [*weights.assumptions(model)]
    engine_name = software.serving.engine if software.serving else None
    pools, vllm = serving_pools(question, weights.precision), engine_name == "vllm"
    able = [pool for pool in pools if not any(device_refusals(engine_name, pool.device.rocm))]
    if 0 < len(able) < len(pools):
        pools = able
        assumptions.append("AMD's GPUs are left out: TensorRT-LLM does not run on them")
    newer = [pool for pool in pools if not pool.lacks_fp8]
    if vllm and needs_hopper(portable_backend(model, "bf16")) and 0 < len(newer) < len(pools):
        pools = newer
        assumptions.append("GPUs without FP8 are left out: vLLM has no kernels for sparse latent attention on them")
    cache_precision = question.cache_precision
    if not cache_precision:
        cache_precision, why = _usual_cache(model, weights, pools, vllm)
        assumptions += [f"no `cache_precision` given{why}: {cache_precision}"] * bool(why)
    imbalance: Callable[[int, int], float] | None = None
    both = pins_of(question, "both")
    if question.loads is not None:
        from icdsl.questions.serve.imbalance import imbalance_of

        imbalance = cache(partial(imbalance_of, loads_of(question)))
        assumptions.append(
            "experts are sharded in order or, with spare ones, as `place` balances them; each layer has the mean "
            "imbalance of the `loads`"
        )
    elif model.experts:
        assumptions.append("no `loads` given: experts are equally popular, but for a prompt's `expert_imbalance`")
    acceptance = question.speculative.acceptance if question.speculative else None
    if acceptance is None and any(both.draft_tokens):
        assumptions.append(f"no `acceptance` given: {show(OWN_ACCEPTANCE, SHARE)}")
    services = {
        pool: Service(
            model=model,
            device=pool.device,
            software=software,
            precision=weights.precision,
            checkpoint=weights.checkpoint,
            cache_precision=cache_precision,
            prompt=demand.prompt,
            output=demand.output,
            cached=demand.cached,
            imbalance=imbalance,
            draft_model=both.draft_model,
            acceptance=OWN_ACCEPTANCE if acceptance is None else acceptance,
        )
        for pool in pools
    }
    if share := _tight_share(question, services.values()):
        engine = replace(next(iter(services.values())).engine, memory_share=share)
        services = {pool: replace(each, software=replace(software, serving=engine)) for pool, each in services.items()}
        assumptions.append(f"the pinned split fits only if `memory_share` is raised: {show(share, SHARE)} is taken")
    assumptions += [each for service in services.values() for each in service.assumptions]
    assumptions += demand.assumptions
    return Problem(question, model, weights, demand, Network(question.on), services, tuple(dict.fromkeys(assumptions)))


def _usual_cache(model: Transformer, weights: Weights, pools: Iterable[NodePool], vllm: bool) -> tuple[str, str]:
    """The KV cache's precision and, unless it is that of the weights, why."""
    precision = weights.usual_cache_precision
    why = f" beside {weights.precision} weights" * (precision != weights.precision)
    if weights.stored.cache_precision:
        why = ", and the checkpoint states one"
    elif portable_backend(model, weights.precision) == COMPRESSED_BACKEND:
        precision, why = "fp8", ", and the engines keep compressed attention's in 8 bits"
    older = [pool.device.name for pool in pools if pool.lacks_fp8 and needs_fp8_device(portable_backend(model, "fp8"))]
    if vllm and older and precision == "fp8":
        return "bf16", f", and vLLM has no fp8 one for this model on `{older[0]}`"
    return precision, why


def _tight_share(question: Serve, services: Collection[Service]) -> float | None:
    """For a pinned split that fits a device but no engine's share of one: the whole percent that holds its requests."""
    pins = pins_of(question, "both")
    model, stored = next((each.model, each.stored) for each in services)
    pinned = layouts(model, pins) if len(pins.tensor) == len(pins.pipeline) == 1 else []
    splits = [each for each in pinned if not cut_blocks(model, stored, each)]
    if not splits:
        return None
    needs = []
    for service in services:
        memory = memory_of(service, splits[0], service.prompt + service.output)
        if memory.max_requests:
            return None
        assert service.device.memory
        requests = np.array([1, max(pins.concurrency, default=question.clients or np.inf)])
        needs.append((memory.peak(requests) / service.device.memory).tolist())
    one, every = min(needs)
    return math.ceil(100 * max(one, min(every, _SAFE_SHARE))) / 100 if one <= 1 else None
