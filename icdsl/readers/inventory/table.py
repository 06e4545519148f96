"""The rows of a table whose header names its columns, with cells read as text, numbers and quantities."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, Span, SpecError, nearest
from icdsl.base.numerals import Ambiguous, Numerals, usual_marks
from icdsl.base.tables import Header, Row, numerals_by_column, rows_under
from icdsl.base.units import BYTES, NUMBER, TIME, Dimension, measure, noun
from icdsl.readers.inventory.listing import Listing

_UNKNOWN = frozenset(("n/a", "#n/a", "na", "nan", "null"))
_BLANKS = _UNKNOWN | {"", "-", "\u2013", "\u2014", "none", "(null)"}
_UNAMBIGUOUS = "a number with no thousands separator and not three decimals"


def _as_typed(_: str) -> Numerals:
    return Numerals(tuple, usual_marks(","))


def require(header: Header, listing: Listing, *columns: str) -> None:
    for column in columns:
        if column not in header.names:
            message, remedy = f"the table has no column `{column}`", f"it has {', '.join(header.cells)[:200]}"
            raise SpecError(Diagnostic("bad-table", message, Span(listing.file, header.line), remedy))


@dataclass(slots=True)
class Record:
    """A cell that cannot be read is an error in the listing, and reads as blank."""

    cells: dict[str, str]
    span: Span
    listing: Listing
    numerals: Callable[[str], Numerals] = _as_typed

    def text(self, column: str) -> str:
        cell = self.cells.get(column, "")
        return "" if cell.casefold() in _BLANKS else cell

    def is_unknown(self, column: str) -> bool:
        """Whether the cell says that its value is not known, where a blank says that there is none."""
        return self.cells.get(column, "").casefold() in _UNKNOWN

    def require_known(self, *columns: str) -> None:
        for column in filter(self.is_unknown, columns):
            self.refuse(column, "known: a number, or blank for none")

    def items(self, column: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, re.split(r"[|,;]", self.text(column))))))

    def number(self, column: str, *, least: float = 0, most: float = limits.LARGEST_INTEGER) -> float | None:
        if not (cell := self.cells.get(column)) or cell.casefold() in _BLANKS:
            return None
        try:
            number = self.numerals(column).number(cell)
        except ValueError as error:
            self.refuse(column, _UNAMBIGUOUS if isinstance(error, Ambiguous) else "a number with no separator or unit")
            return None
        if not least <= number <= most:
            self.refuse(column, f"at least {least:,}" if number < least else f"at most {most:,}")
            return None
        return number

    def whole(self, column: str, *, least: int = 0, most: int = limits.LARGEST_INTEGER) -> int | None:
        number = self.number(column, least=least, most=most)
        if number is not None and not number.is_integer():
            self.refuse(column, "a whole number")
            return None
        return None if number is None else int(number)

    def scaled(self, scales: Mapping[str, float]) -> float | None:
        """The figure in whichever of these columns is filled, each of which has its own unit."""
        for column, scale in scales.items():
            if (number := self.number(column)) is not None:
                return number / round(1 / scale) if scale < 1 else number * scale
        return None

    def quantity(self, column: str, dimension: Dimension) -> float | None:
        if not (cell := self.text(column)):
            return None
        try:
            cell = self.numerals(column).plain(cell)
            amount, found = measure(re.sub(r"(?<=[KMGT]i)$", "B", cell), self.span, dimension)
        except Ambiguous:
            self.refuse(column, _UNAMBIGUOUS)
            return None
        except SpecError:
            amount, found = -1, NUMBER
        if amount < 0 or (found != dimension and amount):
            example = {BYTES: "256 GiB", TIME: "90 min"}[dimension]
            self.refuse(column, f"{noun(dimension)} with its unit, such as `{example}`")
            return None
        return float(amount)

    def refuse(self, column: str, wanted: str) -> None:
        message = f"`{column}` must be {wanted}, but is `{self.cells.get(column, '')[:40]}`"
        self.listing.error("bad-table", message, self.span)


def rows(text: str, header: Header, listing: Listing, spellings: Mapping[str, str] | None) -> Iterator[Record]:
    """The rows that are neither blank nor totals. If there are `spellings`, any other column gets a warning."""

    def commented(row: Row) -> None:
        message = f"the row `{next(filter(None, row.cells))[:80]}` is taken for a comment"
        listing.warn("bad-row", message, row.span, "remove the `#` to have it read, or put a space after it")

    here, data = header.span(text, listing.file), rows_under(header, text, listing.file, commented)
    named = [(name, cell) for name, cell in zip(header.names, header.cells, strict=True) if name]
    absent = [each for each, usual in (spellings or {}).items() if usual not in header.names]
    seen: dict[str, str] = {}
    for name, cell in named:
        if name in seen:
            raise SpecError(Diagnostic("bad-table", f"`{seen[name]}` and `{cell}` are the same column", here))
        seen[name] = cell
        if spellings and name not in spellings:
            near = nearest(name, absent)
            remedy = near and f"if it is `{near}`, name it so"
            if "devices" in absent and "indexes" not in header.names and re.search("gpu|accelerator|gres", name):
                message = f"the column `{cell[:80]}` is not read, and no other counts the devices"
                raise SpecError(Diagnostic("bad-table", message, here, "name their column `devices`"))
            listing.unread_column(cell, here, remedy)
    unnamed = [index for index, cell in enumerate(header.cells) if not cell and any(header.cells[:index])]
    width = 1 + max(index for index, name in enumerate(header.names) if name)
    # Only a spreadsheet that separates cells by commas is sure to write a decimal point.
    numerals = numerals_by_column(header, text, listing.file, usual_marks(",") if header.separator == "," else {})
    for row in data:
        if len(row.cells) > len(header.names) or row.width < min(width, 2):
            message = f"this row has {row.width} cells, and the header {width}"
            listing.error("bad-table", message, row.span, f"quote a cell that holds `{header.separator}`")
        else:
            for index in filter(row.at, unnamed):
                listing.warn("unknown-resource", f"column {index + 1} has no heading, and is not read", here)
            yield Record(dict(zip(header.names, row.cells, strict=False)), row.span, listing, numerals)
