"""The search and the MILP against every plan that the checker accepts."""

import math
import random
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from segment.jobs import every_cut, pins, spec

from icdsl import milp
from icdsl.base.budget import Budget
from icdsl.cost.training.split import Split, row, table
from icdsl.questions.segment.transformer import check, estimate, structure
from icdsl.questions.segment.transformer.milp.cuts import OBJECTIVE_UNIT, CutsProgram
from icdsl.questions.segment.transformer.networks import Networks
from icdsl.questions.segment.transformer.pipeline import Pipeline, step_time
from icdsl.questions.segment.transformer.plan import plan_of
from icdsl.questions.segment.transformer.problem import problem_of
from icdsl.questions.segment.transformer.search.uniform import Search
from icdsl.questions.segment.transformer.splits import (
    count,
    dispatches,
    interleavings,
    layouts,
    quickest_dispatcher_only,
)

KINDS = {
    "dense": "",
    "tied": "tied_embeddings = true",
    "windows": "window = 128, full_layers = [1, 3]",
    "experts": "experts = 4, top_k = 2, expert_ffn = 2048, dense_layers = [0, 1]",
}


EVERY_SCHEDULE = 'software extends std.megatron_core { schedules = ["1f1b", "zero_bubble", "dualpipe_v"] }'


def problem(kind, layers, vocab, **more):
    model = f"layers = {layers}, hidden = 1024, ffn = 4096, heads = 4, vocab = {vocab}\n{KINDS[kind]}"
    found = problem_of(spec(model, nodes=2, devices=2, sequence=4096, **more).questions["q"])
    return replace(found, reserve=0), Networks(found.question.on)


def plan(found, split, cuts):
    return plan_of(split, cuts, list(found.operators), found.devices)


def priced(found, networks, split):
    splits = table(split)
    step = estimate.terms(found, splits, estimate.times(found, splits, networks.ranks.price))[0]
    return Pipeline(found, split, estimate.footprint(found, splits)[0]), step


def every_plan(found, networks, split):
    """(time, memory) of each cut of a split."""
    pipeline, step = priced(found, networks, split)
    return [(step_time(step, pipeline.peaks(step, cuts)), pipeline.memory(cuts)) for cuts in every_cut(found, split)]


def listed_splits(found):
    splits = interleavings(found.space, dispatches(found.space, layouts(found.space))[1])[1]
    counted = splits.dispatcher == 0 if quickest_dispatcher_only(found.space) else splits.dispatcher >= 0
    assert count(found.space, layouts(found.space)) == counted.sum()
    return [row(splits, index) for index in range(len(splits.data))]


@pytest.mark.parametrize("kind", ["dense", "windows", "experts"])
@pytest.mark.parametrize("first", [1, 2])
def test_the_bound_counts_the_layers_that_memory_makes_a_stage_recompute(kind, first):
    parallel = pins(pipeline=2, data=2, interleave=2, recompute="full", recompute_layers=first)
    found, networks = problem(kind, 12, 1024, batch=64, parallel=parallel)
    (split, *_) = listed_splits(found)
    pipeline, step = priced(found, networks, split)
    times, memories = np.array(every_plan(found, networks, split)).T
    shares = []
    for limit in np.unique(memories)[::3] * (1 + 1e-9):
        least = replace(pipeline, problem=replace(found, capacity=limit)).least_peaks(step)
        shares.append(step_time(step, least) / times[memories <= limit].min())
    assert max(shares) <= 1 + 1e-9 and (kind != "dense" or shares[0] > 0.99)


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_the_table_holds_each_split_that_the_checker_accepts(kind):
    options = 'recompute = "none", sharding = "zero1", order = "tp-cp-dp-pp", sequence_parallel = [true, false]'
    found, _ = problem(kind, 4, 1024, batch=4, parallel=f"{options}, expert_tensor = 1", job=EVERY_SCHEDULE)
    accepted = set()
    meshes = [each for each in product(*[(1, 2, 4)] * 5) if math.prod(each[:4]) == 4]
    features = list(product(range(3), range(3), range(2))) if kind == "experts" else [(each, 0, 0) for each in range(3)]
    for degrees, interleave, micro_batch, spread, own in product(meshes, range(1, 5), (1, 2, 3, 4), (0, 1), features):
        split = Split(*degrees, 1, interleave, micro_batch, 0, 1, spread, 0, *own)
        if any(structure.degrees(split, found.space.model, 4096, 4)):
            continue
        cuts = next(every_cut(found, split), None) if split.devices == 4 and split.chunks <= 8 else None
        if cuts is not None and not check.structural_errors(found, plan(found, split, cuts)):
            accepted.add(split)
    assert len(accepted) > 20
    assert set(listed_splits(found)) == accepted


