"""The sections of a `simulate` answer."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import BANDWIDTH, BYTES, SHARE, TIME
from icdsl.base.wording import counted
from icdsl.questions.simulate.details import (
    CollectiveFigures,
    FailureRanking,
    FaultPeriod,
    QueueHistory,
    SimulateDetails,
)
from icdsl.questions.simulate.plan import StoredPlan, TransferTimes
from icdsl.report.charts import Axis, Bar, Chart, Plot, Point, Series
from icdsl.report.parts import MOST_ROWS, Section, Table, clipped, factor, figure
from icdsl.report.sections import fabric
from icdsl.report.sections.segment import pipeline_charts

#: Faults that the chart of the transfers has rows for.
_MOST_FAULTS = 8
#: Of too many transfers to draw each, how many of the last are drawn; and into how many parts their time is cut.
_LAST_OF_MANY, _BUCKETS = 12, 360


def headline(answer: Answer) -> str:
    (details, transfers), metrics = _read(answer), answer.metrics
    if lost := sum(own.finish is None for own in transfers.values()):
        return f"Of {counted(len(transfers), 'transfer')}, {lost:,} can never finish."
    if "time" not in metrics:
        return ""
    if "step_time" in metrics:
        done = f"A training step takes {figure(metrics['step_time'], TIME)}"
    else:
        subject = "The transfer finishes" if len(transfers) == 1 else f"All {len(transfers):,} transfers finish"
        done = f"{subject} in {figure(metrics['time'], TIME)}"
    without = details.time_without_faults
    if without and without < metrics.get("step_time", metrics["time"]) * (1 - 1e-4):
        return f"{done}, against {figure(without, TIME)} without the faults."
    worst = max(each.slowdown for each in links) if (links := details.network and details.network.bottlenecks) else 0
    if worst and any(finding.code == "hot-link" for finding in answer.findings):
        return f"{done}; the worst link slows its traffic {factor(worst)}."
    return f"{done}."


def sections(answer: Answer) -> Iterator[Section]:
    details, transfers = _read(answer)
    yield from fabric.sections(answer)
    if len(transfers) > MOST_ROWS:
        yield _under_way(transfers)
    if transfers:
        yield _transfers(transfers, details.faults or ())
    if details.timeline:
        yield from pipeline_charts(details.timeline)
    if details.activity:
        yield _activity(details.activity, answer.metrics.get("time"))
    if details.queue:
        yield _queue(details.queue, answer.metrics.get("time", 0))
    if details.collectives:
        yield _collectives(details.collectives)
    if details.faults:
        yield _faults(details.faults)
    if details.failures and details.failures.ranked:
        yield _failures(details.failures)


def _read(answer: Answer) -> tuple[SimulateDetails, Mapping[str, TransferTimes]]:
    transfers = decode(answer.plan, StoredPlan, "plan").transfers if answer.plan else {}
    return decode(answer.details, SimulateDetails, "details"), transfers


def _transfers(transfers: Mapping[str, TransferTimes], faults: Sequence[FaultPeriod]) -> Section:
    times = {name: (_or_never(own.start), _or_never(own.finish)) for name, own in transfers.items()}
    many = len(times) > MOST_ROWS
    names = sorted(times, key=lambda name: -times[name][1] if many else times[name])
    rows = [[clipped(name), *map(_when, times[name]), figure(times[name][1] - times[name][0], TIME)] for name in names]
    drawn = names[:_LAST_OF_MANY] if many else names
    bars = [(name, Bar("transfer", *times[name])) for name in drawn if times[name][1] < math.inf]
    end = max((bar.end for _, bar in bars), default=0)
    during = [fault for fault in faults if fault.start < end][:_MOST_FAULTS]
    bars += [(fault.name, Bar("fault", fault.start, min(end, _or_never(fault.end)))) for fault in during]
    chart = Chart(TIME, [(name, [bar]) for name, bar in bars], ["transfer", *["fault"] * bool(during)]) if end else None
    table = Table(("transfer", "start", "finish", "duration"), rows, {1, 2, 3})
    note = f"The last to finish come first, and {len(drawn)} are drawn." * many
    return Section("Transfers", table, chart, note, brief=12)


def _under_way(transfers: Mapping[str, TransferTimes]) -> Section:
    """The most at once in each bucket of the run."""
    changes = Counter(own.start for own in transfers.values())
    changes.subtract(own.finish for own in transfers.values())
    times = sorted(time for time in changes if time is not None)
    bucket = (max(times, default=0) or 1) / _BUCKETS
    points = [Point(0, 0)]
    levels = zip(times, accumulate(changes[time] for time in times), strict=True)
    for _, group in groupby(levels, key=lambda level: level[0] // bucket):
        own = list(group)
        points += [Point(own[0][0], max(count for _, count in own)), Point(*own[-1])]
    plot = Plot(Axis("time", TIME), Axis("transfers under way"), [Series("transfers", points, "steps")])
    return Section("Transfers under way", chart=plot)


def _activity(spans: Mapping[str, Sequence[tuple[float, float]]], end: float | None) -> Section:
    rows = [(name, [Bar("transfer", *span) for span in own]) for name, own in spans.items()]
    note = "When each kind of traffic is on the network, hidden behind compute or not."
    return Section("Traffic over time", chart=Chart(TIME, rows, ["transfer"], [("end", end)] if end else ()), note=note)


def _queue(queue: QueueHistory, end: float) -> Section:
    points = [Point(*step) for step in queue.steps]
    points.append(Point(max(end, points[-1].x), 0))
    limit = ("packets drop" if queue.drops else "senders pause", queue.limit)
    plot = Plot(Axis("time", TIME), Axis("queue", BYTES, [limit]), [Series("queue", points, "steps")])
    note = f"At {queue.port}: the longest that the queue gets in each period."
    if queue.examined < 1:
        note += f" Only {figure(queue.examined, SHARE)} of the congested time was sampled, and the rest is drawn empty."
    return Section("The hottest port's queue", chart=plot, note=note)


def _collectives(collectives: Mapping[str, CollectiveFigures]) -> Section:
    rows = [
        [
            clipped(name),
            each.op,
            each.algorithm,
            f"{each.groups:,} × {each.ranks:,}" if each.groups > 1 else figure(each.ranks),
            figure(each.size, BYTES),
            figure(each.time_alone, TIME),
            figure(each.bus_bandwidth, BANDWIDTH),
        ]
        for name, each in collectives.items()
    ]
    table = Table(("collective", "op", "algorithm", "ranks", "size", "alone", "bus bandwidth"), rows, range(3, 7))
    note = (
        "Alone is its least time: with no other traffic, fault, ECMP collision or slowing by congestion control. "
        "Bus bandwidth is counted as nccl-tests does."
    )
    return Section("Collectives", table, note=note, brief=6)


def _faults(faults: Sequence[FaultPeriod]) -> Section:
    rows = [
        [
            clipped(each.name),
            clipped(each.target),
            _when(each.start),
            _when(_or_never(each.end)),
            figure(each.capacity, SHARE),
        ]
        for each in faults
    ]
    return Section("Faults", Table(("fault", "target", "start", "end", "capacity left"), rows, {2, 3, 4}))


def _failures(failures: FailureRanking) -> Section:
    rows = [
        [
            each.target,
            each.kind,
            figure(each.count),
            "cut off" if each.time is None else figure(each.time, TIME),
            factor(each.slowdown),
        ]
        for each in failures.ranked
    ]
    table = Table(("failure", "kind", "parts like it", "time", "slowdown"), rows, {2, 3, 4})
    note = f"Of the {failures.parts:,} parts that carry traffic, {failures.tried:,} were each taken down for a run."
    return Section("The worst single failures", table, note=note, brief=5)


def _or_never(time: float | None) -> float:
    return math.inf if time is None else time


def _when(time: float) -> str:
    return figure(time, TIME) if time < math.inf else "never"
