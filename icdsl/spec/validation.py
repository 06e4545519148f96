"""The rules of the schema, for blocks that a program builds. The language applies the same ones as it reads."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, suggest
from icdsl.base.units import NUMBER, noun, show
from icdsl.spec.schema import (
    Block,
    Field,
    ListOf,
    Options,
    Question,
    Requirement,
    Rule,
    fields_of,
    item_options,
    leaves,
)


def validate(block: Block) -> list[Diagnostic]:
    """Every mistake in a block and in the blocks that it holds, each once, with its field in `Diagnostic.path`.

    >>> from icdsl.spec import Nics, Node
    >>> print(*validate(Node(name="box", nics=Nics(count=0, bandwidth=5e10))))
    box.nics.count: error[out-of-range]: `count` must be above 0, but is 0
    """
    found: list[Diagnostic] = []
    _Validator(found).block(block, block.name or type(block).__name__)
    return found


class _Validator:
    """Each method says whether its subject is free of errors."""

    def __init__(self, found: list[Diagnostic]) -> None:
        self._found = found
        self._seen: dict[int, bool] = {}

    def block(self, block: Block, path: str) -> bool:
        if id(block) not in self._seen:
            sound = [self._field(block, field, f"{path}.{field.name}") for field in fields_of(type(block)).values()]
            if isinstance(block, Question):
                sound.append(self._report(_requirement_problems(block), block, None, f"{path}.requirements"))
            self._seen[id(block)] = all(sound) and self._conflicts(block, path)
        return self._seen[id(block)]

    def _conflicts(self, block: Block, path: str) -> bool:
        own = block.name or type(block).__name__
        conflicts = list(block.conflicts())
        for conflict in conflicts:
            inner = conflict.path or own
            rest = inner.removeprefix(own) if f"{inner}.".startswith(f"{own}.") else f".{inner}"
            self._found.append(replace(conflict, path=path + rest))
        return all(conflict.severity != "error" for conflict in conflicts)

    def _field(self, block: Block, field: Field, path: str) -> bool:
        value = getattr(block, field.attribute)
        if value is None and field.rule.required:
            return self._report([missing(type(block), field)], block, field, path)
        if value is field.default:
            return True
        return self._value(value, field.options, block, field, path)

    def _value(self, value: Any, options: Options, block: Block, field: Field, path: str) -> bool:
        if isinstance(value, tuple) and (inner := item_options(options)):
            sound = [self._report(list_problems(value, options, field), block, field, path)]
            sound += [self._value(item, inner, block, field, f"{path}[{index}]") for index, item in enumerate(value)]
            return all(sound)
        if not any(_is(value, option) for option in options):
            message = f"`{field.name}` takes {describe(options, field.rule)}, not {type(value).__name__}"
            remedy = "give a number in SI units" if field.rule.dimension != NUMBER else None
            return self._report([Diagnostic("wrong-type", message, help=remedy)], block, field, path)
        if isinstance(value, Block):
            return self.block(value, path)
        return self._report(value_problems(value, options, field), block, field, path)

    def _report(self, problems: Iterable[Diagnostic], block: Block, field: Field | None, path: str) -> bool:
        before = len(self._found)
        for problem in problems:
            span = block.diagnostic(field.name if field else None, problem.code, problem.message).span
            self._found.append(replace(problem, span=span, path=path))
        return len(self._found) == before


def value_problems(value: Any, options: Options, field: Field) -> Iterator[Diagnostic]:
    """What is wrong with a single value of the right type."""
    rule = field.rule
    if isinstance(value, str) and rule.choices and value not in rule.choices:
        message = f'`{field.name}` cannot be "{value}"'
        choices = f"it takes {describe(options, rule)}"
        yield Diagnostic("unknown-choice", message, help=suggest(value, rule.choices) or choices)
    elif isinstance(value, Real) and not isinstance(value, bool) and (bound := _broken_bound(value, options, rule)):
        figure = f", but is {show(float(value), rule.dimension)}" if _is_finite(value) else ""
        yield Diagnostic("out-of-range", f"`{field.name}` must be {bound}{figure}")


def list_problems(items: tuple[Any, ...], options: Options, field: Field) -> Iterator[Diagnostic]:
    """What is wrong with a list, apart from its items."""
    if field.rule.labelled:
        yield from _label_problems([item for item in items if isinstance(item, Block)], field.name)
    single = any(not isinstance(option, ListOf) for option in options) and not field.rule.labelled
    if not items and not field.rule.may_be_empty and (field.rule.required or single):
        remedy = "give at least one item" + ("" if field.rule.required else ", or leave the field out")
        yield Diagnostic("empty-list", f"`{field.name}` cannot be an empty list", help=remedy)


def missing(cls: type[Block], field: Field) -> Diagnostic:
    message = f"this `{word_for(cls)}` needs `{field.name}`"
    return Diagnostic("missing-field", message, help=f"`{field.name}` takes {describe(field.options, field.rule)}")


#: The field's usual words for our metrics.
_USUAL_METRICS = {
    "ttft": "first_token_time",
    **dict.fromkeys(("tpot", "itl", "tbt"), "token_time"),
    **dict.fromkeys(("e2e", "e2el"), "request_time"),
    **dict.fromkeys(("throughput", "tps"), "tokens_per_second"),
    **dict.fromkeys(("qps", "rps"), "requests_per_second"),
    "tflops": "flops_per_device",
    "gpus": "devices",
}


def unknown_metric(cls: type[Question], metric: str) -> Diagnostic:
    known = getattr(cls, "METRICS", {})
    words = metric.lower().split("_")
    tails = [word for word in words if re.fullmatch(r"p\d+", word)]
    ours = ["_".join((_USUAL_METRICS[word], *tails)) for word in words if word in _USUAL_METRICS]
    remedy = suggest(next((name for name in ours if name in known), metric), known)
    remedy = remedy or f"it has {either([f'`{name}`' for name in known], 'and')}"
    return Diagnostic("unknown-metric", f"{a(word_for(cls))} has no metric `{metric}`", help=remedy)


def describe(options: Options, rule: Rule) -> str:
    """What a field takes, in words.

    >>> describe((int, ListOf((int,))), Rule("Devices."))
    'a whole number or a list of them'
    """
    if rule.labelled:
        return "labelled blocks"
    if rule.holds_params:
        return "a block of `PARAM = [...]`"
    singles = [option for option in options if not isinstance(option, ListOf)]
    words = [word for option in singles for word in _words(option, rule)]
    if inner := item_options(options):
        same = set(inner) == set(singles)
        words.append("a list of them" if same else f"a list (each item {describe(inner, rule)})")
    return either(list(dict.fromkeys(words)))


def word_for(cls: type) -> str:
    """What .icn calls a class of block."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()


