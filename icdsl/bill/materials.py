"""Counts the switches, NICs, cables and optics of a topology, and prices them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from icdsl.answer import Finding
from icdsl.base.units import LENGTH, show
from icdsl.base.wording import line_rate
from icdsl.lang import catalogue
from icdsl.network.details import BillLine
from icdsl.network.fabric.topology import Topology
from icdsl.spec import Part, Prices, Speed, Switch

_NAMES = {
    "port": "switch port",
    "nic": "NIC",
    "copper": "copper cable",
    "pluggable": "pluggable transceiver",
    "co_packaged": "co-packaged optical port",
}
#: A derived bandwidth may exceed the speed that it stands for by rounding.
_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Bill:
    lines: tuple[BillLine, ...]
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...]

    @property
    def cost(self) -> float:
        return math.fsum(line.cost for line in self.lines)

    @property
    def power(self) -> float:
        return math.fsum(line.power for line in self.lines)


def bill_of(topology: Topology) -> Bill:
    """Scale-up links come with the nodes, and so do NICs that have no cable."""
    fabric, usual = topology.fabric, catalogue("prices")
    assert isinstance(usual, Prices)
    prices = _PriceList(fabric.prices or usual, usual)
    media = (fabric.optics,) if isinstance(fabric.optics, str) else fabric.optics
    kinds = _cable_types(topology)
    lines = [*_switches(topology, prices), *_nics(topology, prices), *_cables(kinds, media, prices)]
    far = [kind for kind in kinds if _medium(kind, media, prices) == "long_haul"]
    estimated = not set(prices.listed.speeds).isdisjoint(usual.speeds)
    estimated |= any(not prices.lanes(kind.bandwidth)[0].long_haul for kind in far)
    assumptions = ["network_cost and network_power rest on the estimates in std.prices"] if estimated else []
    if far:
        assumptions.append("long-haul links are priced with their fibre, and without amplifiers and multiplexers")
    return Bill(_merged(lines), tuple(_findings(kinds, media, prices)), tuple(assumptions))


class _PriceList:
    def __init__(self, listed: Prices, usual: Prices) -> None:
        self.listed, self._usual = listed, usual
        self._speeds = sorted(listed.speeds, key=lambda speed: speed.bandwidth)

    def lanes(self, bandwidth: float) -> tuple[Speed, int]:
        """The slowest speed that carries the bandwidth; or the fastest, and how many of it are needed."""
        speed = next((each for each in self._speeds if bandwidth <= each.bandwidth * _SLACK), self._speeds[-1])
        return speed, math.ceil(bandwidth / speed.bandwidth / _SLACK)

    def long_haul(self, bandwidth: float) -> tuple[Speed, int]:
        """As `lanes`, in the catalogue if this list has no long-haul optics at that speed."""
        found = self.lanes(bandwidth)
        return found if found[0].long_haul else _PriceList(self._usual, self._usual).lanes(bandwidth)

    def line(self, kind: str, field: str, bandwidth: float, count: int) -> BillLine:
        speed, lanes = self.lanes(bandwidth)
        part: Part = getattr(speed, field)
        count *= lanes
        return BillLine(
            kind, f"{line_rate(speed.bandwidth)} {_NAMES[field]}", count, count * part.price, count * part.power
        )


@dataclass(frozen=True)
class _CableType:
    """Cables that are alike."""

    bandwidth: float
    length: float
    #: How many of a cable's two ends are at switches.
    switch_ends: int
    count: int


def _cable_types(topology: Topology) -> list[_CableType]:
    cables = topology.cables
    columns = (cables.bandwidth, cables.length, (cables.ends >= len(topology.nics.node)).sum(1))
    key = np.zeros(len(cables.length), np.int64)
    for column in columns:
        values, index = np.unique(column, return_inverse=True)
        key = key * len(values) + index
    _, first, counts = np.unique(key, return_index=True, return_counts=True)
    return [
        _CableType(*row) for row in zip(*(column[first].tolist() for column in columns), counts.tolist(), strict=True)
    ]


def _switches(topology: Topology, prices: _PriceList) -> Iterator[BillLine]:
    """A switch of a given number of ports is bought whole, and any other by the ports that are in use."""
    switch = topology.cables.ends.ravel() - len(topology.nics.node)
    speeds, speed = np.unique(topology.cables.bandwidth.repeat(2)[switch >= 0], return_inverse=True)
    pairs, counts = np.unique(switch[switch >= 0] * len(speeds) + speed, return_counts=True)
    used: list[list[tuple[float, int]]] = [[] for _ in topology.switches]
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        used[pair // len(speeds)].append((float(speeds[pair % len(speeds)]), count))
    alike = Counter((unit.type or Switch(), tuple(ports)) for unit, ports in zip(topology.switches, used, strict=True))
    for (model, ports), count in alike.items():
        if ports and (model.ports or model.bandwidth):
            ports = ((model.bandwidth or ports[-1][0], model.ports or model.ports_for(dict(ports))),)
        lines = [prices.line("switch", "port", each, count * number) for each, number in ports]
        if model.ports is None and model.price is None and model.power is None:
            yield from lines
        else:
            cost = sum(line.cost for line in lines) if model.price is None else count * model.price
            power = sum(line.power for line in lines) if model.power is None else count * model.power
            size = f"{model.ports}-port " if model.ports else ""
            yield BillLine("switch", f"{size}switch {model.name}".rstrip(), count, cost, power)


def _nics(topology: Topology, prices: _PriceList) -> Iterator[BillLine]:
    speeds, counts = np.unique(topology.nics.bandwidth[topology.nic_cables > 0], return_counts=True)
    for bandwidth, count in zip(speeds.tolist(), counts.tolist(), strict=True):
        yield prices.line("nic", "nic", bandwidth, count)


def _medium(kind: _CableType, media: tuple[str, ...], prices: _PriceList) -> str:
    reach = prices.lanes(kind.bandwidth)[0].reach
    medium = next((each for each in media if each != "copper" or kind.length <= reach), "copper")
    return "long_haul" if medium != "copper" and kind.length > prices.listed.optical_reach else medium


def _fibre(count: int, length: float, prices: _PriceList) -> BillLine:
    return BillLine("cable", f"{show(length, LENGTH)} fibre", count, count * length * prices.listed.fibre, 0.0)


def _long_haul(kind: _CableType, prices: _PriceList) -> Iterator[BillLine]:
    """A link past every reach is regenerated on the way. Links of one length are taken to share a route."""
    speed, lanes = prices.long_haul(kind.bandwidth)
    links = kind.count * lanes
    part = min(speed.long_haul, key=lambda part: (math.ceil(kind.length / part.reach), part.price))
    count = 2 * links * math.ceil(kind.length / part.reach)
    yield _fibre(math.ceil(links / part.wavelengths), kind.length, prices)
    item = f"{line_rate(speed.bandwidth)} long-haul transceiver for {show(part.reach, LENGTH)}"
    yield BillLine("optics", item, count, count * part.price, count * part.power)


def _cables(kinds: list[_CableType], media: tuple[str, ...], prices: _PriceList) -> Iterator[BillLine]:
    """Only a switch has optics in its package: a NIC at the other end of the fibre takes a transceiver."""
    for kind in kinds:
        medium = _medium(kind, media, prices)
        if medium == "copper":
            yield prices.line("cable", "copper", kind.bandwidth, kind.count)
        elif medium == "long_haul":
            yield from _long_haul(kind, prices)
        else:
            yield _fibre(kind.count * prices.lanes(kind.bandwidth)[1], kind.length, prices)
            packaged = kind.switch_ends if medium == "co_packaged" else 0
            yield prices.line("optics", "co_packaged", kind.bandwidth, kind.count * packaged)
            yield prices.line("optics", "pluggable", kind.bandwidth, kind.count * (2 - packaged))


def _findings(kinds: list[_CableType], media: tuple[str, ...], prices: _PriceList) -> Iterator[Finding]:
    speeds = {kind: prices.lanes(kind.bandwidth) for kind in kinds}
    if set(media) == {"copper"} and (long := [kind for kind in kinds if kind.length > speeds[kind][0].reach]):
        worst = max(long, key=lambda kind: kind.length)
        speed = speeds[worst][0]
        message = (
            f"copper does not reach for {sum(kind.count for kind in long):,} of the cables, which are priced as if it "
            f"did: the longest is {show(worst.length, LENGTH)}, and the reach at {line_rate(speed.bandwidth)} is "
            f'{show(speed.reach, LENGTH)}; write `optics = ["copper", "pluggable"]`, or a shorter `cable_length`'
        )
        yield Finding("warning", "past-reach", message)
    if fast := [kind for kind in kinds if speeds[kind][1] > 1]:
        message = (
            f"the price list ends at {line_rate(speeds[fast[0]][0].bandwidth)}, "
            "so each faster link is priced as several of those"
        )
        yield Finding("note", "past-prices", message)


def _merged(lines: list[BillLine]) -> tuple[BillLine, ...]:
    alike: dict[tuple[str, str], list[BillLine]] = {}
    for line in sorted(lines, key=lambda line: ("switch", "nic", "cable", "optics").index(line.kind)):
        if line.count:
            alike.setdefault((line.kind, line.item), []).append(line)
    return tuple(
        BillLine(*key, *(sum(getattr(line, field) for line in same) for field in ("count", "cost", "power")))
        for key, same in alike.items()
    )
