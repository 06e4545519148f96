"""`icdsl lsp`, as an editor sees it."""

import sys

import pytest
from editor.client import Editor
from editor.texts import ROOT

SITE = "# Ours.\nparam racks = 2\nnode box extends std.dgx_h100 { cpus = 4 * racks }\njob train {}\n"
HEAD = 'import "site.icn" as site\nparam n = 2 * 3 GB\ncluster pod { nodes dgx { type = site.box, count = 2 } }\n'


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a földer")
    (folder / "site.icn").write_text(SITE)
    (folder / "loads.csv").write_text("1,2\n")
    editor = Editor(folder)
    yield editor
    assert editor.quit() == 0 and editor.messages == []


def place(found):
    return found.range.start.line, found.range.start.character, found.range.end.character


def test_diagnostics_follow_the_typing_in_utf_16(editor):
    editor.write("typing.icn", '# \u2028\r\nparam a = 1\r\njob j { account = "😀", valu = 1 }\r\n')
    (found,) = editor.diagnostics("typing.icn")
    assert (found.code, place(found)) == ("unknown-field", (2, 24, 28)) and "did you mean `value`" in found.message
    editor.edit("typing.icn", (1, 0), (1, 0), "\r\n\r\n")
    assert [place(found) for found in editor.diagnostics("typing.icn")] == [(4, 24, 28)]
    editor.edit("typing.icn", (4, 28), (4, 28), "e")
    assert editor.diagnostics("typing.icn") == []
    editor.edit("typing.icn", (5, 0), (5, 0), "param a = 1\n")
    (found,) = editor.diagnostics("typing.icn")
    assert (found.code, place(found)) == ("repeated-name", (5, 6, 7))
    assert place(found.related_information[0].location) == (3, 6, 7)
    editor.close("typing.icn")
    assert editor.diagnostics("typing.icn") == []


def test_an_import_reads_the_unsaved_buffer(editor):
    editor.write("importer.icn", HEAD)
    assert editor.diagnostics("importer.icn") == []
    editor.write("site.icn", SITE.replace("cpus", "cpu"))
    (found,) = editor.diagnostics("importer.icn", ["unknown-field"])
    there = found.related_information[0].location
    assert place(found) == (0, 7, 17) and found.message.startswith("site.icn, line 3: ")
    assert (there.uri, place(there)) == (editor.uri("site.icn"), (2, 32, 35))
    editor.close("site.icn")
    editor.diagnostics("importer.icn", [])


def test_data_files_are_checked_and_read_again_on_saving(editor):
    editor.write("data.icn", 'model m { config = "config.json" }')
    assert [(found.code, place(found)) for found in editor.diagnostics("data.icn")] == [("missing-file", (0, 19, 32))]
    editor.edit("data.icn", (0, 0), (0, 0), "param a = 1\n")
    assert place(editor.diagnostics("data.icn", ["missing-file"])[0]) == (1, 19, 32)
    (editor.folder / "config.json").write_text("{\n,")
    editor.save("data.icn")
    (found,) = editor.diagnostics("data.icn", ["bad-json"])
    assert place(found) == (1, 19, 32) and found.related_information[0].location.uri == editor.uri("config.json")


def test_a_buffer_that_was_never_saved(editor):
    editor.write("untitled:Untitled-1", HEAD + "node {")
    assert [place(found)[0] for found in editor.diagnostics("untitled:Untitled-1")] == [3]


@pytest.mark.parametrize(
    ("text", "wanted", "unwanted"),
    [
        ("|", "cluster segment param import", "cpus"),
        ("clu|", "cluster", "cpus"),
        ("node a |", "extends", "cpus"),
        ("node a extends |", "std.dgx_h100 site", "pod std.h100"),
        ("node a {\n  cpus = 1\n  |\n  nics {}\n}", "device memory", "cpus nics cluster require"),
        ("node a { nics { count = 1 }, nics { band|", "bandwidth count", "cpus"),
        ("node a\n{\n  cpus = [1,\n  memory = 1 GB\n  me|", "device", "cluster"),
        ("cluster c { nodes a { count = 1 }, |", "nodes fabric", "count"),
        ("cluster c { nodes a { type extends std.dgx_h100 { | } } }", "cpus", "count"),
        ("cluster c { fabric { shape = | } }", '"leaf_spine"', "true pod"),
        ('cluster c { fabric { shape = "le|" } }', "leaf_spine", '"leaf_spine"'),
        ('cluster c { fabric { shape = "|', "leaf_spine", "n"),
        ('job j { parallel { recompute = ["none",\n  "|', "full", "leaf_spine"),
        ("transport t { pfc = |", "true false", "min"),
        ("node a { memory = 8 |", "GiB TB", "ms n"),
        ("node a { memory = 8G|", "GiB", "ms"),
        ("node a { memory = 2 * |", "n min std", "GiB"),
        ("node a { device = std.|", "h100", "dgx_h100"),
        ("node a { memory = std.h100.|", "memory peak", "h100"),
        ("param p = std.ll|", "llama3_8b h100", "pod"),
        ("param p = pod.nodes.|", "dgx", "fabric"),
        ("segment s { on = | }", "pod", "std.h100"),
        ("segment s { job = site.|", "train", "box"),
        ("segment s { |", "require job", "cpus"),
        ("segment s { require fast: |", "step_time mfu", "imbalance"),
        ("segment s { require fast: step_time <= 3 |", "ms s", "GiB"),
        ('place p {}\nstudy s { minimize = "|", ask = p }', "imbalance", "step_time"),
        ("study s { vary { |", "n site", "pod ask"),
        ("study s { vary { site { |", "racks", "n box"),
        ('place p { loads = "|" }', "loads.csv", "n"),
        ('import "|', "site.icn", "loads.csv"),
        ("node a { # |", "", "cpus"),
        ("nothing a { |", "", "cpus"),
    ],
)
def test_completion(editor, text, wanted, unwanted):
    labels = {item.label for item in editor.at("completion", "a.icn", HEAD + text).items}
    assert set(wanted.split()) <= labels and not labels & set(unwanted.split())


