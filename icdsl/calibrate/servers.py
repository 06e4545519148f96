"""The cluster that a measured run is taken to be on, if none is named."""

from icdsl.base.diagnostics import Diagnostic, SpecError
from icdsl.lang import catalogue
from icdsl.network.importing.imported import node_with
from icdsl.readers.runs.serving import ServingRun
from icdsl.readers.runs.training import MeasuredRun
from icdsl.spec import Cluster, Fabric, Nodes, Transport

ASSUMED = "No cluster was named: the runs are taken to be on DGX nodes and rail-optimized InfiniBand."


def dgx_cluster(run: MeasuredRun | ServingRun) -> Cluster:
    """Enough DGX nodes of the run's GPU, on rail-optimized InfiniBand."""
    name = (run.device or "").replace("_", " ")
    # Serving tables often say no more than "A100", of which DGX nodes have the larger.
    if node := node_with("A100 80GB" if isinstance(run, ServingRun) and name.upper() == "A100" else name):
        count = -(-run.devices // node.device_count)
        if count > node.rack_nodes:
            # Jobs take a power of two of each rack's nodes, as 16 of an NVL72's 18.
            count = -(-count // 2 ** (node.rack_nodes.bit_length() - 1)) * node.rack_nodes
        nodes = Nodes(name="dgx", type=node, count=count)
        transport = catalogue("infiniband")
        assert isinstance(transport, Transport)
        return Cluster(nodes=(nodes,), fabric=Fabric(shape="rail_optimized"), transport=transport)
    message = f"the catalogue has no node for `{run.device}`" if run.device else "this run names no `gpu`"
    remedy = "name a GPU, as in `--given gpu=H100`, GB200 or A100-80GB, or describe your cluster for `--spec`"
    raise SpecError(Diagnostic("bad-table", message, run.span, remedy))
