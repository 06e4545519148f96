"""The commands that start a serving plan under `trtllm-serve`, each with its file of options."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from icdsl.answer import Answer
from icdsl.base.diagnostics import Diagnostic
from icdsl.exports.directives import HOST
from icdsl.exports.manifests import GIVE_NAMES
from icdsl.exports.serving import routers, script, vllm
from icdsl.exports.serving.commands import DRAFT, MODEL, OPTIONS, Command
from icdsl.exports.serving.servers import REFRESH, Deployment, Engine, Process, Server, deployment_of
from icdsl.exports.training.launch import refuse
from icdsl.questions.serve.engines import Refusal, device_refusals

_PORT = 8000
#: Seconds that the router waits for a server to load its weights, and for a reply. Its defaults are three minutes.
_PATIENCE = 3600
_CACHE_TYPES = {"bf16": "auto", "fp16": "auto", "fp8": "fp8", "fp4": "nvfp4"}
_SERVERS = {"prefill": "context_servers", "decode": "generation_servers"}


def write(answer: Answer) -> str:
    deployment = deployment_of(answer, ENGINE)
    refuse(ENGINE.title, dict.fromkeys(why for server in deployment.servers for why in _mpi_refusals(server)))
    return script.write(deployment)


def advice(answer: Answer) -> Iterator[Diagnostic]:
    deployment = deployment_of(answer, ENGINE)
    yield from script.advice(deployment)
    if any(len(each.processes) > 1 for each in deployment.servers):
        message = "a replica's first node starts the others with Open MPI's `mpirun`, so it needs ssh to them"
        yield Diagnostic("launch-flags", message, severity="note")


def options(deployment: Deployment, server: Server) -> dict[str, Any]:
    """The arguments of its `LLM`. Requests and tokens are those of one rank of data-parallel attention."""
    facts, layout = deployment.facts, server.layout
    requests = min(server.rank_requests, max(1, facts.batch_tokens // (1 + layout.draft_tokens)))
    found: dict[str, Any] = {
        "tensor_parallel_size": layout.stage_devices,
        "pipeline_parallel_size": layout.pipeline,
        "enable_attention_dp": layout.data > 1,
        "dtype": deployment.dtype,
        "max_batch_size": requests,
        "max_num_tokens": facts.batch_tokens,
        "enable_chunked_prefill": True,
        "cuda_graph_config": {"max_batch_size": requests, "enable_padding": True},
        "kv_cache_config": {
            "dtype": _CACHE_TYPES[facts.cache_precision],
            "free_gpu_memory_fraction": _free_share(deployment, server),
            "enable_block_reuse": deployment.caches_prefixes,
        },
    }
    if facts.experts:
        found |= {"moe_expert_parallel_size": layout.expert, "moe_tensor_parallel_size": layout.expert_tensor}
    if layout.spare_experts:
        balancer = {"num_slots": facts.experts + layout.spare_experts, "layer_updates_per_iter": 1}
        found["moe_config"] = {"load_balancer": balancer}
    if layout.draft_tokens:
        drafter = {"decoding_type": "DraftTarget", "speculative_model": DRAFT}
        method = drafter if facts.model.draft_model else {"decoding_type": "MTP"}
        found["speculative_config"] = {**method, "max_draft_len": layout.draft_tokens}
    if server.replica.role != "both":
        found["cache_transceiver_config"] = {"backend": "DEFAULT"}
    if server.replica.role == "prefill":
        found["disable_overlap_scheduler"] = True
    return found


def _command(deployment: Deployment, server: Server, process: Process) -> Command | None:
    if process.rank:
        return None
    own, words = options(deployment, server), list[object]()
    if len(server.processes) > 1:
        ranks = _ranks(server)
        own["gpus_per_node"] = ranks[process.host]
        hosts = ",".join(f"{host}:{count}" for host, count in ranks.items())
        # The first process may have only a part of its node's devices.
        words += ["env", "-u", "CUDA_VISIBLE_DEVICES", "mpirun", "--host", hosts, "-n", server.layout.devices]
        words += ["--bind-to", "none", "trtllm-llmapi-launch"]
    words += ["trtllm-serve", "serve", MODEL, "--host", "0.0.0.0", "--port", deployment.port_of(process)]
    return Command([*words, "--config", OPTIONS], options=own)


def _router(deployment: Deployment) -> Command:
    """Its own router is for disaggregated serving alone."""
    if deployment.of("both"):
        return vllm.router(deployment)
    policy = "round_robin" if routers.round_robin(deployment) else "load_balancing"
    own: dict[str, object] = {"hostname": "0.0.0.0", "port": deployment.port}
    for role, key in _SERVERS.items():
        urls = [each.removeprefix("http://") for each in routers.urls(deployment, role)]
        own[key] = {"num_instances": len(urls), "urls": urls, "router": {"type": policy}}
    patience = ["--server_start_timeout", _PATIENCE, "--request_timeout", _PATIENCE]
    return Command(["trtllm-serve", "disaggregated", "--config", OPTIONS, *patience], options=own)


def _ranks(server: Server) -> Counter[str]:
    return Counter(process.host for process in server.processes for _ in process.devices)


def _free_share(deployment: Deployment, server: Server) -> float | None:
    """Its share is of the memory that the weights and the workspace leave."""
    if not (figures := server.figures):
        return None
    taken = figures.memory.get("weights", math.nan) + figures.memory.get("workspace", math.nan)
    if not 0 <= taken < figures.usable_memory:
        return None
    return round((figures.usable_memory - taken) / (figures.usable_memory / deployment.facts.memory_share - taken), 4)


def _unsupported(deployment: Deployment) -> Iterator[Refusal]:
    facts = deployment.facts
    yield from device_refusals("trtllm", facts.rocm)
    if facts.cache_precision not in _CACHE_TYPES:
        yield f"it has no {facts.cache_precision} KV cache", 'plan again with `cache_precision = "bf16"` or "fp8"'
    if not all(_free_share(deployment, each) for each in deployment.servers):
        yield "the answer does not say how much memory each replica's weights leave", REFRESH
    if not facts.experts and any(each.layout.expert > 1 for each in deployment.servers):
        yield "the answer does not say how many experts the model has", REFRESH
    if not deployment.of("both") and routers.follows_prefixes(deployment):
        yield routers.NO_PREFIXES


def _mpi_refusals(server: Server) -> Iterator[Refusal]:
    """A rank takes the device that its number leaves over `gpus_per_node`."""
    if len(server.processes) == 1:
        return
    ranks = _ranks(server)
    each, hosts = ranks[server.head.host], list(ranks)
    if odd := [host for host in hosts if not HOST.fullmatch(host)]:
        yield f"`mpirun` cannot be given the host {odd[0]!r}", GIVE_NAMES
    places = [(process.host, device) for process in server.processes for device in process.devices]
    if places != [(host, device) for host in hosts for device in range(each)][: len(places)]:
        yield "a replica on several nodes must fill them alike, from device 0", "plan again, and do not edit `devices`"


ENGINE = Engine("trtllm", _PORT, _command, _router, _unsupported)
