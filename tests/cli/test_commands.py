import errno
import json
import os
import signal
from pathlib import Path

import highspy
import networkx as nx
import pytest
from api.small import document

from icdsl import cli, questions

TOO_BIG = "--only split --set layers=2048"


def test_json_and_out_give_the_document_of_the_library(icdsl):
    done = icdsl("plan small.icn --json --out plan.json --report plan.md --trace trace.json")
    assert done.status == 0 and done.out == Path("plan.json").read_text()
    assert json.loads(done.out) == document()
    assert Path("plan.md").read_text().startswith("# small.icn")
    assert json.loads(Path("trace.json").read_text())["traceEvents"]


def test_the_summary_goes_to_standard_output_and_the_next_step_to_standard_error(icdsl):
    done = icdsl("plan small.icn --out plan.json")
    assert done.out.startswith("segment split: optimal, verified") and "\x1b" not in done.out
    assert "icdsl export plan.json --to" in done.err


def test_the_last_setting_holds(icdsl):
    done = icdsl("plan small.icn --only burst --json --set speed=1Gb/s --set speed=100Gbps --time-limit 5min --gap 1%")
    assert json.loads(done.out)["answers"]["burst"]["metrics"]["time"] == pytest.approx(0.08)


@pytest.mark.parametrize(
    ("flags", "status", "word"),
    [(TOO_BIG, "infeasible", "no-fit"), ("--set least_mfu=99%", "optimal", "requirement-failed")],
)
def test_an_answer_that_is_not_accepted_gives_status_1(icdsl, flags, status, word):
    done = icdsl(f"plan small.icn --json {flags}")
    assert (done.status, json.loads(done.out)["answers"]["split"]["status"]) == (1, status)
    assert word in done.err


@pytest.mark.parametrize(
    ("line", "code", "remedy"),
    [
        ("plna small.icn", "bad-usage", "`plan`"),
        ("small.icn", "bad-usage", "icdsl plan small.icn"),
        ("run small.icn", "bad-usage", "icdsl plan small.icn"),
        ("plan train.sh", "bad-usage", "icdsl import train.sh"),
        ("export small.icn --to slurm", "bad-usage", "--out plan.json"),
        ("plan", "bad-usage", "SPEC"),
        ("plan small.icn --exat", "bad-usage", "`--exact`"),
        ("plan small.icn --time-limit 5 min", "bad-usage", "quote"),
        ("plan smal.icn", "missing-file", "`small.icn`"),
        ("plan small.icn --set nodes", "bad-usage", "NAME=VALUE"),
        ("plan small.icn --set node=4", "unknown-param", "`nodes`"),
        ("plan small.icn --only splt", "unknown-question", "`split`"),
        ("plan small.icn --time-limit 0s", "out-of-range", "30s"),
        ("plan small.icn --time-limit 5GB", "wrong-dimension", "a time"),
        ("plan small.icn --gap 5", "out-of-range", "1%"),
        ("check saved.json", "syntax", ".icn"),
        ("verify saved.json small.icn", "bad-usage", "icdsl verify small.icn saved.json"),
        ("verify small.icn small.icn", "bad-json", "small.icn:1:1"),
        ("verify small.icn saved.json --only splt", "unknown-answer", "`split`"),
    ],
)
def test_bad_input_gives_status_2_and_one_json_document(icdsl, line, code, remedy):
    plain, done = icdsl(line), icdsl(f"{line} --json")
    assert (plain.status, plain.out) == (2, "") and remedy in plain.err
    assert (done.status, done.codes) == (2, [code])


def test_a_fault_of_ours_is_not_taken_for_an_answer(icdsl, monkeypatch):
    monkeypatch.setattr(questions, "plan", lambda *_: 1 / 0)
    done = icdsl("plan small.icn --json")
    assert (done.status, done.codes) == (70, ["internal-error"]) and "Traceback" in done.err


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_command_has_help(name, capfd):
    with pytest.raises(SystemExit) as raised:
        cli.run([name, "--help"])
    assert raised.value.code == 0 and capfd.readouterr().out.startswith(f"usage: icdsl {name}")


