"""`allocate` on twenty signed domains of 500 nodes with 5,000 jobs, beside each domain planning alone.

    python benchmarks/domains.py [--patient] [CASE ...]

With no CASE it runs "federation"; "all" runs every one. The sites and queues are made up, from a fixed seed. Each run
is a process of its own, which reads a spec, verifies the twenty inventories, plans, checks and writes JSON.
`--patient` lifts the time limit of 60 s, so that a busy machine gives the plan that a quiet one would.

The targets: 60 s, 2 GB and a gap of 2%, with at most a tenth of the time spent on verification.
"""

import csv
import json
import random
import resource
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import icdsl
from icdsl.spec import Allocate, Cluster, Device, Domain, Fabric, Nics, Node, Nodes, Running, Spec

DOMAINS, NODES, JOBS, GIB = 20, 500, 5000, 2**30
#: Each type of node: the kind of its devices, how many, its cores, its GiB, and its speed on a typical workload.
NODE_TYPES = {
    "h100": ("gpu", 8, 112, 2048, 1.0),
    "a100": ("gpu", 8, 128, 1024, 0.5),
    "l40s": ("gpu", 4, 64, 512, 0.35),
    "ascend": ("npu", 8, 192, 1536, 0.45),
    "tpu": ("tpu", 4, 208, 448, 0.6),
}
WORKLOADS, TEAMS = 12, 40
#: The gap at which a domain that plans alone stops, and the seconds that it has.
ALONE_GAP, ALONE_LIMIT = 0.02, 3


@dataclass(frozen=True)
class Case:
    #: Whether the sites have several types of node, and the share of nodes on which something runs.
    mixed: bool = True
    busy: float = 0.6
    #: The share of its devices that a domain lends, if it has a limit.
    lend: float | None = 0.15
    #: The share of jobs whose data stays at home, that have replicas to spread, and that have measured speeds.
    resident: float = 0.15
    spread: float = 0.0
    measured: float = 0.5
    priorities: int = 1
    rivals: bool = False
    #: Whether each job asks for its own amounts of cores and memory, and a factor on the size of gangs.
    ragged: bool = False
    scale: int = 1
    #: Nodes to a leaf, and the sizes of gangs if every one must lie within a leaf.
    leaf: int = 20
    gangs: tuple[int, ...] = ()


CASES = {
    "federation": Case(),
    "guarded": Case(spread=0.3, priorities=3, rivals=True),
    "ragged": Case(ragged=True, measured=0),
    "open": Case(lend=None, resident=0),
    "ranked": Case(lend=None, resident=0, priorities=3),
    "uniform": Case(mixed=False, busy=0, lend=None, resident=0, measured=0, scale=2),
    "leafy": Case(mixed=False, busy=0.2, lend=None, resident=0, measured=0, leaf=10, gangs=(2, 3, 4, 6, 7, 8)),
}


