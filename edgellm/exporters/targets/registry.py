"""Finding a recipe's target."""

from edgellm.exporters.recipe import Recipe
from edgellm.exporters.targets.base import Target
from edgellm.exporters.targets.cpu import Cpu
from edgellm.exporters.targets.gpu import Cuda, WebGpu
from edgellm.exporters.targets.iree import Iree
from edgellm.exporters.targets.optimum import Optimum

_TARGETS = {"cpu": Cpu, "cuda": Cuda, "webgpu": WebGpu, "iree": Iree, "optimum": Optimum}


def target_for(recipe: Recipe) -> Target:
    return _TARGETS[recipe.abilities.name](recipe)
