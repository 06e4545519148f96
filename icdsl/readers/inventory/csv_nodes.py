"""Nodes as a CSV table: that of Alibaba's openb trace, or one's own. docs/inventories.md lists the columns.

A blank cell gives none, and `n/a` for devices, CPUs or memory is an error. So is an unread column about GPUs where no
other counts them. A node that is mixed or allocated has all in use of which its row gives no `used_` figure, as has one
with `n/a` there.
"""

from collections.abc import Sequence
from dataclasses import replace

from icdsl.base import hostlist
from icdsl.base.tables import Header, aliases
from icdsl.base.units import BYTES
from icdsl.readers.inventory.listing import MOST_NODE_DEVICES, DeviceCount, Listing
from icdsl.readers.inventory.table import Record, require, rows
from icdsl.spec.device import Device
from icdsl.spec.hosts import Host
from icdsl.spec.schema import fields_of

FORMAT = "a table of nodes"
KINDS = fields_of(Device)["kind"].rule.choices
#: The columns that say how much, in tables of nodes and of jobs alike.
AMOUNTS = {
    "cpus": "cpu cores vcpus vcpu",
    "cpu_milli": "",
    "memory": "mem ram",
    "memory_mib": "mem_mib",
    "memory_gib": "mem_gib ram_gib",
    "memory_mb": "mem_mb",
    "memory_gb": "mem_gb ram_gb",
    "devices": "gpu gpus num_gpu num_gpus gpu_count",
}
COLUMNS = aliases(
    {
        "name": "sn node node_name nodename host hostname",
        **AMOUNTS,
        "type": "model gpu_model gpu_type device device_type",
        "kind": "",
        "leaf": "",
        "pod": "",
        "clique": "nvlink_domain",
        "partitions": "partition",
        "taints": "taint",
        "state": "status",
        "used_devices": "used_gpus gpus_used gpu_used busy_gpus gpus_busy gpus_in_use allocated_gpus gpus_allocated",
        "used_cpus": "cpus_used",
        "used_memory": "memory_used",
    }
)
_BUSY = ("mixed", "allocated")
_SYNONYMS = {"mix": "mixed", "alloc": "allocated", "free": "idle"}
_UP = (*_BUSY, "", "up", "ready", "ok", "idle", "active", "available", "healthy", "online")


def read_nodes(text: str, header: Header, listing: Listing) -> None:
    listing.format = FORMAT
    require(header, listing, "name", *["devices"] * ("type" in header.names))
    listing.has_usage = any(name.startswith("used_") and name in COLUMNS for name in header.names)
    columns = [name for name in header.names if name != "name" and name in COLUMNS]
    alike: dict[tuple[str | None, ...], tuple[Host, frozenset[str]]] = {}
    for row in rows(text, header, listing, COLUMNS):
        if (key := tuple(map(row.cells.get, columns))) not in alike or listing.has_errors:
            state = "unknown" if row.is_unknown("state") else row.text("state").casefold()
            state = _SYNONYMS.get(state, state)
            listing.has_usage |= state in (*_BUSY, "idle")
            alike[key] = (host := _host(row, state)), _unmeasured(row, host, state)
        host, unmeasured = alike[key]
        for name in _names(row):
            if listing.add_host(replace(host, name=name), row.span) and unmeasured:
                listing.unmeasured[name] = unmeasured


def _host(row: Record, state: str) -> Host:
    """With no name."""
    row.require_known(*AMOUNTS)
    count = row.whole("devices", most=MOST_NODE_DEVICES) or 0
    used = row.number("used_devices", most=count) or 0
    return Host(
        name="",
        devices=row.listing.devices([DeviceCount(count, kind_of(row) or "gpu", row.text("type"))], row.span),
        free=tuple(round(min(1.0, max(0.0, index + 1 - used)), 9) for index in range(count)),
        cpus=cpus_of(row),
        memory=memory_of(row),
        used_cpus=row.number("used_cpus") or 0.0,
        used_memory=row.quantity("used_memory", BYTES) or 0.0,
        taints=tuple(map(with_effect, row.items("taints"))),
        partitions=row.items("partitions"),
        leaf=row.text("leaf") or None,
        pod=row.text("pod") or None,
        rack=row.text("clique") or None,
        down=None if state in _UP else state,
    )


def _names(row: Record) -> Sequence[str]:
    cell = row.cells.get("name", "")
    try:
        return hostlist.expand(cell) if "[" in cell else [cell]
    except ValueError:
        row.refuse("name", "a node, or a host range")
        return []


def _unmeasured(row: Record, host: Host, state: str) -> frozenset[str]:
    """What the node has, of which jobs may hold an amount that the row does not give."""
    amounts = {"devices": host.devices, "CPUs": host.cpus, "memory": host.memory}
    columns = {what: f"used_{what.lower()}" for what, amount in amounts.items() if amount and state != "idle"}
    return frozenset(
        what for what, column in columns.items() if row.is_unknown(column) or (state in _BUSY and not row.text(column))
    )


def with_effect(taint: str) -> str:
    return taint if ":" in taint else f"{taint}:NoSchedule"


def kind_of(row: Record) -> str:
    kind = row.text("kind").casefold()
    if kind not in ("", *KINDS):
        row.refuse("kind", "one of " + ", ".join(KINDS))
    return kind


def cpus_of(row: Record) -> float | None:
    return row.scaled({"cpu_milli": 1e-3, "cpus": 1})


def memory_of(row: Record) -> float | None:
    scaled = row.scaled({"memory_mib": 2**20, "memory_gib": 2**30, "memory_mb": 1e6, "memory_gb": 1e9})
    return row.quantity("memory", BYTES) if scaled is None else scaled