def test_a_completion_replaces_what_has_been_typed(editor):
    items = editor.at("completion", "a.icn", 'job j { account = "😀", tasks t { memory = 4 Gi|').items
    assert {place(item.text_edit) for item in items} == {(0, 45, 47)}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("clus|ter c {}", "Nodes and the network"),
        ("node a { |cpus = ", "`cpus` of `node`"),
        ('cluster c { fabric { routing = "ec|mp" } }', '"adaptive"'),
        ("node a { device = std.h1|00 }", "memory = 80 GiB"),
        ("node a { memory = std.h100.mem|ory", "std.h100.memory = 80 GiB"),
        ("node a { memory = n| }", "n = 6 GB"),
        ("node a extends site.b|ox {}", "cpus = 8"),
        ("cluster b|ig extends pod {}", "type = box"),
        ("param p = 400 Gb|/s", "50 GB/s"),
        ("segment s { require r: step_t|ime <= 1 s }", "It is a time"),
        ('segment q {}\nstudy s { ask = q, minimize = ["step_t|ime"] }', "It is a time"),
        ("node a exte|nds pod {}", "Inner blocks merge"),
        ("param p = ce|il(1)", "ceil(a)"),
        ("param p = nothi|ng", None),
        ("# clus|ter", None),
    ],
)
def test_hover(editor, text, wanted):
    found = editor.at("hover", "a.icn", HEAD + text)
    assert wanted in found.contents.value if wanted else found is None


@pytest.mark.parametrize(
    ("text", "file", "where"),
    [
        ("segment s { on = p|od", "a.icn", (2, 8, 11)),
        ("param p = lat|er\n\nparam later = 1", "a.icn", (5, 6, 11)),
        ("study s { vary { |n = [1] } }", "a.icn", (1, 6, 7)),
        ("node a extends site.b|ox {}", "site.icn", (2, 5, 8)),
        ("node a extends si|te.box {}", "site.icn", (0, 0, 0)),
        ("param p = site.box.cp|us", "site.icn", (2, 39, 48)),
        ('import "si|te.icn" as again', "site.icn", (0, 0, 0)),
        ('place p { loads = ["loads|.csv"] }', "loads.csv", (0, 0, 0)),
    ],
)
def test_definition(editor, text, file, where):
    found = editor.at("definition", "a.icn", HEAD + text)
    assert (found.uri, place(found)) == (editor.uri(file), where)


def test_a_definition_in_the_catalogue_and_one_that_is_nowhere(editor):
    found, path = editor.at("definition", "a.icn", "node a { device = std.h2|00 }"), ROOT / "specs/std/devices.icn"
    assert found.uri == path.as_uri()
    assert path.read_text("utf-8").split("\n")[found.range.start.line].startswith("device h200")
    assert editor.at("definition", "a.icn", "node a { device = std.h3|00 }") is None


def test_formatting(editor):
    editor.write("messy.icn", "param a=1\r\nparam b=2#😀")
    (edit,) = editor.format("messy.icn")
    assert edit.new_text == "param a = 1\r\nparam b = 2  #😀\r\n"
    assert (edit.range.start.line, edit.range.end.line, edit.range.end.character) == (0, 1, 12)
    for text in (edit.new_text, "param a=="):
        editor.write("messy.icn", text)
        assert not editor.format("messy.icn")


def test_without_pygls_the_command_says_what_to_install(icdsl, monkeypatch):
    monkeypatch.delitem(sys.modules, "icdsl.editor.server", raising=False)
    monkeypatch.setitem(sys.modules, "pygls.lsp.server", None)
    done = icdsl("lsp")
    assert done.status == 2 and "missing-extra" in done.err and "icdsl[lsp]" in done.err
