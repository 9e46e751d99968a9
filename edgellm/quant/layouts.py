"""Which layout each provider reads a matrix in."""

from torch import nn

from edgellm import ops
from edgellm.bundle.manifest import BLOCK, Format, Target
from edgellm.models.layers.experts import ExpertMatrix, Experts
from edgellm.models.weights import matrices


def stock_experts(model: nn.Module, formats: dict[str, Format], provider: Target) -> set[str]:
    """The weights of the experts that ONNX Runtime's own operators run."""
    found: set[str] = set()
    for path, module in model.named_modules():
        if provider != "webgpu" or not isinstance(module, Experts) or module.activation != ops.SILU:
            continue
        own = {f"{path}.{name}": matrix for name, matrix in matrices(module).items()}
        # With 8 bits, WebGPU's QMoE gives wrong results once an expert has several tokens.
        if all(
            formats[name] in {"fp32", "fp16", "int4"} and matrix.weight.shape[1] % BLOCK == 0
            for name, matrix in own.items()
        ):
            found.update(own)
    return found


def for_our_kernels(model: nn.Module, formats: dict[str, Format], provider: Target) -> set[str]:
    """These are in tiles, if they are integers. ONNX Runtime's operators and the host read rows."""
    own = matrices(model).items()
    if provider in {"cpu", "iree"}:
        return {name for name, module in own if not module.on_host}
    experts = {name for name, module in own if isinstance(module, ExpertMatrix)}
    return experts - stock_experts(model, formats, provider)
