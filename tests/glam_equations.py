"""GLaM (Du et al., 2022) and expert choice (Zhou et al., 2022), from their equations."""

import math

import numpy as np


def shapes(config):
    hidden, inner, count = (config[k] for k in ("hidden_size", "intermediate_size", "num_experts"))
    width = config["num_heads"] * config["head_dim"]
    found = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for layer in range(config["num_hidden_layers"]):
        own = {"attention_norm": (hidden,), "mlp_norm": (hidden,)}
        own |= {f"attention.{part}_proj": (width, hidden) for part in "qkv"}
        own |= {
            "attention.o_proj": (hidden, width),
            "attention.relative_bias": (32, config["num_heads"]),
        }
        for block in [f"mlp.experts.{e}" for e in range(count)] if layer % 2 else ["mlp"]:
            own |= {f"{block}.up_proj": (inner, hidden), f"{block}.down_proj": (hidden, inner)}
        own |= {"mlp.router": (count, hidden)} if layer % 2 else {"mlp.gate_proj": (inner, hidden)}
        found |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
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


def attention(config, own, x):
    shape = (len(x), config["num_heads"], -1)
    q, k, v = ((x @ own(f"attention.{part}_proj").T).reshape(shape) for part in "qkv")
    y = np.empty_like(q)
    for token in range(len(x)):
        buckets = [
            bucket(token - j, config["relative_attention_max_distance"]) for j in range(token + 1)
        ]
        scores = np.einsum("hd,jhd->hj", q[token], k[: token + 1]) / math.sqrt(q.shape[2])
        shares = softmax(scores + own("attention.relative_bias")[buckets].T)
        y[token] = np.einsum("hj,jhd->hd", shares, v[: token + 1])
    return y.reshape(len(x), -1) @ own("attention.o_proj").T


def experts(config, own, x):
    def expert(index, rows):
        inner = gelu(rows @ own(f"mlp.experts.{index}.up_proj").T)
        return inner @ own(f"mlp.experts.{index}.down_proj").T

    scores, y = softmax(x @ own("mlp.router").T), np.zeros_like(x)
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

        def own(name, layer=layer):
            return weights[f"layers.{layer}.{name}.weight"]

        x = x + attention(config, own, norm(x, own("attention_norm")))
        h = norm(x, own("mlp_norm"))
        if layer % 2:
            feeds = np.split(h, np.cumsum(chunks)[:-1])
            x = x + np.concatenate([experts(config, own, feed) for feed in feeds])
        else:
            gated = gelu(h @ own("mlp.gate_proj").T) * (h @ own("mlp.up_proj").T)
            x = x + gated @ own("mlp.down_proj").T
    return norm(x, weights["norm.weight"]) @ weights["embed_tokens.weight"].T
