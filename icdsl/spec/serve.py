"""The question of how devices should serve a model."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from icdsl.base.diagnostics import Diagnostic
from icdsl.base.units import BYTES, ENERGY, HOURLY, MONEY, MONEY_RATE, POWER, SHARE, TIME
from icdsl.spec.cluster import MOST_DEVICES, Cluster
from icdsl.spec.model import Model
from icdsl.spec.network import CLUSTER_METRICS, NETWORK_METRICS, TOKEN_METRICS
from icdsl.spec.parallel import Parallel
from icdsl.spec.schema import Block, Metric, Question, fields_of, setting
from icdsl.spec.software import Software

#: The fields of `parallel` that split a replica.
DEGREES = ("tensor", "pipeline", "expert", "data")
PRECISIONS = ("bf16", "fp16", "fp8", "int8", "int4", "fp4")
MOST_TOKENS = 100_000_000
MOST_CONCURRENCY = 1_000_000
MOST_DRAFT_TOKENS = 16
MOST_PER_SECOND = 10_000_000
PERCENTILES = (50, 90, 99)
_LATENCIES = {
    "first_token_time": "time to first token (TTFT)",
    "token_time": "time per output token (TPOT)",
    "request_time": "time to the last token",
}


@dataclass(frozen=True, kw_only=True)
class Requests(Block):
    """How requests arrive. With no such block, every replica is kept full."""

    clients: int | None = setting(
        "A closed loop: so many requests are in flight over the whole deployment.", maximum=MOST_CONCURRENCY
    )
    per_second: float | None = setting(
        "An open loop: the plan must carry this rate. Arrivals are Poisson, or the `trace`'s on a rescaled clock.",
        maximum=MOST_PER_SECOND,
    )
    trace: Path | None = setting("Lengths, arrivals and shared prefixes, in place of `prompt` and `output`.")
    prefix: float | None = setting(
        "Without a trace, the share of each prompt that is already cached.", SHARE, minimum=0, maximum=1
    )

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.clients and self.per_second:
            message = "`clients` is a closed loop, and `per_second` an open one"
            yield self.diagnostic("per_second", "unused-field", message, "leave out one of them")
        if self.trace and self.prefix is not None:
            message = "a `trace` says itself which prefixes are shared"
            yield self.diagnostic("prefix", "unused-field", message, "leave out one of them")


@dataclass(frozen=True, kw_only=True)
class Speculative(Block):
    """Speculative decoding: each step drafts some tokens for every request, and verifies them at once."""

    draft_tokens: int | tuple[int, ...] | None = setting(
        "Tokens drafted in a step. A decision, by default from 0 to 3.", minimum=0, maximum=MOST_DRAFT_TOKENS
    )
    acceptance: float | None = setting(
        "The chance that a drafted token is kept, if those before it were. A draft `model` needs it.",
        SHARE,
        minimum=0,
        maximum=1,
    )
    model: Model | None = setting("The draft model; by default the served model's multi-token prediction layer.")

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.model and self.acceptance is None:
            message = "a draft model needs its `acceptance`"
            yield self.diagnostic(
                "model", "missing-field", message, "add what your engine logs, as `acceptance = 70 %`"
            )


@dataclass(frozen=True, kw_only=True)
class Prefill(Block):
    """Decisions for the replicas that only prefill, where they differ from the question's."""

    parallel: Parallel | None = setting("Their `tensor`, `data`, `pipeline` and `expert`.")
    replicas: int | tuple[int, ...] | None = setting("How many of the replicas they are.", maximum=MOST_DEVICES)
    concurrency: int | tuple[int, ...] | None = setting("Requests that each holds.", maximum=MOST_CONCURRENCY)

    def conflicts(self) -> Iterator[Diagnostic]:
        return _training_degrees(self.parallel)


