"""All that an export needs beside the plan. What is left at its default is left out."""

from typing import Any

from icdsl.questions.allocate.problem import Plan, Problem
from icdsl.questions.allocate.tenancy import guarded_teams
from icdsl.spec import Allocate
from icdsl.spec.hosts import DeviceType

_OF_JOBS = ("partition", "account", "namespace", "time_limit")
_OF_TASKS = ("count", "cpus", "memory", "command", "image", "tolerations")


def facts(problem: Problem, plan: Plan) -> dict[str, Any]:
    """The admitted jobs and their nodes. A node's `devices` are indexes into `types`.

    `clusters` has the name that its owner gives each cluster that the plan calls otherwise.
    """
    admitted = {placement.job for placement in plan.placements}
    groups: dict[int, dict[str, Any]] = {}
    jobs, guarded = {}, _guarded(problem.question)
    for job in problem.jobs:
        if job.name in admitted:
            if id(job.tasks) not in groups:
                groups[id(job.tasks)] = {tasks.name: _given(tasks, _OF_TASKS) for tasks in job.tasks}
            jobs[job.name] = {**_given(job, _OF_JOBS), "tasks": groups[id(job.tasks)]}
            if job.team in guarded:
                jobs[job.name] |= guarded[job.team]
    types: dict[DeviceType, int] = {}
    nodes: dict[str, dict[str, Any]] = {}
    for cluster, name in dict.fromkeys((placement.cluster, placement.node) for placement in plan.placements):
        host = problem.hosts[problem.host_index[cluster, name]]
        devices = [types.setdefault(each, len(types)) for each in host.devices]
        nodes.setdefault(cluster, {})[name] = {"devices": devices, **_given(host, ("taints", "partitions"))}
    described = [{"kind": each.kind, "name": each.name, "resource": each.resource} for each in types]
    renamed = {site.name: site.cluster.name for site in problem.sites if site.name != site.cluster.name}
    return {"jobs": jobs, "nodes": nodes, "types": described} | ({"clusters": renamed} if renamed else {})


def _guarded(question: Allocate) -> dict[str | None, dict[str, Any]]:
    """Each team that has rivals: whether all others are, and those that are named with it."""
    found: dict[str | None, dict[str, Any]] = {}
    for team in guarded_teams(question):
        rivals = {other for each in question.separate if team in each.teams for other in each.teams} - {team}
        found[team] = {"team": team, "isolated": team in question.isolate, "rivals": sorted(rivals)}
    return found


def _given(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    values = ((name, getattr(record, name)) for name in names)
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values if value}
