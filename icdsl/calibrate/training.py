"""From measured training runs to a device and a software stack that predict them, as .icn text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from icdsl.base.diagnostics import Diagnostic, raise_errors
from icdsl.base.wording import counted
from icdsl.calibrate.fitting import Case, Ranges, Values, cross_validated, highest, starting_values, to_icn
from icdsl.calibrate.plausibility import MOST_SUSTAINED, at_ceiling, unexplained
from icdsl.calibrate.ranges import with_calibration
from icdsl.calibrate.servers import ASSUMED, dgx_cluster
from icdsl.calibrate.training_runs import TrainingRerun, mistakes
from icdsl.cost.kernels import under_power_limit
from icdsl.lang import catalogue, catalogue_names
from icdsl.lang.printing import comment
from icdsl.questions.segment.transformer.conditions import conditions_of
from icdsl.questions.segment.transformer.networks import Networks
from icdsl.readers.runs.training import MeasuredRun, read_runs
from icdsl.spec import Cluster, Model, Segment, Software

#: The constants that are fitted, each with the range in which it is physical.
DEVICE_TIME: Ranges = {"matmul_efficiency": (0.2, MOST_SUSTAINED), "memory_efficiency": (0.4, MOST_SUSTAINED)}
SOFTWARE_TIME: Ranges = {
    "fp8_efficiency": (0.5, 1),
    "attention_efficiency": (0.25, 1),
    "elementwise_passes": (1, 4),
    "kernel_overhead": (0, 50e-6),
    "launch_time": (0, 400e-6),
    "tensor_overlap": (0, 1),
    "data_overlap": (0, 1),
}
SOFTWARE_MEMORY: Ranges = {"activation_factor": (1, 3), "logit_copies": (1, 10), "workspace": (0, 16 * 2**30)}


def calibrate_training(
    paths: Iterable[Path],
    cluster: Cluster | None = None,
    software: Software | None = None,
    logged: Sequence[MeasuredRun] = (),
) -> tuple[str, list[Diagnostic]]:
    """The fitted declarations, under comments that give the errors, and warnings.

    `paths` are tables, and `logged` runs from logs. Raises `SpecError` for impossible runs and bad tables.
    Each run is taken to be on the first devices of `cluster`, or else on DGX nodes of its `gpu`.
    """
    runs = [*(_with_named_model(run) for path in paths for run in read_runs(path)), *logged]
    only_sharded = all(run.job.parallel and run.job.parallel.sharding in ("zero2", "zero3") for run in runs)
    named = next((run.job.software.name for run in runs if run.job.software), None)
    stack = software or catalogue(named or ("fsdp" if only_sharded else "megatron_core"))
    assert isinstance(stack, Software)
    reruns = _reruns(runs, cluster, stack)
    devices = list(dict.fromkeys(rerun.problem.device for rerun in reruns))

    start = dict(starting_values(stack, SOFTWARE_TIME))
    for device in devices:
        start |= starting_values(device, DEVICE_TIME)
    ratios = {}
    values, errors, doubts, ratios["step_time"] = _fitted(
        "Step time", [(rerun.time_case, rerun.run) for rerun in reruns], start
    )
    if measured := [(rerun.memory_case, rerun.run) for rerun in reruns if rerun.memory_case]:
        more, memory_errors, others, ratios["peak_memory"] = _fitted(
            "Memory", measured, starting_values(stack, SOFTWARE_MEMORY)
        )
        values, errors, doubts = {**values, **more}, errors + memory_errors, doubts + others

    assumed = [] if software else [f"No software was named: the fit starts from {stack.name}."]
    if unread := dict.fromkeys(column for run in runs for column in run.unread):
        assumed.append(f"These columns are not read, so the fit ignores what they say: {', '.join(unread)}.")
    if not cluster:
        assumed.append(ASSUMED)
    conditions = [conditions_of(rerun.problem, [rerun.found.split]) for rerun in reruns]
    stack = with_calibration(stack, conditions, values, ratios)
    return errors + "".join(map(comment, assumed)) + "\n" + to_icn([*devices, stack], values), doubts


def _with_named_model(run: MeasuredRun) -> MeasuredRun:
    """A row's `model` is only a label, unless the row has no config or dimensions and it names one of the catalogue."""
    name, own = run.cells.get("model", "").removeprefix("std."), run.job.model
    if own == Model() and name in catalogue_names() and isinstance(model := catalogue(name), Model):
        return replace(run, job=replace(run.job, model=model))
    return run


def _reruns(runs: Sequence[MeasuredRun], cluster: Cluster | None, software: Software) -> list[TrainingRerun]:
    asked = [(run, Segment(job=run.job_under(software), on=cluster or dgx_cluster(run), cuts=run.cuts)) for run in runs]
    raise_errors(mistake for run, question in asked for mistake in mistakes(run, question))
    networks = cache(Networks)
    reruns = [TrainingRerun(run, question, networks(question.cluster)) for run, question in asked]
    for rerun in reruns:
        # The runs show one sustained rate, which may lie on either side of the catalogue's power limit.
        (pool,) = rerun.problem.pools
        device = replace(under_power_limit(pool.device, software), power_efficiency=MOST_SUSTAINED)
        rerun.problem = replace(rerun.problem, pools=(replace(pool, device=device),))
    return reruns


def _fitted(
    what: str, measured: Sequence[tuple[Case, MeasuredRun]], start: Values
) -> tuple[Values, str, list[Diagnostic], list[float]]:
    """The constants that moved; comments with the mean errors; warnings; and each left-out run's figure over ours."""
    cases, models = [case for case, _ in measured], Counter(run.job.model for _, run in measured)
    # Runs of one model err alike, so together they count as one.
    weights = np.array([1 / models[run.job.model] for _, run in measured])
    unit = "models" if len(models) > 1 else "runs"
    groups = [run.job.model if len(models) > 1 else index for index, (_, run) in enumerate(measured)]
    values, before, after, unseen = cross_validated(cases, start, weights, groups)
    spans, rates = [run.span for _, run in measured], highest(values, DEVICE_TIME)
    doubts = [
        *at_ceiling(rates, MOST_SUSTAINED, 1 + after, spans[after.argmax()]),
        *unexplained(what, 1 + after, spans),
    ]
    text = f"{what}, {counted(len(cases), 'run')}: mean error {np.abs(before).mean():.1%} before, "
    text += f"{np.abs(after).mean():.1%} after"
    if unseen is None:
        return values, comment(f"{text}. With one run, none could be left out to test the fit."), doubts, []
    text += f", and {np.abs(unseen).mean():.1%} on {unit} left out of the fit."
    return values, comment(text), doubts, (1 / (1 + unseen)).tolist()
