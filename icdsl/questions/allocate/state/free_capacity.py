"""What is free on each node, and where first fit or best fit would put an item or a gang."""

from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import islice
from typing import Literal, NamedTuple, Self

import numpy as np

from icdsl.base.arrays import Bools, Floats, Ints
from icdsl.questions.allocate.state.domain_limits import Allowance
from icdsl.questions.allocate.state.hardware import ANYWHERE, NO_TEAM, WHOLE, Hardware, Request
from icdsl.questions.allocate.state.job_classes import Gang, Item, JobClasses, TaskCopies

#: Which node an item takes: the first that fits, or the best by a question's `prefer`.
Policy = Literal["first", "packed", "cheapest", "even", "balanced"]
#: More copies than any problem has.
MANY = 2**31
#: Nodes that are listed at once for an item, and zones that are tried for a gang.
_LISTED, _ZONES_TRIED = 256, 12
#: After so many listed nodes have proved full, first fit tries the last one too, and lists anew if that is full.
_MISSES = 4
#: Nodes times items whose capacity is remembered.
_REMEMBERED = 4_000_000
#: Some nodes, or all.
NodeSubset = Ints | slice
_ALL = slice(None)


class Binding(NamedTuple):
    """Where one copy runs."""

    node: int
    devices: tuple[int, ...]


