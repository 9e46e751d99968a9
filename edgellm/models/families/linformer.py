"""Linformer: an encoder whose keys and values are projected along the text, to a fixed count.

docs/layouts.md gives the layout.
"""

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.records import Size
from edgellm.models.config import FamilyConfig, Layers
from edgellm.models.layers.mlp import PreNormBlock
from edgellm.models.layers.weighted import Embedding, Linear, parameter
from edgellm.models.step import Step
from edgellm.models.text_encoder import TextEncoder


class Config(FamilyConfig, frozen=True, kw_only=True):
    num_tokens: Size
    dim: Size
    seq_len: Size
    depth: Layers
    k: Size = 256
    heads: Size = 8
    dim_head: Size | None = None
    one_kv_head: bool = False
    share_kv: bool = False
    dropout: float = 0.0  # only for training


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.size = size = config.dim_head or config.dim // config.heads
        width, kv = config.heads * size, size if config.one_kv_head else config.heads * size
        parts = {"to_q": width, "to_k": kv} | ({} if config.share_kv else {"to_v": kv})
        self.qkv = Linear(config.dim, parts)
        self.to_out = Linear(width, config.dim, bias=True)
        self.proj_k = parameter(config.seq_len, config.k)
        self.proj_v = None if config.share_kv else parameter(config.seq_len, config.k)

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, *kv = self.qkv.split(x)
        tables = (table for table in (self.proj_k, self.proj_v) if table is not None)
        projections = [table.index_select(0, step.positions) for table in tables]
        operands = (kv[0], kv[-1], projections[0], projections[-1], step.starts)
        return self.to_out(ops.projected_attention(q, *operands, self.size))


class Model(TextEncoder):
    config_class = Config
    task = "fill-mask"
    table_name, head_name = "token_emb.weight", "to_logits.weight"
    key_renames = (
        (r"\.attention_norm\.", ".0.norm."),
        (r"\.attention\.", ".0.fn."),
        (r"\.mlp_norm\.", ".1.norm."),
        (r"\.mlp\.up\.", ".1.fn.w1."),
        (r"\.mlp\.down\.", ".1.fn.w2."),
        (r"^layers\.", "linformer.net.layers."),
    )

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.types = None
        self.output_size = config.num_tokens
        self.hidden_size = config.dim
        self.context = config.seq_len
        self.token_emb = Embedding(config.num_tokens, config.dim, sensitive=True)
        self.pos_emb = Embedding(self.context, config.dim, sensitive=True)
        attentions = (Attention(config) for _ in range(config.depth))
        self.layers = nn.ModuleList(PreNormBlock(a, config.dim, 4 * config.dim) for a in attentions)
        self.to_logits = Linear(config.dim, self.vocab_size, bias=True, sensitive=True)

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        return self.input_embeddings(ids, step) + self.pos_emb(step.positions)
