"""The sections of a `study` answer: the best design with its fabric and its bill, and then all, best first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import SHARE
from icdsl.base.wording import counted
from icdsl.report import params
from icdsl.report.charts import Axis, Bar, Chart, Plot, Point, Series
from icdsl.report.parts import ABSENT, MOST_ROWS, Section, Table, figure, metric_of, words
from icdsl.report.sections import fabric, network, winner
from icdsl.report.sections.winner import Goal
from icdsl.study.answering import best_answer
from icdsl.study.plan import Row, StudyDetails, load

#: Rows that the terminal shows: of the points that are accepted, and of the others.
_BRIEF, _BRIEF_LEFT_OUT = 40, 10
_BRIEF_BILL = 12
#: Lines that can be told apart by colour.
_MOST_LINES = 8


def headline(answer: Answer) -> str:
    goals, (rows, ranked) = _goals(answer), _rows(answer)
    planned = sum(row.code != "not-run" for row in rows)
    unfinished = f"The study ended after {planned:,} of {counted(len(rows), 'design')}. " * (planned < len(rows))
    if not ranked or not goals:
        return unfinished.strip() or f"No design is accepted, of {counted(planned, 'point')}." * bool(rows)
    among = counted(planned, "design") + f" ({len(ranked):,} accepted)" * (len(ranked) < planned)
    design = _hardware(answer, ranked)
    return f"{unfinished}The best of {among} {f'is {design}' if design else _has(answer, ranked[0], goals)}."


def assurance(answer: Answer) -> Iterator[str]:
    goals, (rows, ranked) = _goals(answer), _rows(answer)
    if not ranked or not goals:
        return
    if _hardware(answer, ranked):
        yield f"It {_has(answer, ranked[0], goals)}."
    said = list(winner.margins(answer, ranked, goals))
    if len(goals) > 1:
        said.append(f"{counted(sum(row.pareto for row in ranked), 'design is', 'designs are')} on the Pareto front.")
    yield from filter(None, (" ".join(said), " ".join(winner.doubts(answer, rows, ranked, goals[0]))))


def _has(answer: Answer, row: Row, goals: Sequence[Goal]) -> str:
    figures = ", ".join(f"{words(goal.metric)} {figure(goal.of(row), goal.dimension)}" for goal in goals)
    return f"has {_label(answer, row)}: {figures}"


def _hardware(answer: Answer, ranked: Sequence[Row]) -> str | None:
    """The best design's cluster in words, unless all designs have one of the same cost and power."""
    clusters = {tuple(map(row.metrics.get, ("cluster_cost", "cluster_power", "network_cost"))) for row in ranked}
    return network.details_of(_best(answer)).design if len(clusters) > 1 or len(ranked) == 1 else None


def _best(answer: Answer) -> Answer:
    return best_answer(answer) if answer.plan.get("best") else answer


def sections(answer: Answer) -> Iterator[Section]:
    goals, (rows, ranked), best = _goals(answer), _rows(answer), _best(answer)
    yield from (replace(each, title="The best design's fabric") for each in fabric.sections(best))
    yield from reversed(list(network.cost_sections(best, _BRIEF_BILL)))
    if ranked and goals:
        yield _table(answer, ranked, goals)
    if len(ranked) > 1 and len(goals) > 1:
        yield _front(answer, ranked, goals)
    elif len(ranked) > 1 and goals:
        yield _curves(answer, ranked, goals[0])
    if rest := [row for row in rows if not row.verified and row.code != "not-run"]:
        lines = [[_label(answer, row), _why(row), row.reason or ""] for row in rest]
        table = Table(("design", "status", "reason"), lines, values=lines)
        yield Section("Not accepted", table, brief=_BRIEF_LEFT_OUT)


def _why(row: Row) -> str:
    """A point that has a plan is not shown as "optimal" among those that are left out."""
    return row.status if row.status in ("infeasible", "unknown") else "left out"


def _goals(answer: Answer) -> list[Goal]:
    goals = decode(answer.details, StudyDetails, "details").objectives
    found = ((each, metric_of(answer, each.metric)) for each in goals)
    return [Goal(each.metric, each.sense, metric.dimension, metric.unit) for each, metric in found]


def _rows(answer: Answer) -> tuple[Sequence[Row], list[Row]]:
    """All of them, and those that are accepted, best first."""
    rows = load(answer.plan).points if answer.plan else ()
    return rows, sorted((row for row in rows if row.rank), key=lambda row: row.rank or 0)


