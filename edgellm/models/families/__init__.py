"""One file per family, named for its `model_type`, whose model class is called `Model`."""

import importlib
import pkgutil

from edgellm.models.language_model import LanguageModel
from edgellm.models.unsupported import unsupported


def model_types() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def family(model_type: object) -> type[LanguageModel]:
    # The text model of a multimodal family has that family's file.
    name = str(model_type).removesuffix("_text").replace("-", "_")
    if name in model_types():
        model = importlib.import_module(f"{__name__}.{name}").Model
        if model_type in {name, model.config_class.model_type}:
            return model
    raise unsupported("model_type", model_type, ", ".join(model_types()))