class FreeCapacity:
    """Single nodes are read and written in lists, which arrays follow only when all nodes are looked at."""

    def __init__(self, classes: JobClasses) -> None:
        self.classes, self.hardware = classes, classes.hardware
        self._arrays = (self.hardware.cpus.copy(), self.hardware.memory.copy(), self.hardware.free.copy())
        self.cpus: list[int] = self.hardware.cpus.tolist()
        self.memory: list[int] = self.hardware.memory.tolist()
        self.free: list[list[int]] = self.hardware.free.tolist()
        #: The sum of each node's free devices [N], as of the last call of `arrays`.
        self.volume: Ints = self.hardware.free.sum(axis=1)
        self.blocked = self.hardware.blocked.copy()
        self.extended = {name: free.copy() for name, free in self.hardware.extended.items()}
        self._separated = len(self.hardware.team_ids) > 1
        self._stale: set[int] = set()
        #: The nodes that have changed, in order; and each item's capacity, with how many of those changes it has.
        self._changed: list[int] = []
        self._capacities: dict[Item, tuple[Ints, int]] = {}
        #: For each item and region, nodes to try from the last to the first. It holds until capacity is given back.
        self._lists: dict[int, dict[Hashable, list[int]]] = {}
        self._usable: dict[tuple[int, ...], list[Bools]] = {}
        #: Times that all nodes were looked at, which is what takes the time.
        self.scans = 0

    def copy(self) -> Self:
        twin = copy(self)
        cpus, memory, free = self.arrays()
        twin._arrays, twin._stale, twin._lists = (cpus.copy(), memory.copy(), free.copy()), set(), {}
        twin.cpus, twin.memory, twin.free = cpus.tolist(), memory.tolist(), free.tolist()
        twin.volume, twin.blocked, twin._changed, twin._capacities = self.volume.copy(), self.blocked.copy(), [], {}
        twin.extended = {name: free.copy() for name, free in self.extended.items()}
        return twin

    def arrays(self) -> tuple[Ints, Ints, Ints]:
        """Free cores [N], memory [N] and devices [N, D]."""
        cpus, memory, free = self._arrays
        for node in self._stale:
            cpus[node], memory[node], free[node] = self.cpus[node], self.memory[node], self.free[node]
            self.volume[node] = sum(self.free[node])
        self._changed += self._stale
        self._stale.clear()
        return self._arrays

    def take(self, need: Request, binding: Binding, times: int = 1) -> None:
        """With `times` of -1, it is given back."""
        node, devices = binding
        self.cpus[node] -= times * need.cpus
        self.memory[node] -= times * need.memory
        free = self.free[node]
        for device in devices:
            free[device] -= times * need.share
        for name, count in need.extended:
            self.extended[name][node] -= times * count
        if self._separated and need.team_id != NO_TEAM:
            self.blocked[node] += times * self.hardware.rivals[need.team_id]
        self._stale.add(node)
        if times < 0:
            self._lists.clear()

    def take_item(self, item: Item, bindings: Sequence[Binding], times: int = 1) -> None:
        self.take(Request(item.cpus, item.memory, 0, item.team_id, item.extended), Binding(bindings[0].node, ()), times)
        shares = (piece.share for piece in item.pieces for _ in range(piece.copies))
        for share, binding in zip(shares, bindings, strict=True):
            self.take(Request(0, 0, share), binding, times)

    def is_overcommitted(self, node: int) -> bool:
        if self.extended and any(free[node] < 0 for free in self.extended.values()):
            return True
        return self.cpus[node] < 0 or self.memory[node] < 0 or min(self.free[node]) < 0

    def fit(self, item: Item, node: int) -> list[Binding] | None:
        """A binding for each of the item's copies on a node that may take it, on the fullest devices that will do."""
        blocked = self._separated and self.blocked[node, item.team_id]
        if blocked or self.cpus[node] < item.cpus or self.memory[node] < item.memory:
            return None
        if item.extended and any(self.extended[name][node] < count for name, count in item.extended):
            return None
        if len(item.pieces) == 1 == item.pieces[0].copies:
            devices = self._devices(item.pieces[0], node, self.free[node])
            return None if devices is None else [Binding(node, devices)]
        free, found = self.free[node].copy(), [list[Binding]() for _ in item.pieces]
        for at in sorted(range(len(found)), key=lambda at: -item.pieces[at].share):
            piece = item.pieces[at]
            for _ in range(piece.copies):
                if (devices := self._devices(piece, node, free)) is None:
                    return None
                for device in devices:
                    free[device] -= piece.share
                found[at].append(Binding(node, devices))
        return [binding for bindings in found for binding in bindings]

    def _devices(self, piece: TaskCopies, node: int, free: list[int]) -> tuple[int, ...] | None:
        if not piece.devices:
            return ()
        _, count, share, types = piece
        if max(free) < share:
            return None
        for device_type, indexes in self.hardware.pools[node]:
            if device_type in types:
                able = [at for at in indexes if free[at] >= share]
                if len(able) >= count:
                    if share < WHOLE and len(able) > count:
                        able = sorted(sorted(able, key=free.__getitem__)[:count])
                    return tuple(able[:count])
        return None

    def capacity(self, item: Item) -> Ints:
        """How many of the item each node [N] could hold, at most. It is exact for one task on whole devices.

        The array is cached, and holds until the next change.
        """
        self.scans += 1
        self.arrays()
        most, seen = self._capacities.get(item, (None, 0))
        if most is None or 4 * (len(self._changed) - seen) > len(most):
            most = self._capacity(item, _ALL)
            if len(self._capacities) * len(most) > _REMEMBERED:
                self._capacities.clear()
        elif seen < len(self._changed):
            nodes = np.array(self._changed[seen:])
            most[nodes] = self._capacity(item, nodes)
        self._capacities[item] = most, len(self._changed)
        return most

    def _capacity(self, item: Item, nodes: NodeSubset) -> Ints:
        cpus, memory, free = (each[nodes] for each in self._arrays)
        most = self.classes.masks[item.mask][nodes] * MANY
        if self._separated and item.team_id != NO_TEAM:
            most *= self.blocked[nodes, item.team_id] == 0
        for have, need in ((cpus, item.cpus), (memory, item.memory)):
            if need:
                most = np.minimum(most, have // need)
        for name, count in item.extended:
            most = np.minimum(most, self.extended[name][nodes] // count)
        for piece in item.pieces:
            if piece.devices:
                slots, copies = free // piece.share, np.zeros_like(most)
                for usable in (pool[nodes] for pool in self._pools(piece.types)):
                    held = np.einsum("nd,nd->n", slots, usable) // piece.devices
                    if piece.devices > 1 and piece.share < WHOLE:
                        held *= ((slots > 0) & usable).sum(axis=1) >= piece.devices
                    copies += held
                most = np.minimum(most, copies // piece.copies)
        if len(item.pieces) > 1 and item.size[0]:
            most = np.minimum(most, self.volume[nodes] // min(item.size[0], 2**62))
        clipped: Ints = np.maximum(most, 0)
        return clipped

    def _pools(self, types: tuple[int, ...]) -> list[Bools]:
        """The devices [N, D] of these types, in sets of which none has two types on one node."""
        if types not in self._usable:
            usable = np.isin(self.hardware.type, types)
            mixed = any(len(pools) > 1 for pools in self.hardware.pools)
            self._usable[types] = [self.hardware.type == each for each in types] if mixed else [usable]
        return self._usable[types]

    def gang_capacity(self, gang: Gang, inside: Bools | None = None) -> Ints:
        """How many of the gang each zone of its level has capacity for, at most."""
        zones, counts = self.hardware.zones[gang.level], dict[int, int]()
        for number, count in gang.parts:
            counts[number] = counts.get(number, 0) + count
        held = []
        for item, count in ((self.classes.items[number], count) for number, count in counts.items()):
            capacity = self.capacity(item) if inside is None else self.capacity(item) * inside
            held.append(np.bincount(zones, capacity, 1) // count)
            if item.spread and len(zones):
                cells, outer = self.hardware.cells(gang.level, item.spread.level)
                held[-1] *= np.bincount(outer, np.minimum(np.bincount(cells, capacity), item.spread.most)) >= count
        most: Ints = np.minimum.reduce(held).astype(np.int64)
        return most

    def loads(self, nodes: NodeSubset = _ALL) -> Floats:
        """The share in use of each node's devices or, if it has none, of its cores."""
        cpus, devices = self.arrays()[0][nodes], self.hardware.devices[nodes]
        whole = np.where(devices > 0, devices * WHOLE, self.hardware.cores[nodes])
        loads: Floats = (whole - np.where(devices > 0, self.volume[nodes], cpus)) / np.maximum(whole, 1)
        return loads

    def in_use(self, nodes: NodeSubset = _ALL) -> Bools:
        (cpus, memory, _), hardware = self.arrays(), self.hardware
        used: Bools = (cpus[nodes] < hardware.cores[nodes]) | (memory[nodes] < hardware.bytes[nodes])
        used |= self.volume[nodes] < hardware.devices[nodes] * WHOLE
        return used

    def ranks(self, item: Item, policy: Policy, nodes: Ints) -> Floats:
        """A figure for each of these nodes, lowest where the policy would put the item."""
        if policy == "first":
            return nodes.astype(float)
        (cpus, _, free), hardware = self.arrays(), self.hardware
        if policy == "even":
            devices = hardware.devices[nodes]
            whole = np.where(devices > 0, devices * WHOLE, hardware.cores[nodes])
            step = np.where(devices > 0, float(item.size[0]), item.cpus) / np.maximum(whole, 1)
            rises: Floats = step * (2 * self.loads(nodes) + step)
            return rises
        # A node that is opened strands all its devices; then the fewest free devices decide, then the fewest cores.
        ranks: Floats = self.volume[nodes] / WHOLE * np.where(self.in_use(nodes), 1, free.shape[1] + 1)
        ranks += cpus[nodes] / (1e3 * (cpus.max(initial=0) + 1))
        if policy == "cheapest" and item.size[0]:
            types, own = [each for piece in item.pieces for each in piece.types], hardware.type[nodes]
            order = np.unique(hardware.prices, return_inverse=True)[1]
            ranks += np.where(np.isin(own, types), order[own], len(order)).min(axis=1) * (free.shape[1] + 1) ** 2
        return ranks

    def find(
        self, gang: Gang, policy: Policy, allowance: Allowance | None = None, inside: Bools | None = None
    ) -> list[Binding] | None:
        """A binding for each copy of a gang, in the order of its tasks, if a greedy try finds them. Nothing is kept."""
        if gang.level != ANYWHERE:
            tries = (self._fill(gang, policy, zone) for zone in self._zones(gang, policy, allowance, inside))
        elif len(gang.parts) == 1 and gang.parts[0][1] == 1 and inside is None:
            if allowance is None:
                return self._next(gang.parts[0][0], policy, None)
            tries = (self._next(gang.parts[0][0], policy, *region) for region in self._regions(gang, allowance))
        else:
            return self._fill(gang, policy, inside, allowance) if self.gang_capacity(gang, inside).any() else None
        return next(filter(None, tries), None)

    def _regions(self, gang: Gang, allowance: Allowance) -> Iterator[tuple[Bools, Hashable]]:
        """The nodes of the domains that may hold one item, the least bias first; each set with a key."""
        allowed = allowance.allows(self.classes.size(gang))
        for bias in sorted(set(allowance.bias[allowed].tolist())):
            domains = allowed & (allowance.bias == bias)
            yield domains[self.classes.domains.of_node], domains.tobytes()

    def _zones(self, gang: Gang, policy: Policy, allowance: Allowance | None, inside: Bools | None) -> Iterator[Bools]:
        """The nodes of each zone that may hold the gang, in the policy's order."""
        held, zones = self.gang_capacity(gang, inside), self.hardware.zones[gang.level]
        keys: list[Floats | Ints] = []
        if allowance:
            domains = self.classes.domains.of_zone[gang.level]
            held = held * allowance.allows(self.classes.size(gang))[domains]
        able = np.flatnonzero(held)
        if policy != "first" and len(able) > 1:
            item = max((self.classes.items[item] for item, _ in gang.parts), key=lambda item: item.size)
            nodes = np.flatnonzero((self.capacity(item) > 0) & (held > 0)[zones])
            mean = np.bincount(zones[nodes], self.ranks(item, policy, nodes))[able] / np.bincount(zones[nodes])[able]
            keys = [held[able], mean] if policy in ("cheapest", "even") else [mean, held[able]]
        if allowance:
            keys.append(allowance.bias[domains[able]])
        for zone in (able[np.lexsort(keys)] if keys else able)[:_ZONES_TRIED].tolist():
            yield zones == zone if inside is None else (zones == zone) & inside

    def _route(self, item: Item, inside: Bools | None, allowance: Allowance) -> list[int]:
        """For a job that spans domains: the best of them for its largest item, then those best linked to that."""
        domains, size = self.classes.domains, np.array(item.size, float)
        allowed = (allowance.left[:, size > 0] / size[size > 0]).min(axis=1, initial=MANY)
        available = np.minimum(self._by_domain(item, inside), np.floor(allowed))
        order: list[int] = np.lexsort((-available, allowance.bias, available < 1)).tolist()
        return sorted(order, key=partial(domains.distance, order[0]))

    def _by_domain(self, item: Item, inside: Bools | None) -> Floats:
        capacity = self.capacity(item) if inside is None else self.capacity(item) * inside
        return np.bincount(self.classes.domains.of_node, capacity).astype(float)

    def _fill(
        self, gang: Gang, policy: Policy, inside: Bools | None, allowance: Allowance | None = None
    ) -> list[Binding] | None:
        """Within some nodes or, with `allowance`, in one domain after another."""
        items = [self.classes.items[item] for item, _ in gang.parts]
        order = list(range(len(items)))
        order = order if policy == "first" else sorted(order, key=lambda at: items[at].size)[::-1]
        route = self._route(items[order[0]], inside, allowance) if allowance else []
        spare, taken = allowance.left.copy() if allowance else None, list[tuple[int, list[Binding]]]()
        self._lists.clear()
        wanted = 0
        for at in order:
            number, count = gang.parts[at]
            wish = number, policy, inside
            found = self._copies(*wish) if spare is None else self._across(*wish, route, spare)
            taken += ((at, bindings) for bindings in islice(found, count))
            if len(taken) < (wanted := wanted + count):
                break
        for at, bindings in taken:
            self.take_item(items[at], bindings, -1)
        self._lists.clear()
        return [binding for _, bindings in sorted(taken) for binding in bindings] if len(taken) == wanted else None

    def _copies(self, number: int, policy: Policy, inside: Bools | None) -> Iterator[list[Binding]]:
        """Takes one copy of an item after another."""
        item = self.classes.items[number]
        apart = SpreadTracker(item, self.hardware, inside)
        self._lists.clear()
        while bindings := self._next(number, policy, apart.inside):
            self.take_item(item, bindings)
            if apart.closes(bindings[0].node):
                self._lists.clear()
            yield bindings

    def _across(
        self, number: int, policy: Policy, inside: Bools | None, route: list[int], spare: Floats
    ) -> Iterator[list[Binding]]:
        """The same along a route of domains, each of which gives what it has to `spare`."""
        item, of_node = self.classes.items[number], self.classes.domains.of_node
        available, size = self._by_domain(item, inside), np.array(item.size, float)
        for domain in (domain for domain in route if available[domain]):
            copies = self._copies(number, policy, of_node == domain if inside is None else (of_node == domain) & inside)
            while (spare[domain] >= size).all() and (bindings := next(copies, None)):
                spare[domain] -= size
                yield bindings

    def _next(self, number: int, policy: Policy, inside: Bools | None, key: Hashable = None) -> list[Binding] | None:
        """One list serves a run of identical items: the best node stays so while it fits or, under "even", for one."""
        item = self.classes.items[number]
        if policy != "first" and number not in self._lists:
            self._lists.clear()
        lists = self._lists.setdefault(number, {})
        for fresh in (False, True):
            if fresh:
                fits = self.capacity(item) > 0
                able = np.flatnonzero(fits if inside is None else fits & inside)
                if policy != "first" and len(able) > 1:
                    ranks = self.ranks(item, policy, able)
                    able = able[ranks == ranks.min()] if policy == "even" else able[np.argsort(ranks, kind="stable")]
                lists[key] = able[:_LISTED][::-1].tolist()
            nodes = lists.get(key, [])
            probe_at = len(nodes) - _MISSES if policy == "first" and not fresh else 0
            while nodes:
                bindings = self.fit(item, nodes[-1])
                if not bindings or policy == "even":
                    nodes.pop()
                if bindings:
                    return bindings
                if 0 < probe_at == len(nodes) and not self.fit(item, nodes[0]):
                    break
        return None


class SpreadTracker:
    """The nodes that are still open to the copies of one job's item: those `inside`, less the zones that are full."""

    def __init__(self, item: Item, hardware: Hardware, inside: Bools | None) -> None:
        self._spread, self._hardware = item.spread, hardware
        self.inside = np.ones(hardware.count, bool) if inside is None else inside
        self._counts: dict[int, int] = {}

    def closes(self, node: int) -> bool:
        """Count a copy on a node. Returns whether that fills its zone."""
        if self._spread is None:
            return False
        zones = self._hardware.zones[self._spread.level]
        zone = int(zones[node])
        self._counts[zone] = self._counts.get(zone, 0) + 1
        if full := self._counts[zone] == self._spread.most:
            self.inside = self.inside & (zones != zone)
        return full


def max_capacity(classes: JobClasses) -> FreeCapacity:
    """The most capacity there could be: with no job admitted, and every running job that may move taken out."""
    available = FreeCapacity(classes)
    for movable in classes.movables:
        available.take_item(classes.items[movable.item], [Binding(movable.node, movable.tenant.devices)], -1)
    return available
