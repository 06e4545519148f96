"""What a syntax error most likely means, in the words of someone who writes specs."""

import re
import unicodedata
from collections.abc import Collection

from icdsl.base.diagnostics import Diagnostic, Span, suggest
from icdsl.base.units import is_unit
from icdsl.lang.grammar import Token
from icdsl.lang.syntax import RESERVED

_MEANT = {
    "\u2212\u2013\u2014\u2011": "write `-`",
    "×·": "write `*`",
    "÷": "write `/`",
    "≤<": "a requirement compares with `<=` or `>=`",
    "≥>": "a requirement compares with `<=` or `>=`",
    "$€£": "write money as `2.5 USD`; a param is read by its bare name",
    "%": "`%` follows a number, as in `10 %`; there is no remainder operator",
    "^": "there is no power operator; write the number, or `1e9`",
    "'`\u2018\u2019": 'a string takes double quotes: "..."',
    "\\": "an expression goes on over several lines inside `( )`; a path goes in double quotes",
    "~@?&|": "text goes in double quotes",
}
_FORMS = {
    "IMPORT": 'an import is written `import "site.icn" as site`',
    "PARAM": "a param is written `param NAME = VALUE`",
    "REQUIRE": "a requirement is written `require NAME: METRIC <= VALUE`, or with `>=`",
}
_DECLARATION = "a declaration is written `KIND NAME { ... }`"
_VALUE = 'a value is like `8`, `80 GiB`, `"text"`, `true`, `std.h100` or `[4, 8]`'
_MEMBER = "a member is written `FIELD = VALUE` or `FIELD { ... }`"


def stray_character(character: str, span: Span) -> Diagnostic:
    remedy = next((remedy for characters, remedy in _MEANT.items() if character in characters), None)
    plain = unicodedata.normalize("NFKC", character)
    if remedy is None and plain != character and plain.isascii():
        remedy = f"write `{plain}`"
    name = "backtick" if character == "`" else f"`{character}`"
    if not (character.isascii() and character.isprintable()):
        name = f"U+{ord(character):04X} {unicodedata.name(character, '').lower()}".rstrip()
    return Diagnostic("syntax", f"the character {name} has no meaning here", span, remedy or "remove it")


def explain(before: list[Token], token: Token, following: Token, expected: Collection[str], inside: bool) -> Diagnostic:
    """Why `token` cannot come after the tokens of its statement so far or, `inside` a block, of its member."""
    if token.mistake:
        return token.mistake
    if not before:
        cause = _bad_start(token, following, inside)
    else:
        cause = _bad_value(before, token, following, expected) or _bad_heading(
            before, token, following, expected, inside
        )
    message, remedy = cause or (None, None)
    form = _FORMS.get(before[0].type if before else "")
    if not any(earlier.text == "=" for earlier in before):
        remedy = remedy or form or (_MEMBER if inside else _DECLARATION)
    elif message is None and remedy is None:
        remedy = _VALUE if "NUMBER" in expected else "remove it, or look for a missing bracket, comma or operator"
    return Diagnostic(
        "syntax", message or f"expected {_wanted(expected, inside)}, found {_found(token)}", token.span, remedy
    )


Cause = tuple[str | None, str | None] | None


def _bad_start(token: Token, following: Token, inside: bool) -> Cause:
    if token.text == "}":
        return "this `}` closes nothing", "remove it, or look for a missing `{` above"
    if token.type in ("PARAM", "IMPORT"):
        return f"`{token.text}` belongs at the top level of a file", "move it out of the braces"
    if token.type == "REQUIRE":
        return "`require` belongs inside a question", "move it between the question's braces"
    if token.text in RESERVED and following.text in ("=", "{"):
        return f"`{token.text}` is a reserved word", None
    if token.text in ("{", "<", "[") and not inside:
        return None, f"is this an .icn file? In one, {_DECLARATION}"
    if token.type == "STRING" and following.text in ("=", ":"):
        return "a field's name takes no quotes", None
    if token.type in ("NUMBER", "STRING") and inside:
        return None, "several values go in a list: `[4, 8]`"
    if token.text in ("+", "-", "*", "/"):
        return None, "an expression goes on over several lines only inside `( )`"
    return None


