"""ONNX Runtime's CUDA and WebGPU providers."""

from dataclasses import replace

import onnx_ir as ir
from torch import nn

from edgellm import ops
from edgellm.bundle.formats import FORMATS, Formats
from edgellm.exporters.contents import Contents, Graphs
from edgellm.exporters.onnx.gpu.cuda import CUDA, FLASH_HEAD_SIZES
from edgellm.exporters.onnx.gpu.stock import StockEmitter
from edgellm.exporters.onnx.gpu.webgpu import WEBGPU
from edgellm.exporters.residency import Residency
from edgellm.exporters.targets.base import Target
from edgellm.models.layers.experts import ExpertMatrix, Experts
from edgellm.models.reference.model_stats import CachedAttention, ModelStats
from edgellm.models.weights import matrices
from edgellm.quant.weights_file import Plan


class _Gpu(Target):
    row_multiple = 1

    def tiled(self, model: nn.Module, formats: Formats) -> set[str]:
        """Only the experts that our own op runs. ONNX Runtime's operators read rows."""
        experts = {name for name, m in matrices(model).items() if isinstance(m, ExpertMatrix)}
        return experts - self.fixed_formats(model, formats)

    def graphs(self, contents: Contents, plan: Plan) -> Graphs:
        model = contents.source_model.model
        formats = {name: stored.format for name, stored in plan.items()}

        def lower(graph: ir.Graph) -> None:
            op = StockEmitter(graph, contents.fp16_matmuls)
            op.row_multiple = self.row_multiple
            op.stock_experts = self.fixed_formats(model, formats)
            op.lower(self.lowerings)

        # The host does every lookup, so that no table takes GPU memory or meets a limit on size.
        looked_up = {*contents.host_tables, *contents.stats.lookups}
        host_tables = tuple(name for name in matrices(model) if name in looked_up)
        graphs = contents.onnx_graphs(plan, host_tables, lower)
        return replace(graphs, optional_logits=False)  # only the CPU's kernels take empty tensors

    def weight_memory(self, weights: Residency) -> int:
        if self.recipe.precision == "fp32" or self.recipe.activations == "fp16":
            return weights.resident
        # What is stored in float16 is widened.
        return weights.resident + (weights.scales if self.recipe.quantized else weights.resident)


class Cuda(_Gpu):
    lowerings = CUDA
    row_multiple = 8  # with any other count of rows, CUDA unpacks the matrix for each token

    def dequantized_values(self, stats: ModelStats) -> int:
        return max(m.read for m in stats.matmuls if m.in_prefill) if self.recipe.quantized else 0

    def has_flash_attention(self, layer: CachedAttention) -> bool:
        fits = self.recipe.activations == "fp16" and layer.keys.head_size in FLASH_HEAD_SIZES
        return fits and not layer.biased and not layer.keys.window


class WebGpu(_Gpu):
    lowerings = WEBGPU

    def fixed_formats(self, model: nn.Module, formats: Formats) -> set[str]:
        """The weights of the experts that ONNX Runtime's own operators run."""
        found: set[str] = set()
        for path, module in model.named_modules():
            if isinstance(module, Experts) and module.activation == ops.SILU:
                named = {f"{path}.{name}": matrix for name, matrix in matrices(module).items()}
                # With 8 bits, QMoE gives wrong results once an expert has several tokens.
                if all(
                    formats[name] in {"fp32", "fp16", "int4"}
                    and matrix.weight.shape[1] % FORMATS["int4"].group_size == 0
                    for name, matrix in named.items()
                ):
                    found.update(named)
        return found
