"""The table of cases that climb the ladder. A new family adds its rows here."""

from dataclasses import dataclass, field

VOCAB = 300
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}
GPT2 = {"vocab_size": VOCAB, "n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 512}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@dataclass(frozen=True)
class Case:
    model_type: str
    config: dict = field(default_factory=dict)
    tokens: int = 60
    # Rows that differ from another only before the first matmul need no quantized bundles.
    precisions: tuple = ("fp32", "fp16", "int8", "int4", "fp32+int8-kv")
    # Tensors that the checkpoint has and the model must pass over.
    unused: tuple = ()
    # Where the reference's results depend on them, the chunks that it is compared in.
    chunkings: tuple = ()
    telling: int = 20  # tokens enough for every tensor to have an effect


def rope(positions=1024, **parameters):
    config = {"rope_parameters": {"rope_theta": 500.0, **parameters}}
    return Case("llama", SMALL | config | {"max_position_embeddings": positions}, 200, ("fp32",))


LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
# No size fills a block, a tile or a vector.
ODD = {"hidden_size": 72, "intermediate_size": 200, "attention_bias": True, "mlp_bias": True}

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA = SMALL | {"head_dim": 16, "sliding_window": 8, "final_logit_softcapping": 5.0}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "query_pre_attn_scalar": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA4_E = GEMMA | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
    "num_key_value_heads": 1,
    "global_head_dim": 32,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": VOCAB,
}
GEMMA4_31B = GEMMA | {
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
UNUSED_KV = tuple(
    f"layers.{layer}.self_attn.{name}.weight"
    for layer in (3, 4, 5)
    for name in ("k_proj", "v_proj", "k_norm")
)
TOWER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"intermediate_size": 32, "image_size": 32, "position_embedding_size": 8}
GEMMA4_TOWERS = {
    "text_config": GEMMA4_E | {"num_key_value_heads": 2, "use_double_wide_mlp": False},
    "vision_config": VISION,
    "audio_config": TOWER,
    "eos_token_id": [1, 106],
}

MIXTURE = SMALL | {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
DBRX = {
    "vocab_size": VOCAB,
    "d_model": 72,
    "n_heads": 4,
    "n_layers": 2,
    "max_seq_len": 1024,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 1.5, "rope_theta": 500},
    "ffn_config": {"ffn_hidden_size": 40, "moe_num_experts": 5, "moe_top_k": 3},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500},
}
MAMBA = {"vocab_size": VOCAB, "hidden_size": 64, "num_hidden_layers": 2}
MAMBA2 = MAMBA | {"num_heads": 8, "head_dim": 16, "n_groups": 2, "state_size": 12, "chunk_size": 16}
JAMBA = SMALL | {
    "num_hidden_layers": 3,
    "attn_layer_period": 3,
    "attn_layer_offset": 1,
    "expert_layer_offset": 0,
    "num_experts": 4,
}
RETNET = {"num_tokens": VOCAB, "d_model": 64, "nhead": 4, "num_layers": 2, "dim_feedforward": 96}
S4 = MAMBA | {"state_size": 20}
FP32, WEIGHTS = ("fp32",), ("fp32", "fp16", "int8", "int4")
WITH_INT5 = (*Case.precisions, "int5")

ENDS = ("fp32", "int4")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LAGUNA = SMALL | {
    "head_dim": 16,
    "layer_types": [FULL, SLIDING],
    "num_attention_heads_per_layer": [4, 6],
    "sliding_window": 8,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "moe_routed_scaling_factor": 2.5,
    "moe_router_logit_softcapping": 3.0,
    "rope_parameters": {
        FULL: YARN | {"rope_theta": 500.0, "attention_factor": 1.0, "partial_rotary_factor": 0.5},
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    },
}
ZAYA = SMALL | {
    "head_dim": 8,
    "layer_types": ["hybrid", "hybrid_sliding"],
    "sliding_window": 8,
    "num_experts": 3,
    "moe_intermediate_size": 32,
    "router_hidden_size": 16,
}
DEEPSEEK = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 8,
    "compress_ratios": [0, 4, 128, 0],
    "compress_rate_hca": 10,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 24,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hash_layers": 1,
    "swiglu_limit": 1.0,
    "hc_sinkhorn_iters": 3,
    "max_position_embeddings": 1024,
    "rope_scaling": YARN,
}
GPT_NEO = {"vocab_size": VOCAB, "hidden_size": 64, "num_layers": 2, "num_heads": 4}
GPT_NEO |= {"attention_types": [[["global", "local"], 1]], "window_size": 8}
TRANSFO_XL = {"n_token": VOCAB, "cutoffs": [100, 220], "d_model": 64, "d_embed": 64, "div_val": 2}
TRANSFO_XL |= {
    "n_head": 4,
    "d_head": 12,
    "d_inner": 96,
    "n_layer": 2,
    "mem_len": 40,
    "clamp_len": 25,
}
REFORMER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "feed_forward_size": 96,
    "num_attention_heads": 2,
    "attention_head_size": 16,
    "attn_layers": ["local", "lsh"],
    "local_attn_chunk_length": 4,
    "lsh_attn_chunk_length": 8,
    "num_buckets": [2, 4],
    "num_hashes": 2,
    "hash_seed": 5,
    "axial_pos_shape": [16, 32],
    "axial_pos_embds_dim": [24, 40],
    "is_decoder": True,
}
PERFORMER = {"num_tokens": VOCAB, "max_seq_len": 512, "dim": 64, "heads": 4, "dim_head": 16}
PERFORMER |= {"causal": True}
GLAM = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
GLAM |= {"num_heads": 4, "head_dim": 16, "num_experts": 5, "relative_attention_max_distance": 40}
UNEVEN = ((60,), (7, 1, 1, 21, 2, 28))