def _table(answer: Answer, ranked: Sequence[Row], goals: Sequence[Goal]) -> Section:
    varied = list(ranked[0].params)
    has_front, has_gap = len(goals) > 1, any(round(row.gap or 0, 4) for row in ranked)
    first, *others = (words(goal.metric) for goal in goals)
    columns = ["rank", *varied, first, "behind", *others, *["gap"] * has_gap, *["front"] * has_front]
    shown, values = [], []
    for row in ranked:
        cells: list[tuple[str, Any]] = [(str(row.rank), row.rank)]
        for name, value in row.params.items():
            text = params.shown(answer, name, value)
            cells.append((text, value if params.is_number(value) else text))
        cells += ((figure(goal.of(row), goal.dimension), goal.of(row)) for goal in goals)
        behind = goals[0].behind(row, ranked[0])
        cells.insert(2 + len(varied), (figure(behind, SHARE), behind))
        cells += [(figure(row.gap, SHARE), row.gap)] * has_gap
        cells += [("yes", "yes") if row.pareto else (ABSENT, None)] * has_front
        shown.append([text for text, _ in cells])
        values.append([value for _, value in cells])
    figures = {at for at, value in enumerate(values[0]) if not isinstance(value, str)}
    marked = {0}
    order = ", then ".join(f"{'least' if each.sense == 'minimize' else 'most'} {words(each.metric)}" for each in goals)
    note = f"Ranked by {order}." + " The gap is that of each design's own plan." * has_gap
    return Section("Designs", Table(columns, shown, figures, values, marked), note=note, brief=_BRIEF)


def _front(answer: Answer, ranked: Sequence[Row], goals: Sequence[Goal]) -> Section:
    y, x = goals[:2]

    def points(pareto: bool) -> list[Point]:
        return [Point(x.of(row), y.of(row), _label(answer, row)) for row in ranked if row.pareto == pareto]

    # With more objectives the front is no staircase in any two of them.
    front = Series("Pareto front", points(True), "front" if len(goals) == 2 else "dots")
    best = Series("best", [Point(x.of(ranked[0]), y.of(ranked[0]), f"best: {_label(answer, ranked[0])}")], "chosen")
    series = [each for each in (Series("dominated", points(False), "faint"), front, best) if each.points]
    plot = Plot(Axis(words(x.metric), x.dimension, zero=False), Axis(words(y.metric), y.dimension, zero=False), series)
    note = "A design is on the front if no other beats it in one objective without losing in another."
    return Section("Pareto front", chart=plot, note=note + " The first two objectives are drawn." * (len(goals) > 2))


def _curves(answer: Answer, ranked: Sequence[Row], goal: Goal) -> Section:
    """Against the numeric param that has the most values, with a line for each setting of the others; or as bars."""
    title = words(goal.metric).capitalize()
    numeric = [name for name in ranked[0].params if all(params.is_number(row.params[name]) for row in ranked)]
    along = max(numeric, key=lambda name: len({row.params[name] for row in ranked}), default=None)
    if along is None or len({row.params[along] for row in ranked}) < 2:
        bars = [(_label(answer, row), [Bar(words(goal.metric), 0, goal.of(row))]) for row in ranked[:MOST_ROWS]]
        totals = [figure(goal.of(row), goal.dimension) for row in ranked[:MOST_ROWS]]
        return Section(title, chart=Chart(goal.dimension, bars, [words(goal.metric)], totals=totals))
    lines: dict[str, list[Point]] = {}
    for row in sorted(ranked, key=lambda row: row.params[along]):
        point = Point(row.params[along], goal.of(row), _label(answer, row))
        lines.setdefault(_label(answer, row, without=along) or words(goal.metric), []).append(point)
    series = [Series(name, points) for name, points in lines.items()]
    if len(series) > _MOST_LINES:
        series = [Series("designs", [point for each in series for point in each.points], "dots")]
    best = Series("best", [Point(ranked[0].params[along], goal.of(ranked[0]), "best")], "chosen")
    x = Axis(along, params.dimension_of(answer, along), zero=False)
    return Section(title, chart=Plot(x, Axis(words(goal.metric), goal.dimension), [*series, best]))


def _label(answer: Answer, row: Row, without: str = "") -> str:
    return params.listed(answer, {name: value for name, value in row.params.items() if name != without})
