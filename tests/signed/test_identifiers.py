"""Identifiers: their syntax, their revocation, and what they resolve to."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from signed.world import EAST, HALL, KEYS, ONE_JOB, findings

from icdsl.trust import identifiers

BUSY = """cluster hall {
  nodes dgx { type = std.dgx_h100, count = 12 }
  running nb { node = "dgx-4", devices = [3], share = 25 %, cpus = 12, account = "ml" }
  exclude = "dgx-11"
  fabric { shape = "leaf_spine", nodes_per_leaf = 4 }
}"""
TWINS = f"{HALL}\ncluster annex {{ nodes dgx {{ type = std.dgx_a100, count = 1 }} }}"


def revoking(*paths):
    return "revoked = [" + ", ".join(f'"{EAST}{path}"' for path in paths) + "]"


def queue(count, devices, on="east"):
    jobs = "".join(f"job j{at} {{ tasks w {{ devices = {devices} }} }}\n" for at in range(count))
    return f"{jobs}allocate q {{ jobs = [{', '.join(f'j{at}' for at in range(count))}], on = [{on}] }}"


def used(answer):
    return {name for each in answer["plan"]["placements"] for name in each["identifiers"]}


@pytest.mark.parametrize(
    "text",
    [
        *("", "east.example", "https://east.example", "spiffe://", "spiffe:///node", "spiffe://East.example"),
        *("spiffe://a:1", "spiffe://u@a", "spiffe://a/", "spiffe://a//b", "spiffe://a/./b", "spiffe://a/b/.."),
        *("spiffe://a/b?c", "spiffe://a/b#c", "spiffe://a/%41", "spiffe://a/é", "spiffe://a/b\n"),
        pytest.param("spiffe://a/" + "b" * 2048, id="long"),
        pytest.param("spiffe://" + "a" * 256, id="long domain"),
    ],
)
def test_what_is_no_identifier(text):
    assert identifiers.fault(text)


@given(st.text(max_size=300), st.text(max_size=300))
def test_any_name_gets_an_identifier_of_its_own(one, other):
    first, second = (identifiers.of_node(identifiers.local_authority(one), name) for name in (one, other))
    assert identifiers.fault(first) is None and (first == second) == (one == other)


def test_revocation_goes_by_segments(world):
    world.sign(HALL.replace("count = 2", "count = 11"))
    world.trust(f"{KEYS}, {revoking('/node/dgx-1', '/node/dgx')}", queue(11, 8))
    answer = world.plan().answer
    assert {each["node"] for each in answer["plan"]["placements"]} == {f"dgx-{at}" for at in range(11) if at != 1}
    assert [code for code in findings(answer) if "revoked" in code] == ["revoked", "revoked-nothing"]
    assert world.resolve(f"{EAST}/node/dgx-1/gpu/0").refusals == ["revoked"]
    assert world.resolve(f"{EAST}/node/dgx-10").status == 0


def test_a_revoked_device_is_left_out_and_its_node_is_not(world):
    world.trust(f"{KEYS}, {revoking('/node/dgx-0/gpu/3', '/node/dgx-1/gpu')}", queue(9, 1))
    node = f"{EAST}/node/dgx-0"
    assert used(world.plan().answer) == {node, *(f"{node}/gpu/{at}" for at in range(8) if at != 3)}
    assert world.resolve(f"{node}/gpu/3").refusals == ["revoked"]
    found = world.resolve(node).json
    assert found["free"]["devices"] == 7 and found["devices"][3]["health"] == "revoked"


def test_no_move_frees_a_revoked_device(world):
    world.sign(HALL.replace("} }", '}, running r { node = "dgx-0", devices = [0] } }'))
    rest = ONE_JOB.replace("[east]", "[east], moves = 1")
    world.trust(f"{KEYS}, {revoking('/node/dgx-1/gpu/0')}", rest)
    assert world.plan().answer["metrics"]["moved"] == 1
    world.trust(f"{KEYS}, {revoking('/node/dgx-0/gpu/0', '/node/dgx-1/gpu/0')}", rest)
    assert world.plan().answer["metrics"]["devices"] == 0


@pytest.mark.parametrize("path", ["", "/node"])
def test_a_whole_domain_is_revoked(world, path):
    world.trust(f"{KEYS}, {revoking(path)}")
    answer = world.plan().answer
    assert answer["plan"]["placements"] == [] and "revoked" in findings(answer)
    assert world.resolve(EAST + path).refusals == ["revoked"]


@pytest.mark.parametrize("path", ["", "/gpu/5"])
def test_a_saved_plan_fails_on_what_was_revoked_since(world, path):
    node = world.plan("--out saved.json").answer["plan"]["placements"][0]["node"]
    world.trust(f"{KEYS}, {revoking(f'/node/{node}{path}')}")
    done = world.run("verify plan.icn saved.json --json --at 2020-01-02")
    assert done.status == 1 and "revoked" in findings(done.json["answers"]["q"])


def test_resolve_gives_capacity_what_is_free_health_and_place(world):
    world.sign(BUSY)
    domain, node, device, down = (
        world.resolve(EAST + path).json for path in ("", "/node/dgx-4", "/node/dgx-4/gpu/3", "/node/dgx-11")
    )
    assert [each["kind"] for each in (domain, node, device)] == ["domain", "node", "device"]
    assert domain["signed"] and domain["inventory"]["version"] == 3 and domain["health"] == {"up": 11, "excluded": 1}
    assert (domain["capacity"]["devices"], domain["free"]["devices"]) == (96, 87.75)
    assert node["capacity"]["cpus"] - node["free"]["cpus"] == 12 and node["running"][0]["account"] == "ml"
    assert node["place"] == {"cluster": "hall", "pod": "pod-0", "leaf": "leaf-1", "node": "dgx-4"} == device["place"]
    assert device["type"] == "h100" and device["free"] == {"devices": 0.75, "memory": 60 * 2**30}
    assert down["health"] == "excluded" and down["free"] == {"devices": 0, "cpus": 0, "memory": 0}
    for path in ("", "/node/dgx-4", "/node/dgx-4/gpu/3"):
        text = world.resolve(EAST + path, "").out
        assert all(word in text for word in ("verified", "capacity", "free", "health", "pod"))


@pytest.mark.parametrize(
    ("identifier", "code"),
    [
        ("east.example/node/dgx-0", "malformed-identifier"),
        ("spiffe://west.example/node/dgx-0", "unknown-domain"),
        (f"{EAST}/node/dgx-2", "not-found"),
        (f"{EAST}/node", "not-found"),
        (f"{EAST}/node/dgx-0/gpu/8", "not-found"),
        (f"{EAST}/node/dgx-0/gpu/03", "not-found"),
        (f"{EAST}/node/dgx-0/npu/3", "not-found"),
    ],
)
def test_resolve_refuses(world, identifier, code):
    assert world.resolve(identifier).refusals == [code]


def test_resolve_needs_only_the_domain_that_it_asks(world):
    world.trust(rest='domain west { name = "west.example", inventory = "absent.json", keys = ["other.pub"] }')
    assert world.resolve(EAST).status == 0 and world.resolve("spiffe://west.example").refusals == ["missing-file"]


def test_what_is_declared_resolves_as_unsigned(world):
    world.write(f'{TWINS}\ndomain east {{ name = "east.example", clusters = [hall] }}\n{queue(3, 8, "east, annex")}')
    names = used(world.plan().answer)
    assert {f"{EAST}/node/dgx-1/gpu/7", "spiffe://annex.local/node/dgx-0"} <= names
    assert all(world.resolve(name).json["signed"] is False for name in sorted(names)[::7])
    assert "unsigned" in world.resolve(EAST, "").out


def test_one_name_in_two_clusters_of_a_domain(world):
    world.sign(TWINS, clusters="hall annex")
    world.trust(rest=queue(3, 8))
    nodes = {name for name in used(world.plan().answer) if "gpu" not in name}
    assert nodes == {f"{EAST}/node/{name}" for name in ("hall.dgx-0", "annex.dgx-0", "dgx-1")}
    assert world.resolve(f"{EAST}/node/dgx-0").refusals == ["duplicate-identifier"]
    assert world.resolve(f"{EAST}/node/annex.dgx-0/gpu/0").json["type"] == "a100_80gb"
    for name, left in (("dgx-0", 8), ("annex.dgx-0", 16), ("hall.dgx-1", 16)):
        world.trust(f"{KEYS}, {revoking(f'/node/{name}')}", queue(3, 8))
        assert world.plan().answer["metrics"]["devices"] == left


def test_one_name_for_the_clusters_of_two_domains(world):
    world.sign(domain="west")
    west = f'domain west {{ name = "west.example", inventory = "west.json", {KEYS} }}'
    world.trust(rest=f"{west}\n{queue(4, 8, 'east, west')}")
    places = {(each["domain"], each["cluster"]) for each in world.plan().answer["plan"]["placements"]}
    assert places == {("east", "east.hall"), ("west", "west.hall")}


def test_one_domain_is_not_counted_twice(world):
    world.trust(rest=f"domain again extends east {{}}\n{queue(4, 8, 'east, again')}")
    assert world.plan().refusals == ["repeated-name"]


def test_a_name_that_no_segment_can_hold(world):
    Path("nodes.csv").write_text("name,gpus\nrack 1,8\nrack:1,8\n")
    world.sign('cluster hall { inventory = "nodes.csv" }')
    world.trust(rest=queue(2, 8))
    placements = world.plan().answer["plan"]["placements"]
    assert [world.resolve(each["identifiers"][0]).json["place"]["node"] for each in placements] == ["rack 1", "rack:1"]


@pytest.mark.parametrize(("account", "admitted"), [("t", 1), ("stranger", 0)])
@pytest.mark.parametrize("device", [0, 7])
def test_a_revoked_device_is_no_stranger_to_an_isolated_team_and_hides_none(world, account, admitted, device):
    running = f'running r {{ node = "dgx-0", devices = [0], share = 50 %, account = "{account}" }}'
    world.sign(f"cluster hall {{ nodes dgx {{ type = std.dgx_h100, count = 1 }}, {running} }}")
    asked = 'job j { tasks w { devices = 2 }, account = "t" }\nallocate q { jobs = [j], on = [east], isolate = ["t"] }'
    world.trust(f'{KEYS}, revoked = ["{EAST}/node/dgx-0/gpu/{device}"]', asked)
    assert world.plan().answer["metrics"]["admitted"] == admitted
