"""Measured serving runs as the cost model sees them, so that they can be priced again under other constants."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NoReturn

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.base.diagnostics import Diagnostic, SpecError, raise_errors, suggest
from icdsl.calibrate.fitting import Case, Values, tuned
from icdsl.calibrate.servers import dgx_cluster
from icdsl.collectives import Network
from icdsl.cost.serving.links import Links, links_of
from icdsl.cost.serving.replica import Load, Replica
from icdsl.cost.serving.service import Layout, Service, layout_violation, validate_device, validate_engine
from icdsl.lang import catalogue, catalogue_names
from icdsl.questions.ranges import Conditions
from icdsl.questions.serve.conditions import conditions_of
from icdsl.questions.serve.precision import served_weights
from icdsl.questions.serve.queueing import MOST_LOAD, OPEN_WAITING_STEPS
from icdsl.readers.models.checkpoint import WIDTHS
from icdsl.readers.models.transformer import read_model
from icdsl.readers.runs.serving import ServingRun
from icdsl.spec import Cluster, Device, Model, Software
from icdsl.spec.schema import Block, Origin

#: By a pattern for its name, an engine of the catalogue. NVIDIA's NIM runs TensorRT-LLM.
ENGINES = {r"vllm": "vllm", r"sglang": "sglang", r"trt|tensorrt|\bnim\b": "trtllm"}
TOKEN, RATE, UNLOADED, LOADED = "Time per token", "Throughput", "First token, unloaded", "First token, under load"
#: What each figure weighs in a fit. Throughput mostly repeats the time per token, and a wait under load is erratic.
WEIGHTS = {TOKEN: 1.0, RATE: 0.3, UNLOADED: 0.7, LOADED: 0.15}
_ELSEWHERE = "name the folder of the configs with `--configs`"


class ConcurrencySweep:
    """The runs of one replica that differ only in concurrency, which are priced together."""

    def __init__(self, service: Service, layout: Layout, links: Links) -> None:
        self.service, self.layout, self.links = service, layout, links
        self.runs: list[ServingRun] = []
        self._last: tuple[Values, Load] | None = None

    def load(self, values: Values) -> Load:
        if self._last is None or self._last[0] is not values:
            device, software = tuned(self.service.device, values), tuned(self.service.software, values)
            price = _open_loops if self.runs[0].open_loop else _closed_loops
            self._last = values, price(replace(self.service, device=device, software=software), self)
        return self._last[1]


def _closed_loops(service: Service, sweep: ConcurrencySweep) -> Load:
    return Replica(service, sweep.layout, sweep.links).load([run.concurrency for run in sweep.runs])


def _open_loops(service: Service, sweep: ConcurrencySweep) -> Load:
    """Each is priced at the batch that it had, which keeps the fit smooth where a simulation would not.

    Requests do not come in a closed loop's bursts. They queue for the prompts before them, by Kingman's formula.
    """
    steps = min(service.engine.waiting_steps, OPEN_WAITING_STEPS)
    steady = replace(
        service.software, serving=replace(service.engine, burst_tokens=0, burst_share=0, waiting_steps=steps)
    )
    replica = Replica(replace(service, software=steady), sweep.layout, sweep.links)
    load = replica.load([min(run.concurrency, replica.max_requests) for run in sweep.runs])
    rates, burstiness, is_median = np.array([run.open_loop for run in sweep.runs]).T
    prefill = replica.unloaded_first_token_time - service.receiving_time
    busy = np.minimum(rates * prefill, MOST_LOAD)
    queued = np.where(is_median * (busy < 0.5), 0, busy * prefill / (2 * burstiness * (1 - busy)))
    return replace(load, first_token_time=load.first_token_time + queued)


@dataclass(frozen=True)
class Figure:
    """One measured metric of one run."""

    sweep: ConcurrencySweep
    index: int
    metric: str

    @property
    def run(self) -> ServingRun:
        return self.sweep.runs[self.index]

    @property
    def kind(self) -> str:
        first = UNLOADED if self.run.concurrency == 1 else LOADED
        return {"token_time": TOKEN, "tokens_per_second": RATE}.get(self.metric, first)

    @property
    def conditions(self) -> Conditions:
        return conditions_of([(self.sweep.service, self.sweep.layout)], loaded=self.run.concurrency > 1)

    @property
    def case(self) -> Case:
        """Its error is the logarithm of our figure over the measured one, so that a long wait does not lead the fit."""
        return Case((self.sweep.service.device.name, self.sweep.service.software.name), self._error)

    def _error(self, values: Values) -> float:
        return math.log(getattr(self.sweep.load(values), self.metric)[self.index] / self.run.measured[self.metric])


def figures_of(
    runs: Sequence[ServingRun],
    cluster: Cluster | None = None,
    software: Software | None = None,
    declared: Mapping[str, Block] | None = None,
) -> list[Figure]:
    """Raises `SpecError` with what keeps each run from being priced. `declared` has the models that runs may name."""
    network_of, read, served = cache(Network), cache(read_model), cache(served_weights)
    sweeps: dict[tuple[object, ...], ConcurrencySweep] = {}
    # By message, so that a mistake that many rows share is given at the first.
    errors: dict[str, Diagnostic] = {}
    for run in runs:
        try:
            on, layout = cluster or dgx_cluster(run), Layout(run.tensor, run.pipeline, run.expert, run.data)
            block = _model(run, declared or {})
            model, weights = read(block), served(block, run.precision or None)
            usual = weights.usual_cache_precision if weights.precision in WIDTHS else "bf16"
            given = {
                "model": model,
                "checkpoint": weights.checkpoint,
                "device": _device(run, on),
                "software": software or engine_of(run),
                "precision": weights.precision,
                "cache_precision": run.cache_precision or usual,
                "prompt": run.prompt,
                "output": run.output,
                "cached": run.prefix,
            }
            if (key := (layout, bool(run.open_loop), *given.values())) not in sweeps:
                service = Service(**given)  # type: ignore[arg-type]
                _check(run, service, layout)
                links = links_of(network_of(on), np.arange(run.devices), layout, service)
                sweeps[key] = ConcurrencySweep(service, layout, links)
            sweeps[key].runs.append(run)
        except SpecError as error:
            for each in error.diagnostics:
                remedy = each.help or (_ELSEWHERE if each.code == "missing-file" else None)
                errors.setdefault(each.message, replace(each, help=remedy))
    raise_errors(errors.values())
    return [
        Figure(sweep, index, metric)
        for sweep in sweeps.values()
        for index, run in enumerate(sweep.runs)
        for metric in run.measured
    ]


def weights_of(figures: Sequence[Figure]) -> Floats:
    """Runs of one build of an engine and a model err alike, so together they count as one."""
    builds = [(each.run.engine, each.sweep.service.model, each.run.precision, each.kind) for each in figures]
    counts = Counter(builds)
    weights = np.array([1 / counts[build] for build in builds])
    return np.asarray(weights / weights.mean() * [WEIGHTS[each.kind] for each in figures])


def engine_of(run: ServingRun) -> Software:
    name = next((name for pattern, name in ENGINES.items() if re.search(pattern, run.engine.lower() or "vllm")), None)
    if name is None:
        _refuse(run, f"the catalogue has no engine like `{run.engine[:40]}`", "name the nearest with `--software`")
    software = catalogue(name)
    assert isinstance(software, Software)
    return software


def _model(run: ServingRun, declared: Mapping[str, Block]) -> Model:
    if run.config:
        return Model(config=run.config, origin=Origin(run.span, {"config": run.span}))
    name = _catalogue_name(run.model)
    named = declared.get(run.model) or (catalogue(name) if name in catalogue_names() else None)
    if not isinstance(named, Model):
        message = f"`{run.model[:80]}` is no model of the catalogue or the spec" if name else "this run names no model"
        _refuse(run, message, "write one such as std.llama3_70b, or add a `config`, as in `--given config=config.json`")
    return named


def _catalogue_name(model: str) -> str:
    """A quantized checkpoint's name keeps its suffix, and so is not taken for the catalogue's model.

    >>> [_catalogue_name(each) for each in ("std.qwen3_32b", "Qwen/Qwen3-32B", "meta-llama/Llama-3.1-8B-Instruct")]
    ['qwen3_32b', 'qwen3_32b', 'llama3_8b']
    """
    name = re.sub(r"^(std\.|meta-)|-instruct|-v0\.1", "", model.lower().rpartition("/")[2])
    return re.sub(r"[-.]", "_", re.sub(r"llama-3(\.[13])?-", "llama3-", name))


def _device(run: ServingRun, cluster: Cluster) -> Device:
    if run.devices > cluster.device_count:
        _refuse(run, f"this run has {run.devices:,} GPUs, and the cluster only {cluster.device_count:,}")
    devices = {group.type.device for group in cluster.nodes if group.type.device_count and group.type.device}
    if len(devices) > 1:
        _refuse(run, "runs are fitted on one type of device", "name a cluster that has only the measured nodes")
    return devices.pop()


def _check(run: ServingRun, service: Service, layout: Layout) -> None:
    for precision in (service.precision, service.cache_precision):
        if precision not in WIDTHS:
            remedy = suggest(precision, WIDTHS) or f"write one of {', '.join(WIDTHS)}"
            _refuse(run, f"`{precision[:40]}` is not a precision", remedy)
    row = Block(origin=Origin(run.span, {}))
    raise_errors([*validate_engine(row, service.software), *validate_device(row, service.device, service.precision)])
    if refused := layout_violation(service.model, layout):
        _refuse(run, f"`{refused[0]} = {getattr(layout, refused[0])}` {refused[1]}")
    if not Replica(service, layout, Links()).max_requests:
        message = f"the {service.precision} weights and one request's KV cache do not fit {run.devices} such GPUs"
        _refuse(run, message, "check `precision` and `tp`, or name a `--software` with a larger `memory_share`")


def _refuse(run: ServingRun, message: str, remedy: str | None = None) -> NoReturn:
    raise SpecError(Diagnostic("bad-table", message, run.span, remedy))
