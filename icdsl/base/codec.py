"""JSON documents to typed records, and back. A record is a frozen dataclass.

One whose keys are no Python names, or that leaves its defaults out of the document, is a `msgspec.Struct`. Reading
skips unknown keys, takes null for a key that is left out, and takes 4.0 for 4, since a script may write either.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.base.jsontext import JsonFile

T = TypeVar("T")
Key = str | int

#: Past this, a reader that holds JSON's numbers as doubles no longer tells whole numbers apart.
_EXACT = 2**53
Count = Annotated[int, msgspec.Meta(gt=0, lt=_EXACT)]
Index = Annotated[int, msgspec.Meta(ge=0, lt=_EXACT)]
Finite = Annotated[float, msgspec.Meta(gt=-1e300, lt=1e300)]

#: Between the keys in a diagnostic's `path`.
SEPARATOR = "/"
#: Characters of a wrong value that a message quotes.
_QUOTED = 40
#: What a copy holds as it is. A large plan has millions of these, which are not worth a call each.
_KEPT = frozenset((str, int, bool, type(None)))
_SCALARS = _KEPT | {float}
_WORDS: dict[Any, str] = {inspect.FloatType: "a number", inspect.StrType: "a string", inspect.BoolType: "true or false"}
#: A step of the path in msgspec's message: a field, an index, or an unnamed key of a mapping.
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]|\[\.\.\.\]")


def encode(record: object) -> dict[str, Any]:
    """The record as dicts, lists and scalars. Arrays become lists."""
    document: dict[str, Any] = _lists(msgspec.to_builtins(record, enc_hook=lambda array: array.tolist(), str_keys=True))
    return document


def decode(document: Any, into: type[T], *keys: Key) -> T:
    """The record in a document that was found at `keys`. Raises `SpecError` with the path of its first mistake.

    >>> decode({"sizes": [4.0, 2]}, dict[str, tuple[Count, ...]])
    {'sizes': (4, 2)}
    """
    document = with_integers(document, nulls=False)
    try:
        return msgspec.convert(document, into)
    except msgspec.ValidationError as error:
        raise SpecError(_mistake(document, into, str(error), keys)) from None


def with_integers(value: Any, *, nulls: bool = True) -> Any:
    """A copy in which each whole number is an `int`. Without `nulls`, the keys that hold null are left out.

    >>> with_integers({"data": 8 / 2, "shares": [0.5, 1.0], "note": None}, nulls=False)
    {'data': 4, 'shares': [0.5, 1]}
    """
    if type(value) in _KEPT:
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < _EXACT else float(value)
    if isinstance(value, list | tuple):
        return [item if type(item) in _KEPT else with_integers(item, nulls=nulls) for item in value]
    if isinstance(value, dict | Mapping):
        return {
            key: item if type(item) in _KEPT else with_integers(item, nulls=nulls)
            for key, item in value.items()
            if nulls or item is not None
        }
    return value


@contextmanager
def located(file: JsonFile, *keys: str) -> Iterator[None]:
    """Takes the `path` of each error that has no place as a path below `keys`, and finds it in the file's text."""

    def placed(found: Diagnostic) -> Diagnostic:
        if found.span or found.path is None:
            return found
        path = [*keys, *found.path.split(SEPARATOR)] if found.path else list(keys)
        span = file.span(*_keys(file.value, path)) if file.text else None
        return replace(found, span=span, path=SEPARATOR.join(path))

    try:
        yield
    except SpecError as error:
        shown = error.diagnostics[: limits.ERRORS]
        raise SpecError(*map(placed, shown)) from None


def _keys(value: Any, path: list[str]) -> Iterator[Key]:
    """The keys and indexes along as much of the path as exists."""
    for step in path:
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            yield int(step)
            value = value[int(step)]
        elif isinstance(value, Mapping) and step in value:
            yield step
            value = value[step]
        else:
            return


def _lists(value: Any) -> Any:
    """With its tuples as lists. Its dicts are changed in place."""
    if type(value) in (list, tuple):
        return [item if type(item) in _SCALARS else _lists(item) for item in value]
    if type(value) is dict:
        for key, item in value.items():
            if type(item) not in _SCALARS:
                value[key] = _lists(item)
    return value


def _mistake(document: Any, into: type, error: str, keys: tuple[Key, ...]) -> Diagnostic:
    """msgspec's error, such as "Expected `int`, got `str` - at `$.stages[0].data`", in a user's words."""
    where = re.search(r"`\$([^`]*)`$", error)
    missing = re.findall(r"^Object missing required field `(\w+)`", error)
    path, value, wanted = list(keys), document, inspect.type_info(into)
    for field, index in [*_STEP.findall(where[1] if where else ""), *((name, "") for name in missing)]:
        key = field or (int(index) if index else _first_wrong(value, document, into, error))
        value, wanted = value.get(key) if field else value[key], _member(wanted, key)
        path.append(key)
    name = next((f"`{key}`" for key in reversed(path) if isinstance(key, str)), "the document")
    subject = f"each item of {name}" if path and isinstance(path[-1], int) else name
    message = f"{subject} must be {_words(wanted)}" + (
        ", and is missing" if value is None else f", not {_brief(value)}"
    )
    return Diagnostic("bad-plan", message, path=SEPARATOR.join(map(str, path)))


def _first_wrong(mapping: dict[str, Any], document: Any, into: type, error: str) -> str:
    """The key that msgspec does not name, by bisection on how much of the mapping the document holds."""
    whole = dict(mapping)

    def fails(count: int) -> bool:
        mapping.clear()
        mapping.update(islice(whole.items(), count + 1))
        try:
            msgspec.convert(document, into)
        except msgspec.ValidationError as again:
            return str(again) == error
        return False

    fails(count := bisect_left(range(len(whole) - 1), True, key=fails))
    return list(whole)[count]


def _options(of: inspect.Type) -> list[Any]:
    if isinstance(of, inspect.UnionType):
        return [each for member in of.types for each in _options(member) if not isinstance(each, inspect.NoneType)]
    return _options(of.type) if isinstance(of, inspect.Metadata) else [of]


def _member(holder: inspect.Type, key: Key) -> Any:
    for option in _options(holder):
        if isinstance(key, str) and hasattr(option, "fields"):
            return next(field.type for field in option.fields if field.encode_name == key)
        if isinstance(key, int) and isinstance(option, inspect.TupleType):
            return option.item_types[key]
        if member := getattr(option, "value_type" if isinstance(key, str) else "item_type", None):
            return member
    raise LookupError(f"{holder} holds no {key!r}")


def _words(wanted: inspect.Type) -> str:
    def one(of: Any) -> str:
        if isinstance(of, inspect.LiteralType):
            return "one of " + ", ".join(map(json.dumps, of.values))
        if isinstance(of, inspect.IntType):
            return "a whole number" + " above zero" * (of.gt == 0) + ", zero or more" * (of.ge == 0)
        if isinstance(of, inspect.TupleType):
            return f"a list of {len(of.item_types)}"
        return "a list" if isinstance(of, inspect.CollectionType) else _WORDS.get(type(of), "an object")

    return " or ".join(map(one, _options(wanted)))


def _brief(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return text if len(text) <= _QUOTED else f"{text[:_QUOTED]}..."
