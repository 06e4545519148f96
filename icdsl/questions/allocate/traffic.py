"""What the network does to the admitted jobs. The simulator is imported only if one of them has traffic."""

from collections import defaultdict
from dataclasses import asdict, replace

from icdsl.answer import Answer, Finding
from icdsl.base.budget import Budget
from icdsl.base.units import SHARE, show
from icdsl.questions.allocate.problem import Placement, Plan, Problem, Site
from icdsl.questions.cluster import UNKNOWN_TRAFFIC, validate_network
from icdsl.questions.options import Options
from icdsl.spec import Cluster, Job

#: A job that is slowed by this factor gets a warning.
_SLOWED = 1.1
_MOST_WARNINGS = 10


def with_traffic(problem: Problem, plan: Plan, answer: Answer, options: Options, budget: Budget) -> Answer:
    """The answer with each job's slowdown and shared links, and with the cost of the fabrics."""
    senders = {job.name: job for job in problem.jobs if job.model or job.traffic}
    placed: dict[str, list[Placement]] = defaultdict(list)
    for placement in plan.placements if senders else ():
        if placement.job in senders:
            placed[placement.job].append(placement)
    local: dict[str, list[tuple[Job, list[Placement]]]] = defaultdict(list)
    for name, own in placed.items():
        if len({placement.cluster for placement in own}) == 1:
            local[own[0].cluster].append((senders[name], own))
        else:
            answer = _skipped(answer, f"`{name}` spans clusters, and nothing describes the links between them")
    for site in problem.sites:
        if site.name in local:
            answer = _simulated(problem, site, local[site.name], answer, options, budget)
    return _with_bills(problem, _with_slowdowns(answer))


def _simulated(
    problem: Problem,
    site: Site,
    jobs: list[tuple[Job, list[Placement]]],
    answer: Answer,
    options: Options,
    budget: Budget,
) -> Answer:
    cluster, assumptions = problem.sources.wiring(site) if problem.sources else (site.cluster, [])
    if mistake := next((found for found in validate_network(cluster) if found.severity == "error"), None):
        return _skipped(answer, f"the traffic in `{site.name}` is not simulated: {mistake.message}")
    from icdsl.questions.allocate.traffic_run import contend
    from icdsl.sim.engine import Stopped

    budget.report(f"simulating the jobs in `{site.name}` together")
    try:
        result = contend(site, cluster, jobs, options, budget)
    except Stopped:
        return _skipped(answer, f"the simulation of `{site.name}` was cancelled")
    for reason in result.skipped:
        answer = _skipped(answer, reason)
    if result.run is None:
        return answer
    assumptions += result.run.simulation.network.assumptions
    assumptions += [UNKNOWN_TRAFFIC] * any(host.is_busy or host.used_cpus for host in site.hosts)
    worst = {name: max(figure, answer.metrics.get(name, figure)) for name, figure in result.run.metrics.items()}
    return replace(
        answer,
        metrics={**answer.metrics, **worst},
        findings=(*answer.findings, *result.run.findings),
        assumptions=tuple(dict.fromkeys((*answer.assumptions, *assumptions))),
        details={**answer.details, "traffic": [*answer.details.get("traffic", ()), *map(asdict, result.jobs)]},
    )


def _skipped(answer: Answer, message: str) -> Answer:
    return replace(answer, findings=(*answer.findings, Finding("warning", "not-simulated", message)))


def _with_slowdowns(answer: Answer) -> Answer:
    if not (jobs := sorted(answer.details.get("traffic", ()), key=lambda job: -job["slowdown"])):
        return answer
    findings = [
        Finding(
            "warning",
            "job-slowed",
            f"a step of `{job['job']}` takes {show(job['slowdown'] - 1, SHARE)} longer than alone: it shares "
            f"{job['links'][0]} with {', '.join(f'`{name}`' for name in job['shares_with'][:4])}",
        )
        for job in jobs[:_MOST_WARNINGS]
        if job["slowdown"] >= _SLOWED
    ]
    metrics = {**answer.metrics, "slowdown": jobs[0]["slowdown"]}
    return replace(answer, metrics=metrics, findings=(*answer.findings, *findings))


def _with_bills(problem: Problem, answer: Answer) -> Answer:
    """Of the fabrics that are declared with their NICs."""
    if not (clusters := [site.cluster for site in problem.sites if _is_wired(site.cluster)]):
        return answer
    from icdsl.bill import bill_of
    from icdsl.graphs.topology import Topology

    bills = [bill_of(Topology(cluster)) for cluster in clusters]
    totals = {"network_cost": sum(bill.cost for bill in bills), "network_power": sum(bill.power for bill in bills)}
    return replace(
        answer,
        metrics={**answer.metrics, **totals},
        findings=(*answer.findings, *(finding for bill in bills for finding in bill.findings)),
        assumptions=tuple(dict.fromkeys((*answer.assumptions, *(each for bill in bills for each in bill.assumptions)))),
    )


def _is_wired(cluster: Cluster) -> bool:
    return bool(cluster.fabric and cluster.nodes) and all(group.type.nics for group in cluster.nodes)
