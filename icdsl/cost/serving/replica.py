"""A replica under a closed loop of requests: as one ends, another arrives.

While a request lives, every other running request has its prompt prefilled once. Requests arrive in bursts, so some
of those prompts are ahead of its own and delay its first token. The rest lengthen the steps that decode it, or come
between them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from icdsl.base.arrays import Floats
from icdsl.cost.serving.memory import memory_of
from icdsl.cost.serving.service import Layout, Service
from icdsl.cost.serving.step import Batch, step
from icdsl.model.operator import Positions

if TYPE_CHECKING:
    from icdsl.cost.serving.links import Links

Role = Literal["both", "prefill", "decode"]


@dataclass(frozen=True)
class Load:
    """A replica's figures, with an element for each concurrency."""

    #: The requests whose KV caches fit. The others wait for their first token.
    running: Floats
    #: For a replica that only decodes, that wait alone.
    first_token_time: Floats
    token_time: Floats
    requests_per_second: Floats
    tokens_per_second: Floats
    peak_memory: Floats


class Replica:
    def __init__(self, service: Service, layout: Layout, links: "Links", role: Role = "both") -> None:
        # To overlap batches, vLLM takes one kind of DeepEP's kernels, and neither suits both prompts and decodes.
        if role == "both" and service.engine.engine == "vllm":
            links = replace(links, overlaps=False)
        self.service, self.layout, self.links, self.role = service, layout, links, role
        self.memory = memory_of(service, layout, service.prompt + (role != "prefill") * service.output)
        own = service.engine.batch_tokens
        #: The steps that a prompt takes, and the prompts that a full step holds on all ranks.
        self._chunks, self._full = max(1, service.prefilled / own), layout.data * max(1, own / service.prefilled)
        batch, self._gain = layout.data * own, service.tokens_per_step(layout)
        # Steps take in prompts only so fast, and no more requests can run than that keeps supplied.
        supplied = 1 + int(layout.pipeline * service.output / self._gain * batch / service.prefilled)
        #: The requests that can run at once; none if the weights leave no memory for one KV cache.
        verified = max(1, batch // (1 + layout.draft_tokens))
        self.max_requests = min(self.memory.max_requests, verified, supplied if role == "both" else verified)

    @property
    def mixes_prefill(self) -> bool:
        """Whether requests decode in a step that has a prompt. Those of other ranks and other batches always do."""
        return self.service.engine.mixes_prefill or self.layout.data * self.layout.pipeline > 1

    @property
    def unloaded_first_token_time(self) -> float:
        return float(self.load(1).first_token_time[0])

    def load(self, concurrency: ArrayLike) -> Load:
        """A replica in which no KV cache fits is priced as if one did. Below 1, it is busy part of the time."""
        held = np.atleast_1d(np.asarray(concurrency, np.float64))
        busy, asked = np.minimum(held, 1), np.maximum(held, 1)
        running, output = np.minimum(asked, max(self.max_requests, 1)), self.service.output * (self.role != "prefill")
        first, token = self._prefilling(running) if self.role == "prefill" else self._decoding(running)
        # Prefill yields the first token.
        rate = running / (first + max(output - 1, self.role == "decode") * token)
        first, rate = first + (asked - running) / rate, busy * rate
        return Load(busy * running, first, token, rate, rate * output, self.memory.peak(running))

    def breakdown(self, concurrency: float) -> dict[str, float]:
        """The seconds of `token_time` by cause or, for a replica that only prefills, those of `first_token_time`."""
        load, chunks = self.load(max(concurrency, 1)), self._chunks
        if self.role == "prefill":
            causes = self._causes(np.zeros(1), np.full(1, self.service.prefilled / chunks))
            times = {cause: float(self._latency(each)[0]) for cause, each in causes.items()}
            shrink = self._alone / sum(times.values())
            times = {cause: seconds * shrink for cause, seconds in times.items()}
            times["host"] += self.service.receiving_time
            return times | {"waiting": max(0.0, float(load.first_token_time[0]) - sum(times.values()))}
        causes = self._causes(load.running / self._in_flight(load.running), np.zeros(1))
        times = {cause: float(each.sum()) / self._gain for cause, each in causes.items()}
        return times | {"waiting": max(0.0, float(load.token_time[0]) - sum(times.values()))}

    def burst_time(self, running: Floats) -> Floats:
        """The part of the mean TTFT that goes to the prompts ahead of a request's own."""
        return self._ahead(running) * self._batched

    def _prefilling(self, running: Floats) -> tuple[Floats, Floats]:
        """Each stage works on an equal part of the requests, and one more part is on its way in."""
        together = np.clip(running / (self.layout.pipeline + 1), 1, self._full)
        times = self._stage_times(0 * running, together * self.service.prefilled / self._chunks)
        busy = running / together * self._chunks * times.max(0)
        return np.maximum(self.service.receiving_time + self._latency(times), busy), 0 * running

    def _decoding(self, running: Floats) -> tuple[Floats, Floats]:
        service, in_flight = self.service, self._in_flight(running)
        times = self._stage_times(running / in_flight, 0 * running)
        bare = np.maximum(times.sum(0), in_flight * times.max(0))
        if self.role == "decode":
            return 0 * running, bare / self._gain
        ahead = self._ahead(running)
        stall = self._stall(running, (running - 1 - ahead) / service.output * self._gain, times)
        # The others keep the device busy, so a new prompt waits out some of their steps.
        steps = min(service.engine.waiting_steps, service.output)
        waiting = self.burst_time(running) + (1 - 1 / running) * steps * bare + stall
        return service.receiving_time + self._alone + waiting, (bare + stall) / self._gain

    def _ahead(self, running: Floats) -> Floats:
        """The prompts that a new request finds before its own: those of its burst, and never half of all."""
        engine, others = self.service.engine, running - 1
        burst = engine.burst_tokens / self.service.prefilled + engine.burst_share * others
        return np.asarray(burst * others / np.maximum(np.hypot(2 * burst, others), np.finfo(float).tiny))

    def _stall(self, running: Floats, prompts: Floats, bare: Floats) -> Floats:
        """What so many `prompts` for each step add to its time. `bare` [stage, batch] is a step with none."""
        in_flight = self._in_flight(running)
        # Requests end independently, so a step that has any prompt has the mean of a zero-truncated Poisson count.
        mean = np.maximum(prompts / in_flight, np.finfo(float).tiny)
        together = np.minimum(mean / -np.expm1(-mean), self._full)
        chunk = together * self.service.prefilled / self._chunks
        added = self._stage_times(self.mixes_prefill * running / in_flight, chunk) - self.mixes_prefill * bare
        groups = prompts / together
        # Batches keep their order round a pipeline, so all are held up if any one has a prompt.
        held_up = 1 - (1 - np.minimum(groups / in_flight, 1)) ** in_flight
        return np.asarray(np.maximum(groups * self._chunks * added.max(0), held_up * self._latency(added)))

    @cached_property
    def _alone(self) -> float:
        """One prompt through an idle replica."""
        return float(self._latency(self._prompt_times)[0])

    @cached_property
    def _batched(self) -> float:
        """The slowest stage's time for each prompt, in full steps."""
        return float(self._prompt_times[:, 1].max() * self._chunks / self._full)

    @cached_property
    def _prompt_times(self) -> Floats:
        """[stage, 2]: a step with one prompt's chunk, and a full step."""
        return self._stage_times(np.zeros(2), np.array([1, self._full]) * self.service.prefilled / self._chunks)

    def _latency(self, times: Floats) -> Floats:
        """A prompt's chunks follow one another through the stages, each of which takes `times` [stage, batch]."""
        return np.asarray(times.sum(0) + (self._chunks - 1) * times.max(0))

    def _in_flight(self, running: Floats) -> Floats:
        """The batches into which a pipeline divides the running requests."""
        return np.minimum(running, self.layout.pipeline)

    def _stage_times(self, decodes: Floats, prefills: Floats) -> Floats:
        return np.asarray(sum(self._causes(decodes, prefills).values()))

    def _causes(self, decodes: Floats, prefills: Floats) -> dict[str, Floats]:
        prompt, new, whole = self.service.prompt, self.service.prefilled, self.service.prompt + self.service.output
        # These are the tokens of all ranks. Neither a request nor a prompt's chunk is divided among them.
        data, width = self.layout.data, 1 + self.layout.draft_tokens
        own = np.clip(1, decodes / data, decodes), np.clip(new / self._chunks, prefills / data, prefills)
        fill = (width * decodes + prefills) / (data * (width * own[0] + own[1]))
        batch = Batch(*own, Positions(prompt, whole), Positions(prompt - new, prompt), fill)
        return step(self.service, self.layout, self.links, batch)
