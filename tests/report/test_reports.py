import json
import re
from dataclasses import replace
from functools import cache
from html.parser import HTMLParser

import pytest
from api.small import SMALL, planned
from report.samples import sections

import icdsl
from icdsl.answer import Baseline, Finding, Objective, Result
from icdsl.base.units import BYTES, TIME, show
from icdsl.report.output.pages import page
from icdsl.report.output.terminal import summary
from icdsl.report.sheet import sheet

HOSTILE = '<b id=mine>"&amp;</title></style> | [a](https://example.org) `<i>` \x1b[2J\n# x'

BUSY = """
node server { device = std.h100, devices = 1, nics { count = 1, bandwidth = 400 Gb/s } }
cluster rack {
  nodes s { type = server, count = 4 }
  fabric { shape = "leaf_spine", nodes_per_leaf = 2, routing = "ecmp" }
  transport extends std.roce { class bulk { weight = 25 % }, class urgent { weight = 75 % } }
}
simulate busy {
  on = rack
  flow near { from = "s-1", to = "s-0", size = 1 GB }
  flow far { from = "s-2", to = "s-0", size = 1 GB, class = "urgent" }
  collective sum { op = "all_reduce", size = 1 MiB, after = "far" }
  fault slow { target = "spine-0", start = 10 ms, end = 20 ms, capacity = 50 % }
  rank_failures = true
}
simulate cut {
  on = rack
  flow lost { from = "s-1", to = "s-0", size = 1 GB }
  fault down { target = "s-1", start = 1 ms }
}
"""


class Page(HTMLParser):
    def __init__(self, result, title="small.icn"):
        super().__init__()
        self.tags, self.attributes, self.pieces = [], [], []
        self.feed(page(result, title, ".html"))
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.pieces.append(data)


@cache
def busy():
    return icdsl.plan(icdsl.loads(BUSY))


def all_forms(result):
    return (
        Page(result).text,
        page(result, "t", ".md").replace("\\", ""),
        " ".join(summary(result, colour=False).split()),
    )


def test_each_form_gives_the_answer_its_gap_its_baseline_and_the_runners_up():
    answer = planned().answers["split"]
    times = answer.metrics["step_time"], answer.objective.bound, answer.baseline.simulated
    reason = answer.details["runners_up"][0]["reason"].partition(":")[0]
    for text in all_forms(planned()):
        for wanted in ("optimal, verified", "pipeline = 2", "even cuts", "pipeline bubble", reason, "holds"):
            assert wanted in text
        assert all(show(time, TIME) in text for time in times)


def test_the_charts_of_a_plan_add_up_to_its_metrics():
    answer = planned().answers["split"]
    shown = sections(answer)
    assert shown["Pipeline"].chart.extent == pytest.approx(answer.metrics["step_time"])
    memory, time = shown["Memory by stage"].chart, shown["Where the time goes"].chart
    assert max(bars[-1].end for _, bars in memory.rows) == pytest.approx(answer.metrics["peak_memory"])
    assert dict(memory.limits)["device"] == 80 * 2**30
    ends = [answer.metrics["step_time"], answer.baseline.simulated]
    assert [bars[-1].end for _, bars in time.rows] == pytest.approx(ends)


def test_every_metric_is_shown_once_and_in_its_unit():
    whole_run = {"checkpoint_interval": 1800, "goodput": 0.9, "training_time": 86400 * 3, "training_cost": 5000}
    split = planned().answers["split"]
    for answer in (busy().answers["busy"], replace(split, metrics=split.metrics | whole_run)):
        made = sheet("q", answer)
        readings = [*made.readings, *(reading for section in made.sections for reading in section.readings)]
        assert sorted(reading.key for reading in readings) == sorted(answer.metrics)
    for text in all_forms(Result({"q": answer})):
        assert all(wanted in text for wanted in ("Reliability", "30 min", "90 %", "3 d", "5,000 USD"))


def test_a_simulation_is_explained():
    answer = busy().answers["busy"]
    shown = sections(answer)
    assert [label for label, _ in shown["Transfers"].chart.rows][-2:] == ["sum", "slow"]
    assert shown["Bottlenecks"].table.rows[0][0] == "leaf-0 -> s-0/nic0"
    assert shown["Collectives"].table.rows[0][:2] == ["sum", "all_reduce"]
    assert shown["Faults"].table.rows == [["slow", "spine-0", "10 ms", "20 ms", "50 %"]]
    assert "cut off" in shown["The worst single failures"].table.rows[0]
    assert {"node-leaf", "leaf-spine"} <= {row[0] for row in shown["Utilization by tier"].table.rows}
    assert show(answer.metrics["max_queue"], BYTES) in shown["Queues, pauses and loss"].table.rows[0]
    assert shown["The network's bill of materials"].table.rows[0][2] == f"{answer.metrics['network_cost']:,.0f} USD"
    html, markdown, _ = all_forms(busy())
    assert all(title in html and f"### {title}" in markdown for title in (*shown, "ECMP", "Traffic classes", "Fabric"))


def test_a_transfer_that_is_cut_off_never_finishes():
    assert sections(busy().answers["cut"])["Transfers"].table.rows == [["lost", "0 s", "never", "-"]]


