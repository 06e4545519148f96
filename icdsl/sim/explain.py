"""Why a run took as long as it did: its bottlenecks, who shares them, and who was cut off."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from icdsl.answer import Finding
from icdsl.base import hostlist
from icdsl.base.arrays import Floats, Ints
from icdsl.base.units import SHARE, TIME, show
from icdsl.base.wording import first_few
from icdsl.network.details import Bottleneck, EcmpTimes, TierUtilization
from icdsl.network.fabric.links import LINK_TIERS
from icdsl.network.routing.routes import MOST_HASHED_PAIRS, AllToAll
from icdsl.sim.scenario import Simulation

_MOST_BOTTLENECKS = 5
_MOST_NAMES = 8
#: A link is hot if it stretches what it limits by this factor.
_HOT = 1.1
#: The tiers whose links a transfer cannot do without, whatever the fabric.
_EDGE_TIERS = ("node-leaf", "node-node", "scale-up", "host")


def bottlenecks(simulation: Simulation) -> list[Bottleneck]:
    """The links that cost most time, and after them those that set the pace for longest."""
    tasks, timeline, table = simulation.graph.tasks, simulation.timeline, simulation.table
    limited = np.flatnonzero(
        (timeline.bottleneck >= 0) & (timeline.bottleneck != table.void) & (timeline.finish < np.inf)
    )
    link = timeline.bottleneck[limited]
    seconds = timeline.finish[limited] - timeline.ready[limited] - tasks.delay[limited]
    # A link is not to blame for more time than all that it carried can have taken, as when a fault elsewhere is.
    took = np.bincount(link, np.minimum(seconds, _longest_busy(simulation)[link]), table.count)
    alone = np.bincount(link, (tasks.size * _seconds_per_byte(simulation)[tasks.route])[limited], table.count)
    lost = np.where(took > _HOT * alone, took - alone, 0)
    ranked = [each for each in np.lexsort((-took, -lost))[:_MOST_BOTTLENECKS] if took[each] > 0]
    used = link_utilization(simulation)
    return [
        Bottleneck(
            link=table.name(each),
            tier=LINK_TIERS[table.tier[each]],
            utilization=float(used[each]),
            slowdown=max(1.0, float(took[each] / (alone[each] or took[each]))),
            shared_by=_shared_by(simulation, each),
        )
        for each in ranked
    ]


def hot_links(ranked: Sequence[Bottleneck]) -> Iterator[Finding]:
    """One finding for each tier. Sharing a node's own links is often by design, and is only noted."""
    worst = {each.tier: each for each in reversed(ranked) if each.slowdown >= _HOT}
    for each in reversed(worst.values()):
        message = (
            f"{each.link} makes the transfers that it limits take {each.slowdown:.3g} times as long as alone on a "
            f"healthy non-blocking fabric; it carries {_listed(each.shared_by)}"
        )
        yield Finding("note" if each.tier in _EDGE_TIERS else "warning", "hot-link", message)


def tier_utilization(simulation: Simulation) -> dict[str, TierUtilization]:
    """For each tier that carried anything."""
    table, used = simulation.table, link_utilization(simulation)
    by_tier = {}
    for tier in np.unique(table.tier[used > 0]):
        links = (table.tier == tier) & np.isfinite(table.healthy_capacity)
        mean = np.average(used[links], weights=table.healthy_capacity[links])
        by_tier[LINK_TIERS[tier]] = TierUtilization(float(mean), float(used[links].max()))
    return by_tier


def partition(simulation: Simulation) -> Iterator[Finding]:
    """An error if transfers are cut off for good, and a warning for each period in which some must wait."""
    graph, timeline = simulation.graph, simulation.timeline
    moving = np.flatnonzero((graph.owner >= 0) & (graph.tasks.size > 0))
    ends = [*(epoch.since for epoch in simulation.epochs[1:]), np.inf]
    reported = set()
    for epoch, router, end in zip(simulation.epochs, simulation.routers, ends, strict=True):
        blocked = epoch.routes @ (epoch.capacity == 0).astype(float) > 0
        active = (timeline.ready[moving] < end) & (timeline.finish[moving] > epoch.since)
        stalled = moving[active & blocked[graph.tasks.route[moving]]]
        if not len(stalled) or (router in reported and end < np.inf):
            continue
        reported.add(router)
        who = _listed(graph.names[owner] for owner in np.unique(graph.owner[stalled]))
        cut = f"the network cuts off {_names_of(simulation, router.isolated())} from {show(epoch.since, TIME)}"
        if end == np.inf:
            yield Finding("error", "partition", f"{cut} on, so {who} can never finish")
        else:
            yield Finding("warning", "partition", f"{cut} to {show(end, TIME)}, and {who} must wait")


