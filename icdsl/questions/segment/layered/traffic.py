"""A plan's step as the simulator's tasks: the passes in the schedule's order, then the gradients."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from icdsl.collectives import RoutedTraffic
from icdsl.cost.training.layers import Division, LayerShards
from icdsl.model.operator import VALUE_BYTES
from icdsl.questions.segment.layered.plan import LayeredPlan
from icdsl.questions.segment.layered.problem import SCHEDULE, Problem
from icdsl.questions.segment.layered.routes import Routes, TensorLayout, needs_moving
from icdsl.questions.segment.layered.space import group_of
from icdsl.sim.workload import Workload


class LayerTask(NamedTuple):
    """Something that a stage does for a layer: `amount` is the seconds of compute, or the size of the traffic."""

    layer: str
    amount: float
    traffic: RoutedTraffic | None = None
    repeats: float = 1

    @property
    def price(self) -> float:
        return self.repeats * float(self.traffic.price(self.amount)) if self.traffic else self.amount


class ActivationSend(NamedTuple):
    """A layer's output on its way to a later stage, and its gradient on the way back."""

    source: int
    target: int
    forward: LayerTask
    backward: LayerTask


@dataclass
class StageTasks:
    """What one stage does, each list in the order in which it runs."""

    forward: list[LayerTask] = field(default_factory=list)
    backward: list[LayerTask] = field(default_factory=list)
    #: Once a step: by layer, the exchange of its gradients, and then the update and the exchange of new weights.
    gradients: dict[str, LayerTask] = field(default_factory=dict)
    update: float = 0
    weights: list[LayerTask] = field(default_factory=list)


class PassTasks(NamedTuple):
    """A pass, or the closing, of a stage: from the end of one task to the end of another."""

    stage: int
    kind: str
    first: int
    last: int


