"""Slurm's jobs, from `squeue` and `scontrol show jobs`, as text or JSON.

Of `squeue`'s columns these are read: JOBID, ST or STATE, NODELIST, NODES, CPUS, MIN_MEMORY, TRES_ALLOC, PARTITION,
ACCOUNT, PRIORITY, TIME_LIMIT, REASON, and those of a job's requests. A request that is not printed is not known. A cell
that is visibly cut short is an error.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from icdsl.readers.inventory.entries import JsonValue
from icdsl.readers.inventory.listing import DeviceCount, Listing, NodeAllocation
from icdsl.readers.inventory.slurm import MIB, FieldReader, columns, has_shards, is_blank, pairs, records, seconds
from icdsl.readers.inventory.slurm_requests import Amounts, add_waiting, is_shared, priority_of
from icdsl.spec.hosts import Tenant
from icdsl.spec.job import Job
from icdsl.spec.schema import Origin

SCONTROL = re.compile(r"^[^\S\n]*JobId=", re.MULTILINE | re.IGNORECASE)
SQUEUE = re.compile(r"^(?=[\w()/: \t|;]*+$).*?\bJOBID\b", re.MULTILINE)

#: The states in which a job holds its nodes, in full and as `squeue` shortens them.
_HOLDING = {"RUNNING", "COMPLETING", "CONFIGURING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT"}
_HOLDING |= {"RESIZING", "R", "CG", "CF", "S", "ST", "SI", "SO", "RS"}
_WAITING = {"PENDING", "REQUEUED", "REQUEUE_FED", "EXPEDITING", "PD", "RQ", "RF"}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "RH", "RD", "SE"}
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT", "REVOKED", "LAUNCH_FAILED", "BF", "CA", "CD", "DL", "F", "NF", "OOM", "PR", "TO", "RV"}
_STATES = (*sorted(_HOLDING), *sorted(_WAITING), *sorted(_HELD), *sorted(_ENDED))
#: What a job asks for, by its key in `scontrol`: its key in JSON, and its heading in `squeue`.
_ASKED = {
    "reqnodelist": ("required_nodes", "REQ_NODES"),
    "excnodelist": ("excluded_nodes", "EXC_NODES"),
    "features": ("features", "FEATURES"),
    "reservation": ("resv_name", "RESERVATION"),
    "numtasks": ("tasks", "TASKS"),
    "cpus/task": ("cpus_per_task", "CPUS_PER_TASK"),
    "ntaskspernode": ("tasks_per_node", "NTASKS_PER_NODE"),
    "ntaskspertres": ("tasks_per_tres", ""),
    "ntaskspersocket": ("tasks_per_socket", "NTASKS_PER_SOCKET"),
    "ntaskspercore": ("tasks_per_core", "NTASKS_PER_CORE"),
    "socks/node": ("sockets_per_node", "SOCKETS_PER_NODE"),
    "corespersocket": ("cores_per_socket", "CORES_PER_SOCKET"),
    "threadspercore": ("threads_per_core", "THREADS_PER_CORE"),
    "switches": ("required_switches", "REQ_SWITCH"),
    "batchfeatures": ("batch_features", ""),
    "maxnodes": ("max_nodes", "MAX_NODES"),
    "mincpusnode": ("minimum_cpus_per_node", "MIN_CPUS"),
    "minmemorynode": ("memory_per_node", "MIN_MEMORY"),
    "minmemorycpu": ("memory_per_cpu", ""),
    "mintmpdisknode": ("minimum_tmp_disk_per_node", "MIN_TMP_DISK"),
    "trespernode": ("tres_per_node", "TRES_PER_NODE"),
    "tresperjob": ("tres_per_job", "TRES_PER_JOB"),
    "trespertask": ("tres_per_task", "TRES_PER_TASK"),
    "trespersocket": ("tres_per_socket", "TRES_PER_SOCKET"),
    "cpuspertres": ("cpus_per_tres", "CPUS_PER_TRES"),
    "mempertres": ("memory_per_tres", "MEM_PER_TRES"),
    "oversubscribe": ("shared", "OVER_SUBSCRIBE"),
    "exclusive": ("exclusive", "EXCLUSIVE"),
    "contiguous": ("contiguous", "CONTIGUOUS"),
    "licenses": ("licenses", "LICENSES"),
    "corespec": ("core_spec", "CORE_SPEC"),
    "threadspec": ("thread_spec", ""),
    "segmentsize": ("segment_size", "SEGMENT_SIZE"),
    "burstbuffer": ("burst_buffer", "BURST_BUFFER"),
    "dependency": ("dependency", "DEPENDENCY"),
    "reason": ("state_reason", "REASON"),
    "priority": ("priority", "PRIORITY"),
    "requeue": ("requeue", "REQUEUE"),
    "flags": ("flags", ""),
    "batchflag": ("batch_flag", "BATCH_FLAG"),
    "submittime": ("submit_time", "SUBMIT_TIME"),
    "eligibletime": ("eligible_time", "ELIGIBLE_TIME"),
    "starttime": ("start_time", "START_TIME"),
    "deadline": ("deadline", "DEADLINE"),
    "endtime": ("end_time", "END_TIME"),
    "hetjoboffset": ("het_job_offset", "HET_JOB_OFFSET"),
    "arrayjobid": ("array_job_id", "ARRAY_JOB_ID"),
    "arraytaskid": ("array_task_id", "ARRAY_TASK_ID"),
    "arraytaskthrottle": ("array_max_tasks", ""),
}
_HEADINGS = "STATE NODELIST(REASON) NODES CPUS TRES_ALLOC GRES PARTITION ACCOUNT TIME_LIMIT NAME USER UID GROUP "
_HEADINGS += "TIME_LEFT QOS COMMAND COMMENT WORK_DIR EXEC_HOST WCKEY NICE SCHEDNODES "
_HEADINGS += " ".join(heading for _, heading in _ASKED.values())
#: The columns of `squeue` without which a common request goes unseen.
_COMMON = ("REQ_NODES", "EXC_NODES", "FEATURES", "OVER_SUBSCRIBE", "RESERVATION", "LICENSES")
#: What `scontrol` prints as its user wrote it, so that it may hold `Key=value`.
_FREE_TEXT = re.compile(
    r"\bJobName=(.*?)(?=(?: |\n *)(?:SLUID|HetJobIdSet|UserId)=)|^ +(?:Command|SubmitLine|\w*Comment|Extra)=.*",
    re.MULTILINE,
)
#: The fields of `scontrol` that join several requests with colons.
_PARTS = {
    "ntaskspern:b:s:c": ("ntaskspernode", "ntasksperboard", "ntaskspersocket", "ntaskspercore"),
    "reqb:s:c:t": ("boards", "socketsperboard", "corespersocket", "threadspercore"),
}
_SINGLETON = re.compile(r"singleton(?!\(ful)")
#: Requests that tie a running job to some nodes.
_PLACING = ("reqnodelist", "excnodelist", "features", "reservation")
#: What older versions print for a limit that is not set.
_NO_VALUE = 2**32 - 2
#: And for a count.
_NO_COUNTS = (2**16 - 2, 2**16 - 1, _NO_VALUE, _NO_VALUE + 1)


@dataclass(kw_only=True)
class SlurmJob:
    """A job as any of the formats gives it. Amounts are for all its nodes together, and None if they are not given."""

    name: str
    states: list[str]
    nodes: list[str]
    node_count: int
    cpus: float | None
    memory: float | None
    devices: list[DeviceCount] | None
    #: By node, where the format says more than the sums.
    node_cpus: dict[str, float] = field(default_factory=dict)
    node_memory: dict[str, float] = field(default_factory=dict)
    node_devices: dict[str, list[DeviceCount]] = field(default_factory=dict)
    #: The heterogeneous job of which it is a component.
    whole: str = ""
    partition: str = ""
    account: str = ""
    time_limit: float | None = None
    #: Whether it asks for parts of a GPU.
    shards: bool = False
    #: Whether it may ask for devices in a way that the listing does not print.
    may_hide_devices: bool = False
    #: By the keys of `_ASKED`, as `scontrol` would print it.
    asked: dict[str, str] = field(default_factory=dict)
    #: Its user and the name that it was given, if the listing has both.
    series: tuple[str, str] | None = None

    @property
    def number(self) -> str:
        """By which a dependency names it, with the rest of its array or heterogeneous job."""
        array = self.asked.get("arrayjobid", "0")
        return self.whole or (self.name if array == "0" else array)

    def add(self, reader: FieldReader) -> None:
        listing, states = reader.listing, {_in_full(state.upper()) for state in self.states}
        if any(states) and states.isdisjoint(_STATES):
            reader.refuse("a job's state", self.states[0], "one of Slurm's")
        account = None if is_blank(self.account) else self.account
        if states & _HOLDING:
            amounts = {
                "devices": None if self.shards else self.node_devices or self.devices,
                "CPUs": self.node_cpus or self.cpus,
                "memory": self.node_memory or self.memory,
            }
            silent = frozenset(what for what, amount in amounts.items() if amount is None)
            detailed, asked = any(self.node_devices.values()), self.asked
            array = asked.get("arrayjobid", "0") != "0" and f"{asked['arrayjobid']}_{asked.get('arraytaskid', 0)}"
            like = Tenant(
                self.whole or array or self.name,
                account=account,
                movable=all(is_blank(asked.get(key)) for key in _PLACING) and is_shared(asked),
                extended=reader.extended(asked.get("trespernode")),
                priority=priority_of(asked),
                preemptible="0" not in (asked.get("requeue"), asked.get("batchflag")),
                ends=reader.moment("`EndTime`", asked.get("endtime")),
                exclusive=not is_shared(asked),
                listed_as=self.whole or array or self.name,
            )
            for node in self.nodes:
                cpus, memory, devices = self._on_each(len(self.nodes))
                cpus, memory = self.node_cpus.get(node, cpus), self.node_memory.get(node, memory)
                held = tuple(
                    each for each in (self.node_devices.get(node, devices) if detailed else devices) if each.count
                )
                listing.add_claim(NodeAllocation(replace(like, cpus=cpus, memory=memory), node, reader.where, held))
                if silent:
                    listing.unmeasured[node] = silent | listing.unmeasured.get(node, frozenset())
        elif states & (_WAITING | _HELD) and listing.purpose == "waiting":
            if self.cpus is None or self.devices is None:
                message = "this does not say how many CPUs and devices the waiting jobs ask for"
                listing.error("bad-inventory", message, reader.where, "save `squeue --json` or `scontrol show jobs`")
                return
            job = Job(
                name=self.whole or self.name,
                origin=Origin(listing.span, {}),
                priority=priority_of(self.asked),
                partition=self.partition or None,
                account=account,
                time_limit=self.time_limit or None,
            )
            unseen = self.may_hide_devices and not self.devices
            sums = Amounts(max(1, self.node_count), self.cpus, self.memory, self.devices, self.shards, unseen)
            asked = self.asked | ({"reason": "JobHeld"} if states & _HELD else {})
            add_waiting(job, self.name, sums, asked, reader, is_component=bool(self.whole))

    def _on_each(self, nodes: int) -> tuple[float, float, list[DeviceCount]]:
        """Rounded up, since the sums do not say which node has more."""
        devices = [replace(each, count=-(-each.count // nodes)) for each in self.devices or () if each.count]
        return math.ceil((self.cpus or 0) / nodes), (self.memory or 0) / nodes, devices


def _add_all(jobs: Iterable[tuple[SlurmJob, FieldReader]]) -> None:
    """A singleton waits for the jobs of its user and name that run, or that wait and are older."""
    listed, series = list(jobs), defaultdict[object, list[SlurmJob]](list)
    for job, _ in listed:
        if job.series and not _ENDED.intersection(job.states):
            series[job.series].append(job)
    for own in series.values():
        before: dict[str, None] = {}
        for job in sorted(own, key=lambda job: (not job.nodes, len(job.number), job.number)):
            text = job.asked.get("dependency", "")
            if not job.nodes and _SINGLETON.search(text) and before and job.number not in before:
                job.asked["dependency"], before = _SINGLETON.sub(f"afterany:{':'.join(before)}", text), {}
            before[job.number] = None
    for job, reader in listed:
        job.add(reader)


def _series(user: str | None, name: str | None) -> tuple[str, str] | None:
    return (user, name) if user and name else None


def _in_full(state: str) -> str:
    """`squeue -l` cuts a state to eight letters. One that could be several is taken to hold its nodes."""
    return state if state in _STATES or len(state) < 3 else next((s for s in _STATES if s.startswith(state)), state)


def _requested_devices(reader: FieldReader, requests: list[tuple[str | None, int]]) -> list[DeviceCount] | None:
    """The devices of the first request that has any. Each is a list of resources, and how many times it is needed."""
    found = ([replace(c, count=c.count * times) for c in reader.gres(text)] for text, times in requests)
    return next(filter(None, found), None if all(text is None for text, _ in requests) else [])


def _memory(per_node: float | None, per_cpu: float | None, nodes: int, cpus: float | None) -> float | None:
    """To ask for none of a node's memory is to ask for all."""
    if per_cpu and cpus:
        return per_cpu * cpus
    return None if per_node is None else per_node * nodes or math.inf


