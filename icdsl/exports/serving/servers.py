"""A saved `serve` answer as processes on nodes. Each engine gives their commands."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from icdsl.answer import Answer
from icdsl.base.codec import decode
from icdsl.base.diagnostics import Diagnostic, raise_errors
from icdsl.cost.serving.service import Layout
from icdsl.exports.experts.placement import warning
from icdsl.exports.serving.commands import Command
from icdsl.exports.training.hostfile import DEVICE
from icdsl.exports.training.launch import refuse
from icdsl.questions.serve.details import Facts, GroupFigures
from icdsl.questions.serve.engines import Refusal, replica_refusals, transfer_refusals
from icdsl.questions.serve.plan import PlacedReplica, Plan, Router
from icdsl.questions.serve.space import layout_of

#: The ports of one node's processes are consecutive, and each engine has ports for this many.
MOST_ON_NODE = 1024
#: Under data-parallel attention a process listens on several ports in a row: one for each rank, or up to this many.
_DATA_PORTS = 16
#: The most that a rank sends in a step with DeepEP's low-latency kernels.
MOST_LOW_LATENCY_TOKENS = 1024
ROLES = ("prefill", "decode")
REFRESH = "run `icdsl verify SPEC PLAN.json --out NEW.json`, and export that"
_ENGINES = {"vllm": "vLLM", "sglang": "SGLang", "trtllm": "TensorRT-LLM"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Process:
    """One replica's part on one node."""

    host: str
    devices: tuple[int, ...]
    #: Which of the node's processes it is, from 0. Its ports are numbered by this.
    slot: int
    #: Among its replica's processes: a number, or the variable that holds it.
    rank: int | str


