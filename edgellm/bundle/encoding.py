"""The part of the manifest that describes an encoder."""

from typing import Annotated, Literal

from msgspec import Meta

from edgellm.bundle.records import Count, Record, Size

Function = Literal[
    "none",
    "tanh",
    "sigmoid",
    "relu",
    "leaky_relu",
    "elu",
    "gelu",
    "silu",
    "mish",
    "softplus",
    "softmax",
    "normalize",
]
PoolingMode = Literal[
    "mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken", "head"
]


class Pooling(Record, frozen=True):
    """From a text's hidden states to its embedding. "head" is the head's output for token 0."""

    modes: Annotated[tuple[PoolingMode, ...], Meta(min_length=1)]
    include_prompt: bool = True
    # "residual" adds the input of the "linear" before it.
    after: tuple[Function | Literal["linear", "residual", "layer_norm"], ...] = ()
    size: Size | None = None  # to cut it to


class Encoding(Record, frozen=True):
    """What an encoder takes, and what its outputs mean."""

    hidden_size: Size
    output_size: Size
    types: Count  # of tokens; with 0, it reads none
    padding_id: Count | None  # if positions count on from it
    longest_text: Size  # in tokens; an embedder's may be less than its context
    lower_case: bool
    labels: tuple[str, ...]
    scores: Function
    pooling: Pooling
    prompts: dict[str, str]
    default_prompt: str | None
    typed_pairs: bool = True  # some tokenizers mark a pair's second text, but not for the model
    truncation_side: Literal["right", "left"] = "right"  # the end of a text that is cut off
    rerank_scores: Function | None = None  # where `rerank` has another than `scores`
