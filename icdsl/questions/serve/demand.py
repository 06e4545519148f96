"""The requests that a question is about: their mean lengths, their rate, and the trace that they come from."""

import math
from dataclasses import dataclass, replace

import numpy as np

from icdsl.base.diagnostics import Diagnostic, Span, SpecError
from icdsl.base.units import TIME, show
from icdsl.base.wording import counted
from icdsl.model.transformer import blocks
from icdsl.readers.models.transformer import Transformer
from icdsl.readers.traces.trace import Trace, read_trace
from icdsl.spec.serve import Requests, Serve


@dataclass(frozen=True, eq=False)
class Demand:
    #: Mean tokens.
    prompt: float
    output: float
    #: Requests a second of an open loop. None if each request that ends is replaced at once.
    rate: float | None
    prefix_caching: bool
    #: The share of all prompts' tokens that need no prefill. With a trace, it takes caches that evict nothing.
    cached: float
    #: Only its requests that the model's context holds.
    trace: Trace | None = None
    warnings: tuple[Diagnostic, ...] = ()
    assumptions: tuple[str, ...] = ()

    @property
    def shares_blocks(self) -> bool:
        """Whether it matters which replica gets a request."""
        return bool(self.trace and self.cached)


def demand_of(question: Serve, model: Transformer) -> Demand:
    """Raises `SpecError` with a mistake in the trace."""
    requests = question.requests or Requests()
    recurrent = any(mixer.state_bytes(1) and not mixer.cache_bytes(1, 1, 1) for mixer in blocks(model).mixers)
    caching = not recurrent and question.prefix_caching
    trace, warnings = _within_context(requests, model) if requests.trace else (None, ())
    prompt, output = (trace.prompts.mean(), trace.outputs.mean()) if trace else (question.prompt, question.output)
    assert prompt and output
    rate, cached, assumptions = requests.per_second or _required_rate(question, output), requests.prefix or 0, []
    if trace and not question.clients:
        span = float(trace.arrivals[-1])
        if not (rate := requests.per_second or max(rate or 0, span and (len(trace.arrivals) - 1) / span)):
            message = "all requests of this trace arrive at one moment, so it has no rate"
            raise SpecError(requests.diagnostic("trace", "missing-field", message, "add `per_second` or `clients`"))
        cached = (len(trace.blocks) - len(np.unique(trace.blocks))) * trace.block_tokens / trace.prompts.sum()
        length = f"{counted(len(trace.arrivals), 'request')} in {show(span, TIME)}"
        assumptions.append(f"the trace, of {length}, repeats at {show(rate)} requests a second")
        assumptions += ["the trace's times are all equal, so its requests arrive at random"] * (not span)
    elif rate:
        assumptions.append(f"requests have the mean lengths, and arrive at random, {show(rate)} a second")
    else:
        assumptions.append("every request has the mean lengths, and each one that ends is replaced at once")
        assumptions += ["a closed loop reuses none of the trace's prefixes"] * bool(trace and len(trace.blocks))
    if cached and recurrent and question.prefix_caching:
        assumptions.append("no prefix is cached, since each would hold a copy of the model's recurrent state")
    return Demand(
        float(prompt), float(output), rate, caching, float(cached * caching), trace, warnings, tuple(assumptions)
    )


def _required_rate(question: Serve, output: float) -> float | None:
    """What the `require`s ask of a cheapest plan, or of a trace."""
    if question.clients or not (question.minimize or (question.requests and question.requests.trace)):
        return None
    least = [each for each in question.requirements if each.relation == ">=" and each.value > 0]
    rates = [each.value for each in least if each.metric == "requests_per_second"]
    for tokens in (each.value for each in least if each.metric == "tokens_per_second"):
        rate = tokens / output
        rates.append(rate if rate * output >= tokens else math.nextafter(rate, math.inf))
    return max(rates, default=None)


def _within_context(requests: Requests, model: Transformer) -> tuple[Trace, tuple[Diagnostic, ...]]:
    """An engine refuses the others."""
    assert requests.trace
    place = requests.diagnostic("trace", "sequence-too-long", "", "raise the model's `context`", "warning")
    trace = read_trace(requests.trace, place.span)
    tokens = trace.prompts + trace.outputs
    kept = tokens <= (model.context or math.inf)
    if kept.all():
        return trace, trace.warnings
    lines = np.sort(trace.lines[~kept])
    named = ", ".join(map(str, lines[:5])) + f" and {len(lines) - 5:,} more" * (len(lines) > 5)
    message = (
        f"left out of the trace, as longer than the model's context of {model.context:,}: "
        f"{counted(len(lines), 'request')} of {len(kept):,}, with up to {tokens.max():,} tokens, on "
        f"{'line' if len(lines) == 1 else 'lines'} {named}"
    )
    excess = replace(place, message=message, related=((Span(trace.file, int(lines[0])), "the first is here"),))
    if not kept.any():
        raise SpecError(replace(excess, severity="error"))
    own = {name: getattr(trace, name)[kept] for name in ("lines", "prompts", "outputs", "block_counts")}
    arrivals, shared = trace.arrivals[kept], trace.blocks[np.repeat(kept, trace.block_counts)]
    return replace(trace, arrivals=arrivals - arrivals[0], blocks=shared, **own), (*trace.warnings, excess)
