"""The count of nodes and the batch as decisions, and the explanation of the user's own run."""

import json

import pytest

import icdsl
from icdsl.answer import Result
from icdsl.base.budget import Budget
from icdsl.questions import runner
from icdsl.questions.options import Options
from icdsl.questions.segment.transformer.planner import TransformerPlanner

SITE = """
node box { device = std.h100, devices = 2, scale_up { bandwidth = 100 GB/s }, nics { count = 2, bandwidth = 100 Gb/s } }
cluster lab { nodes s { type = box, count = %d }, transport = std.infiniband }
model net { layers = 6, hidden = 2048, ffn = 8192, heads = 16, vocab = 8192, context = 4096 }
"""
PINS = 'context = 1, interleave = 1, recompute = "none", sharding = "zero1", order = "tp-cp-dp-pp"'


def spec(nodes, batch, asked="", pins=PINS, job=""):
    job = (
        f"job j {{ model = net, sequence = 4096, global_batch = {batch}, tokens = 1e10, parallel {{ {pins} }}, {job} }}"
    )
    return icdsl.loads(f"{SITE % nodes}{job}\nsegment q {{ job = j, on = lab, {asked} }}")


def ask(*args, **kwargs):
    return icdsl.plan(spec(*args, **kwargs), gap=0).answers["q"]


def codes(answer):
    return [each.code for each in answer.findings]


@pytest.fixture(scope="module")
def by_size():
    """The cost model's seconds for the whole run, of each size that has a split on all its devices."""
    found = {(nodes, batch): ask(nodes, batch) for nodes in (1, 2, 3, 4) for batch in (12, 16)}
    return {
        (nodes, batch): answer.objective.value * -(-1e10 // (4096 * batch))
        for (nodes, batch), answer in found.items()
        if answer.metrics["devices"] == 2 * nodes
    }


@pytest.mark.parametrize("slack", [1.05, 1.6, 9])
def test_the_cheapest_size_is_that_of_trying_each(by_size, slack):
    deadline = slack * min(by_size.values())
    costs = {size: size[0] * seconds for size, seconds in by_size.items() if seconds <= deadline}
    answer = ask(4, "[12, 16]", f'minimize = "training_cost", require soon: training_time <= {deadline} s')
    assert answer.status == "optimal" and answer.verified and "idle-devices" not in codes(answer)
    assert ("whole-cluster" in codes(answer)) == (answer.metrics["devices"] < 8)
    assert (answer.metrics["devices"] // 2, answer.plan["global_batch"]) == min(costs, key=costs.get)
    assert answer.facts["global_batch"] == answer.plan["global_batch"] and len(answer.details["sizes"]) >= 3


def test_a_deadline_that_no_size_meets():
    answer = ask(2, 16, 'minimize = "training_cost", require soon: training_time <= 1 min')
    assert answer.status == "infeasible" and codes(answer)[0] == "out-of-reach" and answer.metrics["devices"] == 4


def test_a_sized_plan_verifies_and_keeps_to_the_jobs_batches():
    sized = spec(2, "[12, 16]", 'minimize = "training_cost"')
    saved = json.loads(json.dumps(icdsl.plan(sized).to_dict()))
    assert icdsl.verify(sized, Result.from_dict(saved)).answers["q"].verified
    saved["answers"]["q"]["plan"]["global_batch"] = 24
    assert codes(icdsl.verify(sized, Result.from_dict(saved)).answers["q"]) == ["bad-split"]


def test_batches_alone_are_ranked_by_tokens_a_second():
    answer = ask(2, "[4, 64]")
    assert answer.plan["global_batch"] == 64 and answer.objective.metric == "tokens_per_second"
    assert answer.objective.bound >= answer.objective.value > answer.baseline.value


def test_what_cannot_be_sized():
    with pytest.raises(icdsl.SpecError, match="a MILP of its own"):
        icdsl.formulate(spec(2, "[8, 16]"), "q")
    with pytest.raises(icdsl.SpecError, match="one type of device"):
        spec(2, 16, 'minimize = "training_cost", uniform = false')
    with pytest.raises(icdsl.SpecError, match="at most 16 batches"):
        spec(2, "range(1, 40)")
    with pytest.raises(icdsl.SpecError, match="at its own size"):
        spec(2, "[8, 16]", "baseline { parallel { tensor = 1 }, measured_step_time = 1 s }")


RUN = f"parallel {{ {PINS}, tensor = 2, pipeline = 1, data = 2, micro_batch = %d, sequence_parallel = true }}"


@pytest.mark.parametrize(("factor", "said"), [(1, "is inside"), (2, "is slower than"), (0.5, "is faster than")])
def test_a_measured_step_is_held_against_the_range(factor, said):
    step = ask(2, 16, f"baseline {{ {RUN % 1} }}").baseline.simulated
    (found,) = (
        each
        for each in ask(2, 16, f"baseline {{ {RUN % 1}, measured_step_time = {factor * step} s }}").findings
        if each.code.startswith("measured")
    )
    assert said in found.message and (found.code == "measured-in-range") == (factor == 1)
    assert (found.code == "measured-outside-range") == (found.severity == "warning")


def test_each_single_change_gains_what_it_says():
    answer = ask(2, 16, f"baseline {{ {RUN % 1} }}", pins="")
    steps = {each["edits"]: each["step_time"] for each in answer.details["changes"]}
    assert list(steps.values()) == sorted(steps.values()) and max(steps.values()) < answer.baseline.value
    (wider,) = (edit for edit in steps if edit.startswith("--micro-batch-size"))
    assert ask(2, 16, f"baseline {{ {RUN % int(wider.split()[1])} }}").baseline.value == pytest.approx(steps[wider])


def test_a_run_that_does_not_fit_is_told_why_and_what_would():
    answer = ask(2, 512, f"baseline {{ {RUN % 256} }}", pins="")
    assert "why-out-of-memory" in codes(answer) and "no-single-change" not in codes(answer)
    assert any("--micro-batch-size" in each["edits"] for each in answer.details["changes"])
    assert all(each["peak_memory"] <= answer.details["memory_limit"] for each in answer.details["changes"])


def test_a_run_that_ran_out_though_it_should_fit_is_offered_only_what_frees_memory():
    answer = ask(2, 16, f"baseline {{ {RUN % 8}, measured_memory = 80 GiB }}")
    own = ask(2, 16, pins=(RUN % 8)[len("parallel {") : -1], asked='cuts = "even"').metrics["peak_memory"]
    assert max(each["peak_memory"] for each in answer.details["changes"]) <= 0.9 * own


def test_a_search_that_is_cut_short_keeps_the_baseline():
    question, said = spec(2, 16, f"baseline {{ {RUN % 1} }}").declarations["q"], []
    budget = Budget(report=said.append, cancelled=lambda: said.count("bounding every split") > 1)
    answer = runner.plan(question, TransformerPlanner(question, budget), Options(), budget)
    assert answer.stopped == "cancelled" and answer.objective.value == answer.baseline.value


def test_a_precision_that_the_trainer_has_dropped_is_named():
    asked = spec(2, 16, pins="", job='software = std.torchtitan, precision = "fp8"')
    assert [each.code for each in asked.warnings] == ["unsupported-precision"]
