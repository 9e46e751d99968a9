"""Replies that share a model: continuous batching, prefix reuse and speculative decoding."""
