"""A split as an sbatch script or a JobSet. The scripts are run, with stand-ins for Slurm and torchrun."""

import json
import subprocess
from dataclasses import replace
from itertools import pairwise

import pytest
from exports.answers import EXPERTS, answer, refusal
from launch.stand_ins import TORCHRUN, environment, sbatch

import icdsl

PATHS = {"MEGATRON": "/opt/m", "DATA": "/it's $(here) *", "TOKENIZER": "/t", "OUTPUT": "/o", "SCRIPT": "my train.py"}


def placed(devices, *, racks=None, framework="megatron", hosts=None, **changes):
    """`devices` is each node's count, in rank order."""
    saved = answer(data=sum(devices.values()), global_batch=sum(devices.values()), **changes)
    saved.plan["stages"][0]["devices"] = [
        f"{node}/{index}" for node, count in devices.items() for index in range(count)
    ]
    group = {"named": True, "device": "h100", "resource": "", "partitions": [], "taints": []} | (hosts or {})
    group["racks"] = dict(zip(devices, racks or range(len(devices)), strict=True))
    saved.facts["software"] |= {"framework": framework, "overlaps": ["data"]}
    return replace(saved, facts=saved.facts | {"hosts": [group]} | ({"scale_up_devices": 72} if racks else {}))


def started(folder, node):
    words = (folder / f"{node}.words").read_text().splitlines()
    return dict(pairwise(words))


def run_pods(items, folder, names=None):
    """Each Pod's script, with the variables that Kubernetes would give it. It returns their arguments to torchrun."""
    paths, script, *_, jobset = items
    names, found = iter(names or ()), []
    for job in jobset["spec"]["replicatedJobs"]:
        spec = job["template"]["spec"]
        for replica, index in ((r, i) for r in range(job["replicas"]) for i in range(spec["completions"])):
            fields = {"NODE_NAME": next(names, ""), "JOB_INDEX": str(replica)}
            given = spec["template"]["spec"]["containers"][0]["env"]
            variables = {each["name"]: each.get("value") or fields[each["name"]] for each in given} | paths["data"]
            variables = environment(
                folder, {"torchrun": TORCHRUN}, JOB_COMPLETION_INDEX=str(index), POD="pod", **variables
            )
            subprocess.run(["bash", "-c", script["data"]["node.sh"]], env=variables, check=True)
            found.append(started(folder, "pod"))
    return found


def test_megatron_saves_at_the_answers_checkpoint_interval():
    saved = placed({"gpu1": 4})
    reliable = replace(saved, metrics={"step_time": 2.0, "checkpoint_interval": 967.3})
    assert "--save-interval 484 " in icdsl.export(reliable, "slurm")
    assert "--save-interval 500 " in icdsl.export(saved, "slurm")


def test_named_nodes_take_the_plans_ranks_whatever_slurms_order(tmp_path):
    hosts = {"partitions": ['a "b" $(c)'], "resource": "gpu:h100"}
    script = icdsl.export(placed({"gpu9": 4, "gpu2": 4, "gpu3": 2}, hosts=hosts), "slurm")
    assert {'--partition="a \\"b\\" $(c)"', "--nodelist=gpu[9,2-3]", "--gres=gpu:h100:4"} < {
        line.removeprefix("#SBATCH ") for line in script.splitlines()
    }
    done = sbatch(
        script, tmp_path, ["gpu2", "gpu3", "gpu9"], "--seed", "1 2", IMAGE="my image", MOUNTS="/a b:/c", **PATHS
    )
    assert (done.returncode, done.stderr) == (0, "")
    for node, rank, count in (("gpu9", "0", "4"), ("gpu2", "1", "4"), ("gpu3", "2", "2")):
        words = started(tmp_path, node)
        assert (words["--node-rank"], words["--nproc-per-node"], words["--master-addr"]) == (rank, count, "gpu9")
        assert (words["--data-path"], words["--seq-length"], words["--seed"]) == (PATHS["DATA"], "2048", "1 2")
    assert "--container-image=my image\n--container-mounts=/a b:/c\n" in (tmp_path / "options").read_text()


