"""GPT-2: learned positions, LayerNorm, and projections stored as [inputs, outputs]."""

from torch import Tensor, nn
from transformers import GPT2Config

from edgellm import ops
from edgellm.models.language_model import LanguageModel, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.mlp import torch_activation
from edgellm.models.layers.weighted import Embedding, Linear, table_and_head
from edgellm.models.step import Step, select
from edgellm.models.unsupported import check_divisor


def _projection(inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=True, transposed=True)


class Attention(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        hidden, size = config.n_embd, config.n_embd // config.n_head
        self.c_attn = _projection(hidden, 3 * hidden)
        self.c_proj = _projection(hidden, hidden)
        self.cache = KvCache(layer, config.n_head, size)
        self.cache.scale = size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            self.cache.scale /= layer + 1

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.c_proj(self.cache(ops.split(self.c_attn(x), [x.shape[1]] * 3), step))


class Mlp(nn.Module):
    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        inner = config.n_inner or 4 * config.n_embd
        self.c_fc = _projection(config.n_embd, inner)
        self.c_proj = _projection(inner, config.n_embd)
        self.activate = torch_activation(config, "activation_function")

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(self.activate(self.c_fc(x)))


class Block(nn.Module):
    def __init__(self, config: GPT2Config, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.mlp = Mlp(config)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = x + self.attn(self.ln_1(x), step)
        return x + self.mlp(self.ln_2(x))


class Model(LanguageModel):
    config_class = GPT2Config
    # reorder_and_upcast_attn asks for float32 scores, which ours always are.
    refused_options = ("add_cross_attention",)
    key_prefixes = ("transformer.", "")
    unused_keys = r".*\.attn\.(masked_)?bias"  # the causal mask
    table_name = "wte.weight"

    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        check_divisor("n_head", config.n_head, config.n_embd)
        self.context = config.n_positions
        tied = config.tie_word_embeddings
        self.wte, self.lm_head = table_and_head(config.vocab_size, config.n_embd, tied)
        self.wpe = Embedding(config.n_positions, config.n_embd, sensitive=True)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = self.input_embeddings(ids, step) + self.wpe(step.positions)
        x = run_layers(self.h, x, step)
        return self.lm_logits(self.ln_f(select(x, logit_indices)))
