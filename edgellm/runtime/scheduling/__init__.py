"""Replies that share a model: one step for all, reused prefixes, and guessed tokens."""
