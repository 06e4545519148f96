"""Small random questions against every possible plan, enumerated with none of the optimizer's code."""

import itertools
import random
from collections import Counter

import pytest

import icdsl
from icdsl.questions.allocate.search import lexicographic
from icdsl.spec import Allocate, Cluster, Device, Fabric, Job, Nics, Node, Nodes, Quota, Running, Spec, Tasks

DEVICES = {"fast": Device(name="fast", price=3e-3), "slow": Device(name="slow", kind="npu", price=1e-3)}
SPEEDS = {"fast": (4, 2), "slow": (3, 3)}


@pytest.fixture(scope="module")
def speeds(tmp_path_factory):
    path = tmp_path_factory.mktemp("speeds") / "speeds.csv"
    rows = "\n".join(f"net,{size},4,3,2,3" for size in range(1, 9))
    path.write_text(f"job_type,gpus,fast,slow,fast_unconsolidated,slow_unconsolidated\n{rows}\n")
    return path


def question(seed, speeds):
    rng, groups, running = random.Random(seed), [], []
    for at in range(3):
        box = Node(
            device=DEVICES[rng.choice(list(DEVICES))], devices=2, cpus=rng.randint(4, 8), nics=Nics(bandwidth=1e9)
        )
        groups.append(Nodes(name=f"n{at}", type=box, count=1, taints=("spot",) * (rng.random() < 0.15)))
        if rng.random() < 0.5:
            share, cpus = rng.choice((0.5, 1)), rng.randint(0, 2)
            running.append(
                Running(name=f"r{at}", node=f"n{at}-0", devices=(rng.randint(0, 1),), share=share, cpus=cpus)
            )
    jobs = []
    for at in range(4):
        tasks = []
        for name, count in rng.choice(([("a", 1)], [("a", 1)], [("a", 2)], [("a", 1), ("b", 1)])):
            devices = rng.choice((0, 1, 1, 2))
            tasks.append(
                Tasks(
                    name=name,
                    count=count,
                    devices=devices,
                    share=rng.choice((0.3, 0.5, 0.7, 1, 1, 1)) if devices else 1,
                    cpus=rng.randint(0, 4),
                    kinds=("gpu",) * (devices > 0 and rng.random() < 0.2),
                    tolerations=("spot",) * rng.randint(0, 1),
                )
            )
        more = {"within": rng.choice((None, None, "node", "leaf")), "account": rng.choice(("x", "y"))}
        if len(tasks) == 1 and tasks[0].devices and tasks[0].share == 1 and rng.random() < 0.5:
            more["workload"] = "net"
        priority = rng.randint(0, 1) * (seed % 2)
        jobs.append(Job(name=f"j{at}", tasks=tasks, value=rng.randint(1, 9), priority=priority, **more))
    cluster = Cluster(name="c", nodes=groups, running=running, fabric=Fabric(shape="leaf_spine", nodes_per_leaf=2))
    return Allocate(
        jobs=jobs,
        on=[cluster],
        maximize="devices" if seed % 5 == 0 else "value",
        quotas=[Quota(name="x", devices=2)] * (seed % 3 == 0),
        moves=1 if running and seed % 4 < 2 else None,
        speeds=speeds,
    )


def value(job, groups, nodes, maximize):
    """None if the job cannot run on these nodes."""
    share = 1
    if job.workload:
        tasks, names = job.tasks[0], {groups[node].type.device.name for node in nodes}
        if len(names) > 1:
            return None
        usable = {group.type.device.name for group in groups if not tasks.kinds or group.type.device.kind == "gpu"}
        best = max(SPEEDS[name][tasks.count * tasks.devices > 2] for name in usable)
        share = SPEEDS[names.pop()][len(set(nodes)) > 1] / best
    return job.value * share if maximize == "value" else sum(t.count * t.devices * t.share for t in job.tasks)


def bindings(groups, tasks):
    for node, group in enumerate(groups):
        if (tasks.tolerations or not group.taints) and (not tasks.kinds or group.type.device.kind == "gpu"):
            for devices in itertools.combinations(range(2), tasks.devices):
                use = {(node, "cpus"): tasks.cpus, **{(node, at): round(10 * tasks.share) for at in devices}}
                yield node, Counter(use)