def site(case: Case, rng: random.Random) -> Cluster:
    """Each leaf has one of up to four types of node."""
    names = ["h100"]
    if case.mixed:
        names = [rng.choice(("h100", "a100")), *rng.sample(list(NODE_TYPES), rng.randint(1, 3))]
    leaves = [rng.choice([names[0], *names]) for _ in range(NODES // case.leaf)]
    groups, running = [], []
    for name in dict.fromkeys(leaves):
        kind, devices, cpus, memory, _ = NODE_TYPES[name]
        device, nics = Device(name=name, kind=kind), Nics(bandwidth=50e9)
        node = Node(device=device, devices=devices, cpus=cpus, memory=memory * GIB, nics=nics)
        groups.append(Nodes(name=name, type=node, count=case.leaf * leaves.count(name)))
        for host in (host for host in groups[-1].node_names() if rng.random() < case.busy):
            held = tuple(rng.sample(range(devices), rng.choice((1, 2, 2, 3, 4, devices, devices))))
            cpus, memory = len(held) * rng.randint(4, 12), len(held) * rng.randint(16, 96) * GIB
            team = f"team{rng.randrange(TEAMS)}"
            running.append(Running(name=f"on-{host}", node=host, devices=held, account=team, cpus=cpus, memory=memory))
    fabric = Fabric(shape="leaf_spine", nodes_per_leaf=case.leaf)
    return Cluster(name="hall", nodes=tuple(groups), running=tuple(running), fabric=fabric)


def job(case: Case, rng: random.Random) -> dict[str, Any]:
    """Training gangs, services and notebooks. Some domains have many times the queue of others."""
    home = f"d{rng.choices(range(DOMAINS), [1 / (3 + at) for at in range(DOMAINS)])[0]}"
    row: dict[str, Any] = {"home": home, "priority": rng.randrange(case.priorities), "share": 1}
    row |= {"account": f"team{rng.randrange(TEAMS)}", "domains": home * (rng.random() < case.resident)}
    if (sort := rng.random()) < 0.45:
        count, devices = rng.choice((1, 2, 2, 2, 4, 4, 4, 8, 8, 16)) * case.scale, rng.choice((4, 8, 8))
        row["within"] = rng.choice(("leaf", "leaf", "domain", "") if count <= 8 else ("domain", ""))
        if case.gangs:
            count, devices, row["within"] = rng.choice(case.gangs), 8, "leaf"
        row["workload"] = f"net{rng.randrange(WORKLOADS)}" * (rng.random() < case.measured)
    elif sort < 0.8:
        count, devices = rng.choice((1, 2, 3, 4, 6)), rng.choice((1, 1, 2, 4))
        row["spread"] = rng.choice(("node", "leaf")) * (rng.random() < case.spread)
    else:
        count, devices, row["share"] = 1, 1, rng.choice((0.25, 0.5, 1))
    kinds = rng.choice(("gpu", "gpu", "gpu|npu", "gpu|tpu", "")) if case.mixed else ""
    cpus, memory = (rng.randint(2, 14), rng.randint(8, 110)) if case.ragged else rng.choice(((6, 48), (12, 96)))
    size = devices * row["share"]
    row |= {"count": count, "devices": devices, "kinds": kinds, "cpus": cpus * size, "memory": f"{memory * size} GiB"}
    return row | {"value": round(count * size * rng.lognormvariate(0, 0.5), 2)}


def write_table(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def declarations(case: Case, folder: Path, rng: random.Random) -> Iterator[str]:
    """Each domain's block, once its key and its signed inventory are written."""
    from icdsl.api.signing import statement_about
    from icdsl.trust import keys
    from icdsl.trust.signed import signed

    now = datetime.now(UTC).replace(microsecond=0)
    for at in range(DOMAINS):
        cluster, name = site(case, rng), f"d{at}"
        keys.generate(folder / f"{name}.key", folder / f"{name}.pub")
        statement = statement_about([cluster], f"{name}.example", 1, now, now + timedelta(days=1))
        (folder / f"{name}.json").write_text(signed(statement, [keys.read_private(folder / f"{name}.key")]))
        lend = "" if case.lend is None else f", lend {{ devices = {round(case.lend * cluster.device_count)} }}"
        yield f'domain {name} {{ name = "{name}.example", inventory = "{name}.json", keys = ["{name}.pub"]{lend} }}'


def write(case: Case, folder: Path) -> None:
    rng = random.Random(0)
    lines = list(declarations(case, folder, rng))
    write_table(folder / "jobs.csv", [{"name": f"job{at}", **job(case, rng)} for at in range(JOBS)])
    speeds = [
        {"job_type": f"net{at}", "gpus": 8}
        | {name: round(each[-1] * rng.uniform(0.7, 1.3), 2) for name, each in NODE_TYPES.items()}
        for at in range(WORKLOADS)
    ]
    write_table(folder / "speeds.csv", speeds)
    fields = ['jobs = "jobs.csv"', f"on = [{', '.join(f'd{at}' for at in range(DOMAINS))}]"]
    fields += ['speeds = "speeds.csv"'] * bool(case.measured)
    fields += ['separate rivals { teams = ["team0", "team1", "team2"] }, isolate = ["team3"]'] * case.rivals
    (folder / "all.icn").write_text("\n".join([*lines, f"allocate q {{ {', '.join(fields)} }}\n"]))


def together(folder: Path, patience: int) -> dict[str, float]:
    """Verification is timed first, while nothing is remembered, and its time is a part of the whole."""
    began, used = time.perf_counter(), time.process_time()
    from icdsl.trust.signed import trust

    for at in range(DOMAINS):
        files: dict[str, Any] = {"inventory": folder / f"d{at}.json", "keys": (folder / f"d{at}.pub",)}
        trust(Domain(name=f"d{at}.example", **files), datetime.now(UTC))
    verifying = time.process_time() - used
    result = icdsl.plan(icdsl.load(folder / "all.icn"), time_limit=60 * patience)
    (folder / "plan.json").write_text(json.dumps(result.to_dict()))
    answer = result.answers["q"]
    assert answer.verified and answer.objective and answer.baseline
    return {
        "seconds": time.perf_counter() - began,
        "cpu": time.process_time() - used,
        "verifying": verifying,
        "megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "value": answer.objective.value,
        "bound": answer.objective.bound,
        "first": answer.baseline.value,
        **{name: answer.metrics[name] for name in ("admitted", "spanning")},
    }


def alone(folder: Path, patience: int) -> float:
    """Each domain plans its own jobs on its own nodes. The plans are then joined, and valued as the pooled one is."""
    from icdsl.questions.allocate.validate import jobs_of

    spec = icdsl.load(folder / "all.icn")
    question = spec.declarations["q"]
    assert isinstance(question, Allocate)
    jobs, plan = jobs_of(question)[0], {"placements": list[Any](), "refused": list[Any]()}
    for domain in question.on:
        own = replace(question, on=(domain,), jobs=tuple(each for each in jobs if each.home == domain.name))
        answer = icdsl.plan(Spec({"q": own}), time_limit=ALONE_LIMIT * patience, gap=ALONE_GAP).answers["q"]
        placements = answer.plan["placements"]
        plan["placements"] += [each | {"cluster": f"{domain.name}.hall"} for each in placements]
        plan["refused"] += answer.plan["refused"]
    joined = icdsl.verify(spec, {"format": 1, "answers": {"q": {"question": "allocate", "plan": plan}}}).answers["q"]
    # A domain alone refuses jobs that would displace lower priorities in another.
    assert {each.code for each in joined.findings if each.severity == "error"} <= {"priority-inverted"}
    return joined.metrics["value"]


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--one"]:
        print(json.dumps(together(Path(arguments[1]), int(arguments[2]))))
        return
    patience = 10 if "--patient" in arguments else 1
    arguments = [each for each in arguments if each != "--patient"]
    if not set(arguments) <= {"all", *CASES}:
        sys.exit(__doc__)
    columns = ("Bound", "Each alone", "First fit", "icdsl", "Admitted", "Spanning", "Seconds", "CPU seconds")
    print("|", " | ".join(("Case", *columns, "Verifying", "MB")), "|\n|---|" + "--:|" * 10)
    for name in CASES if "all" in arguments else arguments or ["federation"]:
        with TemporaryDirectory() as scratch:
            write(CASES[name], Path(scratch))
            done = subprocess.run(
                [sys.executable, __file__, "--one", scratch, str(patience)], stdout=subprocess.PIPE, check=True
            )
            found = json.loads(done.stdout) | {"alone": alone(Path(scratch), patience)}
        cells = [name, f"{found['bound']:,.0f}"]
        cells += [f"{1 - found[each] / found['bound']:.2%}" for each in ("alone", "first", "value")]
        cells += [f"{found[each]:,.0f}" for each in ("admitted", "spanning", "seconds", "cpu")]
        cells += [f"{found['verifying'] / found['cpu']:.1%}", f"{found['megabytes']:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
