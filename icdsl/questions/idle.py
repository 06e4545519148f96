"""Warnings for the half of a job that cannot count. One with both a `model` and `tasks` may serve two questions."""

from collections.abc import Iterator

from icdsl.base.diagnostics import Diagnostic
from icdsl.spec import Job
from icdsl.spec.authorship import is_own

_TO_TRAIN = ("sequence", "global_batch", "precision", "software", "optimizer_bytes", "tokens", "parallel")
_TO_ALLOCATE = (
    *("value", "priority", "within", "prefer_within", "home", "domains", "workload"),
    *("partition", "account", "namespace", "time_limit"),
)


def idle_in_training(job: Job) -> Iterator[Diagnostic]:
    if not job.tasks:
        yield from _idle(job, _TO_ALLOCATE, "is for `allocate`, and this job has no `tasks`", "leave it out")


def idle_in_allocation(job: Job) -> Iterator[Diagnostic]:
    if not job.model:
        yield from _idle(job, _TO_TRAIN, "is for training, and this job has no `model`", "leave it out, or add one")


def _idle(job: Job, fields: tuple[str, ...], why: str, remedy: str) -> Iterator[Diagnostic]:
    for name in fields:
        if is_own(job, name):
            yield job.diagnostic(name, "unused-field", f"`{name}` {why}", remedy, "warning")
