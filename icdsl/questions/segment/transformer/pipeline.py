"""One split's pipeline: what given cuts cost, quick good cuts, and bounds that hold for all cuts.

Cuts are the number of layers in each chunk, in the model's order. The schedule places them on the stages.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from icdsl.base.arrays import Floats, Ints
from icdsl.cost.training.split import Split, schedule_of
from icdsl.questions.segment.decisions import Cuts
from icdsl.questions.segment.transformer.estimate import SLACK, Footprint, Terms
from icdsl.questions.segment.transformer.plan import CubeSizes
from icdsl.questions.segment.transformer.problem import EMBEDDING, HEAD, Problem


@dataclass(frozen=True)
class Peaks:
    """The slowest stage, the slowest chunk and the longest tail, in seconds."""

    stage: float
    chunk: float
    tail: float
    #: What `recompute_layers` adds to the whole model.
    again: float = 0


@dataclass(frozen=True)
class Pipeline:
    """A split and its memory. `needs` is one row of a table, as is the `step` that some methods take."""

    problem: Problem
    split: Split[int]
    needs: Footprint
    #: The ECube that it runs on, if that is ours to shape.
    cube: CubeSizes | None = None

    @cached_property
    def in_flight(self) -> Ints:
        return self.problem.in_flight(self.split)

    @cached_property
    def placement(self) -> Ints:
        """[round, stage]: the model's chunk there."""
        return schedule_of(self.split).placement(self.split.pipeline, self.split.interleave)

    @cached_property
    def fewest(self) -> Ints:
        """[round, stage]: the fewest layers in each chunk. Only the embedding's and the head's may have none."""
        fewest = np.ones(self.split.chunks, np.int64)
        fewest[[0, -1]] = 0
        return fewest[self.placement]

    def by_chunk(self, cost: Floats, cuts: Ints) -> Floats:
        """[round, stage]: each chunk's sum of its parts' `cost`."""
        return self._first(cost, cuts, cuts) + self._ends(cost)

    def _first(self, cost: Floats, cuts: Ints, most: Ints | int) -> Floats:
        """[round, stage]: the `cost` of each chunk's first layers, `most` of them."""
        before, starts = np.concatenate(([0], np.cumsum(cost[self.problem.layers]))), np.cumsum(cuts) - cuts
        return np.asarray((before[starts + np.minimum(cuts, most)] - before[starts])[self.placement])

    def _ends(self, cost: Floats) -> Floats:
        """[round, stage]: the embedding's cost in the first chunk, and the head's in the last."""
        ends = np.zeros(self.split.chunks)
        ends[0] += cost[EMBEDDING]
        ends[-1] += cost[HEAD]
        return ends[self.placement]

    def _in_order(self, cuts: Ints) -> Ints:
        """[chunk], from [round, stage]."""
        return cuts.ravel()[np.argsort(self.placement, axis=None)]

    def memory(self, cuts: Ints) -> float:
        """Bytes on the fullest device."""
        static, held = self.by_chunk(self.needs.static, cuts), self.by_chunk(self.needs.held, cuts)
        if count := self.split.recompute_layers:
            held += self.by_chunk(self.needs.spared, cuts) - self._first(self.needs.spared, cuts, count)
        return float(self.needs.fixed + (static.sum(axis=0) + self.in_flight * held.max(axis=0)).max())

    def fits(self, cuts: Ints) -> bool:
        return self.memory(cuts) <= self.problem.memory_limit

    def peaks(self, step: Terms, cuts: Ints) -> Peaks:
        again = self._first(step.again, cuts, self.split.recompute_layers)
        time = self.by_chunk(step.time, cuts) + again
        stage = max(float(step.floor), time.sum(axis=0).max())
        return Peaks(stage, time.max(), self.by_chunk(step.tail, cuts).sum(axis=0).max(), again.sum())

    def given_cuts(self, rule: Cuts) -> Ints:
        """The cuts of "even", or of a list of each stage's layers."""
        split, layers = self.split, len(self.problem.layers)
        if isinstance(rule, tuple):
            if len(chunks := self.problem.space.chunks) == split.chunks:
                return np.array(chunks)
            return self.deal(np.array(rule), np.zeros(self.fewest.shape), 1.0)
        if split.chunks > layers:
            cuts = self._in_order(self.fewest)
            cuts[0] += layers - cuts.sum()
            return cuts
        stages = layers // split.pipeline + (np.arange(split.pipeline) < layers % split.pipeline)
        return self.deal(stages, np.zeros(self.fewest.shape), 1.0)

    def quick_cuts(self, step: Terms) -> Ints | None:
        """Cuts that level the stages within memory, as if all layers were of the commonest kind."""
        count, kinds = len(self.problem.layers), [self.problem.common]
        levels = self._levels(step.time, count, kinds) + self._again(step, self.fewest.sum(axis=0), count)
        levels[self.memories(count, kinds) > self.problem.memory_limit] = np.inf
        stages, peak = level(levels, self.fewest.sum(axis=0), count)
        if peak == np.inf:
            return None
        cuts = self.deal(stages, self._ends(step.time), float(step.time[self.problem.common]))
        return cuts if self.fits(cuts) else None

    def lean_cuts(self) -> Ints:
        """Cuts that level the stages' memory."""
        count = len(self.problem.layers)
        stages, _ = level(self.memories(count, [self.problem.common]), self.fewest.sum(axis=0), count)
        return self.deal(stages, np.zeros(self.fewest.shape), 1.0)

    def least_peaks(self, step: Terms) -> Peaks:
        """What no cuts that fit get below. The stage's is infinite if none fit."""
        p, chunks, counts = self.split.pipeline, self.split.chunks, self.problem.counts
        time, tail = float(step.time @ counts), float(step.tail @ counts) / p
        stage, chunk = max(float(step.floor), time / p), time / chunks
        for count, kinds in self.problem.views:
            fewest = self.fewest * (count == len(self.problem.layers))
            too_full = np.where(self.memories(count, kinds) > self.problem.memory_limit, np.inf, 0)
            again = np.maximum(self._again(step, fewest.sum(axis=0), count), self._again_to_fit(step, count, kinds))
            levels = self._levels(step.time, count, kinds) + again
            stage = max(stage, _least(levels + too_full, fewest.sum(axis=0), count))
            tail = max(tail, _least(self._levels(step.tail, count, kinds) + too_full, fewest.sum(axis=0), count))
            if step.chunk_weight:
                levels = self._levels(step.time, count, kinds, of_chunks=True) + self._again(
                    step, fewest.ravel(), count
                )
                chunk = max(chunk, _least(levels, fewest.ravel(), count))
        whole = self._again(step, self.fewest.sum(keepdims=True)[0], len(self.problem.layers))
        return Peaks(stage, chunk, tail, float(np.max(whole)))

    def _again(self, step: Terms, chunks: Ints, count: int) -> Floats | float:
        """[bin, n]: the least that `recompute_layers` adds to n layers, where so many `chunks` cannot be empty.

        All but one may have a single layer. If `count` leaves layers out, those may be the ones that are recomputed.
        """
        if not self.split.recompute_layers or count < len(self.problem.layers):
            return 0.0
        most = self.split.recompute_layers + np.maximum(chunks - 1, 0)
        return np.asarray(step.again[1:-1].min() * np.minimum(np.arange(count + 1), most[:, None]))

    def _again_to_fit(self, step: Terms, count: int, kinds: list[int]) -> Floats | float:
        """[stage, n]: the same, since memory limits a chunk's layers. Chunks that are all that large add least."""
        first, layers, needs = self.split.recompute_layers, np.arange(count + 1), self.needs
        if not first or count < len(self.problem.layers):
            return 0.0
        held = self._held(layers, kinds)
        free = self.problem.memory_limit * SLACK - needs.fixed - self._levels(needs.static, count, kinds)
        largest = np.maximum(first, np.searchsorted(held, free / self.in_flight[:, None], "right") - 1)
        return np.asarray(step.again[1:-1].min() * (layers // largest * first + np.minimum(layers % largest, first)))

    def _levels(self, cost: Floats, count: int, kinds: list[int], *, of_chunks: bool = False) -> Floats:
        """[bin, n]: what a stage or chunk would cost with n layers, each the cheapest of `kinds`."""
        ends = self._ends(cost).ravel() if of_chunks else self._ends(cost).sum(axis=0)
        return np.asarray(ends[:, None] + cost[kinds].min() * np.arange(count + 1))

    def _held(self, layers: Ints, kinds: list[int]) -> Floats:
        """The least that a micro-batch in flight holds in a chunk of so many layers."""
        spared = self.needs.spared[kinds].min() * np.maximum(0, layers - self.split.recompute_layers)
        return np.asarray(self.needs.held[kinds].min() * layers + spared)

    def memories(self, count: int, kinds: list[int]) -> Floats:
        """[stage, n]: its least memory with n layers."""
        largest_chunk = -(-np.arange(count + 1) // self.split.interleave)
        held = np.outer(self.in_flight, self._held(largest_chunk, kinds))
        return np.asarray(self.needs.fixed + self._levels(self.needs.static, count, kinds) + held)

    def deal(self, stages: Ints, ends: Floats, layer: float) -> Ints:
        """Each stage's layers dealt to its chunks, so that none has more than it must and the ends' have the fewest."""
        rounds = self.split.interleave
        # Every stage has its larger chunks in the same, late rounds, so that fewer passes wait for a slower one.
        cuts = stages // rounds + (np.arange(rounds)[::-1, None] < stages % rounds)
        for stage in {0, int(self.placement[-1].argmax())}:
            levels = ends[:, stage, None] + layer * np.arange(-(-stages[stage] // rounds) + 1)
            cuts[:, stage], _ = level(levels, self.fewest[:, stage], stages[stage])
        return self._in_order(cuts)


def step_time(step: Terms, peaks: Peaks) -> float:
    if peaks.stage == np.inf:
        return np.inf
    constant = step.constant + step.whole_weight * peaks.again
    return float(constant + step.stage_weight * peaks.stage + step.chunk_weight * peaks.chunk + peaks.tail)


def _least(levels: Floats, fewest: Ints, count: int) -> float:
    """The least peak of bins that hold `count` layers, at least `fewest` each, where `levels[bin, n]` rises with n.

    Each further layer goes where it ends lowest, so the peak is the level at which the last one ends.
    """
    peak = levels[np.arange(len(levels)), fewest].max()
    if spare := count - fewest.sum():
        further = levels[np.arange(levels.shape[1]) > fewest[:, None]]
        peak = max(peak, np.partition(further, spare - 1)[spare - 1])
    return float(peak)


def level(levels: Floats, fewest: Ints, count: int) -> tuple[Ints, float]:
    """The layers in each bin that reach `_least`, and that peak. Ties go to later bins, which hold less in flight."""
    bins, layers = (index[::-1] for index in np.nonzero(np.arange(levels.shape[1]) > fewest[:, None]))
    chosen = np.argsort(levels[bins, layers], kind="stable")[: count - fewest.sum()]
    filled = fewest + np.bincount(bins[chosen], minlength=len(levels))
    return filled, float(levels[np.arange(len(levels)), filled].max())