def read_json(document: JsonValue) -> None:
    document.listing.format, document.listing.has_jobs = "Slurm's jobs as JSON", True
    _add_all(_json_jobs(document))


def _json_jobs(document: JsonValue) -> Iterator[tuple[SlurmJob, FieldReader]]:
    for job in document["jobs"]:
        reader, states = FieldReader(document.listing, job.where), job["job_state"].words()
        if not states:
            job["job_state"].refuse("the job's state")
        nodes = reader.hosts("`nodes`", job["nodes"].text())
        count = len(nodes) or int(job["node_count"].number() or 1)
        cpus, memory, devices = reader.tres(job["tres_alloc_str"].text() or job["tres_req_str"].text())
        all_cpus = cpus or job["cpus"].number()
        per_node, per_cpu = (
            (size := job[key].number()) and size * MIB for key in ("memory_per_node", "memory_per_cpu")
        )
        times = {"tres_per_node": count, "tres_per_job": 1, "tres_per_task": int(job["tasks"].number() or 1)}
        minutes, whole = job["time_limit"].number(), job["het_job_id"].number()
        queued = SlurmJob(
            name=job["job_id"].text(),
            states=states,
            nodes=nodes,
            node_count=count,
            cpus=all_cpus,
            memory=memory or _memory(per_node, per_cpu, count, all_cpus),
            devices=devices or _requested_devices(reader, [(job[key].text(), each) for key, each in times.items()]),
            whole=f"{whole:.0f}" if whole else "",
            partition=job["partition"].text(),
            account=job["account"].text(),
            time_limit=60 * minutes if minutes and minutes < _NO_VALUE else None,
            shards=has_shards(*(job[key].text() for key in ("tres_alloc_str", "tres_req_str", *times))),
            asked=_asked_in_json(job),
            series=_series(job["user_name"].text() or job["user_id"].text(), job["name"].text()),
        )
        if len(details := [each.text() for each in job["gres_detail"]]) == len(nodes):
            queued.node_devices = dict(zip(nodes, map(reader.gres, details), strict=True))
        for name, held, size in _allocations(job["job_resources"]):
            queued.node_cpus |= {name: held} if held else {}
            queued.node_memory |= {name: size * MIB} if size else {}
        yield queued, reader


