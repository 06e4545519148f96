"""A plan's decisions, as users save and edit them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from icdsl.base.codec import Count, Finite, Index


class Degrees(Struct, frozen=True):
    """A replica has `tensor` x `data` x `pipeline` devices. `data` counts the ranks of data-parallel attention."""

    tensor: Count
    pipeline: Count = 1
    expert: Count = 1
    data: Count = 1


class PlacedReplica(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """`devices` are in rank order. A prefill replica's `load` is the most that it is sent, over its peak rate."""

    role: Literal["both", "prefill", "decode"]
    parallel: Degrees
    #: A layer's slots for copies of experts.
    spare_experts: Index = 0
    draft_tokens: Index = 0
    #: Of all its ranks together.
    concurrency: Count
    load: Finite | None = None
    #: The part of its role's requests that the router sends it. It is worked out, and an edit to it changes nothing.
    share: Finite | None = None
    devices: tuple[str, ...]


class Router(Struct, frozen=True):
    """The flags of vLLM's and SGLang's routers. These defaults send a request where the fewest are in flight.

    "cache_aware" sends it where more than `cache_threshold` of its prompt went before, unless the most and the fewest
    requests in flight differ by more than both `balance` thresholds. At full load, a `weighted` balancer keeps the
    requests in flight on the replicas that decode in proportion to their `concurrency`.
    """

    policy: Literal["round_robin", "cache_aware"] = "cache_aware"
    cache_threshold: Annotated[float, Meta(ge=0, le=1)] = 0.3
    balance_abs_threshold: Index = 0
    balance_rel_threshold: Annotated[float, Meta(ge=1, le=1e9)] = 1.0
    weighted: bool = False


class Plan(Struct, frozen=True):
    """A serving plan. Its replicas all have the role "both" or, if it is disaggregated, "prefill" and "decode"."""

    replicas: tuple[PlacedReplica, ...]
    router: Router = Router()
