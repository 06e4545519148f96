"""A bound by minimum cuts, for graphs in which traffic sets the pace.

The least load of an accelerator that holds a given group is a minimum cut, with the accelerator on the source's side.
Each group has an arc of its time to the sink, and each net is an arc of its cost that all its groups enter and leave
(Lawler 1973). A group that does not fit in memory beside the given one is tied to the sink. In a split with a lower
load than that cut, the given group is on a CPU, and the CPUs can take only so many.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from icdsl.base.budget import Budget
from icdsl.questions.segment.profiled.groups import OperatorGroups

#: SciPy's capacities are 32-bit integers. The highest load of interest is this many units, and costs are rounded down.
_UNITS = 2**29
#: A flow's work is this, and one more for so many arcs.
_FLOW_WORK, _ARCS_PER_WORK = 4, 500
#: For one group, so many cuts are branched on, each only if so few others overfill the memory.
_BRANCHINGS, _WIDEST_COVER = 8, 4


def min_cut_bound(groups: OperatorGroups, low: float, high: float, budget: Budget) -> float:
    """A load that no split beats, given that none beats `low`. It is at most `high`."""
    total = longest = 0.0
    for group, load in _costliest(groups, low, high, budget):
        total, longest = total + groups.cpu_time[group], max(longest, groups.cpu_time[group])
        on_cpus = max(longest, total / groups.cpus) if groups.cpus else math.inf
        low = max(low, min(load, on_cpus))
        if on_cpus >= load:
            break
    return float(low)


def _costliest(groups: OperatorGroups, low: float, high: float, budget: Budget) -> Iterator[tuple[int, float]]:
    """Each group whose accelerator has a load above `low`, with that load up to `high`, the highest first."""
    unit, count = high / _UNITS, len(groups)
    network = _network(groups, unit)
    # A group's least load is at most its load alone, and at most that of any cut found that holds it and fits.
    most = np.where(groups.size > groups.memory, math.inf, groups.loads(np.arange(count), [False] * count))
    exact = np.zeros(count, np.bool_)
    while most[group := int(most.argmax())] > low and not budget.stopped:
        if exact[group]:
            yield group, float(most[group])
            most[group] = 0
            continue
        flow, side = _least_cut(groups, network, group, budget)
        held = [group, *side] if groups.size[side].sum() <= groups.memory else [group]
        most[held], exact[group] = np.minimum(most[held], flow * unit), True


def _least_cut(groups: OperatorGroups, network: csr_array, group: int, budget: Budget) -> tuple[int, list[int]]:
    """A flow that no cut which holds the group and fits in memory is below, and the groups of a cut with that flow.

    Best-first branch and bound: if a few of a cut's groups overfill the memory, one of them is on the sink's side.
    """
    sizes, source, sink = groups.size, network.shape[0] - 2, network.shape[0] - 1

    def cut(apart: list[int]) -> tuple[int, list[int], list[int]]:
        budget.spend(_FLOW_WORK + network.nnz // _ARCS_PER_WORK)
        ends = [source, *apart], [group, *[sink] * len(apart)]
        rooted = network + csr_array(([_UNITS] * (1 + len(apart)), ends), network.shape, np.int32)
        flow = maximum_flow(rooted, source, sink)
        side = breadth_first_order(rooted - flow.flow > 0, source, return_predecessors=False)
        return int(flow.flow_value), side[side < len(groups)].tolist(), apart

    cuts = [cut([each for each in np.flatnonzero(sizes + sizes[group] > groups.memory).tolist() if each != group])]
    for _ in range(_BRANCHINGS):
        _, side, apart = cuts[0]
        largest = sorted((each for each in side if each != group), key=lambda each: -sizes[each])[:_WIDEST_COVER]
        fitting = int((sizes[group] + np.cumsum(sizes[largest]) <= groups.memory).sum())
        if fitting == len(largest) or budget.stopped:
            break
        cuts = sorted([*cuts[1:], *(cut([*apart, each]) for each in largest[: fitting + 1])])
    return cuts[0][:2]


def _network(groups: OperatorGroups, unit: float) -> csr_array:
    """Its nodes are the groups, the two ends of each net, a source with no arc yet, and the sink."""
    nodes = len(groups) + 2 * len(groups.nets) + 2
    times = np.where(groups.size > groups.memory, math.inf, groups.time)
    arcs = [(group, nodes - 1, time) for group, time in enumerate(times.tolist())]
    for net, (pins, cost) in enumerate(groups.nets.items()):
        entry = len(groups) + 2 * net
        arcs.append((entry, entry + 1, cost))
        arcs += [arc for pin in pins for arc in ((pin, entry, cost), (entry + 1, pin, cost))]
    tails, heads, seconds = map(np.array, zip(*arcs, strict=True))
    return csr_array((np.minimum(seconds / unit, _UNITS).astype(np.int32), (tails, heads)), (nodes, nodes))
