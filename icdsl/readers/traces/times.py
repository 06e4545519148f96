"""A trace's times as seconds from the first, whether they are numbers, dates or times of day."""

import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta, timezone

import numpy as np

from icdsl.base.arrays import Floats

#: Times since 1970 show their unit by their size: seconds lie between 1e9 and 1e11 from 2001 to 5138.
_EPOCHS = ((1e17, 1e-9), (1e14, 1e-6), (1e11, 1e-3), (1e9, 1))
#: A spreadsheet numbers the days from 2015 to 2050 so.
_SPREADSHEET_DAYS = 42_005, 54_789
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MOMENT = re.compile(
    r"(?:(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<date>\w{1,9}[-/. ]+\w{1,9}[-/., ]+\d{1,4})(?:[t, ]+|$))?"
    r"(?:(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)


class BadTime(ValueError):
    """The index of the time, what is wrong with it, and the remedy."""

    def __init__(self, index: int, problem: str, remedy: str) -> None:
        super().__init__(problem)
        self.index, self.problem, self.remedy = index, problem, remedy


def from_numbers(numbers: Floats, unit: float | None, usual: float | None) -> Floats:
    """`unit` is the one that the file states, and `usual` that of its format, if that is known."""
    first, last = numbers.min(), numbers.max()
    if unit is None and _SPREADSHEET_DAYS[0] < first < last < min(first + 366, _SPREADSHEET_DAYS[1]) and first % 1:
        raise BadTime(0, "could be seconds, or a spreadsheet's days", "name the column `time_s` or `time_days`")
    unit = unit or next((each for least, each in _EPOCHS if first > least), usual)
    if unit is None:
        raise BadTime(0, "could be seconds, or Mooncake's milliseconds", "name the column `time_s` or `time_ms`")
    return np.asarray(((numbers - first) * unit).round(6))


def from_dates(cells: Sequence[str]) -> Floats:
    """A date such as 01/02/2024 is read with the day first and with the month first, and the two must agree."""
    readings, failures = [], []
    for day_first in (False, True):
        try:
            readings.append(_seconds(cells, lambda cell: _moment(cell, day_first)))  # noqa: B023
        except BadTime as error:
            failures.append(error)
    if not readings:
        raise max(failures, key=lambda each: each.index)
    if len(differing := np.flatnonzero(readings[0] != readings[-1])):
        raise BadTime(int(differing[0]), "could have its day or its month first", "write dates as 2024-02-01")
    return readings[0]


def _seconds(cells: Sequence[str], read: Callable[[str], datetime]) -> Floats:
    moments = []
    for index, cell in enumerate(cells):
        try:
            moments.append(read(cell))
        except (ValueError, OverflowError):
            raise BadTime(index, "is not a time", "write seconds, or a time such as 2024-02-01 18:15:46.68") from None
    zones = [each.utcoffset() for each in moments]
    if None in zones and any(zones):
        raise BadTime(zones.index(None), "has no time zone, and others have one", "give all of them one, or none")
    years = [each.year == 1 for each in moments]
    if any(years) and not all(years):
        raise BadTime(years.index(True), "has no date, and others have one", "give all of them one")
    moments = [each if each.tzinfo else each.replace(tzinfo=UTC) for each in moments]
    first = min(moments)
    return np.array([(each - first).total_seconds() for each in moments])


def _moment(cell: str, day_first: bool) -> datetime:
    """
    >>> print(_moment("Nov 16, 2023 6:15:46,5 PM", False), _moment("16.11.23 18:15 +01:00", True))
    2023-11-16 18:15:46.500000 2023-11-16 18:15:00+01:00
    """
    try:
        return datetime.fromisoformat(cell)
    except ValueError:
        found = _MOMENT.fullmatch(" ".join(cell.lower().split()))
    # A spreadsheet shows a time with a fraction as minutes and seconds, so a bare 15:46 may be that.
    if not found or not (found["date"] or found["second"]):
        raise ValueError(cell)
    hour, zone = int(found["hour"] or 0), UTC if found["zone"] else None
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    if found["sign"]:
        offset = timedelta(hours=int(found["hours"]), minutes=int(found["minutes"] or 0))
        zone = timezone(offset if found["sign"] == "+" else -offset)
    year, month, day = _date(found["date"], day_first) if found["date"] else (1, 1, 2)
    seconds = timedelta(seconds=float((found["second"] or "0").replace(",", ".")))
    return datetime(year, month, day, hour, int(found["minute"] or 0), tzinfo=zone) + seconds


def _date(text: str, day_first: bool) -> tuple[int, int, int]:
    one, two, three = re.split(r"[-/., ]+", text)
    if len(one) == 4 and one.isdigit():
        year, month, day = one, two, three
    elif two.isalpha() or (one.isdigit() and (day_first or "." in text)):
        day, month, year = one, two, three
    else:
        month, day, year = one, two, three
    return (
        int(year) + 2000 * (len(year) <= 2),
        _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month),
        int(day),
    )
