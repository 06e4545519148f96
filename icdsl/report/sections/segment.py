"""The sections of a `segment` answer. Each is left out if the answer lacks its details."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from icdsl.answer import Answer
from icdsl.base import hostlist
from icdsl.base.codec import decode, encode
from icdsl.base.units import BYTES, MONEY, SHARE, TIME
from icdsl.base.wording import counted
from icdsl.model.transformer import block_of, blocks_in
from icdsl.questions.segment.details import StageSeconds, StageStep, TimelineBar
from icdsl.questions.segment.transformer.details import (
    BaselinePlan,
    Change,
    Cut,
    RunnerUp,
    SizePoint,
    StageDetails,
    TransformerDetails,
)
from icdsl.questions.segment.transformer.plan import StoredPlan, StoredStage
from icdsl.report.charts import Axis, Bar, Chart, Plot, Point, Series, stacked
from icdsl.report.lead import change
from icdsl.report.parts import ABSENT, MOST_ROWS, Section, Table, assignments, clipped, figure, readings, words

_PASSES = ("forward", "backward", "closing")
#: So many passes of one stage fit across a chart, each wide enough to be seen.
_PASSES_TOLD_APART = 100
#: Of a step, a few pixels.
_FINEST_PASS = 3e-3
_WHOLE_RUN = ("checkpoint_interval", "goodput", "training_time", "training_cost", "training_energy")
#: The curve of cost against time goes as far as this many times the plan's own time.
_LONGEST_DRAWN = 8
SPENT = ("compute", "traffic", "idle")


def headline(answer: Answer) -> str:
    return headline_of(answer, [len(each.devices) for each in _plan(answer).stages] if answer.plan else [])


def headline_of(answer: Answer, stages: Sequence[int]) -> str:
    """`stages` counts the devices of each."""
    metrics = answer.metrics
    if "step_time" not in metrics or not stages:
        return ""
    devices = counted(sum(stages), "device")
    pipeline = f" in {len(stages):,} stages" * (len(stages) > 1)
    whole = f", and the whole run {figure(metrics['training_time'], TIME)}" if "training_time" in metrics else ""
    if batch := answer.plan.get("global_batch"):
        pipeline += f", with a batch of {batch:,}"
        whole += f" for {figure(metrics['training_cost'], MONEY)}" if "training_cost" in metrics else ""
    return f"On {devices}{pipeline}, a training step takes {figure(metrics['step_time'], TIME)}{whole}."


def sections(answer: Answer) -> Iterator[Section]:
    details, plan = decode(answer.details, TransformerDetails, "details"), _plan(answer) if answer.plan else None
    parallel = encode(plan.parallel) if plan else {}
    if details.changes:
        yield _changes(answer, details.changes)
    if details.sizes:
        yield _sizes(answer, details.sizes)
    if details.timeline:
        yield from pipeline_charts(details.timeline)
    if details.time:
        yield _time(details.time, details.baseline, parallel)
    if details.stages:
        limits = {details.memory_limit: "limit for a plan", details.capacity: "device"}
        yield memory(details.stages, {size: label for size, label in limits.items() if size})
    if details.runners_up:
        yield _runners_up(answer, details.runners_up, details, parallel)
    if plan and plan.stages:
        yield from _stages(plan.stages, details.stages or (), parallel)
    if details.cuts:
        yield _cuts(details.cuts)
    yield from whole_run(answer)


def _changes(answer: Answer, changes: Sequence[Change]) -> Section:
    before = answer.baseline.value if answer.baseline else 0
    rows = [
        [
            each.edits,
            figure(each.step_time, TIME),
            change(each.step_time, before) if before else ABSENT,
            figure(each.peak_memory, BYTES),
        ]
        for each in changes
    ]
    table = Table(("edit", "step", "than now", "memory"), rows, {1, 2, 3})
    note = "Each is one change to your run that fits in memory, by the cost model. Their gains do not add up."
    return Section("Single changes to your run", table, note=note, brief=len(rows))


def _sizes(answer: Answer, sizes: Sequence[SizePoint]) -> Section:
    by_time = sorted(sizes, key=lambda each: each.training_time)
    ours = answer.metrics.get("training_time")
    # Runs of years would squeeze the useful ones into a corner.
    drawn = [each for each in by_time if each.training_time <= _LONGEST_DRAWN * (ours or math.inf)]
    curve = [Point(each.training_time, each.training_cost, counted(each.nodes, "node")) for each in drawn]
    series = [Series("best plan at each size", curve)]
    series += (
        [Series("this plan", [Point(ours, answer.metrics["training_cost"], "this plan")], "chosen")] if ours else []
    )
    rows = [
        [
            figure(each.nodes),
            figure(each.global_batch),
            figure(each.training_time, TIME),
            figure(each.training_cost, MONEY),
        ]
        for each in by_time
    ]
    note = "By the cost model: one size in each doubling, and those that were the cheapest so far."
    plot = Plot(Axis("training time", TIME), Axis("training cost", MONEY, zero=False), series)
    return Section("Cost against time", Table(("nodes", "batch", "time", "cost"), rows, range(4)), plot, note, brief=16)


def whole_run(answer: Answer) -> Iterator[Section]:
    if figures := readings(answer, _WHOLE_RUN):
        title = "Reliability and the whole run" if "goodput" in answer.metrics else "The whole run"
        note = "Goodput is the share of time left after checkpoints, restarts and the work that failures throw away."
        yield Section(title, note=note * ("goodput" in answer.metrics), readings=figures)


def _plan(answer: Answer) -> StoredPlan:
    return decode(answer.plan, StoredPlan, "plan")


def _stages(
    stages: Sequence[StoredStage], figures: Sequence[StageDetails], parallel: Mapping[str, Any]
) -> Iterator[Section]:
    """What each stage holds, with its type of device and its split where those differ; and how it spends the step."""
    measured, holders = len(figures) == len(stages), Counter(b for each in stages for b in blocks_in(each.operators))
    whole = {block for block, count in holders.items() if count == 1}
    columns = {
        "stage": [str(index) for index in range(len(stages))],
        "operators": [_operators(stage.operators, whole) for stage in stages],
        "devices": [device_range(stage.devices) for stage in stages],
    }
    if measured and len({name for own in figures for name in own.device_types}) > 1:
        columns["type"] = [" and ".join(own.device_types) for own in figures]
    if any(splits := [_differences(encode(stage.parallel or {}), parallel) for stage in stages]):
        columns["split"] = splits
    yield Section("Stages", Table(tuple(columns), [*map(list, zip(*columns.values(), strict=True))], {0}), brief=12)
    if measured:
        spent = [[str(at), figure(own.layers), *step_cells(own, own.memory.total)] for at, own in enumerate(figures)]
        note = (
            "Traffic is what a stage's compute does not hide. It is idle while it waits for other stages or replicas."
        )
        table = Table(("stage", "layers", *SPENT, "memory"), spent, range(6))
        yield Section("Each stage's step", table, note=note, brief=12)


def step_cells(stage: StageSeconds, held: float) -> list[str]:
    """Under `SPENT` and "memory"."""
    return [*(figure(time, TIME) for time in _spent(stage).values()), figure(held, BYTES)]


def spent_chart(stages: Sequence[StageSeconds]) -> Chart:
    bars = [(f"stage {index}", stacked(_spent(own))) for index, own in enumerate(stages[:MOST_ROWS])]
    return Chart(TIME, bars, SPENT, muted={"idle"})


def _spent(stage: StageSeconds) -> dict[str, float]:
    return dict(zip(SPENT, (stage.compute, stage.traffic, stage.idle), strict=True))


def _cuts(cuts: Sequence[Cut]) -> Section:
    """An interleaved pipeline has many between the same two stages."""
    alike: dict[tuple[int, int, bool], list[Cut]] = {}
    for cut in cuts:
        alike.setdefault((cut.source, cut.target, cut.resharded), []).append(cut)
    rows = [
        [
            own[0].after + f" and {len(own) - 1:,} more" * (len(own) > 1),
            f"{source} to {target}",
            figure(sum(cut.bytes for cut in own), BYTES),
            "yes" if resharded else "no",
        ]
        for (source, target, resharded), own in alike.items()
    ]
    note = "The activations and their gradients that cross these cuts in one step."
    return Section("Cuts", Table(("after", "stages", "traffic", "resharded"), rows, {2}), note=note, brief=3)


def _operators(names: Sequence[str], whole: set[str]) -> str:
    """The blocks that are `whole` are written as ranges.

    >>> _operators(["embedding", "block0.mlp", "block1.mlp", "block2.attention"], {"block0", "block1"})
    'embedding, block[0-1], block2.attention'
    """
    ranges = hostlist.compress([block for block in blocks_in(names) if block in whole])
    return clipped(", ".join(dict.fromkeys(ranges if block_of(name) in whole else name for name in names))) or ABSENT


def device_range(devices: Sequence[str]) -> str:
    nodes = dict.fromkeys(device.rpartition("/")[0] for device in devices)
    return clipped(f"{len(devices):,} on {hostlist.compress(list(nodes))}")


def _sample(count: int) -> tuple[list[int], str]:
    """The stages that fit in a chart, the first and the last among them, and a remark if that is not all."""
    if count <= MOST_ROWS:
        return list(range(count)), ""
    picked = [round(index * (count - 1) / (MOST_ROWS - 1)) for index in range(MOST_ROWS)]
    return picked, f" The chart shows {MOST_ROWS} of the {count:,} stages."


def pipeline_charts(passes: Sequence[TimelineBar]) -> Iterator[Section]:
    bars: dict[int, list[Bar]] = {}
    for each in passes:
        bars.setdefault(each.stage, []).append(Bar(each.kind, each.start, each.finish))
    shown, remark = _sample(max(bars) + 1)
    rows = [(f"stage {stage}", bars.get(stage, [])) for stage in shown]
    finest = _FINEST_PASS * max(each.finish for each in passes)
    whole = [(label, list(_steadied(own, finest))) for label, own in rows]
    kinds = list(dict.fromkeys([*_PASSES, *(bar.kind for _, own in whole for bar in own)]))
    note = "One simulated step, with gaps where a stage is idle. Closing is the gradients' exchange and the update."
    steady = " Steady stands for many passes, forward and backward in turn." * ("steady" in kinds)
    yield Section("Pipeline", chart=Chart(TIME, whole, kinds), note=note + steady + remark)
    first = bars[min(bars)]
    if len(first) > 2 * _PASSES_TOLD_APART:
        end = first[_PASSES_TOLD_APART].start
        early = [(label, [b._replace(end=min(b.end, end)) for b in own if b.start < end]) for label, own in rows]
        yield Section("The pipeline's start", chart=Chart(TIME, early, kinds), note="The same step, enlarged.")


def _steadied(bars: Sequence[Bar], finest: float) -> Iterator[Bar]:
    """Where passes alternate too finely to be drawn, one kind would hide the other."""
    for at, bar in enumerate(bars):
        fine = {each.kind for each in bars[max(0, at - 1) : at + 2] if each.end - each.start < finest}
        yield bar._replace(kind="steady") if fine >= {"forward", "backward"} and bar.kind in fine else bar


def memory(stages: Sequence[StageStep], limits: Mapping[float, str]) -> Section:
    """`limits` are lines across the chart, with their labels."""
    memories, (shown, remark) = [vars(stage.memory) for stage in stages], _sample(len(stages))
    if not limits and len(capacities := {stage.capacity for stage in stages}) == 1:
        limits = dict.fromkeys(capacities, "device")
    kinds, rows = list(memories[0]), [(f"stage {stage}", stacked(memories[stage])) for stage in shown]
    totals = [figure(stages[stage].memory.total, BYTES) for stage in shown]
    chart = Chart(BYTES, rows, kinds, [(label, value) for value, label in limits.items()], totals)
    cells = [
        [str(stage), *(figure(size, BYTES) for size in (*own.values(), sum(own.values())))]
        for stage, own in enumerate(memories)
    ]
    columns = ["stage", *kinds, "total"]
    if not limits:
        columns.append("device")
        cells = [[*row, figure(own.capacity, BYTES)] for row, own in zip(cells, stages, strict=True)]
    table = Table(tuple(columns), cells, range(len(columns)))
    return Section("Memory by stage", table, chart, "On one device, at its peak." + remark)


def _time(ours: Mapping[str, float], baseline: BaselinePlan | None, parallel: Mapping[str, Any]) -> Section:
    plans = {"this plan": ours} | ({"baseline": baseline.time} if baseline and baseline.time else {})
    kinds = list(dict.fromkeys(kind for time in plans.values() for kind in time if time[kind] > 0))
    bars = [(label, stacked({words(kind): time.get(kind, 0) for kind in kinds})) for label, time in plans.items()]
    rows = [[words(kind), *(cell for time in plans.values() for cell in _part(time, kind))] for kind in kinds]
    columns = ("spent on", *(column for label in plans for column in (label, "share")))
    note = "As the busiest stage spends a step. Traffic counts only where compute does not hide it."
    if baseline:
        layers = clipped(", ".join(map(str, baseline.layers)))
        split = _differences(baseline.parallel, parallel) or "the same split"
        note += (
            f" The baseline has {split}" + f", and its stages have {layers} layers" * (len(baseline.layers) > 1) + "."
        )
    totals = [figure(sum(time.values()), TIME) for time in plans.values()]
    chart = Chart(TIME, bars, list(map(words, kinds)), totals=totals, muted={"pipeline bubble"})
    return Section("Where the time goes", Table(columns, rows, range(1, len(columns))), chart, note, brief=len(rows))


def _part(time: Mapping[str, float], kind: str) -> tuple[str, str]:
    return figure(time.get(kind, 0), TIME), figure(time.get(kind, 0) / (sum(time.values()) or 1), SHARE)


def _differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    return assignments(item for item in theirs.items() if item not in ours.items())


def _runners_up(
    answer: Answer, others: Sequence[RunnerUp], details: TransformerDetails, ours: Mapping[str, Any]
) -> Section:
    rows = [
        [
            str(rank),
            figure(each.value, TIME),
            figure(each.simulated, TIME),
            _differences(each.parallel, ours) or "the cuts",
            each.reason,
        ]
        for rank, each in enumerate(others, 2 if ours else 1)
    ]
    table = Table(("rank", "modelled", "simulated", "differs in" if ours else "split", "why it lost"), rows, range(3))
    note = "Of {splits:,} splits, {routed:,} were routed, {cut:,} were cut and {milps:,} went to the MILP."
    chart = _beside(answer.objective.value, others) if answer.objective and ours else None
    return Section("Runners-up", table, chart, note.format_map(vars(details.search)) if details.search else "", brief=3)


def _beside(ours: float, others: Sequence[RunnerUp]) -> Chart:
    """By the cost model, which has a time for every one."""
    times = {"this plan": ours} | {f"rank {at}": each.value for at, each in enumerate(others, 2) if each.value}
    kinds = ("modelled step", "time lost")
    rows = [(label, stacked({kinds[0]: min(time, ours), kinds[1]: time - ours})) for label, time in times.items()]
    return Chart(TIME, rows, kinds, totals=[figure(time, TIME) for time in times.values()])