CASES = {
    "llama-gqa-tied": Case("llama", SMALL | {"tie_word_embeddings": True}),
    "llama-mha-odd": Case("llama", SMALL | ODD | {"num_key_value_heads": 4}, precisions=WITH_INT5),
    "llama-mqa-geglu": Case(
        "llama", SMALL | {"num_key_value_heads": 1, "head_dim": 32, "hidden_act": "gelu_new"}
    ),
    "llama-relu": Case("llama", SMALL | {"hidden_act": "relu"}, precisions=("fp32",)),
    "rope-linear": rope(rope_type="linear", factor=4.0),
    "rope-dynamic": rope(64, rope_type="dynamic", factor=4.0),
    "rope-llama3": rope(**LLAMA3_ROPE),
    "rope-yarn": rope(256, rope_type="yarn", factor=4.0, original_max_position_embeddings=64),
    "rope-yarn-tuned": rope(
        256,
        rope_type="yarn",
        factor=4.0,
        original_max_position_embeddings=64,
        beta_fast=4.0,
        beta_slow=0.5,
        mscale=1.5,
        mscale_all_dim=0.5,
        truncate=False,
    ),
    # Long enough for the ring buffer to wrap twice.
    "mistral": Case("mistral", SMALL | {"sliding_window": 8}, tokens=600),
    "qwen2": Case("qwen2", SMALL | LATE_WINDOW),
    "qwen3": Case("qwen3", SMALL | LATE_WINDOW | {"head_dim": 24, "attention_bias": True}),
    "gemma3": Case("gemma3_text", GEMMA3),
    "gemma3-tower": Case(
        "gemma3",
        # transformers' multimodal class has no soft cap.
        {
            "text_config": GEMMA3 | {"final_logit_softcapping": None},
            "vision_config": VISION,
            "mm_tokens_per_image": 4,
        }
        | {"eos_token_id": [1, 106]},
        precisions=("fp32",),
    ),
    # Past the ring buffer, so that a sharing layer reads entries that have been reused.
    "gemma4-e2b": Case("gemma4_text", GEMMA4_E, tokens=300),
    "gemma4-e2b-unused-kv": Case(
        "gemma4_text", GEMMA4_E, precisions=FP32, unused=tuple(f"model.{key}" for key in UNUSED_KV)
    ),
    "gemma4-e4b-towers": Case("gemma4", GEMMA4_TOWERS, precisions=ENDS),
    "gemma4-e4b-towers-unused-kv": Case(
        "gemma4",
        GEMMA4_TOWERS,
        precisions=("fp32", "int4"),
        unused=tuple(f"model.language_model.{key}" for key in UNUSED_KV),
    ),
    "gemma4-31b": Case("gemma4_text", GEMMA4_31B),
    "gpt2": Case("gpt2", GPT2),
    "gpt2-untied": Case(
        "gpt2",
        GPT2
        | {"tie_word_embeddings": False, "n_inner": 72, "activation_function": "gelu"}
        | {"scale_attn_by_inverse_layer_idx": True, "scale_attn_weights": False},
        precisions=("fp32",),
    ),
    "mixtral": Case("mixtral", MIXTURE | {"sliding_window": 8}, tokens=300),
    "granitemoe": Case("granitemoe", MIXTURE | GRANITE, precisions=WEIGHTS),
    # No size fills a tile, and the first layer is dense.
    "qwen3-moe": Case(
        "qwen3_moe",
        MIXTURE
        | {"hidden_size": 72, "moe_intermediate_size": 40, "head_dim": 16}
        | {"num_hidden_layers": 3, "mlp_only_layers": [0], "norm_topk_prob": True},
        precisions=WEIGHTS,
    ),
    "qwen3-moe-unnormalized": Case(
        "qwen3_moe",
        MIXTURE | {"moe_intermediate_size": 32, "decoder_sparse_step": 2, "hidden_act": "relu"},
        precisions=FP32,
    ),
    "dbrx": Case("dbrx", DBRX, precisions=WEIGHTS),
    "gemma4-26b": Case(
        "gemma4_text",
        GEMMA4_31B
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 4}
        | {"moe_intermediate_size": 48},
        precisions=WEIGHTS,
    ),
    "mamba": Case("mamba", MAMBA, tokens=300, precisions=WEIGHTS),
    "mamba-odd": Case(
        "mamba",
        MAMBA
        | {"hidden_size": 37, "state_size": 5, "conv_kernel": 2, "tie_word_embeddings": False}
        | {"use_bias": True, "use_conv_bias": False},
        precisions=FP32,
    ),
    "mamba2": Case("mamba2", MAMBA2, precisions=WEIGHTS),
    "mamba2-limited": Case(
        "mamba2", MAMBA2 | {"time_step_limit": [0.3, 0.9], "n_groups": 1}, precisions=FP32
    ),
    "jamba": Case("jamba", JAMBA, precisions=WITH_INT5),
    "retnet": Case("retnet", RETNET, tokens=300, precisions=WEIGHTS),
    "retnet-post-norm": Case(
        "retnet", RETNET | {"norm_first": False, "activation": "gelu"}, precisions=FP32
    ),
    "s4-diagonal": Case("s4", S4 | {"discretization": "zoh"}, precisions=WEIGHTS),
    "s4-diagonal-bilinear": Case("s4", S4 | {"tie_word_embeddings": True}, precisions=FP32),
    "s4-low-rank": Case("s4", S4 | {"rank": 2}, tokens=300, precisions=WEIGHTS),
    "laguna": Case("laguna", LAGUNA, tokens=300, precisions=ENDS),
    "zaya": Case("zaya", ZAYA, tokens=300, precisions=ENDS, telling=100),
    "deepseek-v4": Case("deepseek_v4", DEEPSEEK, tokens=300, precisions=ENDS, telling=200),
    "bloom": Case("bloom", {"vocab_size": VOCAB, "hidden_size": 72, "n_head": 6}, precisions=ENDS),
    "gpt-neo": Case("gpt_neo", GPT_NEO, tokens=300, precisions=(*ENDS, "int8")),
    "palm": Case(
        "palm",
        {"num_tokens": VOCAB, "dim": 64, "depth": 2, "dim_head": 16, "heads": 3},
        precisions=ENDS,
    ),
    "transfo-xl": Case("transfo-xl", TRANSFO_XL, tokens=320, precisions=ENDS),
    # The reference takes one chunk of any length, and then single tokens.
    "reformer": Case(
        "reformer",
        REFORMER,
        290,
        ENDS,
        chunkings=((290,), (24, *[1] * 40), (3, *[1] * 30)),
    ),
    # The reference keeps no state, and with one layer a run on each prefix stands for that.
    "performer": Case("performer", PERFORMER | {"depth": 1}, precisions=ENDS, chunkings=UNEVEN),
    "performer-relu": Case(
        "performer",
        PERFORMER
        | {"depth": 2, "generalized_attention": True, "rotary_position_emb": False}
        | {"qkv_bias": True, "attn_out_bias": True, "tie_embed": True},
        precisions=FP32,
    ),
    "glam": Case("glam", GLAM, precisions=ENDS),
    "glam-expert-choice": Case(
        "glam", GLAM | {"routing": "expert-choice"}, precisions=FP32, chunkings=UNEVEN
    ),
}

ONE_OF_EACH_FAMILY = """llama-gqa-tied mistral qwen2 qwen3 gemma3 gemma4-e2b gemma4-26b gpt2 mixtral
    granitemoe qwen3-moe dbrx mamba mamba2 jamba retnet s4-low-rank laguna zaya bloom gpt-neo palm
    glam""".split()  # noqa: SIM905
ONLY_ON_THE_CPU = ["deepseek-v4", "transfo-xl", "reformer", "performer"]

# Each is a case, a precision and a device.
GPU_ROWS = [
    *((name, "int4", "cuda") for name in ONE_OF_EACH_FAMILY),
    *((name, "fp32", "cuda") for name in ("gemma4-e2b", "jamba", "rope-yarn")),
    *((name, "int5", "cuda") for name in ("jamba", "llama-mha-odd")),
    ("mamba", "int8", "cuda"),
    ("gpt2", "fp16", "cuda"),
    *((name, "int4", "webgpu") for name in ONE_OF_EACH_FAMILY),
    *((name, "fp32", "webgpu") for name in ("gemma4-e2b", "jamba")),
    ("llama-mha-odd", "int8", "webgpu"),
    ("gemma4-e2b", "int4", "webgpu-fp16"),
]
