"""Writes docs/reference.md from the schema and the catalogue: `python docs/reference.py`."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from icdsl import answer_schema, lang
from icdsl.base.units import noun, show
from icdsl.editor.explaining import blocks, summary
from icdsl.lang.printing import literal
from icdsl.spec.document import KINDS
from icdsl.spec.schema import Block, Field, Question, fields_of
from icdsl.spec.validation import describe, word_for

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Reference

Every kind, field and metric of [the language](language.md), with the names that the catalogue has for each kind.
`python docs/reference.py` writes this page from the schema.

A number must be above 0 unless its range says otherwise. Where no default is shown the field may be left out, and its
meaning says what happens then.
"""


def page() -> str:
    contents = ", ".join(f"[`{kind}`](#{kind})" for kind in KINDS)
    lines, seen = [INTRODUCTION, f"Kinds: {contents}."], set(KINDS.values())
    for kind, cls in KINDS.items():
        names = [f"`std.{name}`" for name in lang.catalogue_names() if type(lang.catalogue(name)) is cls]
        lines += ["", f"## {kind}", "", summary(cls)]
        lines += ["", f"In the catalogue: {', '.join(names)}."] if names else []
        lines += section(cls, seen)
    return "\n".join(lines) + "\n"


def section(cls: type[Block], seen: set[type[Block]]) -> Iterator[str]:
    """The fields and metrics of a block, and then those of its inner blocks that the page does not have yet."""
    fields = fields_of(cls).values()
    rows = [(heading(field), takes(field), default(field), field.rule.help) for field in fields]
    yield from table(("Field", "Takes", "Default", "Meaning"), rows)
    if issubclass(cls, Question) and cls.METRICS:
        metrics = [(f"`{name}`", noun(metric.dimension), metric.help) for name, metric in cls.METRICS.items()]
        yield from table(("Metric", "Is", "Meaning"), metrics)
    for inner in (inner for field in fields for inner in blocks(field)):
        if inner not in seen:
            seen.add(inner)
            yield from ("", f"### {word_for(inner)}", "", summary(inner))
            yield from section(inner, seen)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield ""
    for row in (header, ("---",) * len(header), *rows):
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"


def heading(field: Field) -> str:
    return f"`{field.name} NAME {{ ... }}`" if field.rule.labelled else f"`{field.name}`"


def takes(field: Field) -> str:
    rule, links = field.rule, {word: f"[{word}](#{word})" for word in map(word_for, blocks(field))}
    if rule.labelled:
        return f"any number of {' or '.join(links.values())} blocks"
    words = " ".join(links.get(word, word) for word in describe(field.options, rule).split())
    bounds = [(label, bound) for label, bound in (("from", rule.minimum), ("up to", rule.maximum)) if bound is not None]
    limits = " ".join(f"{label} {show(bound, rule.dimension)}" for label, bound in bounds)
    return "; ".join(filter(None, (words, limits, "the unit may be left out" * rule.unit_optional)))


def default(field: Field) -> str:
    if field.rule.required:
        return "required"
    return "" if field.default in (None, ()) else f"`{literal(field.default, field.rule.dimension)}`"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    PAGE.with_name("answer.schema.json").write_text(json.dumps(answer_schema(), indent=1) + "\n", encoding="utf-8")
