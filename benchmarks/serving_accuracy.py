"""Predicted against measured serving runs.

    python benchmarks/serving_accuracy.py SERVING CONFIGS          the catalogue's constants
    python benchmarks/serving_accuracy.py SERVING CONFIGS --fit    a step of their fit, and each source left out in turn

SERVING is a folder of the tables that `serving_tables.py` names, and CONFIGS one of Hugging Face configs. To fit
the catalogue, copy the constants into it and repeat until they stay where they are.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from operator import attrgetter
from pathlib import Path

import numpy as np
import serving_tables
from serving_tables import DRAFTER, MEDIAN, PREFILL_RATE, Figure, Sweep

from icdsl import catalogue
from icdsl.base.arrays import Bools, Floats
from icdsl.calibrate.fitting import NUDGE, Constant, Fit, Values
from icdsl.cost.serving.service import OWN_ACCEPTANCE

ALL = "every engine"
ENGINES = ("std.vllm", "std.sglang", "std.trtllm")
#: Devices of one chip share their constants, under the name of the first.
CHIPS = (
    ("std.h100",),
    ("std.h200",),
    ("std.a100_80gb",),
    ("std.b200", "std.gb200", "std.gb300", "std.b300"),
    ("std.mi300x", "std.mi325x"),
    ("std.mi355x",),
)
#: What is fitted: the round figure that each is pulled to, and the range in which it is physical.
EACH_CHIP = {"read_efficiency": (0.8, 0.5, 0.92)}
#: Blackwell's engines overlap the launches in a graph, and no kernel of AMD's was timed alone.
LATER_CHIPS = EACH_CHIP | {"graph_slowness": (1, 0.5, 3)}
EACH_ENGINE = {
    "kernel_overhead": (3e-6, 1.5e-6, 6e-6),
    "serving.step_overhead": (0.6e-3, 0.2e-3, 1.2e-3),
    "serving.token_overhead": (5e-6, 1e-6, 30e-6),
    "serving.tokenize_time": (2e-6, 0, 10e-6),
    "serving.launch_time": (20e-6, 5e-6, 120e-6),
    "serving.expert_efficiency": (0.6, 0.3, 1),
    "serving.burst_tokens": (2000, 0, 16_000),
    "serving.burst_share": (0.1, 0, 0.3),
    "serving.draft_overhead": (1e-3, 0, 6e-3),
    "serving.reduce_latency": (8e-6, 5e-6, 25e-6),
    "serving.waiting_steps": (3, 1, 12),
    "serving.handoff_steps": (12, 0, 60),
    "serving.handoff_burst_share": (0.05, 0, 0.5),
}
SHARED = {
    "attention_efficiency": (0.7, 0.35, 1),
    "serving.request_overhead": (3e-3, 1e-3, 10e-3),
    "serving.cache_efficiency": (0.85, 0.4, 0.95),
    "serving.block_efficiency": (0.9, 0.4, 1),
    "serving.expert_diversity": (0.7, 0.2, 1),
    "serving.rank_overhead": (1e-3, 0, 5e-3),
}
#: What each figure weighs in a fit. Throughput mostly repeats the time per token, and a wait under load is erratic.
#: Prefill's peak rate is read from a tail that holds other waits too, so it is only shown.
WEIGHTS = {"TPOT": 1.0, "throughput": 0.2, "TTFT, unloaded": 0.7, "TTFT, under load": 0.5}
WEIGHTS |= {"median TTFT": 0.5, "prefill's rate": 0}
#: The only deployments that these fields bear on, by a word in their name.
_BEARS_ON: dict[str, Callable[[Sweep], object]] = {
    "handoff": lambda each: "prefill" in each.roles,
    "serving.burst": lambda each: "both" in each.roles,
    "waiting": lambda each: "both" in each.roles,
    "draft": lambda each: each.layout.draft_tokens,
    "acceptance": lambda each: each.layout.draft_tokens,
    "block": lambda each: each.service.model.experts and each.service.precision == "fp8",
    "rank": lambda each: any(layout.data > 1 for layout, _, _ in each.roles.values()),
}
#: The logarithm of the error in a TTFT under load at which it counts half.
_FAR = 0.3
_REWEIGHTINGS = 4
GROUPS: dict[str, Callable[[Figure], str]] = {
    "table": lambda each: each.sweep.table,
    "source": lambda each: each.source,
    "decode": lambda each: "data-parallel attention" if each.sweep.layout.data > 1 else "tensor-parallel",
    "drafts": lambda each: "speculative" if each.sweep.layout.draft_tokens else "none",
    "disaggregated": lambda each: "no" if "both" in each.sweep.roles else "decode capped" if each.capped else "yes",
    "engine": lambda each: each.sweep.service.software.name,
    "GPU": lambda each: each.row["gpu"],
}


def kind(figure: Figure) -> str:
    first = "TTFT, under load" if figure.loaded else "TTFT, unloaded"
    others = {"token_time": "TPOT", "tokens_per_second": "throughput", PREFILL_RATE: "prefill's rate"}
    others[MEDIAN] = "median TTFT"
    return others.get(figure.metric, first)


def show(figures: Sequence[Figure], errors: Floats, note: str = "") -> None:
    kinds, errors = np.array([kind(each) for each in figures]), np.abs(np.expm1(errors))
    for title, group in GROUPS.items():
        labels = np.array([group(each) for each in figures])
        print(f"\n{title + note:36}", *(f"{each:>22}" for each in WEIGHTS), "(runs, median error, mean error)")
        for label in sorted(set(labels)):
            parts = (errors[(labels == label) & (kinds == each)] for each in WEIGHTS)
            cells = (f"{part.size:4} {np.median(part):6.1%} {part.mean():6.1%}" if part.size else "" for part in parts)
            print(f"{label:36}", *(f"{cell:>22}" for cell in cells))


def errors(figures: Sequence[Figure], values: Values) -> Floats:
    """Under constants of `ALL`, or of a chip, that stand for those of each of its members."""
    members = {ALL: ENGINES} | {chip[0]: chip for chip in CHIPS}
    own = {replace(c, owner=name): value for c, value in values.items() for name in members.get(c.owner, [c.owner])}
    return serving_tables.errors(figures, own)


def weights_of(figures: Sequence[Figure]) -> Floats:
    """Runs of one build of an engine, a model and a GPU err alike, so n of them count as the root of n.

    Those of `measured.csv` count double: they alone are not InferenceX's.
    """
    builds = [
        (e.sweep.table, e.row["engine"], e.row["model"], e.row["gpu"], e.row["precision"], kind(e)) for e in figures
    ]
    counts = Counter(builds)
    weights = np.array([counts[build] ** -0.5 * (1 + (build[0] == "measured")) for build in builds])
    return np.asarray(weights / weights.mean() * [WEIGHTS[kind(each)] for each in figures])


def fitted(figures: Sequence[Figure]) -> Fit:
    """One Gauss-Newton step from the catalogue, which is fitted once that step leaves it where it is."""
    owners = {ALL: SHARED, DRAFTER: {"acceptance": (0.75, 0.5, 0.9)}}
    owners |= dict.fromkeys(ENGINES, EACH_ENGINE) | {
        chip[0]: EACH_CHIP if at < 3 else LATER_CHIPS for at, chip in enumerate(CHIPS)
    }
    start = {Constant(owner, name, *ends): at for owner, own in owners.items() for name, (at, *ends) in own.items()}
    return _linearized(figures, start, {each: _present(each) for each in start})


def _present(constant: Constant) -> float:
    if constant.owner == DRAFTER:
        return OWN_ACCEPTANCE
    return attrgetter(constant.field)(catalogue(ENGINES[0] if constant.owner == ALL else constant.owner))


def solved(figures: Sequence[Figure], last: Fit, counted: Bools | bool = True) -> Values:
    """A TTFT that is far off counts less: many such runs capped their batches, which the tables do not always say."""
    erratic = np.array([kind(each) == "TTFT, under load" for each in figures])
    weights, found = weights_of(figures) * counted, last.errors
    for _ in range(_REWEIGHTINGS):
        values = last.solved(weights / (1 + erratic * (found / _FAR) ** 2))
        found = last.errors + last.slopes @ [c.linear(values[c]) - c.linear(last.values[c]) for c in last.start]
    return values


def left_out(figures: Sequence[Figure], last: Fit, source_of: Callable[[Figure], str] = GROUPS["source"]) -> Floats:
    """Each figure's error with its source left out of the fit."""
    sources, found = np.array([source_of(each) for each in figures]), np.zeros(len(figures))
    for source in set(sources):
        own = [each for each in figures if source_of(each) == source]
        found[sources == source] = errors(own, solved(figures, last, sources != source))
    return found


