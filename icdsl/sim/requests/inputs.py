"""What is simulated: the requests, the replicas and the router. Memory is counted in tokens of KV cache."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from icdsl.base.arrays import Floats, Ints

Policy = Literal["round_robin", "cache_aware"]


def _no_blocks() -> Ints:
    return np.zeros(0, np.int64)


@dataclass(frozen=True, eq=False)
class Traffic:
    """Arrays have an element for each request, in order of arrival."""

    arrivals: Floats
    prompts: Ints
    outputs: Ints
    #: The whole blocks of all prompts, in order. Two have one number if their prompts are the same up to their ends.
    blocks: Ints = field(default_factory=_no_blocks)
    #: How many of those each request has, if any has some.
    block_counts: Ints = field(default_factory=_no_blocks)
    block_tokens: int = 0
    #: The share of each prompt that every replica has cached.
    prefix: float = 0
    #: A closed loop: only so many arrive by themselves, and each of the others as one ends.
    clients: int | None = None


class Grid(NamedTuple):
    """The rising axes of the tables of step times, for one rank. Between and past their points, times are linear."""

    decodes: Floats
    prefills: Floats
    contexts: Floats


@dataclass(frozen=True, eq=False)
class StepTimes:
    """Seconds of a step in which every rank has the same batch."""

    #: [decodes, prefills].
    seconds: Floats
    #: [decodes, contexts] and [prefills, contexts]: what the mean context of those tokens adds.
    decode_context: Floats
    prefill_context: Floats
    #: [decodes, prefills]: how long after a pipeline can take its next step this one's prompts leave it.
    drain: Floats
    #: [decodes, prefills]: the part of `seconds` that the other ranks' tokens cause.
    shared: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class Server:
    """A replica. Its data-parallel ranks step together, and each has a queue, a batch and a KV cache of its own."""

    times: StepTimes
    role: Literal["both", "prefill", "decode"] = "both"
    ranks: int = 1
    #: Of each rank: the most running requests, the most tokens of prompts in a step, and the KV cache's size.
    concurrency: int
    batch_tokens: int
    capacity: float = math.inf
    #: Whether requests decode in a step that has a prompt. If not, they wait until no prompt does.
    mixes_prefill: bool = True
    #: What a request holds beside its tokens: recurrent state, and the unused part of its last page.
    state: float = 0
    #: Tokens drafted in each step, and the chance that one is accepted if those before it were.
    drafts: int = 0
    acceptance: float = 0
    #: The further steps by which a busy engine's host, which works ahead of the devices, delays a new request.
    lag_steps: float = 0
    #: For each token of a KV cache: the seconds that it takes of a rank's links, and the least that it is on its way.
    link_time: float = 0
    transfer_time: float = 0


@dataclass(frozen=True)
class Routing:
    """The settings of vLLM's and SGLang's routers. These defaults send a request where the fewest are in flight.

    "cache_aware" sends it where the longest part of its prompt went before, if that is more than `cache_threshold` of
    it, unless the most and the fewest requests in flight differ by more than both `balance` thresholds.
    """

    policy: Policy = "cache_aware"
    cache_threshold: float = 0.3
    balance_abs_threshold: int = 0
    balance_rel_threshold: float = 1.0
    #: Disaggregated, a router picks both replicas when a request arrives, and counts it at each until it leaves that
    #: one. SGLang's counts a streamed request at both, and only from the end of its prefill to its last token.
    counts_late: bool = False
