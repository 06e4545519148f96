"""A trace, from a table or from JSON with an object for each request.

The formats have these columns:

    plain      time, prompt, output
    Azure      TIMESTAMP, ContextTokens, GeneratedTokens
    BurstGPT   Timestamp, Request tokens, Response tokens
    Mooncake   timestamp in milliseconds, input_length, output_length, and hash_ids for the blocks of the prompt
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from icdsl.base.arrays import Floats, Ints
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.files import read_text
from icdsl.base.jsontext import parse_json
from icdsl.base.numerals import Ambiguous, Numerals, usual_marks
from icdsl.base.tables import aliases, column_name, find_header, rows_under
from icdsl.base.wording import counted
from icdsl.readers.traces.times import BadTime, from_dates, from_numbers
from icdsl.spec.serve import MOST_TOKENS

MOST_REQUESTS = 2_000_000
MOST_BLOCKS = 10_000_000

_TIMES = "time timestamp arrival arrival_time arrived_at start_time datetime"
_UNITS = {"s": 1, "sec": 1, "seconds": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60, "days": 86_400}
#: Seconds in each unit that the name of a column of times can state.
_TIME_UNITS = {f"{name}_{unit}": seconds for name in _TIMES.split() for unit, seconds in _UNITS.items()}
_SPELLINGS = aliases(
    {
        "time": " ".join((_TIMES, *_TIME_UNITS)),
        "prompt": "contexttokens context_tokens request_tokens input_length input input_len input_tokens isl "
        "prompt_tokens prompt_length prompt_len num_prefill_tokens",
        "output": "generatedtokens generated_tokens response_tokens output_length output_len output_tokens osl "
        "completion_tokens num_decode_tokens",
        "hash_ids": "",
    }
)
_REQUIRED = ("time", "prompt", "output")
#: The tokens that one of `hash_ids` may stand for, with Mooncake's first.
_BLOCK_TOKENS = (512, *(2**power for power in range(13)))


@dataclass(frozen=True, eq=False)
class Trace:
    """Arrays have an element for each request, in order of arrival, which is in seconds from the first."""

    file: str
    lines: Ints
    arrivals: Floats
    prompts: Ints
    outputs: Ints
    #: The whole blocks of all prompts, in order. Two have one number if their prompts are the same up to their ends.
    blocks: Ints
    block_counts: Ints
    block_tokens: int
    warnings: tuple[Diagnostic, ...]


@dataclass
class _Columns:
    """The cells of a file's requests, as they are written."""

    file: str
    text: str
    #: The name that the file gives each column.
    titles: dict[str, str] = field(default_factory=dict)
    marks: dict[str, bool] = field(default_factory=lambda: usual_marks(","))
    lines: list[int] = field(default_factory=list)
    cells: dict[str, list[str]] = field(default_factory=lambda: {name: [] for name in _REQUIRED})
    hashes: list[list[Any]] = field(default_factory=list)
    warnings: list[Diagnostic] = field(default_factory=list)

    def add(self, line: int, cells: list[str], hashes: list[Any]) -> None:
        self.lines.append(line)
        if len(self.lines) > MOST_REQUESTS:
            raise SpecError(Diagnostic("too-large", f"a trace has at most {MOST_REQUESTS:,} requests", self.span(line)))
        for column, cell in zip(self.cells.values(), cells, strict=True):
            column.append(cell)
        self.hashes.append(hashes)

    def span(self, line: int) -> Span:
        return Span(self.file, line, 1, len(self.text.split("\n", line)[line - 1]), self.text)

    def refuse(self, line: int, message: str, remedy: str | None = None) -> NoReturn:
        raise SpecError(Diagnostic("bad-trace", message, self.span(line), remedy))

    def refuse_cell(self, name: str, index: int, problem: str, remedy: str | None = None) -> NoReturn:
        cell, title = self.cells[name][index], self.titles[name]
        self.refuse(
            self.lines[index], f"`{title}` of `{cell[:40]}` {problem}" if cell else f"`{title}` is blank", remedy
        )


