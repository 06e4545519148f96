"""Runs a workload's congested part through the transient model, with all of its ports at once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from icdsl.base.arrays import Ints
from icdsl.sim.engine import Tasks, Timeline
from icdsl.sim.engine.heap import Records
from icdsl.sim.lossless.outcome import QUEUE, Congestion, Deadlock, History
from icdsl.sim.lossless.ports import Ports
from icdsl.sim.sampled.sampling import Sampler
from icdsl.sim.transients.layout import queues_of, routes_of, senders_of
from icdsl.sim.transients.machine import SETTLE, STEP, Machine, Nics
from icdsl.sim.transients.state import BINS

#: The work that a plan's run may take, which is a few tenths of a second, and what each entry of a route costs to
#: lay out: as it is if its row is one flow, and through a flow decomposition if not.
_USUAL_WORK, _WORK_PER_ENTRY, _WORK_PER_FOLDED_ENTRY = 20e6, 50, 1000
#: To foresee the work: that of an entry in a step, and how much of a long transfer is stepped, in settling times.
_WORK_PER_STEP, _STEPPED = 2, 3
#: No rate is extrapolated for about this long after a transfer ends.
_STEPPED_PER_END = 3e-3
#: A transfer that a pause makes this much longer is its victim.
_SLOWED = 1.01


def with_transients(run: Sampler, effort: float) -> tuple[Timeline, Congestion] | None:
    """None if that takes more than `effort` times the usual work, or if packets may be dropped.

    Only tasks that share links with a slowed one, directly or through others, are stepped. The rest take as long as in
    the `plain` run. A library's task moves its true bytes, `efficiency` of its size, and takes no less than it did
    there: its fitted losses and those of congestion control are both idle time, so the larger counts, not the sum.
    """
    ports, tasks, epochs, plain, periods = run.ports, run.tasks, run.epochs, run.plain, run.periods
    single, efficiency = run.single, run.efficiency
    most_work, settle = effort * _USUAL_WORK, SETTLE * max(1.0, effort / 10)
    slowed = periods.tasks[periods.slowed]
    entries = np.diff(epochs[0].routes.indptr)
    took = plain.finish - np.where(plain.ready < np.inf, plain.ready + tasks.delay, 0)
    stepped, longest = np.zeros(len(took)), _STEPPED * SETTLE + _STEPPED_PER_END * len(slowed)
    stepped[slowed] = _WORK_PER_STEP * np.minimum(took[slowed], longest) / STEP
    if stepped[slowed] @ entries[tasks.route[slowed]] > most_work:
        return None
    layouts = list({id(epoch.routes): epoch.routes for epoch in epochs}.values())
    moving, links = _sharing_with(ports, tasks, layouts, slowed)
    rows, row = np.unique(tasks.route[moving], return_inverse=True)
    used_classes, of_class = np.unique(tasks.traffic_class[moving], return_inverse=True)
    own_rows = {id(each): each[rows] for each in layouts}
    senders = senders_of(ports, own_rows.values())
    copies = senders.copies[row]
    layout_work = _WORK_PER_ENTRY * (copies @ entries[rows][row])
    layout_work += _WORK_PER_FOLDED_ENTRY * entries[rows[~single[rows]]].sum()
    stepping = stepped[moving] @ (copies * entries[rows][row])
    if layout_work * len(epochs) + stepping > most_work or _drops(ports, tasks, layouts, slowed, links, used_classes):
        return None

    delayed = np.flatnonzero((tasks.route >= 0) & (tasks.size > 0) & (plain.ready < np.inf))
    delay = tasks.delay.copy()
    delay[delayed] += took[delayed]
    delay[moving] = tasks.delay[moving]
    share, scale = np.nan_to_num(efficiency[moving], nan=1.0), senders.scale[row]
    machine = Machine(
        Nics.of(ports),
        [run.classes[each] for each in used_classes],
        *queues_of(ports, links, used_classes),
        replace(tasks, delay=delay),
        moving,
        copies,
        tasks.size[moving] * share / scale,
        senders.line[row],
    )
    floored = ~np.isnan(efficiency[moving]) & (took[moving] < np.inf)
    machine.state.transfers["least"] = np.where(floored, took[moving], 0)
    machine.control["bin"], machine.control["settle"] = 1.5 * periods.end.max() / BINS, settle
    slot = np.zeros(ports.table.count, np.int64)
    slot[links] = np.arange(len(links)) * len(used_classes)
    by_sender = row.repeat(copies), (scale / copies).repeat(copies), share.repeat(copies)
    routed = None
    for epoch, until in zip(epochs, [*(each.since for each in epochs[1:]), np.inf], strict=True):
        if epoch.routes is not routed:
            routed, queue_of = epoch.routes, (slot, of_class.repeat(copies))
            machine.route(routes_of(ports, own_rows[id(routed)], single[rows], *by_sender, queue_of))
        machine.state.queues["capacity"] = epoch.capacity[links].repeat(len(used_classes))
        if not machine.run(until, most_work, run.checkpoint):
            return None

    done = machine.schedule.tasks
    timeline = replace(plain, ready=np.where(done["waits_for"], np.inf, done["ready"]), finish=done["finish"].copy())
    link, kind = links.repeat(len(used_classes)), np.tile(used_classes, len(links))
    task = moving[machine.state.senders["transfer"]]
    cause, slower = machine.state.senders["victim_of"], np.zeros(len(took), bool)
    began = timeline.ready < np.inf
    slower[began] = timeline.finish[began] - (timeline.ready + tasks.delay)[began] > _SLOWED * took[began]
    victim = (cause >= 0) & slower[task]
    victims = np.stack((0 * task[victim], task[victim], link[cause[victim]]), 1)
    return timeline, _outcome(ports, machine, link, kind, victims, len(took))


def _sharing_with(ports: Ports, tasks: Tasks, layouts: Sequence[csr_array], slowed: Ints) -> tuple[Ints, Ints]:
    """The tasks and the links that are joined to those of the slowed tasks that cross the fabric."""
    moving = np.flatnonzero((tasks.route >= 0) & (tasks.size > 0))
    rows, count = layouts[0].shape
    used = np.bincount(tasks.route[moving], minlength=rows) > 0
    row = np.concatenate([np.arange(rows).repeat(np.diff(each.indptr)) for each in layouts])
    link = np.concatenate([each.indices for each in layouts])
    kept = used[row] & np.isfinite(ports.table.healthy_capacity[link])
    row, link = row[kept], link[kept]
    graph = csr_array((np.ones(len(row), bool), (row, rows + link)), (rows + count, rows + count))
    parts, part = connected_components(graph, directed=False)
    crosses = np.bincount(row[ports.tail[link] >= 0], minlength=rows) > 0
    chosen = np.bincount(part[tasks.route[slowed][crosses[tasks.route[slowed]]]], minlength=parts) > 0
    return moving[chosen[part[tasks.route[moving]]]], np.flatnonzero(chosen[part[rows:]])


def _drops(ports: Ports, tasks: Tasks, layouts: Sequence[csr_array], slowed: Ints, links: Ints, classes: Ints) -> bool:
    """Whether a slowed task has no PFC on some link, or a pause could find too little headroom."""
    if ports.overflows[links][:, classes].any():
        return True
    lossy = ports.lossy[links][:, classes].any()
    return bool(lossy) and any(
        (each @ ports.lossy.astype(np.float64))[tasks.route[slowed], tasks.traffic_class[slowed]].any()
        for each in layouts
    )


def _outcome(ports: Ports, machine: Machine, link: Ints, kind: Ints, victims: Ints, tasks: int) -> Congestion:
    state = machine.state
    hot = np.flatnonzero(state.queues["peak"] > 0)
    found, queues = state.queues[hot], np.zeros(len(hot), QUEUE)
    queues["link"], queues["class"] = link[hot], kind[hot]
    payload = ports.width[link[hot]] * ports.payload_share
    queues["rate"] = ports.rate[link[hot]]
    queues["flows"] = np.maximum(1, (found["peak_flows"] / ports.width[link[hot]]).round())
    queues["round_trip"] = found["peak_delay"] / found["peak_flows"]
    queues["length"], queues["mean"] = found["peak"] / payload, found["area"] / found["busy"] / payload
    queues["pausing"], queues["unstable"], queues["throughput"] = found["pausing"], found["unstable"], 1
    queues["marked"] = found["peak"] > found["kmin"]
    ingresses = np.ceil(queues["flows"] / ports.table.costs.queue_pairs)
    limit = ports.pause_point(link[hot], kind[hot], ingresses, queues["length"])
    queues["limit"] = np.where(found["pausing"] > 0, found["limit"] / payload, np.maximum(limit, queues["length"]))
    history = None
    if len(hot):
        worst = int(queues["length"].argmax())
        lengths = state.history[hot[worst] * BINS : (hot[worst] + 1) * BINS] / payload[worst]
        filled = np.flatnonzero(lengths)
        history = History(np.add.outer(filled, (0, 1)) * machine.control["bin"], lengths[filled].astype(np.float64))
    deadlock = _deadlock(state.queues, link, kind) if state.running[0] else None
    return Congestion(queues, np.zeros(tasks), victims, history, deadlock=deadlock)


def _deadlock(queues: Records, link: Ints, kind: Ints) -> Deadlock | None:
    """Once nothing moves, each link that is still paused waits for a paused one, which leads round a cycle."""
    paused, path = np.flatnonzero(queues["paused"] & queues["listed"]), dict[int, None]()
    if not len(paused):
        return None
    at = int(paused[0])
    while at not in path:
        if not queues["paused"][at]:
            return None
        path[at] = None
        at = int(queues["feeds"][at])
    cycle = [*list(path)[list(path).index(at) :], at]
    return Deadlock(int(kind[at]), tuple(link[cycle].tolist()))
