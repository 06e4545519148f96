"""Where values fall along an axis, and the round numbers that are marked on it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from icdsl.base.units import BYTES, ENERGY, LONGEST_IN_SECONDS, MONEY_RATE, NUMBER, TIME, Dimension, show
from icdsl.report.charts import Axis, Chart, Plot

_MOST_TICKS = 8
_HOUR, _DAY = 3600, 86400
#: The units in which an axis may be counted, so that its ticks are round numbers as `show` writes them.
_UNITS = {
    BYTES: (1, 2**10, 2**20, 2**30, 2**40),
    TIME: (1, 60, _HOUR, _DAY),
    ENERGY: (3600,),
    MONEY_RATE: (1 / 3600,),
}
#: Of an axis, what is left clear beyond its data.
_MARGIN = 0.04
#: An axis spans at least this share of its values, so that four figures tell its ticks apart.
_LEAST_SPAN = 0.02


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    dimension: Dimension
    log: bool = False
    #: Whether it counts whole things, and so has no tick between two.
    whole: bool = False

    def at(self, value: float) -> float:
        """From 0 at the low end to 1 at the high one."""
        if self.log:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    def ticks(self) -> list[tuple[str, float]]:
        """Each tick's text and place.

        >>> [text for text, _ in Scale(0, 3 * 2**30, BYTES).ticks()][-2:]
        ['2.5 GiB', '3 GiB']
        >>> [text for text, _ in Scale(0.9, 30, TIME, log=True).ticks()]
        ['1 s', '2 s', '5 s', '10 s', '20 s']
        """
        values = self._powers() if self.log and self.high > 8 * self.low else self._steps()
        return [(self._shown(value) if value else "0", self.at(value)) for value in values]

    @property
    def _in_seconds(self) -> bool:
        return self.dimension == TIME and self.high < LONGEST_IN_SECONDS

    def _shown(self, value: float) -> str:
        """Among seconds, a whole minute is in seconds too; and among hours, a day is in hours."""
        if self.dimension == TIME and not self.log and self._unit(self.high / 2) < _DAY <= value:
            return f"{show(value / _HOUR)} h"
        return f"{show(value)} s" if self._in_seconds and value >= 1 else show(value, self.dimension)

    def _unit(self, size: float) -> float:
        units = (1,) if self._in_seconds else _UNITS.get(self.dimension, (1,))
        return max((unit for unit in units if unit <= size), default=units[0])

    def _steps(self) -> list[float]:
        span, unit = self.high - self.low, self._unit(max(self.high, -self.low) / 2)
        power = unit * 10.0 ** math.floor(math.log10(span / unit / _MOST_TICKS))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _MOST_TICKS >= span)
        step = max(step, 1) if self.whole else step
        return [at * step for at in range(math.ceil(self.low / step - 1e-9), math.floor(self.high / step + 1e-9) + 1)]

    def _powers(self) -> list[float]:
        unit = self._unit(self.low)
        decades = range(math.floor(math.log10(self.low / unit)), math.ceil(math.log10(self.high / unit)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            values = [unit * factor * 10.0**decade for decade in decades for factor in factors]
            values = [value for value in values if self.low <= value <= self.high]
            if len(values) <= _MOST_TICKS:
                break
        return values[:: math.ceil(len(values) / _MOST_TICKS)]


def scale_of(chart: Chart) -> Scale:
    whole = chart.dimension == NUMBER and all(bar.end % 1 == 0 for _, bars in chart.rows for bar in bars)
    return Scale(0, chart.extent, chart.dimension, whole=whole)


def scales(plot: Plot) -> tuple[Scale, Scale]:
    points = [point for series in plot.drawn for point in series.points]
    return _fitted(plot.x, [point.x for point in points]), _fitted(plot.y, [point.y for point in points])


def _fitted(axis: Axis, values: Sequence[float]) -> Scale:
    values = [*values, *(value for _, value in axis.limits if axis.holds(value))] or [1]
    low, high = min(values), max(values)
    if axis.log:
        margin = max((high / low) ** _MARGIN, 1 + _LEAST_SPAN)
        return Scale(low / margin, high * margin, axis.dimension, log=True)
    if axis.zero:
        low, high = min(low, 0), max(high, 0)
    whole = axis.dimension == NUMBER and all(value % 1 == 0 for value in values)
    margin = max((high - low) * _MARGIN, max(high, -low) * _LEAST_SPAN / 2) or 1
    return Scale(low - margin if low < 0 else max(low - margin, 0), high + margin, axis.dimension, whole=whole)
