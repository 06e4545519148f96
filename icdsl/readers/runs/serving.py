"""Measured serving runs: a table with a row for each, or what a load generator saves. docs/accuracy.md has both."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from icdsl.base.diagnostics import Diagnostic, Span, SpecError, suggest
from icdsl.base.files import read_text
from icdsl.base.jsontext import parse_json
from icdsl.base.tables import aliases, column_name, find_header
from icdsl.readers.inventory import table
from icdsl.readers.inventory.listing import Listing
from icdsl.readers.runs.serving_results import BadResult, Result, results_in
from icdsl.spec.cluster import MOST_DEVICES

MOST_RUNS = 2_000
MOST_TOKENS = 2**26

#: Each column, with its other names.
_SPELLINGS = aliases(
    {
        "id": "name run",
        "engine": "software framework",
        "gpu": "device",
        "model": "",
        "config": "",
        "tp": "tensor tensor_parallel_size",
        "pp": "pipeline pipeline_parallel_size",
        "ep": "expert expert_parallel_size",
        "dp": "attention_dp_size",
        "prefix": "",
        "precision": "",
        "cache_precision": "kv_cache_dtype",
        "prompt": "isl input_len",
        "output": "osl output_len",
        "concurrency": "max_concurrency",
        "request_rate": "request_rate_per_s",
        "burstiness": "arrivals",
        "requests_per_s": "request_throughput",
        "first_token_s": "ttft_s",
        "first_token_p50_s": "",
        "first_token_ms": "ttft_ms mean_ttft_ms",
        "token_s": "tpot_s",
        "token_ms": "tpot_ms mean_tpot_ms",
        "output_tokens_per_s": "output_throughput",
    }
)
_REQUIRED = ("tp", "prompt", "output")
_ARRIVALS = {"poisson": 1, "constant": math.inf, "inf": math.inf}
#: A run that finished less than this share of the rate that it was sent built up a queue, and its TTFT says nothing.
_SUSTAINED = 0.85
#: By metric, the columns that may hold it and their units.
_MEASURES: dict[str, dict[str, float]] = {
    "token_time": {"token_s": 1, "token_ms": 1e-3},
    "tokens_per_second": {"output_tokens_per_s": 1},
    "first_token_time": {"first_token_s": 1, "first_token_ms": 1e-3},
}
_MEASURING = frozenset(column for scales in _MEASURES.values() for column in scales)
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8", "nvfp4": "fp4", "auto": ""}


class OpenLoop(NamedTuple):
    #: Requests a second, and the shape of the gamma distribution of the gaps between them: 1 for a Poisson process.
    rate: float
    burstiness: float
    #: Whether the TTFT that was measured is a median.
    is_median: bool


@dataclass(frozen=True)
class ServingRun:
    """One replica under a steady load. Text is as the file has it, and blank if it has none."""

    span: Span
    name: str
    engine: str
    device: str
    model: str
    config: Path | None
    tensor: int
    pipeline: int
    expert: int
    precision: str
    cache_precision: str
    prompt: float
    output: float
    #: In an open loop, the mean that a request met.
    concurrency: float
    #: By the name of `serve`'s metric.
    measured: Mapping[str, float]
    open_loop: OpenLoop | None = None
    #: Ranks of data-parallel attention, and the share of a prompt that was cached.
    data: int = 1
    prefix: float = 0

    @property
    def devices(self) -> int:
        return self.tensor * self.data * self.pipeline


def holds_serving_runs(path: Path, text: str) -> bool:
    if _is_json(path, text):
        return True
    header = find_header(text, _SPELLINGS)
    return bool(header and {"concurrency", *_MEASURING}.intersection(header.names) and "global_batch" not in text)


def read_serving_runs(
    path: Path, given: Mapping[str, str] | None = None, configs: Path | None = None
) -> tuple[list[ServingRun], list[Diagnostic]]:
    """The runs, and warnings. Raises `SpecError` with every mistake.

    `given` fills the columns that a run leaves blank. A run's `config` is in `configs`, or else beside the file.
    """
    text, listing, defaults = read_text(path), Listing(str(path)), _defaults(given or {})
    found = _saved(text, listing, defaults) if _is_json(path, text) else _rows(text, listing, defaults)
    rows = list(islice(found, MOST_RUNS + 1))
    if len(rows) > MOST_RUNS:
        raise SpecError(Diagnostic("too-large", f"a file has at most {MOST_RUNS:,} serving runs", rows[-1].span))
    runs = []
    for row in rows:
        filled = {column: value for column, value in defaults.items() if not row.text(column)}
        folder = configs or (Path() if "config" in filled else path.parent)
        runs.append(_run(replace(row, cells=row.cells | filled), folder))
    if not runs and not listing.finish().diagnostics:
        listing.error("bad-table", "the file has no run", listing.span)
    return runs, listing.finish().diagnostics


def _is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*["“}]', text) is not None


def _defaults(given: Mapping[str, str]) -> dict[str, str]:
    columns = {name: _SPELLINGS.get(column_name(name)) for name in given}
    for name, column in columns.items():
        if column is None:
            raise SpecError(Diagnostic("bad-usage", f"there is no column `{name}`", help=suggest(name, _SPELLINGS)))
    return {column: given[name] for name, column in columns.items() if column}


def _rows(text: str, listing: Listing, defaults: Mapping[str, str]) -> Iterator[table.Record]:
    if not (header := find_header(text, _SPELLINGS)):
        remedy = f"name the columns, with at least {', '.join(_REQUIRED)}, concurrency and token_s"
        raise SpecError(Diagnostic("bad-table", "the table has no header", listing.span, remedy))
    required = (*_REQUIRED, "request_rate" if "request_rate" in (*header.names, *defaults) else "concurrency")
    table.require(header, listing, *(column for column in required if column not in defaults))
    if _MEASURING.isdisjoint(header.names):
        table.require(header, listing, "token_s")
    return table.rows(text, header, listing, _SPELLINGS)


def _saved(text: str, listing: Listing, defaults: Mapping[str, str]) -> Iterator[table.Record]:
    """One result, a list of them, or one on each line as `--append-result` leaves them."""
    lines = [(number, line) for number, line in enumerate(text.split("\n")) if line.strip()]
    appended = len(lines) > 1 and all(line.startswith("{") and line.rstrip().endswith("}") for _, line in lines)
    for number, part in islice(lines, MOST_RUNS + 1) if appended else [(0, text)]:
        document = parse_json("\n" * number + part, listing.file, finite=False)
        several = isinstance(document.value, list)
        results, spans = (document.value, document.member_spans()) if several else ([document.value], [document.span()])
        for result, span in islice(zip(results, spans, strict=True), MOST_RUNS + 1):
            try:
                yield from (table.Record(_cells(each, defaults), span, listing) for each in results_in(result))
            except BadResult as error:
                listing.error("bad-table", error.args[0], span, error.args[1])


def _cells(result: Result, defaults: Mapping[str, str]) -> dict[str, str]:
    """What `--metadata` adds stands beside vLLM's own keys, and is read as a table's columns are."""
    labels = {_SPELLINGS.get(column_name(key)): value for key, value in result.labels.items() if value is not None}
    hints = {column: value for column, value in result.hints.items() if column not in defaults}
    cells = hints | {column: value for column, value in labels.items() if column} | dict(result.figures)
    return {column: str(value) for column, value in cells.items() if value is not None}


def _open_loop(row: table.Record, output: float, figures: dict[str, float | None]) -> tuple[float, OpenLoop] | None:
    """The requests that one finds running, with itself. Drops the figures that only show what the client sent."""
    if row.text("request_rate").lower() in ("", "inf"):
        return None
    offered, carried = row.number("request_rate", least=1e-9) or 1, row.number("requests_per_s")
    pattern = _ARRIVALS.get(row.text("burstiness").lower())
    burstiness = pattern or row.number("burstiness", least=1e-3) or 1
    if not (token_time := figures["token_time"]):
        row.listing.error("bad-table", "a run at a set rate needs its time per output token (TPOT)", row.span)
    figures["tokens_per_second"], median = None, row.number("first_token_p50_s")
    loop = OpenLoop(offered, burstiness, not figures["first_token_time"])
    figures["first_token_time"] = figures["first_token_time"] or median
    if carried and carried < _SUSTAINED * offered:
        loop, figures["first_token_time"] = OpenLoop(carried, math.inf, False), None
    # Little's law. A request that comes at random finds the mean number of others, and one of a steady stream is
    # itself one of that number.
    running = max(1, loop.rate * (token_time or 0) * (output - 1) + min(1, 1 / loop.burstiness))
    return min(running, row.whole("concurrency", least=1, most=MOST_TOKENS) or MOST_TOKENS), loop


def _run(row: table.Record, folder: Path) -> ServingRun:
    figures = {metric: row.scaled(scales) for metric, scales in _MEASURES.items()}
    output = row.number("output", least=1, most=MOST_TOKENS) or 1
    running, loop = _open_loop(row, output, figures) or (row.whole("concurrency", least=1, most=MOST_TOKENS), None)
    if blank := [column for column in (*_REQUIRED, *["concurrency"] * (not loop)) if not row.text(column)]:
        unnamed = ["gpu"] * (not row.text("gpu")) + ["model"] * (not row.text("model") and not row.text("config"))
        remedy = f"fill it in, or add `{' '.join(f'--given {column}=...' for column in blank + unnamed)}`"
        row.listing.error("bad-table", f"this run gives no `{'` or `'.join(blank)}`", row.span, remedy)
    if not any(row.text(column) for column in _MEASURING) or 0 in figures.values():
        message = "a run needs a time per output token (TPOT), a TTFT or a throughput, and none may be zero"
        row.listing.error("bad-table", message, row.span, "leave blank what was not measured")
    tensor, pipeline, expert = (row.whole(column, least=1, most=MOST_DEVICES) or 1 for column in ("tp", "pp", "ep"))
    precision, cache = (row.text(column).lower() for column in ("precision", "cache_precision"))
    precision = _PRECISIONS.get(precision, precision)
    if cache == "auto":
        cache = "fp16" if precision == "fp16" else "bf16"
    return ServingRun(
        span=row.span,
        name=row.text("id"),
        engine=row.text("engine"),
        device=row.text("gpu"),
        model=row.text("model"),
        config=folder / row.text("config") if row.text("config") else None,
        tensor=tensor,
        pipeline=pipeline,
        expert=expert,
        precision=precision,
        cache_precision=_PRECISIONS.get(cache, cache),
        prompt=row.number("prompt", least=1, most=MOST_TOKENS) or 1,
        output=output,
        concurrency=running or 1,
        measured={metric: figure for metric, figure in figures.items() if figure},
        open_loop=loop,
        data=row.whole("dp", least=1, most=MOST_DEVICES) or 1,
        prefix=row.number("prefix", most=1) or 0,
    )
