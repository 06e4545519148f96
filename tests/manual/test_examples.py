"""Every example in the manual runs, and every link leads somewhere."""

import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from manual.examples import Examples
from manual.inputs import INPUTS
from manual.pages import PAGES, ROOT, anchors, blocks, links, missing_paths, spans, title

import icdsl


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    shutil.copytree(ROOT / "specs", "specs")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=title)
def test_the_examples_of_a_page_run(page, folder):
    for name, source in INPUTS.get(title(page), {}).items():
        Path(name).write_text(source.read_text("utf-8") if isinstance(source, Path) else source, "utf-8")
    examples = Examples(page.read_text("utf-8"))
    for block in blocks(page):
        try:
            examples.run(block.mark, block.text)
        except Exception as error:
            error.add_note(f"in the example at {title(page)}:{block.line}")
            raise


@pytest.mark.parametrize(
    ("mark", "text"),
    [
        ("yaml", "a: 1"),
        ("", "a = 1"),
        ("icn", "node box { cpu = 4 }"),
        ("icn", "param n = 2 * 2  # is 5"),
        ("icn", "place p { devices = 2, loads = [1, 9], require even: imbalance <= 1 }"),
        ("console", "$ icdsl show std.h100.memory\n81 GiB\n"),
        ("sh", "icdsl check absent.icn"),
        ("sh", "icdsl plan YOURS.icn --fast"),
        ("sh", "python benchmarks/absent.py"),
        ("sh", "python benchmarks/nccl.py --fast"),
        ("sh", "icsdl show"),
        ("sh slow", "icdsl plan specs/llama8b.icn --only absent"),
        ("pycon", ">>> 1 + 1\n3\n"),
        ("text", "$ icdsl show"),
        ("indented", "icsdl show"),
    ],
)
def test_a_wrong_example_fails(mark, text, folder):
    with pytest.raises((AssertionError, icdsl.SpecError)):
        Examples().run(mark.split(), text)


def local_links(page):
    """Each link's file and anchor."""
    found = [link for link in map(urlsplit, links(page)) if not link.scheme]
    return [((page.parent / link.path).resolve() if link.path else page, link.fragment) for link in found]


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_the_links_and_paths_of_a_page_exist(page):
    lost = [(file, at) for file, at in local_links(page) if not file.exists() or (at and at not in anchors(file))]
    assert lost + [path for span in spans(page) for path in missing_paths(span)] == []


def test_every_page_is_two_clicks_from_the_readme():
    first = {file for file, _ in local_links(ROOT / "README.md") if file in PAGES}
    second = {file for page in first for file, _ in local_links(page)}
    assert [title(page) for page in PAGES if page not in {ROOT / "README.md", *first, *second}] == []
