"""The part of the manifest that holds the checkpoint's generation options."""

from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.records import Count, Record, Size

LARGEST_BIAS = 1e30  # JSON has no infinity

Beams = Annotated[int, Meta(ge=1, le=64)]
_Factor = Annotated[float, Meta(ge=1e-3, le=1e3)]
_Mass = Annotated[float, Meta(gt=0, le=1)]
_Cutoff = Annotated[float, Meta(ge=0, lt=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-LARGEST_BIAS, le=LARGEST_BIAS)]
_Tokens = Annotated[tuple[Count, ...], Meta(min_length=1)]


class Sampling(Record, frozen=True):
    """The stored part of `SamplingParams`. The defaults are greedy, with every filter off."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_k: Count = 0
    top_p: _Mass = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: _Factor = 1.0
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    typical_p: _Mass = 1.0
    epsilon_cutoff: _Cutoff = 0.0
    eta_cutoff: _Cutoff = 0.0
    top_h: _Mass | None = None


# The options that only sampling reads, beside the temperature.
FILTERS = ("top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")


class GenerationDefaults(Record, frozen=True):
    stop_ids: tuple[Count, ...] = ()
    stop_strings: tuple[str, ...] = ()
    max_new_tokens: Size | None = None
    max_length: Size | None = None  # prompt included; max_new_tokens wins
    sampling: Sampling = Sampling()
    min_new_tokens: Count | None = None
    min_length: Count = 0  # prompt included; min_new_tokens wins
    no_repeat_ngram_size: Count = 0
    decoder_start_token_id: Count | None = None
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: Count | None = None
    num_beams: Beams = 1
    length_penalty: Annotated[float, Meta(ge=-20, le=20)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False
    suppress_tokens: tuple[Count, ...] = ()
    begin_suppress_tokens: tuple[Count, ...] = ()
    bad_words_ids: tuple[_Tokens, ...] = ()
    sequence_bias: tuple[tuple[_Tokens, _Bias], ...] = ()
    encoder_repetition_penalty: _Factor = 1.0
    encoder_no_repeat_ngram_size: Count = 0
    exponential_decay_length_penalty: tuple[Count, _Factor] | None = None  # start, factor
    clean_up_tokenization_spaces: bool = False