def test_a_missing_path_or_a_strange_node_stops_the_script(tmp_path):
    script = icdsl.export(placed({"a": 4}), "slurm")
    assert "DATA: set it to" in sbatch(script, tmp_path, ["a"], **PATHS | {"DATA": ""}).stderr
    assert "the plan has no node named b" in sbatch(script, tmp_path, ["b"], **PATHS).stderr
    assert not list(tmp_path.glob("*.words"))


@pytest.mark.parametrize(
    ("framework", "to", "changes"),
    [
        ("torchtitan", "torchtitan", {}),
        ("deepspeed", "deepspeed", {"gradient_bytes": 2}),
        ("torch", "torch", {}),
        ("megatron", "megatron-bridge", {"model": {"rotary": {"base": 5e5, "llama3": 32}}}),
    ],
)
def test_each_node_gets_the_export_for_the_jobs_trainer(tmp_path, framework, to, changes):
    saved = placed({"n-0": 4}, framework=framework, hosts={"named": False}, **changes)
    assert sbatch(icdsl.export(saved, "slurm"), tmp_path, ["x7"], **PATHS).returncode == 0
    (written,) = tmp_path.glob("tmp*/*")
    assert written.read_text() == icdsl.export(saved, to) and started(tmp_path, "x7")["--master-addr"] == "x7"


def test_racks_keep_their_runs_of_ranks_and_get_an_imex_channel(tmp_path):
    nodes, racks = dict.fromkeys((f"n-{index}" for index in range(10)), 4), [0] * 4 + [1] * 4 + [2] * 2
    saved = placed(nodes, racks=racks, hosts={"named": False}, model=EXPERTS, expert=8)
    saved.plan["parallel"]["dispatcher"] = "hybridep"
    script = icdsl.export(saved, "slurm")
    assert "#SBATCH --segment=2\n" in script and "nodelist" not in script and "NVLINK_DOMAIN=8\n" in script
    items = json.loads(icdsl.export(saved, "kubernetes"))["items"]
    jobs = items[-1]["spec"]["replicatedJobs"]
    assert [(job["replicas"], job["template"]["spec"]["parallelism"]) for job in jobs] == [(2, 4), (1, 2)]
    (claim,) = jobs[1]["template"]["spec"]["template"]["spec"]["resourceClaims"]
    assert claim["resourceClaimTemplateName"] == items[2]["spec"]["channel"]["resourceClaimTemplate"]["name"]
    assert [int(words["--node-rank"]) for words in run_pods(items, tmp_path)] == list(range(10))


def test_pods_on_named_nodes_take_the_plans_ranks(tmp_path):
    saved = placed({"c": 4, "b": 4, "a": 4}, hosts={"device": "mi300x", "taints": ["team=x:NoSchedule"]})
    items = json.loads(icdsl.export(saved, "kubernetes"))["items"]
    first = items[-1]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    assert '"values": ["c"]' in json.dumps(first["affinity"]) and first["tolerations"][0]["key"] == "team"
    assert first["containers"][0]["resources"] == {"limits": {"amd.com/gpu": "4"}}
    pods = run_pods(items, tmp_path, ["c", "a", "b"])
    assert [(words["--node-rank"], words["--master-addr"]) for words in pods] == [
        (rank, "train-nodes0-0-0.train") for rank in "021"
    ]


@pytest.mark.parametrize(
    ("to", "node", "hosts", "reason"),
    [
        ("slurm", "a;b", {}, "is not a host name"),
        ("slurm", "a", {"resource": "gpu $(x)"}, "is not a generic resource"),
        ("slurm", "a", {"partitions": ["a\nb"]}, "control character"),
        ("kubernetes", "A_1", {}, "cannot be a node's name"),
        ("kubernetes", "a", {"resource": "a/b/c"}, "one valid resource"),
        ("kubernetes", "a", {"taints": ["a b"]}, "cannot be a taint"),
    ],
)
def test_a_name_that_the_scheduler_cannot_take_is_refused(to, node, hosts, reason):
    (found,) = refusal(placed({node: 4}, hosts=hosts), to)
    assert found.code == "cannot-export" and reason in found.message
