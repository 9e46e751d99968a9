"""Each `ai.edgellm` op in operators that stock ONNX Runtime has, from version 1.23.

A body takes the builder, its node (for attributes and fixed sizes) and the node's inputs.
"""

from collections.abc import Callable
from typing import Any

from edgellm.exporters.onnx.fallbacks import caches, dense, full, moe, scans, sparse

FALLBACKS: dict[str, Callable[..., Any]] = {
    "Linear": dense.linear,
    "Embedding": dense.embedding,
    "RmsNorm": dense.rms_norm,
    "Columns": dense.columns,
    "Gate": dense.gate,
    "Activation": dense.activation,
    "Elementwise": dense.elementwise,
    "BatchMatmul": dense.batch_matmul,
    "Rotary": caches.rotary,
    "StoreKv": caches.store_kv,
    "Attention": caches.attention,
    "FullAttention": full.full_attention,
    "Router": moe.router,
    "Experts": moe.experts,
    "CausalConv": scans.causal_conv,
    "SelectiveScan": scans.selective_scan,
    "ModalScan": scans.modal_scan,
    "RunningMax": scans.running_max,
    "Sinkhorn": dense.sinkhorn,
    "Store": sparse.store,
    "SparseAttention": sparse.sparse_attention,
    "TopCells": sparse.top_cells,
    "BucketMates": sparse.bucket_mates,
    "ProjectedAttention": full.projected_attention,
}
