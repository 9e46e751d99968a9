"""ONNX Runtime's CUDA and WebGPU providers."""

from functools import partial

import onnx_ir as ir
from torch import nn

from edgellm import ops
from edgellm.bundle.formats import FORMATS, Formats
from edgellm.exporters.contents import Contents, Graphs, onnx_graphs
from edgellm.exporters.onnx.gpu.cuda import CUDA, lower_for_cuda
from edgellm.exporters.onnx.gpu.webgpu import WEBGPU, lower_for_webgpu
from edgellm.exporters.residency import Residency
from edgellm.exporters.targets.base import Target
from edgellm.models.layers.experts import ExpertMatrix, Experts
from edgellm.models.reference.model_stats import CachedAttention, ModelStats
from edgellm.models.weights import matrices
from edgellm.quant.weights_file import Plan


class _Gpu(Target):
    def lower(self, contents: Contents, plan: Plan, graph: ir.Graph) -> None:
        raise NotImplementedError

    def tiled(self, model: nn.Module, formats: Formats) -> set[str]:
        """Only the experts that our own op runs. ONNX Runtime's operators read rows."""
        experts = {name for name, m in matrices(model).items() if isinstance(m, ExpertMatrix)}
        return experts - self.fixed_formats(model, formats)

    def graphs(self, contents: Contents, plan: Plan) -> Graphs:
        # The host does every lookup, so that no table takes GPU memory or meets a limit on size.
        named = matrices(contents.source_model.model).items()
        host_tables = tuple(
            name for name, m in named if m.on_host or name in contents.stats.lookups
        )
        models = contents.lowered(plan, host_tables, partial(self.lower, contents, plan))
        return onnx_graphs(models, host_tables)

    def weight_memory(self, weights: Residency) -> int:
        if self.recipe.precision == "fp32" or self.recipe.activations == "fp16":
            return weights.resident
        # What is stored in float16 is widened.
        return weights.resident + (weights.scales if self.recipe.quantized else weights.resident)


class Cuda(_Gpu):
    lowerings = CUDA

    def lower(self, contents: Contents, plan: Plan, graph: ir.Graph) -> None:
        lower_for_cuda(graph, contents.fp16_matmuls)

    def dequantized_values(self, stats: ModelStats) -> int:
        return max(m.read for m in stats.matmuls if m.in_prefill) if self.recipe.quantized else 0

    def has_flash_attention(self, layer: CachedAttention) -> bool:
        plain = not layer.biased and not layer.keys.window
        return self.recipe.activations == "fp16" and plain and layer.keys.head_size <= 256


class WebGpu(_Gpu):
    lowerings = WEBGPU

    def lower(self, contents: Contents, plan: Plan, graph: ir.Graph) -> None:
        formats = {name: stored.format for name, stored in plan.items()}
        stock_experts = self.fixed_formats(contents.source_model.model, formats)
        lower_for_webgpu(graph, contents.fp16_matmuls, stock_experts)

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
