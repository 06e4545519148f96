"""What a replica's devices pay to exchange activations."""

from dataclasses import dataclass

import numpy as np

from icdsl.collectives import Network, Traffic
from icdsl.cost.serving.service import Layout
from icdsl.cost.split import Ints


@dataclass(frozen=True)
class Links:
    """Traffic among one replica's devices, routed once and priced at any size. None where there is none."""

    #: The collective library's, in every tensor group at once.
    all_reduce: Traffic | None = None
    #: Each device to the next of its tensor group by the transport alone, if one scale-up domain holds each group.
    direct: Traffic | None = None
    #: Each device to its like in the next stage.
    onward: Traffic | None = None


def links_of(network: Network, devices: Ints, layout: Layout) -> Links:
    """`devices` are in rank order: the first stage's tensor group, then the next's."""
    groups = np.asarray(devices, np.int64).reshape(layout.pipeline, layout.tensor)
    onward = network.sends(groups[:-1].ravel(), groups[1:].ravel()) if layout.pipeline > 1 else None
    if layout.tensor == 1:
        return Links(onward=onward)
    domains = network.topology.terminal_domain[groups]
    near = (domains == domains[:, :1]).all()
    direct = network.flows(groups.ravel(), np.roll(groups, -1, axis=1).ravel()) if near else None
    return Links(network.collective("all_reduce", groups), direct, onward)
