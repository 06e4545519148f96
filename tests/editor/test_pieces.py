"""Reading a spec piece by piece agrees with reading it whole, and no half-typed text trips the editor's help."""

import random
from pathlib import Path

import pytest
from editor.texts import ROOT, SHIPPED, shape, specs
from hypothesis import HealthCheck, given, settings

from icdsl import lang
from icdsl.base.diagnostics import SpecError
from icdsl.editor import pieces
from icdsl.editor.completion import complete
from icdsl.editor.cursor import cursor_at
from icdsl.editor.meanings import definition, hover
from icdsl.editor.pieces import Pieces
from icdsl.editor.workspace import Buffer, Workspace
from icdsl.lang.parser import parse


def errors(tree):
    return any(found.severity == "error" for found in tree.diagnostics)


@settings(max_examples=100, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(specs())
def test_the_pieces_give_the_tree_of_the_whole(text):
    file, whole = Pieces("a.icn"), parse(text, "a.icn")
    tree = file.parse(text)
    assert errors(tree) == errors(whole)
    if not errors(whole):
        assert shape(tree.statements) == shape(whole.statements)
        assert [file.place(each.span) for each in tree.comments] == [each.span for each in whole.comments]


def test_an_edit_parses_only_its_own_declaration(monkeypatch):
    text, file, parsed = "".join(f"node n{index} {{\n  cpus = 1\n}}\n" for index in range(9)), Pieces("a"), []
    file.parse(text)
    monkeypatch.setattr(pieces, "parse", lambda text, name: parsed.append(text) or parse(text, name))
    file.parse(text.replace("n3 {\n  cpus = 1\n}", "n3 {\n\n  cpus = 1"))
    assert parsed == ["node n3 {\n\n  cpus = 1\n"]


@pytest.mark.parametrize("path", sorted((ROOT / "tests/lang/errors").glob("*.icn")), ids=lambda path: path.stem)
def test_the_diagnostics_are_those_of_the_command(path):
    text, workspace = path.read_text("utf-8"), Workspace()
    try:
        wanted = lang.load(path).warnings
    except SpecError as error:
        wanted = error.diagnostics
    shown = workspace.diagnostics(workspace.evaluate(Buffer(str(path), path.parent, path, text)))
    assert {each.code for each in shown} == {each.code for each in wanted}
    assert {each.span for each in shown} >= {each.span for each in wanted if each.span.file == str(path)}


def test_any_place_in_half_typed_text_has_an_answer():
    chance, workspace, answered = random.Random(0), Workspace(), 0
    for _ in range(300):
        text = chance.choice(SHIPPED).read_text("utf-8")
        at = chance.randrange(len(text))
        text = text[:at] + chance.choice(["", "", *'.,"{}[(= ']) + text[at + chance.choice([0, 1, 9, 9999]) :]
        buffer = Buffer("/a.icn", Path("/nowhere"), None, text)
        assert all(each.span.file == "/a.icn" for each in workspace.diagnostics(workspace.evaluate(buffer)))
        module, column = workspace.modules(buffer)[0], at - text.rfind("\n", 0, at) - 1
        if cursor := cursor_at(text, text.count("\n", 0, at), column):
            start, offers = complete(cursor, column, module)
            assert 0 <= start <= column
            answered += any([offers, hover(cursor, module), definition(cursor, module)])
    assert answered > 100
