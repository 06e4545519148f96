"""Curves and scattered points."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from icdsl.base.units import show
from icdsl.report.charts import Axis, Plot, Point, Series
from icdsl.report.output.axes import Scale, scales
from icdsl.report.output.drawing import markup
from icdsl.report.output.drawing.markup import WIDTH, percent, tag
from icdsl.report.parts import shortened

#: Pixels. What only rises and falls with time needs less height than a curve.
_HEIGHT, _LOW_HEIGHT = 280, 170
#: Of the markers within a square of so many pixels, one is drawn.
_GRAIN = 4
#: A line with more points than this has no markers.
_MOST_MARKERS = 64
_DASHES = ("", "dashed", "dotted")
_JOINS = {"line": "L{0:.1f} {1:.1f}", "front": "V{1:.1f}H{0:.1f}", "steps": "H{0:.1f}V{1:.1f}"}
#: Points of a front that are named, if their names have room; and about how wide and high a letter is.
_MOST_NAMED, _LETTER, _LINE, _LONGEST_NAME = 8, 6, 15, 56
#: From the front to the back. Of one style, the first series is in front.
_DEPTH = ("chosen", "front", "line", "dots", "faint", "steps")


@dataclass(frozen=True)
class _Frame:
    across: Scale
    up: Scale
    height: int

    def y(self, value: float) -> float:
        return self.height * (1 - self.up.at(value))


def draw(plot: Plot, title: str) -> Markup:
    series = plot.drawn
    frame = _Frame(*scales(plot), _LOW_HEIGHT if all(each.style == "steps" for each in series) else _HEIGHT)
    styled = list(zip(series, _classes(series), strict=True))
    in_depth = sorted(styled, key=lambda pair: _DEPTH.index(pair[0].style))
    limits = [(text, frame.across.at(value)) for text, value in _limits(plot.x)]
    ticks = [(text, frame.height * (1 - at)) for text, at in frame.up.ticks()]
    canvas = markup.canvas(
        f"{title}: {plot.y.label} against {plot.x.label}",
        frame.height + 22,
        *markup.x_axis(frame.across.ticks(), frame.height),
        *(tag("line", "grid", x2="100%", y1=y, y2=y) for _, y in ticks),
        *(tag("text", "", text, x=-7, y=y + 4, text_anchor="end") for text, y in ticks),
        *(tag("g", css, *_series(each, frame)) for each, css in reversed(in_depth)),
        *_names(series, frame),
        *markup.vertical_limits(limits, frame.height),
        *(part for text, value in _limits(plot.y) for part in _horizontal_limit(text, frame.y(value))),
    )
    margin = f"padding:{8 + 15 * len(limits)}px 0 0 {max((len(text) for text, _ in ticks), default=0) + 1}ch"
    return tag(
        "figure",
        "",
        markup.legend((css, each.name) for each, css in styled) if len(series) > 1 else "",
        tag("p", "axis", f"↑ {_name(plot.y)}"),
        tag("div", "plot", canvas, style=margin),
        tag("p", "axis n", f"{_name(plot.x)} →"),
    )


def _name(axis: Axis) -> str:
    return axis.label + " (logarithmic)" * axis.log


def _limits(axis: Axis) -> list[tuple[str, float]]:
    return [(f"{label}, {show(value, axis.dimension)}", value) for label, value in axis.limits if axis.holds(value)]


def _horizontal_limit(text: str, y: float) -> Iterator[Markup]:
    yield tag("line", "limit", x2="100%", y1=y, y2=y)
    yield tag("text", "strong", text, x="100%", y=y - 5, text_anchor="end")


def _classes(series: Sequence[Series]) -> Iterator[str]:
    """Lines differ in their dashes too, for those who cannot tell the colours apart."""
    colours = markup.colours(dict.fromkeys(each.name for each in series if each.style not in ("faint", "chosen")))
    lines = [each.name for each in series if each.style == "line"]
    for each in series:
        dashes = _DASHES[lines.index(each.name) % len(_DASHES)] if each.style == "line" else ""
        yield " ".join(filter(None, (f"as-{each.style}", colours.get(each.name), dashes)))


def _series(series: Series, frame: _Frame) -> Iterator[Markup]:
    places = [(WIDTH * frame.across.at(point.x), frame.y(point.y)) for point in series.points]
    if step := _JOINS.get(series.style):
        path = "M{:.1f} {:.1f}".format(*places[0]) + "".join(step.format(*place) for place in places[1:])
        area = tag("path", "area", d=f"{path}V{frame.height}H{places[0][0]:.1f}z") if series.style == "steps" else ""
        yield markup.stretched(frame.height, area, tag("path", "curve", markup.tooltip(series.name), d=path))
    if series.style == "steps" or (series.style == "line" and len(places) > _MOST_MARKERS):
        return
    apart = {(x // _GRAIN, y // _GRAIN): point for (x, y), point in zip(places, series.points, strict=True)}
    for point in apart.values():
        yield _marker(series, point, frame)


def _marker(series: Series, point: Point, frame: _Frame) -> Markup:
    at, y = frame.across.at(point.x), frame.y(point.y)
    figures = f"{show(point.x, frame.across.dimension)}, {show(point.y, frame.up.dimension)}"
    words = markup.tooltip(f"{point.label or series.name}: {figures}")
    return tag("circle", "", words, cx=percent(at), cy=y, r=8 if series.style == "chosen" else 4)


def _names(series: Sequence[Series], frame: _Frame) -> Iterator[Markup]:
    """Of the chosen points, and then of a short front's. Each stands above its point, or else beside or below it.

    One that would run into a name or hide another point is left out, unless its point is chosen.
    """
    chosen = [(p, p.label or each.name, "strong") for each in series if each.style == "chosen" for p in each.points]
    few = [each for each in series if len(each.points) <= _MOST_NAMED]
    fronts = (each.points for each in few if each.style in ("front", "dots"))
    marks = ((WIDTH * frame.across.at(p.x), frame.y(p.y)) for each in few for p in each.points)
    taken = [(x - _GRAIN, x + _GRAIN, y) for x, y in marks]
    named = {(point.x, point.y) for point, _, _ in chosen}
    others = ((p, p.label, "strong spare") for own in fronts for p in own if p.label and (p.x, p.y) not in named)
    for point, name, css in (*chosen, *others):
        at, y, text = frame.across.at(point.x), frame.y(point.y), shortened(name, _LONGEST_NAME)
        anchor, shift = ("end", -12) if at > 0.5 else ("start", 12)
        left, right = sorted(at * WIDTH + shift + math.copysign(length, shift) for length in (0, len(text) * _LETTER))
        beside = [level for start, end, level in taken if start <= right and left <= end]
        levels = [each for each in (y - _LINE, y, y + _LINE) if -_LINE / 2 <= each <= frame.height]
        clear = [each for each in levels if all(abs(each - level) >= _LINE - _GRAIN for level in beside)]
        for level in (clear or levels * (css == "strong"))[:1]:
            taken.append((left, right, level))
            yield tag("text", css, text, x=percent(at), dx=shift, y=level + 4, text_anchor=anchor)
