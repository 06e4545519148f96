"""Routes a workload in each state that its faults bring about, and runs it once for each of ECMP's seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.collectives import Network
from icdsl.collectives.algorithms import Phase
from icdsl.network.fabric.links import LinkTable
from icdsl.network.routing.faults import states
from icdsl.network.routing.routes import Flows, Router
from icdsl.sim.engine import ClassPolicy, Links, Stopped, Tasks, Timeline, run
from icdsl.sim.lossless.outcome import Congestion
from icdsl.sim.lossless.ports import Ports
from icdsl.sim.sampled.sampling import NEGLIGIBLE, Sampler
from icdsl.sim.whole_fabric import with_transients
from icdsl.spec import Ecn, Fault, Transport

USUAL_SEEDS = 5
#: An exact run works on queues for up to this many times the usual work, which takes about half a minute.
EXACT_EFFORT = 100


class Thresholds(NamedTuple):
    """What takes the place of the transport's `ecn`, and of every `pfc_alpha` and `xoff`."""

    ecn: Ecn
    pfc_alpha: float


@dataclass(frozen=True)
class TaskGraph:
    """A workload as arrays. The routes of its tasks are the rows of `phases` in order; a folded phase has one."""

    tasks: Tasks
    phases: tuple[tuple[Phase, bool], ...]
    #: Each task's index into `names`, or -1 if it moves nothing.
    owner: Ints
    names: tuple[str, ...]
    #: By task, its true bytes over its size, which a library's fitted losses make larger; NaN for a plain flow.
    efficiency: Floats

    @cached_property
    def single(self) -> Bools:
        """For each route, whether it is that of one flow."""
        routes = [np.zeros(0, bool)]
        for phase, folded in self.phases:
            rows = 1 if folded else phase.rows
            flows = sum(len(each.row) if isinstance(each, Flows) else np.inf for each in phase.traffic)
            routes.append(np.full(rows, flows == rows))
        return np.concatenate(routes)


@dataclass(frozen=True)
class Simulation:
    """A finished run, with the median seed if there were several. `routers` and `epochs` are by state of health."""

    network: Network
    graph: TaskGraph
    table: LinkTable
    routers: tuple[Router, ...]
    epochs: tuple[Links, ...]
    timeline: Timeline
    #: When the last task finished, under each of ECMP's seeds.
    seeds: dict[int, float]
    ports: Ports
    #: What the queues did, whose costs `timeline` bears. An ideal transport has none.
    congestion: Congestion | None
    #: The run before those costs, and another run of some tasks on the same network without them.
    plain: Timeline
    rerun: Callable[[Tasks], Timeline]
    #: ECMP's, for the routes of `epochs`.
    seed: int
    #: By name, the bytes on each link of transfers that ran only as delays.
    folded: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def carried(self) -> Floats:
        """All the bytes on each link."""
        return sum(self.folded.values(), self.timeline.carried)

    def with_folded(self, graph: TaskGraph) -> "Simulation":
        """Routes transfers whose time the run's delays already hold, so that their bytes count too."""
        moving, tasks = graph.owner >= 0, graph.tasks
        routes = _routes(graph, self.routers[0], self.seed, keep=not self.seeds)
        where = graph.owner[moving], tasks.route[moving]
        sent = csr_array((tasks.size[moving], where), (len(graph.names), routes.shape[0]))
        return replace(self, folded=dict(zip(graph.names, (sent @ routes).toarray(), strict=True)))