@pytest.mark.parametrize(
    ("kind", "asked"),
    [
        *((kind, 'schedule = "1f1b"') for kind in KINDS),
        *product(
            ["tied", "experts"], ['schedule = "zero_bubble"', 'schedule = "dualpipe_v"', "recompute_layers = [1, 2]"]
        ),
    ],
)
def test_the_search_finds_the_best_of_all_plans_at_every_memory_limit(kind, asked):
    parallel = f'context = 1, micro_batch = [1, 2], sharding = "zero1", {asked}'
    parallel += ', recompute = ["none", "selective", "full"]' * ("recompute" not in asked)
    parallel += ', expert_tensor = 1, dispatcher = ["all_to_all", "deepep"]' * (kind == "experts")
    found, networks = problem(kind, 5, 65536, batch=8, parallel=parallel, job=EVERY_SCHEDULE)
    splits = [split for split in listed_splits(found) if split.order == 0 or kind == "dense"]
    if kind != "dense":
        found = found.with_space(pins=replace(found.space.pins, order="tp-cp-dp-pp"))
    times, memories = np.array([each for split in splits for each in every_plan(found, networks, split)]).T
    for limit in (memories.min() * 0.999, *np.quantile(memories, [0, 0.003, 0.02, 0.1, 0.4, 1]) * (1 + 1e-9)):
        search = Search(replace(found, capacity=limit), networks, Budget(gap=0))
        search.screen(layouts(found.space))
        search.settle()
        best = times[memories <= limit].min(initial=np.inf)
        assert search.bound == pytest.approx(best, rel=1e-6)
        assert [each.value for each in search.best] == pytest.approx([best] * bool(best < np.inf), rel=1e-9)


@pytest.mark.parametrize("seed", range(48))
def test_the_milp_alone_finds_the_best_cuts(seed):
    rng = random.Random(seed)
    stages, interleave = rng.choice([(2, 1), (4, 1), (2, 2), (2, 3)])
    recompute = rng.choice([{"recompute": "none"}, {"recompute": "full"}, {"recompute": "full", "recompute_layers": 2}])
    schedule = ["1f1b", "zero_bubble", "dualpipe_v"][seed % 3]
    interleave = 2 if schedule == "dualpipe_v" else interleave
    parallel = pins(pipeline=stages, data=4 // stages, interleave=interleave, schedule=schedule, **recompute)
    kind, layers = list(KINDS)[seed % len(KINDS)], rng.randint(max(5, stages * interleave - 2), 9)
    found, networks = problem(kind, layers, rng.choice([1024, 32768, 200_000]), parallel=parallel, job=EVERY_SCHEDULE)
    (split,) = listed_splits(found)
    times, memories = np.array(every_plan(found, networks, split)).T
    limit = np.quantile(memories, rng.choice([0, 0.1, 1])) * (1 + 1e-6)
    pipeline, step = priced(replace(found, capacity=limit), networks, split)
    program = CutsProgram(pipeline, step)
    solution = milp.solve(program.program, Budget(gap=0))
    cuts, best = np.array(program.read(solution).cuts), times[memories <= limit].min()
    assert solution.value * OBJECTIVE_UNIT == pytest.approx(best, rel=1e-6)
    assert step_time(step, pipeline.peaks(step, cuts)) == pytest.approx(best, rel=1e-6)
    assert step_time(step, pipeline.least_peaks(step)) <= best * (1 + 1e-9)
    # The checker replays the schedule, where the formulation has a closed form.
    checked = max(stage.total for stage in check.memories(found, plan(found, split, cuts)))
    assert checked == pytest.approx(pipeline.memory(cuts)) and checked <= limit
