"""One run: check the input, lay it out as arrays, and drive the compiled loop through each Links in turn."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from icdsl.base.arrays import Floats, Ints
from icdsl.base.jit import compile_ahead, compile_aside
from icdsl.base.spans import spans
from icdsl.sim.engine.arbitration import MOST_EXACT_BUNDLES, USAGE_TOLERANCE, set_capacities
from icdsl.sim.engine.checks import check
from icdsl.sim.engine.events import event_loop
from icdsl.sim.engine.layout import Bundles, idle_network
from icdsl.sim.engine.model import ClassPolicy, Links, Stopped, Tasks, Timeline
from icdsl.sim.engine.network import CLASS, FlowNetwork
from icdsl.sim.engine.schedule import new_schedule
from icdsl.sim.engine.sharing import RATE_TOLERANCE

ShouldStop = Callable[[], bool] | None

_NO_DEPENDENCIES, _NO_LINKS = np.empty((0, 2), np.int64), np.empty(0, np.int64)
# The fields of a bundle that outlast a layout.
_PERIOD = ["period_start", "link"]


class _Epoch(NamedTuple):
    links: Links
    until: float
    changed: Ints  # the links whose capacity differs from the last epoch's


def run(
    tasks: Tasks,
    links: Sequence[Links],
    classes: Sequence[ClassPolicy] = (ClassPolicy(),),
    *,
    should_stop: ShouldStop = None,
    exact: bool = False,
    any_bottleneck: bool = False,
) -> Timeline:
    """Simulate the tasks on a network that `links` describes from time 0, in order of `since`.

    A flow keeps its remaining bytes from one Links to the next, and stalls while a link on its route is down.
    Unless `exact`, weighted classes in a large run ignore very small changes of usage: see `Timeline.sharing_error`.
    With `any_bottleneck`, which is quicker, a link that flows share may be named for a flow's own that is as tight.
    Raises ValueError for bad input or a dependency cycle, and Stopped once `should_stop` returns true.
    """
    check(tasks, links, classes)
    simulation = _Simulation(tasks, links[0].routes.shape[0], classes, exact, any_bottleneck)
    simulation.compile(should_stop)
    return simulation.through(links, should_stop)


def rates(links: Links, traffic_class: Ints, classes: Sequence[ClassPolicy]) -> Floats:
    """The rate of a flow on each route, while all of them run. It is 0 for one that no link limits."""
    count = len(traffic_class)
    tasks = Tasks(np.zeros(count), np.zeros(count), np.ones(count), np.arange(count), traffic_class, _NO_DEPENDENCIES)
    simulation = _Simulation(tasks, count, classes, exact=False, any_bottleneck=True)
    simulation.compile(None)
    net = simulation.run([_Epoch(links, math.ulp(0), _NO_LINKS)], None, None)
    limited, found = net.bundles["end_hop"] > net.bundles["first_hop"], np.zeros(count)
    found[simulation.bundles.rows[limited]] = net.queues["level"][net.bundles["queue"][limited]]
    return found


def _checkpoint(should_stop: ShouldStop) -> None:
    if should_stop is not None and should_stop():
        raise Stopped


def _warm_up(count: int = 0) -> None:
    """Runs a flow in each of so many classes. With none, only the event loop is compiled."""
    one, each = np.ones(count), np.arange(count)
    tasks = Tasks(one, one, one, 0 * each, each, _NO_DEPENDENCIES)
    _Simulation(tasks, 1, [ClassPolicy()] * count, False, False).through([Links(np.ones(1), csr_array([[1.0]]))], None)


compile_ahead(event_loop(False), _warm_up)


class _Simulation:
    """The tasks as a schedule, and their flows in bundles."""

    def __init__(
        self, tasks: Tasks, row_count: int, classes: Sequence[ClassPolicy], exact: bool, any_bottleneck: bool
    ) -> None:
        self.flows = np.flatnonzero((tasks.route >= 0) & (tasks.size > 0))
        self.classes, flow_classes = _rank_classes(classes, tasks.traffic_class[self.flows])
        self.rows, self.any_bottleneck = tasks.route[self.flows], any_bottleneck
        keys = flow_classes * row_count + self.rows
        flows_per_key = np.bincount(keys)
        used_keys = np.flatnonzero(flows_per_key)
        self.bundles = Bundles(used_keys % row_count, used_keys // row_count, flows_per_key[used_keys])
        if not exact and len(used_keys) > MOST_EXACT_BUNDLES:
            self.classes["tolerance"] = USAGE_TOLERANCE * self.classes["has_peers"]
        self.schedule = new_schedule(tasks, self.flows, (flows_per_key > 0).cumsum()[keys] - 1)
        self.advance = event_loop(len(self.classes) > 1)

    def compile(self, should_stop: ShouldStop) -> None:
        compile_aside(self.advance, lambda: _warm_up(1 + (len(self.classes) > 1)), lambda: _checkpoint(should_stop))

    def through(self, links: Sequence[Links], should_stop: ShouldStop) -> Timeline:
        (row_count, link_count), tasks = links[0].routes.shape, self.schedule.tasks
        carried, error, net = np.zeros(link_count), 0.0, None
        for epochs in _by_layout(links):
            to_move = tasks["size"][self.flows]
            net = self.run(epochs, net, should_stop)
            carried += np.bincount(self.rows, to_move - tasks["size"][self.flows], row_count) @ epochs[0].links.routes
            error = max(error, float(net.solver["error"][0]))
            if not self.schedule.arrivals["item"][0]:
                break
        ready, bottleneck = np.where(tasks["waits_for"], np.inf, tasks["ready"]), tasks["bottleneck"].astype(np.int64)
        return Timeline(ready, tasks["finish"].copy(), bottleneck, carried, error * (error > 2 * RATE_TOLERANCE))

    def run(self, epochs: Sequence[_Epoch], former: FlowNetwork | None, should_stop: ShouldStop) -> FlowNetwork:
        """Through epochs that share a layout."""
        changing = np.unique(np.concatenate([epoch.changed for epoch in epochs]))
        net, numbers = idle_network(epochs[0].links, changing, self.bundles, self.classes, self.any_bottleneck)
        if former:
            net.histories[:], net.bundles[_PERIOD] = former.histories, former.bundles[_PERIOD]
        state, solver = (spans(self.schedule), spans(net)), net.solver[0]
        for network, until, changed in epochs:
            if len(changed):
                set_capacities(state[1], numbers, np.asarray(network.capacity[changing], np.float64))
            solver["now"], solver["until"], solver["reroutes"] = network.since, until, until == epochs[-1].until
            _checkpoint(should_stop)
            while not self.advance(*state):
                _checkpoint(should_stop)
        return net


def _by_layout(links: Sequence[Links]) -> Iterator[list[_Epoch]]:
    """Each Links that lasts. Neighbours that differ only in finite capacities are grouped."""
    epochs: list[_Epoch] = []
    for network, until in zip(links, [*(later.since for later in links[1:]), math.inf], strict=True):
        if network.since == until:
            continue
        if epochs:
            last = epochs[-1].links
            (changed,) = (network.capacity != last.capacity).nonzero()
            if network.routes is last.routes and math.inf not in network.capacity[changed] + last.capacity[changed]:
                epochs.append(_Epoch(network, until, changed))
                continue
            yield epochs
        epochs = [_Epoch(network, until, _NO_LINKS)]
    yield epochs


def _rank_classes(classes: Sequence[ClassPolicy], flow_classes: Ints) -> tuple[NDArray[Any], Ints]:
    """The classes that have flows, in order of service, and each flow's index among them."""
    tiers = [(-each.strict, each.weight == 0) for each in classes]
    used = sorted(np.flatnonzero(np.bincount(flow_classes)).tolist(), key=tiers.__getitem__)
    ranked = np.zeros(len(used), CLASS)
    ranked["weight"] = [classes[c].weight or 1.0 for c in used]
    ranked["tier"] = [sorted(tiers).index(tiers[c]) for c in used]
    ranked["has_peers"] = np.bincount(ranked["tier"])[ranked["tier"]] > 1
    rank = np.zeros(len(classes), np.int64)
    rank[used] = np.arange(len(used))
    return ranked, rank[flow_classes]
