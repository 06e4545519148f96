"""Wide and speculative plans under each engine, and the manifests for Kubernetes and Dynamo."""

import json
import os
import subprocess
from dataclasses import replace
from functools import cache

import pytest
from serve.cases import ask, codes, pinned, text

import icdsl
from icdsl import exports

HOPPER = 'nodes n { type = std.dgx_h200, names = "gpu[1-4]" }, fabric { shape = "rail_optimized" }'
RACK = "nodes n { type = std.gb200_nvl72, count = 4 }"
MOE = """{ layers = 4, hidden = 4096, ffn = 2048, heads = 32, vocab = 8192, qk_norm = true
experts = 32, top_k = 4, prediction_layers = 1 }"""
DRAFTER = """speculative { draft_tokens = 3, acceptance = 70 %
model { layers = 2, hidden = 1024, ffn = 2048, heads = 8, vocab = 8192 } }
"""
WIDE = """parallel { tensor = 1, data = 16, expert = 16, pipeline = 1 }, concurrency = 2048, spare_experts = 16
prefill { parallel { data = 8, expert = 8 }, concurrency = 8, replicas = 2 }, replicas = 3, disaggregate = true
speculative { draft_tokens = 2 }
"""
RACKED = """parallel { tensor = 1, data = 8, expert = 8, pipeline = 1 }
concurrency = 64, replicas = 2, disaggregate = false, prefix_caching = false
"""
#: It records its arguments, with the file of options in place of its path.
STAND_IN = """#!/bin/sh
for word; do if [ -f "$word" ]; then cat "$word"; else printf '%s\\n' "$word"; fi; done > "$TMPDIR/$$.log"
"""


@cache
def plan(engine, body=WIDE, cluster=HOPPER, model=MOE):
    question = text(f"{body}\nsoftware = std.{engine}", cluster, "m", "prompt = 500, output = 200")
    return icdsl.plan(icdsl.loads(f"model m {model}\n{question}")).answers["q"]


def edited(answer, **changes):
    return replace(answer, plan=answer.plan | changes, digest=None)


@pytest.fixture
def run(tmp_path):
    """The arguments of each program that a script starts."""
    for program in ("vllm", "vllm-router", "python3", "trtllm-serve", "mpirun", "haproxy"):
        (tmp_path / program).write_text(STAND_IN)
        (tmp_path / program).chmod(0o755)

    def started(script, *arguments, **setting):
        setting |= {"PATH": f"{tmp_path}:{os.defpath}", "TMPDIR": str(tmp_path), "MODEL": "a b", "DRAFT": "c $d"}
        subprocess.run(["sh", "-c", script, "sh", *arguments], env=setting, check=True)
        logs = [(path.read_text().splitlines(), path.unlink()) for path in tmp_path.glob("*.log")]
        return sorted(words for words, _ in logs)

    return started


def has(words, *flags):
    return all(f" {flag} " in f" {' '.join(words)} " for flag in flags)


def nodes(answer, role):
    devices = next(each["devices"] for each in answer.plan["replicas"] if each["role"] == role)
    return list(dict.fromkeys(each.partition("/")[0] for each in devices))


def server(run, answer, to, node):
    (words,) = [each for each in run(icdsl.export(answer, to), node) if "a b" in each]
    return words


def items(answer, to, kind):
    return [each for each in json.loads(icdsl.export(answer, to))["items"] if each["kind"] == kind]


def test_vllm_counts_requests_by_rank_and_takes_each_roles_kernels(run):
    answer = plan("vllm")
    head, other = (server(run, answer, "vllm", node) for node in nodes(answer, "decode"))
    for words in (head, other):
        assert has(words, "--data-parallel-size 16", "--enable-dbo", "--all2all-backend deepep_low_latency")
        assert has(words, "--max-num-seqs 128", "--max-num-batched-tokens 512", "--spec-method mtp --spec-tokens 2")
        assert has(words, '--enable-eplb --eplb-config {"num_redundant_experts":16}')
    assert has(other, "--headless", "--node-rank 1") and "--headless" not in head
    prefill = server(run, answer, "vllm", *nodes(answer, "prefill"))
    assert has(prefill, "--all2all-backend deepep_high_throughput") and "--enable-dbo" not in prefill


def test_sglang_counts_requests_and_tokens_over_all_ranks(run):
    answer = plan("sglang")
    words = server(run, answer, "sglang", nodes(answer, "decode")[0])
    assert has(words, "--tp-size 16", "--attn-dp-size 16", "--deepep-mode low_latency", "--enable-two-batch-overlap")
    assert has(words, "--max-running-requests 2048", f"--chunked-prefill-size {16 * answer.facts['batch_tokens']}")
    assert has(words, "--speculative-num-steps 2", "--speculative-num-draft-tokens 3", "--ep-num-redundant-experts 16")
    assert "MAX_DISPATCH_TOKENS_PER_RANK=384 " in icdsl.export(answer, "sglang")


