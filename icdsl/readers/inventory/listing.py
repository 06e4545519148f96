"""What a file says of nodes and of jobs, in the same terms whatever its format."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, Span, SpecError, too_many_errors
from icdsl.base.units import BYTES, show
from icdsl.base.wording import counted
from icdsl.spec.cluster import MOST_DEVICES
from icdsl.spec.hosts import DeviceType, Host, Tenant
from icdsl.spec.job import Job
from icdsl.spec.queued import Reservation
from icdsl.spec.schema import Block
from icdsl.spec.validation import validate

MOST_NODE_DEVICES = 1024
MOST_JOBS = 1_000_000

_WARNINGS_OF_A_KIND = 20

#: A place in a file, or a way to find it. In JSON that is slow, so it is done only for a diagnostic.
Where = Span | Callable[[], Span]
#: Which of all that a file may list is wanted.
Purpose = Literal["nodes", "running", "waiting"]


def found_at(where: Where) -> Span:
    return where if isinstance(where, Span) else where()


@dataclass(frozen=True, slots=True)
class DeviceCount:
    """So many devices. `resource` is as in `DeviceType`; `name` is blank for any type of the kind."""

    count: int
    kind: str = "gpu"
    name: str = ""
    resource: str = ""
    indexes: tuple[int, ...] | None = None
    advertised: str = ""


@dataclass(frozen=True, slots=True)
class NodeAllocation:
    """What a running job holds of one node, before its devices are told apart."""

    #: With no `devices`. Its `memory` is infinite for all that the node has.
    tenant: Tenant
    node: str
    where: Where
    devices: tuple[DeviceCount, ...] = ()


class Times(NamedTuple):
    """What a history says of a job, in seconds. `eligible` is when its holds and dependencies had ended."""

    submit: float | None = None
    duration: float | None = None
    eligible: float = 0.0


@dataclass(eq=False)
class Listing:
    """A reader adds to it, and `finish` raises the errors that were met."""

    file: str
    purpose: Purpose = "nodes"
    format: str = ""
    hosts: dict[str, Host] = field(default_factory=dict)
    #: Whether the file says what is in use, and the nodes for which it says which devices those are.
    has_usage: bool = False
    indexed: set[str] = field(default_factory=set)
    #: By node, those of its "devices", "CPUs" and "memory" of which jobs hold an amount that the file does not give.
    unmeasured: dict[str, frozenset[str]] = field(default_factory=dict)
    #: The nodes whose scheduler hands out each GPU several times.
    time_sliced: set[str] = field(default_factory=set)
    #: By node, whether any of its partitions starts jobs, where the file says.
    in_service: dict[str, bool] = field(default_factory=dict)
    #: Each node's cloud instance: its identifier and its type.
    instances: dict[str, tuple[str, str]] = field(default_factory=dict)
    #: Whether it says where the nodes stand, and nothing of what they have.
    only_topology: bool = False
    #: Each with its nodes.
    reservations: list[tuple[Reservation, list[str]]] = field(default_factory=list)
    #: Whether the file lists jobs at all.
    has_jobs: bool = False
    claims: list[NodeAllocation] = field(default_factory=list)
    waiting: dict[str, Job] = field(default_factory=dict)
    #: By the name of a job; and whether the jobs' devices are totals, with no count of copies.
    times: dict[str, Times] = field(default_factory=dict)
    gives_totals: bool = False
    assumptions: list[str] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    _counts: Counter[str] = field(default_factory=Counter)
    _said: set[str] = field(default_factory=set)
    _checked: set[Block] = field(default_factory=set)
    _size: int = 0
    _repeats: int = 0

    @property
    def span(self) -> Span:
        return Span(self.file)

    @property
    def has_errors(self) -> bool:
        return "error" in self._counts

    @property
    def counts(self) -> str:
        hosts = self.hosts.values()
        parts = [counted(len(hosts), "node")] * bool(hosts)
        if hosts and not self.only_topology:
            parts.append(counted(sum(len(host.devices) for host in hosts), "device"))
            parts.append(f"{sum(host.cpus or 0 for host in hosts):,.10g} CPUs")
            parts.append(f"{show(sum(host.memory or 0 for host in hosts), BYTES)} of memory")
        parts += [counted(len(self.reservations), "reservation")] * bool(self.reservations)
        if self.has_jobs:
            parts.append(counted(len({claim.tenant.name for claim in self.claims}), "running job"))
            parts.append(counted(len(self.waiting), "waiting job"))
        return ", ".join(parts)

    def add_host(self, host: Host, where: Where) -> bool:
        """Whether the node is new. A repeat adds only its partitions, since `sinfo` prints a line for each."""
        if not host.name or not host.name.isprintable() or "/" in host.name:
            self.error("bad-inventory", f"{host.name[:80]!r} cannot be the name of a node", where)
        elif (first := self.hosts.get(host.name)) is None:
            self._size += max(1, len(host.devices))
            if self._size > MOST_DEVICES:
                raise SpecError(
                    Diagnostic("too-large", f"a cluster has at most {MOST_DEVICES:,} devices", found_at(where))
                )
            self.hosts[host.name] = host
            return True
        elif replace(host, partitions=first.partitions) == first:
            self.join_partitions(host.name, host.partitions)
        else:
            self._repeat(1)
            self.hosts[host.name] = replace(first, down=first.down or host.down)
            message = f"`{host.name}` is listed again with other figures: the first entry stands"
            self.warn("repeated-node", message, where)
        return False

    def join_partitions(self, name: str, partitions: tuple[str, ...]) -> None:
        host = self.hosts[name]
        self._repeat(1 + len(host.partitions) // 32)
        self.hosts[name] = replace(host, partitions=tuple(dict.fromkeys(host.partitions + partitions)))

    def note_partition(self, names: Iterable[str], *, is_up: bool) -> None:
        self.in_service |= {name: is_up or self.in_service.get(name, False) for name in names}

    def _repeat(self, count: int) -> None:
        """A short line can name a million nodes again. One that is in very many partitions costs more each time."""
        self._repeats += count
        if self._repeats > limits.REPEATS:
            message = f"this file names its nodes again more often than the limit of {limits.REPEATS:,}"
            raise SpecError(Diagnostic("too-large", message, self.span))

    def add_claim(self, claim: NodeAllocation) -> None:
        self._check_job_limit(claim.where)
        self.claims.append(claim)

    def add_job(self, job: Job, where: Where) -> None:
        self._check_job_limit(where)
        for tasks in job.tasks:
            self.check(tasks, where)
        if self.waiting.setdefault(job.name, job) is not job:
            self.error("repeated-name", f"more than one job is named `{job.name}`", where, "rename one")

    def check(self, block: Block, where: Where) -> None:
        """Holds a block to the rules of the language, once."""
        if block not in self._checked:
            self._checked.add(block)
            for mistake in validate(block):
                if mistake.severity == "error":
                    self.error(mistake.code, mistake.message, where, mistake.help)

    def devices(self, counts: Iterable[DeviceCount], where: Where) -> tuple[DeviceType, ...]:
        counts = list(counts)
        if sum(each.count for each in counts) > MOST_NODE_DEVICES:
            self.error("too-large", f"a node has at most {MOST_NODE_DEVICES:,} devices", where)
            return ()
        types = (DeviceType(x.kind, x.name, resource=x.resource, advertised=x.advertised) for x in counts)
        return sum(((kind,) * each.count for kind, each in zip(types, counts, strict=True)), ())

    def error(self, code: str, message: str, where: Where, remedy: str | None = None) -> None:
        self.diagnostics.append(Diagnostic(code, message, found_at(where), remedy))
        self._counts["error"] += 1
        if self._counts["error"] >= limits.ERRORS:
            raise SpecError(*self.diagnostics, too_many_errors(found_at(where)))

    def warn(self, code: str, message: str, where: Where, remedy: str | None = None) -> None:
        """The same message is given once."""
        if message not in self._said:
            self._said.add(message)
            self._counts[code] += 1
            if self._counts[code] <= _WARNINGS_OF_A_KIND:
                self.diagnostics.append(Diagnostic(code, message, found_at(where), remedy, "warning"))

    def unread_column(self, name: str, where: Where, remedy: str | None = None) -> None:
        self.warn("unknown-resource", f"the column `{name[:80]}` is not read", where, remedy)

    def one_page(self, where: Where, remedy: str) -> None:
        self.error("bad-inventory", "this is one page of a longer list, and lacks the rest", where, remedy)

    def note_times(self) -> None:
        message = "these jobs have submit times, and `allocate` takes them all as waiting now"
        self.warn("times-ignored", message, self.span, "a `queue` question replays them in time")

    def assume(self, assumption: str) -> None:
        if assumption not in self.assumptions:
            self.assumptions.append(assumption)

    def finish(self) -> "Listing":
        if self.has_errors:
            raise SpecError(*self.diagnostics)
        for name, host in self.hosts.items():
            if not self.in_service.get(name, True):
                self.hosts[name] = replace(host, down=host.down or "in no partition that is up")
        for code, count in self._counts.items():
            if count > _WARNINGS_OF_A_KIND:
                message = f"{count - _WARNINGS_OF_A_KIND:,} more like the first {_WARNINGS_OF_A_KIND} are not shown"
                self.diagnostics.append(Diagnostic(code, message, self.span, severity="warning"))
        return self

    def _check_job_limit(self, where: Where) -> None:
        if len(self.claims) + len(self.waiting) >= MOST_JOBS:
            raise SpecError(Diagnostic("too-large", f"a file lists at most {MOST_JOBS:,} jobs", found_at(where)))


def matching(devices: tuple[DeviceType, ...], wanted: DeviceCount) -> list[int]:
    """The indexes of the devices that a count may stand for. A type that the node does not name matches its kind."""
    kind = [index for index, each in enumerate(devices) if each.kind == wanted.kind]
    named = [i for i in kind if devices[i].resource == wanted.resource != "" or devices[i].is_called(wanted.name)]
    return named if named and (wanted.name or "/" in wanted.resource) else kind