@dataclass(frozen=True)
class Server:
    replica: PlacedReplica
    processes: tuple[Process, ...]
    #: None only in an answer that was edited, or of the first release.
    figures: GroupFigures | None
    #: The scale-up domains that it is in. An older answer gives none.
    racks: frozenset[int]

    @property
    def head(self) -> Process:
        return self.processes[0]

    @property
    def layout(self) -> Layout:
        return layout_of(self.replica)

    @property
    def rank_requests(self) -> int:
        """What each rank of data-parallel attention holds."""
        return -(-self.replica.concurrency // self.layout.data)

    @property
    def overlaps_batches(self) -> bool:
        return bool(self.figures and self.figures.overlaps_batches)

    @property
    def racked(self) -> bool:
        """Whether scale-up links join any two of its nodes, as in an NVL72."""
        return 0 < len(self.racks) < len({each.host for each in self.processes})


@dataclass(frozen=True)
class Engine:
    name: str
    #: Its default, where clients connect.
    port: int
    #: None for a process that the replica's first one starts.
    command: Callable[["Deployment", Server, Process], Command | None]
    router: Callable[["Deployment"], Command]
    unsupported: Callable[["Deployment"], Iterable[Refusal]]

    @property
    def title(self) -> str:
        return _ENGINES[self.name]


@dataclass(frozen=True)
class Deployment:
    engine: Engine
    servers: tuple[Server, ...]
    facts: Facts
    groups: tuple[GroupFigures, ...]
    #: A plan of the first release has none.
    router: Router | None
    #: Whether it was planned for a rate of arrivals, and not for requests in flight.
    open_loop: bool

    @property
    def port(self) -> int:
        """Where clients connect: to the router, or to the only replica."""
        return self.engine.port

    @cached_property
    def hosts(self) -> Counter[str]:
        """Each node's count of processes."""
        return Counter(process.host for server in self.servers for process in server.processes)

    @property
    def paths(self) -> list[str]:
        """The variables that the user sets."""
        drafts = self.facts.model.draft_model and any(each.replica.draft_tokens for each in self.servers)
        return ["MODEL", *["DRAFT"] * drafts]

    @property
    def caches_prefixes(self) -> bool:
        """A prefix cache holds further copies of each request's recurrent state, for which the plan has no memory."""
        return self.facts.prefix_caching and not self.facts.model.recurrent

    def of(self, role: str) -> list[Server]:
        return [each for each in self.servers if each.replica.role == role]

    @property
    def routed(self) -> bool:
        return len(self.servers) > 1

    @property
    def decoding(self) -> list[Server]:
        return self.of("both") or self.of("decode")

    @property
    def weighted(self) -> bool:
        return bool(self.router and self.router.weighted) and len(self.decoding) > 1

    @property
    def dtype(self) -> str:
        """Of the activations, which a 16-bit KV cache shares. Otherwise quantized weights bring their own."""
        return _DTYPES.get(self.facts.precision) or _DTYPES.get(self.facts.cache_precision, "auto")

    @property
    def quantizing(self) -> list[str]:
        """vLLM and SGLang read a checkpoint's own method from its files, and refuse a flag that names another."""
        return ["--quantization", "fp8"] * (self.facts.precision == "fp8" and not self.facts.model.quantization)

    @cached_property
    def crosses_chips(self) -> bool:
        """Whether a KV cache may pass between devices for which an engine would pick different kernels."""
        mixed = self.facts.mixed_chips
        return not self.of("both") and (len({each.device for each in self.groups}) > 1 if mixed is None else mixed)

    def port_of(self, process: Process) -> int:
        return self.port + self.routed + process.slot

    def url(self, server: Server) -> str:
        return f"http://{server.head.host}:{self.port_of(server.head)}"

    def advice(self) -> Iterator[Diagnostic]:
        if not self.open_loop:
            own = [each.replica.concurrency for each in self.decoding]
            decoding = sum(own) if self.weighted else min(own) * len(own)
            held = decoding + sum(each.replica.concurrency for each in self.of("prefill"))
            message = f"the plan's latencies hold while at most {held:,} requests are in flight"
            yield Diagnostic("launch-flags", f"{message}: limit your clients to that", severity="note")
            if decoding < sum(own):
                message = f"this router has no weights, so only {decoding:,} of the plan's {sum(own):,} requests decode"
                remedy = "plan again for a rate, or with one `concurrency`"
                yield warning("uneven-replicas", f"{message} at once, and it gives fewer tokens a second", remedy)
        if self.weighted:
            yield Diagnostic("launch-flags", "the replicas differ, so HAProxy balances them by weight", severity="note")
        if not self.facts.engine:
            message = "this answer does not say which engine was priced, and its figures hold for that one alone"
            yield warning("other-engine", message, "extend `std.vllm` or `std.sglang` as `software`, and plan again")
        if needed := self._checkpoint():
            yield Diagnostic("launch-flags", f"MODEL must be {needed}", severity="note")

    def _checkpoint(self) -> str:
        precision, model = self.facts.precision, self.facts.model
        if model.quantization:
            return f"the `{model.quantization}` checkpoint that the config describes"
        if precision == "fp8" and self.engine.name != "trtllm":
            return "in 16 bits, or have the `quant_method` fp8; for any other, plan with its own `config`"
        if precision in _DTYPES:
            return "in 16 bits, and not the quantized checkpoint that the config describes" * model.replaced
        return f"quantized to {precision} already; plan with its own `config`, so that no split cuts its groups"


def deployment_of(answer: Answer, engine: Engine) -> Deployment:
    """Raises `SpecError`: "bad-plan" with each mistake's path, or "cannot-export" with each reason and its remedy."""
    plan, facts = decode(answer.plan, Plan, "plan"), decode(answer.facts, Facts, "facts")
    mistakes = _mistakes(plan.replicas, facts.memory_share)
    raise_errors(Diagnostic("bad-plan", message, path=path) for path, message in mistakes)
    groups = decode(answer.details.get("groups", []), tuple[GroupFigures, ...], "details", "groups")
    servers = tuple(_servers(plan.replicas, groups, facts))
    router = plan.router if "router" in answer.plan else None
    deployment = Deployment(engine, servers, facts, groups, router, "traffic" in answer.details)
    if facts.engine not in (None, engine.name):
        reason = f"it was priced for {_ENGINES.get(facts.engine or '', 'another engine')}, whose latencies differ"
        refuse(engine.title, [(reason, f"plan again with `software = std.{engine.name}`")])
    reasons = [*engine.unsupported(deployment), *_broken_rules(engine.name, deployment)]
    if others := sorted(set(facts.device_kinds) - {"gpu"}):
        reasons.append((f"these commands choose GPUs, and it uses {others[0]!r} devices", "`plan.replicas` lists them"))
    if max(process.slot for server in servers for process in server.processes) >= MOST_ON_NODE:
        reasons.append((f"a node has more than {MOST_ON_NODE:,} processes", "plan with wider replicas"))
    refuse(engine.title, dict.fromkeys(reasons))
    return deployment


def _servers(replicas: Sequence[PlacedReplica], groups: Sequence[GroupFigures], facts: Facts) -> Iterator[Server]:
    """Of the groups that a replica may be in, it takes the one with least memory."""
    slots: Counter[str] = Counter()
    racks = {node: rack for group in facts.hosts for node, rack in group.racks.items()}
    figures = {_kind(each): each for each in sorted(groups, key=lambda each: -each.usable_memory)}
    for replica in replicas:
        processes = tuple(_processes(replica, slots))
        own = frozenset(racks[each.host] for each in processes if each.host in racks)
        yield Server(replica, processes, figures.get(_kind(replica)), own)


def _kind(each: PlacedReplica | GroupFigures) -> tuple[object, ...]:
    return each.role, each.parallel, each.concurrency, each.spare_experts, each.draft_tokens


def _broken_rules(engine: str, deployment: Deployment) -> Iterator[Refusal]:
    facts = deployment.facts
    kinds = dict.fromkeys((each.replica.role, each.layout) for each in deployment.servers)
    for role, layout in kinds:
        yield from replica_refusals(engine, role, layout, facts.vocab, facts.model)
        if layout.tensor in facts.model.cutting_tensors or layout.expert_tensor in facts.model.cutting_expert_tensors:
            split = f"`tensor = {layout.tensor}` with `expert = {layout.expert}`"
            yield f"{split} cuts weights that share a scale", "leave `tensor` and `expert` open"
    for pair in product(*([layout for role, layout in kinds if role == end] for end in ROLES)):
        yield from transfer_refusals(engine, *pair)
    if facts.model.quantization == "mxfp4" and facts.cache_precision == "fp16":
        yield "its MXFP4 kernels compute in bf16, and so have no fp16 KV cache", "leave out `cache_precision`"
    if {facts.precision, facts.cache_precision} == {"bf16", "fp16"}:
        yield f"it has no {facts.cache_precision} KV cache for {facts.precision} weights", "leave out `cache_precision`"


def _processes(replica: PlacedReplica, slots: Counter[str]) -> Iterator[Process]:
    """An engine wants as many ranks in every process, so a node may run several of one replica."""
    places = [name.rpartition("/") for name in replica.devices]
    size = math.gcd(*(len(list(run)) for _, run in groupby(host for host, _, _ in places)))
    for rank, first in enumerate(range(0, len(places), size)):
        host = places[first][0]
        yield Process(host, tuple(int(index) for _, _, index in places[first : first + size]), slots[host], rank)
        slots[host] += max(size, _DATA_PORTS) if replica.parallel.data > 1 else 1


def _mistakes(plan: Sequence[PlacedReplica], memory_share: float) -> Iterator[tuple[str, str]]:
    if not 0 < memory_share <= 1:
        yield "facts/memory_share", "`memory_share` must be above 0 and at most 1"
    if {each.role for each in plan} not in ({"both"}, {"prefill", "decode"}):
        yield "plan/replicas", 'a plan has replicas for "both", or for "prefill" and for "decode"'
    seen = set()
    for index, replica in enumerate(plan):
        path, parallel = f"plan/replicas/{index}", replica.parallel
        if len(replica.devices) != (ranks := parallel.tensor * parallel.data * parallel.pipeline):
            yield f"{path}/devices", f"this replica has {len(replica.devices)} devices for {ranks} ranks"
        if parallel.tensor * parallel.data % parallel.expert:
            yield f"{path}/parallel", "`expert` must divide `tensor` x `data`"
        for name in replica.devices:
            if not (match := DEVICE.fullmatch(name)) or not name.isprintable():
                yield f"{path}/devices", f"{name!r} is not a device, such as 'dgx-0/3'"
            elif (place := (match[1], int(match[2]))) in seen:
                yield f"{path}/devices", f"the plan uses {name!r} more than once"
            else:
                seen.add(place)
