"""The shell script that starts each node's part of a plan."""

import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from icdsl.base.diagnostics import Diagnostic
from icdsl.exports.directives import HOST
from icdsl.exports.experts.placement import warning
from icdsl.exports.manifests import GIVE_NAMES
from icdsl.exports.serving import routers
from icdsl.exports.serving.servers import Deployment

_HEAD = """\
#!/bin/sh
# Starts this node's part of the plan with {engine}. Run it on every node: MODEL=CHECKPOINT sh SCRIPT [NODE]
# Clients connect to port {port} of the first node below.
: "${{MODEL:?set MODEL to the path or the Hugging Face name of the checkpoint}}"
{draft}node=${{1:-$(hostname -s)}}
case $node in
"""
_DRAFT = ': "${DRAFT:?set DRAFT to the path or the Hugging Face name of the draft model}"\n'
_TAIL = """\
*)
  printf 'the plan has nothing for the node %s\\n' "$node" >&2
  exit 2
  ;;
esac
wait
"""


def write(deployment: Deployment) -> str:
    engine, lines = deployment.engine, defaultdict[str, list[str]](list)
    for index, server in enumerate(deployment.servers):
        for rank, process in enumerate(server.processes):
            part = f", part {rank + 1} of {len(server.processes)}" * (len(server.processes) > 1)
            lines[process.host] += [f"# replica {index} ({server.replica.role}){part}"]
            if command := engine.command(deployment, server, process):
                devices = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, process.devices))}
                lines[process.host] += replace(command, environment={**devices, **command.environment}).lines()
                lines[process.host][-1] += " &"
            else:
                lines[process.host][-1] += ", which its first node starts"
    for name, command in routers.commands(deployment).items() if deployment.routed else ():
        *setup, start = command.lines()
        lines[deployment.servers[0].head.host] += [f"# the {name}", *setup, f"{start} &"]
    cases = (
        f"({shlex.quote(host)})\n" + "".join(f"  {line}\n" for line in (*own, ";;")) for host, own in lines.items()
    )
    head = _HEAD.format(engine=engine.title, port=deployment.port, draft=_DRAFT * ("DRAFT" in deployment.paths))
    return head + "".join(cases) + _TAIL


def advice(deployment: Deployment) -> Iterator[Diagnostic]:
    yield from deployment.advice()
    if odd := next((host for host in deployment.hosts if not HOST.fullmatch(host)), None):
        yield warning("not-a-host", f"{odd!r} is not a host name, so the other nodes cannot reach it", GIVE_NAMES)