def a(word: str) -> str:
    """The word with its article. A plural or a verb, such as `nics` or `simulate`, names a block."""
    return f"{'an' if word[0] in 'aeiou' else 'a'} {word}{' block' if word.endswith(('s', 'ate')) else ''}"


def either(words: list[str], conjunction: str = "or") -> str:
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words) or "none"


def _words(option: type, rule: Rule) -> list[str]:
    if option in (int, float) and rule.dimension != NUMBER:
        return [noun(rule.dimension)]
    if option is str and rule.choices:
        return [f'"{choice}"' for choice in rule.choices]
    if issubclass(option, Block):
        return [a(word_for(option))]
    plain = {int: ["a whole number"], float: ["a number"], bool: ["true", "false"], str: ["a string"], Path: ["a path"]}
    return plain.get(option, [])


def _is(value: Any, option: type | ListOf) -> bool:
    if option in (int, float):
        return isinstance(value, Integral if option is int else Real) and not isinstance(value, bool)
    return not isinstance(option, ListOf) and isinstance(value, option)


def _is_finite(value: Any) -> bool:
    return bool(abs(value) <= 1e308)


def _broken_bound(value: Any, options: Options, rule: Rule) -> str | None:
    most = limits.LARGEST_NUMBER if float in leaves(options) else limits.LARGEST_INTEGER
    most = most if rule.maximum is None else rule.maximum
    if not _is_finite(value):
        return "a finite number"
    if rule.minimum is None and value <= 0:
        return "above 0"
    if rule.minimum is not None and value < (least := max(rule.minimum, -limits.LARGEST_INTEGER)):
        return f"at least {show(least, rule.dimension)}"
    return f"at most {show(most, rule.dimension)}" if value > most and math.isfinite(most) else None


def _label_problems(blocks: Iterable[Block], field: str) -> Iterator[Diagnostic]:
    seen = set()
    for block in blocks:
        if not block.name or not isinstance(block.name, str):
            yield Diagnostic("missing-label", f"each item of `{field}` needs a name")
        elif block.name in seen:
            yield Diagnostic("repeated-label", f"`{field}` has two items named `{block.name}`", help="rename one")
        else:
            seen.add(block.name)


def _requirement_problems(question: Question) -> Iterator[Diagnostic]:
    requirements: Any = question.requirements
    if not isinstance(requirements, tuple) or not all(isinstance(item, Requirement) for item in requirements):
        yield Diagnostic("wrong-type", "`requirements` takes a tuple of `Requirement`")
        return
    yield from _label_problems(requirements, "requirements")
    for requirement in requirements:
        if str(requirement.metric) not in question.METRICS:
            yield unknown_metric(type(getattr(question, "ask", question)), str(requirement.metric))
        if requirement.relation not in ("<=", ">="):
            yield Diagnostic("unknown-choice", f'the relation of `{requirement.name}` must be "<=" or ">="')
        if not (_is(requirement.value, float) and _is_finite(requirement.value)):
            yield Diagnostic("wrong-type", f"the value of `{requirement.name}` must be a finite number, in SI units")
