"""Bytes to text, in the encodings that editors and shells save; and text as it was before it was pasted."""

import codecs
import re

from icdsl.base.diagnostics import Diagnostic, Span, SpecError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BINARY = {
    b"\x1f\x8b": ("a gzip archive", "unpack it first"),
    b"PK\x03\x04": ("a zip archive or an Office document", "unpack it, or save it as plain text"),
    b"\xd0\xcf\x11\xe0": ("an Office document", "save it as plain text"),
    b"{\\rtf": ("a rich-text document", "save it as plain text"),
    b"%PDF-": ("a PDF document", "name a plain text file"),
    b"\x93NUMPY": ("a NumPy array", "name a plain text file"),
}
_SAMPLE_BYTES = 4096

#: Spaces that do not break or have another width, and marks that have no width at all.
_SPACES = dict.fromkeys((0xA0, *range(0x2000, 0x200B), 0x202F, 0x205F, 0x3000), " ")
INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_SPACES |= dict.fromkeys(map(ord, INVISIBLE), "")
_COLOUR = re.compile(r"\x1b\[[0-9;]*+m")
#: A pair of curly quotes, either of which an editor may have left straight.
CURLY_QUOTED = r'[“”„][^“”„"\n]*+[“”"]'
_PASTED = re.compile(rf'(?P<string>"[^"\n]*+")|(?P<curly>{CURLY_QUOTED}|"[^“”„"\n]*+”)|[^\0-\x7f“”„]++')


def decode(data: bytes, file: str) -> str:
    """The text, with no byte-order mark and with `\\n` for every line end.

    >>> decode("a\\r\\nµ".encode("utf-16-le"), "notes.txt")
    'a\\nµ'
    """
    for signature, (what, remedy) in _BINARY.items():
        if data.startswith(signature):
            raise SpecError(Diagnostic("not-text", f"`{file}` is {what}, not text", Span(file), remedy))
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_encoding(data)
    try:
        text = plain_lines(data.decode(encoding))
    except UnicodeDecodeError as error:
        start = len(plain_lines(data[: error.start].decode(encoding, "replace")))
        span = Span.at(file, plain_lines(data.decode(encoding, "replace")), start)
        message = f"`{file}` is not valid {encoding.upper()}: line {span.line} has the byte {data[error.start]:#04x}"
        remedy = "it may be in an older encoding, such as Windows-1252; save it as UTF-8"
        raise SpecError(Diagnostic("bad-encoding", message, span, remedy)) from None
    if "\0" in text:
        message = f"`{file}` holds NUL bytes: it is binary, or damaged"
        raise SpecError(Diagnostic("not-text", message, Span(file), "name a plain text file"))
    return text


def plain_lines(text: str) -> str:
    """Text with no byte-order mark, and with `\\n` for every line end."""
    return text.lstrip("\ufeff").replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def plain_spaces(text: str) -> str:
    """Text with ordinary spaces, and without invisible marks."""
    return text if text.isascii() else text.translate(_SPACES)


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def plain_text(text: str) -> str:
    """What a command printed, without what a terminal or a word processor added. Straight quotes keep their text.

    >>> plain_text('Name=“a”\\xa0Note="“b”\\xa0"')
    'Name="a" Note="“b”\\xa0"'
    """
    text = without_colours(text)
    return text if text.isascii() else _PASTED.sub(_as_typed, text)


def _as_typed(match: re.Match[str]) -> str:
    if match.lastgroup == "string":
        return match[0]
    return plain_spaces(f'"{match[0][1:-1]}"' if match.lastgroup == "curly" else match[0])


def _unmarked_encoding(data: bytes) -> str:
    """Mostly Latin text in a wide encoding has zeros in the high bytes of its characters; UTF-8 has none."""
    sample = data[:_SAMPLE_BYTES]
    zero = tuple(2 * sample[place::4].count(0) > len(sample[place::4]) for place in range(4))
    encodings: dict[tuple[bool, ...], str] = {
        (False, True, True, True): "utf-32-le",
        (True, True, True, False): "utf-32-be",
        (False, True, False, True): "utf-16-le",
        (True, False, True, False): "utf-16-be",
        (False, True, False, False): "utf-16-le",
        (True, False, False, False): "utf-16-be",
    }
    return encodings.get(zero, "utf-8")
