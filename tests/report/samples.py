"""Answers of each kind and form that are quick to plan."""

from dataclasses import replace
from functools import cache

from api.small import planned

import icdsl
from icdsl.report.sheet import sheet

EVERY_KIND = """
param speed = 400 Gb/s
param width = 2
node server { device = std.h100, devices = 1, nics { count = 1, bandwidth = speed } }
cluster rack {
  nodes s { type = server, count = 4 }
  fabric { shape = "leaf_spine", nodes_per_leaf = width }
}
simulate incast {
  on = rack
  flow near { from = "s-1", to = "s-0", size = 1 GB }
  flow far { from = "s-2", to = "s-0", size = 1 GB, start = 10 ms }
}
study choice {
  ask = incast
  vary { speed = [100 Gb/s, 800 Gb/s, 50 Gb/s], width = [2, 4] }
  minimize = ["time", "network_cost"]
}
place experts { loads = [[6, 1, 3, 2], [1, 1, 1, 1]], devices = 2, previous = "trivial" }
serve chat {
  model { layers = 2, hidden = 512, ffn = 1024, heads = 8, vocab = 1000 }
  on = rack, prompt = 64, output = 64, disaggregate = false, parallel { tensor = 1, pipeline = 1 }
}

node wide { device = std.h100, devices = 8, cpus = 16 }
cluster pool { nodes n { type = wide, count = 3 }, running old { node = "n-0", devices = [0] } }
job train { tasks t { devices = 7, cpus = 1 } }
job greedy { tasks t { devices = 5, cpus = 16 } }
job huge { tasks t { devices = 9 } }
allocate queue { jobs = [train, greedy, huge], on = [pool] }
"""


@cache
def every_kind():
    result = icdsl.plan(icdsl.loads(EVERY_KIND))
    return replace(result, answers={"split": planned().answers["split"], **result.answers})


def sections(answer):
    return {section.title: section for section in sheet("q", answer).sections}
