"""The TextMate grammar gives each word of the examples the scope that the parser's tree implies."""

import json
import re

import pytest
from editor.texts import ROOT, SHIPPED

from icdsl.lang import syntax
from icdsl.lang.parser import parse

GRAMMAR = json.loads((ROOT / "grammar/icn.tmLanguage.json").read_text("utf-8"))
ODD = """import "a#b.icn" as b # "no string"
param größe = max(1e3, .5)/b.n, param p = [“a”, "\\"", 2.5 USD/GB, 80 GB/n, 10%]
node a extends std.x { nics extends b.c { count = 1 } pfc = false, flow f {}, require r: time <= 5 µs }
"""


def rules(patterns):
    for rule in patterns:
        rule = GRAMMAR["repository"][rule["include"][1:]] if "include" in rule else rule
        yield from [rule] if {"match", "begin"} & set(rule) else rules(rule["patterns"])


def scopes(text):
    """The innermost scope at each line and column. Of a rule's patterns, the one that matches earliest wins."""
    found, stack = {}, [GRAMMAR]
    for number, line in enumerate(text.split("\n"), 1):
        at = 0
        while True:
            top = stack[-1]
            options = [(top["end"], None)] if "end" in top else []
            options += [(rule.get("match") or rule["begin"], rule) for rule in rules(top["patterns"])]
            matches = [(match, rule) for pattern, rule in options if (match := re.compile(pattern).search(line, at))]
            if not matches:
                break
            match, rule = min(matches, key=lambda pair: pair[0].start())
            painted = [((at, match.end()), top.get("name")), (match.span(), (rule or top).get("name"))]
            painted += [(match.span(int(n)), each["name"]) for n, each in (rule or {}).get("captures", {}).items()]
            found |= {(number, column + 1): name for span, name in painted if name for column in range(*span)}
            stack = stack[:-1] if rule is None else [*stack, rule] if "begin" in rule else stack
            at = match.end()
    return found


def expected(node, inside=False):
    """Spans, each with the start of the name of its scope."""
    match node:
        case syntax.Tree():
            yield from ((comment.span, "comment") for comment in node.comments)
            yield from (pair for statement in node.statements for pair in expected(statement))
        case syntax.Braces():
            yield node.head.span, "variable.other.property" if inside else "storage.type"
            yield from [(node.label.span, "entity.name")] if node.label else []
            yield from (pair for member in (node.base, *node.members) for pair in expected(member, True))
        case syntax.Assignment():
            yield from [(node.field.span, "variable.other.property"), *expected(node.value)]
        case syntax.Require():
            yield from [(node.name.span, "entity.name"), (node.metric.span, "support.type"), *expected(node.value)]
        case syntax.Param():
            yield from [(node.name.span, "variable.other.constant"), *expected(node.value)]
        case syntax.Compound():
            yield from ((operator.span, "keyword.operator") for operator in getattr(node, "operators", ()))
            yield from (pair for part in node.parts for pair in expected(part))
        case syntax.Reference():
            yield node.words[0].span, "support.constant" if node.words[0].text == "std" else "variable.other.icn"
        case syntax.Number():
            yield node.span, ("constant.numeric", "keyword.other.unit")
        case syntax.String() | syntax.Boolean():
            yield node.span, "string" if isinstance(node, syntax.String) else "constant.language"


def mismatches(text, found):
    tree = parse(text, "a.icn")
    assert tree.statements and not tree.diagnostics
    ends = ((span, scope, column) for span, scope in expected(tree) for column in (0, span.length - 1))
    return [
        (span, scope) for span, scope, at in ends if not found.get((span.line, span.column + at), "").startswith(scope)
    ]


@pytest.mark.parametrize("path", [None, *SHIPPED], ids=lambda path: path and path.stem)
def test_scopes(path):
    text = path.read_text("utf-8") if path else ODD
    assert mismatches(text, scopes(text)) == []


def test_the_extension_names_its_files():
    given = json.loads((ROOT / "grammar/package.json").read_text("utf-8"))["contributes"]
    (language,), (grammar,) = given["languages"], given["grammars"]
    assert json.loads((ROOT / "grammar" / grammar["path"]).read_text("utf-8"))["scopeName"] == grammar["scopeName"]
    assert (
        json.loads((ROOT / "grammar" / language["configuration"]).read_text("utf-8"))["comments"]["lineComment"] == "#"
    )
