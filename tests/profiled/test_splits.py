"""Splits of profiled graphs: by hand, against every assignment, and as the search's parts prove them."""

import math
import random

import pytest
from profiled.operator_graphs import ask, drawn, edge, graph, line, load_of, node, optimum, spec_of

import icdsl
from icdsl import milp
from icdsl.base.budget import Budget
from icdsl.questions.segment.profiled import cuts, search
from icdsl.questions.segment.profiled.formulation import BusiestProgram
from icdsl.questions.segment.profiled.groups import groups_of
from icdsl.questions.segment.profiled.mincut import min_cut_bound
from icdsl.questions.segment.profiled.problem import problem_of


def stages(answer):
    return [stage["operators"] for stage in answer.plan["stages"]]


def assert_is_optimum(document, answer, contiguous=True):
    best = optimum(document, contiguous)
    if best == math.inf:
        assert (answer.status, answer.findings[0].code) == ("infeasible", "no-fit")
        return
    assert (answer.status, answer.stopped, answer.verified) == ("optimal", "gap", True)
    assert answer.objective.bound <= best * (1 + 1e-12)
    assert answer.objective.value == pytest.approx(best, rel=1e-4)
    assert answer.objective.value == pytest.approx(load_of(document, answer, contiguous))


def test_the_cut_avoids_the_costly_tensor_and_says_why(tmp_path):
    answer = ask(tmp_path, line([4, 1, 3, 2], [1, 9, 7]))
    assert stages(answer) == [[0], [1, 2, 3]]
    assert answer.metrics == pytest.approx({"step_time": 0.007, "peak_memory": 30})
    assert answer.baseline.value == pytest.approx(0.014)
    assert [[end["id"] for end in each.pop("ends")] for each in answer.details["stages"]] == [[0], [1, 3]]
    assert answer.details["stages"] == [
        pytest.approx({"compute": 0.004, "traffic": 0.001, "idle": 0.002, "memory": 10}),
        pytest.approx({"compute": 0.006, "traffic": 0.001, "idle": 0, "memory": 30}),
    ]
    crossing = {"from": 0, "to": 1, "tensors": 1, "bytes": None, "time": 0.001, "costliest": {"id": 0, "name": None}}
    assert answer.details["cuts"] == [crossing]


def test_a_tensor_is_paid_for_once_by_each_accelerator_and_never_by_a_cpu(tmp_path):
    nodes = [node(0, 1, 2, supportedOnFpga=False), node(1, 3), node(2, 3)]
    answer = ask(tmp_path, graph(nodes, [edge(0, 1, 5), edge(0, 2, 5)], accelerators=1, cpus=1))
    assert [(stage["compute"], stage["traffic"]) for stage in answer.details["stages"]] == [(0.002, 0), (0.006, 0.005)]


def test_without_the_order_one_device_takes_both_ends(tmp_path):
    document = line([3, 6, 3], [0, 0])
    assert ask(tmp_path, document).metrics["step_time"] == pytest.approx(0.009)
    assert sorted(stages(ask(tmp_path, document, "contiguous = false"))) == [[0, 2], [1]]


@pytest.mark.parametrize("fields", ["require small: peak_memory <= 25 B", "memory_reserve = 75 %"])
def test_a_limit_on_memory_binds_the_search(tmp_path, fields):
    answer = ask(tmp_path, line([4, 1, 3, 2], [1, 9, 7]), fields)
    assert (stages(answer), answer.status, answer.verified) == ([[0, 1], [2, 3]], "optimal", True)


def test_a_time_that_means_never_does_not_swamp_the_rest(tmp_path):
    document = line([4, 1, 3, 2], [1, 1e25, 0.5], cpus=1, memory=1e30)
    document["nodes"][0]["cpuLatency"] = 1e29
    assert_is_optimum(document, ask(tmp_path, document))


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("seed", range(40))
def test_matches_brute_force(tmp_path, seed, contiguous):
    document = drawn(seed, 3 + seed % 4)
    assert_is_optimum(document, ask(tmp_path, document, f"contiguous = {str(contiguous).lower()}"), contiguous)


