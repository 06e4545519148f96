"""Counts and lists, as messages and reports write them."""

from collections.abc import Sequence

from icdsl.base.units import show


def counted(count: float, noun: str, plural: str = "") -> str:
    """A number of things.

    >>> counted(1, "stage"), counted(1200, "switch"), counted(2, "copy", "copies")
    ('1 stage', '1,200 switches', '2 copies')
    """
    plural = plural or noun + ("es" if noun.endswith("ch") else "s")
    return f"{show(count)} {noun if count == 1 else plural}"


def line_rate(bandwidth: float) -> str:
    """Bytes a second, as ports and cables are sold.

    >>> line_rate(50e9)
    '400 Gb/s'
    """
    return f"{bandwidth * 8 / 1e9:g} Gb/s"


def first_few(items: Sequence[object], most: int, form: str = "{}", between: str = ", ") -> str:
    """The first items, each set in `form`, and how many follow.

    >>> first_few("abcde", 2, "`{}`"), first_few([1, 2], 2)
    ('`a`, `b` and 3 more', '1, 2')
    """
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return between.join(map(form.format, items[:most])) + rest
