"""The modules that own weights."""

import torch
from torch import Tensor, nn

from edgellm.models import ops


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


class Matrix(nn.Module):
    """A module whose `weight` can be quantized. A `sensitive` one never goes below 8 bits.

    One that is `on_host` stays on disk, and the runtime feeds the graph the rows of its tokens.
    """

    def __init__(self, rows: int, columns: int, sensitive: bool, on_host: bool = False) -> None:
        super().__init__()
        self.weight = _parameter(rows, columns)
        self.sensitive, self.on_host = sensitive, on_host


class Linear(Matrix):
    """A projection, or several of one input as one product.

    For several, `outputs` maps their names in the checkpoint to their widths. `transposed` says
    that the checkpoint stores [inputs, outputs].
    """

    def __init__(
        self,
        inputs: int,
        outputs: int | dict[str, int],
        *,
        bias: bool = False,
        transposed: bool = False,
        sensitive: bool = False,
    ) -> None:
        rows = outputs if isinstance(outputs, int) else sum(outputs.values())
        super().__init__(rows, inputs, sensitive)
        self.parts = {} if isinstance(outputs, int) else outputs
        self.transposed = transposed
        self.bias = _parameter(rows) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(Matrix):
    def __init__(
        self, rows: int, width: int, *, sensitive: bool = False, on_host: bool = False
    ) -> None:
        super().__init__(rows, width, sensitive, on_host)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight)


class RmsNorm(nn.Module):
    weight: Tensor

    def __init__(self, size: int, epsilon: float, *, learned: bool = True) -> None:
        super().__init__()
        if learned:
            self.weight = _parameter(size)
        else:
            self.register_buffer("weight", torch.empty(size))
            self.computed = {"weight": torch.ones(size, device="cpu")}
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


def table_and_head(vocab: int, width: int, tied: bool) -> tuple[Embedding, Linear | None]:
    """A tied model has no head: its table serves as one, and so keeps the head's precision."""
    head = None if tied else Linear(width, vocab, sensitive=True)
    return Embedding(vocab, width, sensitive=tied), head


def logits(x: Tensor, table: Embedding, head: Linear | None) -> Tensor:
    return ops.linear(x, (head or table).weight, None)
