"""The sections of any answer that ran on a network."""

from collections.abc import Iterator, Mapping, Sequence

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import BANDWIDTH, BYTES, MONEY, NUMBER, POWER, SHARE, TIME
from icdsl.base.wording import first_few
from icdsl.network.details import (
    BillLine,
    Bottleneck,
    ClassTimes,
    FabricFigures,
    NetworkDetails,
    PortQueue,
    TierUtilization,
)
from icdsl.report.charts import Chart, stacked
from icdsl.report.parts import Section, Table, clipped, factor, figure, readings
from icdsl.report.sections import fabric
from icdsl.spec.lossless import LOSSLESS_METRICS
from icdsl.spec.network import CLUSTER_METRICS, STEP_METRICS, TOKEN_METRICS

_COSTS = (*CLUSTER_METRICS, *STEP_METRICS, *TOKEN_METRICS, "network_cost", "network_power")
#: Of the transfers on a link, those that are named.
_CARRIED = 3


def details_of(answer: Answer) -> NetworkDetails:
    return decode(answer.details.get("network") or {}, NetworkDetails, "details", "network")


def cost_sections(answer: Answer, brief: int = 0) -> Iterator[Section]:
    costs, bill = readings(answer, _COSTS), details_of(answer).bill
    if costs:
        yield Section("Cost and energy", readings=costs)
    if bill:
        yield Section("The network's bill of materials", _bill(bill), brief=brief)


def sections(answer: Answer) -> Iterator[Section]:
    network = details_of(answer)
    if answer.question != "simulate":
        yield from cost_sections(answer)
        yield from fabric.sections(answer)
    if network.bottlenecks:
        # Where the network is not the question, a link that matters is a finding already.
        yield _bottlenecks(network.bottlenecks, 3 if answer.question == "simulate" else 0)
    if network.utilization:
        yield _utilization(network.utilization, network.host_core_seconds)
    if network.ecmp:
        yield _seeds(network.ecmp.seeds)
    if lossless := readings(answer, LOSSLESS_METRICS):
        queues = network.lossless.queues if network.lossless else ()
        note = (
            "The ports with the longest queues, each at its worst. Past the limit, a port pauses or drops."
            if queues
            else ""
        )
        yield Section("Queues, pauses and loss", _queues(queues) if queues else None, note=note, readings=lossless)
    if network.classes:
        yield _classes(network.classes)
    if answer.question == "simulate":
        yield from cost_sections(answer)
    if network.fabric:
        yield _fabric(network.fabric)


def _bottlenecks(links: Sequence[Bottleneck], brief: int) -> Section:
    rows = [
        [
            link.link,
            link.tier,
            figure(link.utilization, SHARE),
            factor(link.slowdown),
            first_few([f"{clipped(name)} ({figure(size, BYTES)})" for name, size in link.shared_by.items()], _CARRIED),
        ]
        for link in links
    ]
    note = "Slowdown compares the transfers that a link limits with each alone on a non-blocking fabric."
    table = Table(("link", "tier", "used", "slowdown", "carries"), rows, {2, 3})
    return Section("Bottlenecks", table, note=note, brief=brief)


def _utilization(tiers: Mapping[str, TierUtilization], core_seconds: float | None) -> Section:
    rows = [[tier, figure(used.mean, SHARE), figure(used.peak, SHARE)] for tier, used in tiers.items()]
    bars = [(tier, stacked({"mean": used.mean, "busiest link": used.peak - used.mean})) for tier, used in tiers.items()]
    chart = Chart(SHARE, bars, ["mean", "busiest link"], [("full", 1)], [row[2] for row in rows])
    note = "The bytes that links carried, over those that they could have in the whole run."
    note += f" The transport took {figure(core_seconds, TIME)} of the hosts' cores." if core_seconds else ""
    return Section("Utilization by tier", Table(("tier", "mean", "busiest link"), rows, {1, 2}), chart, note)


def _seeds(times: Mapping[str, float]) -> Section:
    table = Table(("seed", "time"), [[seed, figure(time, TIME)] for seed, time in times.items()], {0, 1})
    return Section("ECMP", table, note="Each seed hashes the flows to other paths. The answer is the median seed's.")


def _queues(queues: Sequence[PortQueue]) -> Table:
    def state(queue: PortQueue) -> str:
        troubles = {"oscillates": not queue.stable, "pauses": queue.pauses, "drops": queue.drops}
        return ", ".join(word for word, holds in troubles.items() if holds) or "steady"

    figures = {"flows": NUMBER, "queue": BYTES, "limit": BYTES, "delay": TIME}
    rows = [
        [
            queue.port,
            clipped(queue.traffic_class),
            *(figure(getattr(queue, key), unit) for key, unit in figures.items()),
            state(queue),
        ]
        for queue in queues
    ]
    return Table(("port", "class", *figures, "state"), rows, range(2, 2 + len(figures)))


def _classes(classes: Mapping[str, ClassTimes]) -> Section:
    rows = [[clipped(name), figure(own.finish, TIME), factor(own.slowdown)] for name, own in classes.items()]
    table = Table(("class", "finish", "slowdown"), rows, {1, 2})
    note = "Slowdown compares each class with how it would run without the others."
    return Section("Traffic classes", table, note=note, brief=len(rows))


def _fabric(own: FabricFigures) -> Section:
    counts = map(figure, (own.switches, own.ports, own.cables, own.diameter))
    cells = [own.shape, *counts, figure(own.bisection, BANDWIDTH)]
    return Section("Fabric", Table(list(vars(own)), [cells], range(1, len(cells))))


def _bill(lines: Sequence[BillLine]) -> Table:
    cost, power = sum(line.cost for line in lines), sum(line.power for line in lines)
    rows = [
        [clipped(line.item), figure(line.count), figure(line.cost, MONEY), figure(line.power, POWER)]
        for line in sorted(lines, key=lambda line: -line.cost)
    ]
    total = ["in all", "", figure(cost, MONEY), figure(power, POWER)]
    return Table(("item", "count", "cost", "power"), [total, *rows], {1, 2, 3}, marked={0})
