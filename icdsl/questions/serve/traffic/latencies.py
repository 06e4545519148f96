"""A stretch of requests through some replicas, and the latencies that they meet."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.questions.serve.engines import counts_late
from icdsl.questions.serve.plan import Router
from icdsl.questions.serve.traffic.arrivals import Stretch
from icdsl.sim.requests.inputs import Grid, Routing, Server
from icdsl.sim.requests.simulation import Served, simulate
from icdsl.spec.serve import PERCENTILES
from icdsl.spec.software import Serving

#: The replicas fall behind if the same requests, a repeat of the traffic later, take longer by this share of the time
#: between the two. It is about the share by which the rate exceeds what they carry.
MOST_GROWTH = 0.005


@dataclass(frozen=True, eq=False)
class Latencies:
    stretch: Stretch
    served: Served
    #: What every request's first token takes beside the simulated time.
    delay: float

    @cached_property
    def refused(self) -> int:
        """The requests that fit no KV cache of the replica that they were sent to."""
        return int(np.isinf(self.served.request_time[self.stretch.counted]).sum())

    @cached_property
    def growth(self) -> float:
        """Seconds by which latency grows in a second, from the end of the warm-up to the end of the stretch."""
        counted, times = self.stretch.counted, np.nan_to_num(self.served.request_time, posinf=0)
        before, after = (times[end - counted.start // 4 : end].mean() for end in (counted.start, counted.stop))
        return float(after - before) / max(self.stretch.duration, float(before))

    @cached_property
    def times(self) -> dict[str, Floats]:
        """Of each request that counts. One with a single token has no `token_time`."""
        first, whole, outputs = (
            self.counted(each)
            for each in (self.served.first_token_time, self.served.request_time, self.stretch.traffic.outputs)
        )
        token = (whole - first)[outputs > 1] / (outputs[outputs > 1] - 1)
        return {"first_token_time": first + self.delay, "token_time": token, "request_time": whole + self.delay}

    @cached_property
    def metrics(self) -> dict[str, float]:
        prompts, found = self.counted(self.stretch.traffic.prompts), {}
        for name, times in self.times.items():
            own = times if len(times) else np.zeros(1)
            found[name] = float(own.mean())
            found |= zip(
                (f"{name}_p{each}" for each in PERCENTILES), np.percentile(own, PERCENTILES).tolist(), strict=True
            )
        return found | {"cache_hit_rate": float(self.counted(self.served.hits).sum() / max(prompts.sum(), 1))}

    def counted(self, values: np.ndarray) -> np.ndarray:
        """Of the requests that count and were served."""
        own = self.stretch.counted
        return np.asarray(values[own][self.served.request_time[own] < math.inf])


def latencies_of(
    stretch: Stretch,
    servers: Sequence[Server],
    grid: Grid,
    router: Router,
    engine: Serving,
    checkpoint: Callable[[], None] = lambda: None,
) -> Latencies:
    thresholds = router.cache_threshold, router.balance_abs_threshold, router.balance_rel_threshold
    routing = Routing(router.policy, *thresholds, counts_late=counts_late(engine.engine))
    host = {"overhead": engine.request_overhead, "tokenize_time": engine.tokenize_time}
    served = simulate(stretch.traffic, servers, grid, routing, **host, checkpoint=checkpoint)
    return Latencies(stretch, served, engine.handoff_time * (servers[0].role != "both"))
