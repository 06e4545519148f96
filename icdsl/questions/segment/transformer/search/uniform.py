"""Best-first branch and bound over every split.

Each split passes ever more expensive tests, and leaves at the first that shows it cannot fit or cannot win:

1. memory, and its time on a free network, for the whole table at once;
2. its time with the traffic routed, in waves, the most promising first;
3. its pipeline's own bound, beside quick cuts that give a plan to beat;
4. the MILP, which finds its best cuts; or, where the layers alternate in kind, a beam search.
"""

from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np

from icdsl import milp
from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.base.budget import Budget
from icdsl.cost.training.split import DEFAULTS, DUALPIPE_V, FULL, Split, Splits, decisions, row, take
from icdsl.questions.options import Options
from icdsl.questions.planner import OVERRULE, improves
from icdsl.questions.segment.decisions import FEATURES, Cuts
from icdsl.questions.segment.transformer import estimate
from icdsl.questions.segment.transformer import splits as candidates
from icdsl.questions.segment.transformer.candidate import CutsMilp, PricedPlan
from icdsl.questions.segment.transformer.milp.cuts import LARGEST, OBJECTIVE_UNIT, CutsProgram, priced_plan, runs
from icdsl.questions.segment.transformer.networks import Networks, RoutingInterruptedError
from icdsl.questions.segment.transformer.pipeline import Pipeline, step_time
from icdsl.questions.segment.transformer.problem import Problem
from icdsl.questions.segment.transformer.search.beam import beam_search
from icdsl.spec import Parallel
from icdsl.spec.parallel import RECOMPUTE_OF

#: Rows priced together: enough to hide numpy's overhead, few enough to stay in the processor's cache.
FIRST_WAVE, LARGEST_WAVE = 1024, 16_384
#: A wave is routed whole, whatever work is left. So its rows times the devices are at most this, as it starts.
WAVE_RANKS = 2**24
#: Work, in units of about a fifth of a millisecond.
ROWS_PER_WORK, RANKS_PER_WORK, PIPELINE_WORK, MILP_WORK, NODE_WORK = 40, 100, 2, 100, 5
#: With more runs of like layers than this, a MILP takes seconds, and the beam search takes its place. Its tables grow
#: with the chunks and the square of the layers, so it has a limit too.
MOST_RUNS, MOST_BEAM_LAYERS = 4, 256
#: The states that a beam keeps, on a pipeline's first search and on each later one.
BEAM_WIDTHS = (32, 512, 8192)
#: The work of beams: on the pipelines that may be kept; on the least bounds; and on those past a gap of `WIDE_GAP`.
FIRST_BEAMS_WORK, BEAMS_WORK, WIDE_GAP_WORK, WIDE_GAP, STATES_PER_WORK = 1500, 3000, 30_000, 0.005, 150
#: Layers that alternate in kind make a MILP's root slow, as the square of the shares that they add.
SQUARED_SHARES_PER_WORK = 14
#: Rows of a wave that are still cut when time is up and there is no plan yet.
LATE_ROWS = 8
#: No one MILP may use up the whole budget.
MOST_NODES = 500
#: The variants of one plan, such as its other interleavings, that are kept.
VARIANTS = 32


def _degrees(split: Split[int]) -> tuple[int, ...]:
    return split.tensor, split.pipeline, split.data, split.context, split.expert


@dataclass(frozen=True)
class Subproblem:
    """A pipeline whose best plan is not known yet. `size` is its MILP's, in chunks times runs times options."""

    bound: float
    split: Split[int]
    size: int
    formulate: Callable[[], CutsMilp]
    start: PricedPlan | None
    #: Given if the beam search is to cut it.
    alternating: tuple[Pipeline, estimate.Terms] | None = None
    beams: int = 0


