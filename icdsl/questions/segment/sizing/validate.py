"""The sizes that a question allows, and the mistakes in one that chooses its size."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.questions.segment.decisions import listed
from icdsl.questions.segment.transformer import validate as one_size
from icdsl.questions.segment.validate import devices_of
from icdsl.questions.trainer import validate_job
from icdsl.spec import Segment

#: Each batch is a search of its own over all counts of nodes.
MOST_BATCHES = 16


def with_batch(question: Segment, batch: int) -> Segment:
    return replace(question, job=replace(question.trained, global_batch=batch))


def device_counts(question: Segment) -> list[int]:
    """Those of the first node, the first two, and so on."""
    return list(accumulate(node.device_count for _, node in question.cluster.hosts() if node.device_count))


def baseline_devices(question: Segment) -> int | None:
    """Those that the user's own split takes, if it says and the plan may take another number."""
    pins = question.baseline.parallel if question.baseline and question.minimize else None
    degrees = [listed(pins, name) for name in ("tensor", "pipeline", "data")]
    if any(len(each) != 1 for each in degrees):
        return None
    return min(
        question.cluster.device_count, math.prod(each[0] for each in (*degrees, listed(pins, "context") or (1,)))
    )


def validate(question: Segment) -> Iterator[Diagnostic]:
    job = question.trained
    if len(job.batches) > MOST_BATCHES:
        yield job.diagnostic("global_batch", "too-large", f"at most {MOST_BATCHES} batches can be tried")
        return
    if errors := list(_unanswerable(question)):
        yield from errors
        return
    by_batch = [with_batch(replace(question, baseline=None), batch) for batch in job.batches] or [question]
    mistakes = [list(one_size.validate(each, _first_count(each) if question.minimize else None)) for each in by_batch]
    # A batch that leaves no split is a warning while another leaves one.
    usable = any(all(each.severity != "error" for each in own) for own in mistakes)
    found = dict.fromkeys(each for own in mistakes for each in own)
    yield from (replace(each, severity="warning") if usable else each for each in found)
    if question.baseline and usable:
        theirs = replace(by_batch[0], job=replace(by_batch[0].trained, parallel=None), baseline=question.baseline)
        yield from (each for each in one_size.validate(theirs, baseline_devices(question)) if each not in found)


def _unanswerable(question: Segment) -> Iterator[Diagnostic]:
    for name in ("measured_step_time", "measured_memory"):
        if question.baseline and getattr(question.baseline, name):
            message = "a measured run is explained at its own size, and this question chooses the size"
            yield question.baseline.diagnostic(name, "unused-field", message, "ask that in a `segment` of its own")
    if not question.minimize:
        return
    devices = devices_of(question)
    if not question.trained.tokens:
        yield question.diagnostic(
            "minimize", "missing-field", "there is no cost without `tokens`", "add them to the job"
        )
    elif any(not device.price for device in devices):
        yield question.diagnostic("minimize", "missing-field", "there is no cost without the device's `price`")
    elif len(devices) > 1 or question.uniform is False or one_size.open_cube(question):
        message = "the number of nodes is chosen only for a uniform plan, on one type of device and a given fabric"
        yield question.diagnostic("minimize", "unused-field", message, "`exclude` the other nodes, or use a `study`")


def _first_count(question: Segment) -> int | None:
    """The fewest devices that the job's pins leave a split for."""
    if not (question.trained.parallel or isinstance(question.cuts, tuple)) or any(validate_job(question.trained)):
        return None
    from icdsl.questions.segment.transformer.splits import NoSplit, layouts

    try:
        space = one_size.space_of(question)
    except SpecError:
        return None
    for devices in device_counts(question):
        try:
            layouts(replace(space, devices=devices, racked=False, fills=True))
        except NoSplit:
            continue
        return devices
    return None
