"""A site that owns hardware, and what is trusted of it."""

from dataclasses import dataclass
from pathlib import Path

from icdsl.spec.cluster import Cluster
from icdsl.spec.schema import Block, setting


@dataclass(frozen=True, kw_only=True)
class Domain(Block):
    """A site that owns clusters."""

    authority: str = setting('Its name in identifiers, such as "east.example".', required=True, keyword="name")
    clusters: tuple[Cluster, ...] | None = setting("Its clusters, if this spec describes them.")
    inventory: Path | None = setting("Its signed inventory.")
    keys: tuple[Path, ...] | None = setting("The `.pub` files of the keys that may sign its inventory.")
    revoked: tuple[str, ...] | None = setting("Identifiers that are left out, with all beneath them.")
    min_version: int | None = setting("The least version of its inventory that is accepted.", minimum=0)