def _asked_in_json(job: JsonValue) -> dict[str, str]:
    asked = {}
    for key, (name, _) in _ASKED.items():
        entry = job[name]
        if isinstance(entry.value, bool):
            asked[key] = str(int(entry.value))
        elif isinstance(entry.value, str | list):
            asked[key] = ",".join(entry.words())
        elif (number := entry.number()) is not None and (number not in _NO_COUNTS or key.startswith(("arr", "pri"))):
            asked[key] = f"{number:.0f}"
    # Before 26.05, `exclusive` only repeats `shared`.
    if "oversubscribe" in asked:
        asked.pop("exclusive", None)
    if job["job_size_str"]:
        asked["maxnodes"] = f"{job['node_count'].number() or 1:.0f}"
    return asked | ({"arraytaskid": tasks} if (tasks := job["array_task_string"].text()) else {})


def _allocations(resources: JsonValue) -> Iterator[tuple[str, float | None, float | None]]:
    """Each node's name, CPUs and MiB, as Slurm gives them from 24.05 on."""
    if isinstance(resources["nodes"].value, Mapping):
        for node in resources["nodes"]["allocation"]:
            yield node["name"].text(), node["cpus"]["count"].number(), node["memory"]["allocated"].number()


def _node_counts(text: str) -> tuple[str, str]:
    """The least and the most. A job that lists the counts that will do gets the first.

    >>> _node_counts("2"), _node_counts("2-8"), _node_counts("2,4"), _node_counts("2-8:2")
    (('2', ''), ('2', '8'), ('2', '2'), ('2', '2'))
    """
    least, *most = re.split("[-,]", text)
    return least, least if re.search("[,:]", text) else "".join(most)


