"""The loop over steps: who starts and ends, how long a step is, and when a steady congestion is extrapolated."""

import numpy as np

from icdsl.base.jit import compiled, entry_point
from icdsl.sim.engine.heap import Record, least, pop, stack
from icdsl.sim.engine.schedule import TaskState, finish, has_released, release
from icdsl.sim.transients.dcqcn import next_timer, notify, react
from icdsl.sim.transients.sharing import regroup, share
from icdsl.sim.transients.state import BINS, State
from icdsl.sim.transients.switching import close_queue, forward, open_queue, record, serve

#: Why `advance` returns.
WORKED, REACHED, FULL = range(3)
#: Rates are measured over windows of this many of DCQCN's increase intervals, and no less than this many seconds.
_WINDOW_INTERVALS, _WINDOW = 10, 3e-3
#: A window stands for at most this share of the time since the last start.
_LEAP = 0.25
#: A port that marks in a settled window, and yet is idle for this share of it, is unstable.
_IDLE = 0.1
_ROUNDING = 1e-12


@entry_point
def advance(schedule: TaskState, state: State, most_work: float) -> int:
    """Runs until the time `until`, or so much work in all, or until there may be too few chunks for a step."""
    control = state.control[0]
    while control.work < most_work:
        while has_released(schedule):
            release(schedule)
        time = control.now + control.skipped
        if time >= control.until * (1 - _ROUNDING):
            return REACHED
        if least(schedule.arrivals) <= time * (1 + _ROUNDING):
            _begin(schedule, state, time)
            continue
        if control.regroup:
            regroup(state)
        if control.fresh + control.paths + state.running[0] + 2 * state.in_use[0] >= len(state.chunks) // 2:
            return FULL
        for place in range(1, state.running[0] + 1):
            react(state, state.senders[state.running[place]], control.now + control.step / 2)
        control.changed |= control.reshare
        if control.reshare or len(state.classes) > 1:
            share(state)
        room = min(least(schedule.arrivals), control.until) - time
        dt = min(_step_length(state, not (control.changed or control.reshare)), room)
        if dt == np.inf:
            return REACHED
        _step(state, dt)
        control.changed = control.moving or control.reshare
        control.now += dt
        _end_senders(schedule, state)
        if control.now - control.window_from >= max(_WINDOW, _WINDOW_INTERVALS * control.increase_interval):
            _end_window(state, room - dt)
    return WORKED


@compiled
def _begin(schedule: TaskState, state: State, time: float) -> None:
    control = state.control[0]
    lag = time - least(schedule.arrivals)
    transfer = state.transfers[schedule.tasks[pop(schedule.arrivals)].bundle]
    transfer.ends, transfer.lag = time + transfer.least, lag
    for each in range(transfer.first_sender, transfer.end_sender):
        stack(state.running, each)
    control.regroup = control.eventful = True
    control.last_start = time


@compiled
def _step_length(state: State, steady: bool) -> float:
    """A step in which nothing changed and no queue moved shows that none will until a timer, or a sender's end."""
    control = state.control[0]
    timer, drained = np.inf, np.inf
    for place in range(1, state.running[0] + 1):
        sender = state.senders[state.running[place]]
        if sender.left < drained * sender.send:
            drained = sender.left / sender.send
        if steady:
            timer = min(timer, next_timer(state, sender))
    dt: float = max(control.step, timer - control.now) if steady else control.step
    return min(dt, max(drained, control.step / 2 if control.moving else 0.0))


