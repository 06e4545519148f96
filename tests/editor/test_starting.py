"""`icdsl init`, `show` and `completion`."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from editor.texts import ROOT

import icdsl as package
from icdsl import lang
from icdsl.editor import topics
from icdsl.editor.explaining import catalogue_of
from icdsl.editor.templates import QUESTIONS, examples
from icdsl.spec import Study

TINY = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 1024,
    "max_position_embeddings": 256,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_first_spec_for_a_config_gets_a_verified_plan(icdsl, question):
    Path('my "model"').mkdir()
    Path("specs").mkdir()
    Path('my "model"', "config.json").write_text(json.dumps(TINY))
    done = icdsl(["init", question, "--model", 'my "model"', "--out", "specs"])
    assert done.status == 0 and f"`icdsl plan specs/{question}.icn`" in done.err
    spec = package.load(f"specs/{question}.icn")
    name, asked = list(spec.questions.items())[-1]
    assert type(asked).__name__.lower() == question and not spec.warnings
    assert package.plan(spec, only=[name], workers=0).answers[name].verified
    assert icdsl("fmt --check specs").status == 0


@pytest.mark.parametrize("question", QUESTIONS)
def test_every_catalogue_model_and_every_commented_line_is_accepted(icdsl, question):
    for model in catalogue_of("model"):
        done = icdsl(f"init {question} --model {model} --out {model}.icn")
        if question == "place" and not lang.catalogue(model).experts:
            assert done.status == 2 and "mixture of experts" in done.err and not Path(f"{model}.icn").exists()
        else:
            text = Path(f"{model}.icn").read_text("utf-8")
            assert not package.loads(re.sub(r"(?m)^  # (?=\w+ (= |\{|\w+ \{|\w+: ))", "  ", text)).warnings


def test_a_config_elsewhere_keeps_its_absolute_path(icdsl):
    Path("specs").mkdir()
    (config := Path("config.json").resolve()).write_text(json.dumps(TINY))
    assert icdsl(["init", str(config), "specs/a.icn"]).status == icdsl(["init", str(config), "b.icn"]).status == 0
    Path("specs/a.icn").rename("a.icn")
    assert icdsl("check a.icn").status == 0 and 'config = "config.json"' in Path("b.icn").read_text()


def test_a_long_step_among_allocated_jobs_is_folded(icdsl, monkeypatch):
    """As that of Llama 405B is. Alone on the fabric it takes the same time either way."""
    Path("config.json").write_text(json.dumps(TINY))
    assert icdsl("init allocate config.json").status == 0
    spec = package.load("allocate.icn")
    flows = package.plan(spec).answers["today"]
    monkeypatch.setattr("icdsl.questions.allocate.traffic.steps.MOST_PASSES", 0)
    folded = package.plan(spec).answers["today"]
    assert ["folded" in [each.code for each in answer.findings] for answer in (flows, folded)] == [False, True]
    assert folded.details["traffic"][0]["alone"] == pytest.approx(flows.details["traffic"][0]["alone"], rel=0.02)


def test_the_cluster_grows_with_the_model(icdsl):
    """405 billion parameters of 18 bytes need 7.3 TB, and 32 nodes have 22 TB where 8 have 5.5 TB."""
    assert icdsl("init").status == icdsl("init large.icn --model llama3_405b").status == 0
    assert [package.load(name).params["nodes"] for name in ("segment.icn", "large.icn")] == [2, 32]


@pytest.mark.parametrize(
    "line",
    [
        "serve config.json a.icn",
        "a.icn config.json serve",
        "--question serve --config config.json -o a.icn",
        "serve . --out a.icn",
    ],
)
def test_each_spelling_writes_the_same_spec(icdsl, line):
    Path("config.json").write_text(json.dumps(TINY))
    assert icdsl(f"init {line}").status == 0
    wanted = Path("a.icn").rename("b.icn").read_text()
    assert icdsl("init serve --model config.json --out a.icn").status == 0 and Path("a.icn").read_text() == wanted


@pytest.mark.parametrize("name", examples())
def test_an_example_is_copied_with_its_data(icdsl, name):
    assert icdsl(f"init --example {name} --out mine.icn").status == 0
    (copy,) = Path().rglob("mine.icn")
    assert copy.read_bytes() == (ROOT / f"specs/{name}.icn").read_bytes()
    assert icdsl(f"check {copy}").status == 0


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("init place", "`place-loads.csv` exists"),
        ("init --example experts", "`experts-code.csv` exists"),
        ("init link.icn", "`link.icn` exists"),
        ("init segmnt", "did you mean `segment`"),
        ("init serve llama70b", "did you mean `std.llama3_70b`"),
        ("init serve study", "would both be the `--question`"),
        ("init llama3_8b --model llama3_70b", "would both be the `--model`"),
        ("init vgg", "--example vgg"),
        ("init train", "ask `segment`"),
        ("init --model llama70b", "did you mean `std.llama3_70b`"),
        ("init --model h100", "there is no model"),
        ("init --model meta-llama/Llama-3.1-8B", "downloads nothing"),
        ("init --model place-loads.csv", "bad-json"),
        ("init serve --example vgg", "takes no question"),
        ("init --out nowhere/a.icn", "there is no folder"),
    ],
)
def test_a_refusal_writes_nothing(icdsl, line, said):
    Path("place-loads.csv").write_text("mine")
    Path("experts-code.csv").write_text("mine")
    Path("link.icn").symlink_to("dangling")
    before, done = files(), icdsl(line)
    assert done.status == 2 and said in done.err and files() == before


def test_each_entry_of_the_catalogue_loads_again_with_no_extends(icdsl):
    listing = icdsl("show").out
    for name in lang.catalogue_names():
        shown, entry = icdsl(f"show std.{name}").out, lang.catalogue(name)
        again = lang.loads(shown).declarations[name]
        assert vars(again) | {"name": entry.name, "origin": entry.origin} == vars(entry)
        assert f"std.{name}" in listing and not re.search(r"(?m)^\w+ \w+ extends", shown)


@pytest.mark.parametrize("name", examples())
def test_each_example_resolves_to_the_same_declarations(icdsl, name):
    path = ROOT / f"specs/{name}.icn"
    wanted = {name: block for name, block in lang.load(path).declarations.items() if not isinstance(block, Study)}
    shown = icdsl(["show", str(path)]).out
    assert lang.loads(shown).declarations.items() >= wanted.items() and not re.search("(?m)^param", shown)


def test_a_declaration_comes_with_what_it_names(icdsl):
    Path("site.icn").write_text(
        'node box { cpus = 3 }\ncluster pod { nodes a { type = box, count = 1 }, running = "r" }'
    )
    Path("a.icn").write_text(
        'import "site.icn" as site\nparam n = 2\nnode box extends site.box { memory = n * 1 GB }\nnode unused {}\n'
        "cluster pod extends site.pod { nodes b { type = box, count = n } }"
    )
    found = lang.loads(icdsl("show a.icn pod --set n=5").out).declarations
    assert list(found) == ["box", "box_2", "pod"] and found["pod"].running == Path("r").resolve()
    assert [(group.count, group.type.cpus, group.type.memory) for group in found["pod"].nodes] == [
        (1, 3, None),
        (5, 3, 5e9),
    ]
    assert [icdsl(f"show a.icn {name}").out for name in ("n", "site.box.cpus")] == ["2\n", "3\n"]


@pytest.mark.parametrize(
    ("name", "status", "said"),
    [
        ("h100.memory", 0, "80 GiB"),
        ("segment", 0, "step_time"),
        ("node", 0, "std.dgx_h100"),
        ("nics", 0, "bandwidth"),
        ("routing", 0, '"ecmp"'),
        ("cluster.fabric.routing", 0, 'The default is `"adaptive"`'),
        ("place.imbalance", 0, "a metric"),
        ("unknown-field", 0, "Remedy: "),
        ("folded", 0, "Severity: note"),
        ("extends", 0, "merge"),
        ("vgg", 0, "layer conv1_1"),
        ("schema", 0, '"$schema"'),
        ("models", 0, "std.llama3_70b"),
        ("fat_tree", 0, 'fabric.shape = "fat_tree"'),
        ("device h100", 0, "80 GiB"),
        ("segment step_time", 0, "a metric"),
        ("node h100", 2, "nothing named `node.h100`"),
        ("ttft", 2, "`serve.first_token_time`"),
        ("routng", 2, "did you mean `routing`"),
        ("std.h10", 2, "did you mean `std.h100`"),
        ("missing.icn", 2, "missing-file"),
        ("h100 --set a=1", 2, "needs a spec"),
    ],
)
def test_show(icdsl, name, status, said):
    done = icdsl(f"show {name}")
    assert done.status == status and said in " ".join((done.err if status else done.out).split())


def test_every_code_of_the_manual_is_explained():
    codes = re.findall(r"(?m)^\| `([a-z-]+)` \|", (ROOT / "docs/errors.md").read_text("utf-8"))
    assert len(codes) > 100 and set(codes) <= set(topics.names())
    assert all(topics.explain(name) for name in topics.names()[::25] if not name.startswith("std."))


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_completion_in_bash(icdsl):
    lines = {
        "pl": "plan",
        "plan ": "a.icn",
        "plan a.icn --rep": "--report",
        "init si": "simulate",
        "init --model mix": "mixtral_8x7b",
        "show std.h1": "std.h100",
        "show a.": "a.icn",
        "trust key": "keygen",
        "trust sign --val": "--valid",
        "export p.json --to mega": "megatron megatron-bridge",
    }
    Path("a.icn").touch()
    Path("script").write_text(icdsl("completion bash").out)
    tab = 'tab() { COMP_WORDS=(icdsl "$@"); COMP_CWORD=$#; _shtab_icdsl; echo "${COMPREPLY[*]}"; }'
    calls = [f"tab {' '.join(map(repr, line.split(' ')))}" for line in lines]
    done = subprocess.run(["bash", "-c", "\n".join([". ./script", tab, *calls])], capture_output=True, text=True)
    assert done.stdout.splitlines() == list(lines.values())
    assert all("mixtral_8x7b" in icdsl(f"completion {shell}").out for shell in ("zsh", "fish"))


def test_running_out_of_memory_is_no_internal_error(icdsl, monkeypatch):
    def exhausted():
        raise MemoryError

    monkeypatch.setattr(topics, "overview", exhausted)
    done = icdsl("show")
    assert done.status == 2 and "not enough memory" in done.err and "Traceback" not in done.err


def test_help_imports_no_numeric_library():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "icdsl", "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "icdsl.cli" in imported and not imported & {"numpy", "scipy", "numba", "networkx", "pulp", "lark", "pygls"}
