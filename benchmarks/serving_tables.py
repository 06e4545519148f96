"""Published serving runs, as the cost model prices them under any constants.

- `measured.csv`: NVIDIA's NIM benchmark tables ("nim"), and the measured rows of github.com/ai-dynamo/aiconfigurator at
  095f58a, its own ("aic") and InferenceX's ("inferencex").
- `other_models.csv`: more of InferenceX's, from the same file.
- `deepseek_node.csv`, `deepseek_disaggregated.csv`: InferenceX's, through github.com/SemiAnalysisAI/InferenceX-app.

Runs that mostly queued are left out, and so are those that drafted tokens and do not say how many.
"""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

import icdsl
from icdsl.calibrate.fitting import Values, tuned
from icdsl.collectives import Network
from icdsl.cost.serving.links import Links, links_of
from icdsl.cost.serving.replica import Replica, Role
from icdsl.cost.serving.service import Layout, Service, cut_blocks
from icdsl.questions.ranges import Conditions
from icdsl.questions.serve.clients import Replicas, closed_loop
from icdsl.questions.serve.conditions import conditions_of
from icdsl.questions.serve.problem import problem_of
from icdsl.questions.serve.queueing import PrefillQueue
from icdsl.spec import Cluster, Model, Parallel, Requests, Serve, Speculative

TABLES = ("measured", "other_models", "deepseek_node", "deepseek_disaggregated")
COLUMNS = {"token_time": "token_s", "first_token_time": "first_token_s", "tokens_per_second": "output_tokens_per_s"}
#: The prompts a second of all prefill replicas at their peak, which `_prefill_rate` reads from a run's tail.
PREFILL_RATE = "prefill_rate"
#: With no more clients than these, the median request finds no other's prompt before its own. Unlike the mean, its
#: TTFT is then free of the first wave of requests, and of kernels that compile on first use.
MEDIAN, FEW_CLIENTS = "first_token_time_p50", 8
_NODES = {"A100": "dgx_a100", "GB200": "gb200_nvl72", "GB300": "gb300_nvl72"}
_ROLES: Mapping[Role, str] = {"both": "", "prefill": "prefill_", "decode": "decode_"}
#: The owner of the `acceptance` of a model's own drafts, among the constants.
DRAFTER = "drafts"
Row = Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Sweep:
    """The runs of one deployment, which differ only in their clients."""

    table: str
    rows: list[Row]
    service: Service
    #: Each role's split, links and replicas.
    roles: Mapping[Role, tuple[Layout, Links, int]]

    def predicted(self, values: Values) -> list[dict[str, float]]:
        """Each row's metrics. A KV cache's transfer takes milliseconds of seconds here, and is left out."""
        device, software = tuned(self.service.device, values), tuned(self.service.software, values)
        drafting = {each.field: value for each, value in values.items() if each.owner == DRAFTER}
        service, clients = replace(self.service, device=device, software=software, **drafting), self.clients
        own = {role: Replica(service, layout, links, role) for role, (layout, links, _) in self.roles.items()}
        if "both" in own:
            load = own["both"].load(clients)
            figures = {metric: getattr(load, metric) for metric in COLUMNS}
            figures[MEDIAN] = load.first_token_time - own["both"].burst_time(load.running)
            return [{metric: each[at] for metric, each in figures.items()} for at in range(len(clients))]
        groups = [
            Replicas(own["decode"], self.roles["decode"][2], math.inf),
            Replicas(own["prefill"], self.roles["prefill"][2], math.inf, PrefillQueue(own["prefill"])),
        ]
        loops = (closed_loop(each, groups) for each in clients)
        figures = ((e.replicas[0].token_time, sum(e.first_token.values()), e.rate * service.output) for e in loops)
        peak = {PREFILL_RATE: groups[1].number * groups[1].queue.peak}
        return [dict(zip(COLUMNS, each, strict=True)) | peak for each in figures]

    @property
    def layout(self) -> Layout:
        """Of the replicas that decode."""
        return [*self.roles.values()][-1][0]

    @property
    def clients(self) -> list[int]:
        return [int(row["concurrency"]) for row in self.rows]


@dataclass(frozen=True)
class Figure:
    """One measured metric of one run."""

    sweep: Sweep
    index: int
    metric: str

    @property
    def row(self) -> Row:
        return self.sweep.rows[self.index]

    @property
    def measured(self) -> float:
        """0 if it was not."""
        if self.metric == MEDIAN:
            few = "both" in self.sweep.roles and 1 < int(self.row["concurrency"]) <= FEW_CLIENTS
            return float(self.row.get("first_token_p50_s") or 0) * few
        if self.metric == PREFILL_RATE:
            return _prefill_rate(self.row) if "prefill" in self.sweep.roles else 0
        return float(self.row[COLUMNS[self.metric]] or 0)

    @property
    def capped(self) -> bool:
        """Whether the run's recipe let decode hold no more than its clients, so that some waited there."""
        most = float(self.row.get("decode_max_batch") or math.inf) * self.sweep.layout.data
        return most * [*self.sweep.roles.values()][-1][2] <= int(self.row["concurrency"])

    @property
    def loaded(self) -> bool:
        return self.row["concurrency"] != "1" or "prefill" in self.sweep.roles

    @property
    def source(self) -> str:
        """Who ran it and, for InferenceX, which model in which way."""
        who = self.row["id"].partition("-")[0]
        return f"{who}, {self.row['model']}" if who == "ixother" else who

    @property
    def conditions(self) -> Conditions:
        sweep = self.sweep
        layouts = [layout for layout, _, _ in sweep.roles.values()]
        several = any(each.devices > (4 if self.row["gpu"].startswith("GB") else 8) for each in layouts)
        replicas = [(sweep.service, each) for each in layouts]
        return conditions_of(replicas, loaded=self.loaded, spanning=several, disaggregated=len(layouts) > 1)


