"""Sums over the tokens of a chunk, for models whose results depend on how input is chunked."""

import torch
from torch import Tensor


def token_indices(x: Tensor) -> Tensor:
    """Each token's row in the step."""
    return torch.arange(x.shape[0], device=x.device)


def chunk_numbers(*marks: Tensor) -> Tensor:
    """For each token, how many chunks come before its chunk. One ends where any mark changes."""
    current = torch.stack(marks, dim=1)
    previous = current.index_select(0, (token_indices(current) - 1).clamp(min=0))
    return (current - previous).abs().sum(1).clamp(max=1).cumsum(0)


def chunk_sums(x: Tensor, chunks: Tensor) -> tuple[Tensor, Tensor]:
    """For each token, the sum of `x` over all earlier chunks, and over its chunk."""
    sums = torch.zeros_like(x).scatter_add(0, chunks[:, None].expand_as(x), x)
    return (sums.cumsum(0) - sums).index_select(0, chunks), sums.index_select(0, chunks)
