"""The folder's files, which models fit it, and checking it against Torch."""

import json
from pathlib import Path

import msgspec
import numpy as np
import torch

from edgellm.bundle.generation import FILTERS, GenerationDefaults
from edgellm.bundle.manifest import BITS, CHAT_TEMPLATE, GRAPH, TOKENIZER, WEIGHTS, StoredTensor
from edgellm.bundle.steps import packed_texts
from edgellm.bundle.templates import DEFAULT, templates_in
from edgellm.devices import host
from edgellm.errors import EdgellmError
from edgellm.exporters.self_check import Check, judged, mismatch
from edgellm.models.anatomy import Anatomy
from edgellm.models.original import Original
from edgellm.models.reference import Reference
from edgellm.models.streaming import ActivationHook
from edgellm.models.weights import matrices
from edgellm.quant.blocks import round_activations
from edgellm.quant.weights_file import BundleWeights
from edgellm.runtime.session import open_session, session_options

_TOKENS = 24


def check_fits_optimum(original: Original, anatomy: Anatomy) -> None:
    model, encoding = original.model, original.text.encoding
    reasons = {
        "it is an encoder-decoder": model.task == "text2text",
        "it keeps recurrent state": anatomy.recurrences,
        "it has experts, which need our kernels": anatomy.routing,
        "some layers share another's KV": any(a.writer != a.layer for a in anatomy.attention),
        "its layers' heads differ": len({a.keys.shape(1) for a in anatomy.attention}) > 1,
        "it has a table that stays on disk": any(m.on_host for m in matrices(model).values()),
        "its embedding is a head's output": encoding and encoding.pooling.modes == ("head",),
    }
    for reason in (reason for reason, holds in reasons.items() if holds):
        raise EdgellmError(
            "An Optimum folder takes an encoder or a decoder with a plain KV cache, and not this "
            f"model: {reason}. Leave out --format."
        )


def optimum_files(original: Original) -> dict[str, bytes]:
    text, templates = original.text, templates_in(original.text.files)
    # transformers would read a default template's file in place of a list of named ones.
    kept = (TOKENIZER,) if templates.keys() - {DEFAULT} else (TOKENIZER, CHAT_TEMPLATE)
    files = {name: text.files[name] for name in kept if name in text.files}
    settings = {}
    if TOKENIZER in files:
        listed = {} if CHAT_TEMPLATE in files else templates
        settings["tokenizer_config.json"] = _tokenizer_config(original, listed)
    if not text.encoding:
        settings["generation_config.json"] = _generation_config(text.generation)
    return files | {name: json.dumps(value, indent=1).encode() for name, value in settings.items()}


def _tokenizer_config(original: Original, templates: dict[str, bytes]) -> dict[str, object]:
    text, encoding = original.text, original.text.encoding
    types = ["token_type_ids"] if encoding and encoding.types > 1 and encoding.typed_pairs else []
    config: dict[str, object] = {
        **text.special_tokens,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *types, "attention_mask"],
        "model_max_length": encoding.longest_text if encoding else original.model.context,
        "clean_up_tokenization_spaces": text.generation.clean_up_tokenization_spaces,
    }
    if encoding:
        config["truncation_side"] = encoding.truncation_side
    if templates:
        config["chat_template"] = [
            {"name": name, "template": source.decode()} for name, source in templates.items()
        ]
    return config


def _generation_config(generation: GenerationDefaults) -> dict[str, object]:
    given, plain = (msgspec.to_builtins(g) for g in (generation, GenerationDefaults()))
    sampling = given.pop("sampling")
    del given["clean_up_tokenization_spaces"]
    given["eos_token_id"] = given.pop("stop_ids") or None
    config = {name: value for name, value in given.items() if value != plain.get(name)}
    changed = {name: value for name, value in sampling.items() if value != plain["sampling"][name]}
    if sampling["temperature"]:  # top_k is written even when off, since transformers' is 50
        return config | changed | {"do_sample": True, "top_k": sampling["top_k"]}
    return config | {name: value for name, value in changed.items() if name not in FILTERS}


def check_folder(folder: Path, original: Original, plan: dict[str, StoredTensor]) -> Check:
    model, encoding = original.model, original.text.encoding
    ids = np.random.default_rng(0).integers(model.vocab_size, size=min(_TOKENS, model.context))
    session = open_session(
        str(folder / GRAPH), session_options((), None, host.default_threads()), "cpu"
    )
    row = ids[None]
    given = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": row * 0}
    given["position_ids"] = np.arange(len(ids))[None]
    inputs = {
        value.name: np.empty((1, 1, 0, 1), np.float32)
        if len(value.shape) == 4
        else given[value.name]
        for value in session.get_inputs()
    }
    outputs = session.run(None, inputs)
    actual = np.stack(outputs, axis=-1) if model.task == "question-answering" else outputs[0]
    actual = torch.from_numpy(actual.reshape(-1, actual.shape[-1]))
    reference = Reference(model, BundleWeights(folder / WEIGHTS, plan))

    def in_torch(hook: ActivationHook | None) -> torch.Tensor:
        if not encoding:
            return reference.logits(ids.tolist(), hook=hook)
        step = packed_texts([ids.tolist()], encoding.padding_id) | {"wanted": np.arange(len(ids))}
        return reference.encode(step, hook)[0]

    expected = in_torch(None)
    rounded = in_torch(lambda name, x: round_activations(x) if plan[name].format in BITS else x)
    # A whole text's outputs are few, so they take the place of its first token's among all.
    actual = torch.cat([actual, expected[len(actual) :]])
    if encoding:  # a head may have only one output, which alone has no spread
        actual, expected, rounded = (x.reshape(1, -1) for x in (actual, expected, rounded))
    check = judged(actual, expected, rounded)
    if not check.error <= check.tolerance:
        raise mismatch(check)
    return check
