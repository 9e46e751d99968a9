"""A checkpoint's tokenizer, chat templates and generation defaults."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.generation import GenerationDefaults
from edgellm.bundle.manifest import TOKENIZER
from edgellm.checkpoints.files import Files
from edgellm.checkpoints.sentence.encoding import read_encoding
from edgellm.checkpoints.text.generation_config import read_generation
from edgellm.checkpoints.text.templates import read_templates
from edgellm.checkpoints.text.tokenizer import cleans_up_spaces, load_tokenizer
from edgellm.checkpoints.text.tokenizer_files import TokenizerFiles
from edgellm.models.language_model import LanguageModel
from edgellm.models.text_encoder import TextEncoder


@dataclass(frozen=True)
class TextAssets:
    files: dict[str, bytes]  # by their names in a bundle
    special_tokens: dict[str, str]
    generation: GenerationDefaults
    encoding: Encoding | None


def read_text_assets(
    files: Files, config: dict[str, Any], model: LanguageModel, adapter: Files | None = None
) -> TextAssets:
    saved = TokenizerFiles(files, adapter)
    tokenizer = load_tokenizer(saved, config)
    texts: dict[str, bytes] = {}
    special_tokens = {}
    if tokenizer is not None:
        texts[TOKENIZER] = tokenizer.backend_tokenizer.to_str().encode()
        texts |= read_templates(saved, tokenizer)
        special_tokens = tokenizer.special_tokens_map

    if isinstance(model, TextEncoder):
        encoding, more = read_encoding(files, config, model, tokenizer, adapter)
        return TextAssets(texts | more, special_tokens, GenerationDefaults(), encoding)
    generation = read_generation(files, adapter, config, tokenizer, model.task)
    if tokenizer is not None and cleans_up_spaces(tokenizer):
        generation = replace(generation, clean_up_tokenization_spaces=True)
    return TextAssets(texts, special_tokens, generation, None)
