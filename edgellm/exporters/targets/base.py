"""What every target provides. The defaults are those of a bundle that ONNX Runtime runs."""

from pathlib import Path

from edgellm.bundle.folder import open_bundle
from edgellm.bundle.manifest import WEIGHTS, FileDigest
from edgellm.bundle.trust import trust
from edgellm.checkpoints.source import SourceModel
from edgellm.exporters.contents import Contents, Graphs
from edgellm.exporters.onnx.nodes import our_nodes
from edgellm.exporters.recipe import Recipe
from edgellm.exporters.residency import Residency
from edgellm.exporters.self_check.bundles import check_bundle
from edgellm.exporters.self_check.verdict import Check
from edgellm.models.reference.model_stats import CachedAttention, ModelStats
from edgellm.ops.lowerings import Lowerings
from edgellm.quant.weights_file import Plan, WeightLayout
from edgellm.runtime.backends.libraries import onnxruntime


class Target(WeightLayout):
    lowerings: Lowerings
    weights_file = WEIGHTS
    pages_state = False  # whether state takes only the pages in use, with no scores kept beside it

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def architecture(self) -> str | None:
        """What the export is compiled for, if it is compiled."""
        return None

    def check_installed(self) -> None:
        """The self-check needs the runtime, so say so before the long work."""
        onnxruntime()

    def check_ops(self, contents: Contents) -> None:
        """Refuse a model that this target cannot run, before any weights are written."""
        for step in contents.steps.values():
            self.lowerings.check((node.schema, node) for node in our_nodes(step.graph))

    def header(self, plan: Plan) -> bytes:
        return b""

    def graphs(self, contents: Contents, plan: Plan) -> Graphs:
        raise NotImplementedError

    def files(self, contents: Contents, plan: Plan, weights: FileDigest) -> dict[str, bytes]:
        """All of the folder but its weights file."""
        graphs = self.graphs(contents, plan)
        return contents.bundle_files(graphs, plan, {self.weights_file: weights})

    def self_check(self, folder: Path, source_model: SourceModel, plan: Plan) -> Check:
        bundle = open_bundle(folder)
        trust(bundle)
        return check_bundle(bundle, source_model)

    def weight_memory(self, weights: Residency) -> int:
        """This and the methods below are for `edgellm plan`'s estimate of memory."""
        return weights.resident

    def dequantized_values(self, stats: ModelStats) -> int:
        """The most weights that prefill holds in float32 at once."""
        return 0

    def has_flash_attention(self, layer: CachedAttention) -> bool:
        return False
