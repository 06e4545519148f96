"""An answer as another tool reads it. Each question's page in `docs/` describes its formats."""

from collections.abc import Mapping
from importlib import import_module
from types import MappingProxyType, ModuleType

from icdsl.answer import Answer, digest_of
from icdsl.api.arguments import require
from icdsl.base.diagnostics import Diagnostic, SpecError, suggest
from icdsl.study.answering import best_answer

__all__ = ["FORMATS", "advice", "export"]

#: For each kind of question, its package here and its formats. Each is a module with `write` and perhaps `advice`.
_EXPORTERS = {
    "place": ("experts", ("sglang", "vllm", "vllm-ascend", "trtllm")),
    "allocate": ("jobs", ("slurm", "kubernetes", "kubectl")),
    "segment": (
        "training",
        ("megatron", "megatron-bridge", "torchtitan", "deepspeed", "torch", "hostfile", "slurm", "kubernetes"),
    ),
    "serve": ("serving", ("vllm", "sglang", "trtllm", "dynamo", "kubernetes")),
    "simulate": ("fabrics", ("sonic", "nic")),
    "study": ("study", ("csv",)),
}
#: The formats that choose the kernels, and so take only a plan that was priced for their framework.
_FRAMEWORKS = {"megatron": "megatron", "megatron-bridge": "megatron", "torchtitan": "torchtitan"}


def _questions(to: str) -> list[str]:
    return [kind for kind, (_, formats) in _EXPORTERS.items() if to in formats]


#: Each format, and the first kind of question that it takes.
FORMATS: Mapping[str, str] = MappingProxyType(
    {to: _questions(to)[0] for _, formats in _EXPORTERS.values() for to in formats}
)


def export(answer: Answer, to: str) -> str | bytes:
    """The answer's plan in one of `FORMATS`, ending in a newline. That of a study is its best point's, but for "csv".
    A placement of experts for "vllm" is a binary file.

    Raises `SpecError`: "cannot-export" for a plan that the target cannot run, "bad-plan" for a malformed one, and
    "edited-plan" for one that has changed since it was checked.
    """
    exporter, chosen = _exporter(answer, to)
    text: str | bytes = exporter.write(chosen)
    _refuse_edited(answer)
    return text


def advice(answer: Answer, to: str) -> tuple[Diagnostic, ...]:
    """What goes with the text of `export`: notes with the flags that it needs, and warnings. It raises as that does."""
    exporter, chosen = _exporter(answer, to)
    notes = tuple(exporter.advice(chosen)) if hasattr(exporter, "advice") else ()
    _refuse_edited(answer)
    return notes


def fits(answer: Answer, to: str) -> bool:
    """Whether the format is one for this sort of answer, and its engine. Copies of experts for training have none."""
    facts = answer.facts
    framework = software.get("framework") if isinstance(software := facts.get("software"), dict) else None
    if framework and _FRAMEWORKS.get(to, framework) != framework:
        return False
    if answer.question == "serve":
        engine = facts.get("engine")
        return to in ((engine, "dynamo", "kubernetes") if engine else ("vllm", "sglang"))
    return answer.question in _questions(to) and not facts.get("training") and facts.get("engine") in (None, to)


def offered(answer: Answer, to: str) -> bool:
    """Whether it `fits` and, for training and serving, where targets differ in what they run, takes this plan."""
    if answer.question in ("segment", "serve") and fits(answer, to):
        try:
            export(answer, to)
        except SpecError:
            return False
    return fits(answer, to)


def _refuse_edited(answer: Answer) -> None:
    if answer.digest not in (None, digest_of(answer)):
        message = "this answer was edited after it was checked, so its plan may break a rule or not fit"
        remedy = "run `icdsl verify SPEC PLAN.json --out checked.json`, and export that"
        raise SpecError(Diagnostic("edited-plan", message, help=remedy, path="plan"))


def _exporter(answer: Answer, to: str) -> tuple[ModuleType, Answer]:
    """The format's module, and the answer that it is to write."""
    require(isinstance(answer, Answer), "answer", "an Answer", answer, 'pass `result.answers["NAME"]`')
    require(isinstance(to, str), "to", "the name of a format", to)
    if to not in FORMATS:
        remedy = "`icdsl plan --trace FILE` writes what Perfetto opens" if to.lower() in ("perfetto", "trace") else None
        remedy = remedy or suggest(to, FORMATS) or f"the formats are {', '.join(FORMATS)}"
        raise SpecError(Diagnostic("unknown-format", f"there is no format `{to}`", help=remedy))
    answer = answer if FORMATS[to] == "study" else best_answer(answer)
    if answer.question not in _questions(to):
        message = f"`{to}` takes an answer to `{'` or `'.join(_questions(to))}`, not to `{answer.question}`"
        formats = ", ".join(_EXPORTERS.get(answer.question, ("", ()))[1])
        remedy = f"its formats are {formats}" if formats else "a forecast launches nothing: `allocate` places jobs now"
        raise SpecError(Diagnostic("cannot-export", message, help=remedy))
    if not answer.plan:
        raise SpecError(Diagnostic("cannot-export", f"this answer is {answer.status}, and has no plan"))
    return import_module(f"icdsl.exports.{_EXPORTERS[answer.question][0]}.{to.replace('-', '_')}"), answer
