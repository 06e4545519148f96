"""A signed cluster is planned and simulated as its owner would, with none of its owner's files."""

import shutil
from pathlib import Path

import pytest
from files.sites import SAMPLES
from inventory.samples import SCONTROL, listing, node, pod, save
from signed.world import DURING, EAST

import icdsl
from icdsl.questions.allocate.sites import sites_of

STORED = Path(__file__).parents[1] / "formats" / "1"
TREE = 'nodes s { type = std.dgx_h100, names = "gpu[01-07,09]" }'
CLUSTERS = {
    "declared": """nodes dgx { type = std.dgx_h100, count = 6, partitions = ["main"] }
        nodes spot { type = std.dgx_a100, count = 2, taints = ["spot"], resource = "gpu:a100" }
        running r { node = "dgx-1", devices = [0, 1], share = 30 %, cpus = 0.1, memory = 1 GB, account = "ml" }
        exclude = "dgx-2"
        fabric { shape = "leaf_spine", nodes_per_leaf = 2, oversubscription = 4 }
        transport extends std.roce { mtu = 1024 B }""",
    "custom": """nodes s { type = std.dgx_h100, count = 4 }
        fabric { shape = "custom"
          link a { from = "s-[0-1]", to = "left" }, link b { from = "s-[2-3]", to = "right" }
          link c { from = "left", to = "right", bandwidth = 100 Gb/s } }""",
    "cables": f'{TREE}, fabric {{ file = "own/topology.conf", oversubscription = 4 }}',
    "interior": """nodes s { type extends std.dgx_h100 { devices = 4 }, count = 4 }
        fabric { file = "own/nvidia-smi.txt" }""",
    "slurm": 'inventory = "own/slurm"',
    "kubernetes": 'inventory = "own/nodes", running = "own/pods"',
    "imported shape": 'inventory = "own/nodes", fabric { shape = "leaf_spine", nodes_per_leaf = 2 }, exclude = "gpu02"',
    "imported cables": 'inventory = "own/nodes", fabric { file = "own/topology.conf" }',
    "imported interior": 'inventory = "own/nodes", fabric { file = "own/nvidia-smi.txt" }',
}
JOBS = """
job ring { tasks w { count = 3, devices = 3, cpus = 4 }, traffic { size = 1 GB } }
job pair { tasks w { count = 2, devices = 1 }, traffic { size = 2 GB } }
job typed { tasks w { devices = 2, types = ["a100"], tolerations = ["spot"] } }
allocate q { jobs = [ring, pair, typed], on = [east] }
"""


@pytest.mark.parametrize("body", CLUSTERS.values(), ids=CLUSTERS)
def test_a_signed_cluster_gets_the_answer_of_the_declared_one(world, body):
    own = Path(shutil.copytree(SAMPLES, "own"))
    labels = {"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-80GB"}
    save(own, "nodes", listing(*(node(f"gpu0{at}", 4, ready=str(at != "3"), labels=labels) for at in "12345679")))
    save(own, "pods", listing(pod("p", "gpu01", cpu="1100m", memory="1Gi", **{"nvidia.com/gpu": "3"})))
    save(own, "slurm", SCONTROL)
    site = f"cluster hall {{ {body} }}"
    spec = icdsl.loads(f'{site}\ndomain east {{ name = "east.example", clusters = [hall] }}\n{JOBS}')
    theirs, (stated,) = icdsl.plan(spec).answers["q"], sites_of(spec.questions["q"]).sites
    world.sign(site)
    shutil.rmtree(own)
    world.trust(rest=JOBS)
    spec = icdsl.load("plan.icn")
    ours, (signed,) = icdsl.plan(spec, at=DURING).answers["q"], sites_of(spec.questions["q"]).sites
    assert (signed.hosts, signed.left_out) == (stated.hosts, stated.left_out)
    assert ours.verified and ours.details["traffic"] == theirs.details["traffic"]
    assert (ours.plan, ours.facts, ours.findings) == (theirs.plan, theirs.facts, theirs.findings)
    assert ours.metrics.items() >= theirs.metrics.items()
    assert {each.removeprefix("east.example: ") for each in ours.assumptions} >= set(theirs.assumptions)


def test_a_stored_inventory_opens_whole_with_the_plan_that_was_made_on_it(world):
    spec = icdsl.load(STORED / "signed.icn")
    answer = icdsl.verify(spec, STORED / "signed-plan.json", at=DURING).answers["q"]
    assert answer.verified and "inventory-changed" not in [each.code for each in answer.findings]
    assert answer.metrics["devices"] == 18 and answer.details["traffic"]
    found = world.run(f"trust resolve {STORED / 'signed.icn'} {EAST}/node/dgx-1 --json --at {DURING}").json
    assert found["free"]["devices"] == 7 and found["running"][0]["account"] == "ml"
    assert (found["place"]["leaf"], found["partitions"], found["inventory"]["version"]) == ("leaf-0", ["main"], 3)
