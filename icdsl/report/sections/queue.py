"""The sections of a `queue` answer."""

from collections.abc import Iterator, Sequence

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.hostlist import host_range
from icdsl.base.units import SHARE, TIME
from icdsl.base.wording import counted, first_few
from icdsl.questions.queue.details import Details, Interval, Waits
from icdsl.questions.queue.plan import Plan, Run
from icdsl.report.charts import Axis, Bar, Chart, Plot, Point, Series
from icdsl.report.parts import MOST_ROWS, Section, Table, clipped, figure

#: Rows of the chart of jobs.
_DRAWN = 40


def headline(answer: Answer) -> str:
    if "mean_wait" not in answer.metrics:
        return ""
    ran, metrics = sum(not run.get("preempted") for run in answer.plan["runs"]), answer.metrics
    refused = f" {counted(metrics['refused'], 'job')} cannot run." * bool(metrics["refused"])
    waits = f"{figure(metrics['mean_wait'], TIME)} on average, and {figure(metrics['max_wait'], TIME)} at most"
    verb = "waits" if ran == 1 else "wait"
    return (f"{counted(ran, 'job')} {verb} {waits}." * bool(ran) + refused).strip() or "There is no job."


def sections(answer: Answer) -> Iterator[Section]:
    if not answer.plan:
        return
    details = decode(answer.details, Details, "details")
    plan = decode({**answer.plan, "runs": answer.plan["runs"][: len(details.submits)]}, Plan, "plan")
    if plan.refused:
        alike: dict[tuple[str, str], list[str]] = {}
        for each in plan.refused:
            alike.setdefault((each.code, each.reason), []).append(clipped(each.job))
        rows = [[first_few(jobs, 4), clipped(code), reason] for (code, reason), jobs in alike.items()]
        yield Section(f"Refused: {len(plan.refused):,}", Table(("jobs", "code", "why"), rows), brief=6)
    if plan.preempted:
        rows = [[clipped(each.job), figure(each.at, TIME)] for each in plan.preempted]
        yield Section("Running jobs that are preempted", Table(("job", "at"), rows, {1}), brief=6)
    if len(details.policies) > 1:
        yield _waits("Policies", "policy", details.policies)
    if len(details.sizes) > 1:
        yield _waits("Waits by size", "size", details.sizes)
    if details.teams:
        yield _waits("Waits by team", "team", sorted(details.teams, key=lambda each: -each.mean))
    if plan.runs:
        yield _runs(plan.runs, details)
    if details.timeline:
        yield from _over_time(details.timeline)


def _waits(title: str, heading: str, waits: Sequence[Waits]) -> Section:
    rows = [[clipped(x.name), figure(x.jobs), *(figure(y, TIME) for y in (x.mean, x.p99, x.longest))] for x in waits]
    table = Table((heading, "jobs", "mean wait", "99th percentile", "longest"), rows, range(1, 5))
    return Section(title, table, brief=6)


def _runs(runs: Sequence[Run], details: Details) -> Section:
    last = max(run.start if run.end is None else run.end for run in runs)
    rows, values, bars = [], [], []
    for run, submit in zip(runs, details.submits, strict=False):
        kind, nodes = (
            "preempted" if run.preempted else "running",
            host_range(dict.fromkeys(x.node for x in run.placements)),
        )
        times = (run.start, run.end, run.start - submit)
        rows.append([clipped(run.job), *(figure(each, TIME) for each in times), clipped(nodes)])
        values.append([run.job, *times, nodes])
        own = [Bar("waiting", submit, run.start), Bar(kind, run.start, last if run.end is None else run.end)]
        bars.append((clipped(run.job), [each for each in own if each.end > each.start]))
    table = Table(("job", "start", "end", "wait", "nodes"), rows, {1, 2, 3}, values if len(rows) > MOST_ROWS else ())
    chart = Chart(TIME, bars[:_DRAWN], ("running", "preempted", "waiting"), muted=("waiting",))
    notes = [f"Times count from {details.began}."] * bool(details.began)
    notes += [f"The chart has the first {_DRAWN} to start."] * (len(bars) > _DRAWN)
    return Section("Timeline", table, chart, " ".join(notes), brief=10)


def _over_time(timeline: Sequence[Interval]) -> Iterator[Section]:
    for title, axis, values in (
        ("Utilization", Axis("in use", SHARE), [each.utilization for each in timeline]),
        ("Queue length", Axis("jobs waiting"), [each.waiting for each in timeline]),
    ):
        points = [Point(each.start - timeline[0].start, value) for each, value in zip(timeline, values, strict=True)]
        if any(values):
            yield Section(title, chart=Plot(Axis("time", TIME), axis, [Series(axis.label, points, "steps")]))
