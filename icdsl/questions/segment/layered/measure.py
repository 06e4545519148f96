"""A plan's figures: its memory by the checker, its time by the simulator, and what explains them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property

from icdsl.answer import Finding
from icdsl.base.codec import encode
from icdsl.model.operator import VALUE_BYTES
from icdsl.questions.fabric import with_network
from icdsl.questions.measurement import Measurement
from icdsl.questions.ranges import unmeasured_step, with_ranges
from icdsl.questions.segment.details import TIMELINE_PASSES, StageStep, timeline_of
from icdsl.questions.segment.layered import check
from icdsl.questions.segment.layered.details import LayerDetails, LayeredCut, LayeredDetails
from icdsl.questions.segment.layered.plan import LayeredPlan
from icdsl.questions.segment.layered.problem import Problem
from icdsl.questions.segment.layered.routes import Routes
from icdsl.questions.segment.layered.traffic import LayeredStep
from icdsl.questions.segment.metrics import step_metrics
from icdsl.sim.workload import Workload

_FOLDED = "the flows of each transfer were simulated as one, and a pass that repeats once; `--exact` turns this off"


class MeasuredLayers:
    """One step of a plan that has no structural errors."""

    def __init__(
        self,
        problem: Problem,
        plan: LayeredPlan,
        routes: Routes,
        *,
        exact: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> None:
        self.problem, self.plan, self.step = problem, plan, LayeredStep(problem, plan, routes, exact)
        workload = Workload(routes.network)
        spans = self.step.add_to(workload)
        self.run = workload.run(should_stop=should_stop, exact=exact)
        #: By stage: each pass's kind, start and finish, and last the closing's.
        self.bars: list[list[tuple[str, float, float]]] = [[] for _ in plan.stages]
        for stage, kind, first, last in spans:
            self.bars[stage].append((kind, float(self.run.finish[first]), float(self.run.finish[last])))
        self.step_time = max(bars[-1][2] for bars in self.bars)
        self.memory = check.memories(problem, plan)

    @cached_property
    def metrics(self) -> dict[str, float]:
        """All but the network's."""
        problem = self.problem
        used = [problem.numbers[name] for name in self.plan.devices]
        devices = {problem.types[kind]: count for kind, count in Counter(problem.kind[used].tolist()).items()}
        flops = sum(vertex.flops for vertex in problem.space.vertices)
        return step_metrics(problem.question, problem.parameters, flops, devices, self.memory, self.step_time)

    def measurement(self) -> Measurement:
        """All the figures, with what explains them."""
        shown = max(2, TIMELINE_PASSES // (2 * self.plan.parallel.pipeline))
        timeline = tuple(bar for stage, bars in enumerate(self.bars) for bar in timeline_of(stage, bars, shown))
        stages, cuts = tuple(self._stages()), tuple(self._cuts())
        details = LayeredDetails(stages=stages, cuts=cuts, layers=self._layers(), timeline=timeline)
        run = self.step.folded_traffic().counted_in(self.run)
        figures = with_network(Measurement(self.metrics, details=encode(details)), run, self.problem.question)
        figures = with_ranges(figures, unmeasured_step("a network that is written as layers"))
        return figures | Measurement(findings=() if self.step.exact else (Finding("note", "folded", _FOLDED),))

    def _stages(self) -> Iterator[StageStep]:
        capacities = check.capacities(self.problem, self.plan)
        for work, bars, memory, capacity in zip(self.step.work, self.bars, self.memory, capacities, strict=True):
            passes = sum(task.amount for task in (*work.forward, *work.backward) if not task.traffic)
            compute = self.step.micro_batches * passes + work.update
            busy = sum(finish - start for _, start, finish in bars)
            seconds = compute, busy - compute, self.step_time - busy
            compute, traffic, idle = (float(time) if time > self.step_time * 1e-9 else 0.0 for time in seconds)
            yield StageStep(compute, traffic, idle, memory, capacity)

    def _cuts(self) -> Iterator[LayeredCut]:
        count = self.step.micro_batches
        for stage in range(self.plan.parallel.pipeline - 1):
            crossing = [each for each in self.step.sends if each.source <= stage < each.target]
            tasks = [task for each in crossing for task in (each.forward, each.backward)]
            yield LayeredCut(
                after=self.plan.stages[stage].operators[-1],
                source=stage,
                target=stage + 1,
                tensors=tuple(dict.fromkeys(task.layer for task in tasks)),
                bytes=count * sum(task.amount for task in tasks),
                seconds=count * sum(task.price for task in tasks),
            )

    def _layers(self) -> dict[str, LayerDetails]:
        step, seconds = self.step, defaultdict[tuple[str, str], float](float)
        for work in step.work:
            for task in (*work.forward, *work.backward):
                kind = "activation_traffic" if task.traffic else "compute"
                seconds[task.layer, kind] += step.micro_batches * task.price
            for task in (*work.gradients.values(), *work.weights):
                seconds[task.layer, "gradient_traffic"] += task.price
        return {
            name: LayerDetails(
                kind=vertex.kind,
                output=vertex.output,
                weight_bytes=VALUE_BYTES * vertex.parameters,
                output_bytes=self.problem.space.global_batch * vertex.size,
                **{kind: float(seconds[name, kind]) for kind in ("compute", "activation_traffic", "gradient_traffic")},
            )
            for name, vertex in step.vertices.items()
        }
