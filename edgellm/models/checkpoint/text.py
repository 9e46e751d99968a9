"""A checkpoint's tokenizer, chat template and generation defaults."""

from codecs import BOM_UTF8
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
from transformers import AutoTokenizer

from edgellm.bundle.encoding import Encoding
from edgellm.bundle.generation import GenerationDefaults, Sampling
from edgellm.bundle.manifest import CHAT_TEMPLATE, CONFIG, TOKENIZER
from edgellm.errors import EdgellmError, summary
from edgellm.models.build import quiet_transformers, text_settings
from edgellm.models.checkpoint.encoding import read_encoding
from edgellm.models.checkpoint.files import Files
from edgellm.models.language_model import LanguageModel
from edgellm.models.text_encoder import TextEncoder

_VOCABULARIES = (
    "tokenizer.model",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)
_OLDER_TOKENIZER_FILES = (*_VOCABULARIES, "vocab.json", "merges.txt", "added_tokens.json")
_TOKENIZER_SETTINGS = (CHAT_TEMPLATE, "tokenizer_config.json", "special_tokens_map.json")

# Options that would change the text, by the value that turns them off.
_OFF_AT_ONE = """num_beam_groups num_return_sequences typical_p guidance_scale
    encoder_repetition_penalty"""
_OFF_AT_ZERO = """max_time diversity_penalty top_h epsilon_cutoff eta_cutoff penalty_alpha
    dola_layers encoder_no_repeat_ngram_size bad_words_ids force_words_ids
    constraints suppress_tokens begin_suppress_tokens sequence_bias token_healing
    exponential_decay_length_penalty watermarking_config presence_penalty frequency_penalty"""
_NOT_IMPLEMENTED = {
    **dict.fromkeys(_OFF_AT_ONE.split(), 1),
    **dict.fromkeys(_OFF_AT_ZERO.split(), 0),
}
_AS_NAMED = """max_new_tokens min_new_tokens min_length no_repeat_ngram_size decoder_start_token_id
    forced_bos_token_id forced_eos_token_id num_beams length_penalty early_stopping"""


@dataclass(frozen=True)
class TextAssets:
    files: dict[str, bytes]  # by their names in a bundle
    special_tokens: dict[str, str]
    generation: GenerationDefaults
    encoding: Encoding | None


def read_text_assets(
    files: Files, config: dict[str, Any], model: LanguageModel, adapter: Files | None = None
) -> TextAssets:
    # Older checkpoints keep their generation options in config.json.
    own_file = files.read_json("generation_config.json")
    options = config if own_file is None else own_file
    named = (options, config, text_settings(config))
    stop_ids = [token for file in named for token in _listed(file.get("eos_token_id"))]
    texts, special_tokens = dict[str, bytes](), {}

    if tokenizer := _load_tokenizer(files, adapter):
        backend = tokenizer.backend_tokenizer
        # Saved training settings, which would cut or pad a prompt without a word.
        backend.no_truncation()
        backend.no_padding()
        texts[TOKENIZER] = backend.to_str().encode()
        template = tokenizer.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            texts[CHAT_TEMPLATE] = template.encode()
        special_tokens = {
            name: token
            for name, token in tokenizer.special_tokens_map.items()
            if isinstance(token, str)
        }
        stop_ids += _listed(tokenizer.eos_token_id)

    if isinstance(model, TextEncoder):
        encoding, more = read_encoding(files, config, model, tokenizer)
        return TextAssets(texts | more, special_tokens, GenerationDefaults(), encoding)
    if model.task == "text2text":
        # transformers takes the first of these that is given.
        keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
        starts = (file[key] for key in keys for file in named if file.get(key) is not None)
        options = options | {"decoder_start_token_id": next(starts, 0)}
    name = "config.json" if own_file is None else "generation_config.json"
    return TextAssets(texts, special_tokens, _generation_defaults(name, options, stop_ids), None)


def _load_tokenizer(base: Files, adapter: Files | None) -> Any:
    """Through transformers, so that our ids are the ones that it gives."""
    # A tokenizer saved with an adapter has the template and stop token that it was trained on.
    files = adapter if adapter and adapter.find(TOKENIZER) else base
    present = (
        files.find(TOKENIZER)
        or next(filter(None, map(files.find, _VOCABULARIES)), None)
        or (files.find("vocab.json") and files.find("merges.txt"))
    )
    if not present:
        return None
    # A sentencepiece model or a vocabulary matters only where there is no tokenizer.json.
    names = [TOKENIZER] if present.name == TOKENIZER else _OLDER_TOKENIZER_FILES
    paths = [path for name in (*names, *_TOKENIZER_SETTINGS) if (path := files.find(name))]
    paths += filter(None, [base.find(CONFIG)])
    try:
        with TemporaryDirectory() as folder, quiet_transformers():
            # On copies, since transformers cannot read a byte-order mark.
            for path in paths:
                (Path(folder) / path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise EdgellmError(
            f"Cannot read the tokenizer of {files.source.location}: {summary(error)}"
        ) from error


def _generation_defaults(
    name: str, options: dict[str, Any], stop_ids: list[Any]
) -> GenerationDefaults:
    options = {key: value for key, value in options.items() if value is not None}
    for option, off in _NOT_IMPLEMENTED.items():
        if options.get(option, off) not in (off, []):
            raise EdgellmError(
                f"{name} sets {option}, which edgellm lacks. Remove it from a local copy of the "
                "checkpoint, and export that."
            )
    sampling = {key: options[key] for key in Sampling.__struct_fields__ if key in options}
    if options.get("do_sample") and options.get("num_beams", 1) != 1:
        raise EdgellmError(
            f"{name} sets both do_sample and num_beams, which edgellm lacks. Remove one from a "
            "local copy of the checkpoint, and export that."
        )
    if options.get("do_sample"):
        sampling = {"temperature": 1.0, "top_k": 50} | sampling  # transformers' defaults
    else:
        sampling["temperature"] = 0.0
    if sampling.get("top_k") == -1:  # another spelling of "off"
        sampling["top_k"] = 0
    defaults = {
        # A negative id is a spelling of "none".
        "stop_ids": [i for i in stop_ids if not (isinstance(i, int) and i < 0)],
        "stop_strings": _listed(options.get("stop_strings")),
        **{key: options[key] for key in _AS_NAMED.split() if key in options},
        # 20 is transformers' own default, which older versions wrote into every file.
        "max_length": None if options.get("max_length") == 20 else options.get("max_length"),
        "sampling": sampling,
    }
    try:
        checked = msgspec.convert(defaults, GenerationDefaults)
    except msgspec.ValidationError as error:
        raise EdgellmError(f"{name} has a bad value: {error}. Mend it.") from error
    return msgspec.structs.replace(checked, stop_ids=tuple(sorted(set(checked.stop_ids))))


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
