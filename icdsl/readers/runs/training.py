"""Measured training runs, as a table with a row for each. docs/accuracy.md lists the columns."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from icdsl.base.diagnostics import Diagnostic, Span, SpecError, nearest, raise_errors
from icdsl.base.files import read_text
from icdsl.base.limits import ERRORS, LARGEST_INTEGER
from icdsl.base.numerals import Numerals
from icdsl.base.tables import aliases, find_header, numerals_by_column, rows_under
from icdsl.readers.launch.run import changed
from icdsl.spec import Job, Model, Parallel, Software
from icdsl.spec.schema import Origin

MOST_RUNS = 10_000

#: No step takes a thousand seconds, and no device holds a thousand GB, so a mark in those figures is decimal.
_MARKS = {".": False, ",": False}
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_REQUIRED = ("seq", "gpus", "tp", "pp", "dp", "global_batch", "step_time_s")
#: From a column to the field that it fills.
_MODEL = {name: name for name in ("layers", "hidden", "ffn", "heads", "kv_heads", "vocab", "experts", "top_k")}
_MODEL_FLAGS = {"gated_mlp": "gated", "tied_embeddings": "tied_embeddings"}
_DEGREES = {"tp": "tensor", "pp": "pipeline", "dp": "data", "cp": "context", "ep": "expert", "etp": "expert_tensor"}
_DEGREES |= {name: name for name in ("interleave", "micro_batch")}
_OTHERS = (
    *("config", "precision", "precision_recipe", "recompute", "recompute_modules", "recompute_layers", "sharding"),
    *("sequence_parallel", "dispatcher", "ep_overlap", "cuda_graphs", "mtp_layers", "gpu", "status", "peak_mem_gb"),
)
_COLUMNS = (*_REQUIRED, *_MODEL, *_MODEL_FLAGS, *_DEGREES, *_OTHERS)
_SPELLINGS = aliases(
    dict.fromkeys(_COLUMNS, "")
    | {"seq": "sequence seq_len seq_length", "gpus": "devices num_gpus world_size"}
    | {"global_batch": "gbs global_batch_size", "micro_batch": "mbs micro_batch_size"}
    | {"tp": "tensor", "pp": "pipeline", "dp": "data"}
)
#: Words in the name of a column that only labels a run, or restates its result.
_REMARKS = re.compile(
    r"(?:^|_)(?:id|name|model|notes?|comments?|source|date|basis|convention|mfu|tflops|tokens_per_s)(?:_|$)"
)
#: A column whose name is this like one that is missing was meant to be that one.
_MISSPELT = 0.85


@dataclass(frozen=True)
class MeasuredRun:
    """A decision that the row leaves blank is left open in `job`."""

    span: Span
    job: Job
    devices: int
    #: The device as the table names it, if it does.
    device: str | None
    step_time: float
    #: Bytes on the fullest device, if they were measured.
    peak_memory: float | None
    #: Every cell of the row, by its column.
    cells: dict[str, str]
    cuts: str | tuple[int, ...] = "even"
    #: The fields in which its own settings make the software differ, such as an overlap that it does without.
    stack: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def job_under(self, software: Software) -> Job:
        """With CUDA graphs as the row has them: any cell but "none" or a false flag names what they cover."""
        if graphs := self.cells.get("cuda_graphs", "").lower():
            used = _FLAGS.get(graphs, graphs != "none")
            software = replace(software, cuda_graphs=used, graphed_experts=graphs == "full_iteration")
        return replace(self.job, software=changed(software, self.stack))

    @property
    def unread(self) -> list[str]:
        """The columns that are filled and not read, and that may say how the run differed."""
        return [name for name, cell in self.cells.items() if cell and not (name in _COLUMNS or _REMARKS.search(name))]


@dataclass(frozen=True)
class _RunRow:
    span: Span
    cells: dict[str, str]
    figures: Callable[[str], Numerals]
    counts: Callable[[str], Numerals]
    errors: list[Diagnostic]

    def text(self, column: str) -> str | None:
        if column in _REQUIRED and not self.cells.get(column):
            self.errors.append(Diagnostic("bad-table", f"`{column}` is blank", self.span))
        return self.cells.get(column, "").lower() or None

    def number(self, column: str) -> Any:
        return self._read(column, "a number above zero", lambda text: _positive(self.figures(column), text))

    def count(self, column: str) -> Any:
        return self._read(column, "a whole number above zero", lambda text: _whole(self.counts(column), text))

    def optional_count(self, column: str) -> Any:
        """Zero is as a blank."""
        return None if self.text(column) == "0" else self.count(column)

    def flag(self, column: str) -> Any:
        return self._read(column, "1 or 0", _FLAGS.__getitem__)

    def _read(self, column: str, wanted: str, parse: Callable[[str], Any]) -> Any:
        try:
            return text and parse(text) if (text := self.text(column)) else None
        except (ValueError, KeyError):
            message = f"`{column}` must be {wanted}, with no separator or unit, but is `{self.cells[column][:40]}`"
            self.errors.append(Diagnostic("bad-table", message, self.span))
            return None


def _positive(numerals: Numerals, text: str) -> float:
    if not 0 < (number := numerals.number(text)) <= LARGEST_INTEGER:
        raise ValueError(text)
    return number


def _whole(numerals: Numerals, text: str) -> int:
    if not (number := _positive(numerals, text)).is_integer():
        raise ValueError(text)
    return int(number)


def read_runs(path: Path) -> list[MeasuredRun]:
    """The runs that finished: those whose `status` is "ok" or blank. Raises `SpecError` with every mistake."""
    errors: list[Diagnostic] = []
    runs = [_run(row, path.parent) for row in _rows(path, errors) if row.text("status") in (None, "ok")]
    if not runs and not errors:
        errors.append(Diagnostic("bad-table", "the table has no run that finished", Span(str(path))))
    raise_errors(errors[:ERRORS])
    return runs


def _rows(path: Path, errors: list[Diagnostic]) -> Iterator[_RunRow]:
    text, file = read_text(path), str(path)
    if not (header := find_header(text, _SPELLINGS)):
        message = "the table has no header" if text.strip() else "the file is empty"
        raise SpecError(Diagnostic("bad-table", message, Span(file), f"name the columns {', '.join(_REQUIRED)}"))
    data = rows_under(header, text, file)
    raise_errors(_header_errors(header.names, header.span(text, file)))
    figures, counts = (numerals_by_column(header, text, file, usual) for usual in (_MARKS, {}))
    named = [(column, name) for column, name in enumerate(header.names) if name]
    for index, row in enumerate(data):
        if index >= MOST_RUNS:
            raise SpecError(Diagnostic("too-large", f"a table has at most {MOST_RUNS:,} rows", row.span))
        if len(row.cells) > len(header.names):
            message = f"this row has {row.width} cells, and the header {len(header.names)}"
            errors.append(Diagnostic("bad-table", message, row.span, f"quote a cell that holds `{header.separator}`"))
        else:
            cells = {name: row.at(column) for column, name in named}
            yield _RunRow(row.span, cells, figures, counts, errors)


def _header_errors(header: list[str], span: Span) -> Iterator[Diagnostic]:
    others = [column for column in header if column not in _COLUMNS]
    for column in _REQUIRED:
        if column not in header:
            remedy = f"if it is `{meant}`, rename that" if (meant := nearest(column, others)) else None
            yield Diagnostic("bad-table", f"the table has no column `{column}`", span, remedy)
    for column in _COLUMNS:
        if column not in (*header, *_REQUIRED) and (near := get_close_matches(column, others, 1, _MISSPELT)):
            yield Diagnostic("bad-table", f"the column `{near[0]}` would not be read", span, f"name it `{column}`")
    for column, count in Counter(filter(None, header)).items():
        if count > 1:
            yield Diagnostic("bad-table", f"the table has more than one column `{column}`", span)


def _run(row: _RunRow, folder: Path) -> MeasuredRun:
    origin = Origin(row.span, {})
    shape: dict[str, Any] = {field: row.count(column) for column, field in _MODEL.items()}
    shape |= {field: row.flag(column) for column, field in _MODEL_FLAGS.items()}
    if config := row.cells.get("config"):
        shape = {"config": folder / config, "layers": shape["layers"]}
    decisions: dict[str, Any] = {field: row.count(column) for column, field in _DEGREES.items()}
    decisions |= {name: row.text(name) for name in ("recompute", "sharding")}
    if decisions["sharding"] == "fsdp":
        decisions["sharding"] = "zero3"
    if dispatcher := row.text("dispatcher"):
        decisions["dispatcher"] = dispatcher.replace("alltoall", "all_to_all")
    decisions["overlap_experts"] = row.flag("ep_overlap")
    decisions["recompute_modules"] = tuple((row.text("recompute_modules") or "").replace(",", " ").split()) or None
    decisions["recompute_layers"] = row.optional_count("recompute_layers")
    precision = "mxfp8" if row.text("precision_recipe") == "mxfp8" else row.text("precision") or "bf16"
    job = Job(
        origin=origin,
        model=Model(origin=origin, **shape),
        sequence=row.count("seq"),
        global_batch=row.count("global_batch"),
        precision="fp8" if "fp8" in precision and precision != "mxfp8" else precision.removeprefix("amp_"),
        mtp_layers=row.optional_count("mtp_layers") or 0,
        parallel=Parallel(origin=origin, sequence_parallel=row.flag("sequence_parallel"), **decisions),
    )
    step_time, memory = row.number("step_time_s"), row.number("peak_mem_gb")
    return MeasuredRun(
        row.span, job, row.count("gpus"), row.cells.get("gpu"), step_time, memory and memory * 2**30, row.cells
    )
