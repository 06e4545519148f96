"""Predicted against measured kernels, by GPU.

    python benchmarks/kernel_times.py KERNELS

KERNELS is a folder with gemm.csv, experts.csv and attention.csv: forward times under TensorRT-LLM, from the tables of
github.com/ai-dynamo/aiconfigurator at 095f58a. This fits the devices' constants and prints them beside the catalogue's.
Then it gives the median errors: with the catalogue's constants, and on shapes that were left out of the fit.

A timing also holds what the library does around the kernel, such as casting its input or sorting tokens by expert.
Those constants are fitted too, one set for all GPUs, and stay here: the catalogue's stacks are fitted to whole runs.
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from icdsl import catalogue
from icdsl.base.arrays import Floats
from icdsl.cost.kernels import FORMATS, TILE, Kernels, kernels_on
from icdsl.model.kinds.attention import Attention
from icdsl.model.operator import VALUE_BYTES, Fused, MicroBatch
from icdsl.spec import Software

DEVICES = {"A100": "a100_80gb", "H100": "h100", "H200": "h200", "B200": "b200", "GB200": "gb200", "GB300": "gb300"}
ARCHITECTURES = {"A": "Ampere", "H": "Hopper", "B": "Blackwell"}
#: The tables' precisions as the nearest of a job's. Weights that are narrower than that are in `STORED`.
PRECISIONS = {"bfloat16": "bf16", "fp8": "fp8", "fp8_block": "fp8", "nvfp4": "nvfp4"}
PRECISIONS |= {"w4a16_mxfp4": "bf16", "w4a8_mxfp4_mxfp8": "mxfp8"}
STORED = dict.fromkeys(("w4a16_mxfp4", "w4a8_mxfp4_mxfp8"), 1 / 2 + 1 / 32)
#: The columns that make a shape. All the timings of a shape are left out together, on every GPU and precision.
SHAPES = {"gemm": ("n", "k"), "experts": ("hidden", "expert_ffn", "ep"), "attention": ("heads", "batch")}
FOLDS = 6

#: Each constant's start, and the range in which it is physical.
DEVICE = {"matmul_efficiency": (0.75, 0.3, 0.95), "memory_efficiency": (0.85, 0.3, 0.95)}
DEVICE |= {f"{what}_slowness": (1, 0.5, 3) for what in ("kernel", "attention", "fp8", "fp4")}
LIBRARY = {
    "kernel_overhead": (3e-6, 1e-6, 1e-5),
    "fp8_efficiency": (0.9, 0.5, 1),
    "attention_efficiency": (0.7, 0.3, 1),
}
#: Of each routine: its further kernels; their passes over its activations, and over those of the whole expert group;
#: and its shares of a plain multiplication's rate and bandwidth.
ROUTINE = {"kernels": (4, 0, 20), "passes": (4, 0, 20), "group_passes": (0.5, 0, 10)}
ROUTINE |= {"computing": (0.9, 0.1, 1), "reading": (0.9, 0.2, 1)}
#: With an FP8 cache, attention multiplies in FP8 and takes its softmax as before.
FP8_ATTENTION = {"speedup": (1.4, 1, 2)}
#: This routine's timings hardly depend on `ep`, and imply up to four times the memory's bandwidth. So it did not route
#: as the table says. It counts like any other, and the last column is without it.
DOUBTFUL = "min_latency"
#: Errors below this count by their square, and larger ones by their size.
NOISE = 0.03
#: Draws of uneven routing that are averaged.
DRAWS = 200

Key = tuple[str, str]
Values = Mapping[Key, float]
Routine = Mapping[str, float]


@dataclass(frozen=True)
class Timings:
    """The rows of one table for one GPU and one routine of the library."""

    table: str
    gpu: str
    routine: str
    precision: str
    columns: Mapping[str, Floats]
    folds: Floats

    def constants(self) -> Iterator[tuple[Key, tuple[float, float, float]]]:
        """Those that these timings show. Slownesses are over an H100's, so it has none."""
        narrow = FORMATS.get(PRECISIONS[self.precision])
        shown = ["attention" if self.table == "attention" else narrow and narrow.peak, "kernel"] * (self.gpu != "H100")
        for field in ("matmul_efficiency", "memory_efficiency", *(f"{what}_slowness" for what in shown if what)):
            yield (self.gpu, field), DEVICE[field]
        yield from ((("library", field), limits) for field, limits in LIBRARY.items())
        yield from (((self.routine, field), (ROUTINE | FP8_ATTENTION)[field]) for field in self._routine_fields())

    def _routine_fields(self) -> tuple[str, ...]:
        if self.table == "experts":
            return tuple(ROUTINE)
        if self.table == "gemm":
            return () if self.precision == "bfloat16" else ("kernels", "passes")
        if "decode" in self.routine:
            return ("kernels",)
        return ("kernels", "passes", *["speedup"] * self.routine.endswith("fp8"))

    def errors(self, values: Values) -> Floats:
        """The logarithm of our time over the measured one."""
        own = {field: values[key] for field in DEVICE if (key := (self.gpu, field)) in values}
        routine = {field: values[self.routine, field] for field in self._routine_fields()}
        software = Software(**{field: values["library", field] for field in LIBRARY})
        kernels = kernels_on(
            replace(catalogue(DEVICES[self.gpu]), power_efficiency=1, **own), software, PRECISIONS[self.precision]
        )
        seconds = MODELS[self.table](kernels, self, routine) + kernels.streaming(0, routine.get("kernels", 0))
        return np.log(seconds / (1e-6 * self.columns["time_us"]))


