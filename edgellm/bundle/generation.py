"""The part of the manifest that holds the checkpoint's generation options."""

from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.records import Count, Record, Size

MAX_BEAMS = 64


class Sampling(Record, frozen=True):
    """How to choose tokens. The defaults are greedy, with every filter off."""

    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    top_k: Count = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0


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
    num_beams: Annotated[int, Meta(ge=1, le=MAX_BEAMS)] = 1
    length_penalty: Annotated[float, Meta(ge=-20, le=20)] = 1.0
    early_stopping: bool | Literal["never"] = False
