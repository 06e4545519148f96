import math
from itertools import permutations, product
from pathlib import Path
from random import Random

import pytest
from queueing.asking import ask, job, refused, spec, starts

import icdsl
from icdsl.questions.queue.bounds import by_busy_time, by_overflow

QUEUE = [job("a", 6, 4), job("wide", 8, 2), job("long", 2, 5), job("short", 2, 1)]


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("fifo", {"a": 0, "wide": 4, "long": 6, "short": 6}),
        ("backfill", {"a": 0, "wide": 4, "long": 6, "short": 0}),
        ("best", {"short": 0, "long": 0, "a": 1, "wide": 5}),
    ],
)
def test_by_hand(policy, expected):
    answer = ask(spec(*QUEUE, policy=policy))
    assert answer.metrics["mean_wait"] == 3600 * sum(expected.values()) / 4
    assert policy == "best" or starts(answer) == expected
    assert (answer.status == "optimal") == (policy == "best") and answer.baseline.value == 9000
    assert answer.metrics["utilization"] == pytest.approx(52 * 3600 / 8 / answer.metrics["makespan"])


def least_wait(jobs, nodes):
    """Every order and every node, each job at the first moment at which it fits."""
    best = math.inf
    for order, places in product(permutations(jobs), product(range(nodes), repeat=len(jobs) - 1)):
        runs, total = [], 0
        for (submit, hours, size), node in zip(order, (0, *places), strict=True):
            own = [run for run in runs if run[0] == node]
            for start in sorted({submit, *(end for _, _, end, _ in own if end > submit)}):
                moments = [start, *(begin for _, begin, _, _ in own if start < begin < start + hours)]
                if all(size + sum(x[3] for x in own if x[1] <= at < x[2]) <= 8 for at in moments):
                    break
            runs.append((node, start, start + hours, size))
            total += start - submit
        best = min(best, total)
    return best


@pytest.mark.parametrize("seed", range(8))
def test_small_queues_match_brute_force(seed):
    chance, nodes, spread = Random(seed), 1 + seed % 2, 3 * (seed > 5)
    jobs = [(chance.randint(0, spread), chance.randint(1, 4), chance.randint(3, 8)) for _ in range(4)]
    declared = (job(f"j{at}", size, hours, more=f"submit = {when} h") for at, (when, hours, size) in enumerate(jobs))
    objective, least = ask(spec(*declared, nodes=nodes)).objective, least_wait(jobs, nodes)
    assert objective.bound == pytest.approx(least * 900, rel=1e-3, abs=1e-3)
    assert objective.value >= least * 900 if spread else objective.value == least * 900
    assert max(bound(sorted(jobs), 8 * nodes, []) for bound in (by_overflow, by_busy_time)) <= least + 1e-9


def history(tmp_path, rows, policy="best", nodes=2):
    lines = (",".join(map(str, (f"j{at}", *row))) for at, row in enumerate(rows))
    (tmp_path / "jobs.csv").write_text("\n".join(["name,submit_s,duration_s,time_limit_s,gpus", *lines]))
    return ask(spec(nodes=nodes, policy=policy).replace("[]", '"jobs.csv"'), tmp_path)


@pytest.mark.parametrize("policy", ["best", "backfill"])
def test_no_policy_sees_the_future(tmp_path, policy, monkeypatch):
    monkeypatch.setattr("icdsl.questions.queue.horizon._SOLVES", 0)
    monkeypatch.setattr("icdsl.questions.queue.horizon._TRIALS", 500)
    chance, cut = Random(0), 3000
    rows = [(100 * at, x := chance.randint(50, 900), 3 * x, chance.choice([1, 4, 8, 12])) for at in range(60)]
    before = {run["job"]: run for run in history(tmp_path, rows, policy).plan["runs"] if run["start"] < cut}
    ended = {name for name, run in before.items() if run["end"] <= cut}
    other = [x if f"j{at}" in ended else (x[0], x[2], *x[2:]) for at, x in enumerate(rows) if x[0] <= cut]
    after = {name: hours for name, hours in starts(history(tmp_path, other, policy)).items() if hours < cut / 3600}
    assert len(before) > len(ended) > 5 and after == {name: run["start"] / 3600 for name, run in before.items()}


def test_a_stream_of_small_jobs_starves_no_gang(tmp_path):
    rows = [(0, 600, 600, 8), (1, 600, 600, 16), *((50 * at, 400, 400, 2) for at in range(1, 200))]
    assert starts(history(tmp_path, rows))["j1"] * 3600 < 5000


def test_the_largest_jobs_leave_room_for_the_rest(tmp_path):
    rows = [(0, 3000, 3000, 16), *((at, 10, 10, 1) for at in range(1, 500))]
    rows += [(5000, 9e5, 9e5, 8), (5001, 9e5, 9e5, 8), (5002, 10, 10, 1)]
    found = starts(history(tmp_path, rows))
    assert found["j502"] * 3600 == 5002 and 1.5 < found["j501"] < 24


