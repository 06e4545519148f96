"""The engine for a caller who has only links and flows."""

import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import csr_array

from icdsl.base.arrays import Floats, Ints
from icdsl.base.jit import compiled, entry_point
from icdsl.base.limits import FLOWS, HOPS
from icdsl.sim.engine import Links, Tasks, run

Routes = Iterable[Sequence[int]] | NDArray[np.integer]

# Sizes and capacities are kept between 2**-this and 2**this, where their sums and shares still fit in a float.
_WIDEST_EXPONENT = 950
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 / the golden ratio, which spreads a hash over its high bits


def simulate_flows(capacities: ArrayLike, starts: ArrayLike, sizes: ArrayLike, routes: Routes) -> Floats:
    """The time at which each flow finishes, when flows share links with max-min fairness.

    Link l carries `capacities[l]` bytes per second, which may be inf. Flow f starts at `starts[f]` seconds and
    moves `sizes[f]` bytes over the links whose indexes `routes[f]` lists. A link that is listed twice carries the
    flow twice. A flow with no bytes or no links finishes as it starts.

    Raises ValueError, naming the flow or link, for a negative or NaN value, an infinite start or size, a bad link
    index, lists of unequal lengths, bytes on a link of zero capacity, or a time that no float can hold. So it does
    past 20,000,000 flows or links, or 200,000,000 links in all the routes.

    >>> simulate_flows([10, 4], starts=[0, 0, 0], sizes=[4, 2, 20], routes=[[0, 1], [1], [0]]).tolist()
    [1.5, 1.0, 2.4]
    """
    capacity = _amounts(capacities, "capacity", "link", finite=False)
    start = _amounts(starts, "start", "flow", finite=True)
    size = _amounts(sizes, "size", "flow", finite=True)
    offsets, links = _hops(routes)
    count = len(offsets) - 1
    if not len(start) == len(size) == count:
        raise ValueError(
            f"flow {min(len(start), len(size), count)} is incomplete: "
            f"there are {len(start)} starts, {len(size)} sizes and {count} routes"
        )
    _check_links(offsets, links, capacity, size)
    capacity, size = _in_safe_units(capacity, size)

    route = np.empty(count, np.int64)
    _find_first_alike(offsets, links, np.full(2 * count, -1), route)
    matrix = csr_array((np.ones(len(links)), links, offsets), shape=(count, len(capacity)))
    # The engine's precision is relative to its clock, and starts may be timestamps.
    origin = start.min(initial=np.inf)
    tasks = Tasks(start - origin, np.zeros(count), size, route, np.zeros(count, np.int64), np.empty((0, 2), np.int64))
    elapsed = run(tasks, [Links(capacity, matrix)], any_bottleneck=True).finish
    with np.errstate(over="ignore"):
        finish = np.where(elapsed == tasks.start, start, np.maximum(start, origin + elapsed))
    if (endless := np.isinf(finish)).any():
        raise ValueError(f"flow {endless.argmax()} would finish later than a float can hold; check the units")
    return finish


def _amounts(values: Any, name: str, owner: str, *, finite: bool) -> Floats:
    rule = f"it must be {'a finite' if finite else 'a'} number, 0 or more"
    if hasattr(values, "__array__"):
        values = np.asarray(values)
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuf":
        _check_count(len(values), FLOWS, f"{owner}s")
        amounts = values.astype(np.float64)
    else:
        values = _listed(values, f"each {owner} needs one number as its {name}")
        try:
            amounts = np.frombuffer(struct.Struct(f"{len(values)}d").pack(*values))
        except struct.error:
            index = _first_misfit(values, "d")
            raise ValueError(f"{owner} {index} has the {name} {values[index]!r:.40}; {rule}") from None
    if amounts.size and not (amounts.min() >= 0 and (not finite or amounts.max() < np.inf)):
        index = int(np.argmax(~(amounts >= 0) | (np.isinf(amounts) & finite)))
        raise ValueError(f"{owner} {index} has the {name} {amounts[index]}; {rule}")
    return amounts


