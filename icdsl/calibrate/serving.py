"""From measured serving runs to devices and engines that predict them, as .icn text."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.base.wording import counted
from icdsl.calibrate.fitting import Constant, Ranges, Values, cross_validated, highest, starting_values, to_icn
from icdsl.calibrate.plausibility import MOST_SUSTAINED, UNEXPLAINED, at_ceiling, unexplained
from icdsl.calibrate.ranges import with_calibration
from icdsl.calibrate.servers import ASSUMED
from icdsl.calibrate.serving_runs import LOADED, RATE, WEIGHTS, Figure, figures_of, weights_of
from icdsl.lang.printing import comment
from icdsl.questions.ranges import calibrated_field
from icdsl.readers.runs.serving import ServingRun
from icdsl.spec import Cluster, Software
from icdsl.spec.schema import Block

#: The constants that are fitted, each with the range in which it is physical.
DEVICE: Ranges = {"read_efficiency": (0.5, MOST_SUSTAINED)}
ENGINE: Ranges = {
    "matmul_efficiency": (0.4, 1),
    "attention_efficiency": (0.35, 1),
    "kernel_overhead": (0.5e-6, 10e-6),
    "serving.step_overhead": (0, 4e-3),
    "serving.token_overhead": (0, 40e-6),
    "serving.request_overhead": (0, 20e-3),
    "serving.tokenize_time": (0, 12e-6),
    "serving.launch_time": (0, 100e-6),
    "serving.delivery_time": (0, 150e-6),
    "serving.reduce_latency": (2e-6, 25e-6),
    "serving.cache_efficiency": (0.4, MOST_SUSTAINED),
    "serving.block_efficiency": (0.4, 1),
    "serving.expert_efficiency": (0.3, 1),
    "serving.expert_diversity": (0.2, 1),
    "serving.burst_tokens": (0, 30_000),
    "serving.burst_share": (0, 0.5),
}
#: The ratio within which a first token under load is explained: it depends on how the requests arrived.
_ERRATIC = 3


def calibrate_serving(
    runs: Sequence[ServingRun],
    cluster: Cluster | None = None,
    software: Software | None = None,
    declared: Mapping[str, Block] | None = None,
) -> tuple[str, list[Diagnostic]]:
    """The fitted declarations, under comments that give the errors, and warnings.

    Raises `SpecError` for impossible runs, and with each mistake in a run.
    Each run is taken to be on the first devices of `cluster`, or else on DGX nodes of its `gpu`.
    """
    _one_each(runs, "engine", "`--software`", bool(software))
    _one_each(runs, "device", "the spec's cluster", bool(cluster))
    figures = figures_of(runs, cluster, software, declared)
    services = [figure.sweep.service for figure in figures]
    devices = dict.fromkeys(each.device for each in services)
    engines = dict.fromkeys(each.software for each in services)
    start: dict[Constant, float] = {}
    for each in services:
        start |= starting_values(replace(each.device, read_efficiency=each.read_efficiency), DEVICE)
    for engine in engines:
        start |= starting_values(engine, ENGINE)

    what, groups = _groups(figures)
    values, before, after, unseen = cross_validated([each.case for each in figures], start, weights_of(figures), groups)
    notes = [*_errors(figures, before, after, unseen, what), *_assumptions(figures, cluster, software)]
    text = to_icn([*devices, *(_calibrated(engine, figures, values, unseen) for engine in engines)], values)
    return "".join(map(comment, notes)) + "\n" + text, list(_doubts(figures, values, np.exp(after)))


def _calibrated(engine: Software, figures: Sequence[Figure], values: Values, unseen: Floats | None) -> Software:
    own = {index: each for index, each in enumerate(figures) if each.sweep.service.software == engine}
    ratios = defaultdict(list)
    if unseen is not None:
        for index, each in own.items():
            ratios[calibrated_field(each.metric, each.conditions.groups[each.metric])].append(np.exp(-unseen[index]))
    return with_calibration(engine, [each.conditions for each in own.values()], values, ratios)


def _doubts(figures: Sequence[Figure], values: Values, ratios: Floats) -> Iterator[Diagnostic]:
    """`ratios` are the fit's figures over the measured ones."""
    kinds, spans = np.array([each.kind for each in figures]), [each.run.span for each in figures]
    speedups, steady = np.where(kinds == RATE, 1 / ratios, ratios), kinds != LOADED
    if steady.any():
        yield from at_ceiling(highest(values, DEVICE), MOST_SUSTAINED, speedups[steady], spans[speedups.argmax()])
    for kind in WEIGHTS:
        rows, most = np.flatnonzero(kinds == kind), _ERRATIC if kind == LOADED else UNEXPLAINED
        yield from unexplained(kind, ratios[rows], [spans[row] for row in rows], most)


def _one_each(runs: Sequence[ServingRun], field: str, what: str, overruled: bool) -> None:
    """One set of constants cannot stand for runs that name several."""
    named = {getattr(run, field).casefold(): run for run in runs if getattr(run, field)}
    if overruled and len(named) > 1:
        first, second = list(named.values())[:2]
        message = f"{what} is one {field}, and the runs name `{getattr(first, field)}` and `{getattr(second, field)}`"
        raise SpecError(Diagnostic("bad-usage", message, second.span, "calibrate each on its own"))


def _groups(figures: Sequence[Figure]) -> tuple[str, list[object]]:
    """What is left out in turn, the largest unit of which there are several, and each figure's."""
    units: dict[str, list[object]] = {
        "models": [each.sweep.service.model for each in figures],
        "splits": [each.sweep.layout for each in figures],
        "runs": [(each.sweep, each.index) for each in figures],
    }
    what = next((name for name, keys in units.items() if len(set(keys)) > 1), "runs")
    return what, units[what]


def _errors(
    figures: Sequence[Figure], before: Floats, after: Floats, unseen: Floats | None, what: str
) -> Iterator[str]:
    for kind in WEIGHTS:
        if rows := [index for index, figure in enumerate(figures) if figure.kind == kind]:
            old, new = mean_error(before[rows]), mean_error(after[rows])
            text = f"{kind}, {counted(len(rows), 'run')}: mean error {old:.1%} before, {new:.1%} after"
            yield f"{text}." if unseen is None else f"{text}, and {mean_error(unseen[rows]):.1%} on {what} left out."
    if unseen is None:
        yield "With one run, none could be left out to test the fit."


def mean_error(logarithms: Floats) -> float:
    return float(np.abs(np.expm1(logarithms)).mean())


def _assumptions(figures: Sequence[Figure], cluster: Cluster | None, software: Software | None) -> Iterator[str]:
    if not software and not all(figure.run.engine for figure in figures):
        yield "A run that names no engine is taken to be vLLM's."
    if not all(figure.run.precision for figure in figures):
        yield "A run that gives no `precision` is taken to be in BF16."
    if not all(figure.run.cache_precision for figure in figures):
        yield "A run that gives no `cache_precision` has its checkpoint's, FP8 beside FP8 or plain FP4, or 16 bits."
    if not cluster:
        yield ASSUMED
        if any(figure.run.device.upper() == "A100" for figure in figures):
            yield "An A100 is taken to have 80 GB."
    for assumption in dict.fromkeys(each for figure in figures for each in figure.sweep.service.assumptions):
        yield f"{assumption}."
