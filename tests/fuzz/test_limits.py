"""The page of limits is true, and input past a limit is refused by name."""

import re
from importlib import import_module
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest

import icdsl
from icdsl.base import limits, units
from icdsl.readers.experts.loads import read_loads
from icdsl.readers.inventory import read_nodes
from icdsl.readers.network.topologies import read_topology
from icdsl.readers.traffic_matrix import read_matrix

PAGE = (Path(__file__).parents[2] / "docs" / "limits.md").read_text("utf-8")

#: The constant of each row, by section. A bare name is in `base.limits`.
CONSTANTS = {
    "The language": "SPEC_BYTES TOKENS IMPORTS NESTING CHAIN LIST_ITEMS COPIED_ITEMS base.hostlist.MOST_HOSTS ERRORS",
    "Files": """
        CONFIG_BYTES readers.models.quantization.MOST_WILDCARDS readers.models.quantization.MOST_EXPRESSIONS
        readers.models.profile.PROFILE_BYTES
        base.yamltext.MOST_CHARACTERS base.yamltext.MOST_REPEATED
        trust.signed.INVENTORY_BYTES trust.keys.KEY_BYTES FILE_BYTES JSON_VALUES TABLE_LINES TABLE_CELLS
        CELL_CHARACTERS TABLE_COLUMNS readers.experts.tensors.MOST_VALUES readers.experts.tensors.INDEX_BYTES
        readers.traffic_matrix.MOST_RANKS readers.inventory.listing.MOST_JOBS REPEATS
        readers.launch.shell_words.LONGEST_VALUE readers.launch.shell.MOST_WORK readers.launch.settings.MOST_SETTINGS
        readers.launch.recipe.MOST_STEPS readers.runs.training.MOST_RUNS readers.runs.serving.MOST_RUNS
        readers.traces.trace.MOST_REQUESTS readers.traces.trace.MOST_BLOCKS PRINTED_LINES
        readers.runs.nccl_tests.MOST_ROWS readers.network.survey.MOST_PLACES readers.network.survey.MOST_CABLES
        readers.network.survey.LONGEST_NAME readers.network.graphml.MOST_ELEMENTS readers.network.graphml.DEEPEST
        readers.network.network_graph._MOST_NICS readers.network.nvidia_smi._MOST_ROWS spec.cluster.MOST_MESHED
        trust.envelope.MOST_SIGNATURES trust.identifiers.LONGEST trust.identifiers.LONGEST_AUTHORITY""",
    "Clusters and models": """
        spec.cluster.MOST_DEVICES readers.inventory.listing.MOST_NODE_DEVICES network.fabric.sizing.MOST_CABLES
        network.fabric.custom.MOST_CUSTOM_CABLES spec.network.MOST_PORTS spec.transport._MOST_CLASSES
        spec.model.MOST_LAYERS model.layer_graph.MOST_LAYERS readers.models.profile.MOST_OPERATORS
        readers.models.profile.MOST_EDGES""",
    "Questions": """
        questions.segment.transformer.splits.MOST_SPLITS questions.segment.transformer.space.MOST_PASSES
        questions.segment.transformer.traffic.MOST_EXACT questions.segment.layered.space.MOST_DEVICES
        spec.place.MOST_DEVICES spec.place.MOST_SLOTS questions.place.serving.problem.LARGEST_PLAN
        questions.place.training.validate.MOST_DEVICES questions.place.training.validate.MOST_DECISIONS
        spec.job.MOST_COPIES questions.allocate.validate.MOST_CELLS
        questions.allocate.validate_domains.MOST_SEPARATED questions.allocate.validate_domains.MOST_SEPARATED_CELLS
        questions.queue.planner.MOST_VARIABLES questions.segment.sizing.validate.MOST_BATCHES
        questions.serve.validate.MOST_LAYOUTS questions.serve.validate.MOST_REPLICAS SENDERS
        questions.simulate.ranks.MOST_PAIRS TRACE_OPERATIONS spec.simulate.MOST_FAULTS
        network.routing.faults._MOST_PART_STATES
        FLOWS HOPS spec.study.MOST_POINTS api.studying.MOST_WORKERS""",
}


def constant(name):
    module, _, name = name.rpartition(".")
    return getattr(import_module(f"icdsl.{module or 'base.limits'}"), name)


