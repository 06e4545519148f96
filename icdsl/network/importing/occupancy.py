"""Lays running jobs on their nodes.

A `running` block that names an unknown node, or holds more than is left, is an error. In a file it is a warning, since
two listings are never taken at the same moment. Busy devices that are only counted take the lowest indexes. A busy node
stays busy though no job is listed on it. A Slurm node with no free CPU has no free device, since every Slurm job takes
a CPU.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from icdsl.base import hostlist, limits
from icdsl.base.diagnostics import Span, SpecError, suggest
from icdsl.readers.inventory.listing import DeviceCount, Listing, NodeAllocation, matching
from icdsl.spec.cluster import MOST_DEVICES, Running
from icdsl.spec.hosts import Host, Tenant
from icdsl.spec.selectors import counts_of

#: Shares are sums of decimal fractions.
_ROUNDING = 1e-9


def declared_claims(blocks: Iterable[Running]) -> Iterator[NodeAllocation]:
    total = 0
    for block in blocks:
        try:
            nodes = hostlist.expand(block.node)
        except ValueError as error:
            message = f"`node` is not a host range: {error}"
            raise SpecError(block.diagnostic("node", "bad-host-range", message)) from None
        if (total := total + len(nodes)) > MOST_DEVICES:
            raise SpecError(block.diagnostic("node", "too-large", f"at most {MOST_DEVICES:,} tasks may be running"))
        where = block.origin.span if block.origin else Span(f"running {block.name}")
        devices = (DeviceCount(len(block.devices), indexes=block.devices),) if block.devices else ()
        amounts = (block.share, block.cpus, block.memory, block.account, block.movable)
        terms = (counts_of(block.extended), block.priority, block.value, block.preemptible is not False, block.ends)
        tenant = Tenant(block.name, (), *amounts, *terms)
        yield from (NodeAllocation(tenant, node, where, devices) for node in dict.fromkeys(nodes))


def occupy(nodes: Listing, claims: Iterable[NodeAllocation], log: Listing, *, declared: bool) -> dict[str, Host]:
    """The nodes that the claims change. What a node says is in use and what the claims hold are never added: the
    larger stands. A claim that cannot be met is an error if it is `declared`, and a warning if a scheduler printed it.
    """
    hosts, report = nodes.hosts, log.error if declared else log.warn
    by_node: dict[str, list[NodeAllocation]] = defaultdict(list)
    unknown = 0
    for claim in claims:
        if claim.node in hosts:
            by_node[claim.node].append(claim)
        elif (unknown := unknown + 1) <= limits.ERRORS:
            message = f"`{claim.tenant.name}` runs on `{claim.node}`, which the cluster does not have"
            report("unknown-node", message, claim.where, suggest(claim.node, hosts) if unknown < 4 else None)
    changed = {}
    for name, own in by_node.items():
        host = hosts[name]
        left = [1.0] * len(host.devices)
        tenants, cpus, memory = list[Tenant](), 0.0, 0.0
        for claim in sorted(own, key=lambda claim: not any(each.indexes for each in claim.devices)):
            tenant, (indexes, lack) = claim.tenant, _take(host, claim, left, log)
            if name in nodes.time_sliced and not declared:
                lack = None
            size = tenant.memory if tenant.memory < math.inf else max(0.0, (host.memory or 0.0) - memory)
            cpus, memory = round(cpus + tenant.cpus, 6), memory + size
            for what, used, capacity in (("CPUs", cpus, host.cpus), ("memory", memory, host.memory)):
                if capacity is not None and used > capacity * (1 + _ROUNDING):
                    lack = lack or f"more {what} than `{name}` has left"
            for what, count in tenant.extended if declared else ():
                if count > replace(host, running=tuple(tenants)).free_of(what):
                    lack = lack or f"more `{what}` than `{name}` has left"
            if lack:
                report("overcommitted", f"`{tenant.name}` holds {lack}", claim.where, None)
            tenants.append(replace(tenant, devices=indexes, memory=size))
        changed[name] = replace(
            host,
            free=_free(host, left, name in nodes.indexed),
            used_cpus=max(cpus, host.used_cpus),
            used_memory=max(memory, host.used_memory),
            running=tuple(tenants),
        )
    return changed


def filled(host: Host, unmeasured: Collection[str]) -> Host:
    """The node with all of each of these in use."""
    return replace(
        host,
        free=(0.0,) * len(host.free) if "devices" in unmeasured else host.free,
        used_cpus=host.cpus if host.cpus and "CPUs" in unmeasured else host.used_cpus,
        used_memory=host.memory if host.memory and "memory" in unmeasured else host.used_memory,
    )


def _take(host: Host, claim: NodeAllocation, left: list[float], log: Listing) -> tuple[tuple[int, ...], str | None]:
    """Takes the claim's devices out of `left`. Returns them, and what could not be had."""
    taken: list[int] = []
    share, lack = claim.tenant.share, None
    for wanted in claim.devices:
        if wanted.indexes is not None:
            found = [index for index in wanted.indexes if index < len(left)]
            if len(found) < len(wanted.indexes):
                lack = f"device {max(wanted.indexes)}, and `{host.name}` has {len(left)}, numbered from 0"
            elif short := [index for index in found if left[index] < share - _ROUNDING]:
                lack = f"more of `{host.name}/{short[0]}` than other running jobs leave"
        else:
            pool = matching(host.devices, wanted) if wanted.kind else range(len(left))
            roomy = [index for index in pool if left[index] >= share - _ROUNDING and index not in taken]
            found = sorted(roomy, key=lambda index: (host.free[index], left[index]))[: wanted.count]
            log.assume("the running jobs' file does not say which devices each holds: the lowest indexes are assumed")
            if len(found) < wanted.count:
                lack = f"more devices than `{host.name}` has left"
        for index in found:
            left[index] = max(0.0, round(left[index] - share, 9))
        taken += found
    return tuple(sorted(taken)), lack


def _free(host: Host, left: list[float], indexed: bool) -> tuple[float, ...]:
    """Where the node gives only a count of busy devices, the claims' devices are among them."""
    if indexed:
        return tuple(map(min, host.free, left))
    free = list(left)
    for kind in dict.fromkeys(host.devices):
        own = [index for index, each in enumerate(host.devices) if each == kind]
        excess = sum(left[index] - host.free[index] for index in own)
        for index in own:
            part = min(free[index], max(0.0, excess))
            free[index], excess = round(free[index] - part, 9), excess - part
    return tuple(free)
