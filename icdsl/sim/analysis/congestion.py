"""A run's queues, pauses and losses as an answer's metrics, findings and details."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from icdsl.answer import Finding
from icdsl.base.arrays import Bools, Ints
from icdsl.base.diagnostics import Severity
from icdsl.base.units import BANDWIDTH, BYTES, LENGTH, SHARE, TIME, show
from icdsl.base.wording import counted, first_few
from icdsl.network.details import EcnThresholds, LosslessDetails, PortQueue
from icdsl.sim.analysis.deadlock import deadlocks, place_name
from icdsl.sim.lossless.marking import thresholds
from icdsl.sim.lossless.outcome import Congestion
from icdsl.sim.sampled.sampling import BRIEF, NEGLIGIBLE
from icdsl.sim.scenario import Simulation

_MOST_SHOWN, _MOST_PLACES_SHOWN = 5, 24
_REMEDY = "`tune = true` in a `simulate` searches for better thresholds"
_APPROXIMATIONS = {
    "by_port": "DCQCN was simulated at each congested port alone, with its flows as alike, and not on the whole fabric",
    "estimate": (
        f"ports are congested for under {show(BRIEF, SHARE)} of the time and none nears a pause, so their queues are "
        "estimated and DCQCN's idle time is left out; `--exact` simulates it"
    ),
}


class CongestionReport:
    def __init__(self, simulation: Simulation, congestion: Congestion) -> None:
        self._graph, self._ports, self._congestion = simulation.graph, simulation.ports, congestion
        self._topology, self._ethernet = self._ports.topology, self._ports.transport.link_layer == "ethernet"
        queues = self._congestion.queues[np.argsort(-self._congestion.queues["length"], kind="stable")]
        #: The longest first.
        self._queues = queues[(queues["length"] > 0) | (queues["resent"] > 0)]
        self._deadlocks = deadlocks(simulation)
        self._remedy = "no thresholds that were tried avoid it" if self._ports.tuned else _REMEDY
        self._victims = self._owners(self._congestion.victims[:, 1])

    def metrics(self) -> dict[str, float]:
        ports, queues = self._ports, self._queues
        return {
            "max_queue": float(queues["length"].max(initial=0)),
            "queue_delay": float((queues["length"] / queues["rate"]).max(initial=0)),
            "unstable_ports": self._count(queues["unstable"]),
            "pfc_ports": self._count(queues["pausing"] > 0),
            "pfc_victims": len(self._victims),
            "deadlock_cycles": self._deadlocks.components,
            "headroom_shortfall": ports.headroom.shortfall if self._ethernet else 0.0,
            "retransmitted": self._congestion.retransmitted,
            "dcbx_mismatches": int(ports.pfc.mismatched.any(1).sum()) if self._ethernet else 0,
        }

    def findings(self) -> Iterator[Finding]:
        if self._ethernet:
            for part in (self._mismatches, self._shortfalls, self._pauses, self._marking, self._loss):
                yield from part()
        yield from self._cycles()
        if self._ethernet and self._congestion.model in _APPROXIMATIONS and self._queues["marked"].any():
            yield Finding("note", "approximate", _APPROXIMATIONS[self._congestion.model])
        if self._congestion.examined < 1:
            message = (
                f"queue lengths were sampled over {show(self._congestion.examined, SHARE)} of the congested time, in "
                "its longest busy periods; losses are scaled up from those, a briefer queue may be missed, and "
                "`--exact` samples up to 100 times as many"
            )
            yield Finding("note", "approximate", message)

    def details(self) -> LosslessDetails:
        first = np.sort(np.unique(self._queues[["link", "class"]], return_index=True)[1])
        queues = tuple(map(self._describe, self._queues[first[:_MOST_SHOWN]]))
        tuned = EcnThresholds(*thresholds(self._ports.transport.ecn, 0)) if self._ports.tuned else None
        return LosslessDetails(queues, tuple(self._victims), tuple(self._deadlocks.cycles), tuned)

    def _describe(self, queue: Any) -> PortQueue:
        return PortQueue(
            port=self._ports.table.name(queue["link"]),
            traffic_class=self._ports.classes[queue["class"]].name,
            flows=int(queue["flows"]),
            round_trip=float(queue["round_trip"]),
            queue=float(queue["length"]),
            delay=float(queue["length"] / queue["rate"]),
            limit=float(queue["limit"]),
            stable=not queue["unstable"],
            pauses=bool(queue["pausing"] if self._ethernet else queue["length"] >= queue["limit"]),
            drops=bool(queue["resent"]),
        )

    def _count(self, chosen: Bools) -> int:
        return int(self._ports.width[np.unique(self._queues["link"][chosen])].sum())

    def _at(self, queue: Any) -> str:
        name, flows = self._ports.classes[queue["class"]].name, queue["flows"]
        of_class = f" of class `{name}`" if len(self._ports.classes) > 1 else ""
        return f"{self._ports.table.name(queue['link'])}, with {flows:,} flow{'s' * int(flows > 1)}{of_class}"

    def _is_stated(self, queues: Any) -> Any:
        """Whether the spec says where they pause."""
        return np.isfinite(self._ports.xoff[queues["class"]]) | self._ports.stated[self._ports.tail[queues["link"]]]

    def _limit(self, queue: Any) -> str:
        assumed = " (assumed, since there is no `buffer` or `xoff`)" * (not self._is_stated(queue))
        return f"pauses begin near {show(queue['limit'], BYTES)}{assumed}"

    def _owners(self, tasks: Ints) -> list[str]:
        return [self._graph.names[owner] for owner in np.unique(self._graph.owner[tasks])]

    def _cable(self, cable: int) -> list[str]:
        return [self._topology.vertex_name(end) for end in self._topology.cables.ends[cable]]

    def _mismatches(self) -> Iterator[Finding]:
        pfc = self._ports.pfc
        for index, each in enumerate(self._ports.classes):
            if not len(cables := np.flatnonzero(pfc.mismatched[:, index])):
                continue
            names, pauses = self._cable(cables[0]), pfc.ends[cables[0], :, index]
            if pauses.any():
                cause = f"{names[pauses.argmax()]} has PFC for it, and {names[pauses.argmin()]} has not"
                cause += "; give both ends the same `pfc`, or make only the one that is wrong `willing`"
            else:
                cause = f"{names[0]} and {names[1]} agree to have no PFC for it"
            message = f"DCBX leaves class `{each.name}` lossy on {counted(len(cables), 'cable')}: {cause}"
            yield Finding("warning", "dcbx-mismatch", message)

    def _shortfalls(self) -> Iterator[Finding]:
        headroom, cables, effect = self._ports.headroom, self._topology.cables, "so a pause there drops packets"
        for index, each in enumerate(self._ports.classes):
            if (short := headroom.port_shortfall[:, index]).any():
                worst = int(short.argmax())
                message = (
                    f"class `{each.name}` has too little `headroom` on {counted(int((short > 0).sum()), 'cable')}, "
                    f"{effect}: the {show(cables.length[worst], LENGTH)} at {show(cables.bandwidth[worst], BANDWIDTH)} "
                    f"between {' and '.join(self._cable(worst))} need {show(headroom.need[worst], BYTES)}, "
                    f"which is {show(short[worst], BYTES)} more"
                )
                yield Finding("warning", "headroom-shortfall", message)
        if (short := headroom.switch_shortfall).any():
            worst = int(short.argmax())
            switch, assumed = self._topology.switches[worst], "" if headroom.stated[worst] else "an assumed "
            message = (
                f"PFC headroom does not fit in {counted(int((short > 0).sum()), 'switch')}, {effect}: the "
                f"{switch.ports} ports in use on {switch.name} need {show(headroom.reserved[worst], BYTES)} of "
                f"{assumed or 'a '}`buffer` of {show(headroom.buffer[worst], BYTES)}; use a larger buffer, shorter "
                "cables or fewer lossless classes"
            )
            yield Finding("warning", "headroom-shortfall", message)

    def _pauses(self) -> Iterator[Finding]:
        pausing = self._queues["pausing"]
        if pausing.any():
            worst = self._queues[pausing.argmax()]
            message = (
                f"PFC fires before ECN has slowed the senders at {counted(self._count(pausing > 0), 'port')}: "
                f"at {self._at(worst)}, {self._limit(worst)}, and last {show(worst['pausing'], TIME)}; {self._remedy}"
            )
            matters = self._victims or self._is_stated(self._queues[pausing > 0]).any()
            yield Finding("warning" if matters else "note", "pfc-before-ecn", message)
        if self._victims:
            cause = self._ports.table.name(self._congestion.victims[0, 2])
            message = f"the pauses that {cause} sends upstream also slow {_first_few(self._victims)}, bound elsewhere"
            yield Finding("warning", "pfc-victims", message)

    def _marking(self) -> Iterator[Finding]:
        queues = self._queues
        if len(unstable := queues[queues["unstable"]]):
            worst = unstable[0]
            message = (
                f"DCQCN is unstable at {counted(self._count(queues['unstable']), 'port')}: at {self._at(worst)} and a "
                f"round trip of {show(worst['round_trip'], TIME)}, the queue keeps running dry; {self._remedy}"
            )
            yield Finding("warning", "ecn-unstable", message)
        if (marking := queues["marked"] & (queues["pausing"] == 0) & ~queues["unstable"]).any():
            worst = queues[marking][0]
            message = (
                f"ECN holds the queue at {counted(self._count(marking), 'port')}; the longest peaks at "
                f"{show(worst['length'], BYTES)}, or {show(worst['length'] / worst['rate'], TIME)}, at "
                f"{self._at(worst)}, and {self._limit(worst)}"
            )
            yield Finding("note", "ecn-queue", message)

    def _loss(self) -> Iterator[Finding]:
        queues, resent = self._queues, self._congestion.resent
        if len(losing := np.flatnonzero(resent)):
            worst = queues[queues["resent"].argmax()]
            message = (
                f"congestion drops packets at {counted(self._count(queues['resent'] > 0), 'port')}, for lack of "
                f"{'PFC' if worst['lossy'] else 'headroom'}, and {show(self._congestion.retransmitted, BYTES)} of "
                f"{_first_few(self._owners(losing))} is retransmitted; at {self._at(worst)}, "
                f"that adds {show(worst['resent'], SHARE)}"
            )
            yield Finding(_severity((resent[losing] / self._graph.tasks.size[losing]).max()), "packet-loss", message)

    def _cycles(self) -> Iterator[Finding]:
        if stuck := self._congestion.deadlock:
            message = (
                f"PFC deadlocks, and class `{self._ports.classes[stuck.traffic_class].name}` stops for good: "
                f"each is paused by the next in {_chain([place_name(self._ports, link) for link in stuck.links])}"
            )
            yield Finding("error", "deadlock", message)
        for cycle in self._deadlocks.cycles:
            message = (
                f"{'PFC' if self._ethernet else 'credit flow control'} can deadlock, since buffers of class "
                f"`{cycle.traffic_class}` wait for one another in the cycle {_chain(cycle.places)}"
            )
            yield Finding("warning", "deadlock-cycle", message)
        if not self._deadlocks.complete and not self._deadlocks.components:
            message = "no cycle of buffers was found, but only a random sample of the flows' paths was followed"
            yield Finding("note", "approximate", message)


def _chain(places: Sequence[str]) -> str:
    if len(places) > _MOST_PLACES_SHOWN:
        places = (*places[: _MOST_PLACES_SHOWN - 3], "...", *places[-2:])
    return " -> ".join(places)


def _severity(cost: float) -> Severity:
    return "warning" if cost > NEGLIGIBLE else "note"


def _first_few(names: list[str]) -> str:
    return first_few(names, _MOST_SHOWN, "`{}`")
