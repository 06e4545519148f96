"""How far to trust a prediction: its range, and what no measured run covers.

A range is an empirical prediction interval. It holds four in five of the ratios, measured over predicted, of like runs
that were left out of the fit. The catalogue's ratios are in `specs/std/ranges.json`, which `benchmarks/ranges.py`
writes, and a calibrated `software` has its own. benchmarks/accuracy.md has the method.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from icdsl.answer import Finding, Range
from icdsl.base.data import DATA
from icdsl.cost.kernels import with_stand_ins
from icdsl.lang import catalogue
from icdsl.model.operator import Operator
from icdsl.questions.measurement import Measurement
from icdsl.spec import Calibration, Device, Software
from icdsl.spec.schema import Block

TABLE = DATA / "specs" / "std" / "ranges.json"
#: The group of runs whose software or device the catalogue was not fitted to.
UNMEASURED = "unmeasured"
#: The group of first tokens that waited for no other request.
UNLOADED = "unloaded"
_LAYERS = "layers"
#: How the features end that change what a device holds.
_HOLDING = (_LAYERS, "weights", "offload")
#: The share of known runs on each side of a range. It is under a tenth, since a new source errs in its own way.
_TAIL = 0.08
#: The next run exceeds the largest of n errors once in n + 1 times, so fewer runs than this give no range.
_FEWEST_RUNS = 4
#: The same job, run again, differs by about this share.
_REPEATABILITY = 0.02
#: What tells one stack from another. Its other fields are mostly settings, such as an overlap that is turned off.
_KERNELS: tuple[str, ...] = ("framework", "flash_attention", "matmul_efficiency", "attention_efficiency")
_KERNELS += ("elementwise_passes", "kernel_overhead")


@dataclass(frozen=True)
class Conditions:
    """What a prediction's error depends on."""

    #: For each metric that has a range, the table's group of like runs.
    groups: Mapping[str, str]
    #: All else that a measured run must have had to be like this one, each as a message names it.
    features: tuple[str, ...] = ()
    #: None where the cost model is not that of a stack.
    software: Software | None = None
    devices: tuple[Device, ...] = ()

    @cached_property
    def unmeasured(self) -> tuple[str, ...]:
        """What no measured run has."""
        elsewhere = self._measured("features", None)
        features = (f"`{self._stack}` with " * (each in elsewhere) + each for each in self._new_features)
        return (*self._new_platform, *features)

    @cached_property
    def ratios(self) -> dict[str, Range]:
        """By metric, the range of a real run's figure over ours."""
        found = {metric: self._ratios(metric, group) for metric, group in self.groups.items()}
        if step := found.get("step_time"):
            found["tokens_per_second"] = 1 / step[1], 1 / step[0]
        return found

    def _ratios(self, metric: str, group: str) -> Range:
        new = self._is_memory_new if metric == "peak_memory" else bool(self.unmeasured)
        groups, own = _table()["ratios"][metric], self._calibration
        ends = [*(getattr(own, calibrated_field(metric, group)) or ())] if own else []
        if not (
            own and ends and set(self.features) <= set(own.features) and all(map(self._is_calibrated, self.devices))
        ):
            ends += [*groups[group], *groups[UNMEASURED] * new]
        return min(ends), max(ends)

    @property
    def _is_memory_new(self) -> bool:
        """Memory follows from the software and the kinds of layer, whatever the devices and their traffic."""
        if any(each.endswith(_HOLDING) for each in self._new_features):
            return True
        if not self.software:
            return bool(self.features)
        if not self._stack:
            return not self._calibration
        return not self.software.serving and "peak_memory" not in self._measured("metrics", self._stack)

    @property
    def _calibration(self) -> Calibration | None:
        return self.software.calibration if self.software else None

    def _is_calibrated(self, device: Device) -> bool:
        return _speeds(device) in map(_speeds, self._calibration.devices if self._calibration else ())

    @cached_property
    def _stack(self) -> str | None:
        """The name of the measured software that has the same kernels."""
        own = self.software and _kernels(self.software)
        return next((name for name in _table()["software"] if _kernels(catalogue(name)) == own), None)

    def _measured(self, key: str, stack: str | None) -> set[str]:
        """The "devices", "features" or "metrics" of that software's runs, or of all runs."""
        return {each for name, runs in _table()["software"].items() if stack in (name, None) for each in runs[key]}

    @cached_property
    def _new_platform(self) -> tuple[str, ...]:
        if not self.software:
            return ()
        found = [] if self._stack or self._calibration else [_called("software", self.software)]
        for device in (device for device in self.devices if not self._is_calibrated(device)):
            names = {name for name in self._measured("devices", None) if _speeds(catalogue(name)) == _speeds(device)}
            if not names:
                found.append(_called("device", device))
            elif names.isdisjoint(self._measured("devices", self._stack)) or (self._calibration and not self._stack):
                found.append(f"`{self._stack or self.software.name}` on {_called('device', device)}")
        return tuple(found)

    @cached_property
    def _new_features(self) -> tuple[str, ...]:
        known = self._measured("features", self._stack).union(self._calibration.features if self._calibration else ())
        return tuple(each for each in self.features if each not in known)


