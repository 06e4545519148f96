"""Why nothing fits: by how much, and the smallest changes that would let something fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from icdsl.answer import Finding
from icdsl.base.budget import Budget
from icdsl.base.units import BYTES, TIME, show
from icdsl.cost.kernels import FORMATS
from icdsl.cost.training import memory
from icdsl.cost.training.offload import HOST_RESERVE
from icdsl.cost.training.split import Split, decisions, row, take, to_dict
from icdsl.questions.segment.decisions import DECISIONS, listed, literal
from icdsl.questions.segment.transformer import estimate
from icdsl.questions.segment.transformer.check import memories
from icdsl.questions.segment.transformer.pipeline import Pipeline
from icdsl.questions.segment.transformer.plan import Plan, plan_of
from icdsl.questions.segment.transformer.problem import Problem
from icdsl.questions.segment.transformer.search.uniform import Search
from icdsl.questions.segment.transformer.splits import NoSplit, layouts
from icdsl.spec import Parallel
from icdsl.spec.cluster import MOST_DEVICES
from icdsl.spec.job import Lora
from icdsl.spec.parallel import RECOMPUTE_OF

#: The splits with the least memory on an average stage, of which each is then cut.
TRIED = 32
#: Of the adapters that are offered.
USUAL_RANK = 16


@dataclass(frozen=True)
class Leanest:
    """The plan with the least memory that was found."""

    memory: float
    split: Split[int]
    cuts: tuple[int, ...]
    #: The bytes for each device by which the host is too small, if it is for every split.
    host_excess: float = 0

    def shortfall(self, problem: Problem) -> float:
        """The bytes by which a device is too small, or else its part of the host."""
        return self.memory - problem.memory_limit if self.memory > problem.memory_limit else self.host_excess

    def plan(self, problem: Problem) -> Plan:
        return plan_of(self.split, self.cuts, list(problem.operators), problem.ranks(self.split))


def leanest(problem: Problem) -> Leanest:
    splits = layouts(problem.space)
    # More recompute and fewer sequences in a micro-batch never take more memory.
    lean = (splits.recompute == splits.recompute.max()) & (splits.micro_batch == splits.micro_batch.min())
    splits, excess = take(splits, lean if lean.any() else slice(None)), 0.0
    if offload := problem.training.offload:
        over = np.maximum(0, estimate.host_excess(problem, splits))
        splits, excess = take(splits, over == over.min()), float(over.min())
        problem = replace(problem, training=replace(problem.training, offload=replace(offload, memory=np.inf)))
    needs, in_flight = estimate.footprint(problem, splits), estimate.in_flight(problem, splits, splits.pipeline // 2)
    each = needs.static + needs.held * (in_flight / splits.interleave)[:, None]
    mean = needs.fixed + each @ problem.counts / splits.pipeline
    found, rule = [], problem.space.cuts
    for index in np.argsort(np.maximum(mean, needs.fixed + needs.static.max(axis=1)), kind="stable")[:TRIED].tolist():
        pipeline = Pipeline(problem, row(splits, index), needs[index])
        cuts = pipeline.lean_cuts() if rule == "best" else pipeline.given_cuts(rule)
        found.append(Leanest(pipeline.memory(cuts), pipeline.split, tuple(cuts.tolist()), excess))
    return min(found, key=lambda plan: plan.memory)


def explain(search: Search, lean: Leanest) -> Iterator[Finding]:
    problem, budget = search.problem, search.budget
    limit, capacity = problem.memory_limit, problem.capacity
    if limit == problem.memory_required:
        allowed = f"the {show(limit, BYTES)} that `require` allows"
    else:
        allowed = f"the {show(capacity, BYTES)} that {'it' if len(problem.pools) == 1 else 'the smallest'} has"
        if limit < capacity:
            allowed = f"the {show(limit, BYTES)} that a reserve of {problem.reserve:.0%} leaves of {allowed}"
    short = math.ceil(lean.memory - limit)
    needs = f"the leanest needs {show(lean.memory, BYTES)} on a device, {show(short, BYTES)} ({short} bytes)"
    if short > 0 or not lean.host_excess:
        held = by_kind(problem, lean.plan(problem))
        yield Finding("error", "no-fit", f"no plan fits in memory: {needs} over {allowed}; {held}")
    if lean.host_excess:
        share = f"each device's {show(problem.training.offload.memory, BYTES)} less the reserve of {HOST_RESERVE:.0%}"
        message = (
            f"no plan fits in the host's memory: the leanest offloads {show(lean.host_excess, BYTES)} over {share}"
        )
        yield Finding("error", "no-fit", message)
    if not budget.interrupted:
        yield from _too_large(problem)
    if changes := list(filter(None, _changes(search, lean))):
        which = "changes" if budget.interrupted else "the smallest changes"
        yield Finding("note", "would-fit", f"{which} that would make it fit: " + "; or ".join(changes))
    elif (last := _last_resort(problem, lean, budget)) and not budget.interrupted:
        yield Finding("note", "would-fit", f"no one change that was tried makes it fit; {last}")


def by_kind(problem: Problem, plan: Plan) -> str:
    stages = memories(problem, plan)
    fullest = max(stages, key=lambda stage: stage.total)
    kinds = ", ".join(f"{show(size, BYTES)} of {kind}" for kind, size in vars(fullest).items() if size)
    return f"stage {stages.index(fullest)} holds {kinds}" if len(stages) > 1 else f"it holds {kinds}"


def _too_large(problem: Problem) -> Iterator[Finding]:
    """The first operator that fits no device even alone, under any split."""
    splits, training = layouts(problem.space), problem.training
    most, seen = max(problem.on(pool).memory_limit for pool in problem.pools), set()
    for name, operator in problem.operators.items():
        if operator not in seen:
            seen.add(operator)
            state = memory.state(operator, splits, training)
            passing = memory.kept(operator, splits, training) + memory.transient(operator, splits, training)
            need = training.software.workspace + (state.total + passing).min()
            if training.software.workspace < most < need:
                message = f"{name} fits no device: alone it needs {show(need, BYTES)}, of at most {show(most, BYTES)}"
                yield Finding("error", "operator-no-fit", message)
                return


def _changes(search: Search, lean: Leanest) -> Iterator[str]:
    """Each was tried and gives a plan that fits. An empty one stands for a change that did not help."""
    problem, budget = search.problem, search.budget
    space, device_limit = problem.space, problem.capacity * (1 - problem.reserve)
    if lean.memory <= min(problem.capacity, problem.memory_required) and not lean.host_excess:
        reserve = math.floor(1000 * (1 - lean.memory / problem.capacity)) / 10
        yield f"set `memory_reserve = {reserve:g} %`, at the risk of running out"
    if lean.memory <= device_limit and not lean.host_excess:
        yield f"require a `peak_memory` of no less than {math.ceil(lean.memory)} B"
    if space.cuts != "best" and _fit(problem, budget, cuts="best"):
        yield 'set `cuts = "best"`'
    pins = space.pins or Parallel()
    repinned = (_repinned(search, decision) for decision in DECISIONS if listed(pins, decision))
    yield from dict.fromkeys(change for _, change in sorted(filter(None, (*repinned, _recomputing(search)))))
    yield _more_nodes(problem, budget, replace(pins, data=None))
    shorter = (space.sequence >> halvings for halvings in range(1, 6) if space.sequence % 2**halvings == 0)
    yield next((f"set `sequence = {length}`" for length in shorter if _fit(problem, budget, sequence=length)), "")
    yield _offloading(problem, budget)
    yield _adapters(problem, budget)


def _offloading(problem: Problem, budget: Budget) -> str:
    """The first that fits of: the optimizer, the activations, both; and then of ever fewer layers' activations."""
    job, both = problem.question.trained, ("optimizer", "activations")
    for offload in (both[:1], both[1:], both, ()):
        if offload != job.offload and _fit(problem.with_job(offload=offload, offload_layers=None), budget):
            return f"set `offload = {literal(offload)}`"
    for layers in (problem.space.model.layers * share // 4 for share in (3, 2, 1) if "activations" in job.offload):
        if layers and _fit(problem.with_job(offload_layers=layers), budget):
            return f"set `offload_layers = {layers}`"
    return ""


def _adapters(problem: Problem, budget: Budget) -> str:
    job = problem.question.trained
    lora, added = job.lora or Lora(rank=USUAL_RANK), f"to fine-tune, add `lora {{ rank = {USUAL_RANK}"
    if not job.lora and _fit(problem.with_job(lora=lora, frozen=()), budget):
        return added + " }`" + " in place of `frozen`" * bool(job.frozen)
    if lora.base_precision != "nf4" and job.precision not in FORMATS and not job.frozen:
        narrow = 'base_precision = "nf4"'
        if _fit(problem.with_job(lora=replace(lora, base_precision="nf4")), budget):
            return f"set `{narrow}` in `lora`" if job.lora else f"{added}, {narrow} }}`"
    return ""


def _repinned(search: Search, decision: str) -> tuple[float, str] | None:
    """The step under the fastest value of a pinned decision that fits, and that change.

    A degree that takes more devices for each replica leaves fewer replicas, so `data` may follow it.
    """
    problem, pins = search.problem, search.problem.space.pins
    assert pins
    follows = decision in ("tensor", "pipeline", "context") and listed(pins, "data")
    for names in ([decision], *[[decision, "data"]] * bool(follows)):
        # What refines one kind of recompute cannot outlast it.
        freed = replace(pins, **dict.fromkeys([*names, *RECOMPUTE_OF] if decision == "recompute" else names))  # type: ignore[arg-type]
        if lean := _fit(problem, search.budget, pins=freed):
            fastest = search.aside(problem.with_space(pins=freed))
            split, step = (fastest[0].split, fastest[0].value) if fastest else (lean.split, math.inf)
            values = decisions(split)
            settings = " and ".join(f"`{name} = {literal(values[name])}`" for name in names if name in values)
            if decision == "recompute" and values[decision] == "selective" and split.recomputes("mla_up_proj"):
                settings += f" and `recompute_modules = {literal(values['recompute_modules'])}`"
            change = f"set {settings}" if settings and decision not in RECOMPUTE_OF else f"leave out `{decision}`"
            return step, change + (f" (a step of {show(step, TIME)})" if fastest else "")
    return None


def _recomputing(search: Search) -> tuple[float, str] | None:
    """The same for the fastest choice of modules or of layers to recompute, unless that is the usual one."""
    space = search.problem.space
    if not space.recomputes_in_part:
        return None
    freed = replace(space.pins or Parallel(), recompute=None, recompute_modules=None, recompute_layers=None)
    try:
        fastest = search.aside(search.problem.with_space(pins=freed, fine_recompute=True))
    except NoSplit:
        return None
    values = to_dict(fastest[0].split) if fastest else {}
    if values.keys().isdisjoint(RECOMPUTE_OF):
        return None
    settings = (f"`{name} = {literal(values[name])}`" for name in ("recompute", *RECOMPUTE_OF) if name in values)
    return fastest[0].value, f"set {' and '.join(settings)} (a step of {show(fastest[0].value, TIME)})"


def _last_resort(problem: Problem, lean: Leanest, budget: Budget) -> str:
    freed = problem.with_space(pins=None, cuts="best")
    if _fit(freed, budget):
        return "leave all of `parallel` and `cuts` open"
    if nodes := _more_nodes(freed, budget, Parallel()):
        return f"leave all of `parallel` and `cuts` open, and {nodes}"
    if lean.host_excess:
        return "it takes nodes with more `memory`"
    return f"it takes devices with {show(lean.memory / (1 - problem.reserve), BYTES)} of memory"


def _more_nodes(problem: Problem, budget: Budget, pins: Parallel) -> str:
    """Doubles the nodes until a plan fits, then bisects."""
    if problem.question.trained.within == "node":
        return ""
    each = next(node.device_count for _, node in problem.question.cluster.hosts() if node.device_count)
    low = high = nodes = problem.space.devices // each

    def fit(count: int) -> Leanest | None:
        return _fit(problem, budget, devices=count * each, pins=pins)

    while not fit(high := 2 * high):
        if 2 * high * each > min(MOST_DEVICES, 1024 * problem.space.devices):
            return ""
        low = high
    while high - low > 1 and not budget.interrupted:
        middle = (low + high) // 2
        low, high = (low, middle) if fit(middle) else (middle, high)
    freed = ", with `data` left open" * bool(listed(problem.space.pins, "data"))
    within = problem.question.trained.within
    together = f", all within one {within}" * (within in ("leaf", "pod"))
    return f"use {high:,} nodes ({high * each:,} devices) in place of {nodes:,}{freed}{together}"


def _fit(problem: Problem, budget: Budget, **changes: object) -> Leanest | None:
    if budget.interrupted:
        return None
    try:
        lean = leanest(problem.with_space(**changes))
    except NoSplit:
        return None
    return lean if lean.memory <= problem.memory_limit and not lean.host_excess else None