def test_an_infeasible_answer_gives_the_shortfall_and_the_remedy():
    result = icdsl.plan(icdsl.load(SMALL, {"layers": 900}), only="split")
    for text in all_forms(result):
        assert all(wanted in text for wanted in ("infeasible", "no plan fits in memory", "would make it fit"))


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({"objective": Objective("step_time", 2, 1.5, 0.25, "all"), "stopped": "time"}, ["25 %", "--time-limit"]),
        ({"objective": Objective("step_time", 2, -float("inf"), float("nan"), "all")}, ["no bound was proved"]),
        ({"baseline": Baseline("mine", 9, 4), "metrics": {"step_time": 5}}, ["mine: 4 s simulated", "25 % more"]),
        ({"findings": (Finding("error", "x", "again"),) * 500}, ["490 more"]),
    ],
)
def test_a_weak_answer_says_so(change, wanted):
    for text in all_forms(Result({"q": replace(planned().answers["split"], **change)})):
        assert all(each in text for each in wanted)


def test_a_saved_result_gives_the_same_page():
    for result in (planned(), busy()):
        saved = Result.from_dict(json.loads(json.dumps(result.to_dict())))
        assert page(saved, "t", ".html") == page(result, "t", ".html")


def test_the_page_fetches_nothing():
    made = Page(planned())
    assert "svg" in made.tags and not {"link", "img", "iframe", "object"} & set(made.tags)
    assert all(value.startswith("#") for name, value in made.attributes if name in ("href", "src"))
    assert not re.search(r"url\(|@import", made.text)


def renamed(result, text):
    """The result with this text in place of each name and message that a user can choose."""
    saved, quoted = json.dumps(result.to_dict()), json.dumps(text)[1:-1]
    saved = re.sub(r"\b(near|sum|slow|s-0|n-0|efficient|std\.ideal|urgent)\b", lambda _: quoted, saved)
    answers = Result.from_dict(json.loads(saved)).answers.values()
    extra = {"findings": (Finding("note", text, text),), "assumptions": (text,)}
    return Result({f"{text}{index}": replace(answer, **extra) for index, answer in enumerate(answers)})


@pytest.mark.parametrize("result", [planned, busy])
def test_a_users_text_stays_text(result):
    hostile, tame = renamed(result(), HOSTILE), renamed(result(), "tame")
    made = Page(hostile, HOSTILE)
    assert [tag for tag in made.tags if tag not in ("span", "code")] == [
        tag for tag in Page(tame).tags if tag not in ("span", "code")
    ]
    assert '<b id=mine>"&amp;</title>' in made.text and ("id", "mine") not in made.attributes

    markdown, plain = page(hostile, HOSTILE, ".md"), page(tame, "tame", ".md")
    unescaped = re.sub(r"\\.", "", markdown)
    assert not re.search(r"<|\]\(|://|\x1b", unescaped)
    assert [line.count("|") for line in unescaped.splitlines()] == [line.count("|") for line in plain.splitlines()]

    assert all(line.isprintable() for line in summary(hostile, colour=False).split("\n"))


@pytest.mark.parametrize("columns", [40, 60, 80, 120])
def test_the_summary_fits_the_terminal(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    for result in (planned(), busy()):
        text = summary(result, colour=False)
        assert max(map(len, text.splitlines())) <= columns
        assert re.sub(r"\x1b\[[\d;]*m", "", summary(result, colour=True)) == text


def test_a_page_stays_small_on_a_large_cluster():
    small, stages, passes = planned().answers["split"], 128, 64
    plan = [
        {
            "operators": [f"block{s}.attention", f"block{s}.mlp"],
            "devices": [f"n-{16 * s + d // 8}/{d % 8}" for d in range(128)],
        }
        for s in range(stages)
    ]
    timeline = [
        {"stage": s, "kind": ("forward", "backward")[p % 2], "start": s + p, "finish": s + p + 0.9}
        for s in range(stages)
        for p in range(passes)
    ]
    details = small.details | {"stages": small.details["stages"][:1] * stages, "timeline": timeline}
    large = replace(small, plan=small.plan | {"stages": plan}, details=details)
    transfers = {f"f{index}": {"start": 0, "finish": index} for index in range(16384)}
    result = Result({"large": large, "many": replace(planned().answers["burst"], plan={"transfers": transfers})})
    html = page(result, "t", ".html")
    assert len(html) < 250_000 and "stage 127" in html and "f16383" in html and "16,320 more" in html
    assert len(summary(result, colour=False).splitlines()) < 150


def test_the_split_can_be_pasted_into_a_job():
    answer = planned().answers["split"]
    pinned = re.sub(
        r"parallel \{.*\}", f"parallel {{ {dict(sheet('q', answer).decisions)['Split']} }}", SMALL.read_text()
    )
    assert icdsl.plan(icdsl.loads(pinned), only="split").answers["split"].plan == answer.plan


def test_params_keep_their_units():
    text = "param speed = 400 Gb/s\nparam waits = [1 ms, 2 s]\nparam n = 4\nparam link = std.roce\n"
    spec = icdsl.loads(text + BUSY, {"speed": 25e9})
    result = icdsl.plan(spec, only="cut")
    for each in (result, icdsl.plan(spec, cancel=lambda: True), icdsl.verify(spec, result)):
        said = dict(sheet("cut", Result.from_dict(each.to_dict()).answers["cut"]).decisions)["Params"]
        assert said == "speed = 200 Gb/s, waits = [1 ms, 2 s], n = 4, link = std.roce"


def test_a_node_whose_name_two_clusters_share_is_shown_with_its_cluster():
    spec = icdsl.loads("""
        cluster east { nodes dgx { type = std.dgx_h100, count = 1 } }
        cluster west extends east {}
        job j { tasks w { count = 2, devices = 8 } }
        allocate q { jobs = [j], on = [east, west] }""")
    assert "east:dgx-0/0-7, west:dgx-0/0-7" in summary(icdsl.plan(spec), colour=False)
