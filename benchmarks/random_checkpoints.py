"""Full-size checkpoints with random weights and the published key names, for speed and memory."""

from itertools import chain, islice, product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    "random-mamba-130m": {
        "model_type": "mamba",
        "architectures": ["MambaForCausalLM"],
        "num_hidden_layers": 24,
    },
}


def write_random_checkpoint(name: str, folder: Path) -> None:
    """It holds the whole checkpoint in memory while it saves."""
    config = AutoConfig.for_model(**CONFIGS[name])
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    # Drawing billions of values would take minutes. An odd length keeps the rows distinct.
    pool = (0.02 * torch.randn(2**24 - 3)).bfloat16()
    tensors: dict[str, torch.Tensor] = {}
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        # With an attention scale of one, it is K's norm that keeps the scores moderate.
        level = tensor.numel() ** -0.5 if "k_norm" in key else 0.7
        values = torch.full((tensor.numel(),), level, dtype=torch.bfloat16)
        if tensor.ndim > 1:
            shifted = pool.roll(len(tensors) * 1009)
            for part in values.split(len(pool)):
                part.copy_(shifted[: len(part)])
        tensors[key] = values.view(tensor.shape)
    config.save_pretrained(folder)
    _tokenizer(config.get_text_config().vocab_size).save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Meaningless, but with two merges a token it takes about the memory of a real one."""
    spellings = chain.from_iterable(
        product("abcdefghijklmnopqrstuv▁", repeat=n) for n in range(1, 6)
    )
    vocab = {"".join(letters): index for index, letters in enumerate(islice(spellings, size))}
    merges = [(word[:cut], word[cut:]) for word in vocab for cut in (1, 2) if cut < len(word)]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocab, merges)))
