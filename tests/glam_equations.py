"""GLaM (Du et al., 2022) and expert choice (Zhou et al., 2022), from their equations."""

import math

import numpy as np


def shapes(config):
    hidden, inner, count = (config[k] for k in ("hidden_size", "intermediate_size", "num_experts"))
    width = config["num_heads"] * config["head_dim"]
    found = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        in_layer = {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
        in_layer |= {f"attention.{part}_proj": (width, hidden) for part in "qkv"}
        in_layer |= {
            "attention.o_proj": (hidden, width),
            "attention.relative_bias": (32, config["num_heads"]),
        }
        for block in [f"mlp.experts.{e}" for e in range(count)] if layer % 2 else ["mlp"]:
            in_layer |= {f"{block}.up_proj": (inner, hidden), f"{block}.down_proj": (hidden, inner)}
        in_layer |= (
            {"mlp.router": (count, hidden)} if layer % 2 else {"mlp.gate_proj": (inner, hidden)}
        )
        found |= {f"layers.{layer}.{name}": shape for name, shape in in_layer.items()}
    return {f"{name}.weight": shape for name, shape in found.items()}


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def norm(x, weight):
    return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * weight


def bucket(distance, farthest):
    if distance < 16:
        return distance
    return min(31, 16 + int(16 * math.log(distance / 16) / math.log(farthest / 16)))


def attention(config, weight, x):
    shape = (len(x), config["num_heads"], -1)
    q, k, v = ((x @ weight(f"attention.{part}_proj").T).reshape(shape) for part in "qkv")
    y = np.empty_like(q)
    for token in range(len(x)):
        buckets = [
            bucket(token - j, config["relative_attention_max_distance"]) for j in range(token + 1)
        ]
        scores = np.einsum("hd,jhd->hj", q[token], k[: token + 1]) / math.sqrt(q.shape[2])
        attention_weights = softmax(scores + weight("attention.relative_bias")[buckets].T)
        y[token] = np.einsum("hj,jhd->hd", attention_weights, v[: token + 1])
    return y.reshape(len(x), -1) @ weight("attention.o_proj").T


def experts(config, weight, x):
    def expert(index, rows):
        inner = gelu(rows @ weight(f"mlp.experts.{index}.up_proj").T)
        return inner @ weight(f"mlp.experts.{index}.down_proj").T

    scores, y = softmax(x @ weight("mlp.router").T), np.zeros_like(x)
    if config.get("routing") == "expert-choice":
        # k = n c / e, and G, I = TopK(S^T, k).
        capacity = math.ceil(len(x) * 2 / config["num_experts"])
        for index, column in enumerate(scores.T):
            taken = np.argsort(-column)[:capacity]
            y[taken] += column[taken, None] * expert(index, x[taken])
        return y
    for token, row in enumerate(scores):
        best = np.argsort(-row)[:2]
        y[token] = sum(row[index] * expert(index, x[token]) for index in best) / row[best].sum()
    return y


def logits(config, weights, ids, chunks):
    x = weights["embed_tokens.weight"][ids]
    for layer in range(config["num_hidden_layers"]):

        def weight(name, layer=layer):
            return weights[f"layers.{layer}.{name}.weight"]

        x = x + attention(config, weight, norm(x, weight("attention_norm")))
        h = norm(x, weight("mlp_norm"))
        if layer % 2:
            parts = np.split(h, np.cumsum(chunks)[:-1])
            x = x + np.concatenate([experts(config, weight, part) for part in parts])
        else:
            gated = gelu(h @ weight("mlp.gate_proj").T) * (h @ weight("mlp.up_proj").T)
            x = x + gated @ weight("mlp.down_proj").T
    return norm(x, weights["norm.weight"]) @ weights["embed_tokens.weight"].T
