"""A `serve` question as plain data."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from icdsl.collectives import Network
from icdsl.cost.serving.memory import cache_bytes
from icdsl.cost.serving.service import Service
from icdsl.lang import catalogue
from icdsl.questions.serve.pools import Pool
from icdsl.questions.serve.space import layouts, pins_of
from icdsl.questions.serve.validate import serving_pools
from icdsl.readers.loads import loads_of
from icdsl.readers.transformer import Transformer, read_model
from icdsl.spec import Requirement, Serve, Software

#: Weights in these precisions do not give theirs to the cache.
_WEIGHTS_ONLY = ("int8", "int4", "fp4")


@dataclass(frozen=True)
class Limits:
    """The least and the most that each metric may be, in SI units."""

    low: Mapping[str, float] = field(default_factory=dict)
    high: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, requirements: Iterable[Requirement]) -> "Limits":
        ranked = sorted(requirements, key=lambda each: each.value)
        low = {each.metric: each.value for each in ranked if each.relation == ">="}
        return cls(low, {each.metric: each.value for each in reversed(ranked) if each.relation == "<="})

    def least(self, metric: str) -> float:
        return self.low.get(metric, -math.inf)

    def most(self, metric: str) -> float:
        return self.high.get(metric, math.inf)

    def with_most(self, metric: str, value: float) -> "Limits":
        return replace(self, high={**self.high, metric: value})


@dataclass(frozen=True, eq=False)
class Problem:
    question: Serve
    model: Transformer
    network: Network
    #: The pools that can serve, each with the service on its type of device.
    services: Mapping[Pool, Service]
    assumptions: tuple[str, ...]

    @property
    def service(self) -> Service:
        """Any of them, for what does not depend on the device."""
        return next(iter(self.services.values()))

    @cached_property
    def names(self) -> list[str]:
        """Of all the cluster's devices, by number."""
        return self.question.on.device_names()

    @cached_property
    def pool_of(self) -> dict[int, Pool]:
        """By the number of each device that can serve."""
        return {
            node + index: pool
            for pool in self.services
            for domain in pool.domains
            for node in domain
            for index in range(pool.node_devices)
        }

    @cached_property
    def request_cache(self) -> float:
        """The bytes that prefill hands to decode, in one copy."""
        return cache_bytes(self.model, self.service.cache_precision, self.question.prompt)

    @property
    def cache_per_token(self) -> float:
        return cache_bytes(self.model, self.service.cache_precision)


def problem_of(question: Serve) -> Problem:
    model, software = read_model(question.model), question.software or catalogue("vllm")
    assert isinstance(software, Software)
    assumptions = ["no software given: std.vllm"] * (not question.software)
    cache_precision = question.cache_precision or question.precision
    if not question.cache_precision and question.precision in _WEIGHTS_ONLY:
        cache_precision = "bf16"
        assumptions.append(f"no `cache_precision` given beside {question.precision} weights: bf16")
    imbalance = {}
    if question.loads is not None:
        loads = loads_of(question)
        degrees = {each.expert for role in ("both", "prefill") for each in layouts(model, pins_of(question, role))}
        imbalance = {degree: loads.home_imbalance(degree) for degree in sorted(degrees)}
        assumptions.append("experts are dealt out in order, and each layer has the mean imbalance of the `loads`")
    elif model.experts:
        assumptions.append("no `loads` given: all experts are equally popular")
    services = {
        pool: Service(
            model=model,
            device=pool.device,
            software=software,
            precision=question.precision,
            cache_precision=cache_precision,
            prompt=question.prompt,
            output=question.output,
            imbalance=imbalance,
        )
        for pool in serving_pools(question)
    }
    assumptions += [each for service in services.values() for each in service.assumptions]
    assumptions.append("every request has the mean lengths, and each one that ends is replaced at once")
    return Problem(question, model, Network(question.on), services, tuple(dict.fromkeys(assumptions)))
