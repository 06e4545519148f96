"""`icdsl calibrate` on serving runs that the cost model wrote under known constants."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from files.sites import command

import icdsl
from icdsl import catalogue
from icdsl.calibrate.serving import calibrate_serving
from icdsl.calibrate.serving_runs import figures_of
from icdsl.readers.runs import serving
from icdsl.readers.runs.serving import read_serving_runs

HEADER = "engine,gpu,model,tp,precision,prompt,output,concurrency,token_s"
ROW = "vllm 0.12,H100,std.llama3_8b,2,bf16,1000,200,8,0.0075"
SAVED = {
    "date": "20260101-120000",
    "backend": "openai",
    "model_id": "meta-llama/Llama-3.1-8B",
    "num_prompts": 80,
    "tp": "2",
    "request_rate": "inf",
    "max_concurrency": 8,
    "completed": 80,
    "failed": 0,
    "total_input_tokens": 80_000,
    "total_output_tokens": 16_000,
    "output_throughput": 990.5,
    "mean_ttft_ms": 120.0,
    "mean_tpot_ms": 7.5,
}
CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "vocab_size": 1000,
}


@pytest.fixture
def written(tmp_path):
    def write(text, name="runs.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def refusal(path, **options):
    with pytest.raises(icdsl.SpecError) as caught:
        calibrate_serving(read_serving_runs(path)[0], **options)
    return caught.value.diagnostics[0]


def test_the_fit_finds_a_slower_engine_and_predicts_models_left_out(capsys, written):
    rows = [
        f"vllm,H100,{model},{tp},fp8,{prompt},200,{load}"
        for model, tp in (("llama3_8b", 1), ("llama3_8b", 4), ("llama3_70b", 2), ("llama3_70b", 8))
        for prompt in (200, 4000)
        for load in (1, 32)
    ]
    runs, _ = read_serving_runs(written("\n".join([HEADER, *(f"{row},1" for row in rows)])))
    truth = replace(catalogue("vllm"), kernel_overhead=7e-6, matmul_efficiency=0.7)
    loads = [(each.sweep.load({}), each.index) for each in figures_of(runs, software=truth)]
    lines = (f"{row},{x.token_time[i]},{x.first_token_time[i]}" for row, (x, i) in zip(rows, loads, strict=True))
    printed, _ = command(capsys, "calibrate", written("\n".join([f"{HEADER},first_token_s", *lines])))

    before, after, unseen = map(float, re.findall(r"([0-9.]+)%", printed)[:3])
    assert before > 20 and after < 1.5 and unseen < 5 and "on models left out" in printed
    fitted = icdsl.loads(printed).declarations["measured_vllm"]
    assert fitted.kernel_overhead == pytest.approx(7e-6, rel=0.1)
    assert fitted.matmul_efficiency == pytest.approx(0.7, rel=0.1)
    assert fitted.serving.expert_diversity == truth.serving.expert_diversity


def test_runs_on_a_specs_own_cluster_model_and_engine(capsys, written):
    spec = """
    device chip { memory = 48 GB, memory_bandwidth = 860 GB/s, peak { bf16 = 360 TFLOP/s } }
    node box { device = chip, devices = 2 }
    cluster lab { nodes n { type = box, count = 1 } }
    model mine extends std.llama3_8b { layers = 16 }
    software ours extends std.sglang { serving { batch_tokens = 2048 } }
    """
    table = written("model,tp,prompt,output,concurrency,tpot_ms\nmine,2,1000,200,8,12")
    printed, _ = command(capsys, "calibrate", table, "--spec", written(spec, "lab.icn"), "--software", "ours")
    fitted = icdsl.loads(printed).declarations
    assert fitted["measured_chip"].memory == 48e9 and fitted["measured_ours"].serving.batch_tokens == 2048
    assert "none could be left out" in printed and "an H100's stand in" in printed


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(SAVED),
        json.dumps(SAVED, indent=2),
        json.dumps([SAVED, SAVED], indent=2),
        f"{json.dumps(SAVED)}\n{json.dumps(SAVED)}",
        "Load test\n\nTP;ISL;OSL;Concurrency;TTFT (ms);TPOT (ms);Output tokens per s\n2;1000;200;8;120;7,5;990,5\n",
    ],
)
def test_every_form_gives_the_same_run(written, text):
    run = read_serving_runs(written(text))[0][-1]
    assert (run.tensor, run.prompt, run.output, run.concurrency) == (2, 1000, 200, 8)
    assert run.measured == {"token_time": 0.0075, "tokens_per_second": 990.5, "first_token_time": 0.12}


def distribution(mean):
    return {"successful": {"mean": mean}, "total": {"mean": mean}}


def aiperf(**config):
    means = {"input_sequence_length": 1000, "output_sequence_length": 201, "request_count": 80}
    times = {"time_to_first_token": 120, "inter_token_latency": 10}
    return {name: {"unit": "ms", "avg": mean} for name, mean in (means | times).items()} | {"input_config": config}


def guidellm(**strategy):
    means = {"prompt_token_count": 1000, "output_token_count": 201, "time_to_first_token_ms": 120}
    means |= {"inter_token_latency_ms": 10, "time_per_output_token_ms": 10.5, "request_concurrency": 7.9}
    metrics = {name: distribution(mean) for name, mean in means.items()} | {"request_totals": {"successful": 80}}
    return {"benchmarks": [{"config": {"strategy": strategy}, "metrics": metrics}]}


BENCH = SAVED | {"total_output_tokens": 80 * 201, "mean_tpot_ms": 10, "max_concurrency": None, "request_rate": 4}
OLD_SGLANG = {key: value for key, value in BENCH.items() if "mean" not in key} | {"median_ttft_ms": 120}


@pytest.mark.parametrize(
    ("result", "running"),
    [
        (BENCH, 9),
        (BENCH | {"burstiness": 100.0}, 8.01),
        (BENCH | {"max_concurrency": 6, "concurrency": 5.9}, 6),
        (OLD_SGLANG | {"mean_e2e_latency_ms": 2120, "concurrency": 3.3}, 9),
        (aiperf(loadgen={"concurrency": 8}), 8),
        (aiperf(loadgen={"request_rate": 4, "request_rate_mode": "constant"}), 8),
        (aiperf(phases=[{"name": "warmup", "concurrency": 2}, {"type": "poisson", "rate": 4}]), 9),
        (guidellm(type_="concurrent", streams=8), 8),
        (guidellm(type_="throughput", max_concurrency=512), 8),
        (guidellm(type_="poisson", rate=4, max_concurrency=512), 9),
    ],
)
def test_each_load_generator_in_closed_and_open_loops(written, result, running):
    (run,), _ = read_serving_runs(written(json.dumps(result)), {"tp": "2"})
    assert (run.prompt, run.output, run.concurrency) == (1000, 201, pytest.approx(running))
    assert run.measured == pytest.approx({"token_time": 0.01, "first_token_time": 0.12})


def test_an_overloaded_run_gives_only_its_time_per_token(written):
    (run,), _ = read_serving_runs(written(json.dumps(BENCH | {"request_throughput": 2})))
    assert (run.concurrency, run.measured) == (4, {"token_time": 0.01})


def test_the_engine_the_model_and_the_split_are_read_from_a_result(capsys, written):
    server = {"tp_size": 4, "model_path": "meta-llama/Llama-3.3-70B-Instruct", "kv_cache_dtype": "auto"}
    result = BENCH | {"backend": "sglang-oai", "server_info": server, "tp": None, "model_id": None, "mean_tpot_ms": 16}
    printed, _ = command(capsys, "calibrate", written(json.dumps(result), "a.jsonl"), "--given", "gpu=H200")
    assert "measured_sglang" in icdsl.loads(printed).declarations
    saved = written(json.dumps(BENCH | {"backend": "vllm"}))
    assert [read_serving_runs(saved, given)[0][0].engine for given in ({}, {"engine": "trt"})] == ["vllm", "trt"]


def test_sglangs_tensor_size_counts_the_ranks_of_data_parallel_attention(written):
    server = {"tp_size": 16, "dp_size": 8, "ep_size": 16, "enable_dp_attention": True}
    result = json.dumps(BENCH | {"server_info": server, "tp": None})
    given = {"gpu": "H200", "model": "std.deepseek_v3", "prefix": "0.5"}
    sweep = figures_of(read_serving_runs(written(result), given)[0])[0].sweep
    assert (sweep.layout.tensor, sweep.layout.data, sweep.layout.devices, sweep.service.prefilled) == (2, 8, 16, 500)


def test_given_fills_only_what_a_run_leaves_out(capsys, written, tmp_path):
    saved, config = written(json.dumps(SAVED), "a.json"), written(json.dumps(CONFIG), "config.json")
    (run,), _ = read_serving_runs(saved, {"tp": "8", "precision": "FP8", "config": "config.json"}, tmp_path)
    assert (run.tensor, run.precision, run.config) == (2, "fp8", config)
    printed, _ = command(capsys, "calibrate", saved, "--given", "gpu=H200", "--given", f"config={config}")
    assert list(icdsl.loads(printed).declarations) == ["measured_h200", "measured_vllm"] and "in BF16" in printed


def test_a_saved_result_takes_the_model_that_is_given(written):
    (run,), _ = read_serving_runs(written(json.dumps(SAVED)), {"model": "std.llama3_8b"})
    assert run.model == "std.llama3_8b"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (",tp,", ",tq,", "no column `tp`"),
        ("token_s", "speed", "no column `token_s`"),
        (",0.0075", ",", "a run needs a time"),
        (",0.0075", ",0", "none may be zero"),
        (",0.0075", ",7 ms", "must be a number"),
        (",8,", ",,", "gives no `concurrency`"),
        (",2,", ",3,", "does not divide"),
        ("bf16", "bf61", "not a precision"),
        ("H100", "L4", "no node for `L4`"),
        ("vllm 0.12", "tgi", "no engine like `tgi`"),
        ("std.llama3_8b", "std.h100", "is no model"),
        ("std.llama3_8b", "llama3_405b", "do not fit"),
    ],
)
def test_a_mistake_is_named_at_its_line(written, old, new, said):
    found = refusal(written(f"{HEADER}\n{ROW}".replace(old, new)))
    assert found.code == "bad-table" and said in found.message and found.span.line == 1 + (old not in HEADER)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"ramp_up_strategy": "linear"}, "changed as it went"),
        ({"spec_decode_num_drafts": 9}, "drafted"),
        ({"failed": 3}, "failed"),
        ({"completed": None}, "not a result"),
    ],
)
def test_a_saved_result_that_cannot_be_fitted(written, change, said):
    found = refusal(written(f"{json.dumps(SAVED)}\n{json.dumps(SAVED | change)}"))
    assert said in found.message and found.span.line == 2


def test_one_software_is_one_engine_that_serves(written):
    assert refusal(written(f"{HEADER}\n{ROW}"), software=catalogue("fsdp")).code == "wrong-software"
    two = written(f"{HEADER}\n{ROW}\n{ROW.replace('vllm', 'sglang')}")
    assert refusal(two, software=catalogue("vllm")).code == "bad-usage"


def test_too_many_runs(written, monkeypatch):
    monkeypatch.setattr(serving, "MOST_RUNS", 2)
    assert refusal(written("\n".join([HEADER, ROW, ROW, ROW]))).code == "too-large"


def test_a_stored_table_and_its_calibration_still_open():
    folder = Path(__file__).parents[1] / "formats" / "1"
    runs, warnings = read_serving_runs(folder / "serving-runs.csv")
    stored = icdsl.load(folder / "serving-calibrated.icn").declarations
    assert len(figures_of(runs, software=stored["measured_vllm"])) == 9 and not warnings
    assert stored["measured_h100"].read_efficiency < 1 and stored["measured_vllm"].serving.step_overhead > 0


def test_runs_faster_than_the_memory_can_be_read_are_refused(tmp_path):
    header = "gpu,model,tp,precision,prompt,output,concurrency,token_s"
    (path := tmp_path / "runs.csv").write_text(f"{header}\nH100,std.llama3_70b,4,fp8,1000,500,32,0.003\n")
    assert refusal(path).code == "impossible-fit"


def test_a_saved_run_is_asked_at_once_for_all_that_it_lacks(written):
    bare = {key: value for key, value in SAVED.items() if key not in ("tp", "model_id")}
    assert "--given tp=... --given gpu=... --given model=..." in refusal(written(json.dumps(bare), "run.json")).help
