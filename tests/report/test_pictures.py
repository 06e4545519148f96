import json
import math
import re
from dataclasses import replace

import pytest
from api.small import SMALL
from report.samples import every_kind, sections

import icdsl
from icdsl.answer import Answer, Baseline, Finding, Objective, Result
from icdsl.base.units import BYTES, MONEY_RATE, NUMBER, TIME
from icdsl.questions.segment.details import TimelineBar
from icdsl.report.charts import Axis, Bar, Chart, Plot, Point, Series
from icdsl.report.output.axes import scales
from icdsl.report.output.drawing import draw
from icdsl.report.output.drawing.markup import WIDTH
from icdsl.report.output.pages import page
from icdsl.report.output.text_charts import as_text
from icdsl.report.sections.segment import pipeline_charts
from icdsl.report.sheet import sheet

FILLED = "Nodes filled by job"


def simulated(shape, nodes, nics=1, more=""):
    text = f"""
    node box {{ device = std.h100, devices = 1, nics {{ count = {nics}, bandwidth = 400 Gb/s }} }}
    cluster c {{ nodes s {{ type = box, count = {nodes} }}, fabric {{ shape = {shape} }}, transport = std.ideal }}
    simulate q {{ on = c, flow f {{ from = "s-0", to = "s-{nodes - 1}", size = 1 GB }}, {more} }}"""
    return icdsl.plan(icdsl.loads(text)).answers["q"]


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("split", "On 4 devices in 2 stages, a training step takes"),
        ("incast", "All 2 transfers finish in"),
        ("experts", "busiest of 2 devices carries 8.3 % more than the mean."),
        ("queue", "2 of 3 jobs are admitted, on 12 of 24 devices."),
        ("chat", "on 4 devices serve"),
        ("choice", "The best of 6 designs"),
    ],
)
def test_the_answer_comes_first(name, headline):
    result = Result({name: every_kind().answers[name]})
    assert headline in sheet(name, result.answers[name]).headline
    assert headline in page(result, "t", ".md").split("\n\n")[2]


@pytest.mark.parametrize(
    ("change", "said", "unsaid"),
    [
        ({}, ["(mine), imbalance is 50 % less", "within 20 % of the best", "independent check accepts"], ["not acc"]),
        ({"verified": False, "findings": (Finding("error", "x", "y"),)}, ["not accepted"], ["accepts"]),
        ({"objective": Objective("imbalance", 2, -math.inf, math.nan, "all")}, ["not known"], ["proved"]),
        ({"status": "optimal", "objective": Objective("imbalance", 2, 2, 0, "all")}, ["proved the best"], ["within"]),
    ],
)
def test_the_opening_claims_no_more_than_the_answer_does(change, said, unsaid):
    figures = {"objective": Objective("imbalance", 2, 1.6, 0.2, "all"), "baseline": Baseline("mine", 4)}
    answer = Answer(question="place", status="feasible", verified=True, plan={"layers": []}, **figures)
    text = sheet("q", replace(answer, **change)).assurance
    assert all(each in text for each in said) and not any(each in text for each in unsaid)


def test_loads_are_shown_before_and_after():
    # The first layer has 6 + 1 beside 3 + 2, and no pairing is better.
    heat = sections(every_kind().answers["experts"])["Device load by layer"].chart
    assert [name for name, _ in heat.panels] == ["before: previous", "after: this plan"]
    assert heat.panels[0][1] == [[1.167, 0.833], [1, 1]]
    answer = icdsl.plan(icdsl.loads('place p { loads = [[3, 3, 1, 1]], devices = 2, previous = "trivial" }')).answers
    assert [cells for _, cells in sections(answer["p"])["Device load by layer"].chart.panels] == [
        [[1.5, 0.5]],
        [[1, 1]],
    ]


def test_nodes_show_their_jobs_and_what_is_stranded():
    answer = every_kind().answers["queue"]
    shown = sections(answer)
    boxes = [{kind: amount for kind, amount in own.items() if amount} for _, own in shown[FILLED].chart.boxes]
    assert boxes == [{"(running)": 1, "train": 7}, {"greedy": 5, "(free)": 3}]
    assert "1 node is wholly idle" in shown[FILLED].note
    assert shown["What is stranded"].chart.rows == [("h100, 2 or 3 free", [Bar("with no CPU left", 0, 3)])]
    assert answer.metrics["stranded"] == 3
    assert len(shown["Refused: 1"].table.rows) == 1 and next(iter(shown)) == "Refused: 1"


