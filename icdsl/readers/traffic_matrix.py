"""What each rank sends to each, as a square table of sizes. A bare number is in bytes."""

import re
from pathlib import Path
from typing import NoReturn

from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.files import read_text
from icdsl.base.numerals import Ambiguous, Numerals, usual_marks
from icdsl.base.tables import Row, rows, separator_of
from icdsl.base.units import BYTES, NUMBER, measure

MOST_RANKS = 1024

_NUMERIC = re.compile(r"[-+.]?\d")


def read_matrix(path: Path, named_at: Span | None = None) -> tuple[tuple[float, ...], ...]:
    """Rows are senders. Titles and labels are passed over, and the diagonal may be blank. Raises SpecError."""
    text = read_text(path, named_at=named_at)
    separator = separator_of(text)
    heading, table = _rows(text, str(path), separator)
    if not table:
        _refuse(Span(str(path)), "this file has no row of sizes")
    if not table[0].cells[0] and any(row.at(place) for place, row in enumerate(table[1:], 1)):
        heading = table.pop(0).cells
    if len(table) > MOST_RANKS:
        raise _too_large(table[-1].span)
    first, labels = int(_are_labelled(table)), [row.cells[0] for row in table]
    if first and set(labels) <= set(heading) and labels != heading[-len(labels) :]:
        _refuse(table[0].span, "the rows and the columns name the ranks in different orders", "put both in rank order")
    numerals = Numerals(lambda: (cell for row in table for cell in row.cells[first:]), usual_marks(separator))
    matrix = []
    for sender, (span, cells, _) in enumerate(table):
        cells = cells[first:] + [""] * (len(cells) - first == sender == len(table) - 1)
        if len(cells) != len(table):
            message = f"this row has {len(cells):,} cells, but the matrix has {len(table):,} rows"
            _refuse(span, message, "give each rank a row and a column, with no totals")
        matrix.append(tuple(_size(cell or "0" * (to == sender), span, numerals) for to, cell in enumerate(cells)))
    return tuple(matrix)


def _rows(text: str, file: str, separator: str) -> tuple[list[str], list[Row]]:
    """The heading, and the rows that hold a number. Blank columns on the left of them all are dropped."""
    heading: list[str] = []
    table: list[Row] = []
    for row in rows(text, file, separator, "bad-matrix"):
        if len(row.cells) > 2 * MOST_RANKS or len(table) > MOST_RANKS + 1:
            raise _too_large(row.span)
        if any(map(_NUMERIC.match, row.cells)):
            table.append(row)
        elif not table:
            heading = row.cells
    margin = min((next(at for at, cell in enumerate(row.cells) if cell) for row in table), default=0)
    return heading, [row._replace(cells=row.cells[margin:]) for row in table]


def _too_large(span: Span) -> SpecError:
    return SpecError(Diagnostic("too-large", f"a matrix has at most {MOST_RANKS:,} rows and columns", span))


def _are_labelled(table: list[Row]) -> bool:
    """By names or, if there is a column to spare, by rank numbers from 0 or from 1."""
    cells = [row.cells[0] for row in table]
    counts = ([str(first + place) for place in range(len(cells))] for first in (0, 1))
    is_wide = max(len(row.cells) for row in table) > len(table)
    return (all(cells) and not any(map(_NUMERIC.match, cells))) or (is_wide and cells in counts)


def _size(cell: str, span: Span, numerals: Numerals) -> float:
    if not _NUMERIC.match(cell):
        _refuse(span, f"`{cell[:40]}` is not a size" if cell else "a cell is blank", "write 0 where nothing is sent")
    try:
        size, dimension = measure(numerals.plain(cell), span, BYTES)
    except Ambiguous as error:
        _refuse(span, str(error), "write whole bytes, with neither")
    if dimension not in (NUMBER, BYTES) or size < 0 or cell.endswith("%"):
        _refuse(span, f"`{cell[:40]}` is not a size", "write bytes, or a size such as `4 MB`")
    return float(size)


def _refuse(span: Span, message: str, remedy: str | None = None) -> NoReturn:
    raise SpecError(Diagnostic("bad-matrix", message, span, remedy))
