"""Runs that a known device and stack made, from which the fit must find its way back."""

import re

import pytest
from segment.jobs import ask, pins

import icdsl
from icdsl.calibrate.training import calibrate_training
from icdsl.readers.runs.training import read_runs

HEADER = (
    "layers,hidden,ffn,heads,vocab,seq,gpu,gpus,tp,pp,dp,micro_batch,global_batch,recompute,step_time_s,peak_mem_gb"
)
ROW = "8,1024,4096,8,8192,1024,H100,4,1,1,4,1,16,none,0.25,7.5"
TRUTH = "software extends std.megatron_core { launch_time = 300 us, workspace = 6 GiB }"


def table(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text, newline="")
    return tmp_path / "runs.csv"


def measured(hidden, tensor, micro_batch):
    model = f"layers = 4, hidden = {hidden}, ffn = {4 * hidden}, heads = 8, vocab = 8192"
    parallel = pins(tensor=tensor, data=8 // tensor, micro_batch=micro_batch, sharding="zero1")
    job = {"devices": 8, "batch": 64, "sequence": 2048, "parallel": parallel}
    metrics = ask(model, **job, device="matmul_efficiency = 55 %", job=TRUTH).metrics
    figures = f"{metrics['step_time']},{metrics['peak_memory'] / 2**30}"
    return (
        f"4,{hidden},{4 * hidden},8,8192,2048,H100,8,{tensor},1,{8 // tensor},{micro_batch},64,none,{figures},zero1,0,1"
    )


def test_the_fit_recovers_the_constants_and_predicts_unseen_models(tmp_path):
    rows = [measured(hidden, *split) for hidden in (1024, 2048, 4096, 8192) for split in ((1, 1), (2, 4))]
    text, doubts = calibrate_training([table(tmp_path, "\n".join([f"{HEADER},sharding,sequence_parallel,cp", *rows]))])
    fitted = icdsl.loads(text).declarations
    assert fitted["measured_h100"].matmul_efficiency == pytest.approx(0.55, rel=0.08)
    assert fitted["measured_megatron_core"].launch_time == pytest.approx(300e-6, rel=0.15)
    assert fitted["measured_megatron_core"].workspace == pytest.approx(6 * 2**30, rel=0.1)
    errors = re.findall(r"8 runs: mean error (.+)% before, (.+)% after, and (.+)% on models left out", text)
    assert not doubts
    assert len(errors) == 2 and all(float(before) > 15 > 5 > float(unseen) for before, _, unseen in errors)


def test_one_run_admits_that_it_tests_nothing(tmp_path):
    assert "none could be left out" in calibrate_training([table(tmp_path, f"{HEADER}\n{ROW}")])[0]


def test_a_run_that_no_constants_explain(tmp_path):
    header = "layers,hidden,ffn,heads,vocab,seq,gpu,gpus,tp,pp,dp,micro_batch,global_batch,recompute,step_time_s"
    run = f"{header}\n32,4096,14336,32,128256,8192,H100,16,2,1,8,1,128,none,"
    with pytest.raises(icdsl.SpecError, match="as fast as the hardware allows"):
        calibrate_training([table(tmp_path, f"{run}1.7")])
    text, (doubt,) = calibrate_training([table(tmp_path, f"{run}60")])
    assert doubt.code == "poor-fit" and doubt.span.line == 2 and "100 %" not in text


def test_a_cluster_and_software_of_ones_own_are_extended(tmp_path):
    own = icdsl.loads("""
device npu { memory = 64 GB, memory_bandwidth = 1.6 TB/s, peak { bf16 = 300 TFLOP/s } }
cluster c { nodes n { type extends std.dgx_h100 { device = npu }, count = 2 } }
software stack extends std.megatron_core { dropout = true }
""").declarations
    fitted = icdsl.loads(
        calibrate_training([table(tmp_path, f"{HEADER}\n{ROW}")], own["c"], own["stack"])[0]
    ).declarations
    assert fitted["measured_npu"].memory == 64e9 and fitted["measured_stack"].dropout


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{HEADER}\r\n{ROW}\r\n\r\n",
        "sep=;\n" + f"{HEADER}\n{ROW}".replace(",", ";").replace(".", ","),
        f"My runs, of May\n```\n{HEADER.replace('_', '-')}\n{ROW}\n```",
        f"{HEADER.upper()}\n{ROW}".replace(",", "\t"),
        f"# my runs\n{HEADER},status\n{ROW},ok\n{ROW.replace('0.25', '')},oom\n,,,".replace(",", ", "),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    (clean,), (saved,) = (read_runs(table(tmp_path, each)) for each in (f"{HEADER}\n{ROW}", text))
    assert (saved.job, saved.step_time, saved.peak_memory) == (clean.job, 0.25, 7.5 * 2**30)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("step_time_s", "step_time", 1, "no column `step_time_s`"),
        ("micro_batch", "microbatch", 1, "`microbatch` would not be read"),
        (",16,", ",1.000,", 2, "no separator"),
        ("0.25", "250 ms", 2, "no separator or unit"),
        ("0.25", "0,25", 2, "17 cells"),
        ("H100", "MI100", 2, "no node for `MI100`"),
        ("none", "some", 2, "recompute"),
        ("H100,4,1", "H100,4,3", 2, "`tensor = 3` does not divide"),
    ],
)
def test_a_mistake_in_a_table_is_located(tmp_path, old, new, line, words):
    with pytest.raises(icdsl.SpecError) as raised:
        calibrate_training([table(tmp_path, f"{HEADER}\n{ROW}".replace(old, new))])
    first = raised.value.diagnostics[0]
    assert first.span.line == line and words in first.message


def test_a_table_may_name_a_model_and_use_megatrons_words(tmp_path):
    rows = "model,seq_len,gpu,num_gpus,TP,PP,DP,mbs,gbs,step time (s)\nllama3_8b,1024,H100,8,8,1,1,1,1,0.2"
    (run,) = read_runs(table(tmp_path, rows))
    assert (run.job.sequence, run.devices, run.job.parallel.micro_batch) == (1024, 8, 1)
    assert "1 run: mean error" in calibrate_training([tmp_path / "runs.csv"])[0]
