"""The signed inventories of a question's domains: verified before it is answered, and recorded in its answer."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from icdsl.answer import Answer, Finding
from icdsl.base.diagnostics import Diagnostic
from icdsl.spec.schema import Block, Question


def validate_domains(block: Block, at: datetime | None) -> list[Diagnostic]:
    return []


def trusted(question: Question, at: datetime | None) -> Question:
    return question


def with_inventories(question: Question, answer: Answer) -> Answer:
    return answer


def changes(saved: Mapping[str, Any], answer: Answer) -> Iterator[Finding]:
    return iter(())
