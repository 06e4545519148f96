"""A `serve` question's traffic, as a steady load beside the rest of a simulation."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from icdsl.answer import Answer
from icdsl.base.arrays import Ints
from icdsl.base.codec import decode
from icdsl.collectives import Network
from icdsl.questions.serve.plan import Plan
from icdsl.questions.serve.problem import problem_of
from icdsl.questions.serve.steady_traffic import streams
from icdsl.questions.simulate.traffic import Scheduled
from icdsl.sim.run import Run
from icdsl.sim.workload import Workload
from icdsl.spec import Cluster, Serve

#: The run is cut into so many intervals, and each one's bytes are sent together at its start.
INTERVALS = 32


class Bursts(NamedTuple):
    whole: Scheduled
    seconds: float
    #: [burst, 2]: the task at which each is due, and the one that ends it.
    tasks: Ints


class Service:
    def __init__(self, name: str, question: Serve, answer: Answer, cluster: Cluster, network: Network) -> None:
        self.name, self._network = name, network
        problem, plan = problem_of(replace(question, on=cluster)), decode(answer.plan, Plan, "plan")
        self._streams = streams(problem, plan, answer.metrics["requests_per_second"], network)

    def add_to(self, workload: Workload, seconds: float) -> Bursts:
        """An interval's bytes wait for those of the one before."""
        first, ends, tasks = workload.compute(0.0), [], []
        for stream in self._streams:
            # One operation stands for many. Their latencies lie in the replicas' steps, and load no link.
            last, size = first, stream.size * stream.per_second * seconds / INTERVALS
            for interval in range(INTERVALS):
                due, name = workload.compute(0.0, start=interval * seconds / INTERVALS), f"{self.name} {stream.name}"
                last = workload.transfer(stream.traffic, size, (due, last), name=name, folded=True)
                tasks.append((due, last))
            ends.append(last)
        whole = Scheduled(first, workload.compute(0.0, (first, *ends)))
        return Bursts(whole, seconds, np.array(tasks, np.int64).reshape(-1, 2))

    def slowdown(self, bursts: Bursts, run: Run, until: float, should_stop: Callable[[], bool]) -> float:
        """The time of its traffic that was due before `until`, over that of the same alone on the healthy fabric."""
        if not self._streams:
            return 1.0
        alone = Workload(self._network)
        own = self.add_to(alone, bursts.seconds).tasks
        times = run.finish[bursts.tasks], alone.run(should_stop=should_stop).finish[own]
        shared, unshared = (np.diff(each)[times[0][:, 0] <= until].sum() for each in times)
        return float(shared / unshared) if unshared else 1.0
