"""`icdsl export`."""

import shlex
from argparse import ArgumentParser
from pathlib import Path

from icdsl import exports
from icdsl.answer import Result
from icdsl.api.arguments import chosen
from icdsl.base.codec import located
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.base.files import read_json
from icdsl.cli import console


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("saved", type=Path, metavar="PLAN.json", help="what `icdsl plan --out` saved")
    parser.add_argument("--to", required=True, metavar="FORMAT", help=", ".join(exports.FORMATS))
    parser.add_argument("--only", metavar="NAME", help="the answer to export, if several fit the format")


def export(saved: Path, to: str, only: str | None) -> int:
    """Returns 1, after printing the plan, if it was not accepted when it was saved."""
    if saved.suffix == ".icn":
        remedy = f"run `icdsl plan {shlex.quote(str(saved))} --out plan.json`, and export plan.json"
        raise SpecError(Diagnostic("bad-usage", "`export` takes a saved plan, not a spec", help=remedy))
    file = read_json(saved)
    with located(file):
        answers = Result.from_dict(file.value).answers
    names = chosen(answers, only, "answer", f"`{saved}`")
    fitting = [name for name in names if exports.fits(answers[name], to)]
    # An allocation says where every job runs, so a scheduler gets that before the split of one job.
    allocations = [name for name in fitting if answers[name].question == "allocate"]
    # If none fits, the exporter says why the first does not.
    name, *others = allocations or fitting or names[:1]
    if others:
        message = f"several answers fit `{to}`: {', '.join(f'`{each}`' for each in (name, *others))}"
        raise SpecError(Diagnostic("ambiguous-answer", message, help=f"choose one, as in `--only {name}`"))
    with located(file, "answers", name):
        console.out(exports.export(answers[name], to))
        console.show(exports.advice(answers[name], to))
    if answers[name].verified:
        return 0
    span = file.span("answers", name, "verified")
    remedy = "`icdsl verify` says why"
    console.show([Diagnostic("not-verified", f"the plan of `{name}` was not accepted", span, remedy, "warning")])
    return 1
