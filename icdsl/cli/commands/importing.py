"""`icdsl import`."""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from icdsl.base import limits
from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.files import read_text, write_text
from icdsl.base.render import printable
from icdsl.base.units import BYTES, TIME, show
from icdsl.calibrate.nccl_runs import cluster_of, questions_of
from icdsl.cli import console
from icdsl.cli.commands.importing_inventory import from_listings
from icdsl.cli.naming import named, optional_spec
from icdsl.cli.outputs import check_outputs, inputs_of
from icdsl.lang.printing import comment, declarations, identifier
from icdsl.network.importing.declaring import unused_label
from icdsl.network.importing.imported import cluster_from, node_from
from icdsl.readers.inventory import Listing, listing_of
from icdsl.readers.launch.files import SCRIPT, format_of, read_run
from icdsl.readers.network.nvidia_smi import NodeTopology
from icdsl.readers.network.survey import FileTopology
from icdsl.readers.network.topologies import read_topology
from icdsl.readers.runs import nccl_tests
from icdsl.readers.runs.nccl_tests import Log
from icdsl.spec import Cluster, Node, Nodes
from icdsl.spec.schema import Block

File = FileTopology | NodeTopology | Log | Listing


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="a training run's launch script, config or log; "
        "nodes and jobs from Kubernetes, Slurm, AWS or a CSV table; "
        "topology.conf, GraphML, the output of ibnetdiscover, or nccl-tests logs; "
        "and, or alone, the output of nvidia-smi topo -m",
    )
    parser.add_argument("--node", metavar="NAME", help="the hosts' type, such as std.dgx_a100")
    parser.add_argument("--spec", type=Path, metavar="FILE", help="an .icn file that declares that type")
    parser.add_argument("--name", default="site", help="what to call the cluster (default: site)")
    parser.add_argument("--recipe", metavar="NAME", help="which of a file's torchtitan recipes is the run")
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="write the .icn here, not to standard output")


def import_files(
    paths: list[Path], node: str | None, spec: Path | None, name: str, out: Path | None, recipe: str | None = None
) -> None:
    if identifier(name) != name:
        raise SpecError(Diagnostic("bad-usage", f"`{name}` cannot be a name", help=f"write `{identifier(name)}`"))
    if spec and not node:
        raise SpecError(Diagnostic("bad-usage", "`--spec` is where `--node` is declared", help="give both, or neither"))
    declared = optional_spec(spec)
    check_outputs([out], [*paths, *(inputs_of(declared) if declared else ())])
    texts, given = {path: read_text(path) for path in paths}, named(Node, node, declared)
    if recipe or any(_of_a_run(path, text) for path, text in texts.items()):
        from icdsl.cli.commands.importing_run import spec_of

        run = read_run(texts, recipe)
        check_outputs([out], list(run.files))
        text, warnings = spec_of(run, name, given)
    else:
        files = {path: _read(path, text) for path, text in texts.items()}
        text, warnings = _cluster_spec(files, name, given, out.parent if out else Path())
    console.show(warnings)
    if len(text.encode()) > limits.SPEC_BYTES:
        message = f"this would be more .icn than the limit of {show(limits.SPEC_BYTES, BYTES)}"
        raise SpecError(Diagnostic("too-large", message, Span(str(paths[0])), "name the file in the spec instead"))
    if out:
        write_text(out, text)
        console.say(printable(f"wrote {out}" + "; look at each param marked SET THIS" * ("# SET THIS" in text)))
    else:
        console.out(text)


