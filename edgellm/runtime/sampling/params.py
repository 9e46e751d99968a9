"""The options of one reply. Python, the commands and the server all check them here."""

import sys
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np
from msgspec import Meta

from edgellm.bundle.generation import Beams, Sampling
from edgellm.bundle.records import Count
from edgellm.errors import EdgellmError

CONSTRAINTS = ("json_schema", "regex", "grammar")


class SamplingParams(Sampling, frozen=True):
    """Each option's type, range and default. Those that a manifest stores are in `Sampling`."""

    max_tokens: Count = sys.maxsize
    min_tokens: Count = 0
    stop: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    num_beams: Beams = 1
    seed: Count | None = None
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None  # alternatives for each token
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}  # noqa: RUF012
    json_schema: Any = None  # an object, or a string of JSON
    regex: str | None = None
    grammar: str | None = None
    speculate: bool = True

    @property
    def constraints(self) -> list[str]:
        return [kind for kind in CONSTRAINTS if getattr(self, kind) is not None]


class SamplingKeywords(TypedDict, total=False):
    """`SamplingParams` for editors and type checkers. None leaves an option at its default."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    typical_p: float | None
    epsilon_cutoff: float | None
    eta_cutoff: float | None
    top_h: float | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Iterable[str] | None
    num_beams: int | None
    seed: int | None
    logprobs: int | None
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    speculate: bool | None


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are not None, as `SamplingParams` holds them."""
    names = SamplingParams.__struct_fields__
    if unknown := [name for name in options if name not in names]:
        raise EdgellmError(
            f"Unknown option {unknown[0]!r:.80}. The sampling options are {', '.join(names)}."
        )
    given = {name: _builtin(value) for name, value in options.items() if value is not None}
    if isinstance(stop := given.get("stop"), Iterable):
        given["stop"] = [stop] if isinstance(stop, str) else list(map(_builtin, stop))
    if isinstance(bias := given.get("logit_bias"), Mapping):
        given["logit_bias"] = {_builtin(token): _builtin(bias[token]) for token in bias}
    try:
        params = msgspec.convert(given, SamplingParams, str_keys=True)  # as JSON's keys are
    except msgspec.ValidationError as error:
        raise EdgellmError(f"Bad sampling option: {str(error).replace('$.', '')}.") from error
    if len(params.constraints) > 1:
        raise EdgellmError(f"Give only one of {' and '.join(params.constraints)}.")
    return {name: getattr(params, name) for name in given}


def _builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
