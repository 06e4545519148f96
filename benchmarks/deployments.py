"""Holds the exports of serving plans to their targets' own parsers and schemas. It starts no engine.

    python benchmarks/deployments.py --engines PYTHON --dynamo PYTHON --crds FILE...

`--engines` has vllm, sglang, vllm-router and sglang-router from PyPI, and `--dynamo` has ai-dynamo with the vllm
and sglang that it pins. The CRDs are in kubernetes-sigs/lws, NVIDIA/k8s-dra-driver-gpu and ai-dynamo/dynamo.
TensorRT-LLM's commands are not tried, since PyPI has no wheel of it.
It needs `kubernetes-validate`, which has Kubernetes's OpenAPI and brings PyYAML and jsonschema.
"""

import argparse
import json
import shlex
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import icdsl

CLUSTERS = """
cluster hopper { nodes n { type = std.dgx_h200, names = "gpu[1-8]", taints = ["gpu=yes"] } }
cluster rack { nodes n { type = std.gb200_nvl72, count = 16 } }
"""
DEEPSEEK = 'model = std.deepseek_v3, precision = "fp8", speculative { draft_tokens = 2 }, spare_experts = 32'
WIDE = "parallel { tensor = 1, data = 32, expert = 32, pipeline = 1 }, concurrency = 1024, replicas = 2"
QUESTIONS = [
    *(
        f"{DEEPSEEK}, on = {on}, {WIDE}, disaggregate = {apart}"
        for on, apart in product(("hopper", "rack"), ("true", "false"))
    ),
    """model = std.llama3_70b, on = hopper, parallel { tensor = 4, pipeline = 1 }, concurrency = 32, replicas = 3
    disaggregate = true, prefix_caching = false
    speculative { model = std.llama3_8b, draft_tokens = 3, acceptance = 70 % }""",
    """model = std.llama3_70b, on = hopper, parallel { tensor = 8, pipeline = 2 }, concurrency = 32, replicas = 1
    disaggregate = false""",
    # Unlike replicas, which need a balancer.
    """model = std.llama3_70b, precision = "fp8", on = hopper, parallel { tensor = [2, 4], pipeline = 1 }, replicas = 17
    disaggregate = false""",
]
#: What stands for a variable that must be a number.
RANKS = {"$LWS_WORKER_INDEX": "1"}


def exported() -> Iterator[tuple[str, str]]:
    for (index, body), engine in product(enumerate(QUESTIONS), ("vllm", "sglang", "trtllm")):
        text = f"{CLUSTERS}serve q {{ prompt = 2000, output = 500, software = std.{engine}\n{body} }}"
        answer = icdsl.plan(icdsl.loads(text)).answers["q"]
        for to in (engine, "kubernetes", "dynamo"):
            try:
                yield to, str(icdsl.export(answer, to))
            except icdsl.SpecError as error:
                print(f"question {index}, {engine}, --to {to}: {error.diagnostics[0].message}")


def pods(value: Any) -> Iterator[dict[str, Any]]:
    """Every template of a Pod."""
    if isinstance(value, dict) and "containers" in value.get("spec", ()):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from pods(each)


def commands(script: str) -> Iterator[list[str]]:
    for line in script.splitlines():
        words = [RANKS.get(word, word) for word in shlex.split(line.removesuffix("&"), comments=True)]
        if starts := [at for at, word in enumerate(words) if word in ("vllm", "vllm-router", "python3")]:
            yield words[starts[0] :]


def closed(schema: Any) -> Any:
    """The API server drops a field that the schema lacks, which here is an error."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if "properties" in schema and schema.get("type") == "object" else {}
    return strict | {key: closed(each) for key, each in schema.items()}


def main() -> None:
    import jsonschema
    import kubernetes_validate
    import yaml

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engines")
    parser.add_argument("--dynamo")
    parser.add_argument("--crds", nargs="*", type=Path, default=[])
    options = parser.parse_args()
    schemas = {
        (f"{crd['group']}/{version['name']}", crd["names"]["kind"]): closed(version["schema"]["openAPIV3Schema"])
        for crd in (yaml.load(path.read_text(), yaml.CSafeLoader)["spec"] for path in options.crds)
        for version in crd["versions"]
    }
    lines, objects = {"engines": list[list[str]](), "dynamo": list[list[str]]()}, {}
    for to, text in exported():
        if to not in ("kubernetes", "dynamo"):
            lines["engines"] += commands(text)
            continue
        for item in json.loads(text)["items"]:
            for pod in pods(item):
                (container,) = pod["spec"]["containers"]
                if to == "kubernetes":
                    lines["engines"] += commands(container["command"][-1])
                elif "dynamo.trtllm" not in container["command"]:
                    lines["dynamo"].append(container["command"] + container["args"])
                objects[json.dumps(pod)] = {"apiVersion": "v1", "kind": "Pod", "metadata": {}} | pod
            objects[json.dumps(item)] = item
    counts = Counter[str]()
    for item in objects.values():
        if schema := schemas.get((item["apiVersion"], item["kind"])):
            jsonschema.Draft4Validator(schema).validate(item)
        elif "." not in item["apiVersion"]:
            kubernetes_validate.validate(item, "1.34", strict=True)
        counts[item["kind"] + (" (no CRD given)" if not schema and "." in item["apiVersion"] else " valid")] += 1
    print(*(f"{count:4} {kind}" for kind, count in counts.items()), sep="\n", flush=True)
    for name, found in lines.items():
        if python := getattr(options, name):
            distinct = json.dumps(list(dict.fromkeys(map(tuple, found))))
            script = Path(__file__).with_name("deployment_parsers.py")
            if subprocess.run([python, "-P", script], input=distinct, text=True, check=False).returncode:
                sys.exit(f"--{name} refused a command")


if __name__ == "__main__":
    main()
