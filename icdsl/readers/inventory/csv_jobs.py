"""Jobs as a CSV table: the pods of Alibaba's openb trace, Gavel's jobs, or one's own, waiting or running.

With `workload` and no `count`, as in Gavel's table, `gpus` counts workers of one device each, and a job with no name is
called by its `vc` and `row`.
"""

import re
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from icdsl.base import hostlist
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.tables import Header, aliases, column_name
from icdsl.base.units import TIME
from icdsl.readers.inventory.csv_nodes import AMOUNTS, COLUMNS, cpus_of, kind_of, memory_of
from icdsl.readers.inventory.listing import MOST_NODE_DEVICES, DeviceCount, Listing, NodeAllocation, Purpose, Times
from icdsl.readers.inventory.table import Record, require, rows
from icdsl.spec.hosts import Tenant
from icdsl.spec.job import Job, Tasks
from icdsl.spec.schema import Origin

#: What the public traces say of a job's past, which has no bearing on a plan.
_HISTORY = "qos pod_phase total_steps"
#: In seconds or, with no `_s`, with a unit. A pod of openb runs from `scheduled_time` to `deletion_time`.
_TIMES = {"submit_s": "arrival_s creation_time", "submit": "", "duration_s": "", "duration": ""}
_TIMES |= {"scheduled_time": "", "deletion_time": ""}
_COMMON = {"name": "job job_name job_id pod pod_name", **AMOUNTS, "gpu_milli": "", "share": "", "account": "team vc"}
_OF_TASKS = {"task": "", "count": "replicas", "types": "gpu_spec type model gpu_model gpu_type", "kinds": "kind"}
_OF_TASKS |= dict.fromkeys(("command", "image", "tolerations", "spread", "max_together"), "")
_OF_JOBS = dict.fromkeys(("value", "priority", "within", "partition", "namespace", "time_limit", "home", "domains"), "")
_OF_JOBS |= {
    "workload": "job_type",
    "time_limit_s": "",
    "after": "",
    "preemptible": "",
    "deadline": "",
    "deadline_s": "",
}
WAITING = aliases(_COMMON | _OF_TASKS | _OF_JOBS | _TIMES | dict.fromkeys(("row", *_HISTORY.split()), ""))
RUNNING = aliases(
    _COMMON
    | {"node": "nodes sn host hostname node_name", "indexes": "device_indexes gpu_index", "kind": ""}
    | dict.fromkeys((*_HISTORY.split(), "creation_time", "scheduled_time", "deletion_time", "arrival_s"), "")
)
#: Headings that only a table of nodes has, and those that only one of jobs has.
_ONLY_NODES = (COLUMNS.keys() - WAITING.keys() - RUNNING.keys()) - {"state", "status", "device", "device_type"}
_ONLY_JOBS = {"gpu_milli", "gpu_spec", "job", "job_name", "job_id", "job_type", "share", "indexes", "priority"}
_ONLY_JOBS |= {"command", "tolerations", "task", "within", "workload", "time_limit", "pod_name", "max_together"}
_ONLY_JOBS |= {"submit_s", "duration_s"}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
_NODE_NAMES = {heading for heading, column in RUNNING.items() if column == "node"}


def lists_jobs(header: Header) -> bool:
    """Whether a header that could be that of nodes has a column that only jobs have, and none that only nodes have."""
    headings = set(map(column_name, header.cells))
    return bool(headings & _ONLY_JOBS) and not headings & (_ONLY_NODES - {"nodename", "partitions"})


def purpose_of(header: Header, file: str) -> Purpose | None:
    """What a table lists, if its columns or else its file's name tell."""
    headings = set(map(column_name, header.cells))
    placed = not headings.isdisjoint(_NODE_NAMES)
    if not lists_jobs(header):
        name = PurePath(file).name.casefold()
        if headings & _ONLY_NODES or re.search("node|host|inventory|server|machine", name):
            return "nodes"
        if not re.search("job|queue|pending|running|task|pods", name):
            if either := sorted((headings - COLUMNS.keys()) & WAITING.keys()) + ["name"] * (
                placed and "name" in headings
            ):
                message = f"this table could list nodes or, by its column `{either[0]}`, jobs"
                remedy = "put `nodes` or `jobs` in the file's name"
                raise SpecError(Diagnostic("unknown-format", message, Span(file, header.line), remedy))
            return "nodes" if placed else None
    return "running" if placed else "waiting"


