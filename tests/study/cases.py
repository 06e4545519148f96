"""Small studies whose figures can be worked out by hand."""

from concurrent.futures import Executor, Future

import icdsl

#: One flow on an ideal network takes size / speed.
FLOW = """
param speed = 1 GB/s
param size = 1 GB
param count = 2
param link = std.ideal
node box { device = std.h100, devices = 1, nics { count = 1, bandwidth = speed } }
cluster pod { nodes n { type = box, count = count }, transport = link }
simulate copy { on = pod, flow f { from = "n-0/0", to = "n-1/0", size = size } }
"""
#: With one expert on each device, the imbalance of loads 1 and 3 is 1.5. Nothing is simulated.
EXPERTS = """
param loads = "loads.json"
param slots = 2
param turn = 0
place p { loads = loads, devices = 2, slots = slots }
"""
#: As many points as are asked for, all different: the imbalance is 2n / (n + 1).
MANY = """
param n = 1
param last = 40
place p { loads = [[1, n]], devices = 2 }
study s { ask = p, vary { n = range(1, last + 1) }, maximize = "imbalance" }
"""


def study(members, facts=FLOW, *, folder=".", params=None, **options):
    spec = icdsl.loads(f"{facts}\nstudy s {{ {members} }}", params, folder=folder)
    return answer(spec, **options)


def answer(spec, **options):
    local = {} if {"executor", "scheduler"} & set(options) else {"workers": 0}
    return icdsl.plan(spec, only="s", **local | options).answers["s"]


def column(found, key):
    return [{**row, **row["params"], **row["metrics"]}.get(key) for row in found.plan["points"]]


def codes(found):
    return [each.code for each in found.findings]


class Counting(Executor):
    """Runs each call at once, through `around` if that is given, and keeps its arguments."""

    def __init__(self, around=lambda call, arguments: call(*arguments)):
        self.calls, self._around = [], around

    def submit(self, call, *arguments):
        self.calls.append(arguments)
        future = Future()
        try:
            future.set_result(self._around(call, arguments))
        except Exception as error:
            future.set_exception(error)
        return future