def _cluster_spec(files: dict[Path, File], name: str, given: Node | None, folder: Path) -> tuple[str, list[Diagnostic]]:
    _check_mix(files)
    warnings = [each for file in files.values() if isinstance(file, Log) for each in file.warnings]
    assumptions: list[str] = []
    if interior := next((file for file in files.values() if isinstance(file, NodeTopology)), None):
        given, assumptions = node_from(interior, given)
    tests = [test for file in files.values() if isinstance(file, Log) for test in file.tests]
    others: dict[str, Block] = {}
    cluster: Cluster | None
    if any(isinstance(file, Listing) for file in files.values()):
        cluster, others = from_listings(files, given, name, folder, assumptions, warnings)
    elif topology := next((file for file in files.values() if isinstance(file, FileTopology)), None):
        found = cluster_from(topology, given)
        cluster = found.cluster
        assumptions += found.assumptions
        warnings += found.warnings
    elif tests:
        cluster = cluster_of(tests, given)
        assumptions += ["a log names only the GPUs: the nodes are the catalogue's"] * (given is None)
    else:
        assert given
        cluster = Cluster(nodes=(Nodes(name="compute", type=given, count=1),))
        assumptions.append("the file shows one node: set the `count`, and add a `fabric`")

    blocks = (_blocks(name, cluster) if cluster else {}) | others
    notes: dict[Block, str] = {}
    for stem, (question, seconds) in questions_of(tests, cluster).items() if cluster else ():
        blocks[f"{name}_{stem}"], notes[question] = question, f"measured: {show(seconds, TIME)}"
    text = "".join(map(comment, _heading(files, assumptions, warnings))) + "\n" + declarations(blocks, notes)
    return text, warnings


def _of_a_run(path: Path, text: str) -> bool:
    """A list of jobs may quote a training command, and is no script for that."""
    if (kind := format_of(text)) == SCRIPT and not text.startswith("#!"):
        with suppress(SpecError):
            return not _read(path, text)
    return kind is not None


def _read(path: Path, text: str) -> File:
    if nccl_tests.SIGNATURE.search(text):
        return nccl_tests.read_log(text, str(path))
    try:
        return read_topology(text, str(path))
    except SpecError as error:
        if error.diagnostics[0].code != "unknown-format":
            raise
        if (found := listing_of(text, str(path))).hosts or found.has_jobs:
            return found
        remedy = f"{error.diagnostics[0].help}; or nodes or jobs, from Kubernetes, Slurm, AWS or a CSV table"
        remedy += "; or a launch script, config or log of Megatron-LM, torchtitan or DeepSpeed"
        raise SpecError(replace(error.diagnostics[0], help=remedy)) from None


def _check_mix(files: dict[Path, File]) -> None:
    if {Listing, Log} <= set(map(type, files.values())):
        raise SpecError(Diagnostic("bad-usage", "a log and an inventory do not mix", help="import them one at a time"))
    for kinds, what in (((NodeTopology,), "a node's GPU topology"), ((FileTopology, Log), "the cluster's hosts")):
        alike = [path for path, file in files.items() if isinstance(file, kinds)]
        if len(alike) > 1 and not all(isinstance(files[path], Log) for path in alike):
            message = f"`{alike[0]}` and `{alike[1]}` both describe {what}"
            raise SpecError(Diagnostic("bad-usage", message, help="import them one at a time"))


def _blocks(name: str, cluster: Cluster) -> dict[str, Block]:
    """Each type of node is a declaration of its own, where it is easily edited."""
    types: dict[Node, str] = {}
    for group in cluster.nodes:
        types.setdefault(group.type, f"{name}_{identifier(group.name)}")
    devices = {node.device: None for node in types if node.device and not node.device.name.startswith("std.")}
    taken = Counter([name, *types.values()])
    labels: dict[str, Block] = {unused_label(device.name, taken): device for device in devices}
    return {**labels, **{label: node for node, label in types.items()}, name: cluster}


def _heading(files: dict[Path, File], assumptions: Sequence[str], warnings: Sequence[Diagnostic]) -> Iterator[str]:
    for path, file in files.items():
        yield f"From {path.name} ({file.format}): {file.counts}."
    if assumptions or warnings:
        yield "Assumed:"
    yield from (f"- {each}" for each in assumptions)
    yield from (f"- line {each.span.line}: {each.message}" if each.span else f"- {each.message}" for each in warnings)
