"""The feed-forward block of a mixture of experts, and the routing that most families share."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.formats import TILE_ROWS
from edgellm.models.layers.weighted import Matrix, Piece, parameter
from edgellm.models.unsupported import unsupported


class ExpertMatrix(Matrix):
    """The matrices called `parts`, each [outputs, inputs], of every expert in turn."""

    def __init__(self, count: int, parts: tuple[str, ...], inputs: int, outputs: int) -> None:
        self.count, self.parts, self.outputs = count, parts, outputs
        self.padding = -outputs % TILE_ROWS
        super().__init__(count * len(parts) * (outputs + self.padding), inputs)

    @property
    def size(self) -> int:
        return self.count * len(self.parts) * self.outputs * self.weight.shape[1]

    def layouts(self, path: str, leaf: str) -> Iterator[list[Piece]]:
        """A tensor for each expert and part, or one stack of them all."""
        parent = path.rpartition(".")[0]
        rows, inputs = self.outputs, self.weight.shape[1]
        places = [(e, i, part) for e in range(self.count) for i, part in enumerate(self.parts)]
        piece = partial(Piece, rows=rows, padding=self.padding)
        yield [piece(f"{parent}.{e}.{part}.weight", (rows, inputs)) for e, _, part in places]
        stack = (self.count, len(self.parts) * rows, inputs)
        yield [piece(path, stack, within=(e,), first=i * rows) for e, i, _ in places]


class Experts(nn.Module):
    """Gated experts."""

    def __init__(
        self,
        count: int,
        hidden: int,
        inner: int,
        activation: int,
        matrix: type[ExpertMatrix] = ExpertMatrix,
        limit: float = 0.0,
    ) -> None:
        super().__init__()
        self.gate_up_proj = matrix(count, ("gate_proj", "up_proj"), hidden, inner)
        self.down_proj = matrix(count, ("down_proj",), inner, hidden)
        self.count, self.activation, self.limit = count, activation, float(limit)

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        up, down = self.gate_up_proj.weight, self.down_proj.weight
        options = (self.count, self.activation, 1, self.limit)
        return ops.experts(x, expert_ids, routing_weights, up, down, *options)


class PlainExperts(nn.Module):
    def __init__(self, count: int, hidden: int, inner: int, activation: int) -> None:
        super().__init__()
        self.up_proj = ExpertMatrix(count, ("up_proj",), hidden, inner)
        self.down_proj = ExpertMatrix(count, ("down_proj",), inner, hidden)
        self.count, self.activation = count, activation

    def forward(self, x: Tensor, expert_ids: Tensor, routing_weights: Tensor) -> Tensor:
        up, down = self.up_proj.weight, self.down_proj.weight
        return ops.experts(x, expert_ids, routing_weights, up, down, self.count, self.activation, 0)


def checked_top_k(top_k: int, count: int) -> int:
    if not 1 <= top_k <= count:
        raise unsupported("the experts for each token", top_k, f"1 to {count}")
    return top_k


def normalized_scores(scores: Tensor, expert_ids: Tensor) -> Tensor:
    """The chosen experts' scores, scaled to sum to 1."""
    selected = scores.gather(1, expert_ids)
    return selected / (selected.sum(1, keepdim=True) + 1e-20)


class Router(nn.Module):
    """Gives each token its `top_k` experts by softmax score. Its weight is never quantized."""

    def __init__(self, hidden: int, count: int, top_k: int, *, renormalize: bool = True) -> None:
        super().__init__()
        self.weight = parameter(count, hidden)
        self.top_k = checked_top_k(top_k, count)
        self.renormalize = renormalize

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The expert ids and the routing weights."""
        scores = ops.linear(x, self.weight, None)
        best, expert_ids = (scores if self.renormalize else scores.softmax(1)).topk(self.top_k)
        return expert_ids, best.softmax(1) if self.renormalize else best


class SparseMlp(nn.Module):
    def __init__(self, router: Router, inner: int, activation: int) -> None:
        super().__init__()
        self.router = router
        count, hidden = router.weight.shape
        self.experts = Experts(count, hidden, inner, activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, *self.router(x))
