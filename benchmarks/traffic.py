"""The simulator of requests and the plans for a rate: their CPU time, and their error on measured open loops.

    python benchmarks/traffic.py TRACE... [--measured RESULTS] [--tails TABLE CONFIGS]

The traces are those of Azure/AzurePublicDataset and kvcache-ai/Mooncake. RESULTS is SGLang's `bench_serving` output for
Llama 3.3 70B on 4 H200s, from datacrunch-research/h200-benchmarks. TABLE has vLLM's runs on H100s, with percentiles,
from inference-sim/training, and CONFIGS their models' configs. No constant was fitted to either.
The targets are 3 s for an hour of 40 requests a second, 12 times that for ten hours, and 20 s and 1 GB for a fleet.
"""

import argparse
import csv
import json
import resource
import time
import timeit
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import icdsl
from icdsl.base.budget import Budget
from icdsl.questions.serve.problem import problem_of
from icdsl.questions.serve.search.candidates import PriceTables
from icdsl.questions.serve.traffic.servers import PAGE, grid_of, server_of
from icdsl.readers.runs.serving import read_serving_runs
from icdsl.sim.requests.inputs import Traffic
from icdsl.sim.requests.simulation import simulate

RATE, REPLICAS = 40, 10
TAILS = {
    "token_time": "token_s",
    "first_token_time_p50": "first_token_p50_s",
    "first_token_time_p90": "first_token_p90_s",
    "first_token_time_p99": "first_token_p99_s",
    "request_time_p99": "request_p99_s",
}


def spec(body: str, nodes: int = 32) -> icdsl.Spec:
    cluster = f"cluster pod {{ nodes n {{ type = std.dgx_h200, count = {nodes} }} }}"
    return icdsl.loads(f"{cluster}\nserve q {{ model = std.llama3_70b, on = pod\n{body}\n}}")


def traced(trace: Path) -> str:
    return f'precision = "fp8", requests {{ trace = "{trace.resolve().as_posix()}", per_second = {RATE} }}\n'


def simulator(trace: Path) -> None:
    """Poisson arrivals with the trace's lengths. Each time is the least of three."""
    problem = problem_of(spec(traced(trace) + "parallel { tensor = 2, pipeline = 1 }").questions["q"])
    tables, grid, lengths = PriceTables(problem, Budget()), grid_of(problem.demand), problem.demand.trace
    servers = [server_of(tables.replica("both", tables.both.kinds[0]), 1024, grid)] * REPLICAS
    for hours in (1, 10):
        random, count = np.random.default_rng(0), round(hours * 3600 * RATE)
        own = random.integers(len(lengths.prompts), size=count)
        traffic = Traffic(random.exponential(1 / RATE, count).cumsum(), lengths.prompts[own], lengths.outputs[own])
        spent = min(
            timeit.repeat(partial(simulate, traffic, servers, grid), timer=time.process_time, repeat=3, number=1)
        )
        print(f"{hours:2} h, {count:9,} requests on {REPLICAS} replicas: {spent:.2f} s")


def fleet(trace: Path) -> None:
    began, first = time.process_time(), 1 if trace.suffix == ".csv" else 30
    limits = f"require a: first_token_time_p99 <= {first} s, require b: token_time_p99 <= 50 ms"
    answer = icdsl.plan(spec(f'{traced(trace)}minimize = "cost", {limits}'), time_limit=600).answers["q"]
    spent = f"{time.process_time() - began:.1f} s, {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"
    found = f"{answer.metrics['devices']} GPUs, gap {answer.objective.gap:.0%}" if answer.verified else answer.status
    print(f"{trace.name}, p99 TTFT within {first} s: {spent}, {found}")


def accuracy(results: Path) -> None:
    print("requests/s   TPOT, ms: measured, ours   median TTFT, ms: measured, ours")
    for run in read_serving_runs(results, {"tp": "4"})[0]:
        if not run.open_loop:
            continue
        body = f"""software = std.sglang, prompt = {run.prompt}, output = {run.output}
            replicas = 1, disaggregate = false, parallel {{ tensor = 4, pipeline = 1 }}
            requests {{ per_second = {run.open_loop.rate} }}"""
        ours, theirs = icdsl.plan(spec(body, nodes=1)).answers["q"].metrics, run.measured
        times = (
            theirs["token_time"],
            ours["token_time"],
            theirs.get("first_token_time", np.nan),
            ours["first_token_time_p50"],
        )
        print(f"{run.open_loop.rate:10.1f}", *(f"{1e3 * each:14.1f}" for each in times))


def tails(table: Path, configs: Path) -> None:
    """Each run's constant arrivals and repeated prompts are written as a trace. Overloaded runs are left out."""
    with table.open(encoding="utf-8", newline="") as file:
        runs = [each for each in csv.DictReader(file) if float(each["first_token_s"]) < 10]
    answers = [_replayed(run, configs) for run in runs]
    for metric, column in TAILS.items():
        pairs = [(answer, float(run[column])) for answer, run in zip(answers, runs, strict=True)]
        errors = np.array([answer.metrics[metric] / real - 1 for answer, real in pairs])
        inside = [a.ranges[metric][0] <= real <= a.ranges[metric][1] for a, real in pairs if metric in a.ranges]
        figures = f"median error {np.median(abs(errors)):.0%}, bias {np.median(errors):+.0%}"
        print(f"{metric:22} {len(runs)} runs: {figures}" + f", {sum(inside)} inside its range" * bool(inside))


def _replayed(run: Mapping[str, str], configs: Path) -> icdsl.Answer:
    prompt, distinct, rate = round(float(run["prompt"])), int(run["distinct_prompts"]), float(run["request_rate_per_s"])
    own = {"input_length": prompt, "output_length": int(run["output"])}
    blocks = [[f"{each}-{block}" for block in range(-(-prompt // PAGE))] for each in range(distinct)]
    lines = (own | {"timestamp": 1e3 * at / rate, "hash_ids": blocks[at % distinct]} for at in range(2000))
    with TemporaryDirectory() as folder:
        Path(folder, "run.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
        text = f"""cluster pod {{ nodes n {{ type = std.dgx_h100, count = 1 }} }}
        software engine extends std.vllm {{ serving {{ batch_tokens = {run["batch_tokens"]} }} }}
        serve q {{
          model {{ config = "{(configs / run["config"]).resolve().as_posix()}" }}, precision = "{run["precision"]}"
          on = pod, software = engine, requests {{ trace = "run.jsonl" }}, concurrency = {run["max_running"]}
          replicas = 1, disaggregate = false, parallel {{ tensor = {run["tp"]}, pipeline = 1, expert = 1 }}
        }}"""
        return icdsl.plan(icdsl.loads(text, folder=folder)).answers["q"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--measured", type=Path)
    parser.add_argument("--tails", type=Path, nargs=2)
    options = parser.parse_args()
    for trace in options.traces:
        fleet(trace)
    simulator(options.traces[0])
    if options.measured:
        accuracy(options.measured)
    if options.tails:
        tails(*options.tails)


if __name__ == "__main__":
    main()