def read_scontrol(text: str, listing: Listing) -> None:
    listing.format, listing.has_jobs = "scontrol show jobs", True
    _add_all(_scontrol_jobs(text, listing))


def _scontrol_jobs(text: str, listing: Listing) -> Iterator[tuple[SlurmJob, FieldReader]]:
    for record, span in records(text, listing.file, "JobId"):
        reader, values = FieldReader(listing, span), pairs(_FREE_TEXT.sub("", record))
        if "jobstate" not in values:
            listing.error("bad-inventory", "this job has no `JobState`", reader.where, "is the file cut short?")
        nodes = reader.hosts("`NodeList`", values.get("nodelist"))
        least, most = _node_counts(values.get("numnodes", ""))
        count = len(nodes) or reader.count("`NumNodes`", least) or 1
        tres = next((values[key] for key in ("alloctres", "tres", "reqtres") if not is_blank(values.get(key))), "")
        cpus, memory, devices = reader.tres(tres)
        cpus = cpus or reader.count("`NumCPUs`", values.get("numcpus", "").partition("-")[0])
        per_node, per_cpu = (
            reader.size(f"`{key}`", values.get(key.lower())) for key in ("MinMemoryNode", "MinMemoryCPU")
        )
        times = {
            "trespernode": count,
            "tresperjob": 1,
            "trespertask": reader.count("`NumTasks`", values.get("numtasks")) or 1,
        }
        implied = {"maxnodes": most}
        for field_name, keys in _PARTS.items():
            implied |= zip(keys, values.get(field_name, "").split(":"), strict=False)
        queued = SlurmJob(
            name=values["jobid"],
            states=[values.get("jobstate", "")],
            nodes=nodes,
            node_count=count,
            cpus=cpus,
            memory=memory or _memory(per_node, per_cpu, count, cpus),
            devices=devices or _requested_devices(reader, [(values.get(key, ""), each) for key, each in times.items()]),
            whole=values.get("hetjobid", ""),
            partition=values.get("partition", ""),
            account=values.get("account", ""),
            time_limit=seconds(values.get("timelimit")),
            shards=has_shards(tres, *map(values.get, times)),
            asked=values | implied,
            series=_series(values.get("userid"), named[1] if (named := _FREE_TEXT.search(record)) else None),
        )
        for names, held, size, gres in re.findall(r"\sNodes=(\S+) CPU_IDs=(\S+) Mem=(\S+) GRES=(\S*)", record):
            for name in reader.hosts("`Nodes`", names):
                queued.node_cpus[name] = len(reader.hosts("`CPU_IDs`", f"[{held}]"))
                queued.node_memory[name] = reader.size("`Mem`", size) or 0.0
                queued.node_devices[name] = reader.gres(gres)
        yield queued, reader


