"""`verify` rejects an inversion of priorities, and no search leaves one."""

import json
import random

import pytest

import icdsl
from icdsl.questions.allocate.search import greedy, lexicographic

PAIR = "job hi { tasks w { devices = 8 }, priority = 9 }\njob lo { tasks w { devices = 8 } }"


def spec(nodes, more="", jobs=PAIR, names="hi, lo", folder="."):
    cluster = f"cluster c {{ nodes n {{ type = std.dgx_h100, count = {nodes} }} }}"
    return icdsl.loads(f"{cluster}\n{jobs}\nallocate q {{ jobs = [{names}], on = [c], {more} }}", folder=folder)


def swapped(asked):
    text = json.dumps(icdsl.plan(asked).to_dict())
    return json.loads(text.replace('"hi"', '"?"').replace('"lo"', '"hi"').replace('"?"', '"lo"'))


def errors(asked, saved):
    return [each.code for each in icdsl.verify(asked, saved).answers["q"].findings if each.severity == "error"]


@pytest.mark.parametrize(
    ("nodes", "more"),
    [
        (1, ""),
        (1, "require some: admitted >= 1"),
        (2, "require few: devices <= 8"),
        (2, "require cheap: cost <= 24 USD/h"),
        (2, 'survive = "node"'),
    ],
)
def test_a_lower_priority_in_a_higher_ones_place_is_rejected(nodes, more):
    asked = spec(nodes, more)
    assert errors(asked, icdsl.plan(asked)) == [] and errors(asked, swapped(asked)) == ["priority-inverted"]


@pytest.mark.parametrize("before", ["hi, lo", "hi", "old"])
def test_a_repair_keeps_its_order(tmp_path, before):
    jobs = f"{PAIR}\njob old {{ tasks w {{ cpus = 1 }} }}"
    (tmp_path / "old.json").write_text(json.dumps(icdsl.plan(spec(2, jobs=jobs, names=before)).to_dict()))
    asked = spec(2, 'previous = "old.json", failed = ["n-1"]', jobs, "hi, lo, old", tmp_path)
    assert errors(asked, icdsl.plan(asked)) == [] and errors(asked, swapped(asked)) == ["priority-inverted"]


def test_a_lower_priority_does_not_take_the_faster_devices(tmp_path):
    (tmp_path / "speeds.csv").write_text("workload,devices,h100,a100_80gb\nnet,8,2,1\n")
    text = f"""
cluster c {{ nodes h {{ type = std.dgx_h100, count = 1 }}, nodes a {{ type = std.dgx_a100, count = 1 }} }}
{PAIR.replace("priority = 9", 'priority = 9, workload = "net"')}
allocate q {{ jobs = [hi, lo], on = [c], speeds = "speeds.csv" }}"""
    asked = icdsl.loads(text, folder=tmp_path)
    assert errors(asked, swapped(asked)) == ["priority-inverted"]


@pytest.mark.parametrize(("nodes", "verified"), [(1, False), (2, True)])
def test_solve_accepts_only_what_verify_does(nodes, verified):
    formulation = icdsl.formulate(asked := spec(nodes), "q")
    formulation.problem += formulation.decisions["admitted"][0] == 0
    result = icdsl.solve(formulation)
    assert result.accepted == icdsl.verify(asked, result).accepted == verified


def test_a_requirement_may_put_a_lower_priority_first():
    asked = spec(1, "require rich: value >= 5", PAIR.replace("lo {", "lo { value = 5,"))
    result = icdsl.plan(asked)
    assert result.answers["q"].plan["refused"][0]["job"] == "hi" and errors(asked, result) == []


def test_a_job_that_is_taken_out_by_hand_displaces_none():
    saved = icdsl.plan(asked := spec(2)).to_dict()
    plan = saved["answers"]["q"]["plan"]
    plan["placements"] = [each for each in plan["placements"] if each["job"] != "hi"]
    plan["refused"] = [{"job": "hi", "code": "", "reason": ""}]
    assert errors(asked, saved) == []


@pytest.mark.parametrize("seed", range(12))
def test_a_search_that_is_cut_short_leaves_no_inversion(seed, tmp_path):
    rng = random.Random(seed)

    def tasks(name):
        size = f"devices = {rng.choice((1, 2, 4, 8))}, cpus = {rng.choice((4, 30, 60))}"
        return f"tasks {name} {{ count = {rng.choice((1, 1, 2))}, {size} }}"

    groups = (", ".join(map(tasks, "ab"[: rng.randint(1, 2)])) for _ in range(12))
    jobs = "\n".join(
        f"job j{at} {{ {own}, priority = {rng.randint(0, 3)}, value = {rng.randint(0, 4)} }}"
        for at, own in enumerate(groups)
    )
    names, repair = ", ".join(f"j{at}" for at in range(12)), 'previous = "old.json", failed = ["n-0"]'
    limits = ("require r: admitted >= 5", "require r: cost <= 70 USD/h", 'prefer = "even"', 'survive = "node"')
    for more in ("", limits[seed % 4], repair, f"{repair}, require r: moved <= 2"):
        asked, polls = spec(5, more, jobs, names, tmp_path), iter(range(rng.choice((2, 5, 20, 60))))
        result = icdsl.plan(asked, cancel=lambda polls=polls: next(polls, None) is None)
        assert not result.accepted or errors(asked, result) == []
        if not more:
            (tmp_path / "old.json").write_text(json.dumps(result.to_dict()))


@pytest.mark.parametrize("first_lost", [1, 2])
def test_priorities_that_give_way_at_the_end_keep_a_tight_bound(monkeypatch, first_lost):
    """Four nodes: one for the highest priority, one for the next, and ten jobs of the lowest for what is left."""
    monkeypatch.setattr(lexicographic, "without_inversions", lambda packing: greedy.above(packing, first_lost))
    ranks = [2, 1, *[0] * 10]
    jobs = "\n".join(
        f"job j{at} {{ tasks w {{ devices = 8 }}, priority = {x}, value = 1 }}" for at, x in enumerate(ranks)
    )
    answer = icdsl.plan(spec(4, jobs=jobs, names=", ".join(f"j{at}" for at in range(12)))).answers["q"]
    assert (answer.objective.value, answer.objective.bound) == pytest.approx((first_lost, 4), rel=1e-4)
