"""Command lines, whose mistakes are diagnostics like any other."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from typing import Any, NoReturn

from icdsl.base.diagnostics import Diagnostic, SpecError, suggest


class Parser(ArgumentParser):
    """Takes no abbreviation of a flag, since a later flag could change its meaning."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, description=description, formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False)

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        values, extra = self.parse_known_args(words)
        if extra:
            flag = next((word.partition("=")[0] for word in extra if word.startswith("-")), None)
            if flag is None:
                remedy = "quote a value that has a space in it" + ", and write `--set NAME=VALUE`" * ("--set" in words)
                self.error(f"`{extra[0]}` is one argument too many", remedy)
            self.error(f"`{self.prog}` has no flag `{flag}`", suggest(flag, self._option_string_actions))
        return vars(values)

    def error(self, message: str, remedy: str | None = None) -> NoReturn:
        raise SpecError(Diagnostic("bad-usage", message, help=remedy or f"see `{self.prog} --help`"))
