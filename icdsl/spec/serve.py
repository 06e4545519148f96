"""The question of how devices should serve a model."""

from dataclasses import dataclass

from icdsl.spec.schema import Question


@dataclass(frozen=True, kw_only=True)
class Serve(Question):
    """How should these devices serve this model within its latency limits?"""