def gemm(kernels: Kernels, timings: Timings, routine: Routine) -> Floats:
    rows, inner, columns = (timings.columns[name] for name in "mkn")
    casting = kernels.streaming(routine.get("passes", 0) * VALUE_BYTES * rows * inner, 0)
    return kernels.matmul(rows, inner, columns, narrow=True) + casting


def experts(kernels: Kernels, timings: Timings, routine: Routine) -> Floats:
    """Gated MLPs as two grouped multiplications. Experts that fill a tile are priced apart from the others."""
    table, width = timings.columns, STORED.get(timings.precision, kernels.narrow.width)
    hidden, wide, visits = table["hidden"], table["expert_ffn"], table["full_visits"] + table["other_visits"]
    grouped = replace(
        kernels,
        software=replace(kernels.software, matmul_efficiency=routine["computing"], kernel_overhead=0),
        fp8_rate=kernels.fp8_rate or kernels.rate,
        bandwidth=routine["reading"] * kernels.bandwidth,
        narrow=replace(kernels.narrow, width=width),
    )
    copies = routine["passes"] * visits + routine["group_passes"] * table["tokens"] * table["top_k"]
    seconds = kernels.streaming(VALUE_BYTES * (3 * wide * visits + hidden * copies), 3)
    for count, rows in ((table[each], table[f"{each}_visits"]) for each in ("full", "other")):
        for sides in ((hidden, 2 * wide), (wide, hidden)):
            each = rows / np.where(count, count, 1)
            seconds += grouped.matmul(each, *sides, count=count, narrow=timings.precision != "bfloat16")
    return seconds


def attention(kernels: Kernels, timings: Timings, routine: Routine) -> Floats:
    """Decoding reads the KV cache. A prefill's timing also holds the rotary embedding, and writing the cache."""
    table = timings.columns
    values = table["head_dim"] * table["batch"] * table["seq"]
    if "decode" in timings.routine:
        return kernels.streaming(2 * table["kv_heads"] * values * table["cache_bytes"])
    around = kernels.streaming(routine["passes"] * VALUE_BYTES * (table["heads"] + 2 * table["kv_heads"]) * values, 0)
    return kernels.mixing(Fused(table["flops"] / routine.get("speedup", 1), table["traffic"]))[0] + around


MODELS = {"gemm": gemm, "experts": experts, "attention": attention}


