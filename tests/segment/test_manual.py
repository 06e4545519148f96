"""The examples on the pages about training are valid."""

import re
from pathlib import Path

import pytest

import icdsl
from icdsl.readers.runs import read_runs

ROOT = Path(__file__).parents[2]
PAGES = "\n".join((ROOT / page).read_text("utf-8") for page in ("README.md", "docs/segment.md", "docs/mixed.md"))


@pytest.mark.parametrize("text", re.findall(r"```icn\n(.*?)```", PAGES, re.DOTALL), ids=lambda text: text[:12])
def test_an_example_loads_with_no_warning(text):
    assert icdsl.loads(text).warnings == ()


@pytest.mark.parametrize("path", sorted((ROOT / "specs").glob("*.icn")), ids=lambda path: path.stem)
def test_a_shipped_spec_asks_a_question(path):
    assert icdsl.load(path).questions


def test_the_table_of_runs_is_read(tmp_path):
    (table,) = re.findall(r"```csv\n(.*?)```", (ROOT / "docs/calibrate.md").read_text("utf-8"), re.DOTALL)[:1]
    (tmp_path / "runs.csv").write_text(table)
    assert [run.step_time for run in read_runs(tmp_path / "runs.csv")] == [6.9]
