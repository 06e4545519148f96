"""`icdsl check`."""

from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path

from icdsl.base.render import printable
from icdsl.cli import console
from icdsl.cli.specs import clock_argument, read_spec, spec_arguments


def arguments(parser: ArgumentParser) -> None:
    spec_arguments(parser)
    clock_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the diagnostics as JSON")


def check(path: Path, settings: list[str], at: datetime, json: bool) -> None:
    spec = read_spec(path, settings, at)
    console.show(spec.warnings)
    if json:
        console.out_diagnostics(spec.warnings)
    else:
        console.say(printable(f"{path} has no errors; it asks {', '.join(spec.questions) or 'no question'}"))
