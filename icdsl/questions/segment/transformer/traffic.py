"""A plan's step as the simulator's tasks.

Each stage runs its passes in the schedule's order. Between stages, and between replicas once a step, the traffic is
always flows. What runs inside a pass depends on the level of detail:

folded   each collective is simulated once, with all the groups that run beside it, and most passes are a delay;
flows    collectives are flows, so that faults and other traffic meet them; like replicas and layers run as one;
exact    every replica runs every operator, and every group is a flow of its own.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import chain, product
from typing import Literal

import numpy as np

from icdsl.base.diagnostics import SpecError
from icdsl.collectives import Network, RoutedTraffic
from icdsl.collectives.dispatch import Op
from icdsl.cost.prices import groups
from icdsl.cost.schedules.schedule import Action
from icdsl.cost.training.passes import Pass
from icdsl.cost.training.split import ZERO2, Axis, Split, schedule_of
from icdsl.model.operator import Operator
from icdsl.questions.segment.transformer.plan import Plan
from icdsl.questions.segment.transformer.problem import Problem
from icdsl.questions.segment.transformer.stagework import Call, StageWork
from icdsl.sim.run import Run
from icdsl.sim.workload import Workload

Detail = Literal["folded", "flows", "exact"]

#: Operators, times micro-batches, times devices. An exact step of this size takes minutes and some gigabytes.
MOST_EXACT = 4_000_000
#: Forward passes of all replicas. Past this, they run as one even under ECMP, each send as slow as their slowest.
MOST_APART = 50_000
#: With more than this, one micro-batch's dispatch is under about 1% of a step.
FEW_MICRO_BATCHES = 32


@dataclass
class Marks:
    """The tasks by which a step's parts are found in its run."""

    #: (stage, forward, first task, last task) of each pass of the first replica.
    passes: list[tuple[int, bool, int, int]] = field(default_factory=list)
    #: By stage, the optimizer's task.
    updates: list[int] = field(default_factory=list)
    end: int = 0
    #: How many of the first replica's passes are only a delay, by stage, chunk and whether they are forward.
    delays: Counter[tuple[int, int, bool]] = field(default_factory=Counter)


