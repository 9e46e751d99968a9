"""A folder for Optimum's ORTModel classes, which is not a bundle."""

from functools import partial
from pathlib import Path

from torch import nn

from edgellm.bundle.formats import Formats
from edgellm.bundle.manifest import FileDigest
from edgellm.checkpoints.source import SourceModel
from edgellm.exporters.contents import Contents
from edgellm.exporters.optimum.check import check_folder
from edgellm.exporters.optimum.folder import check_fits_optimum, optimum_files
from edgellm.exporters.optimum.graph import OPTIMUM, lower_for_optimum
from edgellm.exporters.self_check.verdict import Check
from edgellm.exporters.targets.base import Target
from edgellm.quant.weights_file import Plan


class Optimum(Target):
    lowerings = OPTIMUM

    def check_ops(self, contents: Contents) -> None:
        check_fits_optimum(contents.source_model, contents.stats)
        super().check_ops(contents)

    def tiled(self, model: nn.Module, formats: Formats) -> set[str]:
        return set()

    def files(self, contents: Contents, plan: Plan, weights: FileDigest) -> dict[str, bytes]:
        source = contents.source_model
        lower = partial(lower_for_optimum, task=source.model.task, encoding=source.text.encoding)
        return contents.config | optimum_files(source) | contents.onnx_graphs(plan, (), lower).files

    def self_check(self, folder: Path, source_model: SourceModel, plan: Plan) -> Check:
        return check_folder(folder, source_model, plan, self.recipe.method)
