"""The summary that a terminal shows."""

import re
import shutil
import textwrap
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest

from icdsl.answer import Finding, Result
from icdsl.base.render import printable
from icdsl.report.parts import Reading, Section
from icdsl.report.sheet import Sheet, sheet

_STYLES = {"error": "1;31", "warning": "1;33", "note": "1;36", "accepted": "1;32", "title": "1", "faint": "2"}
_INDENT, _GUTTER = "  ", "  "
#: Stands for a space at which no line is broken. Printable text has none.
_BOUND = "\0"
_TIGHT_SPACE = re.compile(r" (?== )|(?<= =) |(?<=\d) (?=%|(?:[nµm]?s|[KMGT]?i?B|USD)\b)")
#: Columns of text: past the first, lines are hard to follow; a table's column is not folded below the second.
_WIDEST, _NARROWEST = 120, 24


def summary(result: Result, *, colour: bool) -> str:
    width = min(shutil.get_terminal_size((_WIDEST, 0)).columns, _WIDEST)
    writer = _Writer(max(width - len(_INDENT), _NARROWEST), colour)
    return "\n\n".join(writer.answer(sheet(name, answer)) for name, answer in result.answers.items())


class _Writer:
    def __init__(self, width: int, colour: bool) -> None:
        self._width, self._colour = width, colour

    def answer(self, sheet: Sheet) -> str:
        verdict = self._paint("accepted" if sheet.answer.verified else "error", sheet.verdict)
        heading = f"{self._paint('title', printable(f'{sheet.answer.question} {sheet.name}'.rstrip()))}: {verdict}"
        paragraphs = (list(lines) for lines in self._paragraphs(sheet))
        return "\n\n".join([heading, *("\n".join(_INDENT + line for line in lines) for lines in paragraphs if lines)])

    def _paragraphs(self, sheet: Sheet) -> Iterator[Iterator[str] | list[str]]:
        yield _wrap(printable(sheet.headline), self._width)
        yield from (_wrap(printable(text), self._width) for text in sheet.margins)
        yield self._remarks(sheet.findings)
        yield self._readings(sheet.readings)
        yield self._table(sheet.decisions)
        for section in sheet.sections:
            if lines := list(self._section(section)):
                yield [self._paint("title", section.title), *lines]
        yield self._remarks(sheet.notes)
        yield self._table(sheet.method)
        yield [line for each in sheet.answer.assumptions for line in self._folded(f"assumed: {each}")]

    def _readings(self, readings: Sequence[Reading]) -> Iterator[str]:
        """A range stands beside its figure or, on a narrow terminal, below it."""
        rows = [(each.name, each.shown, each.range and f"likely {each.range}") for each in readings]
        if sum(max(map(len, column)) + len(_GUTTER) for column in zip(*rows, strict=True)) <= self._width:
            return self._table(rows, {1})
        below = [row for each in readings for row in ((each.name, each.shown), ("likely", each.range)) if row[1]]
        return self._table(below, {1}, narrowest=_NARROWEST // 2)

    def _section(self, section: Section) -> Iterator[str]:
        readings = (f"{each.name} {each.shown}".replace(" ", _BOUND) for each in section.readings if each.is_notable)
        yield from _wrap(", ".join(readings), self._width)
        if not section.table or not section.brief:
            return
        rows, rest = section.table.first(section.brief)
        lines = list(self._table([section.table.columns, *rows], section.table.figures, headed=True))
        if max(map(len, lines)) <= self._width:
            yield from (self._paint("faint", lines[0]), *lines[1:])
        else:
            records = ("; ".join(map(": ".join, zip(section.table.columns, row, strict=True))) for row in rows)
            yield from (line for record in records for line in self._folded(record))
        yield from filter(None, [rest])

    def _remarks(self, findings: Sequence[Finding]) -> Iterator[str]:
        for each in findings:
            label = printable(f"{each.severity}[{each.code}]")
            first, *rest = self._folded(f"{label}: {each.message}")
            yield from (first.replace(label, self._paint(each.severity, label), 1), *rest)

    def _folded(self, text: str) -> list[str]:
        return _wrap(printable(text), self._width, _INDENT)

    def _table(
        self,
        rows: Sequence[Sequence[str]],
        figures: Collection[int] = (),
        narrowest: int = _NARROWEST,
        *,
        headed: bool = False,
    ) -> Iterator[str]:
        """Long headings, and then the widest columns, are folded until the table fits, if it can."""
        cells = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        if headed and sum(widths) + len(_GUTTER) * (len(widths) - 1) > self._width:
            columns = zip(*cells, strict=True)
            widths = [max(len(heading) * 2 // 3, *map(len, (*heading.split(), *rest))) for heading, *rest in columns]
        while sum(widths) + len(_GUTTER) * (len(widths) - 1) > self._width and max(widths) > narrowest:
            widths[widths.index(max(widths))] -= 1
        for row in cells:
            for line in zip_longest(*map(_wrap, row, widths), fillvalue=""):
                aligned = (f"{text:{'>' if at in figures else '<'}{widths[at]}}" for at, text in enumerate(line))
                yield _GUTTER.join(aligned).rstrip()

    def _paint(self, style: str, text: str) -> str:
        return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if self._colour else text


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Not inside an assignment or a quantity, nor inside a name unless it is longer than a line."""
    bound = _TIGHT_SPACE.sub(_BOUND, text)
    lines = textwrap.wrap(bound, max(width, 1), subsequent_indent=indent, break_on_hyphens=False)
    return [line.replace(_BOUND, " ") for line in lines]
