"""What explains the plan of a profiled graph, as an answer's `details` hold it."""

from dataclasses import dataclass

from msgspec import Struct, field

from icdsl.questions.segment.details import StageSeconds
from icdsl.readers.models.profile import Id


@dataclass(frozen=True)
class NamedNode:
    id: Id
    name: str | None = None


@dataclass(frozen=True)
class StagePeriod(StageSeconds):
    """A stage's seconds for one sample, and its bytes."""

    memory: float
    #: Its first and last operator in the order of the file, or its only one.
    ends: tuple[NamedNode, ...] = ()


class ProfiledCut(Struct, frozen=True, kw_only=True):
    """What one stage sends another for one sample. `bytes` is unknown if a tensor's size is."""

    source: int = field(name="from")
    target: int = field(name="to")
    tensors: int
    bytes: float | None = None
    time: float
    #: The operator whose output costs the most.
    costliest: NamedNode


class ProfiledDetails(Struct, frozen=True, omit_defaults=True):
    form: str | None = None
    #: What proved the bound.
    proof: str | None = None
    stages: tuple[StagePeriod, ...] | None = None
    cuts: tuple[ProfiledCut, ...] | None = None
    #: An accelerator's memory.
    capacity: float | None = None
