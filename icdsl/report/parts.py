"""What a report is made of, whether it goes to a terminal, to Markdown or to HTML. All text here is unescaped."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import NUMBER, SHARE, Dimension, show
from icdsl.questions.requirements import Required
from icdsl.report.charts import Picture
from icdsl.spec.document import KINDS
from icdsl.spec.schema import Metric

#: A page stays small however large the cluster is. The JSON document has every row.
MOST_ROWS = 64
#: A table that sorts is of use only with all its rows. This many cells take some 3 MB.
MOST_SORTED_CELLS = 100_000
_MOST_CHARACTERS = 160
ABSENT = "-"
#: The field's own terms for these metrics, and for these words of any.
_NAMES = {
    "first_token_time": "first token time (TTFT)",
    "token_time": "token time (TPOT)",
    "cache_per_token": "KV cache per token",
}
_ACRONYMS = {"mfu": "MFU", "pfc": "PFC", "dcbx": "DCBX", "flops": "FLOPs"}


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    #: The indexes of the columns that hold figures, and are set flush right.
    figures: Collection[int] = ()
    #: What each cell stands for. With these, the table on a page sorts.
    values: Sequence[Sequence[float | str | None]] = ()
    #: The indexes of the rows that stand out.
    marked: Collection[int] = ()

    @property
    def most_rows(self) -> int:
        """How many rows a page holds."""
        return MOST_SORTED_CELLS // len(self.columns) if self.values else MOST_ROWS

    def first(self, count: int = MOST_ROWS) -> tuple[Sequence[Sequence[str]], str]:
        """The first `count` rows, and a remark on the rest. A single row takes no more room than the remark would."""
        rest = len(self.rows) - count
        return (self.rows[:count], f"and {rest:,} more") if rest > 1 else (self.rows, "")


class Reading(NamedTuple):
    """One of an answer's metrics."""

    key: str
    value: float
    shown: str
    meaning: str
    #: Where four real runs in five should fall, if that is known.
    range: str = ""

    @property
    def name(self) -> str:
        return _NAMES.get(self.key) or words(self.key)

    @property
    def is_notable(self) -> bool:
        """Not so for a figure of zero, or a slowdown that is none."""
        return self.value != (1 if self.key.endswith("slowdown") else 0)


@dataclass(frozen=True)
class Section:
    title: str
    table: Table | None = None
    chart: Picture | None = None
    note: str = ""
    #: How many rows of the table the terminal shows.
    brief: int = 0
    #: Metrics that stand here, and not at the head of the answer. The terminal shows those that are notable.
    readings: Sequence[Reading] = ()
    #: Metrics that its table shows, and that the head of the answer therefore leaves out.
    covers: Collection[str] = ()


def known_metrics(answer: Answer) -> Mapping[str, Metric]:
    """A study has those of the question that it asks."""
    return getattr(KINDS.get(answer.details.get("asked", answer.question)), "METRICS", {})


def requirements(answer: Answer) -> tuple[Required, ...]:
    return decode(answer.details.get("requirements", ()), tuple[Required, ...], "details", "requirements")


def metric_of(answer: Answer, key: str) -> Metric:
    return known_metrics(answer).get(key, Metric(""))


def readings(answer: Answer, keys: Iterable[str]) -> list[Reading]:
    """Those of these metrics that the answer has."""
    found = ((key, answer.metrics[key], metric_of(answer, key)) for key in keys if key in answer.metrics)
    return [
        Reading(key, value, figure(value * metric.unit, metric.dimension), metric.help, range_of(answer, key))
        for key, value, metric in found
    ]


def range_of(answer: Answer, key: str) -> str:
    """To three figures, or nothing if the metric has no range."""
    if key not in answer.ranges:
        return ""
    low, high = (_rough(figure(end, metric_of(answer, key).dimension)) for end in answer.ranges[key])
    return f"{low[0] if low[1] == high[1] else ' '.join(low)} to {' '.join(high)}".rstrip()


def _rough(shown: str) -> tuple[str, str]:
    digits, _, unit = shown.partition(" ")
    return figure(float(f"{float(digits.replace(',', '')):.3g}")) if digits != ABSENT else digits, unit


def figure(value: float | None, dimension: Dimension = NUMBER) -> str:
    """A quantity for a reader, or a dash if there is none.

    >>> figure(0.41234, SHARE), figure(1e-9, SHARE), figure(None)
    ('41.2 %', '0 %', '-')
    """
    if value is None or not math.isfinite(value):
        return ABSENT
    return show(round(value, 3 if abs(value) >= 0.01 else 4) if dimension == SHARE else value, dimension)


def factor(value: float | None) -> str:
    return ABSENT if value is None else f"{value:,.0f}×" if value >= 100 else f"{value:.3g}×"


def words(key: str) -> str:
    return " ".join(_ACRONYMS.get(word, word) for word in key.split("_"))


def clipped(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[: _MOST_CHARACTERS - 3]}..."


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def assignments(values: Iterable[tuple[str, object]]) -> str:
    """Values as .icn writes them.

    >>> assignments({"tensor": 4, "recompute": "none", "sequence_parallel": True}.items())
    'tensor = 4, recompute = "none", sequence_parallel = true'
    """
    return ", ".join(f"{name} = {_literal(value)}" for name, value in values)


def _literal(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else clipped(json.dumps(value, ensure_ascii=False))
