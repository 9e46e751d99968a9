"""A prompt and its options, with the checkpoint's defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict

from edgellm.bundle.generation import FILTERS, GenerationDefaults
from edgellm.bundle.manifest import Manifest
from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.sampling.params import CONSTRAINTS, SamplingParams, checked_options


@dataclass(frozen=True)
class Request:
    input_ids: list[int]  # the caller's text
    prompt: list[int]  # what the decoder starts with: `input_ids`, unless an encoder reads those
    params: SamplingParams
    checkpoint: GenerationDefaults  # read only for the settings that no option overrides


def make_request(manifest: Manifest, input_ids: list[int], options: Mapping[str, Any]) -> Request:
    defaults = manifest.generation
    prompt = [defaults.decoder_start_token_id or 0] if manifest.task == "text2text" else input_ids
    given = checked_options(options)
    for token in given.get("logit_bias", ()):
        whole_number("A token id in logit_bias", token, 0, manifest.vocab_size - 1)
    min_tokens = defaults.min_new_tokens
    if min_tokens is None:
        min_tokens = max(0, defaults.min_length - len(prompt))
    values: dict[str, Any] = asdict(defaults.sampling) | {"min_tokens": min_tokens} | given
    # A filter asks for sampling, even of a checkpoint that is greedy by default.
    if given.keys() & FILTERS and "temperature" not in given:
        values["temperature"] = values["temperature"] or 1.0
    values["num_beams"] = _num_beams(given, 1 if values["temperature"] else defaults.num_beams)
    values["stop"] = defaults.stop_strings + given.get("stop", ())
    # The last token is never run through the model, so it needs no place in the context.
    room = manifest.context - len(prompt) + 1
    if "max_tokens" not in given:
        values["max_tokens"] = _default_max_tokens(defaults, len(prompt)) or room
    values["max_tokens"] = min(values["max_tokens"], room)
    return Request(input_ids, prompt, SamplingParams(**values), defaults)


def _num_beams(given: dict[str, Any], default: int) -> int:
    """Whichever of beam search and its alternatives the caller asks for wins over the default."""
    if given.keys() & {"logprobs", *CONSTRAINTS} or any(
        map(given.get, ("logit_bias", "frequency_penalty", "presence_penalty"))
    ):
        if given.get("num_beams", 1) > 1:
            raise EdgellmError(
                "Beam search takes no constraint, logprobs, logit_bias, frequency_penalty or "
                "presence_penalty. Leave out num_beams."
            )
        return 1
    if given.get("num_beams", 1) > 1 and any(map(given.get, ("temperature", *FILTERS))):
        raise EdgellmError("Beam search does not sample. Leave out num_beams or the sampling.")
    return given.get("num_beams", default)


def _default_max_tokens(defaults: GenerationDefaults, prompt_tokens: int) -> int | None:
    if defaults.max_new_tokens or not defaults.max_length:
        return defaults.max_new_tokens
    if prompt_tokens >= defaults.max_length:
        raise EdgellmError(
            f"The prompt has {prompt_tokens:,} tokens, and the checkpoint's default max_length "
            f"is {defaults.max_length:,}. Set max_tokens (--max-tokens) to go past it."
        )
    return defaults.max_length - prompt_tokens
