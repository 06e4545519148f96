"""`icdsl plan`."""

import os
import shlex
import signal
from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from icdsl import exports
from icdsl.answer import Result
from icdsl.api import planning
from icdsl.base.budget import DEFAULT_GAP, DEFAULT_TIME_LIMIT
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.render import printable
from icdsl.base.units import NUMBER, SHARE, TIME, Dimension, measure, parse_quantity
from icdsl.cli import console
from icdsl.cli.delivery import Delivery, answer_arguments
from icdsl.cli.specs import clock_argument, read_spec, spec_arguments
from icdsl.cli.studying import study_arguments, study_options
from icdsl.questions.options import Options
from icdsl.study.answering import best_answer


def arguments(parser: ArgumentParser) -> None:
    spec_arguments(parser)
    add = parser.add_argument
    add("--time-limit", default=f"{DEFAULT_TIME_LIMIT:g}s", metavar="TIME", help="for each search (%(default)s)")
    add("--gap", default=f"{DEFAULT_GAP * 100:g}%", metavar="SHARE", help="stop this near the bound (%(default)s)")
    add("--solver", default=Options.solver, metavar="NAME", help="the MILP solver (%(default)s)")
    clock_argument(parser)
    answer_arguments(parser)
    study_arguments(parser)


def plan(
    path: Path,
    settings: list[str],
    time_limit: str,
    gap: str,
    solver: str,
    only: list[str] | None,
    exact: bool,
    at: datetime,
    workers: int | None,
    scheduler: str | None,
    store: Path | None,
    fresh: bool,
    **outputs: Any,
) -> int:
    seconds = _quantity("--time-limit", time_limit, TIME, lambda value: value > 0, "above 0, such as 30s")
    share = _quantity("--gap", gap, SHARE, lambda value: 0 <= value < 1, "from 0 to below 100%, such as 1% or 0.01")
    spec, delivery = read_spec(path, settings, at), Delivery(**outputs)
    delivery.check(spec, only)
    studying = study_options(spec, only, path, workers, scheduler, store, fresh)
    console.show(spec.warnings)
    with console.progress() as progress, _interrupts() as cancel:
        result = planning.plan(
            spec,
            time_limit=seconds,
            gap=share,
            solver=solver,
            exact=exact,
            only=only,
            progress=progress,
            cancel=cancel,
            at=at,
            **studying,
        )
    status = delivery.deliver(result, path.name)
    if status == 0 and not delivery.json:
        _say_what_next(result, delivery.out)
    if any(answer.question == "study" and answer.stopped == "cancelled" for answer in result.answers.values()):
        console.say(f"to go on where the study stopped, run the same command{' without `--fresh`' * fresh}")
    return status


def _say_what_next(result: Result, saved: Path | None) -> None:
    # No launcher takes a profiled graph or a network of layers.
    plain = [answer for answer in map(best_answer, result.answers.values()) if "form" not in answer.details]
    # Trying each format takes a tenth of a small plan's time, so they are named only when there is a file to export.
    takes = exports.offered if saved else exports.fits
    if formats := ", ".join(name for name in exports.FORMATS if any(takes(answer, name) for answer in plain)):
        export = f"run `icdsl export {shlex.quote(str(saved))} --to FORMAT` ({formats})"
        console.say(printable(f"to launch a plan, {export if saved else 'save it with `--out plan.json`'}"))


def _quantity(flag: str, text: str, dimension: Dimension, allowed: Callable[[float], bool], rule: str) -> float:
    """A bare number is in SI units, as in the library."""
    span = Span(flag, length=len(text), text=text)
    try:
        number, found = measure(text)
        value = float(number) if found == NUMBER else parse_quantity(text, dimension)
    except SpecError as error:
        raise SpecError(*(replace(each, span=span) for each in error.diagnostics)) from None
    if not allowed(value):
        raise SpecError(Diagnostic("out-of-range", f"`{flag}` must be {rule}", span))
    return value


@contextmanager
def _interrupts() -> Iterator[Callable[[], bool]]:
    """Whether Ctrl-C has been pressed. A second one is left to the system, which ends even compiled code at once."""
    pressed = False

    def note(*_: object) -> None:
        nonlocal pressed
        pressed = True
        console.interrupted.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # Not through sys.stderr, which the interrupted code may be writing to.
        with suppress(OSError):
            os.write(2, b"\nstopping with the best plan so far; Ctrl-C again ends at once\n")

    before = signal.getsignal(signal.SIGINT)
    if before != signal.SIG_IGN:
        signal.signal(signal.SIGINT, note)
    try:
        yield lambda: pressed
    finally:
        signal.signal(signal.SIGINT, before)