def read_waiting(text: str, header: Header, listing: Listing) -> None:
    """Rows with one name and different `task`s are one job. Rows that ask for the same share their blocks."""
    listing.format, listing.has_jobs = "a table of jobs", True
    if not lists_jobs(header) and not {"sn", *_ONLY_NODES}.isdisjoint(header.names):
        raise SpecError(
            Diagnostic("unknown-format", "this table lists nodes, not jobs", Span(listing.file, header.line))
        )
    require(header, listing, "name" if "row" not in header.names else "row")
    task_columns = [name for name in header.names if name in (*AMOUNTS, "gpu_milli", "share", *_OF_TASKS)]
    job_columns = [name for name in header.names if name in (*_OF_JOBS, "account")]
    # Gavel's `gpus` are the workers of a data-parallel job, which need not share a node.
    workers = "workload" in header.names and "count" not in header.names
    is_timed = not _TIMES.keys().isdisjoint(header.names)
    listing.gives_totals = "count" not in header.names
    groups: dict[tuple[str | None, ...], tuple[Tasks, ...]] = {}
    settings: dict[tuple[str | None, ...], dict[str, Any]] = {}
    blank: dict[tuple[str | None, ...], Job] = {}
    for row in rows(text, header, listing, WAITING):
        if (key := tuple(map(row.cells.get, task_columns))) not in groups:
            groups[key] = (_tasks(row, workers),)
        tasks = groups[key]
        if (key := tuple(map(row.cells.get, job_columns))) not in settings:
            settings[key] = _settings(row)
            blank[key] = Job(**settings[key])
            listing.check(blank[key], row.span)
        name = row.cells.get("name") or "-".join(filter(None, (row.text("account"), row.text("row"))))
        if not (row.cells.get("name") or row.text("row")):
            row.refuse("name", "given")
        elif (first := listing.waiting.get(name)) and row.text("task"):
            listing.waiting[name] = _joined(first, tasks[0], settings[key], row)
        else:
            listing.add_job(_copy(blank[key], name=name, origin=Origin(row.span, {}), tasks=tasks), row.span)
        if is_timed and name not in listing.times:
            listing.times[name] = _times(name, row)
    if any(each.submit for each in listing.times.values()):
        listing.note_times()


def _copy(job: Job, **changes: object) -> Job:
    """`dataclasses.replace` would set and convert each of a job's many fields again."""
    twin = object.__new__(Job)
    object.__setattr__(twin, "__dict__", vars(job) | changes)
    return twin


def _time(row: Record, column: str) -> float | None:
    if row.cells.get(seconds := f"{column}_s"):
        return row.number(seconds)
    return row.quantity(column, TIME) if column in row.cells else None


def _times(name: str, row: Record) -> Times:
    submit, duration = _time(row, "submit"), _time(row, "duration")
    if duration is None and (end := row.number("deletion_time")) is not None:
        duration = end - (row.number("scheduled_time") or submit or 0)
        if duration < 0:
            row.listing.error("bad-table", f"`{name[:80]}` ends before it starts", row.span)
    return Times(submit, duration)


def _tasks(row: Record, workers: bool) -> Tasks:
    row.require_known(*AMOUNTS, "count")
    devices = row.whole("devices") or _implied_devices(row)
    # No node has so many, so a history's job is divided among nodes anyway.
    parts = devices if devices > MOST_NODE_DEVICES and "duration_s" in row.cells and "count" not in row.cells else 1
    workers |= parts > 1
    fields = {
        "count": (devices or None) if workers else row.whole("count", least=1),
        "devices": min(devices, 1) if workers else devices,
        "share": _share(row, devices),
        "cpus": (cpus_of(row) or 0) / parts,
        "memory": (memory_of(row) or 0) / parts,
        "types": row.items("types") if devices else (),
        "kinds": tuple(kind.casefold() for kind in row.items("kinds")) if devices else (),
        "command": row.text("command"),
        "image": row.text("image"),
        "tolerations": row.items("tolerations"),
        "spread": row.text("spread").casefold(),
        "max_together": row.whole("max_together", least=1),
    }
    given: dict[str, Any] = {field: value for field, value in fields.items() if value}
    return Tasks(name=row.text("task") or ("worker" if workers else "main"), **given)


