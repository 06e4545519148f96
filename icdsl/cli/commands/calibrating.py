"""`icdsl calibrate`."""

from argparse import ArgumentParser
from pathlib import Path

from icdsl.base.diagnostics import Diagnostic, Span, SpecError, raise_errors
from icdsl.base.files import read_text, write_text
from icdsl.cli import console
from icdsl.cli.naming import named, optional_spec
from icdsl.cli.outputs import check_outputs, inputs_of
from icdsl.lang.printing import comment
from icdsl.questions.cluster import validate_network
from icdsl.readers.launch.files import by_run, format_of, read_run
from icdsl.readers.runs import nccl_tests, serving
from icdsl.readers.runs.training import MeasuredRun
from icdsl.spec import Cluster, Node, Software, Spec, Transport

_TABLES = (".csv", ".tsv")
_LOGS, _TRAINING, _SERVING = "nccl-tests logs", "training runs", "serving runs"
#: The flags that only some kinds of file take.
_FLAGS = {
    _LOGS: ("--node", "--transport"),
    _TRAINING: ("--software", "--given"),
    _SERVING: ("--software", "--given", "--configs"),
}


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("paths", type=Path, nargs="+", metavar="FILE", help="nccl-tests logs, or runs' logs or tables")
    parser.add_argument("--spec", type=Path, metavar="FILE", help="an .icn file with the cluster that was measured")
    parser.add_argument("--on", metavar="NAME", help="that cluster, if the spec has several")
    parser.add_argument("--node", metavar="NAME", help="for logs, in place of a cluster: the hosts' type")
    parser.add_argument("--transport", metavar="NAME", help="for logs: where the fit starts, such as std.infiniband")
    parser.add_argument("--software", metavar="NAME", help="for runs: where the fit starts")
    parser.add_argument("--given", action="append", metavar="COLUMN=VALUE", help="for runs that do not say")
    parser.add_argument("--configs", type=Path, metavar="DIR", help="for serving runs: where each `config` is")
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="write the .icn here, not to standard output")


def calibrate(
    paths: list[Path],
    spec: Path | None,
    on: str | None,
    node: str | None,
    transport: str | None,
    software: str | None,
    out: Path | None,
    given: list[str] | None = None,
    configs: Path | None = None,
) -> None:
    texts = {path: read_text(path) for path in paths}
    kinds = {_kind(path, text): path for path, text in texts.items()}
    if len(kinds) > 1:
        (kind, path), (other, _) = sorted(kinds.items(), reverse=True)[:2]
        message = f"`{path}` holds {kind}, and other files hold {other}"
        remedy = "calibrate one kind at a time: the transport first, and then runs on a cluster that has it"
        raise SpecError(Diagnostic("bad-usage", message, Span(str(path)), remedy))
    (kind,) = kinds
    flags = {"--node": node, "--transport": transport, "--software": software, "--given": given, "--configs": configs}
    if flag := next((flag for flag, value in flags.items() if value and flag not in _FLAGS[kind]), None):
        raise SpecError(Diagnostic("bad-usage", f"`{flag}` has no meaning for {kind}", help="leave it out"))
    if node and on:
        raise SpecError(Diagnostic("bad-usage", "`--node` stands in for a cluster, and `--on` names one"))
    declared = optional_spec(spec)
    check_outputs([out], [*paths, *(inputs_of(declared) if declared else ())])
    cluster = None if node else _cluster(declared, on, needed=not (transport or software or kind == _SERVING))
    if kind == _SERVING:
        from icdsl.calibrate.serving import calibrate_serving

        read = [serving.read_serving_runs(path, _columns(given or []), configs) for path in texts]
        console.show([warning for _, warnings in read for warning in warnings])
        runs = [run for found, _ in read for run in found]
        check_outputs([out], [run.config for run in runs if run.config])
        models = declared.declarations if declared else {}
        text, doubts = calibrate_serving(runs, cluster, named(Software, software, declared), models)
    elif kind == _TRAINING:
        from icdsl.calibrate.training import calibrate_training

        own = {path: text for path, text in texts.items() if _of_a_run(path, text)}
        logged = _logged_runs(own, cluster, _columns(given or []), out)
        tables = [path for path in texts if path not in own]
        text, doubts = calibrate_training(tables, cluster, named(Software, software, declared), logged)
    else:
        from icdsl.calibrate.nccl import calibrate_nccl

        logs = [nccl_tests.read_log(text, str(path)) for path, text in texts.items()]
        console.show([warning for log in logs for warning in log.warnings])
        tests = [test for log in logs for test in log.tests]
        text, doubts = calibrate_nccl(
            tests, cluster, named(Node, node, declared), named(Transport, transport, declared)
        )
    console.show(doubts)
    text = "".join(comment(f"Warning: {each.message}.") for each in doubts) + text
    if out:
        write_text(out, text)
        console.say(text.partition("\n\n")[0])
    else:
        console.out(text)


def _kind(path: Path, text: str) -> str:
    """A file that is none of them is given to the reader that its name suggests, which says what it lacks."""
    if nccl_tests.SIGNATURE.search(text):
        return _LOGS
    if _of_a_run(path, text):
        return _TRAINING
    if serving.holds_serving_runs(path, text):
        return _SERVING
    return _TRAINING if path.suffix.lower() in _TABLES or "global_batch" in text else _LOGS


def _of_a_run(path: Path, text: str) -> bool:
    return path.suffix.lower() not in _TABLES and format_of(text) is not None


def _logged_runs(
    own: dict[Path, str], cluster: Cluster | None, given: dict[str, str], out: Path | None
) -> list[MeasuredRun]:
    from icdsl.calibrate.own_run import measured_run

    if given and (not own or given.keys() != {"gpu"}):
        raise SpecError(Diagnostic("bad-usage", "for training, `--given` takes only the `gpu` of a log"))
    runs = []
    node = next((group.type for group in cluster.nodes if group.type.device), None) if cluster else None
    for files in by_run(own):
        described = read_run(files)
        check_outputs([out], list(described.files))
        run, warnings = measured_run(described, node, given.get("gpu"))
        console.show(warnings)
        runs.append(run)
    return runs


def _columns(given: list[str]) -> dict[str, str]:
    if bare := next((each for each in given if "=" not in each), None):
        raise SpecError(Diagnostic("bad-usage", f"`--given {bare}` has no value", help="write it as in `--given tp=4`"))
    return {name.strip(): value.strip() for name, _, value in (each.partition("=") for each in given)}


def _cluster(spec: Spec | None, name: str | None, *, needed: bool) -> Cluster | None:
    if spec and name is None:
        names = [each for each, block in spec.declarations.items() if isinstance(block, Cluster)]
        if len(names) > 1:
            message = f"the spec has several clusters: {', '.join(names)}"
            raise SpecError(Diagnostic("bad-usage", message, help=f"choose one, as in `--on {names[0]}`"))
        if needed and not names:
            raise SpecError(
                Diagnostic("bad-usage", "the spec has no cluster", help="declare one, or leave `--spec` out")
            )
        name = next(iter(names), None)
    if cluster := named(Cluster, name, spec):
        raise_errors(validate_network(cluster))
    return cluster
