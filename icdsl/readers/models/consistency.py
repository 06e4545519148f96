"""The rules that hold a transformer's fields to one another. `given` is the config's fields under the written ones."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from icdsl.base.diagnostics import Diagnostic
from icdsl.spec.model import DIMENSIONS, FullAttention, Model

LAYER_LISTS = (
    *("full_layers", "dense_layers", "compressed_layers", "indexed_layers", "shared_index_layers"),
    *("recurrent_layers", "no_mixer_layers", "no_mlp_layers"),
)
#: Fields that mean nothing without one of some others.
_NEEDS = {
    **dict.fromkeys(("top_k", "expert_ffn", "expert_hidden", "shared_experts", "dense_layers", "router"), "experts"),
    **dict.fromkeys(("full_layers", "full_attention", "chunked", "compressed"), "window"),
    **dict.fromkeys(("indexed_layers", "shared_index_layers"), "indexer"),
    "experts": "top_k",
    "shared_ffn": "shared_experts",
    "compressed_layers": "compressed",
    "recurrent_layers": "linear_attention mamba",
    "learned_positions": "context",
}
#: The fields that each of these has no use for.
_EXCLUDES = {
    "linear_attention": ("mamba",),
    "latent": ("value_dim", "output_gate", "full_attention"),
    "compressed": ("latent", "value_dim", "output_gate", "full_layers", "chunked", "shared_index_layers", "qk_norm"),
}

#: The field at fault, the message and the remedy.
Fault = tuple[str, str, str | None]


class Reading(NamedTuple):
    """A config as the fields of a model."""

    fields: dict[str, Any]
    #: What the file describes, and the fields do not.
    warnings: tuple[Diagnostic, ...] = ()


def missing(model: Model, given: Mapping[str, Any]) -> Iterator[Diagnostic]:
    if absent := [f"`{name}`" for name in DIMENSIONS if name not in given]:
        remedy = 'give its dimensions, or `config = "config.json"`'
        yield model.diagnostic(None, "missing-field", f"this model has no {', '.join(absent)}", remedy)
    for name, others in _NEEDS.items():
        if given.get(name) and given.keys().isdisjoint(others.split()):
            other = "` or `".join(others.split())
            yield model.diagnostic(name, "missing-field", f"`{name}` needs `{other}` beside it", f"add `{other}`")
    if model.full_attention and "full_layers" not in given:
        message = "`full_attention` needs `full_layers` beside it"
        yield model.diagnostic("full_attention", "missing-field", message, "add `full_layers`")
    if "router" in given.get("biases", ()) and "experts" not in given:
        yield model.diagnostic("biases", "missing-field", "there is no router without `experts`", "add `experts`")


def contradictions(model: Model, given: Mapping[str, Any]) -> Iterator[Diagnostic]:
    for field, message, remedy in (*_dimensions(given), *_groups(given), *_layers(model, given)):
        place = field if getattr(model, field) is not None else "config"
        yield model.diagnostic(place, "inconsistent-model", message, remedy)


def _dimensions(given: Mapping[str, Any]) -> Iterator[Fault]:
    hidden, heads = given["hidden"], given["heads"]
    if "head_dim" not in given and hidden % heads:
        yield "heads", f"{heads} heads do not divide a `hidden` of {hidden}", "change one, or give `head_dim`"
    if heads % given.get("kv_heads", heads):
        yield "kv_heads", f"{given['kv_heads']} `kv_heads` do not divide {heads} heads", "change one"
    elif "latent" in given and given.get("kv_heads", heads) != heads:
        yield "kv_heads", "latent attention has a key and a value for every head", "leave `kv_heads` out"
    elif "compressed" in given and given.get("kv_heads", heads) != heads:
        yield "kv_heads", "compressed attention has one key for all heads", "leave `kv_heads` out"
    if given.get("top_k", 0) > given.get("experts", 0):
        yield "top_k", f"a token cannot visit {given['top_k']} of {given['experts']} experts", "lower `top_k`"
    if "latent" in given and given["latent"].rope_dim >= given.get("head_dim", hidden // heads):
        yield "latent", "`rope_dim` is a part of `head_dim`, so it must be less", "set `head_dim` to the whole"
    if given.get("full_attention", FullAttention()).keys_as_values and "value_dim" in given:
        yield "value_dim", "values that are the keys have no width of their own", "leave `value_dim` out"
    for name, others in _EXCLUDES.items():
        for other in filter(given.get, others if name in given else ()):
            yield other, f"a model with `{name}` has no use for `{other}`", "leave one out"


def _groups(given: Mapping[str, Any]) -> Iterator[Fault]:
    """Heads form equal groups."""
    heads, groups = given["heads"], []
    if full := given.get("full_attention"):
        own = full.heads or heads
        groups.append(("full_attention", "kv_heads", full.kv_heads or given.get("kv_heads", heads), own))
    if linear := given.get("linear_attention"):
        groups.append(("linear_attention", "key_heads", linear.key_heads or 1, linear.heads))
    if mamba := given.get("mamba"):
        groups.append(("mamba", "groups", mamba.groups, mamba.heads))
    if compressed := given.get("compressed"):
        groups.append(("compressed", "output_groups", compressed.output_groups, heads))
    for block, name, count, whole in groups:
        if whole % count:
            yield block, f"in `{block}`, {count} `{name}` do not divide {whole} heads", "change one"


def _layers(model: Model, given: Mapping[str, Any]) -> Iterator[Fault]:
    every = range(given["layers"])
    for name in LAYER_LISTS:
        if beyond := [layer for layer in getattr(model, name) or () if layer not in every]:
            yield name, f"there is no layer {beyond[0]}: layers count from 0 to {every[-1]}", None

    def listed(name: str, *, by_default: bool = False) -> set[int]:
        return set(every).intersection(given.get(name, every if by_default else ()))

    indexed, shared = listed("indexed_layers", by_default="indexer" in given), listed("shared_index_layers")
    uncompressed = set(every) - listed("compressed_layers", by_default=True)
    windowed = set(every) - listed("full_layers") if "window" in given and "compressed" not in given else set()
    faults = (
        ("no_mlp_layers", listed("no_mlp_layers") & listed("no_mixer_layers"), "has neither a mixer nor an MLP"),
        ("no_mixer_layers", listed("no_mixer_layers") & listed("recurrent_layers"), "is recurrent, and has no mixer"),
        ("shared_index_layers", shared - indexed, "is not among the `indexed_layers`"),
        ("shared_index_layers", shared & set(sorted(indexed)[:1]), "has no earlier indexer"),
        ("indexer", indexed & uncompressed, "is indexed, but not among the `compressed_layers`"),
        ("indexer", indexed & windowed, "is indexed, but not among the `full_layers`"),
    )
    yield from ((name, f"layer {min(layers)} {what}", None) for name, layers, what in faults if layers)
