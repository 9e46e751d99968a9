"""One file per family, named for its `model_type`, whose model class is called `Model`."""

import importlib
import pkgutil

from edgellm.models.causal_lm import CausalLM
from edgellm.models.unsupported import unsupported


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def family(model_type: object) -> type[CausalLM]:
    if model_type not in model_types():
        raise unsupported("model_type", model_type, ", ".join(model_types()))
    return importlib.import_module(f"{__name__}.{model_type}").Model