def _hops(routes: Routes) -> tuple[Ints, Ints]:
    """The routes end to end: flow f crosses `links[offsets[f] : offsets[f + 1]]`."""
    if isinstance(routes, np.ndarray) and routes.ndim == 2 and np.can_cast(routes, np.int64) and routes.dtype != bool:
        _check_count(len(routes), FLOWS, "flows")
        _check_count(routes.size, HOPS, "links in all the routes")
        return np.arange(len(routes) + 1) * routes.shape[1], routes.astype(np.int64, "C").view(np.ndarray).ravel()
    listed = _listed(routes, "routes must be a list of link indexes for each flow")
    try:
        lengths = _integers([0, *map(len, listed)])
    except TypeError:
        listed = [_listed(links, f"flow {flow} needs a list of link indexes") for flow, links in enumerate(listed)]
        lengths = _integers([0, *map(len, listed)])
    _check_count(lengths.sum(dtype=float), HOPS, "links in all the routes")
    offsets, hops = lengths.cumsum(), list[Any]()
    for route in listed:
        hops.extend(route)
    try:
        links = _integers(hops)
        misfit = next((hop for hop in np.flatnonzero(links <= 1).tolist() if isinstance(hops[hop], bool)), None)
    except (TypeError, OverflowError):
        misfit = _first_misfit(hops, "q")
    if misfit is not None:
        raise ValueError(f"flow {_flow_of(offsets, misfit)} uses link {hops[misfit]!r:.40}, which is not an index")
    return offsets, links


def _listed(values: Any, demand: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not np.iterable(values):
        raise ValueError(f"{demand}, not {values!r:.40}")
    # A generator may never end.
    known: Any = values if isinstance(values, Sized) else list(islice(values, FLOWS + 1))
    _check_count(len(known), FLOWS, "flows or links")
    if isinstance(known, list):
        return known
    return known.tolist() if isinstance(known, np.ndarray) else list(known)


def _check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"there are more {what} than the limit of {limit:,}")


def _integers(values: list[Any]) -> Ints:
    """Unlike numpy, `array` takes no text or fraction for an index. It reads unsigned ones three times as fast."""
    try:
        return np.asarray(array("I", values)).astype(np.int64)
    except OverflowError:
        return np.asarray(array("q", values))


def _first_misfit(values: Sequence[Any], code: str) -> int:
    for index, value in enumerate(values):
        try:
            struct.pack(code, value)
        except (struct.error, TypeError):
            return index
    raise AssertionError("every value fits")


def _flow_of(offsets: Ints, hop: int) -> int:
    return int(np.searchsorted(offsets, hop, side="right")) - 1


def _check_links(offsets: Ints, links: Ints, capacity: Floats, size: Floats) -> None:
    def refuse(hops: NDArray[np.bool_], reason: str) -> ValueError:
        hop = int(hops.argmax())
        return ValueError(f"flow {_flow_of(offsets, hop)} uses link {links[hop]}, {reason}")

    if links.size and not 0 <= links.min() <= links.max() < len(capacity):
        raise refuse((links < 0) | (links >= len(capacity)), f"but there are {len(capacity)} links, numbered from 0")
    if not capacity.all() and (stuck := (capacity[links] == 0) & (size > 0).repeat(np.diff(offsets))).any():
        raise refuse(stuck, "whose capacity is 0, so it would never finish")


def _in_safe_units(capacity: Floats, size: Floats) -> tuple[Floats, Floats]:
    """A power of two as the unit of bytes changes no digit of any time."""
    amounts = np.concatenate((capacity, size))
    amounts = amounts[(amounts > 0) & (amounts < np.inf)]
    if not amounts.size:
        return capacity, size
    least, most = amounts.min(), amounts.max()
    low, high = np.frexp([least, most])[1].tolist()
    if max(-low, high) <= _WIDEST_EXPONENT:
        return capacity, size
    if high - low > 2 * _WIDEST_EXPONENT:
        raise ValueError(f"the sizes and capacities run from {least} to {most}, which is too wide for a float")
    return np.ldexp(capacity, -(low + high) // 2), np.ldexp(size, -(low + high) // 2)


@entry_point
def _find_first_alike(offsets: Ints, links: Ints, table: Ints, first: Ints) -> None:
    """For each flow, the first with the same route: the engine solves once for them all. `table` is a hash table."""
    for flow in range(len(first)):
        code = np.uint64(0)
        for hop in range(offsets[flow], offsets[flow + 1]):
            code = (code + np.uint64(links[hop] + 1)) * _GOLDEN
        slot = np.int64((code >> np.uint64(32)) * np.uint64(len(table)) >> np.uint64(32))
        while table[slot] >= 0 and not _alike(offsets, links, table[slot], flow):
            slot = (slot + 1) % len(table)
        if table[slot] < 0:
            table[slot] = flow
        first[flow] = table[slot]


@compiled
def _alike(offsets: Ints, links: Ints, one: int, other: int) -> bool:
    length = offsets[one + 1] - offsets[one]
    if length != offsets[other + 1] - offsets[other]:
        return False
    hop = 0
    while hop < length and links[offsets[one] + hop] == links[offsets[other] + hop]:
        hop += 1
    return bool(hop == length)