def test_many_nodes_are_shown_as_groups():
    nodes = [
        {"cluster": "c", "node": f"n-{at}", "type": "h100", "devices": 8, "free": at % 2, "cpus_left": None}
        for at in range(2048)
    ]
    placements = [
        {
            "job": f"j{at % 500}",
            "task": "t",
            "copy": 0,
            "cluster": "c",
            "node": f"n-{at}",
            "devices": list(range(7)),
            "share": 1,
        }
        for at in range(2048)
    ]
    answer = Answer(
        question="allocate", status="feasible", plan={"placements": placements, "refused": []}, details={"nodes": nodes}
    )
    boxes = sections(answer)[FILLED].chart.boxes
    assert len(boxes) < 30 and sum(int(label.split()[0].replace(",", "")) for label, _ in boxes) == 2048
    assert all(sum(contents.values()) == pytest.approx(8) for _, contents in boxes)
    assert len(page(Result({"q": answer}), "t", ".html")) < 100_000


@pytest.mark.parametrize("routing", ["adaptive", "ecmp"])
def test_the_fabric_is_coloured_by_what_each_cable_carried(routing):
    more = 'flow g { from = "s-2", to = "s-1", size = 0.5 GB }'
    answer = simulated(f'"leaf_spine", nodes_per_leaf = 2, routing = "{routing}"', 4, more=more)
    web = sections(answer)["The fabric's utilization"].chart
    used = {(web.vertices[edge.source].name, web.vertices[edge.target].name): edge.value for edge in web.edges}
    assert [used[f"s-{at}", f"leaf-{at // 2}"] for at in range(4)] == pytest.approx([1, 0.5, 0.5, 1])
    uplinks = [value for (first, _), value in used.items() if first == "leaf-0"]
    assert max(uplinks) == answer.details["network"]["utilization"]["leaf-spine"]["peak"]


@pytest.mark.parametrize(
    ("shape", "nodes", "nics"),
    [
        ('"switch"', 3, 1),
        ('"fat_tree"', 1000, 1),
        ('"rail_optimized"', 8, 4),
        ('"bcube"', 256, 2),
        ('"ecube", dimensions = [4, 6], ports = [1, 3]', 24, 4),
        ('"torus", dimensions = [4, 4]', 16, 4),
        ('"torus"', 512, 6),
        ('"dragonfly"', 300, 1),
    ],
)
def test_every_shape_has_a_small_map_that_accounts_for_all_its_parts(shape, nodes, nics):
    answer = simulated(shape, nodes, nics)
    survey, network = answer.details["map"], answer.details["network"]
    assert sum(each["count"] for each in survey["places"]) == nodes + network["fabric"]["switches"]
    assert sum(link[2] for link in survey["links"]) == network["fabric"]["cables"]
    peak = max(tier["peak"] for tier in network["utilization"].values())
    web = sections(answer)["The fabric's utilization"].chart
    assert max(edge.value for edge in web.edges) == pytest.approx(peak, abs=1e-6)
    assert len({vertex[1:3] for vertex in web.vertices}) == len(web.vertices) <= 80
    assert all(0 < vertex.x < 1 and 0 < vertex.y < 1 for vertex in web.vertices)
    assert len(page(Result({"q": answer}), "t", ".html")) < 200_000


def test_a_queue_stands_only_while_two_flows_meet():
    answer = every_kind().answers["incast"]
    queue, transfers = answer.details["queue"], answer.plan["transfers"]
    assert queue["port"] == "leaf-0 -> s-0/nic0"
    (began, _), (ended, left) = queue["steps"][1], queue["steps"][-1]
    assert began == pytest.approx(0.01, rel=0.02) and ended <= 1.02 * transfers["near"]["finish"] and left == 0
    assert max(length for _, length in queue["steps"]) == pytest.approx(answer.metrics["max_queue"])
    assert sections(answer)["The hottest port's queue"].chart.y.limits == [("senders pause", queue["limit"])]
    assert "queue" not in simulated('"switch"', 2).details


