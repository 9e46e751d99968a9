"""An MLIR module, compiled by IREE for any provider."""

from torch import nn

from edgellm.bundle.manifest import MLIR, MODULE, PARAMETERS, Compiled
from edgellm.bundle.trust import stamps_folder
from edgellm.devices.architectures import architecture_of
from edgellm.exporters.contents import Contents, Graphs
from edgellm.exporters.mlir.parameters import safetensors_header
from edgellm.exporters.targets.base import Target
from edgellm.models.reference.model_stats import ModelStats
from edgellm.models.weights import tensors
from edgellm.progress import progress
from edgellm.quant.weights_file import Plan
from edgellm.runtime.backends.iree.compiler import compile_module, compiler_version
from edgellm.runtime.backends.iree.packages import check_can_export

_HEADER_ENTRY = 128  # the most bytes that safetensors takes to describe a tensor, beside its name


class Iree(Target):
    weights_file = PARAMETERS

    def architecture(self) -> str:
        return architecture_of(self.recipe.device)

    def check_installed(self) -> None:
        check_can_export()
        stamps_folder()  # where the export will be marked as trusted

    def check_ops(self, contents: Contents) -> None:
        from edgellm.exporters.mlir.step import check_ops  # it needs the `mlir` extra

        for captured in contents.captures.values():
            check_ops(captured)

    def header_bytes(self, model: nn.Module) -> int:
        """Room to describe each tensor's codes and scales, and a gap before both."""
        return sum(2 * len(name) + 4 * _HEADER_ENTRY for name in tensors(model))

    def header(self, plan: Plan) -> bytes:
        return safetensors_header(plan)

    def graphs(self, contents: Contents, plan: Plan) -> Graphs:
        from edgellm.exporters.mlir.module import build_module  # it needs the `mlir` extra

        dialect = self.recipe.dialect
        tables = contents.host_tables
        with progress("Building the module", 1, "module"):
            text, entries = build_module(contents.captures, contents.state, plan, tables, dialect)
        files = {MLIR: text.encode(), MODULE: compile_module(text.encode(), self.architecture())}
        compiled = Compiled(dialect, self.architecture(), compiler_version(), entries)
        return Graphs(files, {n: e.inputs for n, e in entries.items()}, tables, compiled=compiled)

    def dequantized_values(self, stats: ModelStats) -> int:
        """Any whole matrix, even the head."""
        return 0 if self.recipe.precision == "fp32" else max(m.read for m in stats.matmuls)