class Step:
    """One training step of a plan that has passed the checker."""

    def __init__(self, problem: Problem, plan: Plan, network: Network, detail: Detail) -> None:
        self.problem, self.plan, self.split, self.network, self.detail = problem, plan, plan.split, network, detail
        self.schedule, self.shape = schedule_of(plan.split), plan.split.shape(problem.space.global_batch)
        self.micro_batches: int = self.shape.micro_batches
        #: [stage][chunk], and [stage].
        self.chunks = [[problem.chunk(chunk, s.split) for chunk in s.chunks] for s in plan.stages]
        self.operators = [[operator for chunk in chunks for operator in chunk] for chunks in self.chunks]
        #: [stage]. Stages that are alike share one.
        self.work = list(self._work())
        lanes = self._lanes()
        self.lanes = range(lanes)
        #: [stage][lane, rank]. A lane's devices exchange nothing with another's until the step closes.
        self.devices = [np.reshape([problem.numbers[name] for name in s.devices], (lanes, -1)) for s in plan.stages]
        self.collective, self.send, self.passes = cache(self._collective), cache(self._send), cache(self._passes)
        size = self.micro_batches * sum(len(stage.operators) * len(stage.devices) for stage in plan.stages)
        if detail == "exact" and size > MOST_EXACT:
            message = f"an exact step would run {size:,} operators on devices, and the limit is {MOST_EXACT:,}"
            raise SpecError(problem.question.diagnostic(None, "too-large", message, "leave `--exact` out"))

    def add_to(self, workload: Workload) -> Marks:
        return _Builder(self, workload).build()

    def folded_traffic(self, marks: Marks) -> Workload:
        """The collectives of the passes that were only a delay, in no order."""
        workload, counts = Workload(self.network), defaultdict[tuple[int, Call], float](float)
        for (stage, chunk, forward), passes in marks.delays.items():
            for operator, times in Counter(self.chunks[stage][chunk]).items():
                calls = self.work[stage].calls(operator, forward)
                for call, count in chain(calls.blocking.items(), calls.beside.items(), calls.around.items()):
                    counts[stage, call] += passes * times * count
        for (stage, (axis, op, size)), count in counts.items():
            traffic = self.collective(axis, op, (stage,), None)
            workload.transfer(traffic, size, name=f"{axis} {op}", count=count, folded=True)
        return workload

    def reshards(self, source: int, target: int) -> bool:
        return _layout(self.work[source].split) != _layout(self.work[target].split)

    def activation_send(self, source: int, target: int) -> tuple[float, float]:
        """What a device of the source sends, and the size of the all-gather that then makes it whole."""
        resharded = self.reshards(source, target)
        return self.work[source].activation_send(resharded)[0], self.work[target].activation_send(resharded)[1]

    @cached_property
    def probe(self) -> tuple[dict[StageWork, dict[Call, float]], Run]:
        """The seconds of each collective of a pass when like stages all run it at once, and the run that shows them."""
        workload, ends = Workload(self.network), dict[StageWork, dict[Call, tuple[int, int]]]()
        last = workload.compute(0.0)
        for work in dict.fromkeys(self.work):
            stages, own = tuple(s for s, other in enumerate(self.work) if other is work), ends.setdefault(work, {})
            for operator, forward in product(dict.fromkeys(chain(*(self.operators[s] for s in stages))), (True, False)):
                calls = work.calls(operator, forward)
                for call in (call for call in (*calls.blocking, *calls.beside, *calls.around) if call not in own):
                    axis, op, size = call
                    traffic = self.collective(axis, op, stages, None)
                    own[call] = last, workload.transfer(traffic, size, [last], name=f"{axis} {op}", folded=True)
                    last = own[call][1]
        run = workload.run()
        seconds = {
            work: {call: float(run.finish[end] - run.finish[start]) for call, (start, end) in own.items()}
            for work, own in ends.items()
        }
        return seconds, run

    def _work(self) -> Iterator[StageWork]:
        alike: dict[object, StageWork] = {}
        for stage in self.plan.stages:
            pools = [pool for pool, _ in self.problem.census(stage.devices)]
            key = stage.split, *(pool.device for pool in pools)
            if key not in alike:
                alike[key] = StageWork(self.problem, stage.split, pools)
            yield alike[key]

    def _lanes(self) -> int:
        split = self.split
        if split.sharding >= ZERO2 or any(stage.split != split for stage in self.plan.stages):
            return 1
        lanes = split.stage_devices // math.lcm(split.tensor * split.context, split.expert * split.expert_tensor)
        # Under ECMP no two replicas are alike: each has its own collisions between its stages.
        hashed = self.network.topology.fabric.routing == "ecmp" and split.pipeline > 1
        apart = hashed and lanes * split.chunks * self.micro_batches <= MOST_APART
        return lanes if apart or self.detail == "exact" else 1

    def _passes(self, work: StageWork, operator: Operator) -> list[Pass]:
        """An operator's two passes, with the simulator's times for its collectives."""
        return work.passes(operator, self.probe[0][work])

    def _collective(self, axis: Axis, op: Op, stages: tuple[int, ...], lane: int | None) -> RoutedTraffic:
        """`op` along an axis, in one lane of stages that are split alike; or, for None, in all their lanes."""
        devices = np.ravel([self.devices[stage][slice(None) if lane is None else lane] for stage in stages])
        return self.network.collective(op, groups(devices, *replace(self.work[stages[0]].split, order=0).group(axis)))

    def _send(self, source: int, target: int, lane: int) -> RoutedTraffic:
        """Each device has an equal run of the tokens, in rank order, and sends to those whose runs meet its own."""
        senders, receivers = self.devices[source][lane], self.devices[target][lane]
        count, others = len(senders), len(receivers)
        edges = np.union1d(np.arange(count + 1) * others, np.arange(others + 1) * count)
        starts, shares = edges[:-1], np.diff(edges) / others
        return self.network.sends(senders[starts // others], receivers[starts // count], shares)


def _layout(split: Split[int]) -> tuple[int, ...]:
    """What decides which tokens a device holds between operators."""
    return split.tensor, split.context, split.data, split.sequence_parallel


class _Builder:
    """Adds a step's tasks to a workload, each after all that it waits for."""

    def __init__(self, step: Step, workload: Workload) -> None:
        self.step, self.workload, self.marks = step, workload, Marks()
        self.stages, self.folded = range(step.split.pipeline), step.detail != "exact"
        self.activation_send = cache(step.activation_send)
        self.overlapped = (
            bool(step.schedule.overlaps_sends(step.shape)) and step.problem.training.software.pipeline_overlap
        )
        #: By lane, the task that brings a pass its input: by direction, chunk of the model, and micro-batch.
        self.inputs: dict[tuple[bool, int, int], list[int]] = {}
        #: [stage][lane]: the last task of each. [stage]: the last of its gradient traffic. [stage][chunk]: weights.
        self.last: list[list[int]] = []
        self.reduced: list[int] = []
        self.gathered: list[list[int]] = []
        self.duration, self.delayed = cache(self._duration), cache(self._delayed)
        self.placed = step.schedule.placement(step.split.pipeline, step.split.interleave).T.tolist()
        self.homes = step.plan.homes
        self.contended = step.split.expert > 1 and step.micro_batches <= FEW_MICRO_BATCHES

    def build(self) -> Marks:
        for stage in self.stages:
            self._open(stage)
        for stage, action in self.step.schedule.replay(self.step.shape):
            self._add(stage, action)
        self._close()
        return self.marks

    def _open(self, stage: int) -> None:
        step, work, chunks = self.step, self.step.work[stage], self.step.chunks[stage]
        blocking = work.closing_calls(step.operators[stage], True).blocking
        task = self._exchange(blocking, stage, None, self.workload.compute(0.0))
        self.last.append([task for _ in step.lanes])
        self.reduced.append(task)
        self.gathered.append([])
        for chunk in chunks:
            task = self._exchange(work.closing_calls(chunk, True).beside, stage, None, task)
            self.gathered[stage].append(task)

    def _add(self, stage: int, action: Action) -> None:
        """This pass, in every lane."""
        step, workload, split, forward = self.step, self.workload, self.step.split, action.kind == "forward"
        chunk, way = self.placed[stage][action.chunk], 1 if forward else -1
        inputs, starts, sent = self.inputs.pop((forward, chunk, action.micro_batch), None), [], []
        target = self.homes[chunk + way] if action.kind != "weights" and 0 <= chunk + way < split.chunks else stage
        for lane in step.lanes:
            after = [self.last[stage][lane], *(inputs[lane : lane + 1] if inputs else ())]
            first, last = self._pass(stage, lane, action, after)
            starts += after
            if forward and action.micro_batch == 0:
                last = workload.compute(0.0, (last, self.gathered[stage][action.chunk]))
            if lane == 0:
                self.marks.passes.append((stage, forward, first, last))
            if target != stage:
                sent.append(self._send(stage, target, lane, last))
            self.last[stage][lane] = sent[-1] if sent and not self.overlapped else last
        if sent:
            self.inputs[forward, chunk + way, action.micro_batch] = sent
        if action.kind in ("backward", "weights") and action.micro_batch == step.micro_batches - 1:
            calls = step.work[stage].closing_calls(step.chunks[stage][action.chunk], False).beside
            self.reduced[stage] = self._exchange(
                calls, stage, None, workload.compute(0.0, [*starts, self.reduced[stage]])
            )

    def _pass(self, stage: int, lane: int, action: Action, after: Sequence[int]) -> tuple[int, int]:
        """The first and the last of its tasks."""
        step, workload, chunk, forward = self.step, self.workload, action.chunk, action.kind == "forward"
        put_off = self.delayed(stage, chunk) if action.kind in ("inputs", "weights") else 0
        is_delay = step.detail == "folded" and not (self.contended and self._meets_data_traffic(action))
        if is_delay or action.kind == "weights":
            seconds = put_off if action.kind == "weights" else self.duration(stage, chunk, forward) - put_off
            task = workload.compute(seconds, after)
            self.marks.delays[stage, chunk, forward] += lane == 0 and action.kind != "weights"
            return task, task
        operators = step.chunks[stage][chunk][:: 1 if forward else -1]
        first = task = around = workload.compute(0.0, after)
        for operator, times in Counter(operators).items() if self.folded else ((each, 1) for each in operators):
            calls = step.work[stage].calls(operator, forward)
            start = self._exchange(calls.blocking, stage, lane, task, times)
            busy = float(step.passes(step.work[stage], operator)[not forward].compute[0])
            busy -= step.work[stage].delayed(operator) if put_off else 0
            task = workload.compute(times * busy, (start,))
            if calls.beside:
                task = workload.compute(0.0, (task, self._exchange(calls.beside, stage, lane, start, times)))
            around = self._exchange(calls.around, stage, lane, around, times)
        return first, task if around == first else workload.compute(0.0, (task, around))

    def _meets_data_traffic(self, action: Action) -> bool:
        """The first forward pass dispatches tokens beside the weights' gather, and the last backward pass beside the
        gradients' reduction; under FSDP every pass does. They may share links, so these passes keep their flows."""
        step, last = self.step, self.step.micro_batches - 1
        return step.split.sharding >= ZERO2 or action.micro_batch == (0 if action.kind == "forward" else last)

    def _send(self, stage: int, target: int, lane: int, task: int) -> int:
        traffic, (sent, whole) = self.step.send(stage, target, lane), self.activation_send(stage, target)
        task = self.workload.transfer(traffic, sent, (task,), name="pipeline send", folded=self.folded)
        return self._exchange({("tensor", "all_gather", whole): 1}, target, lane, task) if whole else task

    def _duration(self, stage: int, chunk: int, forward: bool) -> float:
        work, held = self.step.work[stage], Counter(self.step.chunks[stage][chunk]).items()
        return sum(times * float(self.step.passes(work, operator)[not forward].time[0]) for operator, times in held)

    def _delayed(self, stage: int, chunk: int) -> float:
        return sum(map(self.step.work[stage].delayed, self.step.chunks[stage][chunk]))

    def _exchange(self, calls: dict[Call, float], stage: int, lane: int | None, task: int, times: int = 1) -> int:
        """The calls, one after another. Returns the task that ends the last."""
        for (axis, op, size), count in calls.items():
            traffic, name = self.step.collective(axis, op, (stage,), lane), f"{axis} {op}"
            task = self.workload.transfer(traffic, size, (task,), name=name, count=count * times, folded=self.folded)
        return task

    def _close(self) -> None:
        """The optimizer waits for every gradient, since it clips by the norm of them all."""
        step, workload, reduced = self.step, self.workload, []
        for stage, work in enumerate(step.work):
            blocking = work.closing_calls(step.operators[stage], False).blocking
            done = workload.compute(0.0, (*self.last[stage], self.reduced[stage]))
            reduced.append(self._exchange(blocking, stage, None, done))
        ends = reduced[0], reduced[-1]
        if step.work[0].tied and len(self.stages) > 1:
            for lane, (source, target) in product(step.lanes, ((0, self.stages[-1]), (self.stages[-1], 0))):
                traffic, tied = step.send(source, target, lane), step.work[source].tied
                reduced.append(workload.transfer(traffic, tied, ends, name="tied embedding", folded=self.folded))
        norm = workload.compute(0.0, reduced)
        self.marks.updates = [workload.compute(step.work[s].update(step.operators[s]), (norm,)) for s in self.stages]
        self.marks.end = workload.compute(0.0, self.marks.updates)
