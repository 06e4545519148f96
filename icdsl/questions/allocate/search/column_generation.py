"""Column generation (Gilmore-Gomory): a master LP chooses whole-node patterns, and diving makes it integral."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from icdsl import milp
from icdsl.base.arrays import Floats, Ints
from icdsl.base.budget import Budget
from icdsl.milp.linear import Linear, Model
from icdsl.milp.program import WRITING_TIME
from icdsl.questions.allocate.milp.admission import Admission, scaled
from icdsl.questions.allocate.milp.lending_constraints import Slots
from icdsl.questions.allocate.search.pricing import NodeClasses
from icdsl.questions.allocate.state.free_capacity import Binding, FreeCapacity
from icdsl.questions.allocate.state.packing import Allocation, Packing

#: What losing the least job of an earlier goal costs, in the best jobs of this one.
_PENALTY = 1000
#: Tries in a round of pricing, and the most columns that it adds, unless there are more classes.
_TRIES, _ADDED = 480, 160
#: Pricing ends when this many rounds together have gained less than the gap.
_PATIENCE = 12
#: Array entries that pricing goes through in a unit of work.
_EFFORT = 8000
_WHOLE = 1e-6


class MasterProblem:
    """Places the jobs of these classes in the capacity that `base` leaves, for the most of a goal.

    `levels` says how much of each earlier goal those jobs must give.
    """

    def __init__(self, base: Packing, job_classes: list[int], goal: int, levels: Mapping[int, float]) -> None:
        self._base, self._classes, self._aim = base, base.classes, (job_classes, goal, levels)
        self._random = np.random.default_rng(0)
        model, self._admission, gains, self._unit = self._program()
        self.is_empty = not self._admission.demand
        if self.is_empty:
            return
        wanted = [item for item, most in self._admission.wanted.items() if most]
        self._node_classes = node_classes = NodeClasses(base.available, wanted)
        self._wanted = np.array([self._admission.wanted[item] for item in node_classes.items])
        rows = {key: model.row("demand", *key, terms=terms, high=0) for key, terms in self._admission.demand.items()}
        #: The constraint that an item serves on a class [C, I], or -1.
        self._rows: Ints = np.full(node_classes.able.shape, -1)
        for at, item in enumerate(node_classes.items):
            of_node = self._admission.zones[self._classes.items[item].level]
            zones, which = np.unique(of_node[node_classes.examples], return_inverse=True)
            served = np.array([rows.get((item, zone), -1) for zone in zones.tolist()])
            self._rows[:, at] = np.where(node_classes.able[:, at], served[which], -1)
        self._first_class = len(model.rows)
        for at, count in enumerate(node_classes.counts.tolist()):
            model.row("nodes", at, terms={}, high=count)
        self._cost_unit = float(node_classes.costs.max()) or 1.0
        self._cost_row = model.row("cost", terms={}, high=max(0, self._classes.most_cost - base.cost) / self._cost_unit)
        self._highs = np.array([each.high for each in model.columns])
        self._linear = Linear(model)
        self._linear.maximize(gains)
        #: Each column's class, its items in the order of their placing, and the nodes that are fixed to it.
        self._owners: list[int] = []
        self._loads: list[list[int]] = []
        self._known: set[tuple[int, ...]] = set()
        self._fixed: Counter[int] = Counter()
        self._open = node_classes.counts.copy()

    def _program(self) -> tuple[Model, Admission, dict[int, float], float]:
        """The admission constraints with their objective, and the objective's unit."""
        (job_classes, goal, levels), model = self._aim, Model()
        admission = Admission(model, self._base, self._base.available, job_classes, surrogates=self._classes.larger)
        gains, unit = scaled(admission.goals[goal])
        for earlier, level in levels.items():
            terms, largest = scaled(admission.goals[earlier])
            if level > 0 and terms:
                short = model.variable("short", earlier, high=level / largest, integer=False)
                model.row("goal", earlier, terms=terms | {short: 1}, low=level / largest * (1 - 1e-9))
                gains[short] = -_PENALTY / max(1e-3, min(filter(None, terms.values()), default=1))
        return model, admission, gains, unit

    def plan(self, bound: float, budget: Budget, solver: str) -> dict[int, Allocation]:
        """Bindings for the jobs that it admits. Pricing ends once the relaxed plan is within the gap of `bound`."""
        if self.is_empty:
            return {}
        with budget.share(0.5) as part:
            self._generate(bound, _PATIENCE, part)
        with budget.share(0.4) as part:
            self._dive_on_gangs(part)
        with budget.share(0.8) as part:
            self._dive_on_nodes(part)
        return self._admit(self._slots(), budget, solver)

    def _generate(self, bound: float, patience: int, budget: Budget) -> None:
        values: list[float] = []
        while self._linear.solve(budget):
            values.append(self._linear.value * self._unit)
            near = budget.gap * abs(values[-1])
            stalled = len(values) > patience and values[-1] - values[-1 - patience] <= near / 2
            if stalled or values[-1] >= bound - near / 2:
                return
            self._price(budget)

    def _price(self, budget: Budget) -> None:
        """Try afresh, and from what is left of the columns in use when a part is taken out. Add the best that gain."""
        random, duals, node_classes = self._random, self._linear.duals, self._node_classes
        if not len(unfilled := np.flatnonzero(self._open)):
            return
        costs = duals[self._cost_row] * node_classes.costs / self._cost_unit
        prices = np.where(self._rows >= 0, duals[self._rows] - costs, 0)
        fresh = np.resize(random.permutation(unfilled), max(_TRIES // 3, len(unfilled)))
        used = [at for at in np.flatnonzero(self._amounts() > _WHOLE).tolist() if self._open[self._owners[at]]]
        parents = np.resize(random.permutation(used), _TRIES).tolist() if used else []
        tries = np.array([*fresh, *(self._owners[at] for at in parents)])
        kept = np.full((len(tries), max((len(self._loads[at]) for at in parents), default=0)), -1)
        for at, parent in enumerate(parents, len(fresh)):
            kept[at, : len(self._loads[parent])] = self._loads[parent]
        kept[random.random(kept.shape) < random.uniform(0.1, 0.5, (len(tries), 1))] = -1
        loads, effort = node_classes.search(tries, kept, prices, np.maximum(self._wanted, 0), random)
        gains = (prices[tries[:, None], loads] * (loads >= 0)).sum(axis=1) - duals[self._first_class + tries]
        each, added, columns = max(1, _ADDED // len(unfilled)), Counter[int](), []
        for at in np.argsort(-gains, kind="stable")[: int((gains > _WHOLE).sum())].tolist():
            if added[owner := int(tries[at])] < each:
                load = [item for item in loads[at].tolist() if item >= 0]
                if (key := (owner, *sorted(load))) not in self._known:
                    self._known.add(key)
                    added[owner] += 1
                    columns.append(self._column(owner, load))
        self._linear.add_columns(columns)
        budget.spend(effort // _EFFORT + len(columns) // 8 + prices.size // _EFFORT)

    def _column(self, owner: int, load: list[int]) -> dict[int, float]:
        self._owners.append(owner)
        self._loads.append(load)
        terms = {row: -float(count) for row, count in Counter(self._rows[owner, load].tolist()).items()}
        if self._classes.most_cost < math.inf:
            terms[self._cost_row] = float(self._node_classes.costs[owner, load].sum()) / self._cost_unit
        return terms | {self._first_class + owner: 1}

    def _amounts(self) -> Floats:
        return self._linear.point[len(self._highs) :]

    def _dive_on_gangs(self, budget: Budget) -> None:
        """Round the number of each gang of several items in each zone, since a part of one has no value."""
        gangs, linear = self._classes.gangs, self._linear
        sizes = {number: sum(count for _, count in gangs[number].parts) for number in self._admission.gangs}
        entries = [(at, z) for gang, own in self._admission.gangs.items() if sizes[gang] > 1 for z, at in own.items()]
        if not entries:
            return
        variables, zones = np.array(entries).T
        low, high = np.zeros(len(variables)), self._highs[variables]
        while not budget.stopped:
            amounts = linear.point[variables]
            floors = np.floor(amounts + _WHOLE)
            parts = amounts - floors
            order = np.argsort(-parts, kind="stable")[: int((parts > _WHOLE).sum())]
            if not len(order):
                break
            raised = order[np.sort(np.unique(zones[order], return_index=True)[1])][: 1 + len(order) // 8]
            while True:
                trial = floors + np.isin(np.arange(len(low)), raised)
                linear.limit(variables, trial, high)
                if linear.solve(budget) or not len(raised):
                    break
                if len(raised) == 1:
                    high[raised] = floors[raised]
                raised = raised[: len(raised) // 2]
            if budget.work > 0:
                self._price(budget)
                linear.solve(budget)
        linear.limit(variables, low, np.floor(linear.point[variables] + _WHOLE))

    def _dive_on_nodes(self, budget: Budget) -> None:
        """Fix the whole part of each column, round up the largest fractions, price for what is left, and so on."""
        self._linear.solve(budget)
        while True:
            amounts = self._amounts()
            parts = amounts - np.floor(amounts + _WHOLE)
            fractions = np.argsort(-parts, kind="stable")[: int((parts > _WHOLE).sum())].tolist()
            used = np.flatnonzero(amounts > 0.5).tolist()
            wholes = [(at, int(amounts[at] + _WHOLE) - self._fixed[at]) for at in used]
            for at, count in wholes:
                self._fix(at, count)
            if budget.stopped:
                batch = [at for at in fractions if parts[at] >= 0.5]
            else:
                batch = fractions[: max(1 + len(fractions) // 12, int((parts > 0.9).sum()))]
            for at in batch:
                if self._open[self._owners[at]] and (at == batch[0] or self._wanted[self._loads[at]].min() > 0):
                    self._fix(at, 1)
            if not fractions or budget.stopped:
                return
            fixed = [len(self._highs) + at for at in self._fixed]
            self._linear.limit(fixed, self._fixed.values(), [math.inf] * len(fixed))
            if not self._linear.solve(budget) and not budget.stopped:
                return
            for _ in range(2):
                if not budget.stopped:
                    self._price(budget)
                    self._linear.solve(budget)

    def _fix(self, column: int, count: int) -> None:
        if (count := min(count, int(self._open[self._owners[column]]))) > 0:
            self._fixed[column] += count
            self._open[self._owners[column]] -= count
            np.subtract.at(self._wanted, self._loads[column], count)

    def _slots(self) -> Slots:
        """Lay each fixed column on nodes of its class. Those with the same devices free are laid out alike."""
        available, slots = self._base.available.copy(), defaultdict[tuple[int, int], list[list[Binding]]](list)
        members = [nodes[::-1].tolist() for nodes in self._node_classes.members]
        types = self._classes.hardware.type.tolist()
        zones = {level: each.tolist() for level, each in self._admission.zones.items()}
        for column, count in self._fixed.items():
            numbers = [self._node_classes.items[at] for at in self._loads[column]]
            layouts: dict[Hashable, list[tuple[int, list[Binding]]]] = {}
            for node in (members[self._owners[column]].pop() for _ in range(count)):
                if (key := (*available.free[node], *types[node])) not in layouts:
                    layouts[key] = list(self._laid(numbers, node, available))
                for number, bindings in layouts[key]:
                    zone = zones[self._classes.items[number].level][node]
                    slots[number, zone].append([Binding(node, devices) for _, devices in bindings])
        for places in slots.values():
            places.sort(reverse=True)
        return slots

    def _laid(self, numbers: list[int], node: int, available: FreeCapacity) -> Iterator[tuple[int, list[Binding]]]:
        """Those of these items that fit the node in turn, with their bindings."""
        for number in numbers:
            if bindings := available.fit(item := self._classes.items[number], node):
                available.take_item(item, bindings)
                yield number, bindings

    def _admit(self, slots: Slots, budget: Budget, solver: str) -> dict[int, Allocation]:
        """A MILP chooses the jobs for these slots. With no time for it, the last relaxed plan does."""
        model, admission, gains, _ = self._program()
        for key, terms in admission.demand.items():
            model.row("slots", *key, terms=terms, high=len(slots.get(key, ())))
        point = self._linear.point.tolist()
        if not budget.stopped and budget.has_time(len(model.columns) * WRITING_TIME):
            program, variables = model.program("admission")
            program.minimize(milp.total(-gain * variables[at] for at, gain in gains.items()))
            budget.spend(len(variables) // 4)
            with budget.share(0.5, price=50 + len(variables) // 10) as part:
                solution = milp.solve(program, part, solver=solver)
            point = point if solution.value is None else [solution[variable] for variable in variables]
        return admission.claim(point, slots)
