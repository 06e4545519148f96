"""`icdsl trust keygen`, `sign` and `resolve`."""

from argparse import REMAINDER, ArgumentParser
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from icdsl import lang, questions
from icdsl.answer import FORMAT
from icdsl.api.resolving import resolve
from icdsl.api.signing import statement_about
from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, Span, SpecError, raise_errors, suggest
from icdsl.base.files import write_text
from icdsl.base.render import printable
from icdsl.base.units import BYTES, NUMBER, SHARE, TIME, parse_quantity, show
from icdsl.base.wording import counted
from icdsl.cli import console
from icdsl.cli.naming import named
from icdsl.cli.outputs import check_outputs, inputs_of
from icdsl.cli.parser import Parser
from icdsl.cli.specs import clock_argument, settings_of, spec_arguments
from icdsl.questions.domains import domains_in
from icdsl.spec import Cluster, Spec
from icdsl.trust import clock, identifiers, keys
from icdsl.trust.refusals import refusal
from icdsl.trust.signed import signed


def _keygen_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prefix", metavar="PREFIX", help="the files are PREFIX.key, which is private, and PREFIX.pub")
    parser.add_argument("--json", action="store_true", help="print the files' names and the key's thumbprint as JSON")


def _keygen(prefix: str, json: bool) -> None:
    if not prefix or prefix.endswith("/"):
        raise refusal("bad-usage", "PREFIX must end in the start of a file's name", f"write `{prefix}east`, say")
    private, public = Path(f"{prefix}.key"), Path(f"{prefix}.pub")
    name = keys.key_id(keys.generate(private, public))
    console.say(printable(f"wrote {private}, which you keep to yourself, and {public}, which you hand out"))
    _print({"private": str(private), "public": str(public), "key": name} if json else name)


def _sign_arguments(parser: ArgumentParser) -> None:
    spec_arguments(parser)
    add = parser.add_argument
    add("names", nargs="+", metavar="CLUSTER", help="the cluster to sign, or several")
    add("--domain", required=True, metavar="NAME", help="the domain's name in identifiers, such as east.example")
    add("--key", type=Path, action="append", required=True, metavar="FILE", help="a .key file; may be repeated")
    add("--valid", default="7d", metavar="TIME", help="how long it is valid (%(default)s)")
    add("--version", type=int, required=True, metavar="N", help="above that of every earlier inventory of the domain")
    add("--out", "-o", type=Path, required=True, metavar="FILE", help="where the envelope goes")
    clock_argument(parser)
    add("--json", action="store_true", help="print what was signed as JSON")


def _sign(
    path: Path,
    settings: list[str],
    names: list[str],
    domain: str,
    key: list[Path],
    valid: str,
    version: int,
    out: Path,
    at: datetime,
    json: bool,
) -> None:
    if cause := identifiers.authority_fault(domain):
        raise refusal("malformed-identifier", f"`--domain` cannot name a domain: {cause}")
    if not 0 <= version <= limits.LARGEST_INTEGER:
        raise refusal("out-of-range", f"`--version` must be from 0 to {limits.LARGEST_INTEGER:,}")
    issued_at = at.replace(microsecond=0)
    expires, signers = _expiry(issued_at, valid), list(map(keys.read_private, key))
    spec = _unchecked(path, settings)
    clusters = [cluster for name in dict.fromkeys(names) if (cluster := named(Cluster, name, spec))]
    domains = [each for block in spec.declarations.values() for each in domains_in(block)]
    # The spec may trust the very inventory that is now written.
    trusted = [each.inventory for each in domains]
    keys.check_not_public(out)
    check_outputs([out], [*key, *(each for each in inputs_of(spec) if each not in trusted)])
    found = [*spec.warnings, *(each for cluster in clusters for each in _mistakes(cluster))]
    console.show(raise_errors([*found, *(each for file in key for each in keys.permission_warnings(file))]))
    statement = statement_about(
        clusters, domain, version, issued_at, expires, [each for each in domains if each.clusters]
    )
    write_text(out, signed(statement, signers))
    nodes, until = sum(len(each.resources) for each in statement.holdings), clock.written(expires)
    console.say(printable(f"wrote {out}: version {version} of {domain}, {counted(nodes, 'node')}, valid until {until}"))
    if lend := statement.lend:
        amounts = (("devices", lend.devices, NUMBER), ("CPUs", lend.cpus, NUMBER), ("of memory", lend.memory, BYTES))
        lent = (f"{show(most, unit)} {what}" for what, most, unit in amounts if most is not None)
        console.say(f"it lends at most {', '.join(lent)}")
    if json:
        _print({"identifier": identifiers.of_domain(domain), "version": version, "nodes": nodes, "expires": until})