def test_many_transfers_are_counted_over_time():
    transfers = {f"f{at}": {"start": at, "finish": at + 10} for at in range(1000)}
    answer = Answer(question="simulate", status="done", plan={"transfers": transfers})
    (series,) = sections(answer)["Transfers under way"].chart.series
    assert max(point.y for point in series.points) == 10 and series.points[-1][:2] == (1009, 0)


def test_a_replayed_step_shows_its_traffic_over_time():
    text = SMALL.read_text() + "simulate again { plan = split }"
    answer = icdsl.plan(icdsl.loads(text), only="again").answers["again"]
    shown = sections(answer)
    bars = dict(shown["Traffic over time"].chart.rows)["pipeline send"]
    assert len(bars) > 1 and 0 < bars[0].start < bars[-1].end < shown["Pipeline"].chart.extent


def test_a_profiled_pipeline_fills_one_stage_in_each_period():
    stages = [{"kind": "accelerator", "operators": [at]} for at in range(2)]
    figures = [{"compute": 2 - idle, "traffic": 0, "idle": idle, "memory": 0} for idle in (0.5, 0)]
    cut = {"from": 0, "to": 1, "tensors": 1, "bytes": 1, "time": 0, "costliest": {"id": 0, "name": "a"}}
    details = {"form": "profiled", "stages": figures, "cuts": [cut], "capacity": 1}
    given = {"plan": {"stages": stages}, "metrics": {"step_time": 2}, "details": details}
    rows = sections(Answer(question="segment", status="optimal", **given))["Pipeline"].chart.rows
    assert [[bar[1:] for bar in bars[:2]] for _, bars in rows] == [[(0, 1.5), (2, 3.5)], [(2, 4), (4, 6)]]


def test_bars_are_drawn_to_scale():
    html = draw(Chart(TIME, [("a", [Bar("x", 1, 2)])], ["x"], [("limit", 4)]), "t")
    start, length = map(float, re.search(r'd="M(\S+) \d+h(\S+)"', html).groups())
    assert (start, length) == pytest.approx((WIDTH / 4, WIDTH / 4), abs=1)
    assert "a, x: 1 s" in html and 'class="limit" x1="100%"' in html


@pytest.mark.parametrize("dimension", [NUMBER, TIME, BYTES, MONEY_RATE])
@pytest.mark.parametrize("values", [[0], [5], [1e-9, 1e12], [-3, 7], [1000, 1000.001], [0.3, 0.31], [math.nan], []])
@pytest.mark.parametrize("options", [{}, {"zero": False}, {"log": True}])
def test_any_values_fit_an_axis_whose_ticks_differ(dimension, values, options):
    axis = Axis("x", dimension, [("limit", math.inf)], **options)
    styles = ("line", "front", "steps", "chosen")
    plot = Plot(axis, axis, [Series(style, [Point(value, value) for value in values], style) for style in styles])
    scale, _ = scales(plot)
    assert all(0 <= scale.at(value) <= 1 for value in values if axis.holds(value))
    labels = [text for text, _ in scale.ticks()]
    assert 0 < len(set(labels)) == len(labels) <= 9
    assert not re.search(r"\b(nan|inf)\b", draw(plot, "t") + "".join(as_text(plot)))


