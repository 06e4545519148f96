"""The sections of a `place` answer for serving."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.units import SHARE, TIME
from icdsl.base.wording import counted
from icdsl.questions.place.details import (
    Balance,
    ExpertCopy,
    ServedLayer,
    ServingDetails,
    ServingFacts,
    TrainingDetails,
)
from icdsl.questions.place.plan import ServingPlan
from icdsl.report.charts import Axis, Heat, Plot, Point, Series, Shades
from icdsl.report.parts import MOST_ROWS, Section, Table, figure

_LOAD = Shades(
    "load over the mean", (0.5, 0.8, 0.95, 1.05, 1.2, 1.5), ("-50 %", "-20 %", "-5 %", "+5 %", "+20 %", "+50 %")
)
#: A plan within the usual shades' middle one would be a blank.
_FINE_LOAD = Shades(_LOAD.title, (0.9, 0.97, 0.99, 1.01, 1.03, 1.1), ("-10 %", "-3 %", "-1 %", "+1 %", "+3 %", "+10 %"))


def headline(answer: Answer) -> str:
    if "imbalance" not in answer.metrics:
        return ""
    above = answer.metrics["imbalance"] - 1
    load = f"{figure(above, SHARE)} more than the mean" if round(above, 4) > 0 else "no more than the mean"
    copies = decode(answer.details, ServingDetails, "details").copies
    devices = [held for held in decode(answer.plan, ServingPlan, "plan").layers[0].devices if held]
    moves = f"After {counted(len(copies), 'expert is', 'experts are')} copied, the" if copies else "The"
    return f"{moves} busiest of {counted(len(devices), 'device')} carries {load}."


def sections(answer: Answer) -> Iterator[Section]:
    details = decode(answer.details, ServingDetails, "details")
    yield from device_loads(answer, details)
    if details.layers:
        yield _layers(details.layers, _balances(answer, details))
    if details.copies:
        yield _copies(details.copies, decode(answer.facts, ServingFacts, "facts").devices)
    if answer.baseline and details.baseline_layer_time is not None and "layer_time" in answer.metrics:
        times = ("this plan", answer.metrics["layer_time"]), (answer.baseline.name, details.baseline_layer_time)
        table = Table(("placement", "layer time"), [[name, figure(time, TIME)] for name, time in times], {1})
        yield Section("On the network", table, note="Dispatch, experts and combine, simulated.", brief=2)


def _balances(answer: Answer, details: ServingDetails | TrainingDetails) -> dict[str, Balance]:
    """Before, if that is known, and after."""
    before = f"before: {answer.baseline.name}" if answer.baseline else "before"
    named = {before: details.baseline_balance, "after: this plan": details.balance}
    return {name: balance for name, balance in named.items() if balance}


def device_loads(answer: Answer, details: ServingDetails | TrainingDetails) -> Iterator[Section]:
    if not (after := details.balance):
        return
    balances, layers, devices = _balances(answer, details), details.layers, after.devices
    peaks = [max(each) for each in zip(*(own.imbalance for own in balances.values()), strict=True)]
    shown = sorted(sorted(range(len(layers)), key=lambda at: -peaks[at])[:MOST_ROWS])
    panels = [(name, [own.loads[at] for at in shown]) for name, own in balances.items()]
    highest = max(load for _, cells in panels for row in cells for load in row)
    shades = _LOAD if highest > _LOAD.edges[-2] else _FINE_LOAD
    heat = Heat(shades, panels, [f"layer {layers[at].layer}" for at in shown], ("device 0", f"{devices - 1:,}"))
    note = "Each cell is one device's mean load in one layer. A layer waits for its busiest device, so grey is best."
    if (columns := len(after.loads[0])) < devices:
        note += f" A column shows the busiest of {-(-devices // columns):,} neighbours."
    if len(shown) < len(layers):
        note += f" These are the least balanced {len(shown)} of the {len(layers):,} layers."
    yield Section("Device load by layer", chart=heat, note=note)


def _layers(layers: Sequence[ServedLayer], balances: Mapping[str, Balance]) -> Section:
    worst = sorted(layers, key=lambda each: -each.imbalance)
    rows = [
        [
            str(each.layer),
            f"{each.imbalance:.4f}",
            f"{each.worst_imbalance:.4f}",
            *(figure(count) for count in (each.most_replicas, each.copies) if count is not None),
        ]
        for each in worst
    ]
    columns = ("layer", "imbalance", "worst window", "most replicas", "copies")[: len(rows[0])]
    numbers = [each.layer for each in layers]
    series = [
        Series(name, [Point(at, value - 1) for at, value in zip(numbers, own.imbalance, strict=True)])
        for name, own in reversed(list(balances.items()))
    ]
    is_telling = len(layers) > 1 and any(point.y > 1e-6 for each in series for point in each.points)
    chart = Plot(Axis("layer"), Axis("busiest device above the mean", SHARE), series) if is_telling else None
    note = "Imbalance is the busiest device's load over the mean. In the table the least balanced layers come first."
    return Section("Layers", Table(columns, rows, range(len(columns))), chart, note, brief=4)


def _copies(copies: Sequence[ExpertCopy], names: Sequence[str]) -> Section:
    rows = [
        [
            str(each.layer),
            str(each.expert),
            "the checkpoint" if each.source is None else names[each.source],
            names[each.target],
            str(each.slot),
        ]
        for each in copies
    ]
    busiest, count = Counter(each.target for each in copies).most_common(1)[0]
    note = f"Device {names[busiest]} receives the most, {count:,}. Every source is read before any slot is written."
    return Section("Copies to make", Table(("layer", "expert", "from", "to", "slot"), rows, {0, 1, 4}), None, note, 4)
