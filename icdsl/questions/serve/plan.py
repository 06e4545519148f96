"""A plan's decisions, and their form in JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from icdsl.base.shape import Maybe, expect
from icdsl.cost.serving.replica import Role
from icdsl.cost.serving.service import Layout

_PARALLEL = {"tensor": int, "pipeline": Maybe(int), "expert": Maybe(int)}
_REPLICA = {"role": get_args(Role), "parallel": _PARALLEL, "concurrency": int, "load": Maybe(float), "devices": [str]}


@dataclass(frozen=True)
class Placed:
    """One replica."""

    role: Role
    layout: Layout
    concurrency: int
    #: In rank order: the first stage's tensor group, then the next's.
    devices: tuple[str, ...]
    #: Of a prefill replica: the most that it is sent, as a share of its peak rate.
    load: float | None = None


Plan = tuple[Placed, ...]


def to_dict(plan: Iterable[Placed]) -> dict[str, Any]:
    replicas = [
        {"role": each.role, "parallel": {**vars(each.layout)}, "concurrency": each.concurrency}
        | ({} if each.load is None else {"load": each.load})
        | {"devices": list(each.devices)}
        for each in plan
    ]
    return {"replicas": replicas}


def from_dict(document: Mapping[str, Any]) -> Plan:
    """Raises `SpecError` if it has the wrong shape."""
    expect(document, {"replicas": [_REPLICA]}, "plan")
    return tuple(
        Placed(
            each["role"],
            Layout(**{name: each["parallel"].get(name) or 1 for name in _PARALLEL}),
            each["concurrency"],
            tuple(each["devices"]),
            each.get("load"),
        )
        for each in document["replicas"]
    )