def read_squeue(text: str, listing: Listing) -> None:
    listing.format, listing.has_jobs = "squeue", True
    _add_all(_squeue_jobs(text, listing))


def _squeue_jobs(text: str, listing: Listing) -> Iterator[tuple[SlurmJob, FieldReader]]:
    # TRES_ALLOC counts devices only at a site that tracks them.
    tracked = "gres/" in text
    for row, span in columns(text, listing, ("JOBID",), _HEADINGS):
        reader = FieldReader(listing, span)
        place = row.get("NODELIST", row.get("NODELIST(REASON)"))
        state = row.get("STATE") or row.get("ST") or ("PD" if is_blank(place) or str(place).startswith("(") else "R")
        if place is None and state.upper() not in _WAITING:
            listing.error("bad-inventory", "this job's row has no NODELIST", span, "save `squeue --json`")
        nodes = [] if str(place).startswith("(") else reader.hosts("NODELIST", place)
        least, most = _node_counts(row.get("NODES", ""))
        count = len(nodes) or reader.count("NODES", least) or 1
        cpus, memory, devices = reader.tres(row.get("TRES_ALLOC"))
        cpus = cpus or reader.count("CPUS", row.get("CPUS"))
        requests = [(row.get("TRES_PER_NODE", row.get("GRES")), count), (row.get("TRES_PER_JOB"), 1)]
        requests.append((row.get("TRES_PER_TASK"), reader.count("TASKS", row.get("TASKS")) or count))
        asked = {key: row[heading] for key, (_, heading) in _ASKED.items() if heading and heading in row}
        array, _, indexes = row.get("JOBID", "").partition("_")
        asked |= {"arrayjobid": array, "arraytaskid": indexes} if indexes else {"arrayjobid": "0", "arraytaskid": ""}
        asked |= {"trespernode": requests[0][0] or "", "maxnodes": most} | asked
        asked["reason"] = row.get("REASON") or (place or "").strip("()") * (not nodes)
        if not memory and "MIN_MEMORY" in row:
            listing.assume("`squeue` does not say whether MIN_MEMORY is for each node or each CPU: for each node")
        if not nodes and listing.purpose == "waiting" and (absent := [x for x in _COMMON if x not in row]):
            message = f"this has no {', '.join(absent)}: the waiting jobs are taken to ask for none of that"
            listing.warn("missing-record", message, listing.span, "save `squeue --json` or `scontrol show jobs`")
        counts_devices = tracked and "TRES_ALLOC" in row
        queued = SlurmJob(
            name=row.get("JOBID", ""),
            states=[state],
            nodes=nodes,
            node_count=count,
            cpus=cpus,
            memory=memory or _memory(reader.size("MIN_MEMORY", row.get("MIN_MEMORY")), None, count, cpus),
            devices=devices or _requested_devices(reader, [*requests, ("" if counts_devices else None, 1)]),
            may_hide_devices=not counts_devices and any(request is None for request, _ in requests),
            whole=row["JOBID"].partition("+")[0] if "+" in row.get("JOBID", "") else "",
            partition=row.get("PARTITION", ""),
            account=row.get("ACCOUNT", ""),
            time_limit=seconds(row.get("TIME_LIMIT", row.get("TIME_LIMI"))),
            shards=has_shards(row.get("TRES_ALLOC"), *(request for request, _ in requests)),
            asked=asked,
            series=_series(row.get("USER"), row.get("NAME")),
        )
        yield queued, reader
