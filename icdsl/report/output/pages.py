"""A report as one self-contained file. Whatever a user wrote stays text in it."""

import math
import re
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path

from markupsafe import Markup

from icdsl import __version__
from icdsl.answer import Result
from icdsl.base.render import printable
from icdsl.report.output.drawing import draw
from icdsl.report.output.text_charts import as_text
from icdsl.report.parts import Table
from icdsl.report.sheet import sheet

#: By the suffix of the file to write.
TEMPLATES = {".html": "page.html", ".htm": "page.html", ".md": "page.md"}
_FOLDER = Path(__file__).with_name("templates")

#: What Markdown, or GitHub's extensions of it, could take for markup. An underscore inside a word is none.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
#: Most cells are such text, which needs nothing done to it.
_PLAIN = re.compile(r"[A-Za-z0-9 .,%/µ×]*")
_CODE = re.compile("`([^`]+)`")
#: Code that is safe in a Markdown table, even under a renderer that knows no backticks.
_SAFE_CODE = re.compile(r"`(\w[\w .,=%{}\"/-]*|--[a-z-]+)`")
#: What reads badly with a line break inside it: an assignment, a link's name, and a short name with a hyphen.
_UNBROKEN = re.compile(r"(\b\w{1,24} = [\w.\"-]{1,24}|[\w./-]{1,24} -> [\w./-]{1,24}|(?<!\S)(?=\S{1,32}(?!\S))\S+-\S+)")
_DIGITS = re.compile(r"(\d{1,18})")


def page(result: Result, title: str, suffix: str) -> str:
    return _render(TEMPLATES[suffix], result, title)


def fragment(result: Result) -> str:
    """The report as one element of another page, such as a notebook. Its styles and script touch nothing outside it."""
    return _render("report.html", result, "")


def _render(template: str, result: Result, title: str) -> str:
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader(_FOLDER),
        autoescape=template.endswith(".html"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"prose": _prose, "draw": draw, "rows": _rows}
    environment.filters |= {"text": _markdown, "as_text": as_text, "bold": _bold}
    script = (_FOLDER / "page.js").read_text(encoding="utf-8")
    studies_first = sorted(result.answers.items(), key=lambda pair: pair[1].question != "study")
    return environment.get_template(template).render(
        title=title,
        version=__version__,
        sheets=[sheet(name, answer) for name, answer in studies_first],
        diagnostics=result.diagnostics,
        styles=Markup((_FOLDER / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        digest=b64encode(sha256(script.encode()).digest()).decode(),
    )


def _prose(text: str) -> Markup:
    """Escaped, with what stands between backticks set as code."""
    if _PLAIN.fullmatch(text):
        return Markup(text)

    def unbroken(plain: str) -> Markup:
        return Markup().join(_alternating(_UNBROKEN, plain, str, Markup('<span class="nb">{}</span>').format))

    return Markup().join(_alternating(_CODE, printable(text), unbroken, Markup("<code>{}</code>").format))


def _markdown(text: object) -> str:
    r"""Text that Markdown shows as it is.

    >>> print(_markdown("<b>step_time</b> | *x* `--exact` `<i>`"))
    &lt;b&gt;step_time&lt;/b&gt; \| \*x\* `--exact` \`&lt;i&gt;\`
    """

    def escaped(plain: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", plain).translate(_ENTITIES)

    return "".join(_alternating(_SAFE_CODE, printable(str(text)), escaped, "`{}`".format))


def _bold(text: str, wanted: bool) -> str:
    return f"**{text.strip()}**" if wanted and text.strip() else text


def _alternating(
    pattern: re.Pattern[str], text: str, outside: Callable[[str], str], inside: Callable[[str], str]
) -> Iterator[str]:
    """The text in pieces, with one function applied to the pattern's group and the other to all else."""
    return ((inside if index % 2 else outside)(piece) for index, piece in enumerate(pattern.split(text)))


def _rows(table: Table) -> Markup:
    """The rows that a page holds. Each row of a table that sorts carries its rank in every column."""
    shown, _ = table.first(table.most_rows)
    ranks = zip(*map(_ranks, zip(*table.values[: len(shown)], strict=True)), strict=True) if table.values else None
    opening = ['<td class="n">' if index in table.figures else "<td>" for index in range(len(table.columns))]
    cells: dict[str, str] = {}
    marked, lines = set(table.marked), []
    for index, row in enumerate(shown):
        cells |= {cell: str(_prose(cell)) for cell in row if cell not in cells}
        attributes = ' class="marked"' * (index in marked) + (f' data-ranks="{" ".join(next(ranks))}"' if ranks else "")
        own = "".join(f"{start}{cells[cell]}</td>" for start, cell in zip(opening, row, strict=False))
        lines.append(f"<tr{attributes}>{own}</tr>")
    return Markup("\n".join(lines))


def _ranks(values: Sequence[float | str | None]) -> Iterator[str]:
    """Numbers come before text, and digits within text count as numbers. What has no value has no rank.

    >>> list(_ranks(["n10", 2.5, None, "N9", -1, math.nan, 2.5]))
    ['3', '1', '-', '2', '0', '-', '1']
    """
    known = {value for value in values if isinstance(value, str) or not (value is None or math.isnan(value))}
    rank: dict[float | str | None, str] = {each: str(index) for index, each in enumerate(sorted(known, key=_order))}
    return (rank.get(value, "-") for value in values)


def _order(value: float | str) -> tuple[object, ...]:
    if not isinstance(value, str):
        return 0, value
    return 1, [int(piece) if at % 2 else piece for at, piece in enumerate(_DIGITS.split(value.casefold()))], value
