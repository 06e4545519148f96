"""What vLLM 0.36, SGLang 1.0 and TensorRT-LLM 1.3 refuse to launch, by their sources: a reason and a remedy each."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from icdsl.cost.serving.service import Layout, cut_blocks, stage_layers
from icdsl.model.kinds.attention import Attention
from icdsl.model.transformer import blocks
from icdsl.questions.serve.details import ModelFacts
from icdsl.questions.serve.precision import Weights
from icdsl.readers.models.transformer import Transformer

Refusal = tuple[str, str]

#: vLLM pads the vocabulary to a multiple of this, and divides it among the tensor group.
_VOCABULARY_BLOCK = 64
#: The heads for which FlashInfer has kernels.
_FLASHINFER_HEADS = (64, 128, 256, 512)
COMPRESSED_BACKEND = "FLASHMLA_SPARSE_DSV4"


def model_facts(model: Transformer, weights: Weights) -> ModelFacts:
    stored, mixers = weights.stored, blocks(model).mixers
    sizes = [size for size in range(2, model.heads + 1) if model.heads % size == 0]
    cuts = {size: dict(cut_blocks(model, stored, Layout(size))) for size in sizes}
    tensors, experts = (tuple(n for n in sizes if degree in cuts[n]) for degree in ("tensor", "expert_tensor"))
    stateful = [mixer for mixer in mixers if mixer.state_bytes(1)]
    recurrent = any(not mixer.cache_bytes(1, 1, 1) for mixer in stateful)
    closed = tuple(_closed_pipelines(model)) if stateful else ()
    return ModelFacts(stored.method, weights.replaced, stored.reordered, tensors, experts, recurrent, closed)


def _closed_pipelines(model: Transformer) -> Iterator[int]:
    """NIXL needs an attention layer on every stage of a hybrid, and takes no pipeline if that attention is latent."""
    attends = [any(each.mixer and each.mixer.cache_bytes(1, 1, 1) for each in block) for block in blocks(model).stack]
    before = list(accumulate(attends, initial=0))
    for pipeline in range(2, model.layers + 1):
        spans = pairwise(accumulate(stage_layers(model.layers, pipeline), initial=0))
        if model.latent or model.compressed or any(before[start] == before[end] for start, end in spans):
            yield pipeline


def replica_refusals(engine: str | None, role: str, layout: Layout, vocab: int, model: ModelFacts) -> Iterator[Refusal]:
    if engine == "vllm":
        yield from _vllm_refusals(role, layout, vocab, model)
    if engine == "sglang" and layout.draft_tokens and model.draft_model and layout.data > 1:
        yield "it runs no draft model under data-parallel attention", "leave `data` open"
    if engine == "trtllm":
        if layout.data > 1 and layout.tensor > 1:
            yield "its data-parallel attention has one device in each rank", "leave `tensor` or `data` open"
        if layout.spare_experts and layout.data == 1:
            yield "it holds spare experts only under data-parallel attention", "leave out `spare_experts`"


def _vllm_refusals(role: str, layout: Layout, vocab: int, model: ModelFacts) -> Iterator[Refusal]:
    if layout.data > 1 and layout.pipeline > 1:
        yield "it would spread each stage's data-parallel ranks over all the nodes", "leave `pipeline` open"
    if model.reordered:
        yield "it loads no groups in the order of the activations (`desc_act`)", "plan with `software = std.sglang`"
    if role == "prefill" and layout.pipeline in model.closed_pipelines:
        yield f"its NIXL connector cannot send this hybrid from {layout.pipeline} stages", "leave `pipeline` open"
    tensor, expert = layout.tensor, layout.expert
    if expert not in (1, layout.stage_devices):
        reason = f"it shards experts over all {layout.stage_devices} devices of a stage, not over {expert}"
        yield reason, "leave `expert` open, or plan with `software = std.sglang`"
    if (padded := vocab + -vocab % _VOCABULARY_BLOCK) % tensor:
        yield f"it cannot divide a padded vocabulary of {padded:,} among {tensor} devices", "leave `tensor` open"
    if role == "decode" and layout.pipeline > 1:
        yield "its NIXL connector cannot hand a KV cache to a pipeline", "plan again with `disaggregate = false`"


def device_refusals(engine: str | None, rocm: bool) -> Iterator[Refusal]:
    """`rocm` is whether any GPU in use is AMD's."""
    if engine == "trtllm" and rocm:
        yield "it runs on NVIDIA's GPUs alone", "plan again with `software = std.vllm` or `std.sglang`"


def transfer_refusals(engine: str | None, prefill: Layout, decode: Layout) -> Iterator[Refusal]:
    ours, theirs = prefill.tensor, decode.tensor
    if bool(prefill.draft_tokens) != bool(decode.draft_tokens):
        yield "prefill fills the drafter's KV cache for decode", "draft tokens in both roles, or in neither"
    if engine in ("vllm", "sglang") and ours % theirs and theirs % ours:
        yield f"prefill's `tensor` of {ours} and decode's of {theirs} do not divide", "leave `tensor` open"
    if engine == "sglang" and decode.pipeline not in (1, prefill.pipeline):
        yield "decode's `pipeline` must be 1, or that of every prefill replica", "leave `pipeline` open"


def counts_late(engine: str | None) -> bool:
    """SGLang's disaggregated router counts a streamed request only once it is prefilled, and then at both replicas.

    So it cannot see a queue at prefill, and sends each prefill replica as many requests, however fast that is.
    """
    return engine == "sglang"


def portable_backend(model: Transformer, cache_precision: str) -> str:
    """The best of vLLM's attention backends that runs this model on the most generations of GPU."""
    if model.compressed:
        return COMPRESSED_BACKEND
    if model.latent:
        return "FLASHMLA_SPARSE" if model.indexer else "TRITON_MLA"
    widths = [(each.key_dim, each.value_dim) for each in blocks(model).mixers if isinstance(each, Attention)]
    usual = all(key == value and key in _FLASHINFER_HEADS for key, value in widths)
    usual = usual and not model.sinks and not cache_precision.startswith("int")
    return "FLASHINFER" if usual else "TRITON_ATTN"


def shared_backend(portable: str | None, rocm: bool) -> str | None:
    """The portable backend, for GPUs of which some may be AMD's. FlashInfer and FlashMLA are built for CUDA."""
    if not (rocm and portable):
        return portable
    return None if needs_hopper(portable) else "TRITON_ATTN" if portable == "FLASHINFER" else portable


def backend_refusals(backend: str, cache_precision: str, lacks_fp8: bool) -> Iterator[Refusal]:
    """Under vLLM. `lacks_fp8` is whether any GPU in use does."""
    remedy = "leave out `cache_precision`"
    if lacks_fp8 and needs_hopper(backend):
        yield "it has no kernels for sparse latent attention on GPUs without FP8", "plan on newer GPUs"
    if cache_precision == "fp8" and lacks_fp8 and needs_fp8_device(backend):
        yield "it has no fp8 KV cache for this model on GPUs without FP8", remedy
    if backend == COMPRESSED_BACKEND and cache_precision != "fp8":
        yield "its usual kernels for compressed attention take only an fp8 KV cache", remedy
    elif "MLA" in backend and cache_precision not in ("bf16", "fp16", "fp8"):
        yield f"it has no {cache_precision} KV cache for latent attention", remedy


def needs_hopper(backend: str) -> bool:
    return backend.startswith("FLASHMLA")


def needs_fp8_device(backend: str) -> bool:
    """Whether an FP8 KV cache does. Triton has no such type before SM89, and FlashInfer converts it."""
    return backend.startswith("TRITON")
