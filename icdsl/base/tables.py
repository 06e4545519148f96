"""A table as people save it, to rows of cells. `numerals` reads the numbers.

- Separators are commas, semicolons, tabs, bars, or the mark that a first line such as `sep=;` names; in loads and
  matrices, spaces too. A Markdown table is read.
- A cell in double quotes may hold separators and line breaks, and a doubled quote for a quote. Curly quotes count only
  around a whole cell.
- The header is the one of the first 20 lines that are not blank that names most columns. Those above it are titles.
- Blank rows and columns and `#` comments are skipped; and, except in a matrix, repeats of the header and totals.

Among nodes, jobs, speeds or runs, no entry is lost for its name:

- `Total`, `Sum` or `Grand total` is a total if it has no figure or the sum of a column, and is refused otherwise.
- `total` or `sum` in lower case is an entry, but is refused if a figure is the sum of those above it.
- `#4711,1` is an entry. `#n3,8`, with every cell, is a comment; among nodes, jobs and serving runs, with a warning.
"""

import csv
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import chain, islice
from typing import Any, NamedTuple

from icdsl.base import limits
from icdsl.base.decoding import CURLY_QUOTED, plain_spaces, without_colours
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.numerals import Numerals, leading_number

#: A row may hold a later one as text: commas in its numbers, say, if semicolons separate its cells.
SEPARATORS = "\t;|,"
#: Lines that are not blank, of which the header must be one.
HEADER_LINES = 20
#: The characters at either end of a file that show its layout.
_SAMPLE = 2**18

_DECLARED = re.compile(r'\s*+"?sep=([^\w\n"])', re.IGNORECASE)
#: A comment, a Markdown fence or Excel's `sep=` line. A spreadsheet's `#N/A` or `#REF!` is a cell.
_COMMENT = re.compile(r'[\s,;|"]*+(?:#(?!N/A|[A-Z/0]++[!?])|```|(?i:sep)=)')
#: A row that may be data, though it starts as a comment does: `#4711`, or one that was commented out.
_HASHED = re.compile(r'[\s,;|"]*+#\w')
#: A line of blank cells, or a rule under a header.
_BLANK = re.compile(r'[-\s,;|":+=“”]*+')
_BARE_NUMBER = re.compile(r'(?<![^\s,;|"“])[-+]?[0-9][0-9.]*+(?![-:/])')
_SUMS = ("total", "totals", "grand_total", "grandtotal", "sum")


class Row(NamedTuple):
    span: Span
    #: Without their margins, and without the blank cells that end the row.
    cells: list[str]
    #: How many cells are written, blank or not.
    width: int

    def at(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    #: As they are written, and by their standard names.
    cells: list[str]
    names: list[str]

    def span(self, text: str, file: str) -> Span:
        return Span(file, self.line, 1, len(text[:_SAMPLE].split("\n")[self.line - 1]), text)


def column_name(cell: str) -> str:
    """
    >>> column_name(" Memory (MiB) ")
    'memory_mib'
    """
    return re.sub(r"[\W_]+", "_", cell.casefold()).strip("_")


def aliases(columns: Mapping[str, str]) -> dict[str, str]:
    """From a table of each column's other names to the `spellings` of `find_header`."""
    return {other: name for name, others in columns.items() for other in (name, *others.split())}


def is_total(cell: str) -> bool:
    return cell[:1].lower() in "tgs*" and column_name(cell) in _SUMS


def find_header(text: str, spellings: Mapping[str, str]) -> Header | None:
    """Of the first lines, the one that names most columns, and at least two. What stands above it is a title.

    `spellings` leads from each name of a column to its usual one. A comment is the header only if no other line is.
    """
    text, declared = without_colours(text[:_SAMPLE]), _declared(text)
    lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if not _BLANK.fullmatch(line))
    best, most = None, (False, 1)
    for number, line in islice(lines, HEADER_LINES):
        for separator in declared or filter(line.__contains__, SEPARATORS):
            cells = _cells(line, iter(()), separator)
            names = [spellings.get(name, name) for name in map(column_name, cells or ())]
            known = len({name for name in names if name in spellings})
            rank = (not _COMMENT.match(line) or (cells is not None and cells[0] == "#"), known)
            if cells and known > 1 and rank > most:
                best, most = Header(number, separator, cells, names), rank
    return best


