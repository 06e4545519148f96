"""A flow-level (fluid) simulator of links, flows, delays and dependencies. It knows no collective or fabric.

Between two events each flow f moves at a constant rate r[f], and puts a[f, l] * r[f] on each link l of its route.
The usage of class c on link l is U[l, c] = sum(a[f, l] * r[f] for f in c). The rates are those at which

    U[l, c] <= A[l, c]                      for every link and class, and
    U[l, c] == A[l, c] and r[f] >= r[g]     for every flow f, on some link l, for all g of its class c on l.

That link is the flow's bottleneck. With one class the allowance A is the capacity, and the rates are max-min fair.
With several, A[l, c] = w[c] * s, where s shares out by weight w what stricter classes leave of the link:

    w[c] * s + sum(min(U[l, d], w[d] * s) for the other classes d as strict as c) == what is left.

A worked case: links X and Y carry 10 and 4 bytes/s. Flow 0 (4 bytes) crosses both, flow 1 (2 bytes) crosses Y and
flow 2 (20 bytes) crosses X. Y fills first, at 2 bytes/s each, which leaves 8 of X to flow 2. Flow 1 ends at 1 s.
Flow 0 then has all 4 of Y and ends at 1.5 s, while flow 2 slows to 6. Alone, it moves its last 9 bytes by 2.4 s.

Rates change at once, and there are no packets, buffers or losses. So the model stops being true for transfers of a
few round trips or less, and wherever congestion control does not reach its fair fixed point.
"""

from icdsl.sim.engine.driver import rates, run
from icdsl.sim.engine.model import ClassPolicy, Links, Stopped, Tasks, Timeline

__all__ = ["ClassPolicy", "Links", "Stopped", "Tasks", "Timeline", "rates", "run"]