@cache
def busiest(tokens: int, count: int, top_k: int, groups: int, routing: str) -> dict[str, float]:
    """The busiest rank's experts that fill a tile, its others that have a token, and the visits of each.

    The collector draws uneven loads from a bounded power law, and times the rank that gets the most.
    """
    visits = tokens * top_k
    if routing == "balanced":
        touched = max(1, min(visits, count) // groups)
        loads = np.full((1, touched), max(1, visits / groups / touched))
    else:
        power = 1 - float(routing.removeprefix("power_law_"))
        ends = sorted(end**power for end in ((1, 0.8 * tokens) if visits > count else (0.01, 2)))
        weights = np.random.default_rng(0).uniform(*ends, (DRAWS, groups, count // groups)) ** (1 / power)
        ranks = np.minimum(np.round(visits * weights / weights.sum((1, 2), keepdims=True)), tokens)
        loads = ranks[np.arange(DRAWS), ranks.sum(2).argmax(1)]
    kinds = {"full": loads > TILE, "other": (loads > 0) & (loads <= TILE)}
    counts = {name: each.sum(1).mean() for name, each in kinds.items()}
    return counts | {f"{name}_visits": (loads * each).sum(1).mean() for name, each in kinds.items()}


def numbers(table: str, row: dict[str, str]) -> dict[str, float]:
    """The row's whole numbers and its time, and what follows from them."""
    whole = {name: int(cell) for name, cell in row.items() if cell.isdigit()}
    found: dict[str, float] = {**whole, "time_us": float(row["time_us"])}
    if table == "experts":
        layer = (whole[name] for name in ("tokens", "experts", "top_k", "ep"))
        found |= busiest(*layer, row["routing"])
    if table == "attention":
        core = Attention(whole["heads"], whole["kv_heads"], whole["head_dim"], whole["head_dim"], None, False)
        work = core.forward(MicroBatch(whole["batch"], whole["seq"], 1, 1), Software())
        found |= {"flops": work.flops, "traffic": work.traffic, "cache_bytes": 2 - (row["cache_precision"] == "fp8")}
    return found


def read(folder: Path) -> Iterator[Timings]:
    for table, shape in SHAPES.items():
        with (folder / f"{table}.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        shapes = sorted({tuple(int(row[name]) for name in shape) for row in rows})
        order = np.random.default_rng(0).permutation(len(shapes))
        folds, groups = dict(zip(shapes, order % FOLDS, strict=True)), defaultdict(list)
        for row in rows:
            routine = " ".join(
                filter(None, (table, row.get("kernel"), row.get("phase"), row["precision"], row.get("cache_precision")))
            )
            if table == "experts":
                # The library has other kernels for each architecture under one name.
                routine = routine.replace(" ", f" {ARCHITECTURES[row['gpu'].removeprefix('G')[0]]} ", 1)
            fold = folds[tuple(int(row[name]) for name in shape)]
            groups[row["gpu"], routine, row["precision"]].append({**numbers(table, row), "fold": fold})
        for names, group in groups.items():
            shared = set.intersection(*map(set, group))
            columns = {name: np.array([each[name] for each in group], float) for name in shared}
            yield Timings(table, *names, columns, columns["fold"])


def fit(measured: list[Timings], without: int | None = None, given: Values | None = None) -> Values:
    """The constants but those `given`, from all the folds but one. The three tables weigh the same."""
    given = given or {}
    limits = {key: each for timings in measured for key, each in timings.constants() if key not in given}
    start, low, high = np.array(list(limits.values())).T
    sizes = {table: sum(len(each.folds) for each in measured if each.table == table) for table in SHAPES}
    shown = [[key in dict(each.constants()) for key in limits] for each in measured]
    weights = np.concatenate([(each.folds != without) / sizes[each.table] ** 0.5 for each in measured])

    def values(point: Floats) -> Values:
        return {**given, **dict(zip(limits, point * start, strict=True))}

    def residuals(point: Floats) -> Floats:
        trial = values(point)
        errors = np.concatenate([each.errors(trial) for each in measured])
        return weights * errors / (errors**2 + NOISE**2) ** 0.25

    sparsity = np.repeat(shown, [len(each.folds) for each in measured], axis=0)
    bounds = (low / start, high / start)
    return values(least_squares(residuals, np.ones(len(start)), bounds=bounds, jac_sparsity=sparsity, ftol=1e-4).x)


def show(title: str, measured: list[Timings], errors: list[Floats]) -> None:
    print(f"\n{title:32}", *(f"{table:>20}" for table in (*SHAPES, "experts, undoubted")))
    for gpu in DEVICES:
        own = [(each, error) for each, error in zip(measured, errors, strict=True) if each.gpu == gpu]
        columns = [[error for each, error in own if each.table == table] for table in SHAPES]
        columns.append([error for each, error in own if each.table == "experts" and DOUBTFUL not in each.routine])
        sizes = [np.abs(np.expm1(np.concatenate(column))) for column in columns]
        cells = (f"{np.median(each):.1%} ({np.percentile(each, 90):.0%}) of {len(each)}" for each in sizes)
        print(f"{gpu:32}", *(f"{cell:>20}" for cell in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", type=Path)
    measured = list(read(parser.parse_args().kernels))
    fitted = fit(measured)
    present = {key: getattr(catalogue(DEVICES[key[0]]), key[1]) for key in fitted if key[0] in DEVICES}
    print(f"{'constant':64} {'fitted':>10} {'catalogue':>10}")
    for key in sorted(fitted):
        print(f"{' '.join(key):64} {fitted[key]:10.3g}", f"{present[key]:10.3g}" if key in present else "")
    print("\nMedian error (and 90th percentile) of so many timings")
    library = fit(measured, given=present)
    show("with the catalogue's devices", measured, [each.errors(library) for each in measured])
    fits = [fit(measured, without=fold) for fold in range(FOLDS)]
    unseen = [np.choose(each.folds.astype(int), [each.errors(values) for values in fits]) for each in measured]
    show("on shapes left out of the fit", measured, unseen)


if __name__ == "__main__":
    main()