def read_trace(path: Path, named_at: Span | None = None) -> Trace:
    """Raises `SpecError` with the first mistake."""
    return _trace(read_text(path, named_at=named_at), str(path))


@lru_cache(maxsize=1)
def _trace(text: str, file: str) -> Trace:
    is_json = re.search(r'(?m)^\s*+(\[\s*+)?\{\s*+["“]', text[:1000]) is not None
    columns = _Columns(file, text)
    (_read_json if is_json else _read_table)(columns)
    if not columns.lines:
        columns.refuse(1, "the trace has no request")
    prompts, outputs, lines = _lengths(columns, "prompt"), _lengths(columns, "output"), np.array(columns.lines)
    arrivals = _arrivals(columns, _usual_unit(columns, is_json))
    # Requests that arrive together get an order that depends neither on the file's nor on their sizes.
    order = np.lexsort((outputs, prompts, (40_503 * prompts + 30_011 * outputs) % 65_521, arrivals))
    if len(empty := np.flatnonzero(prompts * outputs == 0)):
        if len(empty) == len(order):
            columns.refuse(lines[0], "no request of the trace has both a prompt and an output")
        message = f"left out as failed, with no prompt or no output: {counted(len(empty), 'request')}, from this one on"
        columns.warnings.append(Diagnostic("bad-row", message, columns.span(lines[empty[0]]), severity="warning"))
        order = order[prompts[order] * outputs[order] > 0]
    ordered = lines[order], (arrivals[order] - arrivals[order[0]]).round(6), prompts[order], outputs[order]
    return Trace(file, *ordered, *_blocks(columns, prompts, order), tuple(columns.warnings))


def _read_table(columns: _Columns) -> None:
    if not (header := find_header(columns.text, _SPELLINGS)):
        columns.refuse(1, "the trace has no header", "name its columns `time`, `prompt` and `output`")
    _name(columns, header.cells, header.line)
    columns.marks = usual_marks(",") if header.separator == "," else {}
    places = [header.names.index(name) for name in _REQUIRED]
    hashes = header.names.index("hash_ids") if "hash_ids" in header.names else None
    for row in rows_under(header, columns.text, columns.file):
        if len(row.cells) > len(header.names):
            message = f"this row has {row.width} cells, and the header {len(header.names)}"
            columns.refuse(row.span.line, message, f"quote a cell that holds `{header.separator}`")
        columns.add(row.span.line, [row.at(each) for each in places], re.findall(r"[-\w]+", row.at(hashes)))


def _read_json(columns: _Columns) -> None:
    keys: list[str] = []
    for line, request in _objects(columns):
        if not isinstance(request, dict):
            columns.refuse(line, "a request is an object with `timestamp`, `input_length` and `output_length`")
        if list(request) != keys:
            _name(columns, keys := list(request), line)
        hashes = request.get(columns.titles.get("hash_ids")) or []
        if not isinstance(hashes, list) or not {int, float, str}.issuperset(map(type, hashes)):
            columns.refuse(line, "`hash_ids` must be a list of whole numbers")
        columns.add(line, [str(request[columns.titles[name]]) for name in _REQUIRED], hashes)


def _objects(columns: _Columns) -> Iterator[tuple[int, Any]]:
    """Those of one list or, in JSON Lines, those that each begin a line."""
    text, file = columns.text, columns.file
    if not text.lstrip().startswith("["):
        text = "[" + re.sub(r"\}(?=\s*\n\s*\{)", "},", text) + "\n]"
    document = parse_json(text, file)
    return zip((span.line for span in document.member_spans()), document.value, strict=True)


def _name(columns: _Columns, titles: list[str], line: int) -> None:
    named: dict[str, str] = {}
    for title in titles:
        if name := _SPELLINGS.get(column_name(title)):
            if name in named:
                columns.refuse(line, f"`{named[name]}` and `{title}` could both be the `{name}`", "rename one")
            named[name] = title
    for name in (each for each in _REQUIRED if each not in named):
        hint = "; for lengths alone, add a `time` of 0 and give `per_second`" * (name == "time")
        columns.refuse(line, f"the trace gives no `{name}`", f"it has {', '.join(titles)[:200]}{hint}")
    if named["time"] != columns.titles.get("time", named["time"]):
        columns.refuse(line, f"this request has `{named['time']}`, and those before it `{columns.titles['time']}`")
    columns.titles |= named


