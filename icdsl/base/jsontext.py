"""JSON text to values, with every mistake located."""

import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from icdsl.base import limits
from icdsl.base.decoding import CURLY_QUOTED, INVISIBLE
from icdsl.base.diagnostics import Diagnostic, Span, SpecError

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'
_TOKEN = re.compile(rf'{_STRING}|[{{}}\[\]:,]|[^\s{{}}\[\]:,"]+')
_COMMENT_OR_SPACE = re.compile(
    rf"(?P<string>{_STRING})|(?P<curly>{CURLY_QUOTED})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)|[^\S\n ]|[{INVISIBLE}]"
)
_TRAILING_COMMA = re.compile(rf"(?P<string>{_STRING})|,(?=\s*+[}}\]])")
_DECODER = json.JSONDecoder()


@dataclass(frozen=True)
class JsonFile:
    """A parsed document, and the way back from a value in it to its place in the text."""

    value: Any
    file: str = "<json>"
    text: str = ""

    def span(self, *keys: str | int) -> Span:
        """Where `value[keys[0]][keys[1]]...` is written or, if it is absent, the nearest thing that would hold it.

        >>> parse_json('{"a": [1,\\n 20]}', "f.json").span("a", 1)
        Span(file='f.json', line=2, column=2, length=2)
        """
        token = _TOKEN.search(self.text)
        if token is None:
            return Span(self.file)
        for key in keys:
            member = next((value for name, value in _members(token) if name == key), None)
            if member is None:
                break
            token = member
        return Span.at(self.file, self.text, token.start(), len(token[0]))

    def member_spans(self) -> Iterator[Span]:
        """Where each member of the outermost list or object is written, in one pass over the text."""
        if opening := _TOKEN.search(self.text):
            line, previous = 1, 0
            for _, token in _members(opening):
                line, previous = line + self.text.count("\n", previous, token.start()), token.start()
                yield Span(self.file, line, previous - self.text.rfind("\n", 0, previous), len(token[0]), self.text)


class _BadNumber(Exception):
    pass


class _RepeatedKey(Exception):
    pass


def parse_json(text: str, file: str, *, finite: bool = True) -> JsonFile:
    """Comments, trailing commas, curly quotes and odd spaces have one meaning each, and are accepted."""
    if len(text) > limits.JSON_VALUES and sum(map(text.count, ",[{")) > limits.JSON_VALUES:
        message = f"`{file}` has more values than the limit for JSON, {limits.JSON_VALUES:,}"
        raise SpecError(Diagnostic("too-large", message, Span(file)))
    try:
        try:
            value = _loads(text, finite)
        except json.JSONDecodeError:
            text = _TRAILING_COMMA.sub(_tidied, _COMMENT_OR_SPACE.sub(_tidied, text))
            value = _loads(text, finite)
    except json.JSONDecodeError as error:
        raise SpecError(_syntax_error(error, file)) from None
    except _BadNumber as error:
        raise SpecError(_bad_number(error.args[0], text, file)) from None
    except _RepeatedKey as error:
        raise SpecError(_repeated_key(error.args[0], text, file)) from None
    except RecursionError:
        raise SpecError(_too_deep(text, file)) from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limits.NESTING):
        level = [v for c in level for v in (c.values() if isinstance(c, dict) else c) if type(v) in (dict, list)]
    if level:
        raise SpecError(_too_deep(text, file))
    return JsonFile(value, file, text)


def _loads(text: str, finite: bool) -> Any:
    constant = _refuse if finite else float
    return json.loads(text, object_pairs_hook=_object, parse_float=_float, parse_int=_int, parse_constant=constant)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value != members[key]:
                raise _RepeatedKey(key)
    return members


def _float(literal: str) -> float:
    value = float(literal)
    return value if abs(value) <= sys.float_info.max else _refuse(literal)


def _int(literal: str) -> int:
    return int(literal) if len(literal) <= sys.float_info.max_10_exp else _refuse(literal)


def _refuse(literal: str) -> NoReturn:
    raise _BadNumber(literal)


