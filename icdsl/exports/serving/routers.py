"""The router that a plan was simulated with, as `vllm-router` and SGLang's router take it.

A plan with no `router` goes round like replicas, and picks the less loaded of two others. No engine's router has
weights, so HAProxy stands before the replicas that decode in a plan that needs them.
"""

import shlex
from collections.abc import Callable, Sequence

from icdsl.exports.serving.commands import OPTIONS, Command
from icdsl.exports.serving.servers import ROLES, Deployment, Server
from icdsl.questions.serve.plan import Router

#: For a target whose own router cannot follow prefixes as the plan's does.
NO_PREFIXES = (
    "its router has no thresholds for following a prefix, and the plan was simulated with them",
    "set `balance_abs_threshold` to 0 and `balance_rel_threshold` to 1 in `plan.router`, and run `icdsl verify`",
)
#: HAProxy's largest weight, and how long it lets a request or a reply be silent.
_MOST_WEIGHT, _PATIENCE = 256, "1h"


def commands(deployment: Deployment) -> dict[str, Command]:
    """What stands before the replicas, by name. Clients connect to the last."""
    found = {"balancer": _balancer(deployment)} if deployment.weighted else {}
    return found if found and deployment.of("both") else found | {"router": deployment.engine.router(deployment)}


def urls(deployment: Deployment, role: str) -> list[str]:
    """Where a disaggregated plan's router finds the replicas of a role."""
    if role == "decode" and deployment.weighted:
        return [f"http://{_inner_address(deployment)}"]
    return [deployment.url(each) for each in deployment.of(role)]


def _inner_address(deployment: Deployment) -> str:
    return f"127.0.0.1:{deployment.port - 1}"


def _balancer(deployment: Deployment) -> Command:
    """Weighted least connections. Each token is passed on as it comes."""
    servers = deployment.decoding
    address = f":{deployment.port}" if deployment.of("both") else _inner_address(deployment)
    lines = ["listen replicas", f"bind {address}", "mode http", "option http-no-delay"]
    lines += ["balance leastconn", "timeout connect 10s", f"timeout client {_PATIENCE}", f"timeout server {_PATIENCE}"]
    scale = min(1, _MOST_WEIGHT / max(each.replica.concurrency for each in servers))
    for index, server in enumerate(servers):
        where = shlex.quote(deployment.url(server).removeprefix("http://"))
        lines.append(f"server r{index} {where} weight {max(1, round(scale * server.replica.concurrency))} check")
    return Command(["haproxy", "-f", OPTIONS], options=lines)


def follows_prefixes(deployment: Deployment) -> bool:
    """If not, it goes round the replicas, or picks one with the fewest requests in flight."""
    router = deployment.router or Router()
    uneven = router.balance_abs_threshold > 0 or router.balance_rel_threshold > 1
    choice = any(len(deployment.of(role)) > 1 for role in ("both", *ROLES))
    return router.policy == "cache_aware" and uneven and choice


def round_robin(deployment: Deployment) -> bool:
    return (deployment.router or Router()).policy == "round_robin"


def flags(deployment: Deployment, prefill: Callable[[Server], Sequence[object]] = lambda _: ()) -> list[object]:
    """`prefill` gives what follows the URL of one `--prefill`."""
    router, url = deployment.router, deployment.url
    found: list[object] = ["--host", "0.0.0.0", "--port", deployment.port]
    if router and router.policy == "cache_aware":
        found += ["--cache-threshold", router.cache_threshold, "--balance-abs-threshold", router.balance_abs_threshold]
        found += ["--balance-rel-threshold", router.balance_rel_threshold]
    if both := deployment.of("both"):
        return [*found, "--policy", _policy(router, both), "--worker-urls", *map(url, both)]
    found += ["--policy", router.policy if router else "round_robin"]
    found += [word for role in ROLES for word in (f"--{role}-policy", _policy(router, deployment.of(role)))]
    found += [word for each in deployment.of("prefill") for word in ("--prefill", url(each), *prefill(each))]
    return found + [word for each in urls(deployment, "decode") for word in ("--decode", each)]


def _policy(router: Router | None, servers: Sequence[Server]) -> str:
    """Where the plan has no router, replicas that differ need one that looks at their load."""
    alike = len({(each.replica.parallel, each.replica.concurrency) for each in servers}) == 1
    return router.policy if router else "round_robin" if alike else "power_of_two"
