"""A replica as the simulator of requests takes it: the cost model's steps as tables, and its memory in tokens."""

import math
from typing import NamedTuple

import numpy as np

from icdsl.base.arrays import Floats
from icdsl.cost.serving.memory import memory_of
from icdsl.cost.serving.replica import Replica
from icdsl.cost.serving.step import Batch, step
from icdsl.model.operator import Positions
from icdsl.questions.serve.demand import Demand
from icdsl.questions.serve.queueing import OPEN_WAITING_STEPS
from icdsl.sim.requests.inputs import Grid, Server, StepTimes

#: Tokens in a page of the KV cache, as in vLLM. On average, half of a request's last is unused.
PAGE = 16
#: A step's time is nearly linear in its batch between these sizes, and past the last.
_DECODES = np.array([0, 1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096.0])
_PREFILLS = np.array([0, 1, 16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536, 262144.0])
#: And in its context, between points at this ratio.
_CONTEXT_RATIO = 4


class TokenBytes(NamedTuple):
    """On the device that runs out of memory first: what holds no request, a token's KV cache, and a request's state."""

    fixed: float
    token: float
    state: float


def grid_of(demand: Demand) -> Grid:
    trace = demand.trace
    longest = float((trace.prompts + trace.outputs).max()) if trace else demand.prompt + demand.output
    shortest = min(demand.prompt / _CONTEXT_RATIO, longest / 2)
    points = 1 + math.ceil(math.log(longest / shortest, _CONTEXT_RATIO))
    return Grid(_DECODES, _PREFILLS, np.geomspace(max(shortest, 1), max(longest, 2), points))


def token_bytes(replica: Replica) -> TokenBytes:
    """A request's memory is taken to be linear in its tokens, as it is about the mean length."""
    service, memory = replica.service, replica.memory
    tokens, fixed = service.prompt + (replica.role != "prefill") * service.output, memory.weights + memory.workspace
    stage = ((memory.usable - fixed) / np.maximum(memory.request, 1)).argmin()
    held, more = memory.request[stage], memory_of(service, replica.layout, 2 * tokens).request[stage]
    # A model with no attention still needs a unit to count its state in.
    token = max((more - held) / tokens, 1)
    return TokenBytes(float(fixed[stage]), float(token), float(max(held - token * tokens, 0)))


def server_of(replica: Replica, concurrency: int, grid: Grid) -> Server:
    """With no link to transfer a KV cache. One in which no request fits is priced as if memory were no limit."""
    layout, held = replica.layout, token_bytes(replica)
    return Server(
        times=step_times(replica, grid),
        role=replica.role,
        ranks=layout.data,
        concurrency=math.ceil(concurrency / layout.data),
        batch_tokens=replica.service.engine.batch_tokens * (1 if replica.role == "prefill" else layout.pipeline),
        capacity=(replica.memory.usable - held.fixed) / held.token if replica.max_requests else math.inf,
        mixes_prefill=replica.mixes_prefill,
        state=held.state / held.token + PAGE / 2,
        drafts=layout.draft_tokens,
        acceptance=replica.service.acceptance,
        # The simulator itself has a request wait out half a step, on average.
        lag_steps=max(min(replica.service.engine.waiting_steps, OPEN_WAITING_STEPS) - 0.5, 0)
        * (replica.role == "both"),
    )


def step_times(replica: Replica, grid: Grid) -> StepTimes:
    """A step of a pipeline is one turn of all the batches that are in flight in it."""
    service = replica.service
    decodes, prefills = (each.ravel() for each in np.meshgrid(grid.decodes, grid.prefills, indexing="ij"))
    usual = service.prompt + service.output / 2, service.prompt * (1 + service.cached) / 2
    seconds, drain = _turn(replica, decodes, prefills, usual)
    data, shape = replica.layout.data, (len(grid.decodes), len(grid.prefills))
    shared = seconds - _turn(replica, decodes, prefills, usual, 1 / data)[0] if data > 1 else 0 * seconds
    pure = (decodes == 0) | (prefills == 0)
    added = np.zeros((len(decodes), len(grid.contexts)))
    for column, context in enumerate(grid.contexts.tolist()):
        added[pure, column] = _turn(replica, decodes[pure], prefills[pure], (context, context))[0] - seconds[pure]
    added[0] = 0
    by_decodes, by_prefills = added[prefills == 0], added[decodes == 0]
    return StepTimes(seconds.reshape(shape), by_decodes, by_prefills, drain.reshape(shape), shared.reshape(shape))


def _turn(
    replica: Replica, decodes: Floats, prefills: Floats, contexts: tuple[float, float], fill: float = 1
) -> tuple[Floats, Floats]:
    """The time until the next step can begin, and the further time until its last chunk leaves the last stage."""
    layout, positions = (
        replica.layout,
        [Positions(math.floor(0.95 * each), math.ceil(1.05 * each)) for each in contexts],
    )

    def stage_times(decodes: Floats, prefills: Floats) -> Floats:
        batch = Batch(decodes, np.maximum(prefills, decodes == 0), positions[0], positions[1], fill)
        return np.asarray(sum(step(replica.service, layout, replica.links, batch).values()))

    if layout.pipeline == 1:
        return stage_times(decodes, prefills)[0], 0 * decodes
    batches, chunks = (
        np.clip(decodes, 1, layout.pipeline),
        np.maximum(prefills / replica.service.engine.batch_tokens, 1),
    )
    times, bare = (stage_times(decodes / batches, each / chunks) for each in (prefills, 0 * prefills))
    busy = chunks * times.max(0) + np.maximum(batches - chunks, 0) * bare.max(0)
    seconds = np.where(decodes > 0, np.maximum(times.sum(0), busy), busy)
    return seconds, np.maximum(times.sum(0) + (chunks - 1) * times.max(0) - seconds, 0)
