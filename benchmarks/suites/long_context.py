"""Time and memory at two lengths, for each kind of attention that should grow only linearly."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil

import edgellm
from edgellm import system

LENGTHS = (1024, 10240)
_VOCAB, _WIDTH, _HEADS, _LAYERS, _CONTEXT = 1000, 256, 4, 2, 16384
_USUAL = {
    "vocab_size": _VOCAB,
    "hidden_size": _WIDTH,
    "intermediate_size": 4 * _WIDTH,
    "num_hidden_layers": _LAYERS,
    "num_attention_heads": _HEADS,
    "max_position_embeddings": _CONTEXT,
}
_PACKAGED = {"num_tokens": _VOCAB, "dim": _WIDTH, "depth": _LAYERS, "heads": _HEADS}
_BANDED = {"num_layers": _LAYERS, "num_heads": _HEADS, "attention_types": [[["local"], _LAYERS]]}
_CONFIGS: dict[str, dict[str, Any]] = {
    "BERT (full attention)": _USUAL | {"model_type": "bert"},
    "Longformer": _USUAL
    | {"model_type": "longformer", "architectures": ["LongformerForSequenceClassification"]},
    "BigBird": _USUAL | {"model_type": "big_bird"},
    "Linformer": _PACKAGED | {"model_type": "linformer", "seq_len": _CONTEXT},
    "Llama (full attention)": _USUAL | {"model_type": "llama"},
    "GPT-Neo, banded layers": _USUAL | _BANDED | {"model_type": "gpt_neo"},
    "Transformer-XL": {
        "model_type": "transfo-xl",
        "vocab_size": _VOCAB,
        "cutoffs": [],
        "div_val": 1,
    }
    | {"d_model": _WIDTH, "d_embed": _WIDTH, "n_head": _HEADS, "d_inner": 4 * _WIDTH}
    | {"n_layer": _LAYERS, "mem_len": 512},
    "Reformer": _USUAL
    | {"model_type": "reformer", "is_decoder": True, "attn_layers": ["local", "lsh"]}
    | {"axial_pos_shape": [128, 128], "num_buckets": [8, 16]},
    "Performer": _PACKAGED | {"model_type": "performer", "max_seq_len": _CONTEXT, "causal": True},
    "DeepSeek V4": _USUAL
    | {"model_type": "deepseek_v4", "compress_ratios": [4, 128], "head_dim": 128, "o_groups": 2}
    | {"q_lora_rank": 128, "o_lora_rank": 128, "index_n_heads": 4, "index_topk": 128}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "num_hash_layers": 0},
}


def _measure(bundle: str, length: int, threads: int, rounds: int) -> tuple[float, int]:
    """The best seconds for one text, and the bytes that it added to the process."""
    model, ids = edgellm.load(bundle, threads=threads), np.arange(length) * 7919 % (_VOCAB - 5) + 5

    def read(tokens: int) -> float:
        started = time.perf_counter()
        (model.encode if model.manifest.encoding else model.start().feed)(ids[:tokens])
        return time.perf_counter() - started

    read(8)
    before, first = psutil.Process().memory_info().rss, read(length)
    added = system.peak_memory() - before
    return min(first, *(read(length) for _ in range(rounds))), added


def _bundles() -> Iterator[tuple[str, Path]]:
    from benchmarks.random_checkpoints import write_small_checkpoint

    for name, config in _CONFIGS.items():
        with TemporaryDirectory() as work:
            write_small_checkpoint(config, Path(work))
            yield name, Path(edgellm.export(work, Path(work, "bundle"), "int8"))


def compare_lengths(threads: int, rounds: int) -> None:
    from benchmarks.peers.contenders import (
        call,  # which brings Torch, so not into a measuring process
    )

    short, long = (f"{length:,}" for length in LENGTHS)
    print(f"\n| Family | {short}, ms | {long}, ms | Ratio | {short}, MB | {long}, MB |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, bundle in _bundles():
        runs = (call(sys.executable, "-m", __name__, bundle, n, threads, rounds) for n in LENGTHS)
        (fast, small), (slow, large) = map(json.loads, runs)
        times = f"{fast * 1e3:,.0f} | {slow * 1e3:,.0f} | {slow / fast:.1f}"
        print(f"| {name} | {times} | {small / 1e6:,.0f} | {large / 1e6:,.0f} |", flush=True)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], *map(int, sys.argv[2:]))))
