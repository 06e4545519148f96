"""Strict priority and weighted fair sharing among traffic classes (ETS), by Gauss-Seidel iteration.

Each class in turn is solved within its allowances, and then publishes its usage of each link, from which the other
classes' allowances follow. Strict classes come first, so they need one turn each. Weighted classes take up one
another's unused share, perhaps in a cycle over several links, so their turns repeat until no usage changes.
"""

from icdsl.base.arrays import Floats, Ints
from icdsl.base.jit import compiled, entry_point
from icdsl.sim.engine.network import FlowNetwork, is_bottleneck, touched_queues
from icdsl.sim.engine.sharing import RATE_TOLERANCE, mark_dirty, reset_threshold

# The iteration may oscillate. So after these many sweeps it is damped to half steps, then to eighths. At last usages
# only rise, which must end, and which may leave part of a link idle but overloads none.
_FULL_SWEEPS, _HALF_SWEEPS, _EIGHTH_SWEEPS = 8, 400, 2000

# Cyclic dependencies take tens of sweeps to converge exactly. A run with more bundles than this ignores
# changes in a class's usage that are below this share of the rest of the link.
MOST_EXACT_BUNDLES = 256
USAGE_TOLERANCE = 1e-3


@compiled
def take_turn(net: FlowNetwork) -> bool:
    """Pass the turn on from a class that has settled, and say whether any class has more to do."""
    solver = net.solver[0]
    solver.quiet_turns = 0 if _publish(net, solver.turn) else solver.quiet_turns + 1
    solver.turn += 1
    if solver.turn == len(net.classes):
        solver.turn = 0
        solver.sweeps += 1
    if solver.quiet_turns < len(net.classes):
        return True
    solver.turn = solver.quiet_turns = solver.sweeps = 0
    return False


@compiled
def _publish(net: FlowNetwork, c: int) -> bool:
    """Move a class's published usage towards its real one, and say whether it moved. Lagging queues stay touched."""
    solver, touched, own = net.solver[0], touched_queues(net, c), net.classes[c]
    sweeps = solver.sweeps if own.has_peers else 0
    step = 0.5 if _FULL_SWEEPS <= sweeps < _HALF_SWEEPS else 0.125 if _HALF_SWEEPS <= sweeps < _EIGHTH_SWEEPS else 1.0
    count, touched[0] = touched[0], 0
    solver.work += count
    moved = False
    for i in range(1, count + 1):
        q = touched[i]
        queue, link = net.queues[q], q // len(net.classes)
        capacity = net.capacity[link]
        usage = queue.remote_load + (queue.local_weight * queue.level if is_bottleneck(queue) else 0.0)
        lag = abs(usage - net.published[q])
        negligible = lag <= max(RATE_TOLERANCE * capacity, own.tolerance * (capacity - usage))
        if negligible or (sweeps >= _EIGHTH_SWEEPS and usage < net.published[q]):
            solver.error = max(solver.error, lag / capacity if capacity else 0.0)
        else:
            net.published[q] = step * usage + (1 - step) * net.published[q]
            _update_allowances(net, link, own.tier, c)
            moved = True
        queue.is_touched = not negligible and net.published[q] != usage
        if queue.is_touched:
            touched[0] += 1
            touched[touched[0]] = q
    return moved


@entry_point
def set_capacities(net: FlowNetwork, links: Ints, capacity: Floats) -> None:
    """Change the capacities of some links under the flows. A link of -1 is not in the network."""
    for i in range(len(links)):
        if links[i] >= 0 and capacity[i] != net.capacity[links[i]]:
            net.capacity[links[i]] = capacity[i]
            _update_allowances(net, links[i], 0, -1)


@compiled
def _update_allowances(net: FlowNetwork, link: int, tier: int, changed: int) -> None:
    """Renew the allowances on a link, for the classes from `tier` on, except the one that changed, if any."""
    for c in range(len(net.classes)):
        if c == changed or net.classes[c].tier < tier:
            continue
        q = link * len(net.classes) + c
        queue = net.queues[q]
        net.solver[0].work += 1
        if queue.first_free == queue.first_local and changed >= 0:
            queue.is_stale = True
            continue
        allowance = _allowance(net, link, c)
        if allowance == queue.allowance:
            continue
        queue.allowance = allowance
        if queue.is_dirty:
            continue
        if is_bottleneck(queue) or queue.remote_load > allowance:
            mark_dirty(net, c, q)
        else:
            reset_threshold(queue)


@compiled
def refresh_allowances(net: FlowNetwork, b: int) -> None:
    """Renew the allowances on a bundle's route that went stale while their queues were empty."""
    for h in range(net.bundles[b].first_hop, net.bundles[b].end_hop):
        q = net.hops[h].queue
        queue = net.queues[q]
        if queue.is_stale:
            queue.is_stale = False
            queue.allowance = _allowance(net, q // len(net.classes), q % len(net.classes))
            if not queue.is_dirty:
                reset_threshold(queue)


@compiled
def _allowance(net: FlowNetwork, link: int, c: int) -> float:
    """What class c could take of a link if no other class wanted more than it uses now."""
    own = net.classes[c]
    share = 0.0
    while True:
        left, weight = net.capacity[link], own.weight
        for d in range(len(net.classes)):
            other, used = net.classes[d], net.published[link * len(net.classes) + d]
            if d == c or other.tier > own.tier:
                continue
            if other.tier < own.tier or used <= other.weight * share:
                left -= used
            else:
                weight += other.weight
        net.solver[0].work += len(net.classes)
        if not left / weight > share or left <= RATE_TOLERANCE * net.capacity[link]:
            return float(own.weight * share)
        share = left / weight
