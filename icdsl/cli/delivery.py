"""Where `plan` and `verify` put their answers."""

import sys
from argparse import ArgumentParser
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from icdsl.answer import Result
from icdsl.api.arguments import chosen
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.files import standard_stream, write_text
from icdsl.base.render import printable
from icdsl.cli import console
from icdsl.cli.outputs import check_outputs, inputs_of
from icdsl.report.output.pages import TEMPLATES, page
from icdsl.report.output.terminal import summary
from icdsl.report.output.trace import trace
from icdsl.spec import Spec, Study
from icdsl.study.answering import best_answer
from icdsl.study.table import as_csv


def answer_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", action="append", metavar="NAME", help="this question alone; may be repeated")
    add("--exact", action="store_true", help="simulate every flow, with no folding")
    add("--json", action="store_true", help="print the answers as JSON, in place of the summary")
    add("--out", "-o", type=Path, metavar="PLAN.json", help="save the answers as JSON")
    add("--report", type=Path, metavar="FILE", help="write a report, as .html or .md")
    add("--csv", type=Path, metavar="FILE", help="write a study's points as a table")
    add("--trace", type=Path, metavar="FILE", help="write the simulated timeline, for Perfetto")


@dataclass(frozen=True)
class Delivery:
    json: bool
    out: Path | None
    report: Path | None
    trace: Path | None
    csv: Path | None

    @property
    def _files(self) -> list[Path]:
        return [path for path in (self.out, self.report, self.trace, self.csv) if path]

    @property
    def _tables(self) -> list[Path]:
        """Any output whose name ends in .csv gets a table, since that is what a reader of it would expect."""
        named = (path for path in (self.out, self.report) if path and path.suffix.lower() == ".csv")
        return [*named, *filter(None, [self.csv])]

    def check(self, spec: Spec, only: Sequence[str] | None, inputs: Iterable[Path] = ()) -> None:
        check_outputs(self._files, [*inputs, *inputs_of(spec)])
        asked = chosen(spec.questions, only, "question", "the spec") if self._tables else ()
        studies = [name for name in asked if isinstance(spec.questions[name], Study)]
        if self._tables and len(studies) != 1:
            message = (
                f"`{self._tables[0]}` takes the points of one study, and {len(studies) or 'none'} would be answered"
            )
            remedy = f"choose one, as in `--only {studies[0]}`" if studies else "save the answers as JSON, with `--out`"
            raise SpecError(Diagnostic("bad-usage", message, Span(str(self._tables[0])), remedy))
        if self.report and self.report not in self._tables and self.report.suffix.lower() not in TEMPLATES:
            message = f"`{self.report}` does not say which kind of report to write"
            raise SpecError(Diagnostic("bad-usage", message, Span(str(self.report)), "end it in .html or .md"))

    def deliver(self, result: Result, title: str) -> int:
        """Writes the files and then, unless one of them went there, standard output. Returns the exit status.

        A file that cannot be written after all, as on a full disk, loses neither the others nor the answer.
        """
        failures: list[Diagnostic] = []
        for path, text in self._contents(result, title):
            if _cut_short(result) and path.is_file() and standard_stream(path) != 1:
                console.say(printable(f"kept {path} as it was, since the run stopped before it verified every answer"))
                continue
            try:
                _save(path, text)
            except SpecError as error:
                failures += error.diagnostics
        if self.json:
            console.show(list(_errors(result)))
        if 1 not in map(standard_stream, self._files):
            told = replace(result, diagnostics=(*result.diagnostics, *failures))
            colour = console.has_colour(sys.stdout)
            console.out(console.as_json(told.to_dict()) if self.json else summary(result, colour=colour))
        console.show(failures)
        return console.BAD_INPUT if failures else 0 if result.accepted else 1

    def _contents(self, result: Result, title: str) -> Iterator[tuple[Path, str]]:
        for answer in (each for each in result.answers.values() if each.question == "study" and each.plan):
            yield from ((path, as_csv(answer)) for path in self._tables)
        if self.out and self.out not in self._tables:
            yield self.out, console.as_json(result.to_dict())
        if self.report and self.report not in self._tables:
            yield self.report, page(result, title, self.report.suffix.lower())
        if self.trace:
            shown = {name: best_answer(each) if "best" in each.plan else each for name, each in result.answers.items()}
            yield self.trace, console.as_json(trace(Result(shown)))


def _cut_short(result: Result) -> bool:
    """Whether Ctrl-C or the clock left some question with no plan, or with one that is not verified."""
    return any(
        each.stopped == "cancelled"
        or (each.stopped == "time" and each.status == "unknown")
        or any((found.severity, found.code) == ("error", "not-simulated") for found in each.findings)
        for each in result.answers.values()
        if not each.verified
    )


def _errors(result: Result) -> Iterator[Diagnostic]:
    for name, answer in result.answers.items():
        yield from (Diagnostic(f.code, f"{name}: {f.message}") for f in answer.findings if f.severity == "error")


def _save(path: Path, text: str) -> None:
    if standard_stream(path) == 1:
        console.out(text)
    else:
        write_text(path, text)
        console.say(printable(f"wrote {path}"))
