"""Published models' sizes, where they differ from transformers' defaults, and their parameters."""

from tests.cases import FULL, SLIDING

_LAGUNA_ROPE = {
    FULL: {"rope_type": "yarn", "rope_theta": 5e5, "factor": 32.0, "partial_rotary_factor": 0.5}
    | {"original_max_position_embeddings": 4096, "beta_fast": 64.0, "attention_factor": 1.0},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_LAGUNA = {
    "model_type": "laguna",
    "layer_types": [FULL, SLIDING, SLIDING, SLIDING] * 10,
    "num_attention_heads_per_layer": [48, 64, 64, 64] * 10,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": _LAGUNA_ROPE,
}
_DEEPSEEK = {
    "model_type": "deepseek_v4",
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
PUBLISHED = {
    "laguna-xs2": (_LAGUNA, 33_442_617_088),
    "zaya1-8b": ({"model_type": "zaya"}, 8_840_488_784),
    "deepseek-v4-flash": (_DEEPSEEK, 284_332_230_231),
}
