"""The requests that are simulated: a trace or a Poisson process, repeated without end, and one stretch of that.

The stretch begins with a warm-up and ends with a cool-down, so that the requests that count meet a system in use.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from icdsl.base.arrays import Floats, Ints, spread, starts
from icdsl.questions.serve.demand import Demand
from icdsl.sim.requests.inputs import Traffic

#: The requests of a Poisson process that count, at least: 80 of them lie past the 99th percentile.
POISSON_REQUESTS = 8000
#: The warm-up has this many times the requests that can be in flight, within these limits.
_WARM_UP, _FEWEST, _MOST = 3, 2**10, 2**18
#: An excerpt of a long trace has so many windows, of so many requests.
_WINDOWS, _WINDOW = 8, 2500


@dataclass(frozen=True, eq=False)
class Stretch:
    traffic: Traffic
    #: The requests that count, and the seconds in which they arrive.
    counted: slice
    duration: float

    def slowed(self, factor: float) -> "Stretch":
        return Stretch(
            replace(self.traffic, arrivals=self.traffic.arrivals * factor), self.counted, self.duration * factor
        )


def stretch_of(demand: Demand, rate: float, in_flight: float, *, excerpt: bool = False) -> Stretch:
    """`excerpt` shortens a long trace, for a search."""
    warm_up = min(max(2 ** math.ceil(math.log2(1 + _WARM_UP * in_flight)), _FEWEST), _MOST)
    return _at_unit_rate(demand, warm_up, excerpt).slowed(1 / rate)


@lru_cache(maxsize=8)
def _at_unit_rate(demand: Demand, warm_up: int, excerpt: bool) -> Stretch:
    gaps, prompts, outputs = _period(demand, warm_up)
    chosen = _windows(gaps, prompts) if excerpt and demand.trace else np.arange(len(gaps))
    count = len(chosen) * math.ceil(warm_up / len(chosen))
    turns, places = np.divmod(np.arange(-warm_up, count + warm_up // 2), len(chosen))
    own, prefix = chosen[places], 0 if demand.trace else demand.cached
    traffic = Traffic(np.cumsum(gaps[own]), prompts[own], outputs[own], prefix=prefix)
    if (trace := demand.trace) and demand.shares_blocks:
        # Each repeat has prefixes of its own.
        request, place = spread(trace.block_counts[own])
        blocks = trace.blocks[starts(trace.block_counts)[own][request] + place]
        _, blocks = np.unique(blocks + turns[request] * (trace.blocks.max() + 1), return_inverse=True)
        traffic = replace(traffic, blocks=blocks, block_counts=trace.block_counts[own], block_tokens=trace.block_tokens)
    return Stretch(traffic, slice(warm_up, warm_up + count), float(gaps[own[warm_up : warm_up + count]].sum()))


def _period(demand: Demand, least: int) -> tuple[Floats, Ints, Ints]:
    """Each request's time since the one before, at a mean of 1, and its lengths."""
    if trace := demand.trace:
        prompts, outputs = trace.prompts, trace.outputs
    else:
        totals = np.arange(max(POISSON_REQUESTS, least) + 1)
        prompts, outputs = (np.diff(np.rint(mean * totals)).astype(np.int64) for mean in (demand.prompt, demand.output))
    if trace and trace.arrivals[-1]:
        gaps = np.diff(trace.arrivals, prepend=0)
        gaps[0] = gaps[1:].mean()
    else:
        gaps = np.random.default_rng(0).exponential(size=len(prompts))
    return gaps / gaps.mean(), prompts, outputs


def _windows(gaps: Floats, prompts: Ints) -> Ints:
    """The requests of windows that range evenly from the trace's quietest to its busiest."""
    if len(gaps) <= _WINDOWS * _WINDOW:
        return np.arange(len(gaps))
    windows = np.arange(len(gaps) - len(gaps) % _WINDOW).reshape(-1, _WINDOW)
    ranked = np.argsort(-gaps[windows].sum(1) / prompts[windows].sum(1), kind="stable")
    return np.sort(windows[ranked[np.linspace(0, len(ranked) - 1, _WINDOWS).round().astype(int)]].ravel())