def _implied_devices(row: Record) -> int:
    """As in `tasks`, a share asks for one device where none is counted. So does a type, if no column counts them."""
    shared = any(re.search("[1-9]", row.text(column)) for column in ("share", "gpu_milli"))
    typed = "devices" not in row.cells and bool(row.text("types") or row.text("kinds"))
    return int(not row.text("devices") and (shared or typed))


def _share(row: Record, devices: int) -> float | None:
    """None for whole devices."""
    cell = row.text("share")
    if cell.endswith("%"):
        share = replace(row, cells={"share": cell[:-1].strip()}).number("share", most=100)
        share = share and share / 100
    elif cell:
        share = row.number("share", most=1)
    else:
        share = row.number("gpu_milli", most=1000)
        share = share and share / 1000
    if devices and share == 0:
        row.refuse("share" if cell else "gpu_milli", "above 0 for a job with devices")
    return share if devices and share != 1 else None


def _settings(row: Record) -> dict[str, Any]:
    fields: dict[str, Any] = {
        name: row.text(name) or None for name in ("partition", "account", "namespace", "workload", "home")
    }
    fields |= {"within": row.text("within").casefold() or None, "time_limit": _time(row, "time_limit")}
    if (preemptible := _FLAGS.get(row.text("preemptible").casefold())) is None:
        row.refuse("preemptible", "true or false")
    fields |= {
        "after": row.items("after") or None,
        "preemptible": preemptible or None,
        "deadline": _time(row, "deadline"),
    }
    fields |= {"domains": row.items("domains") or None}
    fields |= {"value": row.number("value"), "priority": row.whole("priority", least=-(2**53))}
    return {field: value for field, value in fields.items() if value is not None}


def _joined(job: Job, tasks: Tasks, settings: dict[str, Any], row: Record) -> Job:
    row.listing.check(tasks, row.span)
    if any(each.name == tasks.name for each in job.tasks):
        row.listing.error("repeated-label", f"`{job.name}` has two tasks named `{tasks.name}`", row.span, "rename one")
    for field, value in settings.items():
        if getattr(job, field) not in (value, getattr(Job, field)):
            row.refuse(field, f"the same in every row of `{job.name}`")
    return replace(job, tasks=(*job.tasks, tasks), **settings)


def read_running(text: str, header: Header, listing: Listing) -> None:
    listing.format, listing.has_jobs = "a table of running jobs", True
    require(header, listing, "node")
    for row in rows(text, header, listing, RUNNING):
        try:
            nodes = hostlist.expand(row.text("node"))
        except ValueError:
            row.refuse("node", "a node, or a host range")
            continue
        row.require_known(*AMOUNTS, "count")
        if {"devices", "indexes"}.isdisjoint(header.names):
            listing.unmeasured |= dict.fromkeys(nodes, frozenset({"devices"}))
        if not nodes:
            row.refuse("node", "given")
        indexes = _indexes(row)
        count = row.whole("devices", most=MOST_NODE_DEVICES)
        if indexes and count not in (None, len(indexes)):
            row.refuse("devices", "the number of `indexes`")
        count = len(indexes) or count or _implied_devices(row)
        devices = (DeviceCount(count, kind_of(row), indexes=indexes or None),) if count else ()
        share, cpus, memory = _share(row, count) or 1.0, cpus_of(row) or 0.0, memory_of(row) or 0.0
        name, account = row.cells.get("name") or f"line {row.span.line}", row.text("account") or None
        for node in nodes:
            listing.add_claim(NodeAllocation(Tenant(name, (), share, cpus, memory, account), node, row.span, devices))


def _indexes(row: Record) -> tuple[int, ...]:
    try:
        cell = ",".join(" ".join(row.items("indexes")).split())
        return tuple(dict.fromkeys(map(int, hostlist.expand(f"[{cell}]")))) if cell else ()
    except ValueError:
        row.refuse("indexes", "indexes of devices, such as `0-3` or `0|2`")
        return ()
