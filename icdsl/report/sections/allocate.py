"""The sections of an `allocate` answer."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import NUMBER, SHARE, TIME
from icdsl.base.wording import counted, first_few
from icdsl.questions.allocate.details import (
    Contention,
    Details,
    PreemptedPriority,
    PriorityBound,
    PriorityUsage,
    SlowedJob,
    TypeUsage,
)
from icdsl.questions.allocate.facts import PreemptedFacts
from icdsl.questions.allocate.plan import EMPTY, Plan, Refusal
from icdsl.report.charts import Chart, stacked
from icdsl.report.parts import ABSENT, MOST_ROWS, Section, Table, clipped, factor, figure
from icdsl.report.sections import domains, filling, resilience

_USES = ("running", "allocated", "free")
#: Names that one cell lists.
_LISTED = 4


def headline(answer: Answer) -> str:
    if "admitted" not in answer.metrics:
        return ""
    admitted, details = answer.metrics["admitted"], decode(answer.details, Details, "details")
    queued, owned = sum(each.jobs for each in details.priorities), sum(each.devices for each in details.types)
    devices = f", on {figure(answer.metrics['devices'])} of {counted(owned, 'device')}" * bool(owned and admitted)
    changes = {"preempted": ("ends", "end"), "moved": ("moves", "move")}
    first = [
        counted(count, f"running job {one}", f"running jobs {many}")
        for key, (one, many) in changes.items()
        if (count := answer.metrics.get(key))
    ]
    ended = f", once {' and '.join(first)}" * bool(first)
    verb = "is" if admitted == 1 else "are"
    return f"{figure(admitted)} of {counted(queued, 'job')} {verb} admitted{devices}{ended}."


def sections(answer: Answer) -> Iterator[Section]:
    plan = decode(answer.plan, Plan, "plan") if answer.plan else EMPTY
    details = decode(answer.details, Details, "details")
    if plan.preempted:
        facts = decode(answer.facts.get("preempted", {}), dict[str, PreemptedFacts], "facts", "preempted")
        yield _preempted(plan.preempted, facts, details.preempted)
    if plan.moves:
        rows = [[clipped(each.job), clipped(each.source), _place(each.node, each.devices)] for each in plan.moves]
        yield Section("Running jobs that move", Table(("job", "from", "to"), rows), brief=8)
    if plan.refused:
        yield _refused(plan.refused, answer.metrics.get("admitted", 0))
    if plan.placements:
        yield _admitted(plan, details.slowed)
    if details.types:
        yield _types(details.types)
    yield from filling.sections(plan, details)
    yield from domains.sections(details)
    yield from resilience.sections(plan, details)
    if len(details.priorities) > 1:
        yield _priorities(details.priorities, details.bounds)
    if details.traffic:
        yield _traffic(details.traffic)


def _types(types: Sequence[TypeUsage]) -> Section:
    rows, bars = [], []
    for each in types:
        name = clipped(f"{each.type} ({each.kind})" if each.type else each.kind)
        amounts = (each.running, each.allocated, each.free)
        rows.append([name, *map(figure, (each.devices, *amounts))])
        bars.append((name, stacked(dict(zip(_USES, amounts, strict=True)))))
    table = Table(("type", "devices", *_USES), rows, range(1, 5))
    return Section("Devices", table, Chart(NUMBER, bars[:MOST_ROWS], _USES, muted=("free", "running")), brief=8)


def _priorities(priorities: Sequence[PriorityUsage], bounds: Sequence[PriorityBound]) -> Section:
    tops = {each.priority: each.bound for each in bounds}
    rows = [
        list(map(figure, (each.priority, each.jobs, each.admitted, each.value, each.devices, tops.get(each.priority))))
        for each in priorities
    ]
    columns = ("priority", "jobs", "admitted", "value", "devices", "bound")
    note = "The bound is on what the question maximizes, once the higher priorities have what they have here."
    return Section("Priorities", Table(columns, rows, range(6)), note=note, brief=6)


def _preempted(names: Sequence[str], facts: Mapping[str, PreemptedFacts], lost: Sequence[PreemptedPriority]) -> Section:
    rows = [
        [clipped(name), *(map(_some, (facts[name].nodes, facts[name].admits)) if name in facts else [ABSENT] * 2)]
        for name in names
    ]
    losses = [f"{figure(x.lost)} at priority {x.priority} (at least {figure(x.bound)})" for x in lost if x.lost]
    note = f"The value that ends, and the least in any plan that admits as much: {first_few(losses, _LISTED)}."
    return Section(f"Preempted: {len(names):,}", Table(("job", "on", "for"), rows), note=note * bool(losses), brief=6)


def _admitted(plan: Plan, slowed: Sequence[SlowedJob]) -> Section:
    speeds = {each.job: f"{figure(each.speed, SHARE)} on {clipped(each.type)}" for each in slowed}
    homes = Counter(node for _, node in {(each.cluster, each.node) for each in plan.placements})
    rows = []
    for name, own in plan.by_job().items():
        nodes: dict[tuple[str, str], list[int]] = defaultdict(list)
        for each in own:
            nodes[each.cluster, each.node] += each.devices
        devices = sum(len(each.devices) * each.share for each in own)
        places = [f"{cluster}:" * (homes[node] > 1) + _place(node, held) for (cluster, node), held in nodes.items()]
        row = [clipped(name), figure(len(own)), figure(devices), _some(places)]
        rows.append(row + [speeds.get(name, "full")] * bool(speeds))
    table = Table(("job", "copies", "devices", "where", *["speed"] * bool(speeds)), rows, {1, 2})
    return Section("Admitted", table, brief=10)


def _refused(refused: Sequence[Refusal], admitted: float) -> Section:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for each in refused:
        alike[each.code, each.reason].append(each.job)
    rows = [[_some(jobs), clipped(code), reason] for (code, reason), jobs in alike.items()]
    codes = Counter(each.code for each in refused).most_common(MOST_ROWS - 1)
    counts = [("admitted", "admitted", admitted), *((code, "refused", count) for code, count in codes)]
    bars = [(label, stacked({kind: count})) for label, kind, count in counts]
    chart = Chart(NUMBER, bars, ["admitted", "refused"], totals=[counted(count, "job") for *_, count in counts])
    table = Table(("jobs", "code", "why"), rows)
    return Section(f"Refused: {len(refused):,}", table, chart if len(refused) > _LISTED else None, brief=6)


def _traffic(traffic: Sequence[Contention]) -> Section:
    rows = [
        [
            clipped(each.job),
            figure(each.alone, TIME),
            figure(each.together, TIME),
            factor(each.slowdown),
            _some(each.shares_with),
            _some(each.links),
        ]
        for each in sorted(traffic, key=lambda each: -each.slowdown)
    ]
    table = Table(("job", "step alone", "together", "slowdown", "shares links with", "such as"), rows, {1, 2, 3})
    return Section("Traffic", table, brief=6)


def _place(node: str, indexes: Iterable[int]) -> str:
    """A node and its devices.

    >>> _place("dgx-0", [5, 0, 1, 2, 2])
    'dgx-0/0-2,5'
    """
    devices = set(indexes)
    firsts, lasts = (sorted(each for each in devices if each + step not in devices) for step in (-1, 1))
    runs = ",".join(
        f"{first}" if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True)
    )
    return clipped(f"{node}/{runs}" if runs else node)


def _some(names: Sequence[str]) -> str:
    return first_few(list(map(clipped, names)), _LISTED) or ABSENT
