"""Each op in the operators of stock ONNX Runtime 1.23. A fallback takes a builder and its node."""

from edgellm.exporters.onnx.fallbacks import caches, dense, full, moe, scans, sparse
from edgellm.exporters.onnx.fallbacks.registry import FALLBACKS

__all__ = ["FALLBACKS", "caches", "dense", "full", "moe", "scans", "sparse"]