def test_trtllm_starts_other_nodes_by_mpi_and_leaves_the_planned_cache(run):
    answer = plan("trtllm")
    head, other = nodes(answer, "decode")
    words = server(run, answer, "trtllm", head)
    options, (group,) = json.loads(words[-1]), [each for each in answer.details["groups"] if each["role"] == "decode"]
    assert has(words, f"--host {head}:8,{other}:8 -n 16") and not run(icdsl.export(answer, "trtllm"), other)
    assert options["enable_attention_dp"] and (options["tensor_parallel_size"], options["max_batch_size"]) == (16, 128)
    assert options["moe_config"]["load_balancer"]["num_slots"] == 48
    taken, memory = group["memory"]["weights"] + group["memory"]["workspace"], group["usable_memory"] / 0.9
    held = taken + options["kv_cache_config"]["free_gpu_memory_fraction"] * (memory - taken)
    assert held == pytest.approx(group["usable_memory"], rel=1e-4)
    started = run(icdsl.export(answer, "trtllm"), answer.plan["replicas"][0]["devices"][0].partition("/")[0])
    (router,) = [json.loads(each[2]) for each in started if each[0] == "disaggregated"]
    expected = {"num_instances": 1, "urls": [f"{head}:8001"], "router": {"type": "load_balancing"}}
    assert router["generation_servers"] == expected and router["context_servers"]["num_instances"] == 2


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_a_draft_model_is_the_users_path(run, engine):
    answer = plan(engine, pinned() + DRAFTER)
    assert any("c $d" in word for word in server(run, answer, engine, "gpu1"))
    assert set(items(answer, "kubernetes", "ConfigMap")[0]["data"]) == {"MODEL", "DRAFT"}
    assert "$(DRAFT)" in icdsl.export(answer, "dynamo")


@pytest.mark.parametrize(
    ("engine", "off"), [("vllm", "--disable-prefix-caching"), ("sglang", "--disable-radix"), ("trtllm", 'reuse":false')]
)
def test_a_plan_without_a_prefix_cache_runs_without_one(engine, off):
    assert off in icdsl.export(plan(engine, RACKED, RACK), engine) and off not in icdsl.export(plan(engine), engine)


@pytest.mark.parametrize(
    ("engine", "split", "more"),
    [
        ("vllm", "tensor = 1, data = 2, expert = 2, pipeline = 2", ""),
        ("sglang", "tensor = 1, data = 2, expert = 2, pipeline = 1", DRAFTER),
        ("trtllm", "tensor = 2, data = 2, expert = 4, pipeline = 1", ""),
        ("trtllm", "tensor = 2, data = 1, expert = 2, pipeline = 1", "spare_experts = 2"),
    ],
)
def test_what_an_engine_cannot_launch_is_not_exported(engine, split, more):
    answer = plan(engine, f"parallel {{ {split} }}, concurrency = 8, replicas = 1, disaggregate = false\n{more}")
    assert "cannot-launch" in codes(answer, "warning")
    with pytest.raises(icdsl.SpecError, match="cannot run this plan"):
        icdsl.export(answer, engine)


def test_sglang_is_not_priced_with_an_overlap_that_it_lacks():
    answer = plan("sglang", model=MOE.replace("qk_norm = true", "qk_norm = false"))
    assert not any(each["overlaps_batches"] for each in answer.details["groups"])


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_router_is_the_plans_or_the_export_is_refused(engine):
    answer = plan(engine, RACKED, RACK)
    following = edited(answer, router={"balance_abs_threshold": 8, "balance_rel_threshold": 1.5})
    flags = "--cache-threshold 0.3 --balance-abs-threshold {} --balance-rel-threshold {} --policy cache_aware"
    assert flags.format(0, 1.0) in icdsl.export(answer, engine)
    assert flags.format(8, 1.5) in icdsl.export(following, engine)
    assert '"least-loaded"' in icdsl.export(answer, "dynamo")
    assert '"round-robin"' in icdsl.export(edited(answer, router={"policy": "round_robin"}), "dynamo")
    with pytest.raises(icdsl.SpecError, match="following a prefix"):
        icdsl.export(following, "dynamo")


