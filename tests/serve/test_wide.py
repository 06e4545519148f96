"""Data-parallel attention, speculative decoding, closed loops, and the margin that a pipeline must win by."""

import pytest
from serve.cases import ask, message, pinned

import icdsl

NODES = 'nodes n { type = std.dgx_h200, count = 3 }, fabric { shape = "rail_optimized" }'
MOE = """{ layers = 4, hidden = 4096, ffn = 2048, heads = 32, vocab = 8192, qk_norm = true
experts = 32, top_k = 4, prediction_layers = 1 }"""


def moe(body):
    lengths = "prompt = 500, output = 200"
    text = f"cluster pod {{ {NODES} }}\nmodel m {MOE}\nserve q {{ model = m, on = pod, {lengths}\n{body} }}"
    return icdsl.plan(icdsl.loads(text)).answers["q"]


def wide(data, more="concurrency = 96"):
    split = f"parallel {{ tensor = 1, data = {data}, expert = {data}, pipeline = 1 }}"
    return f"{split}, replicas = 1, disaggregate = false, {more}"


def test_spare_slots_fill_the_devices_and_dispatch_crosses_the_fabric():
    answer = moe(wide(24, "concurrency = 96, software = std.sglang"))
    (replica,), (group,) = answer.plan["replicas"], answer.details["groups"]
    assert answer.verified and (replica["spare_experts"], len(replica["devices"])) == (16, 24)
    assert group["time"]["dispatch"] > 0 and group["overlaps_batches"] and answer.metrics["max_queue"] >= 0
    assert "two overlapped batches" in message(answer, "unmeasured")
    for body in (wide(8, "concurrency = 96, software = std.sglang"), wide(24)):
        assert not moe(body).details["groups"][0]["overlaps_batches"]


def test_each_rank_holds_requests_of_its_own():
    eight, sixteen = (moe(wide(data)).details["groups"][0]["room"] for data in (8, 16))
    assert eight % 8 == 0 and 2 * eight <= sixteen < 2.1 * eight


def test_spare_experts_even_out_a_hot_one():
    loads = f"loads = {[[400] + [10] * 31] * 4}, concurrency = 1024"
    bare, spared, chosen = (moe(wide(8, loads + more)) for more in (", spare_experts = 0", ", spare_experts = 8", ""))
    assert spared.metrics["token_time"] < 0.8 * bare.metrics["token_time"]
    assert chosen.plan == spared.plan


def test_drafts_are_taken_only_where_they_pay():
    def drafts(acceptance):
        answer = moe(pinned(concurrency=64) + f"speculative {{ acceptance = {acceptance} % }}")
        return answer.plan["replicas"][0].get("draft_tokens", 0)

    assert (drafts(0), drafts(100)) == (0, 3)


def test_drafts_divide_a_step_by_the_tokens_that_it_gains():
    never, often = (
        moe(pinned(concurrency=1) + f"speculative {{ draft_tokens = 2, acceptance = {share} % }}") for share in (0, 50)
    )
    assert never.metrics["token_time"] == pytest.approx(often.metrics["token_time"] * (1 + 0.5 + 0.25))


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ("speculative { draft_tokens = 1 }", "missing-field"),
        ("speculative { model = std.llama3_8b }", "missing-field"),
        (
            "speculative { model = std.llama3_8b, acceptance = 70 %, draft_tokens = 1 }, parallel { pipeline = 2 }",
            "bad-split",
        ),
        ("requests { clients = 8 }, concurrency = 8", "unused-field"),
        ("spare_experts = 8", "unused-field"),
    ],
)
def test_a_mistake_is_refused(body, code):
    with pytest.raises(icdsl.SpecError) as caught:
        ask(body)
    assert [each.code for each in caught.value.diagnostics] == [code]


def test_clients_are_shared_among_the_replicas():
    split = "parallel { tensor = 1, pipeline = 1 }, replicas = 4, disaggregate = false"
    shared, each = ask(f"{split}, requests {{ clients = 64 }}"), ask(f"{split}, concurrency = 16")
    assert shared.plan == each.plan and shared.metrics == pytest.approx(each.metrics)


@pytest.mark.parametrize("clients", [1, 30, 5000])
def test_a_disaggregated_loop_accounts_for_every_client(clients):
    split = "parallel { tensor = 1, pipeline = 1 }, replicas = 4, prefill { replicas = 1 }, disaggregate = true"
    answer = ask(f"{split}, requests {{ clients = {clients} }}")
    metrics = answer.metrics
    response = metrics["first_token_time"] + 199 * metrics["token_time"]
    assert answer.verified and metrics["requests_per_second"] * response == pytest.approx(clients, rel=0.01)
    assert metrics["tokens_per_second"] <= answer.to_dict()["objective"]["bound"] * (1 + 1e-9)


def test_the_cheapest_replicas_for_some_clients():
    def devices(replicas):
        limits = "require pace: token_time <= 15 ms, requests { clients = 200 }, disaggregate = false"
        return ask(f'parallel {{ tensor = [1, 2], pipeline = 1 }}, minimize = "cost", {limits}, {replicas}').metrics

    least = min(found["devices"] for count in range(1, 9) if "devices" in (found := devices(f"replicas = {count}")))
    assert 1 < devices("")["devices"] == least


def test_a_pipeline_must_win_by_more_than_the_error():
    def best(pipeline, speed):
        body = f"parallel {{ pipeline = {pipeline} }}, replicas = 1, concurrency = 256, disaggregate = false"
        node = f"type {{ device = std.h100, devices = 2, scale_up {{ bandwidth = {speed} GB/s }} }}"
        return ask(body, cluster=f"nodes n {{ {node}, count = 1 }}")

    near, staged = best([1, 2], 100), best(2, 100).to_dict()["objective"]["value"]
    objective = near.to_dict()["objective"]
    assert near.plan["replicas"][0]["parallel"]["pipeline"] == 1 and "pipeline" in message(near, "overruled")
    assert near.status == "feasible" and objective["value"] < staged <= objective["bound"] * (1 + 1e-9)
    assert best([1, 2], 20).plan["replicas"][0]["parallel"]["pipeline"] == 2
