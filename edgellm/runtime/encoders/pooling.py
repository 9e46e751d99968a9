"""From hidden states to a sentence's embedding, and from logits to scores."""

from collections.abc import Callable, Mapping

import numpy as np

from edgellm.bundle.encoding import Function, Pooling
from edgellm.runtime.encoders.batches import Floats


def _softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "softmax": _softmax,
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}


def pooled(pooling: Pooling, head: Floats, hidden: Floats, prompt_tokens: int) -> Floats:
    first = 0 if pooling.include_prompt else min(prompt_tokens, len(hidden) - 1)
    states = hidden[first:]
    ways: dict[str, Callable[[], Floats]] = {
        "head": lambda: head[0],
        "cls": lambda: states[0],
        "lasttoken": lambda: states[-1],
        "max": lambda: states.max(0),
        "mean": lambda: states.mean(0),
        "mean_sqrt_len_tokens": lambda: states.sum(0) / len(states) ** 0.5,
        "weightedmean": lambda: np.average(states, 0, np.arange(first, len(hidden)) + 1),
    }
    return np.concatenate([ways[mode]() for mode in pooling.modes], dtype=np.float32)


def finished(pooling: Pooling, projections: Mapping[str, Floats], x: Floats) -> Floats:
    for index, stage in enumerate(pooling.after):
        if stage == "linear":
            x = x @ projections[f"{index}.linear.weight"].T + projections.get(
                f"{index}.linear.bias", 0
            )
        else:
            x = FUNCTIONS[stage](x)
    return np.ascontiguousarray(x[:, : pooling.size], np.float32)
