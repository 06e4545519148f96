"""What an answer says of the network that it ran on, as `details.network` holds it. A null time never comes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct, field


@dataclass(frozen=True)
class FabricFigures:
    shape: str
    switches: int
    #: Switch ports in use.
    ports: int
    cables: int
    #: Cables on the longest of the shortest paths between nodes.
    diameter: int
    #: Bandwidth in one direction between two halves of the nodes: those in order, or for a grid the worst axis.
    bisection: float


@dataclass(frozen=True, kw_only=True)
class Bottleneck:
    link: str
    tier: str
    #: The bytes that it carried over those that it could have, from time 0 to the end.
    utilization: float
    #: The time that the transfers which it limited took, over what each would take alone on a non-blocking fabric.
    slowdown: float = math.inf
    #: The bytes of those who put most on it.
    shared_by: Mapping[str, float]


@dataclass(frozen=True)
class TierUtilization:
    """The mean over a tier's capacity, and the busiest link's."""

    mean: float
    peak: float


@dataclass(frozen=True)
class EcmpTimes:
    median: float
    worst: float
    seeds: Mapping[str, float]


@dataclass(frozen=True)
class ClassTimes:
    """Of a traffic class's transfers, leaving out any that are cut off."""

    finish: float
    #: The time that they take, over what they would take from the same starts if no other class sent anything.
    slowdown: float = math.inf


class PortQueue(Struct, frozen=True):
    """One class's egress queue at its longest. At `limit`, the port pauses, withholds credits, or drops."""

    port: str
    traffic_class: str = field(name="class")
    flows: int
    round_trip: float
    queue: float
    delay: float
    limit: float
    stable: bool
    pauses: bool
    drops: bool


@dataclass(frozen=True)
class BufferCycle:
    traffic_class: str
    #: Switches and relaying nodes, each of which waits for the next. The last is the first again.
    places: tuple[str, ...]


@dataclass(frozen=True)
class EcnThresholds:
    kmin: float
    kmax: float
    pmax: float


@dataclass(frozen=True)
class LosslessDetails:
    queues: tuple[PortQueue, ...]
    victims: tuple[str, ...]
    cycles: tuple[BufferCycle, ...]
    suggested_ecn: EcnThresholds | None = None


@dataclass(frozen=True)
class BillLine:
    """Parts of one type. `cost` and `power` are of them all."""

    #: "switch", "nic", "cable" or "optics".
    kind: str
    item: str
    count: int
    cost: float
    power: float


@dataclass(frozen=True)
class MapVertex:
    """`count` consecutive nodes or switches."""

    tier: str
    first: str
    last: str
    count: int


class MapEdge(NamedTuple):
    """The cables between two vertices or within one: their mean utilization, and that of the busiest direction."""

    first: int
    second: int
    cables: int
    mean: float
    peak: float


class FabricMap(Struct, frozen=True, omit_defaults=True):
    """A flat torus has `columns`."""

    places: tuple[MapVertex, ...]
    links: tuple[MapEdge, ...]
    columns: int | None = None


class NetworkDetails(Struct, frozen=True, omit_defaults=True):
    """A simulation gives all but the bill and the `design`, which is the cluster in words."""

    design: str | None = None
    fabric: FabricFigures | None = None
    bottlenecks: tuple[Bottleneck, ...] | None = None
    utilization: Mapping[str, TierUtilization] | None = None
    ecmp: EcmpTimes | None = None
    host_core_seconds: float | None = None
    classes: Mapping[str, ClassTimes] | None = None
    lossless: LosslessDetails | None = None
    bill: tuple[BillLine, ...] | None = None
