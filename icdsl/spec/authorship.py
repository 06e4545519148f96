"""Which fields a user gave, as against those that a block takes from the catalogue. Only warnings may depend on it."""

from pathlib import Path

from icdsl.base.data import DATA
from icdsl.spec.schema import Block, fields_of

CATALOGUE = DATA / "specs" / "std"


def is_own(block: Block, name: str) -> bool:
    """Whether the field differs from its default, and was not written in the catalogue."""
    field = fields_of(type(block))[name]
    span = block.origin.fields.get(name) if block.origin else None
    return getattr(block, field.attribute) != field.default and not (span and Path(span.file).parent == CATALOGUE)