@compiled
def _step(state: State, dt: float) -> None:
    control = state.control[0]
    control.moving, control.steps = False, control.steps + 1
    for place in range(1, state.in_use[0] + 1):
        open_queue(state.queues[state.in_use[place]], dt)
    for place in range(1, state.in_use[0] + 1):
        serve(state, state.queues[state.in_use[place]], dt)
    count = state.running[0]
    # Whoever sends first in a step finds the ports freer, so that turn goes round.
    turn = np.int64(control.steps) % max(1, count)
    for _ in range(count):
        turn = turn + 1 if turn < count else 1
        who = state.running[turn]
        sender = state.senders[who]
        if sender.send > 0:
            size = sender.send * dt
            if size >= sender.left * (1 - 1e-9):
                size, transfer = sender.left, state.transfers[sender.transfer]
                transfer.ends = max(transfer.ends, control.now + control.skipped + size / sender.send)
                control.reshare = True
            sender.left -= size
            for each in range(sender.first_path, sender.end_path):
                path = state.paths[each]
                forward(state, who, path.first_hop + 1, path.end_hop, size * path.pairs, 0.0)
            if sender.first_path == sender.end_path:
                sender.moved += size
    for place in range(1, count + 1):
        sender = state.senders[state.running[place]]
        if sender.marked > 0:
            notify(state, sender, dt)
        if sender.delivered > 0:
            sender.moved += sender.delivered / sender.pairs
            sender.delivered = sender.marked = 0.0
    pauses = False
    for place in range(1, state.in_use[0] + 1):
        close_queue(state, state.in_use[place], dt)
        pauses |= state.queues[state.in_use[place]].paused
    for place in range(1, count + 1 if pauses else 0):
        _find_victim(state, state.senders[state.running[place]])
    control.work += 1 + count + 2 * control.paths + state.in_use[0]


@compiled
def _find_victim(state: State, sender: Record) -> None:
    """A victim crosses a paused link, but not the port that causes the pause."""
    if sender.victim_of >= 0 or sender.first_path == sender.end_path:
        return
    hops = range(state.paths[sender.first_path].first_hop, state.paths[sender.end_path - 1].end_hop)
    for hop in hops:
        queue = state.queues[state.hops[hop]]
        if queue.paused and queue.cause != sender.checked:
            sender.checked = sender.victim_of = queue.cause
            for other in hops:
                if state.hops[other] == queue.cause:
                    sender.victim_of = -1
            return


@compiled
def _end_senders(schedule: TaskState, state: State) -> None:
    control, kept = state.control[0], 0
    for place in range(1, state.running[0] + 1):
        sender = state.senders[state.running[place]]
        if sender.left > 0 or sender.chunks:
            kept += 1
            state.running[kept] = state.running[place]
            continue
        control.regroup = control.eventful = True
        transfer = state.transfers[sender.transfer]
        transfer.running -= 1
        if not transfer.running:
            finish(schedule, transfer.task, transfer.ends - transfer.lag)
    state.running[0] = kept


@compiled
def _end_window(state: State, room: float) -> None:
    """If nobody started or ended and rates have settled, senders go on at the window's rates for up to `room`."""
    control = state.control[0]
    window, time = control.now - control.window_from, control.now + control.skipped
    settled = not control.eventful and time - control.last_start >= control.settle
    leap = min(room, _LEAP * (time - control.last_start)) if settled else 0.0
    for place in range(1, state.running[0] + 1):
        sender = state.senders[state.running[place]]
        if sender.moved > 0:
            leap = max(0.0, min(leap, window * (sender.left / sender.moved - 0.25)))
        if _is_recovering(state, sender):
            leap = 0.0
    for place in range(1, state.running[0] + 1):
        sender = state.senders[state.running[place]]
        sender.left -= sender.moved * leap / window
        sender.moved = 0.0
    for place in range(1, state.in_use[0] + 1):
        index = state.in_use[place]
        queue = state.queues[index]
        queue.unstable |= settled and queue.marked and queue.idle > _IDLE * queue.capacity * window
        queue.marked, queue.idle = False, 0.0
        if queue.causes_at > control.window_from:
            queue.pausing += leap
        for each in range(np.int64(min(BINS, leap / control.bin + 1)) if queue.first else 0):
            record(state, index, time + each * control.bin)
    control.skipped += leap
    control.window_from, control.eventful = control.now, False


@compiled
def _is_recovering(state: State, sender: Record) -> bool:
    """Whether DCQCN holds it back, though no port on its way marked in this window."""
    if sender.rate == sender.line or sender.send < sender.rate:
        return False
    for hop in range(state.paths[sender.first_path].first_hop, state.paths[sender.end_path - 1].end_hop):
        if state.queues[state.hops[hop]].marked:
            return False
    return True