def _bad_value(before: list[Token], token: Token, following: Token, expected: Collection[str]) -> Cause:
    """A mistake after the `=`."""
    last = before[-1]
    if not any(earlier.text in ("=", "<=", ">=") for earlier in before):
        return None
    if last.text == "=" and token.text == "{":
        if before[0].type == "PARAM" or following.type in ("NUMBER", "STRING"):
            return "a value cannot be in braces", "a list is `[4, 8]`; a block is declared, and then named"
        return "a block takes no `=`", f"write `{before[-2].text} {{ ... }}`"
    if last.text == "=" and token.text == "=":
        return None, _FORMS["REQUIRE"] if before[0].type == "REQUIRE" else "write a single `=`"
    if token.text in ("{", "extends") and last.type == "NAME" and before[1].text == "=":
        base = "".join(earlier.text for earlier in before[2:])
        return "a reference cannot be followed by a block", f"write `{before[0].text} extends {base} {{ ... }}`"
    if last.type == "NUMBER" and _starts_member(last, token):
        return f"a comma or a new line is missing before `{last.text.split()[-1]}`", "add one between members"
    if token.text == "{":
        return None, "a list holds names: declare the block at the top level, and name it here"
    if token.text == "\n" and "NUMBER" in expected:
        return None, "a new line ends a member, except inside `( )` and `[ ]`"
    return _bad_operator(before, token, expected)


def _starts_member(number: Token, token: Token) -> bool:
    """Whether the word that was read as this number's unit is the start of the next member."""
    words = number.text.split()
    return len(words) == 2 and words[1].isidentifier() and not is_unit(words[1]) and token.text in ("=", "{", "extends")


def _bad_operator(before: list[Token], token: Token, expected: Collection[str]) -> Cause:
    last = before[-1]
    if token.text == last.text == "*":
        return "there is no power operator", "write the number, or `1e9`"
    if token.text == "," and "RPAR" in expected:
        return None, "a list goes in square brackets: `[4, 8]`"
    if token.text == ":" and last.type == "NUMBER":
        return None, "a ratio is one number, and a time has a unit: write `2` for 2:1, and `12 h` for 12:00:00"
    if token.text == "(" and last.type == "NUMBER":
        return None, "to multiply, write `*`"
    if token.type == "NUMBER" and last.text.endswith("%"):
        return "there is no remainder operator", "`%` is per cent; use `floor(a / b)`"
    if token.type == "NAME" and is_unit(token.text) and last.type in ("NAME", "RPAR"):
        return "a unit follows a number", f"write `* 1 {token.text}`"
    if token.type == "NUMBER" and re.fullmatch(r"[\d.]+\s*x", last.text):
        return "`x` does not multiply", "write `*`"
    if token.type == last.type == "NUMBER" and last.text.isdigit() and re.match(r"\d{3}\b", token.text):
        return "a number cannot hold a space", "group digits with `_`, or part two items with a comma"
    if token.text == "." and last.type == "NUMBER":
        return "a decimal point needs a digit after it", "write `1.0`; a list from 1 to 8 is `range(1, 9)`"
    if token.text in (".", "/") or (token.text in ("[", ":") and last.type == "NAME") or last.text == ".":
        return None, "a path or other text goes in double quotes"
    if token.type in ("NAME", "NUMBER", "STRING", "STD", "REQUIRE") and "PLUS" in expected:
        return f"a comma or an operator is missing before `{token.text}`", "add one; text goes in double quotes"
    return None