class LayeredStep:
    """Unless `exact`, the flows of a transfer are one, and a pass that repeats is a delay."""

    def __init__(self, problem: Problem, plan: LayeredPlan, routes: Routes, exact: bool) -> None:
        self.problem, self.plan, self.routes, self.exact = problem, plan, routes, exact
        self.shape = problem.shape(plan.parallel.pipeline, plan.parallel.micro_batch)
        self.micro_batches: int = self.shape.micro_batches
        self.vertices = {vertex.name: vertex for vertex in problem.space.vertices}
        self.groups = [group_of([problem.numbers[name] for name in stage.devices]) for stage in plan.stages]
        self.homes = {name: index for index, stage in enumerate(plan.stages) for name in stage.operators}
        self.sends: list[ActivationSend] = []
        self.work = [self._work(index) for index in range(plan.parallel.pipeline)]

    def add_to(self, workload: Workload) -> list[PassTasks]:
        delays = {} if self.exact or self.micro_batches == 1 else self._probe()
        spans, arrivals = list[PassTasks](), defaultdict[tuple[int, str, int], list[int]](list)
        latest = [workload.compute(0)] * self.plan.parallel.pipeline
        for stage, (kind, _, number) in SCHEDULE.replay(self.shape):
            first = workload.compute(0, [latest[stage], *arrivals.pop((stage, kind, number), ())])
            final, work = number == self.micro_batches - 1, self.work[stage]
            last = queue = first
            for task in [LayerTask("", delays[stage, kind])] if delays and not final else getattr(work, kind):
                last = self._add(workload, task, [last], "split")
                if final and kind == "backward" and not task.traffic and task.layer in work.gradients:
                    early = _part(work.gradients[task.layer], self.problem.software.data_overlap)
                    queue = self._add(workload, early, [last, queue], "gradients")
            for each in self.sends:
                sender, receiver = (each.source, each.target) if kind == "forward" else (each.target, each.source)
                if sender == stage:
                    last = self._add(workload, getattr(each, kind), [last], "handover")
                    arrivals[receiver, kind, number].append(last)
            spans.append(PassTasks(stage, kind, first, last))
            latest[stage] = last
            if final and kind == "backward":
                spans.append(PassTasks(stage, "closing", last, self._close(workload, work, [last, queue])))
        return spans

    def folded_traffic(self) -> Workload:
        """The transfers of the passes that are only a delay, in no order."""
        workload, passes = Workload(self.routes.network), 0 if self.exact else self.micro_batches - 1
        for task in (task for work in self.work for task in (*work.forward, *work.backward) if task.traffic):
            self._add(workload, task._replace(repeats=task.repeats * passes), [], "split")
        return workload

    def _probe(self) -> dict[tuple[int, str], float]:
        """The seconds of each stage's passes, simulated once with the other stages' beside them."""
        workload, ends = Workload(self.routes.network), {}
        for stage, work in enumerate(self.work):
            last = workload.compute(0)
            for kind in ("forward", "backward"):
                first = last
                for task in getattr(work, kind):
                    last = self._add(workload, task, [last], "split")
                ends[stage, kind] = first, last
        finish = workload.run().finish
        return {key: float(finish[last] - finish[first]) for key, (first, last) in ends.items()}

    def _close(self, workload: Workload, work: StageTasks, after: list[int]) -> int:
        last = workload.compute(0, after)
        for task in work.gradients.values():
            last = self._add(workload, _part(task, 1 - self.problem.software.data_overlap), [last], "gradients")
        last = workload.compute(work.update, [last])
        for task in work.weights:
            last = self._add(workload, task, [last], "weights")
        return last

    def _add(self, workload: Workload, task: LayerTask, after: Iterable[int], purpose: str) -> int:
        if task.traffic is None:
            return workload.compute(task.amount, after)
        name = f"{task.layer} {purpose}"
        return workload.transfer(task.traffic, task.amount, after, name=name, count=task.repeats, folded=not self.exact)

    def _work(self, index: int) -> StageTasks:
        problem, routes, work = self.problem, self.routes, StageTasks()
        stage, group = self.plan.stages[index], self.groups[index]
        splits, sharded = [stage.parallel[name] for name in stage.operators], self.plan.parallel.sharding == "zero1"
        divided = [(self.vertices[n], Division(s.by, s.tensor)) for n, s in zip(stage.operators, splits, strict=True)]
        shards, data = LayerShards.of(divided), np.array([split.data for split in splits])
        samples = -(-self.plan.parallel.micro_batch // data)
        forward, backward = problem.passes(group, shards, samples)
        gathered, summed, moved = shards.gathered(samples), shards.summed(samples), set[tuple[str, int]]()
        for at, (vertex, division) in enumerate(divided):
            name, tensor = vertex.name, division.tensor
            for source in (problem.space.vertices[source].name for source in vertex.sources):
                if (source, tensor) not in moved and needs_moving(self._layout(source), group, division):
                    moved.add((source, tensor))
                    self._move(source, name, work)
            gather, scatter = (routes.within(op, group, tensor) for op in ("all_gather", "reduce_scatter"))
            # The backward pass is written down in reverse, and each collective there is the other's mirror.
            work.forward += _around(LayerTask(name, forward[at]), gathered[at], gather, summed[at], scatter)
            work.backward += _around(LayerTask(name, backward[at]), gathered[at], scatter, summed[at], gather)
            if data[at] > 1 and (buckets := shards.parameters[at] / problem.bucket):
                reduction = routes.across("reduce_scatter" if sharded else "all_reduce", group, tensor)
                work.gradients[name] = LayerTask(name, problem.reduced_bytes * problem.bucket, reduction, buckets)
                if sharded:
                    sharing = routes.across("all_gather", group, tensor)
                    work.weights.append(LayerTask(name, VALUE_BYTES * problem.bucket, sharing, buckets))
        work.backward.reverse()
        work.update = float(problem.update(group, shards, data if sharded else 1).sum())
        return work

    def _layout(self, layer: str) -> TensorLayout:
        return self.groups[self.homes[layer]], self.plan.stages[self.homes[layer]].parallel[layer].tensor

    def _move(self, source: str, taker: str, work: StageTasks) -> None:
        old, new = self._layout(source), self._layout(taker)
        size = self.plan.parallel.micro_batch * self.vertices[source].size
        there, back = (LayerTask(source, size, self.routes.move(*way)) for way in ((old, new), (new, old)))
        if self.homes[source] == self.homes[taker]:
            work.forward.append(there)
            work.backward.append(back)
        else:
            self.sends.append(ActivationSend(self.homes[source], self.homes[taker], there, back))


def _part(task: LayerTask, share: float) -> LayerTask:
    return task._replace(repeats=task.repeats * share)


def _around(
    compute: LayerTask, taken: float, before: RoutedTraffic, given: float, after: RoutedTraffic
) -> list[LayerTask]:
    """A layer's compute, between the collectives on so many bytes of its input and of its output."""
    tasks = LayerTask(compute.layer, taken, before), compute, LayerTask(compute.layer, given, after)
    return [task for task in tasks if task.amount or not task.traffic]
