"""A serving plan as a DynamoGraphDeployment. Dynamo's operator adds what a replica on several nodes needs."""

from collections.abc import Iterator
from typing import Any

from icdsl.answer import Answer
from icdsl.base.diagnostics import Diagnostic
from icdsl.exports import manifests
from icdsl.exports.serving import routers, sglang, trtllm, vllm
from icdsl.exports.serving.commands import MODEL, Command, argument, compact
from icdsl.exports.serving.pods import NAME, Pods, Workload, pods_of
from icdsl.exports.serving.servers import Deployment, Server
from icdsl.exports.training.launch import refuse

#: Dynamo 1.6 comes with vLLM 0.31 and SGLang 0.5.21, which spell these flags otherwise.
_SPELLINGS = {
    "--disable-prefix-caching": ["--no-enable-prefix-caching"],
    "--attn-dp-size": ["--enable-dp-attention", "--dp-size"],
}
_MOST_COMPONENTS = 25
#: Its frontend finds the workers itself, so no balancer can stand between them.
_NO_WEIGHTS = (
    "its router has no weights, and the plan fills unlike replicas in proportion",
    "plan again for your `requests { clients }` or `requests { per_second }`, or export it to `kubernetes`",
)


def write(answer: Answer) -> str:
    pods = pods_of(answer, "Dynamo")
    deployment = pods.deployment
    refuse("Dynamo", [routers.NO_PREFIXES] * routers.follows_prefixes(deployment) + [_NO_WEIGHTS] * deployment.weighted)
    components = [_frontend(deployment), *(_workers(pods, each) for each in pods.workloads)]
    if len(components) > _MOST_COMPONENTS:
        reason = f"it needs {len(components):,} components, and Dynamo's schema allows {_MOST_COMPONENTS}"
        refuse("Dynamo", [(reason, "leave out the nodes' `names`, or export it to `kubernetes`")])
    spec = {"backendFramework": deployment.engine.name, "components": components}
    graph = manifests.manifest("nvidia.com/v1beta1", "DynamoGraphDeployment", NAME, spec=spec)
    return manifests.listing([*pods.preamble(), graph])


def advice(answer: Answer) -> Iterator[Diagnostic]:
    pods = pods_of(answer, "Dynamo")
    return pods.advice(f"Dynamo's `{pods.deployment.engine.name}-runtime` image, tagged with its version")


def _frontend(deployment: Deployment) -> dict[str, Any]:
    """It reads the model's tokenizer, so it has the volume too."""
    mode = "round-robin" if routers.round_robin(deployment) else "least-loaded"
    container = _container("frontend", Command(["--router-mode", mode]))
    spec = manifests.pod(NAME, container, 0, (), affinity={}, racked=False, volumes=manifests.DATA)
    return {"name": "frontend", "type": "frontend", "replicas": 1, "podTemplate": {"spec": spec}}


def _workers(pods: Pods, workload: Workload) -> dict[str, Any]:
    server, role = workload.first, workload.first.replica.role
    container = _container(pods.deployment.engine.name, _command(pods.deployment, server))
    component = {
        "name": workload.name,
        "type": "worker" if role == "both" else role,
        "replicas": len(workload.servers),
        "multinode": {"nodeCount": len(server.processes)} if len(server.processes) > 1 else None,
        "podTemplate": pods.template(workload, container, manifests.DATA),
    }
    return manifests.given(component)


def _command(deployment: Deployment, server: Server) -> Command:
    role = server.replica.role
    mode = ["--disaggregation-mode", role] * (role != "both")
    if deployment.engine is vllm.ENGINE:
        return Command(["--model", MODEL, *vllm.arguments(deployment, server), *mode])
    if deployment.engine is sglang.ENGINE:
        own, transfer = sglang.launched(deployment, server), ["--disaggregation-transfer-backend", "nixl"] * bool(mode)
        return Command(["--model-path", MODEL, "--host", "0.0.0.0", *own.words, *transfer], own.environment)
    options = compact(trtllm.options(deployment, server))
    return Command(["--model-path", MODEL, "--override-engine-args", options, *mode])


def _container(module: str, command: Command) -> dict[str, Any]:
    words = map(argument, command.words)
    return {
        "name": "main",
        "command": ["python3", "-m", f"dynamo.{module}"],
        "args": [each for word in words for each in _SPELLINGS.get(word, [word])],
        "env": [{"name": name, "value": str(value)} for name, value in command.environment.items()],
    }
