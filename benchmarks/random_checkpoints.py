"""Checkpoints with random weights, for speed and memory. Full-size ones have the published keys."""

import json
from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from edgellm.checkpoints.mapping import expected_shapes
from edgellm.models.build import build_model

_SHARD_BYTES = 2 << 30
# What differs from transformers' defaults.
CONFIGS: dict[str, dict[str, Any]] = {
    "random-gemma4-e2b": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "vision_config": {},
        "audio_config": {},
        "text_config": {
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 30.0,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        },
    },
    "random-zaya1-8b": {"model_type": "zaya", "architectures": ["ZayaForCausalLM"]},
    "random-mamba-130m": {
        "model_type": "mamba",
        "architectures": ["MambaForCausalLM"],
        "num_hidden_layers": 24,
    },
    "random-smollm2-360m": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 49152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "random-granite-1b-a400m": {
        "model_type": "granitemoe",
        "architectures": ["GraniteMoeForCausalLM"],
        "vocab_size": 49155,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
        "tie_word_embeddings": True,
    },
}


def write_random_checkpoint(name: str, folder: Path) -> None:
    config = AutoConfig.for_model(**CONFIGS[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    # Drawing billions of values would take minutes. An odd length keeps the rows distinct.
    pool = (0.02 * torch.randn(2**24 - 3)).bfloat16()
    tensors: dict[str, torch.Tensor] = {}
    shards: dict[str, str] = {}
    config.save_pretrained(folder)

    def save_shard() -> None:
        name = f"model-{len(shards)}.safetensors"
        save_file(tensors, folder / name, {"format": "pt"})
        shards.update(dict.fromkeys(tensors, name))
        tensors.clear()

    for index, (key, tensor) in enumerate(model.state_dict().items()):
        if sum(tensor.nbytes for tensor in tensors.values()) > _SHARD_BYTES:
            save_shard()
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        # With an attention scale of one, it is K's norm that keeps the scores moderate.
        level = tensor.numel() ** -0.5 if "k_norm" in key else 0.7
        values = torch.full((tensor.numel(),), level, dtype=torch.bfloat16)
        if tensor.ndim > 1:
            shifted = pool.roll(index * 1009)
            for part in values.split(len(pool)):
                part.copy_(shifted[: len(part)])
        tensors[key] = values.view(tensor.shape)
    save_shard()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    _tokenizer(config.get_text_config().vocab_size).save_pretrained(folder)


def write_small_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """For any family, under edgellm's own names."""
    torch.manual_seed(0)
    shapes = expected_shapes(build_model(config)).items()
    tensors = {key: 0.05 * torch.randn(shape) + (len(shape) == 1) / 2 for key, shape in shapes}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Meaningless, but with two merges a token it takes about the memory of a real one."""
    key_renames = chain.from_iterable(
        product("abcdefghijklmnopqrstuv▁", repeat=n) for n in range(1, 6)
    )
    vocab = {"".join(letters): index for index, letters in enumerate(islice(key_renames, size))}
    merges = [(word[:cut], word[cut:]) for word in vocab for cut in (1, 2) if cut < len(word)]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, merges)))
