"""The catalogue: every file in specs/std as one namespace. A file is parsed only when one of its names is used."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from icdsl.base.diagnostics import Diagnostic, Span
from icdsl.lang.modules import Definition, Module, Unusable, catalogue_module
from icdsl.spec.authorship import CATALOGUE

#: A declaration starts its line, and whatever is inside it is indented. A test holds the catalogue to that.
_HEADING = re.compile(r"^\w+ +(\w+)", re.MULTILINE)

_parsed: dict[Path, Module] = {}


def _module(path: Path) -> Module:
    """Definitions are known by identity, so threads that parse a file at once must all keep the same result."""
    return _parsed.get(path) or _parsed.setdefault(path, catalogue_module(path))


@cache
def index() -> Mapping[str, Path]:
    """The file that declares each name."""
    files = sorted(CATALOGUE.glob("*.icn"))
    return {name: path for path in files for name in _HEADING.findall(path.read_text(encoding="utf-8"))}


def module_of(name: str) -> Module | None:
    return _module(index()[name]) if name in index() else None


def find(name: str) -> Definition | Module | Unusable | None:
    module = module_of(name)
    return module.names.get(name, Unusable()) if module else None


def seen_from(heading: Span, diagnostic: Diagnostic) -> Diagnostic:
    """A diagnostic that points into the catalogue, moved to the heading of the user's block that ran into it."""
    span = diagnostic.span
    if span is None or Path(span.file).parent != CATALOGUE or Path(heading.file).parent == CATALOGUE:
        return diagnostic
    return replace(diagnostic, span=heading, related=(*diagnostic.related, (span, "it takes this from the catalogue")))