def with_ranges(figures: Measurement, conditions: Conditions) -> Measurement:
    """With a range on each metric that has one, and a warning if no measured run is like this one."""
    findings = []
    if new := conditions.unmeasured:
        remedy = "; `icdsl calibrate` narrows them with your own runs" * bool(conditions.software)
        message = f"no measured run has {', or '.join(new)}, so the ranges are wide{remedy}"
        findings.append(Finding("warning", "unmeasured", message))
    metrics = {key: value for key, value in figures.metrics.items() if math.isfinite(value)}
    ranges = {
        key: (low * metrics[key], high * metrics[key])
        for key, (low, high) in conditions.ratios.items()
        if key in metrics
    }
    return figures | Measurement(findings=findings, ranges=ranges)


def unmeasured_step(what: str) -> Conditions:
    """Those of a training step by a cost model that no run was held to."""
    return Conditions({"step_time": "dense", "peak_memory": "training"}, (what,))


def calibrated_field(metric: str, group: str) -> str:
    """The field of `Calibration` that has the range of this metric."""
    return f"{UNLOADED}_{metric}" if group == UNLOADED else metric


def interval(ratios: Sequence[float]) -> Range | None:
    """The range in which four in five further ratios should fall, stretched to hold 1. None if they are too few.

    >>> interval([0.8, 1.0, 1.1, 1.2]), interval([1.1, 1.2])
    ((0.8, 1.25), None)
    """
    if len(ratios) < _FEWEST_RUNS:
        return None
    if (len(ratios) + 1) * _TAIL < 1:
        # Too few to tell the two tails apart.
        ratios = [*ratios, *(1 / ratio for ratio in ratios)]
    # On average, the k-th of n values has k / (n + 1) of all below it.
    low, high = np.quantile(ratios, [_TAIL, 1 - _TAIL], method="weibull").tolist()
    return float(f"{min(low, 1 - _REPEATABILITY):.3g}"), float(f"{max(high, 1 + _REPEATABILITY):.3g}")


def model_features(operators: Iterable[Operator], precision: str) -> Iterator[str]:
    """Each kind of layer, under the name of its module in `model/kinds`, and a precision below 16 bits."""
    for operator in operators:
        if operator.mixer:
            yield f"{type(operator.mixer).__module__.rpartition('.')[2].replace('_', ' ')} {_LAYERS}"
        if operator.experts:
            yield "experts"
    if precision not in ("bf16", "fp16"):
        yield f"{precision} precision"


def _kernels(software: Block) -> list[object]:
    assert isinstance(software, Software)
    return [software.serving and software.serving.engine, *(getattr(software, field) for field in _KERNELS)]


@cache
def _speeds(device: Device) -> Device:
    """Without what has no bearing on time."""
    return replace(with_stand_ins(device)[0], name="", price=None, power=None, memory=None, kernels_from=None)


def _called(noun: str, block: Device | Software) -> str:
    if not block.name:
        return f"this {noun}"
    is_edited = block.name.startswith("std.") and block != catalogue(block.name)
    return f"the {noun} `{block.name}`{' as it is edited here' * is_edited}"


@cache
def _table() -> Any:
    return json.loads(TABLE.read_text(encoding="utf-8"))