@pytest.mark.parametrize("seed", range(100, 115))
def test_a_graph_with_too_many_cuts_falls_to_the_milp(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(search, "MOST_CUTS", 1)
    document = drawn(seed)
    assert_is_optimum(document, ask(tmp_path, document))


@pytest.mark.parametrize("contiguous", [True, False])
@pytest.mark.parametrize("seed", range(200, 212))
def test_each_milp_alone_agrees_with_brute_force(tmp_path, seed, contiguous):
    document = drawn(seed, 5) | {"maxFPGAs": 2, "maxCPUs": 1}
    spec, best = spec_of(tmp_path, document, f"contiguous = {str(contiguous).lower()}"), optimum(document, contiguous)
    assert_is_optimum(document, icdsl.solve(icdsl.formulate(spec, "q")).answers["q"], contiguous)
    busiest = BusiestProgram(groups_of(problem_of(spec.questions["q"])), 0, best * 1.001)
    assert milp.solve(busiest.program, Budget()).bound * busiest.unit <= best * (1 + 1e-6) + 1e-12


def test_minimum_cuts_see_that_the_cpu_takes_only_one_of_two_costly_operators(tmp_path):
    # An accelerator with either middle operator pays 9 at the least, by taking both. The CPU takes 5 for each.
    document = line([4, 1, 1, 4], [3.5, 50, 3.5], accelerators=4, cpus=1)
    for each in document["nodes"][1:3]:
        each["cpuLatency"] = 5
    answer = ask(tmp_path, document, "contiguous = false")
    assert (answer.objective.bound, answer.details["proof"]) == (pytest.approx(0.009), "minimum cuts")


@pytest.mark.parametrize(("memory", "bound"), [(15, 0.019), (25, 0.011)])
def test_minimum_cuts_keep_apart_what_cannot_share_a_device(tmp_path, memory, bound):
    document = line([1, 1, 1], [9, 9]) | {"maxFPGAs": 3, "maxCPUs": 0, "maxSizePerFPGA": memory}
    groups = groups_of(problem_of(spec_of(tmp_path, document).questions["q"]))
    assert min_cut_bound(groups, 0, 1, Budget()) == pytest.approx(bound)


def test_minimum_cuts_never_pass_brute_force(tmp_path):
    raised = 0
    for seed in range(150):
        document = drawn(seed, 5)
        for each in document["edges"]:
            each["cost"] *= 1 + seed % 5
        if 0 < (best := optimum(document, contiguous=False)) < math.inf:
            groups = groups_of(problem_of(spec_of(tmp_path, document, "contiguous = false").questions["q"]))
            bound = min_cut_bound(groups, 0, 2 * best, Budget())
            assert bound <= best * (1 + 1e-12)
            raised += bound > groups.floor * 1.01
    assert raised > 30


def test_a_caller_adds_constraints_to_the_milp(tmp_path):
    formulation = icdsl.formulate(spec_of(tmp_path, line([4, 1, 3, 2], [1, 9, 7])), "q")
    stage = formulation.decisions["stage"]
    formulation.problem += stage[0] - stage[1] == 0
    assert icdsl.solve(formulation).answers["q"].objective.value == pytest.approx(0.010)
    formulation.problem.setObjective(100 + stage[2] - stage[3])
    answer = icdsl.solve(formulation).answers["q"]
    assert (stages(answer), answer.status) == ([[0, 1, 2], [3]], "feasible")
    formulation.problem += stage[0] >= stage[3] + 1
    assert icdsl.solve(formulation).answers["q"].status == "infeasible"


def fan(width):
    dice = random.Random(0)
    nodes = [node(at, dice.uniform(1, 3)) for at in range(width + 2)]
    edges = [each for at in range(1, width + 1) for each in (edge(0, at, 0.5), edge(at, width + 1, 0.1))]
    return graph(nodes, edges, accelerators=3, cpus=1)


def test_every_cut_is_met_once(tmp_path):
    groups = groups_of(problem_of(spec_of(tmp_path, fan(6)).questions["q"]))
    walk = cuts.everywhere(groups, 100)
    assert len(cuts.cuts_of(groups, walk, 1.0)[0].time) == len(walk) // 2 + 1 == 2**6 + 2
    assert cuts.everywhere(groups, 60) is None


def test_a_wide_graph_gets_the_same_plan_and_a_bound_from_little_work(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "MANY_ORDERS", 10)
    problem = problem_of(spec_of(tmp_path, fan(25)).questions["q"])
    runs = [search.Search(problem, "highs", Budget(work=500)) for _ in range(2)]
    for run in runs:
        run.find()
        run.prove()
    assert runs[0].best.home.tolist() == runs[1].best.home.tolist()
    assert 0.85 * runs[0].best.value < runs[0].bound < runs[0].best.value


def test_cancelling_keeps_the_plan_in_hand(tmp_path):
    messages = []
    answer = ask(tmp_path, fan(25), progress=messages.append, cancel=lambda: "q: searching the cuts" in messages)
    assert (answer.status, answer.stopped, answer.verified) == ("feasible", "cancelled", True)
    assert answer.objective.value == answer.baseline.value
