"""GPT-Neo, the open form of GPT-3: dense and banded attention take turns, and neither is scaled."""

from typing import Any

from torch import Tensor, nn
from transformers import GPTNeoConfig

from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.attention import KvCache, SelfAttention
from edgellm.models.layers.mlp import PlainMlp, kernel_activation
from edgellm.models.layers.weighted import Embedding, logits, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported


class Block(nn.Module):
    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        hidden, heads, kind = config.hidden_size, config.num_heads, config.attention_layers[layer]
        windows = {"global": None, "local": config.window_size}
        if kind not in windows:
            raise unsupported("attention_types", kind, "global and local")
        cache = KvCache(layer, heads, hidden // heads, windows[kind])
        self.ln_1 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        self.attn = SelfAttention(hidden, heads, cache, output_bias=True, scale=1.0)
        self.ln_2 = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        activation = kernel_activation("activation_function", config.activation_function)
        self.mlp = PlainMlp(hidden, config.intermediate_size or 4 * hidden, activation, bias=True)

    def forward(self, x: Tensor, step: Step, keep: Tensor | None) -> Tensor:
        x = select(x, keep) + self.attn(self.ln_1(x), step, None, keep)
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

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        self.wte, self.lm_head = table_and_head(self.vocab_size, hidden, config.tie_word_embeddings)
        self.wpe = Embedding(self.context, hidden, sensitive=True)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.ln_f = nn.LayerNorm(hidden, config.layer_norm_epsilon)

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe(step.positions)
        for block in self.h:
            x = block(x, step, wanted if block is self.h[-1] else None)
        return logits(self.ln_f(x), self.wte, self.lm_head)
