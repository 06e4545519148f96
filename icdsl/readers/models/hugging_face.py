"""A Hugging Face `config.json` as the fields of a `Transformer`. An architecture that is not known is refused."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, Span, SpecError, raise_errors
from icdsl.base.files import JsonFile, read_json
from icdsl.readers.models.consistency import Reading
from icdsl.readers.models.hf_config import Config
from icdsl.readers.models.hf_families import FAMILIES, NESTED_DEFAULTS
from icdsl.readers.models.hf_numerics import numerics
from icdsl.readers.models.hf_parts import EXPERT_COUNTS, Family, Fields

#: How the names of transformers' classes end, where the model predicts the next token.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
#: Where a multimodal config has its language model.
_NESTED = ("text_config", "llm_config", "language_config")


def read_config(path: Path, named_at: Span | None = None) -> Reading:
    """The config in this file, or in this model's folder. Raises `SpecError`, with places in the file."""
    with suppress(OSError):
        path = path / "config.json" if path.is_dir() else path
    file = _read(path, named_at)
    if not isinstance(file.value, dict):
        raise SpecError(Diagnostic("bad-config", "a config is a JSON object, and this is not one", file.span()))
    outer, (key, name) = Config(file), _family(file)
    family = FAMILIES[name]
    if key:
        tied = {each: outer.values[each] for each in filter(outer.has, ["tie_word_embeddings"])}
        config = outer.inner(key, {**NESTED_DEFAULTS.get(name, {}), **family.defaults, **tied})
    else:
        config = outer
        config.values = {**family.defaults, **config.values}
    fields = family.read(config)
    _refuse_foreign_parts(config, family, fields)
    if key or outer.has("vision_config"):
        message = "only the language model is planned and counted, not the encoders of images or sound"
        outer.report("vision_config", message, code="part-of-model", severity="warning")
    for head in outer.items("architectures", str):
        if not head.endswith(_LANGUAGE_MODELS):
            message = f"`{head}` is planned and counted with the head of a language model, not its own"
            outer.report("architectures", message, code="part-of-model", severity="warning")
    warnings = raise_errors(dict.fromkeys(outer.diagnostics))
    return Reading(fields | numerics(name, config.values, fields), warnings)


def _refuse_foreign_parts(config: Config, family: Family, fields: Fields) -> None:
    """A model that brings its own code may keep the `model_type` of the one that it was derived from."""
    for key in EXPERT_COUNTS:
        if "experts" not in fields and config.count(key, 0, least=0) > 1:
            config.refuse(key, "experts")
    if "latent" not in fields and config.has("kv_lora_rank"):
        config.refuse("kv_lora_rank", "latent attention")
    if "indexer" not in fields and config.has("index_topk"):
        config.refuse("index_topk", "an indexer")
    if "full_attention" not in fields and config.values.get("per_layer_config"):
        config.refuse("per_layer_config", "layers that differ in this way")
    for kind in sorted(set(config.items("layer_types", str)).difference(family.layer_types))[:1]:
        config.refuse("layer_types", f"`{kind}` layers")
    if config.flag("is_encoder_decoder"):
        config.refuse("is_encoder_decoder", "an encoder")


def _read(path: Path, named_at: Span | None) -> JsonFile:
    try:
        return read_json(path, named_at=named_at, limit=limits.CONFIG_BYTES, finite=False)
    except SpecError as error:
        (found,) = error.diagnostics
        if found.code != "missing-file" or found.help or path.suffix == ".json":
            raise
        remedy = "a name on the Hugging Face Hub is not fetched; download the model's `config.json`, and name that"
        raise SpecError(replace(found, help=remedy)) from None


def _family(file: JsonFile) -> tuple[str | None, str]:
    """The key of the language model, if it lies inside the config, and its family."""
    outer = file.value.get("model_type")
    key = next((key for key in _NESTED if isinstance(file.value.get(key), dict)), None)
    inner = file.value[key].get("model_type") if key else None
    # An inner config may leave out its type, or repeat the outer one.
    names = (f"{outer}_text", outer) if key and inner in (None, outer) else (inner if key else outer,)
    known = [name for name in names if isinstance(name, str) and name in FAMILIES]
    place = (key, "model_type") if key and inner and outer else ("model_type",)
    if not isinstance(outer, str):
        message, remedy = "this config has no `model_type`", "is it the model's `config.json`?"
    elif known:
        return key, known[0]
    elif f"{outer}_text" in FAMILIES and not key:
        message, remedy = f"this `{outer}` config has no `text_config`", "is it the model's whole `config.json`?"
    else:
        within = f"`{inner}`, the language model of this `{outer}`," if key and inner else f"`{outer}`"
        message = f"the architecture {within} is not understood"
        remedy = f"write a decoder's dimensions in the `model` block; known are {', '.join(sorted(FAMILIES))}"
    raise SpecError(Diagnostic("unknown-architecture", message, file.span(*place), remedy))
