"""Specs to test on: the shipped ones, and a strategy for any text that the grammar takes, laid out in any way."""

from pathlib import Path

from hypothesis import strategies as st

from icdsl.lang import syntax
from icdsl.lang.parser import parse

ROOT = Path(__file__).parents[2]
SHIPPED = sorted((ROOT / "specs").rglob("*.icn"))

NAMES = ["a", "nodes", "s", "e5", "größe", "a_name_so_long_that_two_or_three_of_them_overflow_a_line"]
NUMBERS = ["8", "192", "1.5", ".5e3", "1_000", "400Gb/s", "1\u00a0GB", "10%", "5  µs", "4x4"]
STRINGS = ['"a"', '"# no, {comment}"', '"\\" \\\\"', "“curly”", "“a\\”", '"😀"']
SPACES = ["", "", " ", "  ", "\t"]
BREAKS = ["\n", "\n", "\n\n\n", " # beside, {\n", "#\n", "\n  # alone  \n", "\n\n# apart\n\n"]


@st.composite
def specs(draw):
    random = draw(st.randoms(use_true_random=True))
    pick = random.choice

    def gap(free):
        return pick(BREAKS if free and random.random() < 0.15 else SPACES)

    def several(make, separator):
        parts = [make() for _ in range(pick([0, 1, 2, 3, 5]))]
        return "".join(part + (separator() if part is not parts[-1] or pick([0, 1]) else "") for part in parts)

    def atom(depth, free):
        form = random.randrange(8 if depth else 5)
        if form < 5:
            reference = f"{pick([*NAMES, 'std'])}{gap(free)}.{gap(free)}{pick(NAMES)}"
            return pick([NUMBERS, NUMBERS, STRINGS, [*NAMES, "true"], [reference]][form])
        if form == 5:
            return f"({gap(True)}{expression(depth - 1, True)}{gap(True)})"
        items = ",".join(gap(True) + expression(depth - 1, True) + gap(True) for _ in range(pick([0, 1, 2, 4])))
        items += pick(["", ","]) * bool(items) + gap(True)
        return f"[{items}]" if form == 6 else f"min{gap(free)}({items})"

    def expression(depth, free):
        text = pick(["", "", "", "-", "+ "]) + atom(depth, free)
        while random.random() < 0.2:
            text += gap(free) + pick("+-*/") + gap(free) + pick(["", "-"]) + atom(depth, free)
        return text

    def ending():
        return pick([pick(BREAKS), ",", " , ", "," + pick(BREAKS)]) + gap(False)

    def block(depth):
        heading = pick(NAMES) + pick(["", " b"]) + pick(["", "", "  extends std . c"])
        return f"{heading}{gap(True)}{{{gap(True)}{several(lambda: member(depth), ending)}{gap(True)}}}"

    def member(depth):
        if depth and random.random() < 0.3:
            return block(depth - 1)
        start = pick([f"{pick(NAMES)}{gap(False)}="] * 4 + [f"require r{gap(False)}:{gap(False)}time{gap(False)}<="])
        return start + gap(False) + expression(2, False)

    def statement():
        return pick([block(2), block(1), f"param  p={expression(2, False)}", 'import"a.icn"as  b'])

    return gap(True) + several(statement, ending)


def shape(node):
    """A tree with no places, and with numbers and strings as they would be read."""
    match node:
        case syntax.Number():
            return "".join(node.text.split())
        case syntax.String():
            return ("string", node.text[1:-1])
        case syntax.Word():
            return node.text.rstrip()
        case syntax.Compound() | syntax.Braces():
            return type(node).__name__, {name: shape(part) for name, part in vars(node).items() if name != "span"}
        case tuple():
            return [shape(part) for part in node if type(part).__name__ != "Span"]
    return node


def meaning(text):
    tree = parse(text, "a.icn")
    return shape(tree.statements), shape(tree.comments), {found.code for found in tree.diagnostics}


def is_sound(text):
    return all(found.severity != "error" for found in parse(text, "a.icn").diagnostics)