def _tidied(match: re.Match[str]) -> str:
    """Standard JSON of the same length, so that lines and columns still hold."""
    if match.lastgroup == "curly":
        return f'"{match[0][1:-1]}"'
    return match[0] if match.lastgroup == "string" else re.sub(".", " ", match[0])


def _members(opening: re.Match[str]) -> Iterator[tuple[str | int, re.Match[str]]]:
    """The key or index, and the first token, of each member of the object or array that starts at this token."""
    if opening[0] not in ("{", "["):
        return
    text, end, index = opening.string, opening.end(), 0
    key: str | None = None
    while (token := _TOKEN.search(text, end)) and token[0] not in ("}", "]"):
        if token[0] in (",", ":"):
            end = token.end()
        elif opening[0] == "{" and key is None:
            key, end = json.loads(token[0]), token.end()
        else:
            yield index if key is None else key, token
            key, index, end = None, index + 1, _DECODER.raw_decode(text, token.start())[1]


def _syntax_error(error: json.JSONDecodeError, file: str) -> Diagnostic:
    text, rest = error.doc, error.doc[error.pos : error.pos + 20]
    span = Span.at(file, text, min(error.pos, len(text.rstrip())))
    remedy = None
    if not text.strip():
        cause = "it is empty"
    elif re.match(r"\s*<", text):
        cause, remedy = "it is an HTML or XML page", "download the raw file, not the page that shows it"
    elif rest.startswith("```"):
        cause, remedy = "this is a Markdown fence", "remove the line"
    elif not rest.strip() or (error.msg.startswith("Unterminated") and "\n" not in text[error.pos :]):
        cause, remedy = "it ends too soon", "it may have been cut short; copy or download it again"
    elif error.msg == "Extra data":
        cause, remedy = "more follows the end of the document", "put several documents in one list: [..., ...]"
    elif rest.startswith(("'", "\u2018", "\u2019")):
        cause, remedy = "it has single quotes", "JSON writes text in double quotes"
    elif rest.startswith(("True", "False", "None")):
        cause, remedy = "it has Python's spelling of a value", "JSON writes true, false and null"
    elif error.msg.startswith("Invalid \\"):
        cause, remedy = "a backslash starts no escape", "write `\\\\` for a backslash"
    elif error.msg.startswith("Invalid control"):
        cause, remedy = "a string holds a line break or a tab", "close the quotes, or write `\\n` or `\\t`"
    else:
        cause = error.msg.replace("Expecting", "expected").replace("'", "`").removesuffix(" delimiter")
    return Diagnostic("bad-json", f"`{file}` is not valid JSON: {cause}", span, remedy)


def _bad_number(literal: str, text: str, file: str) -> Diagnostic:
    start = next((token.start() for token in _TOKEN.finditer(text) if token[0].startswith(literal)), 0)
    message = f"`{literal}` is not a number that JSON allows" if literal[-1].isalpha() else "this number is too large"
    return Diagnostic("bad-json", message, Span.at(file, text, start, len(literal)), "write a finite number")


def _repeated_key(key: str, text: str, file: str) -> Diagnostic:
    message, remedy = f"the key `{key}` is given twice, with different values", "keep one of them"
    spelt = {json.dumps(key), json.dumps(key, ensure_ascii=False)}
    firsts: list[int | None] = [None]
    previous = None
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            firsts.append(None)
        elif token[0] == "}" and len(firsts) > 1:
            firsts.pop()
        elif token[0] == ":" and previous and previous[0] in spelt:
            if (first := firsts[-1]) is not None:
                one, two = (Span.at(file, text, start, len(previous[0])) for start in (first, previous.start()))
                return Diagnostic("repeated-key", message, two, remedy, related=((one, "first given here"),))
            firsts[-1] = previous.start()
        previous = token
    return Diagnostic("repeated-key", message, Span(file), remedy)


def _too_deep(text: str, file: str) -> Diagnostic:
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if depth > limits.NESTING:
            start = token.start()
            break
    return Diagnostic("too-deep", f"brackets nest past the limit of {limits.NESTING}", Span.at(file, text, start))
