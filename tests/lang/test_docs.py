"""The pages about the language say what it does."""

import re
import runpy

import pytest
from lang.codes import ROOT

import icdsl
from icdsl.base import units
from icdsl.base.render import render

DOCS = ROOT / "docs"
GUIDE = (DOCS / "language.md").read_text("utf-8")
EXAMPLES = re.findall(r"^```icn ?(.*)\n((?s:.*?))```", GUIDE + (DOCS / "models.md").read_text("utf-8"), re.MULTILINE)


def cells(heading, column):
    rows = re.search(rf"# {heading}\n(?s:.*?)\| --- .*\n((?:\|.*\n)+)", GUIDE)[1]
    return [row.split("|")[column + 1].strip() for row in rows.splitlines()]


@pytest.mark.parametrize("text", [text for _, text in EXAMPLES], ids=lambda text: text.split("\n")[0][:30])
def test_an_example_is_valid_and_its_params_are_what_it_says(text, tmp_path):
    for name, other in EXAMPLES:
        if name:
            (tmp_path / name).write_text(other, "utf-8")
    (tmp_path / "config.json").write_text((ROOT / "tests" / "models" / "families.jsonl").read_text().split("\n")[0])
    spec = icdsl.loads(text, folder=tmp_path)
    assert spec.warnings == ()
    for name, value in re.findall(r"param (\w+) = .*# is (.*)", text):
        assert spec.params[name] == icdsl.loads(f"param x = {value}").params["x"]


def test_each_row_of_units_has_one_dimension_of_its_own():
    rows = [re.findall("`(.*?)`", cell) for cell in cells("Quantities", 1)]
    dimensions = [{units.measure(f"1 {unit}")[1] for unit in row if "USD/" not in unit} for row in rows]
    assert [len(each) for each in dimensions] == [1] * len(set.union(*dimensions))


def test_the_diagnostic_on_the_page_of_errors_is_real(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "site.icn").write_text("node box {\n  cpus = 4\n  nics { count = 8, bandwith = 400 Gb/s }\n}\n")
    with pytest.raises(icdsl.SpecError) as caught:
        icdsl.load("site.icn")
    assert f"```text\n{render(caught.value.diagnostics, colour=False)}\n```" in (DOCS / "errors.md").read_text("utf-8")


def test_the_reference_is_current():
    page = runpy.run_path(str(DOCS / "reference.py"))["page"]()
    assert (DOCS / "reference.md").read_text("utf-8") == page, "run `python docs/reference.py`"