def test_check_reports_every_error_and_keeps_warnings_at_status_0(icdsl):
    Path("bad.icn").write_text('node a { cpus = -1 }\nmodel m { config = "absent.json" }')
    done = icdsl("check bad.icn --json")
    assert (done.status, [found["line"] for found in json.loads(done.out)["diagnostics"]]) == (2, [1, 2])
    Path("doubt.icn").write_text("param sizes = [8,192]")
    done = icdsl("check doubt.icn --json")
    assert (done.status, [found["severity"] for found in json.loads(done.out)["diagnostics"]]) == (0, ["warning"])


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("model m { layers = 2, hidden = 100, ffn = 8, heads = 3, vocab = 8 }", 2),
        ('cluster c { nodes n { type = std.dgx_h100, count = 9 }, fabric { shape = "switch", radix = 8 } }', 2),
        ('fabric f { file = "absent.conf" }', 2),
        ("model m { layers = 2 }", 0),
        ('cluster c { nodes n { type { cpus = 4 }, count = 9 }, fabric { shape = "switch" } }', 0),
    ],
)
def test_check_finds_what_is_wrong_with_unused_facts_but_not_what_is_missing(icdsl, text, status):
    Path("facts.icn").write_text(text)
    assert icdsl("check facts.icn").status == status


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--out absent/plan.json", "unwritable-file"),
        ("--out .", "unwritable-file"),
        ("--out -", "bad-usage"),
        ("--report plan.pdf", "bad-usage"),
        ("--out small.icn", "output-clash"),
        ("--trace link.json", "output-clash"),
        ("--out a.json --trace ./a.json", "output-clash"),
    ],
)
def test_outputs_are_checked_before_anything_is_solved(icdsl, folder, monkeypatch, flags, code):
    Path("link.json").symlink_to("small.icn")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(questions, "plan", None)
    assert icdsl(f"plan small.icn --json {flags}").codes == [code]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_full_disk_leaves_the_old_file_and_loses_no_answer(icdsl, folder, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    done = icdsl("plan small.icn --only burst --json --out saved.json")
    assert (done.status, done.codes) == (2, ["unwritable-file"])
    assert json.loads(done.out)["answers"]["burst"]["verified"]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_file_sent_to_standard_output_takes_the_place_of_the_summary(icdsl):
    assert list(json.loads(icdsl("plan small.icn --only burst --json --out /dev/stdout").out)["answers"]) == ["burst"]


def test_ctrl_c_keeps_what_was_answered(icdsl, monkeypatch):
    def then_interrupt(*arguments, plan=questions.plan):
        answer = plan(*arguments)
        signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) == signal.SIG_DFL
        return answer

    monkeypatch.setattr(questions, "plan", then_interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        done = icdsl("plan small.icn --out plan.json")
        assert signal.getsignal(signal.SIGINT) == signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    split, burst = json.loads(Path("plan.json").read_text())["answers"].values()
    assert (done.status, split["verified"], burst["stopped"]) == (1, True, "cancelled")


def test_ctrl_c_before_any_answer_replaces_no_file(icdsl, monkeypatch):
    def interrupted(*arguments, plan=questions.plan):
        signal.raise_signal(signal.SIGINT)
        return plan(*arguments)

    monkeypatch.setattr(questions, "plan", interrupted)
    saved, before = Path("saved.json").read_text(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        done = icdsl("plan small.icn --only burst --out saved.json")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (done.status, Path("saved.json").read_text()) == (1, saved) and "kept saved.json" in done.err


def test_verify_accepts_a_saved_plan_and_names_what_an_edit_broke(icdsl):
    assert icdsl("verify small.icn saved.json --exact --report again.html").status == 0
    assert "<svg" in Path("again.html").read_text()
    Path("edited.json").write_text(Path("saved.json").read_text().replace('"block1.mlp", ', ""))
    done = icdsl("verify small.icn edited.json --report again.html")
    assert done.status == 1 and "no stage runs block1.mlp" in done.out


def test_verify_does_not_overwrite_the_plan_that_it_reads(icdsl):
    assert icdsl("verify small.icn saved.json --json --out saved.json").codes == ["output-clash"]


def test_verify_needs_no_valid_default_for_a_saved_param(icdsl):
    Path("small.icn").write_text(Path("small.icn").read_text().replace("param nodes = 2", "param nodes = 0"))
    assert icdsl("verify small.icn saved.json").status == 0


def test_compile_writes_what_other_tools_read(icdsl):
    done = icdsl("compile small.icn --to made/here")
    assert done.status == 0 and set(map(Path, done.out.split())) == set(Path("made/here").iterdir())
    assert {"n-0/0", "n-1/1"} <= set(nx.read_graphml("made/here/burst.cluster.graphml"))
    assert "block5.mlp" in nx.read_graphml("made/here/split.model.graphml")
    optima = []
    for suffix in ("lp", "mps"):
        solver = highspy.Highs()
        solver.setOptionValue("output_flag", False)
        solver.readModel(f"made/here/split.{suffix}")
        solver.run()
        assert solver.getModelStatus() == highspy.HighsModelStatus.kOptimal
        optima.append(solver.getObjectiveValue())
    assert optima[0] == pytest.approx(optima[1], rel=1e-3)


def test_compile_still_writes_the_graphs_of_what_cannot_fit(icdsl):
    done = icdsl(f"compile small.icn --to made {TOO_BIG}")
    assert done.status == 1 and "memory" in done.err
    assert {path.suffix for path in Path("made").iterdir()} == {".graphml"}
    assert icdsl("compile small.icn --to saved.json").status == 2


def test_export_takes_the_one_answer_that_fits(icdsl):
    done = icdsl("export saved.json --to megatron")
    assert done.status == 0 and "--pipeline-model-parallel-size 2" in done.out
    saved = document()
    saved["answers"]["other"] = saved["answers"]["split"] | {"verified": False, "digest": None}
    Path("two.json").write_text(json.dumps(saved))
    unclear, doubtful = icdsl("export two.json --to megatron"), icdsl("export two.json --to megatron --only other")
    assert (unclear.status, unclear.out) == (2, "") and "ambiguous-answer" in unclear.err
    assert (doubtful.status, doubtful.out) == (1, done.out) and "not-verified" in doubtful.err


def test_ctrl_c_replaces_no_file_with_a_plan_that_was_not_simulated(icdsl, monkeypatch):
    def interrupted(*arguments, plan=questions.plan):
        signal.raise_signal(signal.SIGINT)
        return plan(*arguments)

    monkeypatch.setattr(questions, "plan", interrupted)
    Path("place.icn").write_text("""
cluster pod { nodes n { type = std.dgx_h100, count = 1 } }
model moe { layers = 1, hidden = 64, ffn = 64, heads = 2, vocab = 64, experts = 8, top_k = 2 }
place q { model = moe, on = pod, slots = 16, loads = [9, 1, 1, 1, 1, 1, 1, 1] }
""")
    saved, before = Path("saved.json").read_text(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        done = icdsl("plan place.icn --out saved.json")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (done.status, Path("saved.json").read_text()) == (1, saved) and "not-simulated" in done.out
