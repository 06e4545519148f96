"""What someone most likely meant by a name or a value that does not fit."""

import re
from collections.abc import Iterator
from pathlib import Path

from icdsl.base.diagnostics import Diagnostic, nearest, suggest
from icdsl.base.units import is_unit
from icdsl.lang import standard
from icdsl.lang.modules import Definition, Module, kind_declared
from icdsl.lang.syntax import Word
from icdsl.lang.values import Quantity, Text, Value
from icdsl.spec.document import KINDS
from icdsl.spec.schema import Block, Field, blocks, fields_of, leaves
from icdsl.spec.validation import a, either, word_for

_BOOLEANS = {"true": "true", "yes": "true", "on": "true", "false": "false", "no": "false", "off": "false"}
#: What other tools call our kinds and fields.
_OTHER_NAMES = {
    "device": "gpu accelerator tpu npu",
    "devices": "gpus num_gpus gpus_per_node",
    "node": "server host machine",
    "fabric": "network topology",
    "shape": "topology type",
    "cpus": "cores",
    "memory": "ram hbm vram mem",
    "on": "cluster",
    "layers": "num_hidden_layers num_layers",
    "hidden": "d_model n_embd dim",
    "ffn": "intermediate_size ffn_hidden_size d_ff",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads num_query_groups",
    "top_k": "num_experts_per_tok",
    "sequence": "seq_len seq_length",
    "global_batch": "batch batch_size gbs",
    "micro_batch": "mbs",
    "precision": "dtype",
    "tensor": "tp",
    "pipeline": "pp",
    "data": "dp",
    "context": "cp",
    "expert": "ep",
    "expert_tensor": "etp",
    "interleave": "vpp",
    "sharding": "zero zero_stage",
    "rank": "r",
    "targets": "target_modules",
    "software": "engine framework backend",
    "prompt": "input isl input_len",
    "output": "osl output_len",
    "requests": "qps rps request_rate",
    "per_second": "rate qps rps request_rate",
    "clients": "concurrency users",
}


def unknown_kind(word: Word) -> Diagnostic:
    meant = _meant(word.text, list(KINDS))
    remedy = f"did you mean `{meant}`?" if meant else f"the kinds are {', '.join(KINDS)}"
    owners = [f"`{kind}`" for kind, cls in KINDS.items() if blocks(fields_of(cls).get(word.text))]
    if owners:
        remedy = f"it belongs between the braces of a {either(owners)}" + (f"; or {remedy}" if meant else "")
    return Diagnostic("unknown-kind", f"there is no kind `{word.text}`", word.span, remedy)


def meant_field(cls: type[Block], word: str) -> str | None:
    return _meant(word, list(fields_of(cls)))


def unknown_field(cls: type[Block], word: Word) -> Diagnostic:
    if homes := list(_blocks_with_field(cls, word.text)):
        remedy = f"it belongs in {either(homes)}"
    elif meant := meant_field(cls, word.text):
        remedy = f"did you mean `{meant}`?"
    else:
        remedy = f"its fields are {', '.join(fields_of(cls))}"
    owner = a(word_for(cls)) if cls in KINDS.values() else f"`{word_for(cls)}`"
    return Diagnostic("unknown-field", f"{owner} has no field `{word.text}`", word.span, remedy)


def for_catalogue_name(name: str, target: Field | None) -> str:
    fitting = _in_catalogue(blocks(target))
    close = nearest(name, fitting)
    return f"did you mean `std.{close}`?" if close else f"it has {', '.join(fitting) or 'nothing of this kind'}"


def for_name(name: str, module: Module, target: Field | None) -> str:
    """The remedy for a bare name that nothing declares."""
    names, wanted = module.names, blocks(target)
    if name.lower() in _BOOLEANS:
        return f"write `{_BOOLEANS[name.lower()]}`"
    if name.lower() in ("none", "null", "auto"):
        return "to leave a field open, leave it out"
    if name in standard.index():
        return f"did you mean `std.{name}`?"
    for alias, meaning in names.items():
        if isinstance(meaning, Module) and isinstance(meaning.names.get(name), Definition):
            return f"did you mean `{alias}.{name}`?"
    local = [known for known, meaning in names.items() if not wanted or _declares(meaning, wanted)]
    if close := suggest(name, local) or suggest(name, names):
        return close
    if wanted and (close := nearest(name, _in_catalogue(wanted))):
        return f"did you mean `std.{close}`?"
    if is_unit(name) and target and target.name == "per_second":
        return "`per_second` is a plain number: write `40`, with no unit"
    if is_unit(name):
        return f"a unit follows a number: write `1 {name}`"
    return "a bare name is a top-level declaration or a `param`, never a field or a label; a string takes quotes"


def for_value(value: Value, field: Field) -> str | None:
    """The remedy for a value of the wrong type."""
    classes = blocks(field)
    if field.rule.labelled:
        return f"write `{field.name} NAME {{ ... }}`"
    if classes and isinstance(value, Text):
        return _for_text_as_block(value.text, field, classes)
    if isinstance(value, Text) and re.fullmatch(r"(\d+-)?\d+(:\d\d){1,2}", value.text):
        return "a time has a unit, and no quotes: write `12 h` or `90 min`"
    if classes and classes[0] in KINDS.values():
        return f"name {a(word_for(classes[0]))}, or write `{field.name} {{ ... }}`"
    if classes:
        return f"write `{field.name} {{ ... }}`; its fields are {', '.join(fields_of(classes[0]))}"
    if isinstance(value, Text) and re.fullmatch(r"[\w.%/ ]+", value.text):
        return f"remove the quotes: `{value.text}`"
    if isinstance(value, Quantity) and str in leaves(field.options) and not field.rule.choices:
        return "a string takes quotes"
    return None


def _for_text_as_block(text: str, field: Field, classes: tuple[type[Block], ...]) -> str:
    if (name := text.removeprefix("std.")) in _in_catalogue(classes):
        return f"write `std.{name}`, with no quotes"
    inner = fields_of(classes[0]).values()
    if chosen := next((option for option in inner if text in option.rule.choices), None):
        return f'write `{field.name} {{ {chosen.name} = "{text}" }}`'
    if not text.isidentifier() and (file := next((option for option in inner if Path in option.options), None)):
        return f'for a file on this machine, write `{field.name} {{ {file.name} = "..." }}`'
    return "a declaration is named with no quotes"


def _meant(word: str, known: list[str]) -> str | None:
    """By another tool's name for it, by spelling, or as the longest name whose words it holds."""
    words = set(word.lower().split("_"))
    held = sorted((name for name in known if set(name.split("_")) <= words), key=len, reverse=True)
    renamed = (name for name in known if word.lower() in _OTHER_NAMES.get(name, "").split())
    return next(renamed, None) or nearest(word, known) or next(iter(held), None)


def _blocks_with_field(cls: type[Block], word: str) -> Iterator[str]:
    """The inner blocks that have a field of this name."""
    for name, field in fields_of(cls).items():
        if any(inner not in KINDS.values() and word in fields_of(inner) for inner in blocks(field)):
            yield f"`{name}{' NAME' * field.rule.labelled} {{ ... }}`"


def _in_catalogue(wanted: tuple[type[Block], ...]) -> list[str]:
    return [name for name in standard.index() if not wanted or _declares(standard.find(name), wanted)]


def _declares(meaning: object, wanted: tuple[type[Block], ...]) -> bool:
    return issubclass(KINDS.get(kind_declared(meaning), Block), wanted)
