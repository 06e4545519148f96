"""The question of which design is best."""

from dataclasses import dataclass

from icdsl.spec.schema import Question


@dataclass(frozen=True, kw_only=True)
class Study(Question):
    """Which design is best as these params vary?"""