@pytest.mark.parametrize("section", CONSTANTS)
def test_the_page_gives_the_constants(section):
    rows = re.findall(r"(?m)^\| (.*) \| ([0-9].*) \|$", PAGE.split(f"## {section}\n")[1].split("## ")[0])
    for (what, written), name in zip(rows, CONSTANTS[section].split(), strict=True):
        assert units.measure(written.replace(",", ""))[0] == constant(name), what


def test_the_page_leaves_out_no_general_limit():
    in_prose = {"LARGEST_NUMBER", "SMALLEST_NUMBER", "LARGEST_INTEGER"}
    assert set(filter(str.isupper, vars(limits))) - in_prose <= set(" ".join(CONSTANTS.values()).split())
    assert f"between {limits.SMALLEST_NUMBER:g} and {limits.LARGEST_NUMBER:g}".replace("+", "") in PAGE


POD = "cluster c {{ nodes n {{ type = std.dgx_h100, count = {} }} }}\n".format
REDUCTIONS = "".join(f'collective r{n} {{ op = "all_reduce", size = 1 GB }}\n' for n in range(17))
STUDY = "param a = 1\nparam b = 1\nplace q { loads = [[a, b]], devices = 2 }\n"
STUDY += 'study s { ask = q, vary { a = range(1, 300), b = range(1, 300) }, minimize = ["imbalance"] }'


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param("#" * (limits.SPEC_BYTES + 1), "4 MiB", id="size"),
        pytest.param("param x = " + "[" * 33 + "]" * 33, "32", id="nesting"),
        pytest.param("param x = range(0, 100002)", "100,000", id="list"),
        pytest.param(POD(125_001), "1,000,000", id="devices"),
        pytest.param(POD(125_000) + f"simulate q {{ on = c\n{REDUCTIONS}}}", "16,777,216", id="flows"),
        pytest.param(STUDY, "50,000", id="points"),
    ],
)
def test_a_spec_past_a_limit(text, limit):
    with pytest.raises(icdsl.SpecError, match=rf"\b{limit}\b"):
        icdsl.loads(text)


def topology(path):
    return read_topology(path.read_text(), path.name)


@pytest.mark.parametrize(
    ("read", "head", "filler", "count", "limit"),
    [
        (read_nodes, "name,gpus\n", "\n", limits.TABLE_LINES, "4,000,000"),
        (read_nodes, "name,gpus", ",c", limits.TABLE_COLUMNS - 1, "1,000"),
        (read_nodes, "name,gpus\n", ",", limits.TABLE_CELLS, "40,000,000"),
        (read_loads, "1,", "1", limits.CELL_CHARACTERS + 1, "131,072"),
        (read_loads, "[", ",", limits.JSON_VALUES, "50,000,000"),
        (read_matrix, "", "0,1\n", 1025, "1,024"),
        (topology, "SwitchName=s Nodes=n\n", "\n", limits.PRINTED_LINES, "10,000,000"),
    ],
    ids=["lines", "columns", "cells", "cell", "json", "matrix", "printed"],
)
def test_a_file_past_a_limit(tmp_path, read, head, filler, count, limit):
    (tmp_path / "file").write_text(head + filler * count)
    with pytest.raises(icdsl.SpecError, match=rf"too-large.* {limit}\b"):
        read(tmp_path / "file")


def test_a_short_file_cannot_name_its_nodes_without_end(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "REPEATS", 250)
    (tmp_path / "sinfo").write_text("NODELIST STATE CPUS GRES\n" + "n[1-100] idle 4 gpu:1\n" * 4)
    with pytest.raises(icdsl.SpecError, match="limit of 250"):
        read_nodes(tmp_path / "sinfo")


def test_flows_past_a_limit():
    many = np.broadcast_to(1.0, limits.FLOWS + 1)
    with pytest.raises(ValueError, match="more flows than the limit of 20,000,000"):
        icdsl.simulate_flows([1], many, many, [])
    with pytest.raises(ValueError, match="limit of 20,000,000"):
        icdsl.simulate_flows([1], [0], [1], repeat([0]))
    with pytest.raises(ValueError, match="limit of 200,000,000"):
        icdsl.simulate_flows([1], [0], [1], np.broadcast_to(0, (1, limits.HOPS + 1)))