def rows_under(header: Header, text: str, file: str, commented: Callable[[Row], None] | None = None) -> Iterator[Row]:
    """The rows of data: totals and repeats of the header are passed over too.

    A row that starts with a number such as `#4711` is data. One that was commented out is shown to `commented`.
    """
    named = {index: cell.casefold() for index, cell in enumerate(header.cells) if cell}
    first = min(named)
    if max(named) >= limits.TABLE_COLUMNS:
        message = f"this table has more columns than the limit of {limits.TABLE_COLUMNS:,}"
        raise SpecError(Diagnostic("too-large", message, header.span(text, file)))

    def is_data(row: Row) -> bool:
        if (label := _label(row)).startswith("#") and _COMMENT.match(label):
            is_whole = row.width > max(named) and sum(map(bool, row.cells)) > 1
            if not (is_whole and label[1:2].isdigit()):
                if is_whole and commented:
                    commented(row)
                return False
        return row.at(first).casefold() != named[first] or any(row.at(at).casefold() != x for at, x in named.items())

    def data() -> Iterator[Row]:
        return filter(is_data, rows(text, file, header.separator, "bad-table", after=header.line, hashed=True))

    return _without_totals(data) if re.search(r"(?:totals?|sum)(?![^\W_])", text.casefold()) else data()


def _label(row: Row) -> str:
    return next(filter(None, row.cells))


def _without_totals(data: Callable[[], Iterator[Row]]) -> Iterator[Row]:
    """A job may be named `sum`, so a row is a total by its figures, and not by its label alone."""
    above, section = Counter[int](), Counter[int]()

    @cache
    def whole() -> Counter[int]:
        sums = Counter[int]()
        for row in data():
            sums.update({} if is_total(_label(row)) else _figures(row))
        return sums

    for row in data():
        if is_total(_label(row)) and _sums_up(row, above, section, whole):
            section.clear()
            continue
        for sums in (above, section):
            sums.update(_figures(row))
        yield row


def _figures(row: Row) -> dict[int, Any]:
    return {at: number for at, cell in enumerate(row.cells) if (number := leading_number(cell))}


def _sums_up(row: Row, above: Counter[int], section: Counter[int], whole: Callable[[], Counter[int]]) -> bool:
    """`Total` with a sum is a total, and `total` with none is a name. A row that could be either is refused."""
    label, figures = _label(row), _figures(row)
    is_name = label.isalpha() and label.islower()
    if is_name and sum(cell[:1].isalpha() for cell in row.cells) > 1:
        return False
    candidates = (above, section) if is_name else (above, section, whole())
    adds_up = any(math.isclose(sums[at], each, rel_tol=1e-3) for sums in candidates for at, each in figures.items())
    if not is_name and (adds_up or not figures):
        return True
    if is_name and not adds_up:
        return False
    message = f"the row `{label}` could be a row of totals or an entry of that name"
    raise SpecError(Diagnostic("bad-table", message, row.span, "remove it if it is a total, or else rename it"))


def numerals_by_column(header: Header, text: str, file: str, usual: dict[str, bool]) -> Callable[[str], Numerals]:
    """From a column's name to the reader of its numbers. The table is read again only if one of them is in doubt."""
    table = cache(lambda: [row.cells for row in rows_under(header, text, file)])

    @cache
    def numerals(name: str) -> Numerals:
        at = header.names.index(name) if name in header.names else len(header.names)
        return Numerals(lambda: (cells[at] for cells in table() if at < len(cells)), usual)

    return numerals


def separator_of(text: str) -> str:
    """The separator of a table of numbers, which may have no header: the mark on most of their lines, or " "."""
    lines = [line.strip() for line in plain_spaces(text[-_SAMPLE:]).split("\n") if not _COMMENT.match(line)]
    weighed = [(re.sub('"[^"]*+"', "", line), len(_BARE_NUMBER.findall(line))) for line in lines]
    total = sum(numbers for _, numbers in weighed)
    common = (mark for mark in SEPARATORS if 2 * sum(numbers for line, numbers in weighed if mark in line) > total)
    return _declared(text) or next(common, " ")


