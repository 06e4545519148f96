"""`icdsl init`."""

import os
import shlex
from argparse import ArgumentParser
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from icdsl import lang
from icdsl.base.diagnostics import Diagnostic, Span, SpecError, raise_errors, suggest
from icdsl.base.files import check_writable, read_bytes, replacing
from icdsl.base.render import printable
from icdsl.cli import console
from icdsl.cli.naming import named
from icdsl.cli.outputs import inputs_of
from icdsl.editor.templates import EXAMPLES, QUESTIONS, examples, starter
from icdsl.readers.models.transformer import validate_model
from icdsl.spec import Model

#: What a user may want to do, and the question for it.
_ASKED_BY = {
    **dict.fromkeys(("train", "training", "pretrain"), "`segment`"),
    **dict.fromkeys(("finetune", "fine-tune", "lora"), "`segment`, and give its job a `lora { rank = 16 }`"),
    **dict.fromkeys(("schedule", "scheduling"), "`allocate` for now, or `queue` over time"),
    **dict.fromkeys(("fabric", "network"), "`simulate`, or `study` to compare several"),
    "inference": "`serve`",
    "compare": "`study`",
}


def arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="a QUESTION, a MODEL or a FILE.icn, each with no need of its flag")
    add("--question", metavar="QUESTION", help=f"{', '.join(QUESTIONS)}; by default segment")
    add("--model", "--config", help="a model of the catalogue, or a Hugging Face config.json or its folder")
    add("--example", metavar="NAME", help="copy a shipped example with its data files; `icdsl show` lists them")
    add("--out", "-o", type=Path, metavar="FILE", help="the new spec, or a folder for it; by default QUESTION.icn")


def init(words: list[str], question: str | None, model: str | None, example: str | None, out: Path | None) -> None:
    """Writes all of its files, or none if any of them exists."""
    given = _with_words({"question": question, "model": model, "out": str(out) if out else None}, words)
    question, model, out = given["question"], given["model"], Path(given["out"]) if given["out"] else None
    if example is None:
        question = _one_of("question", question or "segment", QUESTIONS)
        target = _target(out, question)
        texts = starter(question, _model(model or QUESTIONS[question]), target)
        files = {path: text.encode() for path, text in texts.items()}
    elif question or model:
        raise SpecError(Diagnostic("bad-usage", "`--example` takes no question and no `--model`", help="leave one out"))
    else:
        source = EXAMPLES / f"{_one_of('example', example.removesuffix('.icn'), examples())}.icn"
        target = _target(out, source.stem)
        files = _copies(source, target)
    _create(files, target)
    spec = shlex.quote(str(next(iter(files))))
    console.say(printable(f"wrote {', '.join(map(str, files))}; next, run `icdsl plan {spec}`"))


def _with_words(flags: dict[str, str | None], words: list[str]) -> dict[str, str | None]:
    """Each word stands for the flag that could take it."""
    for word in words:
        flag = _flag_of(word, flags)
        if flags[flag] is not None:
            message = f"`{flags[flag]}` and `{word}` would both be the `--{flag}`"
            raise SpecError(Diagnostic("bad-usage", message, help="leave one out"))
        flags = flags | {flag: word}
    return flags


def _flag_of(word: str, flags: Mapping[str, str | None]) -> str:
    if word.endswith(".icn"):
        return "out"
    if word in QUESTIONS:
        return "question"
    is_model = word.removeprefix("std.") in lang.catalogue_names() or _is_path(word)
    return "model" if is_model or flags["question"] else "question"


def _is_path(word: str) -> bool:
    return os.path.lexists(word) or word.endswith(".json") or len(Path(word).parts) > 1


def _one_of(noun: str, name: str, known: Collection[str]) -> str:
    if name not in known:
        listed = ", ".join(f"{each} (to train or fine-tune)" if each == "segment" else each for each in known)
        remedy = suggest(name, known) or f"the {noun}s are {listed}"
        if noun == "question" and name in _ASKED_BY:
            remedy = f"for that, ask {_ASKED_BY[name]}"
        elif noun == "question" and name in examples():
            remedy = f"to copy that example, write `--example {name}`"
        raise SpecError(Diagnostic("bad-usage", f"there is no {noun} `{name}`", help=remedy))
    return name


def _target(out: Path | None, stem: str) -> Path:
    if str(out) == "-":
        raise SpecError(Diagnostic("bad-usage", "`-` is not a file", help="name the spec to write"))
    return (out or Path()) / f"{stem}.icn" if out is None or os.path.isdir(out) else out  # noqa: PTH112


def _model(name: str) -> Model:
    path = Path(name)
    if name.removeprefix("std.") in lang.catalogue_names() or not _is_path(name):
        model = named(Model, name, None)
        assert model
        return model
    if not os.path.lexists(path) and len(path.parts) == 2 and path.suffix != ".json":
        remedy = "icdsl downloads nothing; save the model's config.json, and name that"
        raise SpecError(Diagnostic("missing-file", f"`{name}` does not exist", help=remedy))
    model = Model(config=path / "config.json" if os.path.isdir(path) else path)  # noqa: PTH112
    console.show(raise_errors(validate_model(model)))
    return model


def _copies(source: Path, target: Path) -> dict[Path, bytes]:
    """The example first. It and the files that it reads keep their places relative to one another."""
    source = source.resolve()
    paths = dict.fromkeys([source, *sorted(path.resolve() for path in inputs_of(lang.load(source)))])
    root = os.path.commonpath([path.parent for path in paths])
    names = {path: path.with_name(target.name) if path == source else path for path in paths}
    return {target.parent / name.relative_to(root): read_bytes(path) for path, name in names.items()}


def _create(files: Mapping[Path, bytes], target: Path) -> None:
    """Folders are made under that of the target, which must exist."""
    for path in files:
        if os.path.lexists(path):
            message, remedy = f"`{path}` exists, and `init` replaces nothing", "name another place with `--out`"
            raise SpecError(Diagnostic("output-clash", message, Span(str(path)), remedy))
    check_writable(target)
    for path in files:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(path)
    for path, data in files.items():
        with replacing(path) as draft:
            draft.write_bytes(data)
