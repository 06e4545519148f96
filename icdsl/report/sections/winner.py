"""What a study's best design beats, by how much, and how far that ranking can be trusted."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from icdsl.answer import Answer
from icdsl.base.units import MONEY, MONEY_RATE, SHARE, Dimension
from icdsl.base.wording import counted
from icdsl.report import lead, params
from icdsl.report.parts import figure, words
from icdsl.study.plan import Row

#: Metrics that no prediction of time enters.
_COUNTED = ("network_cost", "network_power", "cluster_cost", "cluster_power", "devices", "nodes", "parameters")


class Goal(NamedTuple):
    metric: str
    sense: str
    dimension: Dimension
    unit: float

    def of(self, row: Row) -> float:
        """In SI units."""
        return float(row.metrics[self.metric] * self.unit)

    def behind(self, row: Row, best: Row) -> float | None:
        """The share by which a design differs from the best."""
        return abs(self.of(row) / self.of(best) - 1) if self.of(best) else None


def margins(answer: Answer, ranked: Sequence[Row], goals: Sequence[Goal]) -> Iterator[str]:
    best, goal = ranked[0], goals[0]
    rivals = {"the runner-up": ranked[1:2], "the last": ranked[2:][-1:]}
    for name, rival in ((name, row) for name, rows in rivals.items() for row in rows):
        differing = {key: value for key, value in rival.params.items() if value != best.params[key]}
        changes = [
            f"{words(each.metric)} is {lead.change(each.of(best), each.of(rival))}"
            for each in goals
            if each.of(rival) > 0 and (each is goal or rival is ranked[1])
        ]
        if said := " and its ".join(filter(None, (", its ".join(changes[:-1]), *changes[-1:]))):
            yield f"Against {name} ({params.listed(answer, differing)}), its {said}."


def doubts(answer: Answer, rows: Sequence[Row], ranked: Sequence[Row], goal: Goal) -> Iterator[str]:
    best, others = ranked[0], ranked[1:]
    if others and goal.metric not in _COUNTED and (error := _error(answer, goal)):
        within = f"the error of a prediction, which is about {figure(round(error, 2), SHARE)}"
        if near := sum((goal.behind(row, best) or 0) < error for row in others):
            lie = counted(near, "other design lies", "other designs lie")
            yield f"{lie} within {within}. Like designs err alike, but measure before you choose on this alone."
        else:
            yield f"Its lead is larger than {within}."
    ends = ((sorted((goal.of(row), goal.of(best))), row.gap or 0) for row in others)
    if unproved := sum(high * (1 - gap) < low < high for (low, high), gap in ends):
        yield f"For {counted(unproved, 'other design')}, the gap is wider than this lead, so a better plan may exist."
    for name, value in best.params.items():
        tried = {row.params[name] for row in rows if row.status != "unknown" and params.is_number(row.params[name])}
        if len(tried) > 2 and params.is_number(value) and value in (min(tried), max(tried)):
            end = "smallest" if value == min(tried) else "largest"
            yield f"Its `{name}` is the {end} that was planned, so the best may lie beyond."
    if any("`scatter" in each for each in answer.assumptions):
        yield "The job is taken to have whole leaves to itself. If the cluster will be shared, vary `scatter` too."
    if goal.dimension in (MONEY, MONEY_RATE) and any("std.prices" in each for each in answer.assumptions):
        yield "The prices are estimates: put your own quotes in the spec before you order."


def _error(answer: Answer, goal: Goal) -> float | None:
    """Half the width of the goal's range, or of that of the time from which it follows."""
    for name in (goal.metric, "step_time", "token_time"):
        if (ends := answer.ranges.get(name)) and sum(ends):
            return (ends[1] - ends[0]) / sum(ends)
    return None