def ecmp(simulation: Simulation) -> Iterator[Finding]:
    if (times := ecmp_times(simulation)) and len(times.seeds) > 1 and times.worst > 0:
        message = (
            f"over {len(times.seeds)} seeds of ECMP's hash the median run takes {show(times.median, TIME)}, "
            f"and the worst {show(times.worst, TIME)} ({show(times.worst / times.median - 1, SHARE)} more)"
        )
        yield Finding("note", "ecmp-seeds", message)
    exchanges = [each for phase, _ in simulation.graph.phases for each in phase.traffic if isinstance(each, AllToAll)]
    if simulation.seeds and (sizes := [each.groups.shape[1] for each in exchanges if each.pairs > MOST_HASHED_PAIRS]):
        # The busiest of many cables, each with about n hashed flows, is some three standard deviations over the mean.
        message = (
            f"an all-to-all of more than {MOST_HASHED_PAIRS:,} pairs is spread evenly, not hashed; "
            f"collisions could add about {3 / np.sqrt(min(sizes)):.0%} to its time"
        )
        yield Finding("note", "approximate", message)


def ecmp_times(simulation: Simulation) -> EcmpTimes | None:
    ends = sorted(simulation.seeds.values())
    if not ends or ends[-1] == np.inf:
        return None
    return EcmpTimes(ends[len(ends) // 2], ends[-1], {str(seed): end for seed, end in simulation.seeds.items()})


def host_core_seconds(simulation: Simulation) -> float | None:
    table, core = simulation.table, simulation.network.transport.core_bandwidth
    return float(simulation.carried[table.first_host : table.void].sum() / core) if core else None


def link_utilization(simulation: Simulation) -> Floats:
    """Until the last finish. A transfer that is cut off may have moved bytes until the last fault."""
    finish = simulation.timeline.finish
    end = np.where(finish < np.inf, finish, simulation.epochs[-1].since).max(initial=0)
    possible = simulation.table.healthy_capacity * (end or np.nan)
    return np.divide(simulation.carried, possible, out=np.zeros(len(possible)), where=possible > 0)


def _longest_busy(simulation: Simulation) -> Floats:
    """For each link, the time that its bytes take at the least capacity that it ever works at."""
    least = np.full(simulation.table.count, np.inf)
    for epoch in simulation.epochs:
        np.minimum(least, epoch.capacity, out=least, where=epoch.capacity > 0)
    seconds: Floats = simulation.timeline.carried / least
    return seconds


def _seconds_per_byte(simulation: Simulation) -> Floats:
    """For each route, on the slowest of its healthy links at the edge, beside the other flows of its own transfer."""
    table, graph, ready = simulation.table, simulation.graph, simulation.timeline.ready
    route, loads = graph.tasks.route, simulation.epochs[0].routes.tocoo()
    moving = np.flatnonzero(graph.owner >= 0)
    # The flows of one phase are consecutive tasks on consecutive routes, and are ready together.
    later = moving[moving > 0]
    joined = (graph.owner[later] == graph.owner[later - 1]) & (route[later] == route[later - 1] + 1)
    size, begins = np.zeros(loads.shape[0]), np.ones(loads.shape[0], bool)
    size[route[moving]] = graph.tasks.size[moving]
    begins[route[later[joined & (ready[later] == ready[later - 1])]]] = False

    at_edge = np.isin(table.tier, [LINK_TIERS.index(tier) for tier in _EDGE_TIERS])[loads.col]
    row, link, load = loads.row[at_edge], loads.col[at_edge], loads.data[at_edge]
    _, shared = np.unique(np.cumsum(begins)[row] * table.count + link, return_inverse=True)
    seconds = np.zeros(len(size))
    np.maximum.at(seconds, row, np.bincount(shared, size[row] * load)[shared] / table.healthy_capacity[link])
    return np.divide(seconds, size, out=np.zeros(len(size)), where=size > 0)


def _shared_by(simulation: Simulation, link: int) -> dict[str, float]:
    """If faults moved a transfer, this counts it as on the link throughout."""
    graph = simulation.graph
    moving = np.flatnonzero(graph.owner >= 0)
    load = np.max([epoch.routes[:, [link]].toarray().ravel() for epoch in simulation.epochs], axis=0)
    carried = np.bincount(graph.owner[moving], graph.tasks.size[moving] * load[graph.tasks.route[moving]])
    by_name = Counter(dict(zip(graph.names, carried.tolist(), strict=False)))
    by_name += Counter({name: float(sizes[link]) for name, sizes in simulation.folded.items()})
    return dict(by_name.most_common(_MOST_NAMES))


def _names_of(simulation: Simulation, terminals: Ints) -> str:
    """Whole nodes by their names, and then single devices."""
    topology = simulation.network.topology
    everyone = np.bincount(topology.terminal_node)
    whole = np.bincount(topology.terminal_node[terminals], minlength=len(everyone)) == everyone
    names = [topology.node_names[node] for node in np.flatnonzero(whole & (everyone > 0))]
    names += [topology.terminal_name(each) for each in terminals[~whole[topology.terminal_node[terminals]]]]
    text = hostlist.compress(names) or "some nodes from others"
    return (
        text if len(text) < 400 else f"{hostlist.compress(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES:,} more"
    )


def _listed(names: Iterable[str]) -> str:
    return first_few(list(names), _MOST_NAMES, "`{}`")
