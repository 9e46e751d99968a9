"""PaLM: attention and the MLP side by side, and one KV head. docs/layouts.md gives the layout."""

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.language_model import LanguageModel, renames, run_layers
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.rope import Angles, Rope
from edgellm.models.layers.weighted import Linear, RowsOf, table_and_head
from edgellm.models.step import Step, select


class Config(FamilyConfig, frozen=True, kw_only=True):
    num_tokens: Size
    dim: Size
    depth: Layers
    dim_head: Size = 64
    heads: Size = 8
    ff_mult: Size = 4
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = True


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        width, size, inner = config.dim, config.dim_head, config.dim * config.ff_mult
        self.widths = (config.heads * size, size, size)
        qkv = sum(self.widths)
        fused = "fused_attn_ff_proj"
        self.norm = nn.LayerNorm(width)
        self.cache = KvCache(layer, 1, size)
        self.qkv = RowsOf(fused, qkv + 2 * inner, width, [(0, qkv)])
        # The checkpoint's gate is the second half.
        self.gate_up = RowsOf(fused, qkv + 2 * inner, width, [(qkv + inner, inner), (qkv, inner)])
        self.attn_out, self.ff_out = Linear(self.widths[0], width), Linear(inner, width)

    def forward(self, x: Tensor, step: Step, angles: Angles) -> Tensor:
        normed = self.norm(x)
        x = x + self.attn_out(self.cache(ops.split(self.qkv(normed), self.widths), step, angles))
        return x + self.ff_out(ops.gate(self.gate_up(normed), ops.SILU))


class Model(LanguageModel):
    config_class = Config
    table_name = "table.weight"

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.context = config.max_position_embeddings
        tied, depth = config.tie_word_embeddings, config.depth
        self.table, self.lm_head = table_and_head(config.num_tokens, config.dim, tied)
        self.rope = Rope({"rope_type": "default", "rope_theta": 1e4}, config.dim_head, self.context)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(depth))
        self.norm = nn.LayerNorm(config.dim)
        # The checkpoint numbers all its modules in one sequence.
        numbers = {f"layers.{layer}": f"{layer + 1}.fn" for layer in range(depth)}
        self.key_renames = (
            (r"norm\.weight$", "norm.gamma"),
            (r"norm\.bias$", "norm.beta"),
            (r"\.ff_out\.", ".ff_out.1."),
            *renames(numbers | {"table": "0", "norm": f"{depth + 1}", "lm_head": f"{depth + 2}"}),
        )

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = run_layers(self.layers, self.input_embeddings(ids, step), step, self.rope(step))
        return self.lm_logits(self.norm(select(x, logit_indices)))
