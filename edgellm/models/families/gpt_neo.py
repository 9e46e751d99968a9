"""GPT-Neo, the open form of GPT-3: global and local attention alternate, without a scale."""

from torch import Tensor, nn
from transformers import GPTNeoConfig

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache, SelfAttention
from edgellm.models.layers.mlp import PlainMlp, activation
from edgellm.models.layers.weighted import Embedding, table_and_head
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import unsupported


class Block(nn.Module):
    def __init__(self, config: GPTNeoConfig, layer: int) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_heads
        layer_type = config.attention_layers[layer]
        windows = {"global": None, "local": config.window_size}
        if layer_type not in windows:
            raise unsupported("attention_types", layer_type, "global and local")
        cache = KvCache(layer, heads, hidden // heads, windows[layer_type])
        cache.scale = 1.0
        self.ln_1 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        self.attn = SelfAttention(hidden, heads, cache, output_bias=True)
        self.ln_2 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        kind = activation(config, "activation_function")
        self.mlp = PlainMlp(hidden, config.intermediate_size or 4 * hidden, kind, bias=True)

    def forward(self, x: Tensor, step: Step, logit_indices: Indices) -> Tensor:
        x = select(x, logit_indices) + self.attn(self.ln_1(x), step, None, logit_indices)
        return x + self.mlp(self.ln_2(x))


class Model(LanguageModel):
    config_class = GPTNeoConfig
    key_prefixes = ("transformer.", "")
    unused_keys = r".*\.attention\.(masked_)?bias"  # the causal mask
    table_name = "wte.weight"
    key_renames = (
        (r"\.attn\.", ".attn.attention."),
        (r"\.o_proj\.", ".out_proj."),
        (r"\.mlp\.up\.", ".mlp.c_fc."),
        (r"\.mlp\.down\.", ".mlp.c_proj."),
    )

    def __init__(self, config: GPTNeoConfig) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.context = config.max_position_embeddings
        tied = config.tie_word_embeddings
        self.wte, self.lm_head = table_and_head(config.vocab_size, hidden, tied)
        self.wpe = Embedding(self.context, hidden, sensitive=True)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.ln_f = nn.LayerNorm(hidden, config.layer_norm_epsilon)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step) + self.wpe(step.positions)
        for block in self.h:
            x = block(x, step, logit_indices if block is self.h[-1] else None)
        return self.lm_logits(self.ln_f(x))
