"""A caller's options for one reply, over the checkpoint's defaults."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from edgellm.bundle.generation import FILTERS, MAX_BEAMS, GenerationDefaults
from edgellm.bundle.manifest import Manifest
from edgellm.errors import EdgellmError, whole_number
from edgellm.runtime.sampling.sampler import override


@dataclass(frozen=True)
class Rules:
    settings: GenerationDefaults
    prompt_tokens: int
    new_tokens: int  # at most
    source: list[int]  # what an encoder read, or else the prompt


def rules_for(
    manifest: Manifest,
    prompt_tokens: int,
    source: list[int],
    /,
    max_tokens: int | None = None,
    min_tokens: int | None = None,
    stop: Any = None,
    num_beams: int | None = None,
    **sampling: float | None,
) -> Rules:
    defaults = manifest.generation
    settings = replace(
        defaults,
        stop_strings=_stop_strings(defaults.stop_strings, stop),
        sampling=override(defaults.sampling, sampling),
    )
    if min_tokens is not None:
        settings = replace(settings, min_new_tokens=whole_number("min_tokens", min_tokens, 0))
    # Whichever of beams and sampling the caller asks for wins over the checkpoint's other.
    if num_beams is not None and whole_number("num_beams", num_beams, 1, MAX_BEAMS) > 1:
        if any(sampling.get(name) for name in ("temperature", *FILTERS)):
            raise EdgellmError("Beam search does not sample. Leave out num_beams or the sampling.")
    elif settings.sampling.temperature:
        num_beams = 1
    settings = replace(settings, num_beams=num_beams or settings.num_beams)
    return Rules(settings, prompt_tokens, _new_tokens(manifest, prompt_tokens, max_tokens), source)


def _new_tokens(manifest: Manifest, prompt_tokens: int, max_tokens: int | None) -> int:
    defaults: GenerationDefaults = manifest.generation
    # The last token is never fed, so it needs no place in the context.
    room = manifest.context - prompt_tokens + 1
    if max_tokens is not None:
        return min(room, whole_number("max_tokens", max_tokens, 0))
    if defaults.max_new_tokens or not defaults.max_length:
        return min(room, defaults.max_new_tokens or room)
    if prompt_tokens >= defaults.max_length:
        raise EdgellmError(
            f"The prompt has {prompt_tokens:,} tokens, and the checkpoint's default max_length "
            f"is {defaults.max_length:,}. Set max_tokens (--max-tokens) to go past it."
        )
    return min(room, defaults.max_length - prompt_tokens)


def _stop_strings(defaults: tuple[str, ...], given: Any) -> tuple[str, ...]:
    if given is None:
        given = ()
    elif isinstance(given, str) or not isinstance(given, Iterable):
        given = (given,)
    stops = (*defaults, *given)
    if not all(text and isinstance(text, str) for text in stops):
        raise EdgellmError("Each stop string must be a string that is not empty.")
    return stops
