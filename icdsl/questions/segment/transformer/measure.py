"""A plan's figures: its memory by the checker, and its time by the simulator."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from icdsl.answer import Finding
from icdsl.base.codec import encode
from icdsl.collectives import Network
from icdsl.cost.training.compute import PASSES_OF_FLOPS
from icdsl.model.operator import Positions
from icdsl.questions.fabric import with_network
from icdsl.questions.measurement import Measurement
from icdsl.questions.ranges import with_ranges
from icdsl.questions.segment.details import TIMELINE_PASSES, Memory, TimelineBar, timeline_of
from icdsl.questions.segment.metrics import step_metrics
from icdsl.questions.segment.transformer.check import allocated, capacities, host_memories, memories
from icdsl.questions.segment.transformer.conditions import conditions_of
from icdsl.questions.segment.transformer.details import Cut, StageDetails, TransformerDetails
from icdsl.questions.segment.transformer.plan import Plan
from icdsl.questions.segment.transformer.problem import Problem
from icdsl.questions.segment.transformer.traffic import Detail, Marks, Step
from icdsl.sim.run import Run
from icdsl.sim.workload import Workload

_KINDS = {"expert_tensor": "expert", "expert_data": "data", "replica": "data"}


@dataclass(frozen=True)
class Measured:
    problem: Problem
    plan: Plan
    step: Step
    marks: Marks
    run: Run

    @property
    def step_time(self) -> float:
        return float(self.run.finish[self.marks.end])

    @cached_property
    def memory(self) -> list[Memory]:
        return memories(self.problem, self.plan)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """All but the network's."""
        problem, sequence = self.problem, self.problem.space.sequence
        devices = {pool.device: count for pool, count in problem.census(self.plan.devices)}
        operators, length = problem.operators.values(), problem.training.attended
        flops = sequence * sum(operator.step_flops(length) for operator in operators) / PASSES_OF_FLOPS
        # Megatron's log counts only the keys that the causal mask leaves.
        mixers = [(each.mixer, 1 if each.backward else 1 / PASSES_OF_FLOPS) for each in operators if each.mixer]
        masked = sum(
            share * (each.flops(length) - each.prefill_flops(Positions(0, length), 1)) for each, share in mixers
        )
        # A checkpoint holds only what is trained.
        trained = problem.trained_parameters
        metrics = step_metrics(
            problem.question, trained, flops, devices, self.memory, self.step_time, sequence * masked
        )
        metrics |= {"parameters": problem.parameters, "allocated_memory": allocated(problem, self.plan)}
        if trained != problem.parameters:
            metrics["trained_parameters"] = trained
        if offloaded := host_memories(problem, self.plan):
            metrics["host_memory"] = max(offloaded.values())
        return metrics

    def measurement(self) -> Measurement:
        """All the figures, with what explains them."""
        problem = self.problem
        alike = {pool.device.memory for pool in problem.pools} == {problem.capacity}
        details = TransformerDetails(
            stages=tuple(self._stages()),
            cuts=tuple(self._cuts()),
            capacity=problem.capacity if alike else None,
            memory_limit=problem.memory_limit if alike else None,
            time=self.time_by_kind(),
            timeline=tuple(self.bars()),
        )
        run = self.step.folded_traffic(self.marks).counted_in(self.run)
        figures = with_network(Measurement(self.metrics, details=encode(details)), run, problem.question)
        devices = [pool.device for pool, _ in problem.census(self.plan.devices)]
        figures = with_ranges(figures, conditions_of(problem, [stage.split for stage in self.plan.stages], devices))
        return figures | self._folded(figures) if self.step.detail == "folded" else figures

    def time_by_kind(self) -> dict[str, float]:
        """The step as its busiest stage spends it. Traffic counts only where it does not hide behind compute."""
        step, (stages, _, starts, finishes) = self.step, self._passes
        seconds = self._in_passes(int(np.bincount(stages, finishes - starts).argmax()))
        optimizer = self.step_time - float(self.run.ready[self.marks.updates[0]])
        seconds["data traffic"] += float(starts.min() + self.step_time - optimizer - finishes.max())
        seconds["optimizer"] = optimizer
        rest = self.step_time - sum(seconds.values())
        seconds["pipeline bubble" if len(step.chunks) > 1 else "data traffic"] += rest
        return {kind: time for kind, time in seconds.items() if time > self.step_time * 1e-9}

    def bars(self) -> Iterator[TimelineBar]:
        """The passes of each stage."""
        stages, forward, starts, finishes = self._passes
        for stage in range(len(self.plan.stages)):
            own = np.flatnonzero(stages == stage)
            spans = [("forward" if forward[index] else "backward", starts[index], finishes[index]) for index in own]
            yield from timeline_of(stage, spans, max(1, TIMELINE_PASSES // (2 * len(self.plan.stages))))
            yield TimelineBar(stage, "closing", float(spans[-1][2]), float(self.run.finish[self.marks.updates[stage]]))

    @cached_property
    def _passes(self) -> tuple[Any, ...]:
        """Arrays by pass: its stage, whether it is forward, its start and its finish."""
        stages, forward, first, last = np.array(self.marks.passes).T
        return stages, forward, self.run.ready[first], self.run.finish[last]

    def _in_passes(self, stage: int) -> defaultdict[str, float]:
        """A stage's seconds in its passes, by kind."""
        step, work, seconds = self.step, self.step.work[stage], defaultdict[str, float](float)
        for operator, times in Counter(step.operators[stage]).items():
            count = times * step.micro_batches
            for backward, each in enumerate(step.passes(work, operator)):
                again = work.compute(operator, not backward) - work.compute(operator, not backward, recompute=False)
                seconds["compute"] += count * (float(each.compute[0] - each.offload[0]) - again)
                seconds["offload"] += count * float(each.offload[0])
                seconds["recompute"] += count * again
                for axis, exposed in each.exposed().items():
                    seconds[f"{_KINDS.get(axis, axis)} traffic"] += count * float(exposed[0])
        return seconds

    def _stages(self) -> Iterator[StageDetails]:
        stages, _, starts, finishes = self._passes
        updates = self.run.finish[self.marks.updates] - self.run.ready[self.marks.updates]
        busy, layers = (np.bincount(stages, finishes - starts) + updates).tolist(), self.plan.layers
        sizes = capacities(self.problem, self.plan)
        for index, stage in enumerate(self.plan.stages):
            seconds = self._in_passes(index)
            compute = seconds["compute"] + seconds["recompute"] + float(updates[index])
            yield StageDetails(
                layers=layers[index],
                device_types=tuple(pool.device.name for pool, _ in self.problem.census(stage.devices)),
                busy=busy[index],
                compute=compute,
                traffic=max(0, busy[index] - compute),
                idle=max(0, self.step_time - busy[index]),
                memory=self.memory[index],
                capacity=sizes[index],
            )

    def _cuts(self) -> Iterator[Cut]:
        """Each cut in the model's order, with the `bytes` that cross it in a step, both ways together."""
        step, stages = self.step, self.plan.stages
        for chunk, (source, target) in zip(self.plan.chunks, pairwise(self.plan.homes), strict=False):
            if source == target:
                continue
            ways = ((source, target), (target, source))
            size = step.micro_batches * sum(step.activation_send(a, b)[0] * len(stages[a].devices) for a, b in ways)
            yield Cut(chunk[-1], source, target, size, step.reshards(source, target))

    def _folded(self, figures: Measurement) -> Measurement:
        """Says what was folded. Those collectives had their own run, whose warnings and worst figures count too."""
        by_work, probe = self.step.probe
        axes = " and ".join(dict.fromkeys(_KINDS.get(axis, axis) for own in by_work.values() for axis, _, _ in own))
        once = f", and each {axes} collective of a pass was simulated once, with the groups beside it" * bool(axes)
        alike = "like replicas" if len(self.step.lanes) == 1 else "the flows of each transfer"
        folded = Finding("note", "folded", f"{alike} were simulated as one{once}; `--exact` turns this off")
        known = {finding.code for finding in figures.findings}
        warnings = [finding for finding in probe.findings if finding.severity != "note" and finding.code not in known]
        metrics = {name: max(figure, figures.metrics.get(name, figure)) for name, figure in probe.metrics.items()}
        return Measurement(metrics, (*warnings, folded))


def measure(
    problem: Problem,
    plan: Plan,
    network: Network,
    detail: Detail = "folded",
    should_stop: Callable[[], bool] | None = None,
) -> Measured:
    """Run one step of a plan that has no structural errors. Raises Stopped once `should_stop` returns true."""
    step, workload = Step(problem, plan, network, detail), Workload(network)
    marks = step.add_to(workload)
    return Measured(problem, plan, step, marks, workload.run(should_stop=should_stop, exact=detail == "exact"))
