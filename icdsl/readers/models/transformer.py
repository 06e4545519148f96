"""A `model` with its config read and its defaults filled in."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from icdsl.base.diagnostics import Diagnostic, SpecError, raise_errors
from icdsl.readers.models.consistency import LAYER_LISTS, Reading, contradictions, missing
from icdsl.spec.model import (
    Compressed,
    FullAttention,
    Indexer,
    Latent,
    LinearAttention,
    Mamba,
    Model,
    Rotary,
    Router,
)


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """The fields of `Model`, with none left open. A list of layers that is None has them all."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    vocab: int
    gated: bool = True
    tied_embeddings: bool = False
    context: int | None = None
    learned_positions: bool = False
    biases: tuple[str, ...] = ()
    qk_norm: bool = False
    sinks: bool = False
    output_gate: str | None = None
    window: int | None = None
    chunked: bool = False
    full_layers: tuple[int, ...] = ()
    full_attention: FullAttention | None = None
    latent: Latent | None = None
    compressed: Compressed | None = None
    compressed_layers: tuple[int, ...] | None = None
    indexer: Indexer | None = None
    indexed_layers: tuple[int, ...] | None = None
    shared_index_layers: tuple[int, ...] = ()
    linear_attention: LinearAttention | None = None
    mamba: Mamba | None = None
    recurrent_layers: tuple[int, ...] | None = None
    no_mixer_layers: tuple[int, ...] = ()
    no_mlp_layers: tuple[int, ...] = ()
    streams: int = 1
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    shared_experts: int = 0
    shared_ffn: int | None = None
    expert_hidden: int | None = None
    dense_layers: tuple[int, ...] = ()
    # These change no cost, and are None where the model does not say.
    activation: str | None = None
    norm_epsilon: float | None = None
    rotary: Rotary | None = None
    router: Router | None = None

    # Only a config sets these. They change the count of parameters by a few vectors a layer.
    #: Norms with weights in each block. With none, the last norm has no weights either.
    norms: int = 2
    #: Whether `qk_norm` has weights for each head, and not one set that the heads share.
    qk_norm_by_head: bool = False
    embedding_norm: bool = False
    head_bias: bool = False
    #: Rows of the table of learned positions beyond `context`.
    spare_positions: int = 0
    #: Whether each token learns how much of the shared experts' output it takes.
    shared_gate: bool = False
    #: Parameters of further norms and scales in a layer with experts.
    expert_vectors: int = 0
    #: Layers that choose experts by the token's id, and so have no bias in their router.
    hashed_layers: tuple[int, ...] = ()

    # The same, for the small Gemma 4 models.
    #: The width of the embedding that each layer has of its own.
    layer_embedding: int = 0
    #: Layers with no keys or values of their own, which read an earlier layer's.
    shared_cache_layers: tuple[int, ...] = ()
    #: Whether their MLP is twice as wide.
    doubled_ffn: bool = False

    # Only a config sets these either, and only exports read them.
    unrotated_layers: tuple[int, ...] = ()
    #: If not 0, the MLP is gpt-oss's SwiGLU, which is clamped there.
    swiglu_limit: float = 0.0
    #: Whether a norm multiplies by one more than its weights.
    zero_centered_norms: bool = False
    #: Whether the router's weights multiply the experts' inputs, and not their outputs.
    weighted_inputs: bool = False
    #: What the model does to its numbers that no field says.
    undescribed: tuple[str, ...] = ()

    #: Its checkpoint's layers for multi-token prediction. They count only where they draft, or as `mtp_layers`.
    prediction_layers: int = 0
    #: A job sets this: the layers for multi-token prediction that it trains.
    mtp_layers: int = 0

    @property
    def stream(self) -> int:
        """The values of one token that pass from layer to layer."""
        return self.streams * self.hidden

    @property
    def shared_width(self) -> int:
        """Of all the shared experts, as one MLP."""
        return self.shared_experts * (self.shared_ffn or self.expert_ffn)

    @property
    def expert_layers(self) -> tuple[int, ...]:
        return tuple(filter(self.has_experts, range(self.layers)))

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers and layer not in self.no_mlp_layers

    def is_recurrent(self, layer: int) -> bool:
        return bool(self.linear_attention or self.mamba) and _among(layer, self.recurrent_layers)

    def is_compressed(self, layer: int) -> bool:
        return bool(self.compressed) and _among(layer, self.compressed_layers)

    def is_indexed(self, layer: int) -> bool:
        return bool(self.indexer) and _among(layer, self.indexed_layers)


def _among(layer: int, layers: tuple[int, ...] | None) -> bool:
    return layers is None or layer in layers


def read_model(model: Model) -> Transformer:
    """The transformer that `model` describes. Raises `SpecError` unless it is a whole and consistent one."""
    return _merge(model, _config(model))


def validate_model(model: Model) -> tuple[Diagnostic, ...]:
    """The errors of `read_model`, or else the warnings."""
    try:
        config = _config(model)
        _merge(model, config)
    except SpecError as error:
        return error.diagnostics
    return config.warnings


def _config(model: Model) -> Reading:
    if model.graph:
        message = "a transformer is needed here, and this model is a profiled `graph`"
        remedy = "only `segment { model = ... }` takes one, with no `job`"
        raise SpecError(model.diagnostic("graph", "not-a-transformer", message, remedy))
    if model.layer:
        message = "a transformer is needed here, and this model has `layer` blocks"
        remedy = "only the `job` of a `segment` takes one"
        raise SpecError(model.diagnostic(None, "not-a-transformer", message, remedy))
    if not model.config:
        return Reading({})
    from icdsl.readers.models.hugging_face import read_config

    return read_config(model.config, model.origin.fields.get("config") if model.origin else None)


def _merge(model: Model, config: Reading) -> Transformer:
    written = {field.name: getattr(model, field.name, None) for field in fields(Transformer)}
    given = {name: value for source in (config.fields, written) for name, value in source.items() if value is not None}
    raise_errors(missing(model, given))
    raise_errors([*contradictions(model, given), *_unknown_layers(model, config)])
    derived = {"kv_heads": given["heads"], "head_dim": given["hidden"] // given["heads"]}
    if "experts" in given:
        derived["expert_ffn"] = given["ffn"]
    for name in given.keys() & {*LAYER_LISTS, "unrotated_layers", "hashed_layers", "shared_cache_layers"}:
        # A config's lists may run past the `layers` that are written beside it.
        given[name] = tuple(layer for layer in given[name] if layer < given["layers"])
    if not given.get("full_layers"):
        given.pop("full_attention", None)
    return Transformer(**(derived | given))


def _unknown_layers(model: Model, config: Reading) -> Iterator[Diagnostic]:
    """A config whose layers alternate says nothing of those past its last."""
    for name in LAYER_LISTS:
        listed = config.fields.get(name) or ()
        leading = name in ("full_layers", "dense_layers") and listed == tuple(range(len(listed)))
        alternate = bool(listed) and not leading
        if alternate and getattr(model, name) is None and (model.layers or 0) > config.fields["layers"]:
            message = f"the config says which layers are `{name}` only among its own {config.fields['layers']}"
            yield model.diagnostic("layers", "inconsistent-model", message, f"give `{name}` too")
