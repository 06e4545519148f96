"""The rules of a plan. It shares the memory model with the search, and knows nothing of how plans are found."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from msgspec.structs import asdict, astuple

from icdsl.answer import Finding
from icdsl.base.diagnostics import Severity
from icdsl.base.hostlist import listed
from icdsl.base.units import BYTES, show
from icdsl.cost.serving.memory import memory_of
from icdsl.cost.serving.service import Layout, cut_blocks, layout_violation
from icdsl.model.transformer import blocks
from icdsl.questions.serve.engines import (
    backend_refusals,
    device_refusals,
    portable_backend,
    replica_refusals,
    transfer_refusals,
)
from icdsl.questions.serve.plan import PlacedReplica, Plan
from icdsl.questions.serve.problem import Problem
from icdsl.questions.serve.space import Pins, choices, layout_of, layouts
from icdsl.spec.serve import Prefill, Serve

#: A code and a message.
Violation = tuple[str, str]
Replicas = Sequence[PlacedReplica]


def structural_errors(problem: Problem, plan: Plan) -> list[Finding]:
    """Why the plan could not run at all. If there is nothing, it can be measured."""
    found = [*_roles(plan.replicas), *_router(problem, plan), *_devices(problem, plan.replicas)]
    for index, replica in enumerate(plan.replicas):
        found += [(code, f"replica {index} {why}") for code, why in _replica(problem, replica)]
    return [Finding("error", code, message) for code, message in found]


def violations(problem: Problem, plan: Replicas) -> list[Finding]:
    """Where a plan that can be measured does not fit, or is not what the question asked for."""
    found = dict.fromkeys((*_blocks(problem, plan), *_memory(problem, plan), *_pins(problem, plan)))
    return [*(Finding("error", code, message) for code, message in found), *_engine(problem, plan)]


def _engine(problem: Problem, plan: Replicas) -> Iterator[Finding]:
    """Where the pins ask for what the engine cannot launch, the plan is still priced."""
    engine = problem.service.engine.engine
    kinds = dict.fromkeys((each.role, layout_of(each)) for each in plan)
    found = [why for kind in kinds for why in replica_refusals(engine, *kind, problem.model.vocab, problem.facts)]
    ends = ([layout for role, layout in kinds if role == end] for end in ("prefill", "decode"))
    found += [why for pair in product(*ends) for why in transfer_refusals(engine, *pair)]
    for reason, remedy in dict.fromkeys(found):
        message = f"`{engine}` cannot run this plan: {reason}; {remedy}"
        yield Finding("error" if problem.rules else "warning", "cannot-launch", message)
    cache = problem.service.cache_precision
    pools = {problem.pool_of[problem.numbers[each.devices[0]]] for each in plan}
    found = [*device_refusals(engine, any(pool.device.rocm for pool in pools))]
    if engine == "vllm":
        found += backend_refusals(portable_backend(problem.model, cache), cache, any(pool.lacks_fp8 for pool in pools))
    for reason, remedy in found:
        yield Finding("warning", "cannot-launch", f"`{engine}` cannot run this plan: {reason}; {remedy}")


def spanning(problem: Problem, plan: Replicas) -> Iterator[Finding]:
    """Tensor groups that are larger than a rack."""
    kinds = ((each.parallel.tensor, problem.pool_of[problem.numbers[each.devices[0]]]) for each in plan)
    for tensor, pool in dict.fromkeys(kinds):
        if pool.domain_nodes > 1 and tensor > (rack := pool.devices_in("domain")):
            splits = layouts(problem.model, Pins((), (1,), ()))
            whole = (each for each in splits if not cut_blocks(problem.model, problem.service.stored, each))
            sizes = ", ".join(map(str, dict.fromkeys(each.tensor for each in whole if each.tensor <= rack)))
            message = f"a tensor group of {tensor:,} devices spans racks of {rack:,}, so its traffic crosses the fabric"
            yield Finding("warning", "group-spans-racks", f"{message}; a rack holds `tensor` = {sizes}")


def idle(problem: Problem, plan: Replicas) -> Iterator[Finding]:
    used = {name for replica in plan for name in replica.devices}
    if nodes := dict.fromkeys(name.rpartition("/")[0] for name in problem.names if name not in used):
        uses = f"the plan uses {len(used):,} of {len(problem.names):,} devices"
        severity: Severity = "note" if problem.minimizes or problem.question.replicas else "warning"
        yield Finding(severity, "idle-devices", f"{uses}, and leaves some idle on {listed(nodes)}")


def _roles(plan: Replicas) -> Iterator[Violation]:
    roles = sorted({replica.role for replica in plan})
    if roles not in (["both"], ["decode", "prefill"]):
        present = " and ".join(f'"{role}"' for role in roles) or "none"
        yield "bad-roles", f'a plan has replicas for "both", or for "prefill" and for "decode"; this has {present}'


def _router(problem: Problem, plan: Plan) -> Iterator[Violation]:
    if plan.router.weighted and not problem.at_full_load:
        yield "bad-router", "`router.weighted` is for a full load, and this question has a rate or `clients`"


def _devices(problem: Problem, plan: Replicas) -> Iterator[Violation]:
    types = {problem.names[number]: pool.device for number, pool in problem.pool_of.items()}
    for name, count in Counter(name for replica in plan for name in replica.devices).items():
        if name not in types:
            yield "unknown-device", f"the cluster offers no device `{name}` that can serve"
        elif count > 1:
            yield "repeated-device", f"`{name}` is used {count} times"
    for index, replica in enumerate(plan):
        own = {id(types[name]): types[name] for name in replica.devices if name in types}
        if len(own) > 1 and len({replace(device, name="") for device in own.values()}) > 1:
            yield "mixed-devices", f"replica {index} has several types of device"


def _replica(problem: Problem, replica: PlacedReplica) -> Iterator[Violation]:
    model, (tensor, pipeline, expert, data) = problem.model, astuple(replica.parallel)
    stage, slots, drafter = tensor * data, model.experts + replica.spare_experts, problem.service.draft_model
    if len(replica.devices) != stage * pipeline:
        yield "bad-split", f"has {len(replica.devices)} devices, but tensor × data × pipeline is {stage * pipeline}"
    if pipeline > model.layers:
        yield "bad-split", f"has {pipeline} stages for {model.layers} layers"
    if stage % expert or max(slots, 1) % expert:
        yield "bad-split", f"has `expert` = {expert}, which must divide `tensor` × `data` and the {slots} experts"
    if not model.experts and (data > 1 or replica.spare_experts):
        yield "bad-split", "has data-parallel attention or spare experts, and the model has no experts"
    if replica.draft_tokens and (pipeline > 1 or not (drafter or model.prediction_layers)):
        yield "bad-split", "drafts tokens, which needs one stage, and a draft model or multi-token prediction"
    if replica.draft_tokens and drafter and layout_violation(drafter, Layout(tensor)):
        yield "bad-split", f"cannot divide the draft model among {tensor} devices"
    shares = {"tensor": tensor, "expert_tensor": max(stage // expert, 1)}
    for rule in blocks(model).divisors:
        parts = shares.get(rule.degree, 1)
        if rule.number % parts and not (rule.serving == "multiple" and parts % rule.number == 0):
            yield "bad-split", f"cannot divide {rule.what} among {parts} devices"
    if replica.load is not None and (replica.role != "prefill" or not 0.01 <= replica.load < 1):
        yield "bad-roles", "has a `load`, which only a prefill replica takes, from 0.01 to below 1"


def _blocks(problem: Problem, plan: Replicas) -> Iterator[Violation]:
    for parallel in dict.fromkeys(map(layout_of, plan)):
        for _, how in cut_blocks(problem.model, problem.service.stored, parallel)[:1]:
            yield "bad-split", f"a replica with tensor = {parallel.tensor} and expert = {parallel.expert} {how}"


def _memory(problem: Problem, plan: Replicas) -> Iterator[Violation]:
    kinds = ((each.role, layout_of(each), problem.pool_of[problem.numbers[each.devices[0]]]) for each in plan)
    for role, parallel, pool in dict.fromkeys(kinds):
        tokens = problem.demand.prompt + (0 if role == "prefill" else problem.demand.output)
        memory = memory_of(problem.services[pool], parallel, tokens)
        if (needed := float(memory.peak(1))) > memory.usable:
            split = f"with tensor = {parallel.tensor} and pipeline = {parallel.pipeline}"
            usable = f"the engine may use {show(memory.usable, BYTES)} of `{pool.device.name}`"
            yield "out-of-memory", f"{split}, the model and one request need {show(needed, BYTES)}, and {usable}"


def _pins(problem: Problem, plan: Replicas) -> Iterator[Violation]:
    question, prefill = problem.question, problem.question.prefill
    prefills = sum(replica.role == "prefill" for replica in plan)
    decided = [("replicas", len(plan), question.replicas), ("disaggregate", prefills > 0, question.disaggregate)]
    if prefill and prefills:
        decided.append(("prefill.replicas", prefills, prefill.replicas))
    for role, parallel, concurrency in dict.fromkeys((each.role, each.parallel, each.concurrency) for each in plan):
        asking: list[Prefill | Serve] = [prefill, question] if prefill and role == "prefill" else [question]
        for name, value in {**asdict(parallel), "concurrency": concurrency}.items():
            given = [getattr(block if name == "concurrency" else block.parallel, name, None) for block in asking]
            decided.append((name, value, next(filter(None, given), None)))
    drafts = question.speculative.draft_tokens if question.speculative else 0
    decided += [("draft_tokens", each.draft_tokens, drafts) for each in plan]
    for each in plan:
        if each.parallel.expert > 1 and each.spare_experts < (least := min(choices(question.spare_experts), default=0)):
            decided.append(("spare_experts", each.spare_experts, least))
    for name, value, asked in decided:
        if asked is not None and value not in (asked if isinstance(asked, tuple) else (asked,)):
            wanted = list(asked) if isinstance(asked, tuple) else asked
            yield "pin-broken", f"the plan has `{name}` = {value}, but the question asks for {wanted}".lower()