def _linearized(figures: Sequence[Figure], start: Values, values: Values) -> Fit:
    """A run has one engine and one chip, so one field is nudged for all its owners at once."""
    base, slopes = errors(figures, values), np.zeros((len(figures), len(values)))
    chips = {name: chip[0] for chip in CHIPS for name in chip}
    owners = np.array(
        [(ALL, DRAFTER, e.sweep.service.software.name, chips[e.sweep.service.device.name]) for e in figures]
    )
    for field in dict.fromkeys(each.field for each in values):
        steps = {}
        for each in (each for each in values if each.field == field):
            low, high = each.bounds
            steps[each] = NUDGE * (high - low) * (1 if each.linear(values[each]) < (low + high) / 2 else -1)
        nudged = {each: each.linear(each.linear(values[each]) + step) for each, step in steps.items()}
        moved = np.array([all(has(e.sweep) for word, has in _BEARS_ON.items() if word in field) for e in figures])
        change = np.zeros(len(figures))
        change[moved] = errors(list(compress(figures, moved)), {**values, **nudged}) - base[moved]
        for each, step in steps.items():
            slopes[:, list(values).index(each)] = change / step * (owners == each.owner).any(1)
    return Fit((), start, values, base, slopes)


def refit(figures: Sequence[Figure]) -> None:
    last = fitted(figures)
    # A whole step overshoots where prefill is nearly saturated.
    whole = solved(figures, last)
    values = {c: c.linear((c.linear(whole[c]) + c.linear(now)) / 2) for c, now in last.values.items()}
    print(f"{'constant':44} {'fitted':>10} {'catalogue':>10}")
    for each, value in values.items():
        print(f"{each.owner + ': ' + each.field:44} {value:10.3g} {_present(each):10.3g}")
    show(figures, errors(figures, values))
    show(figures, left_out(figures, last), ", its source left out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("serving", type=Path)
    parser.add_argument("configs", type=Path)
    parser.add_argument("--fit", action="store_true")
    options = parser.parse_args()
    figures = serving_tables.figures(options.serving, options.configs)
    refit(figures) if options.fit else show(figures, errors(figures, {}))


if __name__ == "__main__":
    main()