def figures(folder: Path, configs: Path) -> list[Figure]:
    sweeps = [sweep for table in TABLES for sweep in _sweeps(table, folder, configs)]
    metrics = (*COLUMNS, MEDIAN, PREFILL_RATE)
    found = (Figure(sweep, at, metric) for sweep in sweeps for at in range(len(sweep.rows)) for metric in metrics)
    return [each for each in found if each.measured]


def _prefill_rate(row: Row) -> float:
    """All clients begin at once, and send ten requests each. So the 99th percentile of a large run is the time that
    prefill takes for nine tenths of the first ones."""
    clients, median, tail = (float(row[key] or 0) for key in ("concurrency", "first_token_p50_s", "first_token_p99_s"))
    return 0.9 * clients / tail if clients >= 100 and tail > max(8, 3 * median) else 0


def errors(of: Sequence[Figure], values: Values) -> np.ndarray:
    """The logarithm of our figure over the measured one."""
    found = {sweep: sweep.predicted(values) for sweep in dict.fromkeys(each.sweep for each in of)}
    return np.log([found[e.sweep][e.index][e.metric] / e.measured for e in of])


def _sweeps(table: str, folder: Path, configs: Path) -> Iterator[Sweep]:
    alike = defaultdict(list)
    with (folder / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            drafts = row.get("mtp_draft_tokens") if row.get("mtp") == "1" else "0"
            if drafts and _engine(row) and row.get("mostly_queued") != "1":
                split = tuple((role, *_split(row, at, int(drafts))) for role, at in _ROLES.items() if f"{at}tp" in row)
                given = (row[key] for key in ("gpu", "config", "precision", "cache_precision", "prompt", "output"))
                alike[split, _engine(row), *given].append(row)
    for (split, engine, gpu, config, precision, cache_precision, prompt, output), rows in alike.items():
        layout = split[-1][1]
        problem = problem_of(
            Serve(
                model=Model(config=configs / config),
                on=_cluster(gpu),
                software=icdsl.catalogue(engine),
                precision=precision,
                cache_precision=cache_precision or None,
                prompt=float(prompt),
                output=float(output),
                requests=Requests(clients=max(int(row["concurrency"]) for row in rows)),
                speculative=Speculative(draft_tokens=layout.draft_tokens),
                parallel=Parallel(tensor=layout.tensor, data=layout.data, expert=layout.expert, pipeline=1),
            )
        )
        service = problem.service
        roles = {
            role: (each, links_of(_network(gpu), np.arange(each.devices), each, service), count)
            for role, each, count in split
        }
        fits = all(Replica(service, each, Links(), role).max_requests for role, each, _ in split)
        if fits and not cut_blocks(service.model, service.stored, layout):
            yield Sweep(table, rows, service, roles)
        else:
            print(
                f"left out, {len(rows)} runs from {rows[0]['id']}: the model does not fit, or a split cuts its blocks"
            )


def _engine(row: Row) -> str | None:
    words = row["engine"].replace("NIM", "trtllm").split()
    return next((name for name in ("vllm", "sglang", "trtllm") if name in words and "mori" not in words), None)


def _split(row: Row, role: str, drafts: int) -> tuple[Layout, int]:
    """With `attention_dp`, a table's `tp` is all of a replica's GPUs."""
    size, expert = int(row[f"{role}tp"]), int(row[f"{role}ep"])
    data = size if row.get(f"{role}attention_dp") == "1" else 1
    spare = -256 % expert if data > 1 and "DeepSeek" in row["model"] else 0
    return Layout(size // data, 1, expert, data, spare, drafts), int(row.get(f"{role}replicas", 1))


@cache
def _cluster(gpu: str) -> Cluster:
    node = _NODES.get(gpu) or (f"{gpu}_platform" if gpu.startswith("MI") else f"dgx_{gpu}").lower()
    nodes = f"nodes n {{ type = std.{node}, count = {18 if gpu.startswith('GB') else 4} }}"
    text = f'cluster pod {{ {nodes}, fabric {{ shape = "rail_optimized" }}, transport = std.infiniband }}'
    return icdsl.loads(text).declarations["pod"]


@cache
def _network(gpu: str) -> Network:
    return Network(_cluster(gpu))
