"""How an `allocate` answer fills the nodes, and what it leaves stranded on them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from icdsl.answer import Answer
from icdsl.base import hostlist
from icdsl.base.units import NUMBER
from icdsl.report.charts import Chart, Tiles, stacked
from icdsl.report.parts import MOST_ROWS, Section, Table, clipped, counted, figure

Node = Mapping[str, Any]
#: Devices by who has them.
Contents = dict[str, float]

#: The jobs that have a colour of their own.
_COLOURS = 10
#: No job's name can be mistaken for one of these.
_RUNNING, _OTHERS, _FREE = "(running)", "(other jobs)", "(free)"
#: The most that a node has free in each class of stranding.
_SCRAPS = {"under 1": 1 - 1e-6, "1": 2 - 1e-6, "2 or 3": 4 - 1e-6, "4 or more": float("inf")}
_CAUSES = ("beside free CPUs", "with no CPU left")


def sections(answer: Answer) -> Iterator[Section]:
    nodes = [node for node in answer.details["nodes"] if node["devices"]]
    if nodes:
        yield _filled(nodes, answer.plan.get("placements", ()), answer.details.get("idle_nodes", 0))
    if stranded := [node for node in nodes if node["free"]]:
        yield _stranded(stranded)


def _filled(nodes: Sequence[Node], placements: Sequence[Mapping[str, Any]], idle: int) -> Section:
    held: dict[tuple[str, str], Contents] = defaultdict(lambda: defaultdict(float))
    sizes: Contents = defaultdict(float)
    for each in (each for each in placements if each["devices"]):
        held[each["cluster"], each["node"]][each["job"]] += len(each["devices"]) * each["share"]
        sizes[each["job"]] += len(each["devices"]) * each["share"]
    largest = sorted(sizes, key=lambda job: -sizes[job])[:_COLOURS]
    contents = [_contents(node, held[node["cluster"], node["node"]], largest) for node in nodes]
    note = "Each box is a node's devices."
    if len(nodes) <= MOST_ROWS:
        several = len({node["cluster"] for node in nodes}) > 1
        boxes = [(f"{n['cluster']}: " * several + n["node"], own) for n, own in zip(nodes, contents, strict=True)]
    else:
        boxes, left_out = _summarized(nodes, contents)
        note = "Each box is the mean of nodes that are alike in type, in size and in who has most of them."
        note += f" The rarest, {counted(left_out, 'node')} in all, are left out." * bool(left_out)
    note += f" The {_COLOURS} largest of {len(sizes):,} jobs are named." * (len(sizes) > _COLOURS)
    note += f" {counted(idle, 'node is', 'nodes are')} wholly idle, and not shown." * bool(idle)
    tiles = Tiles(boxes, [*largest, _OTHERS, _RUNNING, _FREE], (_FREE, _RUNNING, _OTHERS))
    return Section("Nodes filled by job", chart=tiles, note=note)


def _contents(node: Node, jobs: Contents, named: Sequence[str]) -> Contents:
    others = sum(amount for job, amount in jobs.items() if job not in named)
    running = round(node["devices"] - node["free"] - sum(jobs.values()), 5)
    return {_RUNNING: running, **{job: jobs[job] for job in named if job in jobs}, _OTHERS: others, _FREE: node["free"]}


def _summarized(nodes: Sequence[Node], contents: Sequence[Contents]) -> tuple[list[tuple[str, Contents]], int]:
    """The commonest groups of like nodes, and how many nodes are in none of them."""
    groups: dict[tuple[str, int, str, bool], list[Contents]] = defaultdict(list)
    for node, own in zip(nodes, contents, strict=True):
        groups[node["type"], node["devices"], max(own, key=own.__getitem__), node["free"] > 0].append(own)
    commonest = sorted(groups.items(), key=lambda group: -len(group[1]))[:MOST_ROWS]
    boxes = []
    for (kind, devices, _, _), members in commonest:
        total: Contents = defaultdict(float)
        for own in members:
            for owner, amount in own.items():
                total[owner] += amount / len(members)
        in_order = sorted(total.items(), key=lambda item: (item[0] != _RUNNING, item[0] == _FREE, item[0] == _OTHERS))
        boxes.append((f"{counted(len(members), 'node')} of {devices} {kind}", dict(in_order)))
    return boxes, len(nodes) - sum(len(members) for _, members in commonest)


def _stranded(nodes: Sequence[Node]) -> Section:
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: (node["type"], node["free"])):
        groups[node["type"], next(name for name, most in _SCRAPS.items() if node["free"] <= most)].append(node)
    bars, rows = [], []
    for (kind, scrap), own in groups.items():
        starved = sum(node["free"] for node in own if node["cpus_left"] is not None and node["cpus_left"] < 1)
        free, names = sum(node["free"] for node in own), hostlist.compress([node["node"] for node in own[:MOST_ROWS]])
        bars.append((f"{kind}, {scrap} free", stacked(dict(zip(_CAUSES, (free - starved, starved), strict=True)))))
        rows.append([clipped(kind), scrap, figure(len(own)), figure(free), figure(starved), clipped(names)])
    chart = Chart(NUMBER, bars[:MOST_ROWS], _CAUSES, totals=[row[3] for row in rows[:MOST_ROWS]])
    table = Table(("type", "free on each node", "nodes", "stranded", _CAUSES[1], "such as"), rows, {2, 3, 4})
    note = "Devices left free on nodes that are in use, by how many a node has. No job of whole nodes can have them."
    return Section("What is stranded", table, chart, note)