def _numbers(columns: _Columns, name: str, marks: dict[str, bool]) -> Floats:
    cells = columns.cells[name]
    numerals, numbers = Numerals(lambda: cells, marks), np.zeros(len(cells))
    for index, cell in enumerate(cells):
        try:
            numbers[index] = numerals.number(cell)
        except Ambiguous:
            columns.refuse_cell(name, index, "could hold a thousands separator or a decimal mark", "write it without")
        except ValueError:
            columns.refuse_cell(name, index, "is not a number", "correct it, or remove the request")
    return numbers


def _lengths(columns: _Columns, name: str) -> Ints:
    # Tokens are whole, so a mark before three digits separates thousands, unless other cells show it to be decimal.
    lengths = _numbers(columns, name, {",": True} | columns.marks)
    faults = {
        "is negative": lengths < 0,
        f"is more than the limit of {MOST_TOKENS:,} tokens": lengths > MOST_TOKENS,
        "is not a whole number of tokens": lengths != lengths.round(),
    }
    for problem, wrong in faults.items():
        if wrong.any():
            columns.refuse_cell(name, int(wrong.argmax()), problem, "correct it, or remove the request")
    return lengths.astype(np.int64)


def _usual_unit(columns: _Columns, is_json: bool) -> float | None:
    """Mooncake's times are in milliseconds. A table with its names and no `hash_ids` may be a copy of it, or not."""
    time, prompt = (column_name(columns.titles[name]) for name in ("time", "prompt"))
    if time != "timestamp" or not (prompt == "input_length" or "hash_ids" in columns.titles):
        return 1
    return 1e-3 if is_json or "hash_ids" in columns.titles else None


def _arrivals(columns: _Columns, usual: float | None) -> Floats:
    cells = columns.cells["time"]
    try:
        if re.search(r":|\w[-/]\w+[-/]|\d\.\d+\.\d{4}|\dT\d|[a-zA-Z]{3} \d", cells[0]):
            return from_dates(cells)
        numbers = _numbers(columns, "time", columns.marks)
        if (wrong := ~(abs(numbers) < 1e20)).any():
            columns.refuse_cell("time", int(wrong.argmax()), "is too large")
        return from_numbers(numbers, _TIME_UNITS.get(column_name(columns.titles["time"])), usual)
    except BadTime as error:
        columns.refuse_cell("time", error.index, error.problem, error.remedy)


def _blocks(columns: _Columns, prompts: Ints, order: Ints) -> tuple[Ints, Ints, int]:
    """A prompt has a hash for each block, of which the last may be partial and is then never reused."""
    listed = np.array([len(each) for each in columns.hashes])
    if listed.sum() > MOST_BLOCKS:
        message = f"a trace has at most {MOST_BLOCKS:,} `hash_ids`"
        raise SpecError(Diagnostic("too-large", message, Span(columns.file)))
    misfits = {size: (listed > 0) & (abs(listed - prompts / size) >= 1) for size in _BLOCK_TOKENS}
    size = min(misfits, key=lambda each: misfits[each].sum())
    if misfits[size].any():
        at = int(misfits[size].argmax())
        message = f"a prompt of {prompts[at]:,} tokens has {listed[at]:,} `hash_ids`, and each stands for {size} tokens"
        columns.refuse(columns.lines[at], message)
    counts, numbers, blocks = np.minimum(listed, prompts // size)[order], dict[tuple[int, object], int](), list[int]()
    for index, count in zip(order[counts > 0].tolist(), counts[counts > 0].tolist(), strict=True):
        block = -1
        for each in columns.hashes[index][:count]:
            blocks.append(block := numbers.setdefault((block, each), len(numbers)))
    return np.array(blocks, np.int64), counts, size
