"""The coarse ops that families are written on. Each has a schema and an eager definition.

Activations are float32 [tokens, width], with heads side by side. Tokens are packed, with no
padding: `slots` and `positions`, both int64 [tokens], say which sequence each belongs to and where.
"""

from edgellm.ops.caches import attention, rotary, store_kv
from edgellm.ops.dense import (
    GELU,
    GELU_TANH,
    RELU,
    SILU,
    activation,
    columns,
    embedding,
    gate,
    linear,
    rms_norm,
    sinkhorn,
    split,
    tap,
)
from edgellm.ops.full import full_attention, projected_attention
from edgellm.ops.moe import experts
from edgellm.ops.scans import causal_conv, modal_scan, running_max, selective_scan
from edgellm.ops.sparse import NO_WEIGHT, bucket_mates, sparse_attention, store, top_cells

__all__ = [
    "GELU",
    "GELU_TANH",
    "NO_WEIGHT",
    "RELU",
    "SILU",
    "activation",
    "attention",
    "bucket_mates",
    "causal_conv",
    "columns",
    "embedding",
    "experts",
    "full_attention",
    "gate",
    "linear",
    "modal_scan",
    "projected_attention",
    "rms_norm",
    "rotary",
    "running_max",
    "selective_scan",
    "sinkhorn",
    "sparse_attention",
    "split",
    "store",
    "store_kv",
    "tap",
    "top_cells",
]
