"""The modules that own weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgellm import ops

Run = tuple[int, int]  # a first row, and a count


@dataclass(frozen=True)
class Piece:
    """`rows` rows of one of our tensors, within the checkpoint's tensor `key` of this `shape`."""

    key: str
    shape: tuple[int, ...]
    rows: int
    within: tuple[int | slice, ...] = ()  # indices for the axes before the one of our rows
    first: int = 0
    transposed: bool = False
    padding: int = 0  # rows of zeros that follow


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape), requires_grad=False)


def register_computed(module: nn.Module, **values: Tensor) -> None:
    """Add buffers whose values come from the config, and not from the checkpoint."""
    vars(module)["computed"] = values
    for name, value in values.items():
        module.register_buffer(name, torch.empty(value.shape))


class Matrix(nn.Module):
    """A module whose `weight` can be quantized. RTN INT4 keeps a `sensitive` one in INT8."""

    on_host = False  # it stays on disk, and the runtime feeds the graph the rows of its tokens

    def __init__(self, rows: int, width: int, sensitive: bool = False) -> None:
        super().__init__()
        self.weight = parameter(rows, width)
        self.sensitive = sensitive

    @property
    def size(self) -> int:
        """Its parameters, without any padding."""
        return self.weight.numel()

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        """The ways in which a checkpoint may hold one of its tensors."""
        yield [Piece(f"{path}.{leaf}", tuple(self.weight.shape), len(self.weight))]


class Derived(nn.Module):
    """Holds a `value` that is computed from `sources`, tensors of the checkpoint by shape."""

    value: Tensor
    borrowed: tuple[str, ...] = ()  # the sources that another module holds too

    def __init__(self, sources: dict[str, tuple[int, ...]], *shape: int) -> None:
        super().__init__()
        self.sources = sources
        self.register_buffer("value", torch.empty(shape))

    def derive(self, sources: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        yield [Piece(f"{path}.{name}", shape, shape[0]) for name, shape in self.sources.items()]


class Linear(Matrix):
    """A projection, or several of one input as one matmul.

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
        self.bias = parameter(rows) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def split(self, x: Tensor) -> list[Tensor]:
        """The output of each of its projections."""
        return ops.split(self(x), self.parts.values())

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        parent = path.rpartition(".")[0]
        outputs, inputs = self.weight.shape

        def piece(name: str, rows: int) -> Piece:
            if leaf == "bias":
                return Piece(f"{name}.bias", (rows,), rows)
            if self.transposed:
                within = (slice(None),)
                return Piece(f"{name}.weight", (inputs, rows), rows, within, transposed=True)
            return Piece(f"{name}.weight", (rows, inputs), rows)

        parts = {f"{parent}.{name}": rows for name, rows in self.parts.items()} or {path: outputs}
        yield [piece(name, rows) for name, rows in parts.items()]


class RowsOf(Linear):
    """Some `runs` of the rows of a checkpoint's projection, in the given order.

    `source` is its name beside this module, or empty for the name of the list that holds this.
    """

    def __init__(
        self, source: str, source_rows: int, inputs: int, runs: list[Run], *, bias: bool = False
    ) -> None:
        super().__init__(inputs, sum(count for _, count in runs), bias=bias)
        self.source, self.source_rows, self.runs = source, source_rows, runs

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        key = ".".join(filter(None, (path.rpartition(".")[0], self.source, leaf)))
        shape = (self.source_rows, *getattr(self, leaf).shape[1:])
        yield [Piece(key, shape, count, first=first) for first, count in self.runs]


class Embedding(Matrix):
    def forward(self, ids: Tensor) -> Tensor:
        return ops.embedding(ids, self.weight)


class RmsNorm(nn.Module):
    weight: Tensor

    def __init__(self, size: int, epsilon: float, *, learned: bool = True) -> None:
        super().__init__()
        if learned:
            self.weight = parameter(size)
        else:
            register_computed(self, weight=torch.ones(size, device="cpu"))
        self.epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.epsilon)


def table_and_head(vocab: int, width: int, tied: bool) -> tuple[Embedding, Linear | None]:
    """Tied embeddings are also the LM head, and so keep the head's precision."""
    head = None if tied else Linear(width, vocab, sensitive=True)
    return Embedding(vocab, width, sensitive=tied), head
