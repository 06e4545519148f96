"""The weights that a question serves: the checkpoint's own, unless another `precision` replaces them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from icdsl.base.diagnostics import SpecError
from icdsl.base.wording import counted
from icdsl.cost.serving.service import as_stored
from icdsl.cost.serving.weights import modules_of
from icdsl.readers.models.checkpoint import Checkpoint
from icdsl.readers.models.quantization import read_checkpoint
from icdsl.readers.models.transformer import Transformer
from icdsl.spec import Model

#: Weights in these precisions do not give theirs to the KV cache.
_WEIGHTS_ONLY = ("int8", "int4", "fp4")


class Weights(NamedTuple):
    precision: str
    #: What the model's files describe, or its `fp8_block`.
    checkpoint: Checkpoint | None
    #: Whether a file describes other weights than these.
    replaced: bool = False

    @property
    def stored(self) -> Checkpoint:
        return as_stored(self.checkpoint, self.precision)

    @property
    def usual_cache_precision(self) -> str:
        """NVFP4 checkpoints state an FP8 KV cache, as a rule. Engines keep 16 bits beside other narrow weights."""
        stored = self.stored
        narrow = "fp8" if self.precision == "fp4" and not stored.method else "bf16"
        return stored.cache_precision or (narrow if self.precision in _WEIGHTS_ONLY else self.precision)

    def assumptions(self, model: Transformer) -> Iterator[str]:
        if self.replaced:
            yield f"`precision` replaces the config's quantization: this plan needs weights in {self.precision}"
        if method := self.stored.method:
            yield f"the weights are as the checkpoint stores them: {self.precision}, by `{method}`"
        if names := self.stored.strangers(modules_of(model), model.layers):
            shown = f"`{names[0][:80]}`" + " and others" * (len(names) > 1)
            yield f"the checkpoint lists {counted(len(names), 'name')} of no matrix that we know, passed over: {shown}"


def served_weights(model: Model, asked: str | None) -> Weights:
    """For a valid model and any `precision`. Raises `SpecError`."""
    try:
        found = read_checkpoint(model)
    except SpecError as error:
        if not asked or error.diagnostics[0].code != "unknown-quantization":
            raise
        return Weights(asked, _published(model), replaced=True)
    precision = asked or (found.precision if found else "bf16")
    if found and found.precision == precision:
        return Weights(precision, found)
    return Weights(precision, _published(model), replaced=bool(found))


def _published(model: Model) -> Checkpoint | None:
    if not (side := model.fp8_block):
        return None
    plain = Checkpoint.plain("fp8")
    return replace(plain, default=replace(plain.default, block=(side, side)))