def _expiry(issued_at: datetime, valid: str) -> datetime:
    span = Span("--valid", length=len(valid), text=valid)
    try:
        seconds = parse_quantity(valid, TIME)
        if seconds >= 1:
            return issued_at + timedelta(seconds=round(seconds))
    except SpecError as error:
        first = error.diagnostics[0]
        raise SpecError(Diagnostic(first.code, first.message, span, "write, for example, 7d or 12h")) from None
    except OverflowError:
        pass
    raise SpecError(Diagnostic("out-of-range", "`--valid` must be at least 1 s, and end before the year 10000", span))


def _mistakes(cluster: Cluster) -> Iterator[Diagnostic]:
    if not cluster.nodes and cluster.inventory is None:
        yield cluster.diagnostic(None, "missing-field", "this cluster has no nodes to sign", "give it `nodes`")
    yield from questions.validate(cluster)


def _resolve_arguments(parser: ArgumentParser) -> None:
    spec_arguments(parser)
    parser.add_argument("identifier", metavar="IDENTIFIER", help="such as spiffe://east.example/node/dgx-0/gpu/3")
    clock_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the resource as JSON")


def _resolve(path: Path, settings: list[str], identifier: str, at: datetime, json: bool) -> None:
    found = resolve(_unchecked(path, settings), identifier.strip(), at)
    rows = (printable(f"  {label:<11}{text}") for label, text in _rows(found) if text)
    _print(found if json else "\n".join([found["identifier"], *rows]))


def _rows(found: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if inventory := found["inventory"]:
        yield "verified", f"version {inventory['version']}, valid until {inventory['expires']}"
        yield "key", inventory["key"]
    else:
        yield "unsigned", "declared in this spec: no signature vouches for it"
    yield "type", found.get("type", "")
    yield from ((part, _amounts(found[part])) for part in ("capacity", "free"))
    if found["kind"] == "domain":
        yield "health", ", ".join(f"{counted(count, 'node')} {state}" for state, count in found["health"].items())
        for each in found["clusters"]:
            places = f"; leaves: {each['leaves']:,}, pods: {each['pods']:,}" if each["leaves"] else ""
            yield "cluster", f"{each['name']}, of {counted(len(each['nodes']), 'node')}{places}"
        return
    yield "health", found["health"]
    yield "place", ", ".join(f"{level} {name or 'not known'}" for level, name in found["place"].items())
    yield from ((part, ", ".join(found[part])) for part in ("partitions", "taints"))
    yield "running", ", ".join(dict.fromkeys(each["name"] for each in found["running"]))
    for each in found.get("devices", ()):
        state = "revoked" if each["health"] == "revoked" else f"{show(each['free'], SHARE)} free"
        yield each["identifier"].removeprefix(f"{found['identifier']}/"), f"{each['type']}, {state}"


def _amounts(figures: Mapping[str, float | None]) -> str:
    devices, cpus, memory = figures["devices"] or 0, figures.get("cpus"), figures["memory"]
    parts = [f"{devices:,.10g} device{'s' * (devices != 1)}"]
    parts += [] if cpus is None else [f"{cpus:,.10g} CPU{'s' * (cpus != 1)}"]
    return ", ".join(parts if memory is None else [*parts, f"{show(memory, BYTES)} of memory"])


def _unchecked(path: Path, settings: list[str]) -> Spec:
    """None of the files that it names is read yet, so that one which is not needed may be absent or out of date."""
    return lang.load(path, settings=settings_of(settings))


def _print(result: str | Mapping[str, Any]) -> None:
    console.out(result if isinstance(result, str) else console.as_json({"format": FORMAT, **result}))


ACTIONS: Mapping[str, tuple[str, Any, Any]] = {
    "keygen": ("Write a new pair of Ed25519 keys.", _keygen_arguments, _keygen),
    "sign": ("Sign a cluster's inventory for a domain.", _sign_arguments, _sign),
    "resolve": ("Print the verified resource that an identifier names.", _resolve_arguments, _resolve),
}


def arguments(parser: ArgumentParser) -> None:
    listing = "\n".join(f"  {name:<8} {text}" for name, (text, *_) in ACTIONS.items())
    parser.description, parser.usage = f"{parser.description}\n\nactions:\n{listing}", "icdsl trust [-h] ACTION ..."
    parser.add_argument("line", nargs=REMAINDER, metavar="ACTION", help="`icdsl trust ACTION --help` describes it")


def trust(line: list[str]) -> None:
    name, *rest = line or [""]
    if name not in ACTIONS:
        message = f"`icdsl trust` has no action `{name}`" if name else "`icdsl trust` needs an action"
        raise refusal("bad-usage", message, suggest(name, ACTIONS) or f"the actions are {', '.join(ACTIONS)}")
    text, add_arguments, run = ACTIONS[name]
    parser = Parser(f"icdsl trust {name}", text)
    add_arguments(parser)
    run(**parser.read(rest))
