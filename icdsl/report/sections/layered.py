"""The sections of a `segment` answer for a network of layers. Each is left out if the answer lacks its details."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import BYTES, TIME
from icdsl.questions.segment.details import StageStep
from icdsl.questions.segment.layered.details import LayerDetails, LayeredCut, LayeredDetails, Strategy
from icdsl.questions.segment.layered.plan import LayeredPlan, LayeredStage, LayerSplit
from icdsl.report.charts import Chart, stacked
from icdsl.report.parts import ABSENT, MOST_ROWS, Section, Table, clipped, factor, figure
from icdsl.report.sections import segment
from icdsl.report.sections.segment import device_range

#: A rival whose gap is wider than this is not called the best of its kind.
_UNPROVED = 0.01
_LAYER_TIMES = ("compute", "activation traffic", "gradient traffic")


def headline(answer: Answer) -> str:
    return segment.headline_of(answer, [len(stage.devices) for stage in _planned(answer)])


def sections(answer: Answer) -> Iterator[Section]:
    details, stages = decode(answer.details, LayeredDetails, "details"), _planned(answer)
    if details.timeline:
        yield from segment.pipeline_charts(details.timeline)
    if details.stages:
        yield _stages(stages, details.stages)
        yield segment.memory(details.stages, {})
    if details.strategies:
        yield _strategies(details.strategies)
    if details.cuts:
        yield _cuts(details.cuts)
    if details.layers:
        yield _segmentation(stages, details.layers)
        yield _layers(stages, details.layers)
    yield from segment.whole_run(answer)


def _planned(answer: Answer) -> Sequence[LayeredStage]:
    return decode(answer.plan, LayeredPlan, "plan").stages if answer.plan else ()


def _strategies(strategies: Sequence[Strategy]) -> Section:
    simulated = all(each.simulated or not each.value for each in strategies)
    times = {each.name: each.simulated if simulated else each.value for each in strategies}
    ours, labels = times[strategies[0].name], {strategies[0].name: f"this plan ({strategies[0].name})"}
    rows = [
        [
            labels.get(each.name, each.name),
            each.reason or figure(each.simulated, TIME),
            factor(time / ours if (time := times[each.name]) and ours else None),
            figure(each.value, TIME),
            figure(each.peak_memory or None, BYTES),
            *(figure(count or None) for count in (each.devices, each.pipeline, each.micro_batch)),
        ]
        for each in strategies
    ]
    columns = ("strategy", "simulated", "ratio", "modelled", "memory", "devices", "stages", "micro-batch")
    bars = [(labels.get(name, name), stacked({"step": time or 0})) for name, time in times.items()]
    chart = Chart(TIME, bars, ["step"], totals=[figure(time, TIME) for time in times.values()])
    note = "Each strategy's best plan. Layer-based gives each stage one device; cross-layer divides every layer."
    for each in strategies:
        if isinstance(each.bound, float) and each.bound < (each.value or 0) * (1 - _UNPROVED):
            note += f" For {each.name} it is the best found, and the bound is {figure(each.bound, TIME)}."
    return Section("Beside the pure strategies", Table(columns, rows, range(1, 8)), chart, note, brief=len(rows))


def _stages(stages: Sequence[LayeredStage], figures: Sequence[StageStep]) -> Section:
    rows = [
        [str(index), *segment.step_cells(own, own.memory.total), _span(stage.operators), device_range(stage.devices)]
        for index, (stage, own) in enumerate(zip(stages, figures, strict=True))
    ]
    table = Table(("stage", *segment.SPENT, "memory", "layers", "devices"), rows, range(5))
    note = "One simulated step. Traffic counts only where compute does not hide it."
    return Section("Where the time goes", table, segment.spent_chart(figures), note, brief=16)


def _cuts(cuts: Sequence[LayeredCut]) -> Section:
    rows = [
        [f"{cut.source} to {cut.target}", figure(cut.bytes, BYTES), figure(cut.seconds, TIME), _names(cut.tensors)]
        for cut in cuts
    ]
    note = "Outputs forward and their gradients back, in one step. The time is that of each transfer alone."
    return Section("Cuts", Table(("stages", "traffic", "time", "outputs of"), rows, {1, 2}), note=note, brief=16)


def _segmentation(stages: Sequence[LayeredStage], layers: Mapping[str, LayerDetails]) -> Section:
    runs = [
        (index, list(names), split)
        for index, stage in enumerate(stages)
        for split, names in groupby(stage.operators, stage.parallel.__getitem__)
    ]
    rows = [[str(index), _span(names), *_figures(split, [layers[n] for n in names])] for index, names, split in runs]
    note = (
        "Dividing by batch makes replicas exchange the weights' gradients, and dividing across a layer exchanges its"
        " inputs or outputs. Outputs are those of a whole batch, and times those of a step, before any traffic hides."
    )
    return Section("How the layers are divided", _table("layers", rows), note=note, brief=24)


def _layers(stages: Sequence[LayeredStage], layers: Mapping[str, LayerDetails]) -> Section:
    rows = [
        [str(index), f"{name} {list(layers[name].output)}", *_figures(stage.parallel[name], [layers[name]])]
        for index, stage in enumerate(stages)
        for name in stage.operators
    ]
    bars = [(name, stacked(_times(own))) for name, own in layers.items()]
    slowest = {name for name, _ in sorted(bars, key=lambda row: -max((b.end for b in row[1]), default=0))[:MOST_ROWS]}
    chart = Chart(TIME, [row for row in bars if row[0] in slowest], _LAYER_TIMES)
    note = f"The chart shows the slowest {MOST_ROWS} of the {len(bars):,} layers." * (len(bars) > MOST_ROWS)
    return Section("Layers", _table("layer and its output", rows), chart, note)


def _table(subject: str, rows: Sequence[Sequence[str]]) -> Table:
    columns = ("stage", subject, "by", "tensor × data", "weights", "outputs", "compute", "activations", "gradients")
    return Table(columns, rows, {0, *range(3, 9)})


def _figures(split: LayerSplit, layers: Sequence[LayerDetails]) -> list[str]:
    sizes = sum(each.weight_bytes for each in layers), sum(each.output_bytes for each in layers)
    times = (figure(sum(_times(each)[key] for each in layers), TIME) for key in _LAYER_TIMES)
    return [split.by, f"{split.tensor} × {split.data}", *(figure(size, BYTES) for size in sizes), *times]


def _times(layer: LayerDetails) -> dict[str, float]:
    return dict(zip(_LAYER_TIMES, (layer.compute, layer.activation_traffic, layer.gradient_traffic), strict=True))


def _span(names: Sequence[str]) -> str:
    return _names(names) if len(names) < 3 else clipped(f"{names[0]} to {names[-1]} ({len(names)})")


def _names(names: Sequence[str]) -> str:
    return clipped(", ".join(names)) or ABSENT