def _bad_heading(before: list[Token], token: Token, following: Token, expected: Collection[str], inside: bool) -> Cause:
    """A mistake in the names that start a statement or member."""
    first, last = before[0], before[-1]
    if inside and len(before) == 1 and first.type == "NAME" and token.type == "STD" and following.text == ".":
        return f"`=` is missing after `{first.text}`", None
    if token.text in RESERVED and "NAME" in expected:
        return f"`{token.text}` is a reserved word", "choose another name"
    if any(earlier.text in ("=", "<=", ">=") for earlier in before):
        return None
    if token.text in ("-", ".") and last.type == "NAME" and first.type != "REQUIRE":
        nested = token.text == "." and inside
        return (
            f"a name cannot hold `{token.text}`",
            f"write `{last.text} {{ {following.text} = ... }}`" if nested else "write `_`",
        )
    if first.type != "NAME":
        return None
    if inside and len(before) == 1 and following.text != "{" and token.type in ("NUMBER", "STRING", "TRUE", "FALSE"):
        return f"`=` is missing after `{first.text}`", None
    if inside and len(before) == 1 and token.text == ":":
        return None, _FORMS["REQUIRE"]
    if token.type == "STRING" and not inside and first.text in ("from", "include", "use"):
        return f"`{first.text}` does not import", _FORMS["IMPORT"]
    if token.type == "STRING" and "NAME" in expected:
        return "a name takes no quotes", "a name is letters, digits and `_`"
    if token.type == "NUMBER" and "NAME" in expected:
        return "a name cannot start with a digit", None
    if not inside and token.text == ":" and len(before) == 1 and following.text == "\n":
        return None, f"is this YAML? In an .icn file, {_DECLARATION}"
    if not inside and token.text in ("=", ":") and len(before) == 1:
        remedy = f"move it between a declaration's braces, or write `param {first.text} = ...`"
        return f"`{first.text}` is set outside any declaration", remedy
    if not inside and len(before) == 2 and token.text == "=" and following.type in ("NUMBER", "STRING", "LSQB"):
        return None, f"write `param {last.text} = ...`"
    if not inside and len(before) == 2 and token.text in ("=", ":", "(") and following.type in ("NAME", "STD"):
        return None, f"to start from another, write `{first.text} {last.text} extends OTHER {{ ... }}`"
    if inside and len(before) == 2 and token.text in ("\n", ",", "}"):
        return None, f"write `{first.text} = {last.text}`, or `{first.text} {last.text} {{ ... }}`"
    if token.text == "," and any(earlier.type == "EXTENDS" for earlier in before):
        return None, "a block extends one other, and needs its braces even if they are empty"
    if token.text == "=" and len(before) == 2:
        return None, (_MEMBER if inside else suggest(first.text, ["param"]) or f"{_DECLARATION}, with no `=`")
    if token.type == "NAME" and len(before) == 2:
        return None, suggest(token.text, ["extends"]) or suggest(first.text, ["require", "import"])
    if token.type == "STD" or token.text == ":":
        return None, suggest(first.text, ["require"]) or suggest(last.text, ["extends"])
    return None


def _found(token: Token) -> str:
    return {"\n": "the end of the line", "": "the end of the text"}.get(token.text, f"`{token.text}`")


def _wanted(expected: Collection[str], inside: bool) -> str:
    if "BROKEN" in expected:
        return "a field or `}`" if inside else "a declaration"
    if "NUMBER" in expected:
        return "a value"
    words = {
        "NAME": "a name",
        "STRING": "a path in double quotes",
        "AS": "`as`",
        "EQUAL": "`=`",
        "LBRACE": "`{`",
        "COLON": "`:`",
        "AT_MOST": "`<=` or `>=`",
        "COMMA": "a comma",
        "RSQB": "`]`",
        "RPAR": "`)`",
        "END": "the end of the line",
        "$END": "the end of the line",
    }
    wanted = [word for terminal, word in words.items() if terminal in expected]
    if "EQUAL" in expected and "LBRACE" in expected:
        wanted = ["`=`", "`{`"] if inside else ["a name"]
    return " or ".join(dict.fromkeys(wanted))
