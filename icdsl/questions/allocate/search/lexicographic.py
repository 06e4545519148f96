"""Lexicographic optimization: greedy plans, then for each goal a bound and the methods to reach it, then tie-breaks."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.base.budget import Budget
from icdsl.milp.program import WRITING_TIME
from icdsl.questions.allocate.search.greedy import above, fill, in_queue_order, ordered
from icdsl.questions.allocate.search.local_search import LocalSearch
from icdsl.questions.allocate.search.preemption import without_inversions
from icdsl.questions.allocate.state.free_capacity import FreeCapacity, Policy, max_capacity
from icdsl.questions.allocate.state.job_classes import JobClass, JobClasses
from icdsl.questions.allocate.state.packing import ROUNDING, Allocation, Packing, compare

if TYPE_CHECKING:
    from icdsl.questions.allocate.milp.direct import DirectMilp
    from icdsl.questions.allocate.milp.relaxation import Relaxation

#: The direct MILP comes first up to this many variables, and last up to that many.
TINY, SMALL = 150, 1500
#: The relaxation is solved as a MILP if it has at most this many variables, and the gap is wider than that.
_POOLED, _WIDE = 12_000, 0.003
#: Steps of the local search that may gain nothing before it ends, for each job and at most.
_PATIENCE, _MOST_PATIENCE = 20, 1500
#: No goal is begun with less work than this, and what setting up a master program costs.
_LEAST_WORK, _SETUP = 1000, 500
#: With more goals than this, a short local search comes before each column generation.
_FEW_GOALS = 8
#: From so many nodes on, the LP is rounded if there are domains, or so many zones of one level.
_LARGE, _MOST_ZONES = 1000, 256
#: With so many jobs and one goal, best fit is tried last, and only if column generation leaves a gap.
_LONG_QUEUE = 20_000
#: On large problems, a step of the local search takes so many times as long as its work says.
_STEP_PRICE = 3
_ROUNDED = "rounding the linear program"
#: Values are taken for whole multiples of a unit if that is at least this.
_FINEST = 1e-6


class LexicographicSearch:
    """`bounds` holds for each goal over the plans that reach `best`'s figure in every earlier one."""

    def __init__(self, classes: JobClasses, budget: Budget, solver: str) -> None:
        self.classes, self._budget, self._solver = classes, budget, solver
        self._empty, self._available = Packing(classes), max_capacity(classes)
        self.baseline = self.best = in_queue_order(classes, "first")
        self.method = "first fit"
        self._trivial_bounds, self._units = trivial_bounds(self._empty, self._available)
        self.bounds = self._trivial_bounds.copy()
        self._ordered = ordered(classes, "dense")
        self._policy: Policy = "cheapest" if classes.most_cost < math.inf else "packed"
        self._prefer = cast(Policy, classes.problem.question.prefer)
        #: The level of each finished goal, and how many of those the relaxation has as constraints.
        self._levels: list[float] = []
        self._required = 0
        #: A goal, such as the first that the work did not reach, and a bound on all the value from there on.
        self.rest: tuple[int, float] | None = None

    def run(self) -> None:
        budget = self._budget
        budget.report("placing greedily")
        federation = self.classes.domains.active and self.classes.hardware.count >= _LARGE
        orders = [self._ordered] if federation else [self._ordered, ordered(self.classes, "large")]
        greedy = [(order, policy) for policy in dict.fromkeys((self._prefer, self._policy)) for order in orders]
        is_long = len(self.classes.index_of) >= _LONG_QUEUE and len(self.bounds) == 1
        deferred = greedy if is_long and self._has_gap and not self._rounds_lp else []
        self._fill([] if deferred else greedy)
        if self._has_gap and not (budget.stopped or self.classes.floors) and self._rounds_lp:
            with budget.share(0.6) as part:
                self._dive(0, 0, part)
        with budget.share(0.9) as part:
            skipped = self._optimize_all(part)
        self._fill(deferred if self._has_gap else [])
        if skipped is not None and not budget.stopped:
            self._require_goals(skipped)
            later = [goal for goal in self.classes.value_goals if goal >= skipped]
            self.rest = skipped, self._relaxation.bound(later, budget)
        elif not budget.stopped and sum(map(self._is_wide, self.classes.value_goals)) > 1 and self._rounds_lp:
            # Each priority's bound counts what the one before it left unused, and one bound on all does not.
            self._require_goals(len(self.bounds) - 1)
            with budget.share(0.7) as part:
                self.rest = 0, self._relaxation.bound(self.classes.value_goals, part)
        if not budget.stopped:
            self._break_ties()
        if len(self.classes.priorities) > 1:
            self.best = without_inversions(self.best)
        # A goal that has since given way to an earlier one no longer bounds those after it.
        for goal, level in enumerate(self._levels[:-1]):
            if self._reached(goal) < level * (1 - ROUNDING):
                self._bound_again(goal + 1, budget.afresh())
                break

    def _bound_again(self, first: int, budget: Budget) -> None:
        """The goals from this one on, and all the value, given what the plan now has of each goal but the last."""
        from icdsl.questions.allocate.milp.relaxation import Relaxation

        self.bounds[first:], self.rest = self._trivial_bounds[first:], None
        if budget.stopped:
            return
        relaxation, goals = Relaxation(self._empty, self._available), range(len(self.bounds))
        levels = np.array([*map(self._reached, goals[:-1]), 0])
        for goal, bound in enumerate(relaxation.bounds(list(goals[first:]), levels, budget)):
            self._tighten(goal, bound)
        if not budget.stopped:
            self.rest = 0, relaxation.bound(self.classes.value_goals, budget)

    def _fill(self, tries: Iterable[tuple[list[JobClass], Policy]]) -> None:
        for job_classes, policy in tries:
            if not self._budget.stopped:
                self.offer(fill(self._empty.copy(), job_classes, policy), "best fit")

    @property
    def _has_gap(self) -> bool:
        return any(map(self.is_open, range(len(self.bounds))))

    def _optimize_all(self, budget: Budget) -> int | None:
        """Returns the first of the goals that the work did not reach."""
        skipped = []
        for goal in range(len(self.bounds)):
            if self.is_open(goal) and budget.work < _LEAST_WORK:
                skipped.append(goal)
            elif self.is_open(goal) and not budget.stopped:
                later = sum(map(self.is_open, range(goal + 1, min(goal + 3, len(self.bounds)))))
                with budget.share(1 / (1 + later / 2)) as part:
                    self._optimize(goal, part)
            self._levels.append(self._reached(goal))
        return skipped[0] if skipped else None

    def _reached(self, goal: int) -> float:
        return float(min(self.best.gains[goal], self.classes.caps[goal]))

    def _target(self, goal: int) -> float:
        """A `require` is met exactly, and a priority within the gap."""
        return float(self.bounds[goal] * (1 - ROUNDING - self._budget.gap * (goal >= len(self.classes.floors))))

    def is_open(self, goal: int) -> bool:
        return self._reached(goal) < self._target(goal)

    def offer(self, packing: Packing, method: str) -> None:
        if packing.beats(self.best):
            if packing.improves_on(self.best):
                self.method = method
            self.best = packing

    def _tighten(self, goal: int, bound: float) -> None:
        self.bounds[goal] = min(self.bounds[goal], rounded_down(bound, self._units[goal]))

    def _optimize(self, goal: int, budget: Budget) -> None:
        heuristics = [self._bound, self._short_search, self._round_lp, self._generate, self._local_search]
        steps = heuristics if self._size > TINY else []
        steps += [self._solve, self._local_search] if self._size <= SMALL else [self._bound_whole]
        for step in steps:
            if self.is_open(goal) and not budget.stopped:
                step(goal, budget)

    @cached_property
    def _size(self) -> int:
        from icdsl.questions.allocate.milp.direct import size_of

        return size_of(self._available, SMALL)

    @cached_property
    def _relaxation(self) -> "Relaxation":
        from icdsl.questions.allocate.milp.relaxation import Relaxation

        return Relaxation(self._empty, self._available)

    @cached_property
    def _direct(self) -> "DirectMilp":
        from icdsl.questions.allocate.milp.direct import DirectMilp

        return DirectMilp(self._empty, self._available)

    def _require_goals(self, goal: int) -> None:
        """Constrain the relaxation to the levels of the goals before this one."""
        for earlier in range(self._required, goal):
            if self._levels[earlier] > 0:
                self._relaxation.require_goal(earlier, self._levels[earlier])
        self._required = goal

    def _bound(self, goal: int, budget: Budget) -> None:
        budget.report("bounding")
        self._require_goals(goal)
        with budget.share(0.9 if self._rounds_lp else 0.4) as part:
            self._tighten(goal, self._relaxation.bound([goal], part))

    def _bound_whole(self, goal: int, budget: Budget) -> None:
        size = self._relaxation.size
        if self._is_wide(goal) and size <= min(_POOLED, budget.work) and budget.has_time(size * WRITING_TIME):
            budget.report("tightening the bound")
            budget.spend(size)
            with budget.share(0.5, price=10 + size // 4) as part:
                self._tighten(goal, self._relaxation.whole_bound(goal, part, self._solver))

    def _round_lp(self, goal: int, budget: Budget) -> None:
        """Around the higher priorities as they are, if placing all anew lost some of their value.

        Under a `require ... >=`, which any priority may serve, nothing is kept.
        """
        lost = goal and not self.method.startswith(_ROUNDED)
        if self._rounds_lp and self._is_wide(goal) and (lost or self.classes.floors):
            with budget.share(0.6) as part:
                self._dive(0 if self.classes.floors else goal, goal, part)

    def _dive(self, kept: int, goal: int, budget: Budget) -> None:
        """For this goal and all later ones, with the jobs of the goals before `kept` left in place."""
        from icdsl.questions.allocate.search.dive import dive

        budget.report("rounding the LP relaxation")
        classes, base, goals = self.classes, above(self.best, kept), range(goal, len(self.bounds))
        job_classes = [at for at in range(classes.queued) if classes.all[at].goal >= kept]
        first = None if kept or classes.movables else self._relaxation.solve(goals, budget)
        dive(base, goals, job_classes, self._policy, budget, first)
        self.offer(self._complete(base, {}, budget), _ROUNDED)

    @cached_property
    def _rounds_lp(self) -> bool:
        large = self.classes.hardware.count >= _LARGE and self._size > SMALL
        return large and (self.classes.domains.active or self._too_diverse)

    @cached_property
    def _too_diverse(self) -> bool:
        """Whether there are too many zones or items for column generation."""
        zones = self.classes.hardware.zones
        most = max(zones[level].max() for level in {gang.level for gang in self.classes.gangs})
        return bool(most >= _MOST_ZONES) or not self._relaxation.zoned

    def _is_wide(self, goal: int) -> bool:
        return bool(self._reached(goal) < self.bounds[goal] * (1 - _WIDE))

    def _generate(self, goal: int, budget: Budget) -> None:
        """With the higher priorities placed anew; and if that loses any of their value, around them as they are."""
        from icdsl.questions.allocate.search.column_generation import MasterProblem

        if self._rounds_lp and (self._too_diverse or not self._is_wide(goal)):
            return
        budget.report("generating columns")
        classes, floors = self.classes, len(self.classes.floors)
        # Under a `require ... >=`, which any priority may serve, nothing is kept.
        for kept in (0,) if floors else dict.fromkeys((0, goal)):
            if budget.stopped:
                return
            budget.spend(_SETUP)
            job_classes = [at for at in range(classes.queued) if floors or kept <= classes.all[at].goal <= goal]
            # A column is one node's, and cannot see that replicas lie apart. They stay where they are.
            spread = {at for at in job_classes if classes.is_spread(classes.all[at])}
            base, job_classes = above(self.best, kept, spread), [at for at in job_classes if at not in spread]
            levels = {} if kept else {at: level - base.gains[at] for at, level in enumerate(self._levels)}
            with budget.share(0.8 if kept == goal else 0.5) as part:
                master = MasterProblem(base, job_classes, goal, levels)
                proposed = master.plan(self.bounds[goal] - base.gains[goal], part, self._solver)
            packing = self._complete(base, proposed, budget)
            self.offer(packing, "column generation")
            if compare(packing.score()[:goal], self.best.score()[:goal]) >= 0:
                return

    def _complete(self, base: Packing, proposed: Mapping[int, Allocation], budget: Budget) -> Packing:
        """Under a `require ... >=`, a proposal may rightly leave out a higher priority, so it goes in first."""
        budget.spend(len(self.classes.index_of) // 20)
        adopt(base, {job: held for job, held in proposed.items() if self.classes.floors or job in base.origins})
        fill(base, self._ordered, self._policy, proposed).spend(budget)
        return base

    def _short_search(self, goal: int, budget: Budget) -> None:
        """Among many priorities, a few steps often find capacity for the one job that is missing."""
        if len(self.bounds) > _FEW_GOALS:
            self._local_search(goal, budget, _PATIENCE)

    def _local_search(self, goal: int, budget: Budget, patience: int | None = None) -> None:
        """On a large problem, a narrow gap is pursued only where lower priorities can give way, and among them."""
        narrow = self._rounds_lp and not (self._is_wide(goal) or self.classes.floors)
        if narrow and goal == len(self.bounds) - 1:
            return
        budget.report("searching locally")
        packing = self.best.copy() if self.classes.floors or narrow else above(self.best, goal + 1)
        share, price = (0.3, _STEP_PRICE) if self._rounds_lp else (0.5 if self._size <= SMALL else 1, 1)
        with budget.share(share, price=price) as part:
            LocalSearch(packing, self._available, part).improve(goal, self._target(goal), patience or self._patience)
        self.offer(self._complete(packing, {}, budget), f"{self.method.removesuffix(' and repair')} and repair")

    @property
    def _patience(self) -> int:
        return min(_MOST_PATIENCE, _PATIENCE * len(self.classes.index_of))

    def _solve(self, goal: int, budget: Budget) -> None:
        if budget.has_time(self._size * WRITING_TIME):
            budget.report("solving the MILP")
            self._tighten(goal, self._maximize(self._direct.admission.goals[goal], budget, 0.9))

    def _maximize(self, terms: Mapping[int, float], budget: Budget, share: float) -> float:
        """Offer the direct MILP's plan, under the levels of the finished goals, and return its bound."""
        direct = self._direct
        for goal in range(len(self._levels)):
            direct.require_goal(goal, self._reached(goal))
        budget.spend(len(direct.variables))
        with budget.share(share, price=10 + len(direct.variables) // 4) as part:
            solution, bound = direct.maximize(terms, part, self._solver, self.best)
        if solution.value is None:
            return math.inf
        self.offer(self._complete(self._empty.copy(), direct.read(solution), budget), "direct MILP")
        return bound

    def _break_ties(self) -> None:
        """The fewest moves, the most preferences met, the fewest jobs across domains or from home, the least waste."""
        budget, last = self._budget, len(self.bounds) - 1
        budget.report("choosing among equal plans")
        packing = self.best.copy()
        preferences = any(mode.optional for cls in self._ordered for mode in cls.modes)
        with budget.share(0.3) as part:
            local = LocalSearch(packing, self._available, part)
            local.undo_moves()
            if self.classes.domains.active and self.classes.domains.prefers_home:
                local.swap_home()
            if self.classes.domains.active:
                local.localize(self._prefer)
            local.consolidate(self._prefer)
            if preferences:
                local.improve(last, math.inf, self._patience // 4)
        self.offer(self._complete(packing, {}, budget), self.method)
        tied = self.best.moved or preferences or self.best.waste() or self.best.usage.away
        if not tied or self.classes.hardware.count > TINY or self._size > TINY:
            return
        direct = self._direct
        moves = dict.fromkeys(direct.admission.moves(), -1.0)
        met = {variable: 1.0 for variable, (_, mode) in direct.admission.admitted.items() if mode.preferred}
        spans = {variable: -1.0 for variable, (_, mode) in direct.admission.admitted.items() if mode.spans}
        away = {variable: -copies for variable, copies in direct.admission.lending.away.items()}
        # `link_cost` has no terms, and is left to `localize`.
        for at, terms in enumerate((moves, met, spans, {}, away), len(self.bounds)):
            if terms:
                self._maximize(terms, budget, 0.1)
                direct.program.constrain("tie", at, row=direct.expression(terms) >= self.best.score()[at])
        self._maximize({variable: -amount for variable, amount in direct.waste.items()}, budget, 0.1)


def adopt(packing: Packing, proposed: Mapping[int, Allocation]) -> Packing:
    """Move the running jobs, all or none, and admit each other job whose bindings are then free."""
    left = {job: packing.release(job) for job in proposed if job in packing.origins}
    if not all(packing.accept(job, *proposed[job]) for job in left):
        for job, alloc in left.items():
            if job in packing.allocated:
                packing.release(job)
            packing.allocate(job, alloc)
    for job, alloc in proposed.items():
        if job not in packing.allocated:
            packing.accept(job, *alloc)
    return packing


def trivial_bounds(empty: Packing, available: FreeCapacity) -> tuple[Floats, list[float]]:
    """For each goal, its figure if each job that could run alone did; and a unit that divides it, or 0."""
    classes, possible = empty.classes, dict[int, bool]()
    bounds, amounts = np.zeros(len(classes.caps)), [set[float]() for _ in classes.caps]
    for cls in classes.all[: classes.queued]:
        best: dict[int, float] = {}
        for mode in cls.modes:
            if mode.gang not in possible:
                possible[mode.gang] = bool(available.gang_capacity(classes.gangs[mode.gang]).any())
            for goal, amount in mode.gains if possible[mode.gang] and empty.within_limits(mode) else ():
                best[goal] = max(amount, best.get(goal, 0))
                amounts[goal].add(amount)
        for goal, amount in best.items():
            bounds[goal] += amount * len(cls.jobs)
    return np.minimum(bounds, classes.caps), [_unit(each) for each in amounts]


def rounded_down(bound: float, unit: float) -> float:
    """Down to a multiple of the unit that divides every value, if there is one."""
    return math.floor(bound / unit * (1 + 1e-7) + 1e-5) * unit if unit and math.isfinite(bound) else bound


def _unit(amounts: set[float]) -> float:
    if len(amounts) == 1:
        return max(amounts)
    steps = [amount / _FINEST for amount in amounts]
    whole = all(abs(step - round(step)) <= 1e-13 * step for step in steps)
    return math.gcd(*map(round, steps)) * _FINEST if whole else 0.0
