"""The KV cache, and the self-attention that most decoders share."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.state import KvDtype, KvState
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import Linear
from edgellm.models.step import Indices, Step, select
from edgellm.models.unsupported import check_divisor, unsupported

Bias = tuple[Tensor | None, Tensor | None]  # each distance's bucket, and each bucket's bias
NO_BIAS = (None, None)


class KvCache(nn.Module):
    """Declares one layer's keys and values, which live in the step's state.

    A layer that shares another's KV holds that layer's cache, and only attends.
    """

    def __init__(self, layer: int, heads: int, head_size: int, window: int | None = None) -> None:
        super().__init__()
        if window is not None and window < 1:
            raise unsupported("sliding_window", window, "a positive window or null")
        self.keys, self.values = f"keys.{layer}", f"values.{layer}"
        self.heads, self.head_size = heads, head_size
        self.window = window
        self.scale = head_size**-0.5  # of the scores, unless the family sets another

    def specs(self, dtype: KvDtype) -> list[KvState]:
        names = (self.keys, self.values)
        return [KvState(name, dtype, self.heads, self.head_size, self.window) for name in names]

    def query_width(self, heads: int) -> int:
        check_divisor("num_key_value_heads", self.heads, heads)
        return heads * self.head_size

    def forward(
        self, qkv: Sequence[Tensor], step: Step, angles: Angles | None = None, bias: Bias = NO_BIAS
    ) -> Tensor:
        """Store the step's keys and values, and then attend."""
        q, k, v = qkv
        self.store(k, v, step, angles)
        return self.attend(q, step, angles, bias)

    def tensors(self, step: Step) -> tuple[Tensor, Tensor, Tensor]:
        """The keys, the values, and each token's slot in them."""
        return step.state[self.keys], step.state[self.values], step.slots

    def store(self, k: Tensor, v: Tensor, step: Step, angles: Angles | None = None) -> None:
        caches = ops.store_kv(self._rotate(k, angles), v, *self.tensors(step), step.positions)
        step.state[self.keys], step.state[self.values] = caches

    def attend(self, q: Tensor, step: Step, angles: Angles | None, bias: Bias = NO_BIAS) -> Tensor:
        q = self._rotate(q, angles)
        window = self.window or 0
        return ops.attention(q, *self.tensors(step), step.positions, self.scale, window, *bias)

    def _rotate(self, x: Tensor, angles: Angles | None) -> Tensor:
        return x if angles is None else ops.rotary(x, angles.cos, angles.sin, self.head_size)


class SelfAttention(nn.Module):
    """Grouped-query attention with rotary positions, and optional norms on each Q and K head."""

    def __init__(
        self,
        hidden: int,
        heads: int,
        cache: KvCache,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: Callable[[int], nn.Module] = nn.Identity,
    ) -> None:
        super().__init__()
        size = cache.head_size
        q, kv = cache.query_width(heads), cache.heads * size
        self.qkv_proj = Linear(hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=qkv_bias)
        self.o_proj = Linear(q, hidden, bias=output_bias)
        self.q_norm, self.k_norm = head_norm(size), head_norm(size)
        self.cache = cache

    def forward(
        self, x: Tensor, step: Step, angles: Angles | None, logit_indices: Indices
    ) -> Tensor:
        return self.o_proj(self.heads(x, step, angles, logit_indices))

    def heads(self, x: Tensor, step: Step, angles: Angles | None, logit_indices: Indices) -> Tensor:
        """Every token's K and V are stored, and only those at `logit_indices` get an output."""
        q, k, v = self.qkv_proj.split(x)
        self.cache.store(self.k_norm(k), v, step, angles)
        q = self.q_norm(select(q, logit_indices))
        angles = angles and angles.select(logit_indices)
        return self.cache.attend(q, step.select(logit_indices), angles)
