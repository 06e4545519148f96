"""A replica under a closed loop of requests: as one ends, another arrives."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from icdsl.cost.serving.memory import memory_of
from icdsl.cost.serving.service import Layout, Service
from icdsl.cost.serving.step import step
from icdsl.cost.split import Floats

if TYPE_CHECKING:
    from icdsl.cost.serving.links import Links

Role = Literal["both", "prefill", "decode"]


@dataclass(frozen=True)
class Load:
    """A replica's figures, with an element for each concurrency."""

    running: Floats
    first_token_time: Floats
    token_time: Floats
    requests_per_second: Floats
    tokens_per_second: Floats
    peak_memory: Floats


class Replica:
    def __init__(self, service: Service, layout: Layout, links: "Links", role: Role = "both") -> None:
        self.service, self.layout, self.links, self.role = service, layout, links, role
        self.memory = memory_of(service, layout, service.prompt + (role != "prefill") * service.output)
        self.room = min(self.memory.room, service.engine.batch_tokens)

    @property
    def unloaded_first_token_time(self) -> float:
        return float(self.load(1).first_token_time[0])

    def load(self, concurrency: ArrayLike) -> Load:
        service, asked = self.service, np.atleast_1d(np.asarray(concurrency, np.float64))
        running = np.minimum(asked, max(self.room, 1))
        prefill = self._time(np.zeros(1), np.array([service.prompt])) * (self.role != "decode")
        if self.role == "prefill":
            first = service.engine.request_overhead + prefill * asked
            return Load(running, first, 0 * first, asked / first, 0 * first, self.memory.peak(running))
        token = self._time(np.maximum(running / self.layout.pipeline, 1), 0 * running)
        token = token + (running - 1) * prefill / service.output / self.layout.pipeline
        rate = running / (prefill + service.output * token)
        first = prefill + (asked - running) / rate
        return Load(running, first, token, rate, rate * service.output, self.memory.peak(running))

    def breakdown(self, concurrency: int) -> dict[str, float]:
        one = np.ones(1)
        batch = (0 * one, one * self.service.prompt) if self.role == "prefill" else (one * concurrency, 0 * one)
        return {name: float(each.sum()) for name, each in step(self.service, self.layout, self.links, *batch).items()}

    def _time(self, decodes: Floats, prefills: Floats) -> Floats:
        return np.asarray(sum(step(self.service, self.layout, self.links, decodes, prefills).values())).sum(0)