def test_what_a_job_waits_for():
    jobs = [job("a", 1, 1), job("b", 1, 1, more='after = [a, "r"]'), job("c_", 1, 1, more="submit = 3 h")]
    jobs += [job("alone", 1, 1, tasks="exclusive = true", more="submit = 1 s")]
    running = 'running r { node = "n-0", devices = [0], ends = 2 h }'
    assert starts(ask(spec(*jobs, cluster=running, policy="fifo"))) == {"a": 0, "b": 2, "alone": 3, "c_": 4}


def test_quotas_and_shares_hold_at_every_moment():
    jobs = [job(f"j{at}", 1, 1, tasks="share = 60 %", more='account = "x"') for at in range(3)]
    answer = ask(spec(*jobs, job("big", 2, 1, more='account = "x"'), more="quota x { devices = 1.5 }", policy="fifo"))
    assert starts(answer) == {"j0": 0, "j1": 0, "j2": 1} and refused(answer) == {"big": "over-quota"}


def test_jobs_that_never_run_are_refused_and_the_rest_go_on():
    jobs = [job("huge", 8, 1, count=3), job("next", 1, 1, more="after = [huge]"), job("pair", 8, 1, count=2)]
    jobs += [job("a", 8, 2, more="priority = 1"), job("late", 8, 1, more="deadline = 2 h"), job("fine", 8, 1)]
    answer = ask(spec(*jobs, nodes=2, cluster='running r { node = "n-0", devices = [0] }', policy="fifo"))
    assert refused(answer) == {"huge": "no-fit", "next": "not-eligible", "pair": "nodes-busy", "late": "deadline"}
    reasons = {each["job"]: each["reason"] for each in answer.plan["refused"]}
    assert "24 devices, and the nodes have 16" in reasons["huge"] and "`huge`, which cannot run" in reasons["next"]
    assert starts(answer) == {"a": 0, "fine": 2} and "jobs-refused" in {each.code for each in answer.findings}


def test_a_deadline_goes_first():
    answer = ask(spec(job("short", 8, 1), job("due", 8, 5, more="deadline = 5 h")))
    assert starts(answer) == {"due": 0, "short": 5} and "other-jobs" in {each.code for each in answer.findings}


def test_preemption():
    jobs = [job("low", 4, 4, more="preemptible = true"), job("high", 8, 1, more="submit = 1 h, priority = 1")]
    running = 'running r { node = "n-0", devices = [0], ends = 3 h }'
    assert starts(ask(spec(*jobs, cluster=running))) == {"high": 3, "low": 4}
    answer = ask(spec(*jobs, cluster=running, more="preempt = true"))
    assert starts(answer) == {"high": 1, "low": 2} and answer.metrics["preempted"] == 2
    assert answer.plan["preempted"] == [{"job": "r", "at": 3600}]


def test_a_gang_across_domains_starts_together_on_a_reservation():
    text = """
    cluster e { nodes n { type = std.dgx_h100, count = 1 }, running r { node = "n-0", devices = [0], ends = 2 h } }
    cluster w { nodes n { type = std.dgx_h100, count = 1 } }
    domain east { clusters = [e] }
    domain west { clusters = [w], lend { devices = 8 } }
    queue q { jobs = [gang, local, long], on = [east, west], policy = "backfill" }
    """
    jobs = [job("gang", 8, 1, count=2), job("local", 8, 1, count=2, more='within = "domain"'), job("long", 8, 3)]
    answer = ask(text + "\n".join(jobs))
    assert starts(answer) == {"gang": 2, "long": 3} and refused(answer) == {"local": "no-fit"}
    assert refused(ask(text.replace("devices = 8", "devices = 4") + "\n".join(jobs)))["gang"] == "not-lent"


def test_a_callers_own_constraint():
    formulation = icdsl.formulate(icdsl.loads(spec(job("a", 8, 1), job("b", 8, 2))), "q")
    formulation.problem += formulation.decisions["b"][formulation.fixed["times"]["b"].index(0)] == 1
    assert starts(icdsl.solve(formulation).answers["q"]) == {"b": 0, "a": 2}


def test_a_milp_past_its_limit_is_refused():
    jobs = (job(f"j{at}", 8, 1 + 2**at / 1000) for at in range(16))
    with pytest.raises(icdsl.SpecError, match="limit of 200,000"):
        icdsl.formulate(icdsl.loads(spec(*jobs)), "q")


def test_a_reservation_starts_on_time_though_the_job_before_it_has_given_way():
    example = icdsl.load(Path(__file__).parents[2] / "specs" / "queue.icn", params={"cap": 16})
    assert icdsl.plan(example, only="day").answers["day"].verified
