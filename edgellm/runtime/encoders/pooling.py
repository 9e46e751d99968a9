"""From hidden states to a sentence's embedding, and from logits to scores."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from edgellm.bundle.encoding import Function, Pooling
from edgellm.runtime.encoders.batches import Floats


def _softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


_erf = np.vectorize(math.erf, otypes=[np.float32])
_NORM_EPSILON = 1e-5  # Torch's default

FUNCTIONS: dict[Function, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.maximum(x, np.expm1(np.minimum(x, 0))),
    "gelu": lambda x: x * (1 + _erf(x / 2**0.5)) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": _sigmoid,
    "softmax": _softmax,
    "normalize": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
}


def pooled(pooling: Pooling, head: Floats, hidden: Floats, prompt_tokens: int) -> Floats:
    first = 0 if pooling.include_prompt else min(prompt_tokens, len(hidden) - 1)
    states = hidden[first:]
    modes: dict[str, Callable[[], Floats]] = {
        "head": lambda: head[0],
        "cls": lambda: states[0],
        "lasttoken": lambda: states[-1],
        "max": lambda: states.max(0),
        "mean": lambda: states.mean(0),
        "mean_sqrt_len_tokens": lambda: states.sum(0) / len(states) ** 0.5,
        "weightedmean": lambda: np.average(states, 0, np.arange(first, len(hidden)) + 1),
    }
    return np.concatenate([modes[mode]() for mode in pooling.modes], dtype=np.float32)


def finished(pooling: Pooling, weights: Mapping[str, Floats], x: Floats) -> Floats:
    residual = x
    for index, stage in enumerate(pooling.after):
        if stage == "linear":
            shortcut = weights.get(f"{index}.residual.weight")
            residual = x if shortcut is None else x @ shortcut.T
            x = x @ weights[f"{index}.linear.weight"].T + weights.get(f"{index}.linear.bias", 0)
        elif stage == "residual":
            x = x + residual
        elif stage == "layer_norm":
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + _NORM_EPSILON)
            x = x * weights[f"{index}.norm.weight"] + weights[f"{index}.norm.bias"]
        else:
            x = FUNCTIONS[stage](x)
    return np.ascontiguousarray(x[:, : pooling.size], np.float32)
