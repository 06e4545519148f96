"""The fluid engine beside SimGrid 3.32 (https://simgrid.org), on the same flows over a fat-tree of 1,024 hosts.

    c++ -O2 -std=c++17 benchmarks/engine_simgrid.cpp -lsimgrid -o engine_simgrid
    python benchmarks/engine.py --simgrid ./engine_simgrid

Both are timed in CPU seconds, and a short run is repeated for its least time. SimGrid's time is its simulation alone.
Ours is the whole of `icdsl.simulate_flows` on Python lists or, with faults and classes, of the engine's `run`.
The difference is the largest in a finish time, relative to SimGrid's or, with classes, to our own exact mode's.
"""

import argparse
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from engine_cases import BANDWIDTH, Case, all_to_all, permutations, poisson, with_faults
from numpy.typing import NDArray

import icdsl
from icdsl.sim.engine import run

Timed = tuple[float, NDArray[np.float64]]

REPEAT_FOR_SECONDS = 0.5


def cases(long: bool) -> Iterator[Case]:
    yield from (poisson(0.1), poisson(0.2), poisson(0.3), permutations(1), permutations(2), all_to_all(64))
    yield with_faults(poisson(0.3), span=0.05)
    yield with_faults(permutations(1), span=0.002)
    yield with_faults(all_to_all(64), span=0.05)
    if long:
        yield all_to_all(128)


def timed(simulate: Callable[[], NDArray[np.float64]]) -> Timed:
    began = time.process_time()
    finish = simulate()
    return time.process_time() - began, finish


def quickest(measure: Callable[[], Timed]) -> Timed:
    seconds, finish = measure()
    return min([seconds, *(measure()[0] for _ in range(int(REPEAT_FOR_SECONDS / seconds)))]), finish


def time_engine(case: Case, *, classes: bool = False) -> Timed:
    if not case.faults and not classes:
        return quickest(partial(timed, partial(icdsl.simulate_flows, *case.lists())))
    arguments = case.arrays(classes=classes)
    return quickest(partial(timed, lambda: run(*arguments).finish))


def time_simgrid(case: Case, program: str) -> Timed:
    flows = zip(case.starts.tolist(), case.sizes.tolist(), case.pairs.tolist(), case.routes, strict=True)
    rows = [
        (case.tree.hosts, case.tree.links, len(case.pairs), len(case.faults)),
        [BANDWIDTH] * case.tree.links,
        *((start, size, *pair, len(route), *route) for start, size, pair, route in flows),
        *case.faults,
    ]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    output = subprocess.run([program], input=text, text=True, stdout=subprocess.PIPE, check=True).stdout
    seconds, *finish = map(float, output.split())
    return seconds, np.array(finish)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simgrid", metavar="PROGRAM", help="engine_simgrid.cpp, compiled")
    parser.add_argument("--long", action="store_true", help="add the case that takes SimGrid minutes")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose names contain this")
    options = parser.parse_args()

    # These compile, or load the compiled code.
    icdsl.simulate_flows([1], [0], [1], [[0]])
    run(*with_faults(permutations(1), span=0.002).arrays(classes=True))
    print(f"{'case':44}{'flows':>7}{'icdsl s':>10}{'SimGrid s':>11}{'ratio':>8}{'difference':>12}")
    for case in cases(options.long):
        if options.only not in case.name:
            continue
        peer = quickest(partial(time_simgrid, case, options.simgrid)) if options.simgrid else None
        # SimGrid has no classes, so its time for the same flows in one class stands for both.
        for classes in (False, True) if case.faults else (False,):
            seconds, finish = time_engine(case, classes=classes)
            line = f"{case.name + ', 3 classes' * classes:44}{len(finish):7}{seconds:10.4f}"
            line += f"{peer[0]:11.3f}{peer[0] / seconds:7.0f}x" if peer else f"{'-':>11}{'-':>8}"
            truth = run(*case.arrays(classes=True), exact=True).finish if classes else peer and peer[1]
            if truth is not None:
                line += f"{np.abs(finish / truth - 1).max():12.0e}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
