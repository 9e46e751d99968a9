"""ONNX Runtime on a CPU, with our kernels or their fallbacks."""

from dataclasses import replace

import onnx_ir as ir

from edgellm.exporters.contents import Contents, Graphs
from edgellm.exporters.onnx.fallbacks import FALLBACKS
from edgellm.exporters.onnx.passes.fuse import fuse
from edgellm.exporters.onnx.passes.invariance import make_batch_invariant
from edgellm.exporters.targets.base import Target
from edgellm.quant.weights_file import Plan


class Cpu(Target):
    lowerings = FALLBACKS
    pages_state = True

    def graphs(self, contents: Contents, plan: Plan) -> Graphs:
        model = contents.source_model.model
        # An encoder is bound by arithmetic, where a decoder waits for memory. A masked LM predicts
        # tokens as a decoder does, and 8-bit activations would multiply its KL by three to seven.
        coarse = bool(contents.source_model.text.encoding) and model.task != "fill-mask"

        def lower(graph: ir.Graph) -> None:
            fuse(graph, coarse=coarse, quantized=self.recipe.quantized)
            if not model.chunk_dependent:
                make_batch_invariant(graph)

        graphs = contents.onnx_graphs(plan, contents.host_tables, lower)
        return replace(graphs, coarse_activations=coarse, mixed_steps=not model.chunk_dependent)
