"""The spec that a command line names, with its `--set`."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path

from icdsl import lang, questions
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.spec import Spec
from icdsl.trust import clock


def spec_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="SPEC", help="an .icn file")
    parser.add_argument(
        "--set",
        dest="settings",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="give a param another value, as an expression; may be repeated",
    )


def clock_argument(parser: ArgumentParser) -> None:
    """The command gets `at` as a `datetime`, which is its one reading of the clock."""
    what = f"in place of the clock, for signed inventories: such as {clock.EXAMPLE}"
    parser.add_argument("--at", type=_moment, default=clock.now(), metavar="TIME", help=what)


def _moment(text: str) -> datetime:
    try:
        return clock.moment(text)
    except ValueError:
        raise ArgumentTypeError(f"`{text}` is not a time such as {clock.EXAMPLE}") from None


def read_spec(path: Path, settings: Sequence[str], at: datetime | None = None) -> Spec:
    """The dates of signed inventories count only if `at` is given."""
    if path.suffix in (".sh", ".sbatch", ".slurm"):
        remedy = f"`icdsl import {shlex.quote(str(path))} --out mine.icn` writes a spec from it"
        raise SpecError(Diagnostic("bad-usage", f"`{path}` is a launch script, not a spec", help=remedy))
    return lang.load(path, settings=settings_of(settings), check=partial(questions.validate, at=at))


def settings_of(settings: Sequence[str]) -> dict[str, str]:
    """Of several values for one param, the last holds, so that a script can add to a command line."""
    given = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if not name or not equals:
            message = f"`--set` takes NAME=VALUE, not `{setting}`"
            raise SpecError(Diagnostic("bad-usage", message, help="write, for example, `--set nodes=32`"))
        given[name] = value
    return given
