"""The sections of a `serve` answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from icdsl.answer import Answer
from icdsl.base.codec import decode, encode
from icdsl.base.hostlist import host_range
from icdsl.base.units import BYTES, MONEY, SHARE, TIME
from icdsl.base.wording import counted
from icdsl.questions.serve.details import (
    KV_CACHE_WAIT,
    CurvePoint,
    Details,
    GroupFigures,
    ReplicaSetting,
    TrafficFigures,
)
from icdsl.questions.serve.plan import Degrees, PlacedReplica, Plan
from icdsl.report.charts import Axis, Chart, Plot, Point, Series, stacked
from icdsl.report.parts import ABSENT, MOST_ROWS, Section, Table, clipped, figure, requirements
from icdsl.spec.serve import PERCENTILES

_LATENCIES = {"first_token_time": "TTFT", "token_time": "TPOT", "request_time": "whole request"}
_TAILS = {"first_token_time_p99", "token_time_p99"}
_MODES = {False: "colocated", True: "disaggregated"}
#: What a chart calls these keys of the details.
_LABELS = {KV_CACHE_WAIT: "wait for KV cache", "cache": "KV cache"}


def headline(answer: Answer) -> str:
    metrics, groups = answer.metrics, decode(answer.details, Details, "details").groups
    if not groups:
        return ""
    counts = Counter[str]()
    for group in groups:
        counts[group.role] += group.replicas
    roles = " and ".join(f"{count:,} {role}" for role, count in sorted(counts.items(), reverse=True))
    replicas = counted(counts["both"], "replica") if "both" in counts else f"{roles} replicas"
    cost = f", at {figure(metrics['cost_per_million_tokens'], MONEY)} a million" if "cost" in metrics else ""
    fleet, end = f"{replicas} on {counted(round(metrics['devices']), 'device')}", "_p99" * ("token_time_p99" in metrics)
    first, token = (figure(metrics[name + end], TIME) for name in ("first_token_time", "token_time"))
    times = f"with a first token in {first} and one more every {token}"
    fleet += " serves" if sum(counts.values()) == 1 else " serve"
    if end:
        return f"{fleet} {figure(metrics['requests_per_second'])} requests/s, {times} at the 99th percentile."
    return f"{fleet} {figure(metrics['tokens_per_second'])} tokens/s{cost}, {times}."


def sections(answer: Answer) -> Iterator[Section]:
    details = decode(answer.details, Details, "details")
    if groups := details.groups:
        yield _replicas(groups, bool(details.traffic))
        if details.traffic:
            yield _percentiles(answer, details.traffic)
    if details.curve and len(details.curve) > 1:
        yield _curve(details.curve, _limits(answer, "token_time"))
    if groups:
        yield _times(groups)
        if details.first_token and len(details.first_token) > 1:
            label = "mean request" if details.traffic else "slowest replica"
            yield _first_token(label, details.first_token, _limits(answer, "first_token_time"))
        yield _memory(groups)
        yield _devices(decode(answer.plan, Plan, "plan"))


def _limits(answer: Answer, metric: str) -> list[tuple[str, float]]:
    return [(f"required: {each.name}", each.value) for each in requirements(answer) if each.metric == metric]


def _split(parallel: Degrees) -> str:
    return ", ".join(f"{name} {size}" for name, size in encode(parallel).items() if name == "tensor" or size > 1)


def _layout(each: GroupFigures | ReplicaSetting | PlacedReplica) -> str:
    extras = {"spare expert": each.spare_experts, "draft token": each.draft_tokens}
    return ", ".join((_split(each.parallel), *(counted(count, name) for name, count in extras.items() if count)))


def _name(group: GroupFigures | ReplicaSetting) -> str:
    role = "" if group.role == "both" else f"{group.role} "
    return f"{group.replicas:,} × {role}{_layout(group)}"


def _labelled(parts: Mapping[str, float]) -> dict[str, float]:
    return {_LABELS.get(name, name): part for name, part in parts.items() if part}


def _percentiles(answer: Answer, traffic: TrafficFigures) -> Section:
    def cell(metric: str) -> str:
        limits = (f"{e.relation} {figure(e.value, TIME)}" for e in requirements(answer) if e.metric == metric)
        return figure(answer.metrics.get(metric), TIME) + "".join(f" (required {each})" for each in limits)

    ends = {"mean": "", **{f"p{each}": f"_p{each}" for each in PERCENTILES}}
    rows = [[label, *(cell(name + end) for end in ends.values())] for name, label in _LATENCIES.items()]
    note = (
        f"Of {counted(traffic.simulated, 'simulated request')} at {figure(traffic.rate)} a second, which is "
        f"{figure(traffic.rate / traffic.capacity, SHARE)} of what the plan can carry. {traffic.preempted:,} were "
        f"preempted, and {figure(answer.metrics.get('cache_hit_rate'), SHARE)} of the prompts' tokens were cached."
    )
    # The tails of TTFT and TPOT stay at the head too, for their ranges.
    covers = {f"{name}_p{each}" for name in _LATENCIES for each in PERCENTILES} - _TAILS
    table = Table(("latency", *ends), rows, range(1, 1 + len(ends)))
    return Section("Latency", table, note=note, brief=len(rows), covers=covers)


def _replicas(groups: Sequence[GroupFigures], at_a_rate: bool) -> Section:
    rows = [
        [
            each.role,
            f"{each.replicas:,}",
            clipped(each.device),
            _layout(each),
            f"{each.concurrency:,}",
            f"{each.room:,}",
            figure(each.requests_per_second),
            ABSENT if each.role == "decode" else figure(each.first_token_time, TIME),
            ABSENT if each.role == "prefill" else figure(each.token_time, TIME),
        ]
        for each in sorted(groups, key=lambda each: each.role == "decode")
    ]
    columns = ("role", "replicas", "device", "split", "concurrency", "KV capacity", "requests/s", "TTFT", "TPOT")
    fullest = "at its fullest, before any transfer; prefill that has rate to spare answers sooner"
    note = (
        f"Each row is one replica {'on average' if at_a_rate else fullest}. "
        "KV capacity is the requests that its KV cache holds. TTFT is time to first token, and TPOT time per "
        "output token."
    )
    return Section("Replicas", Table(columns, rows, {1, *range(4, len(columns))}), note=note, brief=8)


def _curve(points: Sequence[CurvePoint], limits: list[tuple[str, float]]) -> Section:
    def mix(point: CurvePoint) -> str:
        return clipped("; ".join(f"{_name(each)} at {each.concurrency:,}" for each in point.replicas))

    def at(point: CurvePoint, label: str) -> Point:
        return Point(point.token_time, point.tokens_per_second_per_device, label)

    series = [
        Series(name, own)
        for disaggregated, name in _MODES.items()
        if (own := [at(each, mix(each)) for each in points if each.disaggregate == disaggregated])
    ]
    series.append(Series("this plan", [at(each, "this plan") for each in points if each.chosen], "chosen"))
    times = [each.token_time for each in points]
    x = Axis("time per output token (TPOT)", TIME, limits, log=max(times) > 8 * min(times))
    figures = ("token_time", "tokens_per_second_per_device", "tokens_per_second", "cost_per_million_tokens")
    values: list[list[Any]] = [
        [_MODES[each.disaggregate], *(getattr(each, key) for key in figures), mix(each)] for each in points
    ]
    rows = [
        [name, figure(time, TIME), figure(each), figure(rate), figure(cost, MONEY), replicas]
        for name, time, each, rate, cost, replicas in values
    ]
    columns = ("prefill and decode", "TPOT", "tokens/s a device", "tokens/s", "a million tokens", "replicas")
    marked = {index for index, each in enumerate(points) if each.chosen}
    note = "Each point is the cost model's best plan for that TPOT, under the question's other limits."
    chart = Plot(x, Axis("tokens/s for each device"), series)
    return Section("Throughput against latency", Table(columns, rows, range(1, 5), values, marked), chart, note)


def _bars(
    groups: Sequence[GroupFigures], parts: Callable[[GroupFigures], Mapping[str, float]]
) -> tuple[list[tuple[str, Any]], list[str]]:
    """A row for each group, and the kinds of bar."""
    named = [(_name(each), _labelled(parts(each))) for each in groups]
    kinds = list(dict.fromkeys(kind for _, own in named for kind in own))
    return [(name, stacked({kind: own.get(kind, 0) for kind in kinds})) for name, own in named[:MOST_ROWS]], kinds


def _times(groups: Sequence[GroupFigures]) -> Section:
    own = [each for each in groups if each.role != "prefill"]
    totals = [figure(each.token_time, TIME) for each in own[:MOST_ROWS]]
    return Section("Time per output token", chart=Chart(TIME, *_bars(own, lambda each: each.time), totals=totals))


def _first_token(label: str, parts: Mapping[str, float], limits: list[tuple[str, float]]) -> Section:
    parts = _labelled(parts)
    chart = Chart(TIME, [(label, stacked(parts))], list(parts), limits)
    return Section("Time to first token", chart=chart, note="Prefill includes its queue and the handoff to decode.")


def _memory(groups: Sequence[GroupFigures]) -> Section:
    usable = dict.fromkeys((f"usable on {clipped(each.device)}", each.usable_memory) for each in groups)
    totals = [figure(sum(each.memory.values()), BYTES) for each in groups[:MOST_ROWS]]
    chart = Chart(BYTES, *_bars(groups, lambda each: each.memory), list(usable), totals)
    return Section("Memory of a device", chart=chart)


def _devices(plan: Plan) -> Section:
    def where(devices: Sequence[str]) -> str:
        nodes = list(dict.fromkeys(name.rpartition("/")[0] for name in devices))
        indexes = ", ".join(name.rpartition("/")[2] for name in devices)
        return clipped(host_range(nodes) if len(nodes) > 1 else f"{nodes[0]}: {indexes}")

    rows = [[str(at), each.role, _layout(each), where(each.devices)] for at, each in enumerate(plan.replicas)]
    return Section("Placement", Table(("replica", "role", "split", "devices"), rows, {0}))
