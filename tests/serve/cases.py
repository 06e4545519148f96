"""Small questions, written in few words."""

import icdsl

DGX = "nodes n { type = std.dgx_h100, count = 1 }"
#: Few splits, so that a question takes a few milliseconds.
PLAIN = "parallel { tensor = [1, 2], pipeline = 1 }"


def text(body="", cluster=DGX, model="std.llama3_8b", lengths="prompt = 2000, output = 200"):
    return f"cluster pod {{\n{cluster}\n}}\nserve q {{\nmodel = {model}, on = pod, {lengths}\n{body}\n}}"


def ask(*parts, **named):
    return icdsl.plan(icdsl.loads(text(*parts, **named))).answers["q"]


def pinned(tensor=1, pipeline=1, expert=1, concurrency=8, replicas=1, apart="false"):
    split = f"parallel {{ tensor = {tensor}, pipeline = {pipeline}, expert = {expert} }}"
    return f"{split}, concurrency = {concurrency}, replicas = {replicas}, disaggregate = {apart}\n"


def boxes(count, speed=400, more=""):
    node = f"type {{ device = std.h100, nics {{ bandwidth = {speed} Gb/s }} }}"
    return f"nodes n {{ {node}, count = {count} }}\n{more}"


def codes(answer, severity=None):
    return {each.code for each in answer.findings if severity in (None, each.severity)}


def message(answer, code):
    return next(each.message for each in answer.findings if each.code == code)
