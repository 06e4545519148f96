"""Saved plans: verified after edits, exported, and run by a shell against stand-ins for the engines."""

import copy
import json
import os
import subprocess
from pathlib import Path

import pytest
from serve.cases import codes

import icdsl
from icdsl import exports
from icdsl.report.output.terminal import summary

STORED = Path(__file__).parents[1] / "formats/1"
SPEC = icdsl.load(STORED / "serve.icn")
SAVED = json.loads((STORED / "serve.json").read_text())


def edited(name, index=0, **changes):
    document = copy.deepcopy(SAVED)
    document["answers"][name]["plan"]["replicas"][index].update(changes)
    return document


def verified(document, name):
    return icdsl.verify(SPEC, document, only=name).answers[name]


def exported(name, to, document=SAVED):
    return icdsl.export(icdsl.Result.from_dict(document).answers[name], to)


def launched(script, node, folder):
    """The devices and the arguments of each process that the script starts on a node."""
    for program in ("vllm", "vllm-router", "python3"):
        (folder / program).write_text('#!/bin/sh\nprintf "%s\\n" "$CUDA_VISIBLE_DEVICES" "$@" > "$LOG/$$.log"\n')
        (folder / program).chmod(0o755)
    setting = {"PATH": f"{folder}:{os.defpath}", "MODEL": "my model", "LOG": str(folder)}
    subprocess.run(["sh", "-c", script, "sh", node], env=setting, cwd=folder, check=True)
    found = sorted(path.read_text().splitlines() for path in folder.glob("*.log"))
    for path in folder.glob("*.log"):
        path.unlink()
    return found


def after(arguments, flag):
    return arguments[arguments.index(flag) + 1]


def test_stored_plans_verify_and_show():
    assert icdsl.verify(SPEC, SAVED).accepted
    assert "1 prefill and 2 decode replicas" in summary(icdsl.Result.from_dict(SAVED), colour=False)


@pytest.mark.parametrize(
    ("name", "changes", "code"),
    [
        ("wide", {"role": "decode"}, "bad-roles"),
        ("wide", {"load": 0.5}, "bad-roles"),
        ("wide", {"devices": []}, "bad-split"),
        ("wide", {"parallel": {"tensor": 3, "pipeline": 4}}, "bad-split"),
        ("wide", {"parallel": {"tensor": 4, "pipeline": 3, "expert": 2}}, "bad-split"),
        ("wide", {"concurrency": 7}, "pin-broken"),
        ("wide", {"parallel": {"tensor": 1}, "devices": ["gpu1/0"]}, "out-of-memory"),
        ("wide", {"parallel": {"tensor": 2}, "devices": ["gpu1/0", "gpu1/0"]}, "repeated-device"),
        ("wide", {"parallel": {"tensor": 2}, "devices": ["gpu1/0", "gpu9/0"]}, "unknown-device"),
        ("wide", {"parallel": {"tensor": 2}, "devices": ["gpu1/0", "old-0/0"]}, "mixed-devices"),
        ("cheap", {"concurrency": 1}, "overloaded"),
    ],
)
def test_an_edit_is_caught(name, changes, code):
    answer = verified(edited(name, **changes), name)
    assert not answer.verified and code in codes(answer, "error")


def test_scattered_devices_are_priced_where_they_are():
    split = {"tensor": 4, "pipeline": 1}
    near, far = ([f"gpu{1 + step * (index % 2)}/{index}" for index in range(4)] for step in (0, 1))
    times = [
        verified(edited("wide", parallel=split, devices=each), "wide").metrics["token_time"] for each in (near, far)
    ]
    assert times[1] > 1.2 * times[0]


@pytest.mark.parametrize("changes", [{"role": "all"}, {"concurrency": 0}, {"parallel": 4}, {"devices": [1]}])
def test_a_malformed_plan_is_bad_input(changes):
    for read in (lambda each: verified(each, "wide"), lambda each: exported("wide", "vllm", each)):
        with pytest.raises(icdsl.SpecError) as caught:
            read(edited("wide", **changes))
        assert caught.value.diagnostics[0].code == "bad-plan"


@pytest.mark.parametrize(("to", "tensor"), [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size")])
def test_a_replica_on_two_nodes_has_equal_parts(to, tensor, tmp_path):
    parts = [each for node in ("gpu1", "gpu2") for each in launched(exported("wide", to), node, tmp_path)]
    assert [(each[0], after(each, "--node-rank")) for each in parts] == [
        ("0,1,2,3", "0"),
        ("4,5,6,7", "1"),
        ("0,1,2,3", "2"),
    ]
    assert all("my model" in each and (after(each, tensor), after(each, "--nnodes")) == ("4", "3") for each in parts)
    assert ["--headless" in each for each in parts] == [False, to == "vllm", to == "vllm"]


@pytest.mark.parametrize("to", ["vllm", "sglang"])
def test_the_router_reaches_each_replica_in_its_role(to, tmp_path):
    replicas = SAVED["answers"]["apart"]["plan"]["replicas"]
    nodes = sorted({each["devices"][0].partition("/")[0] for each in replicas})
    started = [(node, each) for node in nodes for each in launched(exported("apart", to), node, tmp_path)]
    (router,) = [each for _, each in started if not each[0]]
    routed = {router[at + 1]: word[2:] for at, word in enumerate(router) if word in ("--prefill", "--decode")}
    serving = {
        f"http://{node}:{after(each, '--port')}": "prefill"
        if {"prefill"} & {*each} or "producer" in each[-1]
        else "decode"
        for node, each in started
        if each[0]
    }
    assert routed == serving and sorted(routed.values()) == ["decode", "decode", "prefill"]


@pytest.mark.parametrize("to", ["vllm", "sglang"])
def test_a_nodes_name_stays_text(to, tmp_path):
    node = "a'$(touch x);*`touch x`"
    document = json.loads(json.dumps(SAVED).replace("gpu1/", f"{node}/"))
    assert any(node in word for each in launched(exported("wide", to, document), node, tmp_path) for word in each)
    assert not (tmp_path / "x").exists()
    assert "not-a-host" in {each.code for each in exports.advice(icdsl.Result.from_dict(document).answers["wide"], to)}


def test_a_stored_answer_that_names_no_engine_says_so():
    assert "other-engine" in {
        each.code for each in exports.advice(icdsl.Result.from_dict(SAVED).answers["wide"], "vllm")
    }


def test_a_stored_answer_on_two_types_of_device_gets_its_backend_from_verify():
    document = edited("apart", devices=[f"old-0/{index}" for index in range(8)])
    document["answers"]["apart"]["details"]["groups"][0]["device"] = "std.a100_80gb"
    with pytest.raises(icdsl.SpecError, match="icdsl verify"):
        exported("apart", "vllm", document)
    assert "--attention-backend FLASHINFER" in icdsl.export(verified(document, "apart"), "vllm")


def test_a_stored_plan_for_a_rate_keeps_its_router():
    answer = icdsl.verify(icdsl.load(STORED / "traffic.icn"), STORED / "traffic.json").answers["chat"]
    stored = json.loads((STORED / "traffic.json").read_text())["answers"]["chat"]["plan"]
    assert answer.verified and stored["replicas"][0]["draft_tokens"] == 1
    assert answer.plan["router"] == stored["router"] | {"weighted": False}