@dataclass(frozen=True, kw_only=True)
class Serve(Question):
    """How should these devices serve this model within its latency limits?"""

    METRICS: ClassVar[Mapping[str, Metric]] = {
        "tokens_per_second": Metric("Output tokens a second, of all replicas."),
        **{
            name: Metric(f"Mean {what}; in a closed loop, on the slowest replica.", TIME)
            for name, what in _LATENCIES.items()
        },
        **{
            f"{name}_p{each}": Metric(f"At a rate: the {each}th percentile of `{name}` over requests.", TIME)
            for name in _LATENCIES
            for each in PERCENTILES
        },
        "cache_hit_rate": Metric("The share of the prompts' tokens that were cached, and not prefilled.", SHARE),
        "transfer_time": Metric("Disaggregated: time to move one request's whole KV cache, at its slowest.", TIME),
        "requests_per_second": Metric("Requests finished in a second."),
        "devices": Metric("Devices in use."),
        "nodes": Metric("Nodes with a device in use."),
        "tokens_per_second_per_device": Metric("`tokens_per_second` over the devices in use."),
        "parameters": Metric("The model's parameters."),
        "cache_per_token": Metric("One whole copy of the KV cache that each further token of a request adds.", BYTES),
        "state_per_request": Metric("The rest of what a request holds: recurrent state, and full windows.", BYTES),
        "peak_memory": Metric("Memory of the fullest device: weights, workspace and the KV cache in use.", BYTES),
        "cost": Metric("With the devices' `price`: USD an hour for those in use.", MONEY_RATE, HOURLY),
        "cost_per_million_tokens": Metric("That cost, for a million output tokens.", MONEY),
        "power": Metric("With the devices' `power`: what those in use draw.", POWER),
        "energy_per_million_tokens": Metric("Their energy, for a million output tokens.", ENERGY),
        **CLUSTER_METRICS,
        **TOKEN_METRICS,
        **NETWORK_METRICS,
    }

    model: Model = setting("What is served.", required=True)
    on: Cluster = setting("Where.", required=True)
    prompt: float | None = setting(
        "Mean tokens of a request's prompt; needed without a trace.", minimum=1, maximum=MOST_TOKENS
    )
    output: float | None = setting("Mean tokens of its reply; likewise.", minimum=1, maximum=MOST_TOKENS)
    precision: str | None = setting(
        'Of the weights; by default as the checkpoint stores them, or else "bf16".', choices=PRECISIONS
    )
    cache_precision: str | None = setting(
        'Of the KV cache; by default as the checkpoint says, or that of the weights; "bf16" beside integer ones, and '
        '"fp8" beside "fp4" with no checkpoint.',
        choices=PRECISIONS,
    )
    software: Software | None = setting("The engine; by default `std.vllm`.")
    requests: Requests | None = setting("How they arrive.")
    prefix_caching: bool = setting("Whether replicas keep the KV cache of prefixes, and reuse it.", default=True)
    speculative: Speculative | None = setting("With no such block, nothing is drafted.")
    parallel: Parallel | None = setting(
        "A replica's `tensor`, `data` (data-parallel attention), `pipeline` and `expert`. Each is a decision."
    )
    spare_experts: int | tuple[int, ...] | None = setting(
        "A layer's slots for copies of experts, at least: more are added until all devices hold as many. A decision.",
        minimum=0,
        maximum=MOST_DEVICES,
    )
    replicas: int | tuple[int, ...] | None = setting("How many, of all roles. A decision.", maximum=MOST_DEVICES)
    concurrency: int | tuple[int, ...] | None = setting(
        "Requests that a replica holds, waiting ones too. A decision.", maximum=MOST_CONCURRENCY
    )
    disaggregate: bool | tuple[bool, ...] | None = setting("Whether prefill has replicas of its own. A decision.")
    prefill: Prefill | None = setting("Decisions for those replicas, where they differ.")
    minimize: str | None = setting("In place of the most `tokens_per_second`.", choices=("cost",))
    loads: Path | tuple[Path | float | tuple[float | tuple[float, ...], ...], ...] | None = setting(
        "The tokens that each expert gets, as `place` takes them; by default all alike.", minimum=-math.inf
    )

    @property
    def clients(self) -> int | None:
        return self.requests.clients if self.requests else None

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from _training_degrees(self.parallel)
        traced = bool(self.requests and self.requests.trace)
        for name in (each for each in ("prompt", "output") if traced == (getattr(self, each) is not None)):
            if traced:
                yield self.diagnostic(name, "unused-field", f"the `trace` gives each request's {name}", "leave it out")
            else:
                remedy = f"add `{name}`, or `requests {{ trace }}`"
                yield self.diagnostic(None, "missing-field", f"`serve` needs the mean tokens of its `{name}`", remedy)
        for block in (self, self.prefill):
            if self.clients and block and block.concurrency:
                message = "`clients` are shared among the replicas, which decides their `concurrency`"
                yield block.diagnostic("concurrency", "unused-field", message, "leave out one of them")
        if self.prefill and self.disaggregate in (False, (False,)):
            message = "`prefill` is for disaggregated serving, and `disaggregate` is false"
            yield self.diagnostic("prefill", "unused-field", message, "leave out one of them")


def _training_degrees(parallel: Parallel | None) -> Iterator[Diagnostic]:
    for name in fields_of(Parallel):
        if parallel and name not in DEGREES and getattr(parallel, name) is not None:
            yield parallel.diagnostic(name, "unused-field", f"`{name}` is for training", "leave it out")