@dataclass
class Search:
    #: Whether it finds the best plan with even cuts on its way.
    finds_even: ClassVar[bool] = True
    #: The size past which a MILP is not written, and the first plan and the bound stand.
    largest: ClassVar[int] = LARGEST

    problem: Problem
    networks: Networks
    budget: Budget
    solver: str = Options.solver
    #: How many plans to keep, no two of the same kind.
    keep: int = 1
    kind: Callable[[Split[int]], object] = _degrees
    #: No slower plan is wanted.
    most: float = np.inf
    #: The best plans, in order; and the best with even cuts, when the cuts are ours to choose.
    best: list[PricedPlan] = field(default_factory=list)
    even: PricedPlan | None = None
    open: list[Subproblem] = field(default_factory=list)
    #: The least bound of all that was left unsettled.
    unsettled: float = np.inf
    #: How many splits there are, and how many reached each test.
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(("splits", "routed", "cut", "milps"), 0))

    @property
    def bound(self) -> float:
        """No plan is faster. Infinite once it is proven that none fits."""
        return min(self.unsettled, *(found.value for found in self.best), *(left.bound for left in self.open), np.inf)

    @property
    def finalists(self) -> list[PricedPlan]:
        """The best plans, and the best with even cuts, which the simulator may yet prefer."""
        return self.best + ([self.even] if self.even and self.even not in self.best else [])

    def screen(self, layouts: Splits) -> None:
        """Tests 1 to 3."""
        self._screen(layouts)
        if self.problem.space.refines_recompute and not self.problem.space.fine_recompute:
            self._refine_recompute()

    def _screen(self, layouts: Splits) -> None:
        self.budget.report("bounding every split")
        space, bounds = self.problem.space, np.zeros(len(layouts.data))
        for rows in _waves(np.arange(len(bounds))):
            if self.budget.interrupted:
                break
            wave = take(layouts, slice(rows[0], rows[-1] + 1))
            self.counts["splits"] += candidates.count(space, wave)
            if not self.budget.stopped:
                bounds[rows] = self._lower_bounds(wave)
        first = min(FIRST_WAVE, max(1, WAVE_RANKS // len(self.networks.ranks.devices)))
        for rows in _waves(np.argsort(bounds, kind="stable"), first):
            rows = rows[bounds[rows] < self._cutoff]
            if not len(rows):
                break
            if self.budget.stopped:
                self.unsettled = min(self.unsettled, bounds[rows[0]])
                break
            self.budget.report(f"routing splits: {self.counts['routed']:,} of at most {self.counts['splits']:,}")
            try:
                with self.networks.until(self.budget):
                    self._route(take(layouts, rows))
            except RoutingInterruptedError:
                self.unsettled = min(self.unsettled, bounds[rows[0]])
                break

    def _refine_recompute(self) -> None:
        """Tests 1 to 3 again for the finalists that recompute everything, with fewer layers or with modules."""
        for split in dict.fromkeys(found.split for found in self.finalists if found.split.recompute == FULL):
            if self.budget.stopped:
                return
            pins = self._pins(split, ("interleave", "recompute", *RECOMPUTE_OF, *FEATURES))
            finer = replace(self, problem=self.problem.with_space(pins=pins, fine_recompute=True), keep=1)
            # It shares the open subproblems and the counts, and looks only for what beats the best.
            finer.best, finer.most = [], self.best[0].value
            finer._screen(candidates.layouts(finer.problem.space))
            self.even, self.unsettled = finer.even, finer.unsettled
            for found in finer.best:
                self.offer(found)

    def settle(self) -> None:
        """Test 4. The MILP also confirms each plan that is kept."""
        self._search_beams()
        waiting, self.open = sorted(self.open, key=lambda left: left.bound), []
        for left in waiting:
            limit = self._to_settle(left.split)
            kept = any(found.split == left.split and found.value <= limit for found in self.best)
            # With no plan yet, even a slow MILP is worth its time.
            if (kept or left.bound < limit * (1 - self.budget.gap)) and not (self._is_slow(left) and self.best):
                self.solve(left)
            else:
                self.unsettled = min(self.unsettled, left.bound)

    def solve(self, left: Subproblem) -> None:
        if self.budget.stopped or left.size > self.largest or self._root_work(left) > self.budget.work:
            self.unsettled = min(self.unsettled, left.bound)
            return
        self.counts["milps"] += 1
        self.budget.report(f"cutting pipelines: MILP {self.counts['milps']}")
        cuts, nodes = left.formulate(), min(MOST_NODES, self.budget.work)
        first, most = left.start, np.inf
        # With `recompute_layers`, a proof that no cuts win is far quicker than finding the best of those that lose.
        limit = self._to_settle(left.split) if left.split.recompute_layers else np.inf
        if isinstance(cuts, CutsProgram) and limit < (first.value if first else np.inf):
            first, most = None, limit
            cuts.cut_off(most)
        # What nodes cost is not linear in their number, so they are charged below.
        with self.budget.share(most=nodes, price=0) as share:
            start = cuts.start(first) if first else ()
            solution = milp.solve(cuts.program, share, solver=self.solver, start=start)
        self.budget.spend(self._root_work(left) + self._node_work(left.size, nodes - share.work))
        if solution.value is not None:
            self.offer(cuts.read(solution))
        self.unsettled = min(self.unsettled, max(left.bound, min(most, solution.bound * OBJECTIVE_UNIT)))

    def offer(self, found: PricedPlan | None) -> None:
        if found and found.value <= self._to_beat(found.split):
            rivals = [other for other in self.best if self.kind(other.split) == self.kind(found.split)]
            if all(found.value < other.value or found.split == other.split for other in rivals):
                ties = (other.method for other in rivals if not improves(found.value, other.value))
                found = replace(found, method=next(ties, found.method))
                self.best = [other for other in self.best if other not in rivals]
                insort(self.best, found, key=lambda other: other.value)
                del self.best[self.keep :]

    def aside(self, problem: Problem, **how: Any) -> list[PricedPlan]:
        """The best plans of another problem on the same devices, by tests 1 to 3 and with work of their own."""
        if self.budget.interrupted:
            return []
        search = type(self)(problem, self.networks, self.budget.afresh(), self.solver, **how)
        search.screen(candidates.layouts(problem.space))
        return search.best

    def variants(self, split: Split[int], free: Sequence[str], most: float, cuts: Cuts = "") -> list[PricedPlan]:
        """The best plans of at `most` so many seconds that differ from this split only in the decisions `free`."""
        if not cuts and all(getattr(split, name) == DEFAULTS.get(name, 1) for name in free):
            return []
        pinned = self.problem.with_space(pins=self._pins(split, free), cuts=cuts or self.problem.space.cuts)
        return self.aside(pinned, keep=VARIANTS, kind=attrgetter(*free), most=most)

    def _pins(self, split: Split[int], free: Sequence[str]) -> Parallel:
        """This split, with the decisions `free` as the job leaves them."""
        space, pins = self.problem.space, decisions(split)
        for name in free:
            pins[name] = tuple(space.values(name)) if name in FEATURES else getattr(space.pins, name, None)
        return Parallel(**pins)

    def _search_beams(self) -> None:
        """Searches each promising pipeline whose layers alternate, and then the one of the least bound ever wider."""
        budget, start = self.budget, self.budget.work
        self.open.sort(key=lambda left: left.bound)
        for index, left in enumerate(self.open):
            if left.alternating and start - budget.work < FIRST_BEAMS_WORK and not budget.stopped:
                self.open[index] = self._beam(left, self._to_beat(left.split))
        tries = len(BEAM_WIDTHS)
        while not budget.stopped:
            best = self.best[0].value if self.best else np.inf
            rows = (at for at, left in enumerate(self.open) if left.alternating and left.beams < tries)
            lowest = min(rows, key=lambda at: self.open[at].bound, default=None)
            if lowest is None or (gap := 1 - self.open[lowest].bound / best) <= budget.gap:
                return
            # The widest beam takes about a second, so it is kept for a wide gap.
            widest = self.open[lowest].beams == len(BEAM_WIDTHS) - 1
            if start - budget.work > (WIDE_GAP_WORK if gap > WIDE_GAP else BEAMS_WORK * (not widest)):
                return
            self.open[lowest] = self._beam(self.open[lowest], best)
            # A bound that even the widest beam leaves open is the answer's. Only better plans are left to find.
            tries -= widest and self.open[lowest].bound < best * (1 - WIDE_GAP) < np.inf

    def _beam(self, left: Subproblem, to_beat: float) -> Subproblem:
        assert left.alternating
        if left.bound < (cutoff := to_beat * (1 - self.budget.gap / 2)):
            self.budget.report("cutting pipelines: beam search")
            cuts, bound, states = beam_search(*left.alternating, cutoff, BEAM_WIDTHS[left.beams])
            self.budget.spend(left.split.chunks + states // STATES_PER_WORK)
            self.offer(priced_plan(*left.alternating, cuts, "search"))
            left = replace(left, bound=max(left.bound, bound))
        return replace(left, beams=left.beams + 1)

    def _to_settle(self, split: Split[int]) -> float:
        """A split's MILP is solved only if its bound is below this. Plans far from the best keep their quick cuts."""
        # One with `recompute_layers` takes seconds, and is worth them only if it may win.
        near = 1 + OVERRULE * (not split.recompute_layers)
        return min(self._to_beat(split), self.best[0].value * near if self.best else np.inf)

    def _is_slow(self, left: Subproblem) -> bool:
        """Whether its layers alternate, and either the beam search cuts it or, as a refinement, it takes seconds."""
        refined = self.problem.space.refines_recompute and bool(left.split.recompute_layers)
        large = left.size > MOST_RUNS * left.split.chunks and self._root_work(left) > BEAMS_WORK
        return bool(left.alternating) or (refined and large)

    def _root_work(self, left: Subproblem) -> int:
        return MILP_WORK + (left.size - left.split.chunks) ** 2 // SQUARED_SHARES_PER_WORK

    def _node_work(self, size: int, nodes: int) -> int:
        return NODE_WORK * nodes

    @property
    def _cutoff(self) -> float:
        return max(self._last_kept, self._even_to_beat)

    @property
    def _even_to_beat(self) -> float:
        if not self.finds_even or self.problem.space.cuts != "best":
            return 0
        return self.even.value if self.even else np.inf

    @property
    def _last_kept(self) -> float:
        return self.best[-1].value if len(self.best) == self.keep else self.most

    def _to_beat(self, split: Split[int]) -> float:
        return next((found.value for found in self.best if self.kind(found.split) == self.kind(split)), self._last_kept)

    def _lower_bounds(self, layouts: Splits) -> Floats:
        problem, bounds = self.problem, np.full(len(layouts.data), np.inf)
        rows = np.flatnonzero(estimate.least_state(problem, layouts) <= problem.memory_limit)
        layouts = take(layouts, rows)
        needs = estimate.footprint(problem, layouts)
        fitting = estimate.may_fit_roughly(problem, _plain(layouts), needs, problem.memory_limit)
        # With no traffic the dispatchers are alike, and overlap only adds launches.
        bounds[rows[fitting]] = estimate.least_free_step(problem, take(layouts, fitting))
        return bounds

    def _route(self, layouts: Splits) -> None:
        problem = self.problem
        fitting = estimate.may_fit(problem, _plain(layouts), estimate.footprint(problem, layouts), problem.memory_limit)
        sources, layouts = candidates.dispatches(problem.space, take(layouts, fitting))
        with self._routing(len(layouts.data)):
            costs = estimate.times(problem, layouts, self.networks.ranks.price)
        promising = estimate.least_step_of_layout(problem, layouts, costs) < self._cutoff
        if candidates.quickest_dispatcher_only(problem.space):
            seconds = (costs.forward + costs.backward) @ problem.counts
            promising &= _least_of_each(2 * sources + layouts.overlap_experts, seconds)
        layouts, costs = take(layouts, promising), costs[promising]
        rows, splits = candidates.interleavings(problem.space, layouts)
        self.counts["routed"] += len(rows)
        needs, steps = estimate.footprint(problem, layouts)[rows], estimate.terms(problem, splits, costs[rows])
        fitting = estimate.may_fit(problem, splits, needs, problem.memory_limit)
        for index in self._promising(np.where(fitting, estimate.least_step(problem, splits, steps), np.inf), splits):
            self._cut(Pipeline(problem, row(splits, index), needs[index]), steps[index])

    @contextmanager
    def _routing(self, rows: int) -> Iterator[None]:
        """Pays for pricing so many rows, and for the routes that they need."""
        routed = self.networks.routed
        yield
        self.budget.spend(rows // ROWS_PER_WORK + (self.networks.routed - routed) // RANKS_PER_WORK)

    def _promising(self, bounds: Floats, splits: Splits) -> Iterator[int]:
        """The rows that may still give a plan to keep, the most promising first."""
        for tried, index in enumerate(np.argsort(bounds, kind="stable").tolist()):
            if bounds[index] >= self._cutoff:
                return
            # The wave is paid for, and its first plan is seldom more than a few rows away.
            if self.budget.stopped and (self.best or (tried >= LATE_ROWS and self.budget.interrupted)):
                self.unsettled = min(self.unsettled, bounds[index])
                return
            if bounds[index] < max(self._to_beat(row(splits, index)), self._even_to_beat):
                yield index

    def _cut(self, pipeline: Pipeline, step: estimate.Terms) -> None:
        self.counts["cut"] += 1
        self.budget.spend(PIPELINE_WORK)
        rule, split = self.problem.space.cuts, pipeline.split
        given = priced_plan(pipeline, step, pipeline.given_cuts("even" if rule == "best" else rule), "search")
        self.offer(given)
        if given and (not self.even or given.value < self.even.value):
            self.even = given
        if rule != "best":
            return
        bound = step_time(step, pipeline.least_peaks(step))
        if bound < max(self._to_beat(split), given.value * estimate.SLACK if given else 0):
            self.offer(quick := priced_plan(pipeline, step, pipeline.quick_cuts(step), "search"))
            start = min(filter(None, (given, quick)), key=lambda found: found.value, default=None)
            count, formulate = len(runs(self.problem.layers)), partial(CutsProgram, pipeline, step)
            # The beam lays like chunks on the stages in turn.
            beam = len(self.problem.layers) <= MOST_BEAM_LAYERS and not split.recompute_layers
            alternating = (pipeline, step) if count > MOST_RUNS and beam and split.schedule != DUALPIPE_V else None
            self.open.append(Subproblem(bound, split, split.chunks * count, formulate, start, alternating))


def _plain(layouts: Splits) -> Splits:
    """Without interleaving, which only adds to the micro-batches in flight. DualPipeV keeps its two chunks."""
    return replace(layouts, interleave=np.where(layouts.schedule == DUALPIPE_V, layouts.interleave, 1))


def _least_of_each(groups: Ints, values: Floats) -> Bools:
    """Whether a row is the first of the least value in its group."""
    order, least = np.lexsort((values, groups)), np.zeros(len(groups), np.bool_)
    least[order] = np.diff(groups[order], prepend=-1) != 0
    return least


def _waves(rows: Ints, first: int = FIRST_WAVE) -> Iterator[Ints]:
    start, size = 0, first
    while start < len(rows):
        yield rows[start : start + size]
        start, size = start + size, min(2 * size, first * LARGEST_WAVE // FIRST_WAVE)
