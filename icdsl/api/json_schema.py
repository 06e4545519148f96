"""The JSON document's schema. It admits unknown keys, since later releases may add them."""

from typing import Any, get_args

from icdsl.answer import FORMAT, Status
from icdsl.base.budget import Stop
from icdsl.base.diagnostics import Severity
from icdsl.spec.document import KINDS
from icdsl.spec.schema import Question

Schema = dict[str, Any]


def answer_schema() -> Schema:
    """A JSON Schema (draft 2020-12) for what `Result.to_dict`, `--json` and `--out` give, the errors of bad input too.

    >>> answer_schema()["$defs"]["place"]["properties"]["plan"]["anyOf"][1]["required"]
    ['layers']
    """
    questions = {kind: cls for kind, cls in KINDS.items() if issubclass(cls, Question)}
    answer = _answer(list(questions))
    answer["allOf"] = [{"if": _object(question={"const": kind}), "then": _named(kind)} for kind in questions]
    plans = _plans()
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "The answers of icdsl",
        "description": "Numbers are in SI units, bytes and USD unless a metric says otherwise. Shares run from 0 to 1.",
        **_object(
            {"answers": _each(_named("answer")), "diagnostics": _list(_named("diagnostic"))}, format={"const": FORMAT}
        ),
        "anyOf": [{"required": ["answers"]}, {"required": ["diagnostics"]}],
        "$defs": {
            "answer": answer,
            "diagnostic": _diagnostic(),
            **{kind: _question(cls, plans[kind]) for kind, cls in questions.items()},
        },
    }


def _answer(kinds: list[str]) -> Schema:
    figure = _type("number", "null")
    text = _type("string")
    return _object(
        question={"enum": kinds},
        status={"enum": list(get_args(Status))},
        stopped={"enum": [*get_args(Stop), None]},
        method=_type("string", "null"),
        objective=_object(metric=text, value=figure, bound=figure, gap=figure, scope=text) | _type("object", "null"),
        baseline=_object(name=text, value=figure, simulated=figure) | _type("object", "null"),
        verified=_type("boolean"),
        metrics=_each(figure),
        findings=_list(_object(severity={"enum": list(get_args(Severity))}, code=text, message=text)),
        assumptions=_list(text),
        params=_type("object"),
        facts=_type("object"),
        plan=_type("object"),
        details=_type("object") | {"description": "What explains the figures. Its keys may change between releases."},
    )


def _diagnostic() -> Schema:
    return _object(
        severity={"enum": list(get_args(Severity))},
        code=_type("string"),
        message=_type("string"),
        file=_type("string", "null"),
        line=_type("integer", "null"),
        column=_type("integer", "null"),
        help=_type("string", "null"),
        path=_type("string", "null"),
    )


def _question(cls: type[Question], plan: Schema) -> Schema:
    metrics = {name: {"description": metric.help} for name, metric in cls.METRICS.items()}
    none = {"description": "No plan was found.", "maxProperties": 0}
    return {"description": cls.__doc__, **_object({"metrics": _object(metrics), "plan": {"anyOf": [none, plan]}})}


def _plans() -> dict[str, Schema]:
    text, number, whole, anything = _type("string"), _type("number"), _type("integer"), _type("object")
    names, figure = _list(text), _type("number", "null")
    stage = _object(
        {"devices": names, "chunks": _list(names), "parallel": anything, "kind": {"enum": ["accelerator", "cpu"]}},
        operators=_list(_type("string", "integer")),
    )
    placement = _object(
        job=text,
        task=text,
        copy=whole,
        domain=_type("string", "null"),
        cluster=text,
        node=text,
        devices=_list(whole),
        share=number,
    )
    replica = _object(role={"enum": ["both", "prefill", "decode"]}, parallel=anything, concurrency=whole, devices=names)
    point = _object(params=anything, status=text, metrics=_each(figure), pareto=_type("boolean"))
    return {
        "segment": _object({"parallel": anything, "fabric": anything}, stages=_list(stage)),
        "place": _object(layers=_list(_object(layer=whole, devices=_list(_list(whole))))),
        "allocate": _object(placements=_list(placement), refused=_list(_object(job=text, code=text, reason=text))),
        "serve": _object(replicas=_list(replica)),
        "simulate": _object(transfers=_each(_object(start=figure, finish=figure))),
        "study": _object(points=_list(point)),
    }


def _object(optional: dict[str, Schema] | None = None, /, **required: Schema) -> Schema:
    properties = {"type": "object", "properties": {**required, **(optional or {})}}
    return properties | ({"required": list(required)} if required else {})


def _each(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def _list(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def _type(*names: str) -> Schema:
    return {"type": list(names) if len(names) > 1 else names[0]}


def _named(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
