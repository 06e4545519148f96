"""The table from a question to the code that answers it. Nothing heavy is imported until it is asked for.

An optimizer is a `Planner`, which `runner` runs. `simulate` decides nothing, and has only a function `answer`. A study
asks one of the others, and is answered by `icdsl.study`.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from icdsl.answer import Answer
from icdsl.base.budget import Budget
from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.network.cabling.resolving import validate_file
from icdsl.questions.cluster import settled, validate_network, validate_nodes
from icdsl.questions.domains import trusted, validate_domains, with_inventories
from icdsl.questions.options import Options
from icdsl.questions.requirements import judge, record
from icdsl.readers.models.transformer import validate_model
from icdsl.spec import Allocate, Cluster, Fabric, Model, Place, Queue, Segment, Serve, Simulate, Study
from icdsl.spec.schema import Block, Question

if TYPE_CHECKING:
    import networkx as nx

    from icdsl.questions.formulation import Formulation
    from icdsl.questions.planner import Planner


class Entry(NamedTuple):
    """`planner` names a class. `validate` names a function for the mistakes that a schema cannot see, in a module that
    imports no networkx, solver or numba, so that `icdsl check` is quick."""

    kind: type[Question]
    planner: str | None
    validate: str
    applies: Callable[[Any], bool] = lambda question: True


def _segment(form: str, planner: str) -> Entry:
    package = f"segment.{form}"
    return Entry(Segment, f"{package}.planner:{planner}", f"{package}.validate:validate", lambda it: it.form == form)


#: The first that applies to a question answers it. Names are below this package.
PLANNERS = (
    Entry(Segment, "segment.sizing.planner:SizingPlanner", "segment.sizing.validate:validate", lambda it: it.is_sized),
    _segment("transformer", "TransformerPlanner"),
    _segment("layered", "LayeredPlanner"),
    _segment("profiled", "ProfiledPlanner"),
    Entry(Serve, "serve.planner:ServePlanner", "serve.validate:validate"),
    Entry(Place, "place.training.planner:ProphetPlanner", "place.training.validate:validate", lambda it: bool(it.job)),
    Entry(Place, "place.serving.planner:PlacePlanner", "place.serving.validate:validate"),
    Entry(Allocate, "allocate.planner:AllocatePlanner", "allocate.validate:validate"),
    Entry(Queue, "queue.planner:QueuePlanner", "queue.validate:validate"),
    Entry(Simulate, None, "simulate.validate:validate"),
)


def resolve(name: str) -> Any:
    """What an `Entry` names."""
    return resolve_name(f"{__name__}.{name}")


def _entry(question: Question) -> Entry:
    return next(each for each in PLANNERS if isinstance(question, each.kind) and each.applies(question))


def validate(block: Block, at: datetime | None = None) -> Iterable[Diagnostic]:
    """The mistakes in a well-formed declaration and in the files that it names.

    The dates of a signed inventory count only if `at` is given.
    """
    if isinstance(block, Study):
        return validate(block.ask, at)
    try:
        return [*validate_domains(block, at), *_mistakes(block)]
    except SpecError as error:
        return error.diagnostics


def _mistakes(block: Block) -> Iterable[Diagnostic]:
    if isinstance(block, Question):
        found = settled(block)
        return [*found.warnings, *resolve(_entry(block).validate)(found.question)]
    if isinstance(block, Model) and block.graph:
        from icdsl.readers.models.profile import read_profile

        return read_profile(block).warnings
    if isinstance(block, Model) and block.layer:
        from icdsl.model.layer_graph import validate_layers

        return list(validate_layers(block))
    if isinstance(block, Model):
        return validate_model(block) if block.config or block.complete else ()
    nodes = validate_nodes(block) if isinstance(block, Cluster) else ()
    # A node needs no NICs until a question uses them.
    if (
        isinstance(block, Cluster)
        and block.fabric
        and block.is_declared
        and all(group.type.nics for group in block.nodes)
    ):
        return [*nodes, *validate_network(block, open_sizes=True)]
    return [*nodes, *validate_file(block)] if isinstance(block, Cluster | Fabric) else ()


def plan(question: Question, options: Options, budget: Budget) -> Answer:
    """Find the plan, check and simulate it, and test it against each `require`."""
    return _answer(trusted(question, options.at), None, options, budget)


def verify(question: Question, plan: Mapping[str, Any], options: Options, budget: Budget) -> Answer:
    """The same for a saved plan. Nothing is solved."""
    return _answer(trusted(question, options.at), plan, options, budget)


def optimizes(question: Question) -> bool:
    return not isinstance(question, Study) and _entry(question).planner is not None


def formulate(question: Question, budget: Budget, at: datetime | None = None) -> "Formulation":
    """An optimizer's direct MILP. Raises `SpecError` if no candidate is feasible, or if the MILP would be too large."""
    from icdsl.questions import formulation

    question = trusted(question, at)
    plain, assumptions, _ = settled(question)
    opened = formulation.formulate(plain, planner_for(plain, budget), budget)
    return replace(
        opened, answer=lambda options, budget: _judged(question, opened.answer(options, budget), assumptions)
    )


def graphs(question: Question, at: datetime | None = None) -> "dict[str, nx.Graph[str]]":
    plain = settled(trusted(question, at)).question
    if not optimizes(plain):
        return dict(resolve("simulate.planner:graphs")(plain))
    return planner_for(plain, Budget()).graphs()


def planner_for(question: Question, budget: Budget) -> "Planner[Any]":
    name = _entry(question).planner
    assert name
    planner: Planner[Any] = resolve(name)(question, budget)
    return planner


def _answer(question: Question, saved: Mapping[str, Any] | None, options: Options, budget: Budget) -> Answer:
    from icdsl.questions import runner

    plain, assumptions, _ = settled(question)
    answer: Answer
    if not optimizes(plain):
        answer = resolve("simulate.planner:answer")(plain, saved, options, budget)
    elif saved is None:
        answer = runner.plan(plain, planner_for(plain, budget), options, budget)
    else:
        answer = runner.verify(plain, planner_for(plain, budget), saved, options, budget)
    return _judged(question, answer, assumptions)


def _judged(question: Question, answer: Answer, assumptions: tuple[str, ...]) -> Answer:
    """With each `require` tested, and with what was assumed of the cluster and trusted of its domains."""
    answer = replace(answer, assumptions=tuple(dict.fromkeys((*answer.assumptions, *assumptions))))
    if answer.plan and answer.status != "infeasible" and question.requirements:
        details = {**answer.details, "requirements": record(question, answer.metrics)}
        answer = replace(answer, findings=(*answer.findings, *judge(question, answer.metrics)), details=details)
    faultless = all(finding.severity != "error" for finding in answer.findings)
    return replace(with_inventories(question, answer), verified=bool(answer.plan) and faultless)
