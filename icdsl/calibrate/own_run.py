"""The user's own run as a question, with a stand-in for each thing that its files do not say."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from icdsl.base.diagnostics import Diagnostic, Span, SpecError, raise_errors
from icdsl.lang import catalogue, catalogue_names
from icdsl.model.operator import VALUE_BYTES
from icdsl.model.transformer import blocks, operators
from icdsl.network.importing.imported import node_with
from icdsl.questions.segment.transformer.validate import validate
from icdsl.questions.trainer import device_of
from icdsl.readers.launch.run import Run, changed
from icdsl.readers.launch.settings import Count
from icdsl.readers.launch.torchtitan_models import FLAVORS, Flavor
from icdsl.readers.models.transformer import read_model
from icdsl.readers.runs.training import MeasuredRun
from icdsl.spec import Cluster, Fabric, Job, Model, Node, Nodes, Parallel, Segment, Software, Transport, validation
from icdsl.spec.job import Lora
from icdsl.spec.schema import Block, Origin
from icdsl.spec.segment import Baseline

Kind = TypeVar("Kind", bound=Block)

_USUAL_NODE, _BLACKWELL = "dgx_h100", "dgx_b200"
#: A count of devices that stands in leaves this much of each to the 18 bytes a parameter that training keeps.
_STATE_SHARE, _STATE_BYTES = 0.4, 18
#: The decisions that the planner may refuse where a framework does not. The others, it could not have run.
_REFINEMENTS = (
    *("order", "overlap_experts", "dispatcher", "recompute_modules", "recompute_layers", "cuts", "interleave"),
    *("schedule", "sequence_parallel", "expert_tensor", "shard_group", "sharding"),
)
_REMEDIES = {
    "document_length": "leave this run out",
    "node": "name it, as in `--given gpu=H100`, or the cluster with `--spec`",
    "vocab": "give the whole log of rank 0, or add `--vocab-size` to a copy of the script",
}


@dataclass(frozen=True)
class OwnRun:
    question: Segment
    #: The catalogue's node, and that with the run's count of devices.
    node: Node
    server: Node
    devices: int
    #: By the field, or "node", "gpus" or "model": why what it holds only stands in.
    unknown: dict[str, tuple[Span | None, str]]
    warnings: list[Diagnostic]


def entry(kind: type[Kind], name: str) -> Kind:
    found = catalogue(name)
    assert isinstance(found, kind)
    return found


def own_run(run: Run, node: Node | None = None) -> OwnRun:
    """Raises `SpecError`, at the line of the run's file, for a model or a split that cannot be."""
    counts = run.model | {"positions": run.model.get("context")} | run.job | run.parallel | run.lora
    unknown = {
        name: (each.span, each.unknown) for name, each in counts.items() if isinstance(each, Count) and each.unknown
    }
    warnings = [
        Diagnostic("not-known", f"{each.unknown}, so {each} stands in", each.span, severity="warning")
        for each in run.stand_ins
        if all(each.span != span for span, _ in unknown.values())
    ]
    model = _model(run, unknown, warnings)
    found = node or next(filter(None, map(node_with, _gpu_names(run.gpu or ""))), None)
    if not found:
        unknown["node"] = (
            None,
            f"the catalogue has no node for `{run.gpu[:40]}`" if run.gpu else "no file names the GPU",
        )
    node = found or entry(Node, _BLACKWELL if run.job["precision"] in ("mxfp8", "nvfp4") else _USUAL_NODE)
    run = replace(run, job=run.job | {"global_batch": None}) if "global_batch" in unknown else run
    devices = _devices(run, model, node, unknown)
    if "model" in unknown and devices < node.device_count and not model.experts:
        model = _flavor(run, FLAVORS["llama3", "1b"])
    run = _dividing(run, devices, unknown)
    data = devices // run.replica_devices
    each = math.gcd(devices, run.devices_per_node or node.device_count)
    server = node if each == node.device_count else replace(node, devices=each)
    cluster = Cluster(
        nodes=(Nodes(name="gpu", type=server, count=devices // each),),
        fabric=Fabric(shape="rail_optimized"),
        transport=entry(Transport, "infiniband"),
    )
    fields = run.job | {"global_batch": run.job.get("global_batch") or data * (run.replica_batch or 1)}
    fields["lora"] = _block(Lora, run, run.lora) if run.lora else None
    job = _block(
        Job, run, fields | {"model": model, "software": changed(entry(Software, run.base_software), run.software)}
    )
    raise_errors(validation.validate(job))
    pins: dict[str, Any] = run.parallel | {"cuts": run.cuts}
    pins["data"] = Count(data, run.devices.span if run.devices else None)
    if run.shard_copies > 1 and pins.get("sharding") != "none":
        pins["shard_group"] = max(1, data * run.parallel["context"] // run.shard_copies)
    if run.base_software == "torchtitan" and (modules := run.parallel.get("recompute_modules")):
        # Its selective recomputation always covers some modules that a model may lack.
        has = blocks(read_model(model)).recompute_modules
        pins["recompute_modules"] = tuple(name for name in modules if name in has) or None
    if not model.experts:
        pins = {name: pin for name, pin in pins.items() if "expert" not in name and name != "dispatcher"}
    question = _valid(Segment(origin=Origin(run.span, {}), job=job, on=cluster), run, pins, warnings)
    return OwnRun(question, node, server, devices, unknown, [*run.warnings, *warnings])


def measured_run(run: Run, node: Node | None, gpu: str | None) -> tuple[MeasuredRun, list[Diagnostic]]:
    """For a fit, which nothing may stand in for. `node` is the cluster's, if one is named."""
    own = own_run(replace(run, gpu=gpu or run.gpu), node)
    errors = [replace(each, severity="error") for each in own.warnings if each.code == "no-iteration"]
    for name, (span, why) in own.unknown.items():
        remedy = _REMEDIES.get(name, "give the launch script or the config too")
        errors.append(Diagnostic("bad-run", f"a fit needs the run's `{name}`, and {why}", span or run.span, remedy))
    if not run.measured.step_time and not errors:
        errors.append(Diagnostic("no-iteration", "no file gives a step's time", run.span, "give the run's log too"))
    raise_errors(errors)
    baseline, measured = own.question.baseline, run.measured
    assert baseline and measured.step_time and own.node.device
    job, device = own.question.trained, own.node.device.name.removeprefix("std.")
    job = replace(job, parallel=baseline.parallel, software=baseline.software or job.software)
    figures, stack = (measured.step_time, measured.reserved_memory), run.software | run.left_off
    return MeasuredRun(run.span, job, own.devices, device, *figures, {}, baseline.stage_cuts, stack), own.warnings


def _gpu_names(text: str) -> list[str]:
    """The whole, and the words of Slurm's `gpu:h100:8`. An A100 that does not say its size is the larger."""
    return [text, *re.split(r"[\s:,&|]", text), *["A100 80GB"] * ("a100" in text.lower())]


def _block(kind: type[Kind], run: Run, fields: dict[str, Any], base: Kind | None = None) -> Kind:
    """Its diagnostics point into the run's files."""
    spans = {name: value.span for name, value in fields.items() if isinstance(value, Count) and value.span}
    plain: dict[str, Any] = {name: int(value) if isinstance(value, Count) else value for name, value in fields.items()}
    plain["origin"] = Origin(run.span, spans)
    return replace(base, **plain) if base else kind(**plain)


def _flavor(run: Run, flavor: Flavor) -> Model:
    base, fields = flavor
    return _block(Model, run, fields, entry(Model, base) if base else None)


def parameters_of(model: Model) -> float:
    return sum(operator.parameters for operator in operators(read_model(model)).values())


def _model(run: Run, unknown: dict[str, tuple[Span | None, str]], warnings: list[Diagnostic]) -> Model:
    logged = run.measured.parameters
    if run.unknown_model:
        flavors = (_flavor(run, flavor) for flavor in FLAVORS.values())
        if logged and (same := next((each for each in flavors if abs(parameters_of(each) / logged - 1) < 1e-4), None)):
            return same
        unknown["model"] = None, run.unknown_model
        spread = run.parallel.get("expert", 1)
        return entry(Model, "llama3_8b" if spread == 1 else "mixtral_8x7b" if spread <= 8 else "qwen3_235b_a22b")
    model = _flavor(run, (run.base_model, run.model))
    if "vocab" in unknown:
        known = (each for each in map(catalogue, catalogue_names()) if isinstance(each, Model))
        twin = next((each for each in known if (each.hidden, each.ffn) == (model.hidden, model.ffn)), model)
        model = replace(model, vocab=twin.vocab)
    raise_errors(validation.validate(model))
    if logged and abs((ours := parameters_of(model)) / logged - 1) > 0.01:
        message = f"the log counts {logged:,} parameters, and this model has {ours:,.0f}"
        warnings.append(Diagnostic("not-known", message, run.span, "correct the `model`", "warning"))
    return model


def _devices(run: Run, model: Model, node: Node, unknown: dict[str, tuple[Span | None, str]]) -> int:
    """As the files say; or else the fewest whole nodes that the split divides and the model's state fits."""
    experts = run.parallel.get("expert", 1) * run.parallel.get("expert_tensor", 1) * run.parallel["pipeline"]
    copies = run.replica_devices // run.parallel["context"] * run.shard_copies
    unit, given = math.lcm(run.replica_devices, experts, copies), run.devices
    if given and not given.unknown and given % unit == 0:
        return int(given)
    why = f"{given} ranks cannot hold a split that needs a multiple of {unit}" if given else "no file gives them"
    unknown["gpus"] = (given.span, given.unknown or why) if given else (None, why)
    assert node.device and node.device.memory
    held = VALUE_BYTES if run.lora else _STATE_BYTES
    least = max(given or 1, parameters_of(model) * held / (_STATE_SHARE * node.device.memory))
    devices, batch = math.lcm(unit, run.devices_per_node or node.device_count), run.job.get("global_batch")

    def divides(count: int) -> bool:
        return not batch or batch % (count // run.replica_devices * run.parallel.get("micro_batch", 1)) == 0

    if not divides(devices):
        return next(filter(divides, range(devices, 0, -unit)), unit)
    while devices < least and divides(2 * devices):
        devices *= 2
    return devices


def _dividing(run: Run, devices: int, unknown: Container[str]) -> Run:
    """A degree that only stands in is doubled until the replicas divide the batch."""
    degree = next((name for name in ("tensor", "pipeline", "context") if name in unknown), None)
    data, batch = devices // run.replica_devices, run.job.get("global_batch") or 0
    if degree and data % 2 == 0 and batch % (data * run.parallel.get("micro_batch", 1)):
        return _dividing(replace(run, parallel=run.parallel | {degree: 2 * run.parallel[degree]}), devices, unknown)
    return run


def _valid(question: Segment, run: Run, pins: dict[str, Any], warnings: list[Diagnostic]) -> Segment:
    """With the run as its baseline. A refinement that the planner refuses is named, and left to the planner."""
    measured: dict[str, Any] = {
        "measured_step_time": run.measured.step_time,
        "measured_memory": run.measured.reserved_memory,
    }
    if run.measured.out_of_memory:
        measured["measured_memory"] = device_of(question.cluster).memory
    if run.left_off and question.trained.software:
        measured["software"] = changed(question.trained.software, run.left_off)

    def without(*names: str) -> tuple[Segment, list[Diagnostic]]:
        kept = {name: pin for name, pin in pins.items() if name not in names}
        cuts = kept.pop("cuts", "even")
        baseline = _block(Baseline, run, {"parallel": _block(Parallel, run, kept), "cuts": cuts, **measured})
        asked = replace(question, baseline=baseline)
        return asked, [each for each in validation.validate(asked) or validate(asked) if each.severity == "error"]

    asked, errors = without()
    if (stack := question.trained.software) and errors and "under torchtitan" in errors[0].message:
        message = f"{errors[0].message} since version 0.4; so its rules are not kept, and a plan may not export to it"
        warnings.append(Diagnostic("not-modelled", message, errors[0].span, severity="warning"))
        question = replace(question, job=replace(question.trained, software=replace(stack, framework="torch")))
        asked, errors = without()
    present = [name for name in _REFINEMENTS if name in pins] * bool(errors)
    for names in [*([name] for name in present), *(present[:count] for count in range(2, len(present) + 1))]:
        if not (tried := without(*names))[1]:
            left = ", ".join(f"`{name}`" for name in names)
            message = f"{errors[0].message}; so the baseline is planned without the run's {left}"
            warnings.append(Diagnostic("not-modelled", message, errors[0].span, severity="warning"))
            return tried[0]
    if errors:
        raise SpecError(*errors)
    return asked
