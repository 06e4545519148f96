"""Leaves out what a domain's `revoked` names, with all beneath it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from icdsl.answer import Finding
from icdsl.base.diagnostics import suggest
from icdsl.readers.survey import counted
from icdsl.spec.domain import Domain
from icdsl.spec.hosts import Host
from icdsl.trust.holdings import Holding, Resource
from icdsl.trust.identifiers import lineage, of_device

REVOKED = "revoked"


def revokers(revoked: Collection[str], holding: Holding, resource: Resource, device: int | None = None) -> list[str]:
    """Those of `revoked` that cover the node, or that device of it."""
    names: Sequence[str] = holding.spellings(resource)
    if device is not None:
        names = [of_device(name, resource.host.devices[device].kind, device) for name in names]
    return list(dict.fromkeys(each for name in names for each in lineage(name) if each in revoked))


def without_revoked(domain: Domain, holdings: tuple[Holding, ...]) -> tuple[tuple[Holding, ...], list[Finding]]:
    """A revoked node is down, and a revoked device has nothing free. There is a finding for each identifier."""
    if not domain.revoked:
        return holdings, []
    #: How many nodes and how many devices each covers.
    covered = {identifier: [0, 0] for identifier in domain.revoked}
    above = {each for identifier in covered for each in lineage(identifier)}

    def left(holding: Holding, resource: Resource) -> Resource:
        host = resource.host
        whole = revokers(covered, holding, resource)
        for identifier in whole:
            covered[identifier][0] += 1
        devices = set()
        for index in range(0 if above.isdisjoint(holding.spellings(resource)) else len(host.devices)):
            for identifier in revokers(covered, holding, resource, index):
                covered[identifier][1] += 1
                devices.add(index)
        if whole:
            return replace(resource, host=replace(host, down=REVOKED))
        return replace(resource, host=_without(host, devices)) if devices else resource

    kept = tuple(replace(each, resources=tuple(left(each, one) for one in each.resources)) for each in holdings)
    return kept, list(_findings(covered, holdings))


def _without(host: Host, devices: set[int]) -> Host:
    """A job that holds one of them stays, since its leaving would free the device."""
    return replace(
        host,
        free=tuple(0.0 if index in devices else share for index, share in enumerate(host.free)),
        running=tuple(
            tenant if devices.isdisjoint(tenant.devices) else replace(tenant, movable=False) for tenant in host.running
        ),
    )


def _findings(covered: dict[str, list[int]], holdings: Sequence[Holding]) -> Iterator[Finding]:
    hint = None
    for identifier, (nodes, devices) in covered.items():
        if nodes or devices:
            what = counted(nodes, "node") if nodes else counted(devices, "device")
            yield Finding("warning", "revoked", f"`{identifier}` is revoked: {what} left out")
            continue
        # Only the first gets a suggestion, since each takes a search of the nodes.
        hint = (
            suggest(identifier, (one.identifier for each in holdings for one in each.resources)) if hint is None else ""
        )
        message = f"`{identifier}` is revoked, but the domain has no such resource"
        yield Finding("warning", "revoked-nothing", f"{message}; {hint}" if hint else message)
        hint = ""
