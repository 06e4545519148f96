"""The sections of a `segment` answer for a profiled graph."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import BYTES, TIME
from icdsl.base.wording import counted
from icdsl.questions.segment.profiled.details import NamedNode, ProfiledCut, ProfiledDetails, StagePeriod
from icdsl.questions.segment.profiled.plan import ProfiledPlan, ProfiledStage
from icdsl.report.charts import Bar, Chart, stacked
from icdsl.report.parts import MOST_ROWS, Section, Table, clipped, figure
from icdsl.report.sections.segment import SPENT, spent_chart, step_cells

#: Rows that the terminal shows.
_BRIEF = 16
_SAMPLES = 4


def headline(answer: Answer) -> str:
    if "step_time" not in answer.metrics:
        return ""
    kinds = Counter[str](stage.kind for stage in decode(answer.plan, ProfiledPlan, "plan").stages)
    names = {"accelerator": "accelerator", "cpu": "CPU"}
    devices = " and ".join(counted(kinds[kind], name) for kind, name in names.items() if kinds[kind])
    return f"On {devices}, the pipeline finishes a sample every {figure(answer.metrics['step_time'], TIME)}."


def sections(answer: Answer) -> Iterator[Section]:
    details = decode(answer.details, ProfiledDetails, "details")
    if details.stages:
        stages = decode(answer.plan, ProfiledPlan, "plan").stages
        yield _operators(stages, details.stages)
        yield _timeline(details.stages[:MOST_ROWS], details.cuts or (), answer.metrics["step_time"])
        yield _times(details.stages)
        yield from _memory(stages, details.stages, details.capacity or 0)
    if details.cuts:
        yield _cuts(details.cuts)


def _timeline(figures: Sequence[StagePeriod], cuts: Sequence[ProfiledCut], period: float) -> Section:
    """If no tensor goes back to an earlier stage, each starts one period after the last that it reads from."""
    fills = all(cut.source < cut.target for cut in cuts)
    lag: dict[int, int] = defaultdict(int)
    for cut in sorted(cuts, key=lambda cut: cut.source) if fills else ():
        lag[cut.target] = max(lag[cut.target], lag[cut.source] + 1)
    kinds = [f"{'sample' if fills else 'period'} {number + 1}" for number in range(_SAMPLES)]
    rows = []
    for stage, own in enumerate(figures):
        starts = {kind: (lag[stage] + number) * period for number, kind in enumerate(kinds)}
        rows.append((f"stage {stage}", [Bar(kind, at, at + period - own.idle) for kind, at in starts.items()]))
    note = (
        "The first samples, if all stages keep in step. Gaps are idle time."
        if fills
        else "The full pipeline. A sample comes back to some stages, so each works on several in one period."
    )
    return Section("Pipeline", chart=Chart(TIME, rows, kinds), note=note)


def _named(node: NamedNode) -> str:
    return clipped(node.name or f"node {node.id}")


def _operators(stages: Sequence[ProfiledStage], figures: Sequence[StagePeriod]) -> Section:
    rows = [
        [
            str(index),
            ", ".join([stage.kind, *stage.devices]),
            figure(len(stage.operators)),
            " … ".join(map(_named, own.ends)),
        ]
        for index, (stage, own) in enumerate(zip(stages, figures, strict=True))
    ]
    table = Table(("stage", "device", "operators", "first and last"), rows, {0, 2})
    return Section("Stages", table, note="The JSON lists every operator of each.", brief=_BRIEF)


def _times(figures: Sequence[StagePeriod]) -> Section:
    rows = [[str(index), *step_cells(own, own.memory)] for index, own in enumerate(figures)]
    table = Table(("stage", *SPENT, "memory"), rows, range(5))
    note = "Each stage's time for one sample. The stage that is never idle sets the pace."
    return Section("Where the time goes", table, spent_chart(figures), note, brief=_BRIEF)


def _memory(stages: Sequence[ProfiledStage], figures: Sequence[StagePeriod], capacity: float) -> Iterator[Section]:
    bars = [
        (f"stage {index}", stacked({"operators": own.memory}))
        for index, (stage, own) in enumerate(zip(stages, figures, strict=True))
        if stage.kind == "accelerator" and own.memory
    ]
    if bars:
        totals = [figure(own[-1].end, BYTES) for _, own in bars[:MOST_ROWS]]
        chart = Chart(BYTES, bars[:MOST_ROWS], ["operators"], [("device", capacity)], totals)
        yield Section("Memory by stage", chart=chart)


def _cuts(cuts: Sequence[ProfiledCut]) -> Section:
    rows = [
        [
            f"{cut.source} to {cut.target}",
            figure(cut.tensors),
            figure(cut.bytes, BYTES),
            figure(cut.time, TIME),
            _named(cut.costliest),
        ]
        for cut in sorted(cuts, key=lambda cut: -cut.time)
    ]
    table = Table(("stages", "tensors", "bytes", "time", "costliest output"), rows, {1, 2, 3})
    note = "For one sample, the slowest first. An accelerator pays at either end, and a CPU at neither."
    return Section("Traffic across the cuts", table, note=note, brief=_BRIEF // 2)