def starts(asked):
    """What the running jobs hold, after each choice of moves."""
    groups, choices = asked.on[0].nodes, []
    for job in asked.on[0].running:
        home = int(job.node[1])
        like = [at for at, group in enumerate(groups) if group.type.device == groups[home].type.device]
        places = [
            (at, device) for at in like for device in range(2) if set(groups[at].taints) <= set(groups[home].taints)
        ]
        uses = [Counter({(at, "cpus"): job.cpus, (at, device): round(10 * job.share)}) for at, device in places]
        choices.append([(place != (home, job.devices[0]), use) for place, use in zip(places, uses, strict=True)])
    for chosen in itertools.product(*choices):
        if (moved := sum(moves for moves, _ in chosen)) <= (asked.moves or 0):
            yield moved, sum((use for _, use in chosen), Counter())


def best(asked):
    """The value of each priority, and the fewest moves that give it. No lower job displaces one that has no value."""
    groups = asked.on[0].nodes
    keys = [(node, part) for node in range(3) for part in ("cpus", 0, 1)] + ["x"]
    limits = [amount for group in groups for amount in (group.type.cpus, 10, 10)] + [20 if asked.quotas else 999]
    states = {}

    def offer(states, use, score):
        if all(taken <= most for taken, most in zip(use, limits, strict=True)):
            states[use] = max(score, states.get(use, score))

    for moved, use in starts(asked):
        offer(states, tuple(use[key] for key in keys), (0, 0, 0, -moved))
    for job in asked.jobs:
        after = dict(states)
        for chosen in itertools.product(*(list(bindings(groups, t)) for t in job.tasks for _ in range(t.count))):
            nodes, use = [node for node, _ in chosen], sum((use for _, use in chosen), Counter())
            use["x"] = (job.account == "x") * sum(amount for key, amount in use.items() if key[1] != "cpus")
            spread = {"node": set(nodes), "leaf": {node // 2 for node in nodes}, None: {0}}[job.within]
            if len(spread) == 1 and (gain := value(job, groups, nodes, asked.maximize)) is not None:
                for before, (high, bare, low, moves) in states.items():
                    high, low = round(high + gain * job.priority, 9), round(low + gain * (1 - job.priority), 9)
                    score = (high, bare + (job.priority and not gain), low, moves)
                    offer(after, tuple(taken + use[key] for taken, key in zip(before, keys, strict=True)), score)
        states = after
    high, _, low, moves = max(states.values())
    return high, low, moves


def scores(answer, asked):
    values = {row["priority"]: row[asked.maximize] for row in answer.details["priorities"]}
    return values.get(1, 0), values.get(0, 0), -answer.metrics["moved"]


@pytest.mark.parametrize("seed", [*range(50), 415])
def test_every_method_agrees_with_brute_force(seed, speeds, monkeypatch):
    asked = question(seed, speeds)
    spec, optimum = Spec({"q": asked}), best(asked)
    answer = icdsl.plan(spec).answers["q"]
    assert answer.verified and answer.status == "optimal"
    assert scores(answer, asked) == pytest.approx(optimum)

    direct = icdsl.solve(icdsl.formulate(spec, "q")).answers["q"]
    assert direct.verified and scores(direct, asked)[:2] == pytest.approx(optimum[:2])

    monkeypatch.setattr(lexicographic, "TINY", 0)
    monkeypatch.setattr(lexicographic, "SMALL", 0)
    monkeypatch.setattr(lexicographic, "_LONG_QUEUE", 0 if seed % 2 else 100)
    large = icdsl.plan(spec).answers["q"]
    found, bounds = scores(large, asked), {row["priority"]: row["bound"] for row in large.details["bounds"]}
    assert large.verified and found[0] <= optimum[0] + 1e-9 <= bounds.get(1, 0) + 2e-9
    if found[0] == pytest.approx(optimum[0]):
        assert found[1] <= optimum[1] + 1e-9 <= bounds.get(0, 0) + 2e-9
    assert large.status == "feasible" or found[:2] == pytest.approx(optimum[:2])