def test_pods_join_their_leader_and_the_router_reaches_each(run):
    answer, addresses = plan("vllm"), {}
    for each in items(answer, "kubernetes", "LeaderWorkerSet"):
        name, group = each["metadata"]["name"], each["spec"]["leaderWorkerTemplate"]
        leader, worker = (group.get(key, group["workerTemplate"]) for key in ("leaderTemplate", "workerTemplate"))
        setting = {"LWS_LEADER_ADDRESS": "lead", "LWS_WORKER_INDEX": "1", "POD_IP": "pod"}
        (first,), (last,) = (run(pod["spec"]["containers"][0]["command"][2], **setting) for pod in (leader, worker))
        role = "prefill" if "producer" in first[-1] else "decode"
        port = first[first.index("--port") + 1]
        addresses |= {f"http://{name}-{index}.{name}:{port}": role for index in range(each["spec"]["replicas"])}
        assert worker["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "8"}
        if role == "decode":
            assert has(last, "--headless", "--nnodes 2 --node-rank 1 --master-addr lead") and group["size"] == 2
            assert all(node in json.dumps(worker["spec"]["affinity"]) for node in nodes(answer, role))
    (router,), (service,) = (items(answer, "kubernetes", kind) for kind in ("Deployment", "Service"))
    (words,) = run(router["spec"]["template"]["spec"]["containers"][0]["command"][2])
    assert {words[at + 1]: word[2:] for at, word in enumerate(words) if word in ("--prefill", "--decode")} == addresses
    assert len(addresses) == 3 and service["spec"]["selector"] == router["spec"]["template"]["metadata"]["labels"]


def test_a_replica_in_a_rack_stays_in_one_and_claims_its_nvlink():
    answer = plan("trtllm", RACKED, RACK)
    (graph,) = items(answer, "dynamo", "DynamoGraphDeployment")
    _, *workers = graph["spec"]["components"]
    assert [(each["replicas"], each["multinode"]) for each in workers] == [(1, {"nodeCount": 2})] * 2
    for pod in (each["podTemplate"] for each in workers):
        ((term,),) = pod["spec"]["affinity"]["podAffinity"].values()
        assert term["labelSelector"]["matchLabels"] == pod["metadata"]["labels"] and pod["spec"]["resourceClaims"]
    assert items(answer, "dynamo", "ComputeDomain")
    with pytest.raises(icdsl.SpecError, match="dynamo"):
        icdsl.export(answer, "kubernetes")


def test_like_replicas_are_one_workload_and_an_odd_name_is_refused():
    (each,) = items(ask(pinned(replicas=3)), "kubernetes", "LeaderWorkerSet")
    assert each["spec"]["replicas"] == 3
    with pytest.raises(icdsl.SpecError, match="cannot be a node's name"):
        icdsl.export(ask(pinned(), 'nodes n { type = std.dgx_h100, names = "GPU_1" }'), "dynamo")


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_the_formats_that_fit_are_the_engines(engine):
    assert {to for to in exports.FORMATS if exports.fits(plan(engine), to)} == {engine, "dynamo", "kubernetes"}
    assert exports.offered(plan(engine), "kubernetes") == (engine != "trtllm")


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
@pytest.mark.parametrize("apart", ["false", "true"])
def test_replicas_that_differ_stand_behind_a_balancer_with_weights(run, engine, apart):
    answer = plan(engine, pinned(concurrency=512, replicas=2 + (apart == "true"), apart=apart))
    replicas = [dict(each) for each in answer.plan["replicas"]]
    if apart == "true":
        for replica, role in zip(replicas, ("prefill", "decode", "decode"), strict=True):
            replica.update(role=role, load=None, concurrency=512)
    replicas[-1]["concurrency"] = 128
    groups = [each | {"concurrency": held} for each in answer.details["groups"] for held in (512, 128)]
    uneven = replace(edited(answer, replicas=replicas, router={"weighted": True}), details={"groups": groups})
    started = run(icdsl.export(uneven, engine), "gpu1")
    (balancer,), port = [each for each in started if "listen replicas" in each], 30000 if engine == "sglang" else 8000
    assert [each.split()[-2] for each in balancer if each.startswith("server")] == ["256", "64"]
    inner = f"127.0.0.1:{port - 1}"
    assert (f"bind {inner}" if apart == "true" else f"bind :{port}") in balancer
    assert sum(inner in " ".join(each) for each in started) == 2 * (apart == "true")

    (front,) = items(uneven, "kubernetes", "Deployment")
    containers = front["spec"]["template"]["spec"]["containers"]
    assert [each["name"] for each in containers] == ["balancer", "router"][: 1 + (apart == "true")]
    services = [each["metadata"]["name"] for each in items(uneven, "kubernetes", "Service")][:-1]
    assert len(services) == 2 and all(f" {each}:{port + 1} " in containers[0]["command"][-1] for each in services)
    with pytest.raises(icdsl.SpecError, match="its router has no weights"):
        icdsl.export(uneven, "dynamo")
    even = replace(edited(answer, replicas=replicas, router={"weighted": False}), details={"groups": groups})
    said = [{each.code for each in exports.advice(own, "kubernetes")} for own in (even, uneven)]
    assert said[0] - said[1] == {"uneven-replicas"}


def test_like_nodes_share_a_workload_and_dynamo_takes_no_more_than_its_schema_allows():
    cluster = 'nodes n { type = std.dgx_h200, names = "gpu[1-50]" }'
    (graph,) = items(plan("vllm", pinned(tensor=8, replicas=30), cluster), "dynamo", "DynamoGraphDeployment")
    _, workers = graph["spec"]["components"]
    assert workers["replicas"] == 30 and json.dumps(workers["podTemplate"]["spec"]["affinity"]).count('"gpu') == 30
    with pytest.raises(icdsl.SpecError, match="needs 26 components"):
        icdsl.export(plan("vllm", pinned(tensor=8, pipeline=2, replicas=25), cluster), "dynamo")