def simulate(
    network: Network,
    graph: TaskGraph,
    faults: Sequence[Fault],
    should_stop: Callable[[], bool] | None,
    exact: bool,
    patience: float = 1.0,
    thresholds: Thresholds | None = None,
) -> Simulation:
    """With `exact`, queues get far more work, and no cost is too small to count.

    Otherwise the transient model may take `patience` times the work that it gets in a plan.
    """
    fabric = network.topology.fabric
    hashed = fabric.routing == "ecmp"
    table, routers, capacities = _states(network, faults, hashed)
    classes = policies(network.transport)
    ports, tasks = _ports(table, network.transport, thresholds), graph.tasks
    first, seeds = fabric.seed or 0, (fabric.seeds or USUAL_SEEDS) if hashed else 1
    effort, negligible = (EXACT_EFFORT / seeds, 0.0) if exact else (1 / seeds, NEGLIGIBLE)
    engine = partial(run, classes=classes, should_stop=should_stop, exact=exact)

    def checkpoint() -> None:
        if should_stop is not None and should_stop():
            raise Stopped

    def run_with(seed: int) -> Simulation:
        routes = {}
        for router in dict.fromkeys(routers):
            checkpoint()
            routes[router] = _routes(graph, router, seed, keep=not faults and not hashed)
        since = zip(routers, capacities.items(), strict=True)
        epochs = tuple(Links(capacity, routes[router], time) for router, (time, capacity) in since)
        timeline = plain = engine(tasks, epochs)
        congestion = None
        if network.transport.link_layer != "ideal":
            sampler = Sampler(ports, tasks, epochs, classes, plain, graph.single, graph.efficiency, checkpoint)
            queues = network.transport.link_layer == "ethernet" and sampler.finds_a_queue(effort)
            mild = sampler.sample_if_mild(effort) if queues and not exact else None
            if queues and not mild and (stepped := with_transients(sampler, max(effort, patience / seeds))):
                timeline, congestion = stepped
            else:
                costlier, congestion = mild or sampler.sample(effort, negligible)
                timeline = engine(*costlier) if costlier else plain
        rerun = partial(engine, links=epochs)
        return Simulation(network, graph, table, routers, epochs, timeline, {}, ports, congestion, plain, rerun, seed)

    if not hashed:
        return run_with(0)
    ends = {}
    for seed in range(first, first + seeds):
        last = run_with(seed)
        ends[seed] = float(last.timeline.finish.max(initial=0))
    # The median is run again, so that memory does not grow with the seeds.
    median = sorted(ends, key=ends.__getitem__)[len(ends) // 2]
    return replace(last if median == seed else run_with(median), seeds=ends)


def _ports(table: LinkTable, transport: Transport, thresholds: Thresholds | None) -> Ports:
    if thresholds is None:
        return Ports(table, transport)
    classes = tuple(replace(each, xoff=None) for each in transport.classes)
    return Ports(table, replace(transport, ecn=thresholds.ecn, classes=classes), thresholds.pfc_alpha)


def policies(transport: Transport) -> list[ClassPolicy]:
    """Of two strict classes, the one of higher priority is served first, or else the one declared first."""
    classes = transport.all_classes
    weighted = [each for each in classes if not each.strict]
    unset = sum(each.weight is None for each in weighted)
    left = max(0.0, 1 - sum(each.weight or 0 for each in weighted)) / max(1, unset)
    return [
        ClassPolicy(strict=((each.priority or 0) + 1) * len(classes) - index)
        if each.strict
        else ClassPolicy(left if each.weight is None else each.weight)
        for index, each in enumerate(classes)
    ]


def _states(
    network: Network, faults: Sequence[Fault], hashed: bool
) -> tuple[LinkTable, tuple[Router, ...], dict[float, Floats]]:
    """The links, and from each time on a router and the capacities. States with the same parts down share a router."""
    if not faults:
        router = network.hashing_router if hashed else network.router
        return router.links, (router,), {0.0: router.links.healthy_capacity}
    by_time = states(network.topology, faults)
    table = LinkTable(network.topology, network.costs, list(by_time.values()), hashed=hashed)
    by_outage: dict[bytes, Router] = {}
    routers = []
    for health in by_time.values():
        outage = np.flatnonzero(np.concatenate((health.cables, health.terminals)) == 0).tobytes()
        if outage not in by_outage:
            by_outage[outage] = Router(table, health, network.checkpoint)
        routers.append(by_outage[outage])
    return table, tuple(routers), {time: table.capacity(health) for time, health in by_time.items()}


def _routes(graph: TaskGraph, router: Router, seed: int, *, keep: bool) -> csr_array:
    """With `keep`, the routes stay with their phases for later workloads."""
    blocks = []
    for phase, folded in graph.phases:
        block = phase.routed.get(folded) if keep else None
        if block is None:
            block = _route_phase(phase, folded, router, seed)
        if keep:
            phase.routed[folded] = block
        blocks.append(block)
    if len(blocks) == 1:
        return blocks[0]
    return vstack(blocks, format="csr") if blocks else csr_array((1, router.links.count))


def _route_phase(phase: Phase, folded: bool, router: Router, seed: int) -> csr_array:
    parts = [part for traffic in phase.traffic for part in router.route(traffic, seed).parts]
    shape = (1 if folded else phase.rows, router.links.count)
    if not parts:
        return csr_array(shape)
    row, link, load = map(np.concatenate, zip(*parts, strict=True))
    used = (load > 0) & (phase.unit[row] > 0)
    row, link, load = row[used], link[used], load[used]
    if folded:
        return csr_array((load / phase.unit.max(), (0 * row, link)), shape)
    return csr_array((load / phase.unit[row], (row, link)), shape)