def rows(text: str, file: str, separator: str, code: str, *, after: int = 0, hashed: bool = False) -> Iterator[Row]:
    """The rows past line `after` that are neither blank nor comments. A `SpecError` has the `code` of the caller.

    With `hashed`, a line in which a word follows the `#` at once is a row.

    >>> [row.cells for row in rows('sep=;\\n“a;b”; 1,5;\\n;;\\n# c', "f.csv", ";", "bad-table")]
    [['a;b', '1,5']]
    """
    text = without_colours(text)
    _check_size(text, file, separator)
    lines = enumerate((match[0] for match in re.finditer(r"(?m)^.*+", text)), 1)
    # `csv` asks for another line only from inside a quoted cell.
    following = (_standard('"' + line, separator)[1:] for _, line in lines)
    for number, line in lines:
        plain = plain_spaces(line)
        if (
            number <= after
            or _BLANK.fullmatch(plain)
            or (_COMMENT.match(plain) and not (hashed and _HASHED.match(plain)))
        ):
            continue
        span, cells = Span(file, number, 1, len(line), text), _cells(line, following, separator)
        if len(line) > limits.CELL_CHARACTERS and (cells is None or max(map(len, cells)) > limits.CELL_CHARACTERS):
            message = f"a cell of this row is longer than the limit of {limits.CELL_CHARACTERS:,} characters"
            raise SpecError(Diagnostic("too-large", message, span))
        if cells is None:
            message = f"a quote opens a cell in this row, and none closes it in {limits.CELL_CHARACTERS:,} characters"
            raise SpecError(Diagnostic(code, message, span, 'close it, and write a quote inside a quoted cell as `""`'))
        width = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(span, cells, width)


def _declared(text: str) -> str:
    found = _DECLARED.match(text)
    return found[1] if found else ""


def _check_size(text: str, file: str, separator: str) -> None:
    lines = text.count("\n") + (not text.endswith("\n"))
    if lines > limits.TABLE_LINES:
        message = f"`{file}` has {lines:,} lines, and the limit for a table is {limits.TABLE_LINES:,}"
        raise SpecError(Diagnostic("too-large", message, Span(file)))
    marks = text.count(separator)
    if separator == " " and marks + text.count("\t") + lines > limits.TABLE_CELLS:
        # Runs of spaces line the columns up, and separate no more cells than one does.
        marks = sum(len(text[at : at + _SAMPLE].split()) for at in range(0, len(text), _SAMPLE)) - lines
    if marks + lines > limits.TABLE_CELLS:
        message = f"`{file}` has more cells than the limit for a table, {limits.TABLE_CELLS:,}"
        raise SpecError(Diagnostic("too-large", message, Span(file)))


def _cells(line: str, following: Iterator[str], separator: str) -> list[str] | None:
    """The row that starts with this line, or None if `csv` refuses it. A quoted cell may take `following` lines."""
    if separator == " ":
        return plain_spaces(line).split()
    if line.isascii() and '"' not in line and "\r" not in line:
        return list(map(str.strip, line.split(separator)))
    lines = chain((_standard(line, separator),), following)
    try:
        return list(map(str.strip, next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True))))
    except csv.Error:
        return None


def _standard(line: str, separator: str) -> str:
    return (_pasted(separator).sub(_as_typed, line) if '"' in line or not line.isascii() else line) + "\n"


@cache
def _pasted(separator: str) -> re.Pattern[str]:
    """What `csv` does not know: a quoted cell with margins or curly quotes, and characters that may be odd spaces."""
    mark = re.escape(separator)
    margin, end = rf"[^\S{mark}]*+", rf"(?![^{mark}])"
    curly = rf'(?P<curly>{CURLY_QUOTED}|"[^“”„"]*+”){margin}{end}'
    straight = rf'"(?P<straight>(?:[^"]++|"")*+)(?P<closed>"(?P<rest>(?:[^{mark}"]++|"[^{mark}"]*+")*+))?'
    return re.compile(rf"(?<![^{mark}]){margin}(?:{curly}|{straight})|[^\0-\x7f{mark}]++")


def _as_typed(match: re.Match[str]) -> str:
    if match["straight"] is not None:
        rest = plain_spaces(match["rest"]).replace('"', '""') + '"' if match["closed"] else ""
        return f'"{match["straight"]}{rest}'
    return plain_spaces(f'"{match["curly"][1:-1]}"' if match["curly"] else match[0])
