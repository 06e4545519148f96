"""Compute and transfers that wait for one another, gathered for one run on a network."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from icdsl.base.arrays import spread
from icdsl.collectives import Network, RoutedTraffic
from icdsl.collectives.algorithms import Phase
from icdsl.network.routing.routes import AllToAll
from icdsl.sim.engine import Stopped, Tasks
from icdsl.sim.run import Run
from icdsl.sim.scenario import TaskGraph, Thresholds, simulate
from icdsl.spec import Fault

_NO_ROUTE = -1


def stop_when(network: Network, should_stop: Callable[[], bool]) -> Callable[[], bool]:
    """Makes routing and building a workload on this network raise Stopped, as a run does. Returns `should_stop`."""

    def interrupt() -> None:
        if should_stop():
            raise Stopped

    network.interrupt = interrupt
    return should_stop


class Workload:
    """Tasks are numbered as they are added, and wait only for earlier ones."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._classes = [each.name for each in network.transport.classes]
        self._delay, self._edges = array("d"), array("q")
        self._start: dict[int, float] = {}
        #: The first route of each phase, unfolded or folded.
        self._routes: dict[tuple[Phase, bool], int] = {}
        self._route_count = 0
        #: A *move* is what a run of tasks does: its first route, how many, their class and their name; its bytes.
        self._kinds, self._sizes, self._efficiencies = array("q"), array("d"), array("d")
        #: Those runs: the first task, and the move.
        self._batches = array("q")
        #: `_moves_of` its arguments, since a step repeats a few transfers thousands of times.
        self._moves: dict[tuple[object, ...], list[tuple[float, int, int]]] = {}
        self._names: dict[str, int] = {}

    def compute(self, seconds: float, after: Iterable[int] = (), *, start: float = 0.0) -> int:
        """A task that takes this long once all of `after` have finished, and not before `start`."""
        task = len(self._delay)
        if start:
            self._start[task] = start
        self._delay.append(seconds)
        for earlier in after:
            self._edges.extend((earlier, task))
        return task

    def transfer(
        self,
        traffic: RoutedTraffic,
        size: float,
        after: Iterable[int] = (),
        *,
        name: str,
        count: float = 1,
        start: float = 0.0,
        traffic_class: str | None = None,
        folded: bool = False,
    ) -> int:
        """`count` operations of this size, one after another. Returns the task that ends the last.

        Each group or flow of the traffic goes at its own pace. If `folded`, they are one task at the pace of the
        slowest, which is the same whenever they are alike. `name` says who shares a link, and need not be unique.
        """
        self.network.checkpoint()
        key = traffic, size, count, folded, name, traffic_class
        if (moves := self._moves.get(key)) is None:
            moves = self._moves[key] = list(self._moves_of(*key))
        first = len(self._delay)
        last = first if moves else self.compute(0.0, after)
        for latency, rows, move in moves:
            last = self.compute(latency, after)
            if rows == 1:
                self._batches.extend((last, move))
            else:
                self._delay.frombytes(bytes(8 * rows))
                self._batches.extend((last + 1, move))
                tasks = last + 1 + np.arange(rows)
                gate, last = np.full(rows, last), self.compute(0.0)
                self._edges.frombytes(np.stack((gate, tasks, tasks, np.full(rows, last)), 1).tobytes())
            after = (last,)
        if start:
            self._start[first] = start
        return last

    def flow(
        self,
        traffic: RoutedTraffic,
        index: int,
        size: float,
        after: Iterable[int] = (),
        *,
        name: str,
        start: float = 0.0,
        traffic_class: str | None = None,
    ) -> int:
        """One of the flows of `Network.flows`, by itself. Many that are routed together cost less than each alone."""
        task = self.compute(float(traffic.row_latencies[index]), after)
        route = self._first_route(traffic.phases("direct")[0], False) + index
        self._batches.extend((task, self._move(route, 1, size, np.nan, name, traffic_class)))
        self._start[task] = start
        return task

    def __len__(self) -> int:
        """How many tasks there are, which is the number of the next."""
        return len(self._delay)

    def run(
        self,
        faults: Sequence[Fault] = (),
        *,
        should_stop: Callable[[], bool] | None = None,
        exact: bool = False,
        patience: float = 1.0,
        thresholds: Thresholds | None = None,
    ) -> Run:
        """Raises Stopped once `should_stop` returns true, and SpecError for a fault that names nothing."""
        return Run(simulate(self.network, self._graph(), faults, should_stop, exact, patience, thresholds))

    def counted_in(self, run: Run) -> Run:
        """That run, whose delays stood for these transfers, with their bytes on its links."""
        return Run(run.simulation.with_folded(self._graph()))

    def _moves_of(
        self, traffic: RoutedTraffic, size: float, count: float, folded: bool, name: str, traffic_class: str | None
    ) -> Iterator[tuple[float, int, int]]:
        """For each phase of a transfer: its latency, how many tasks move bytes in it, and their move."""
        method = traffic.method(size)
        phases = traffic.phases(method.algorithm) if size > 0 and count > 0 else []
        for phase, latency in zip(phases, method.latencies, strict=False):
            rows, efficiency = 1 if folded else phase.rows, method.efficiency * self._exchange_efficiency(phase)
            route, bytes_each = self._first_route(phase, rows == 1), size * count / method.efficiency
            yield latency * count, rows, self._move(route, rows, bytes_each, efficiency, name, traffic_class)

    def _exchange_efficiency(self, phase: Phase) -> float:
        """That by which the flows of an all-to-all have been made heavier."""
        library = self.network.transport.library
        assert library and library.all_to_all_efficiency
        exchange = any(each.peers or isinstance(each.traffic, AllToAll) for each in phase.flow_sets)
        return library.all_to_all_efficiency if exchange else 1.0

    def _first_route(self, phase: Phase, folded: bool) -> int:
        if (phase, folded) not in self._routes:
            self._routes[phase, folded] = self._route_count
            self._route_count += 1 if folded else phase.rows
        return self._routes[phase, folded]

    def _move(self, route: int, count: int, size: float, efficiency: float, name: str, of_class: str | None) -> int:
        index = self.network.transport.default_class if of_class is None else self._classes.index(of_class)
        self._kinds.extend((route, count, index, self._names.setdefault(name, len(self._names))))
        self._sizes.append(size)
        self._efficiencies.append(efficiency)
        return len(self._sizes) - 1

    def _graph(self) -> TaskGraph:
        count = len(self._delay)
        first_task, move = np.array(self._batches, np.int64).reshape(-1, 2).T
        first_route, lengths, classes, names = np.array(self._kinds, np.int64).reshape(-1, 4)[move].T
        batch, place = spread(lengths)
        moving, routes = first_task[batch] + place, first_route[batch] + place
        units = [phase.unit.max(keepdims=True) if folded else phase.unit for phase, folded in self._routes]

        start, size, traffic_class = np.zeros(count), np.zeros(count), np.zeros(count, np.int64)
        route, owner = np.full(count, _NO_ROUTE), np.full(count, -1)
        start[list(self._start)] = list(self._start.values())
        size[moving] = np.array(self._sizes)[move[batch]] * np.concatenate([np.zeros(0), *units])[routes]
        route[moving], traffic_class[moving], owner[moving] = routes, classes[batch], names[batch]
        edges = np.array(self._edges, np.int64).reshape(-1, 2)
        tasks = Tasks(start, np.array(self._delay), size, route, traffic_class, edges)
        efficiency = np.ones(count)
        efficiency[moving] = np.minimum(1, self._efficiencies)[move[batch]]
        return TaskGraph(tasks, tuple(self._routes), owner, tuple(self._names), efficiency)
