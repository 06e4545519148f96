"""A process's command, and the shell's text for it."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

#: What encloses a variable's name in a word. It cannot be printed, so no name of a node has it.
_MARK = "\ue000"


def variable(name: str) -> str:
    """An environment variable, as a word or a part of one. Nothing else in a command is expanded."""
    return f"{_MARK}{name}{_MARK}"


MODEL, DRAFT = variable("MODEL"), variable("DRAFT")
#: The path of the file that holds a command's `options`.
OPTIONS = variable("options")


@dataclass(frozen=True)
class Command:
    words: Sequence[object]
    environment: Mapping[str, object] = field(default_factory=dict)
    #: The lines of a file. A mapping is written as JSON, which is YAML too.
    options: Mapping[str, object] | Sequence[str] = ()

    def lines(self, before: str = "") -> Iterator[str]:
        """The last of them starts it. `before` stands before the program, such as `exec`."""
        if self.options:
            text = [compact(self.options)] if isinstance(self.options, Mapping) else self.options
            yield f"options=$(mktemp) && printf '%s\\n' {' '.join(map(_quoted, text))} > {_quoted(OPTIONS)}"
        setting = (f"{name}={_quoted(value)}" for name, value in self.environment.items())
        yield " ".join((*setting, *filter(None, [before]), *map(_quoted, self.words)))


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def argument(word: object) -> str:
    """As a container takes it, with no shell."""
    return "".join(f"$({part})" if index % 2 else part for index, part in enumerate(str(word).split(_MARK)))


def _quoted(word: object) -> str:
    parts = enumerate(str(word).split(_MARK))
    return "".join(f'"${part}"' if index % 2 else shlex.quote(part) for index, part in parts if part)