def test_points_that_would_cover_each_other_are_drawn_once():
    points = [Point(at % 100 / 1e4, at // 100 / 1e4) for at in range(10_000)] + [Point(1, 1, "apart")]
    html = draw(Plot(Axis("x"), Axis("y"), [Series("s", points, "dots")]), "t")
    assert html.count("<circle") < 10 and "apart: 1, 1" in html


def test_markdown_has_every_section_and_draws_in_letters():
    markdown = page(every_kind(), "t", ".md")
    for answer in every_kind().answers.values():
        for section in sections(answer).values():
            assert f"### {section.title}" in markdown
            lines = as_text(section.chart) if section.chart else ()
            assert all(f"    {line}\n" in markdown for line in lines if line)
    assert "greedy 5, (free) 3" in markdown and "@ best" in markdown


def test_a_saved_result_of_any_kind_gives_the_same_page():
    saved = Result.from_dict(json.loads(json.dumps(every_kind().to_dict())))
    assert page(saved, "t", ".html") == page(every_kind(), "t", ".html")


def test_a_notebook_gets_the_report_and_a_short_text():
    result = every_kind()
    for shown in (result, result.answers["split"]):
        bundle = shown._repr_mimebundle_(include=None, exclude=None)
        assert bundle["text/html"] == shown._repr_html_() and "a training step takes" in bundle["text/plain"]
        assert bundle["text/html"].startswith('<div class="icdsl">') and "<svg" in bundle["text/html"]
        assert not re.search(r"<(html|head|body|meta)\b| id=", bundle["text/html"])


def test_stranded_slices_are_counted_by_size(tmp_path):
    slices = {"nvidia.com/mig-1g.10gb": "4", "nvidia.com/mig-3g.40gb": "2", "cpu": "64", "memory": "64Gi"}
    status = {"allocatable": slices, "conditions": [{"type": "Ready", "status": "True"}]}
    (tmp_path / "nodes.json").write_text(json.dumps({"kind": "Node", "metadata": {"name": "a"}, "status": status}))
    text = f"""cluster c {{ inventory = "{tmp_path}/nodes.json" }}
    job j {{ tasks t {{ devices = 1, types = ["1g.10gb"] }} }}
    allocate q {{ jobs = [j], on = [c] }}"""
    rows = sections(icdsl.plan(icdsl.loads(text)).answers["q"])["What is stranded"].table.rows
    assert sorted((row[0][-7:], row[3]) for row in rows) == [("1g.10gb", "3"), ("3g.40gb", "2")]


def test_a_study_opens_with_its_best_design_and_its_lead():
    report = sheet("choice", every_kind().answers["choice"])
    assert "800 Gb/s NICs" in report.headline and "Against the runner-up (" in report.margins[1]
    assert [each.title for each in report.sections][:2] == [
        "The best design's fabric",
        "The network's bill of materials",
    ]
    assert report.sections[1].table.rows[0][0] == "in all"


@pytest.mark.parametrize("smaller_is_infeasible", [False, True])
def test_a_study_says_that_the_best_may_lie_beyond_only_what_it_tried(smaller_is_infeasible):
    points = [
        {"params": {"n": n}, "status": "optimal", "verified": True, "rank": n, "metrics": {"step_time": n}}
        for n in (1, 2, 3)
    ]
    points += [{"params": {"n": 0}, "status": "infeasible", "verified": False}] * smaller_is_infeasible
    details = {"asked": "segment", "objectives": [{"metric": "step_time", "sense": "minimize"}]}
    report = sheet("s", Answer(question="study", status="done", plan={"points": points}, details=details))
    assert ("may lie beyond" in " ".join(report.margins)) != smaller_is_infeasible


@pytest.mark.parametrize(("second", "said"), [(1.05, "1 other design lies within"), (1.5, "Its lead is larger than")])
def test_a_study_says_whether_its_lead_is_within_the_error(second, said):
    points = [
        {"params": {"n": rank}, "status": "optimal", "verified": True, "rank": rank, "metrics": {"step_time": time}}
        for rank, time in ((1, 1), (2, second))
    ]
    details = {"asked": "segment", "objectives": [{"metric": "step_time", "sense": "minimize"}]}
    answer = Answer(question="study", status="done", plan={"points": points}, details=details)
    doubts = sheet("s", replace(answer, ranges={"step_time": (0.9, 1.1)})).margins[1]
    assert said in doubts and "about 10 %" in doubts


@pytest.mark.parametrize(("count", "kinds"), [(20, {"forward", "backward"}), (1000, {"steady"})])
def test_passes_too_fine_to_tell_apart_are_drawn_as_steady(count, kinds):
    passes = [TimelineBar(0, ("forward", "backward")[at % 2], at, at + 1) for at in range(count)]
    ((_, bars),) = next(pipeline_charts(passes)).chart.rows
    assert {bar.kind for bar in bars} == kinds
