"""The KV cache, and the self-attention that most decoders share."""

from collections.abc import Callable

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.state import KvDtype, KvState
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import Linear
from edgellm.models.step import Step, select
from edgellm.models.unsupported import unsupported


class KvCache(nn.Module):
    """Declares one layer's keys and values, which live in the step's state.

    A layer that shares another's KV holds that layer's cache, and only attends.
    """

    def __init__(self, layer: int, heads: int, head_size: int, window: int | None = None) -> None:
        super().__init__()
        if window is not None and window < 1:
            raise unsupported("sliding_window", window, "a positive window or null")
        self.keys, self.values = f"keys.{layer}", f"values.{layer}"
        self.heads, self.head_size, self.window = heads, head_size, window

    def specs(self, dtype: KvDtype) -> list[KvState]:
        names = (self.keys, self.values)
        return [KvState(name, dtype, self.heads, self.head_size, self.window) for name in names]

    def query_width(self, heads: int) -> int:
        if heads % self.heads:
            raise unsupported("num_key_value_heads", self.heads, f"divisors of {heads}")
        return heads * self.head_size

    def store(self, k: Tensor, v: Tensor, step: Step, angles: Angles | None = None) -> None:
        state, k = step.state, self._rotate(k, angles)
        state[self.keys], state[self.values] = ops.store_kv(
            k, v, state[self.keys], state[self.values], step.slots, step.positions
        )

    def attend(
        self,
        q: Tensor,
        step: Step,
        scale: float,
        angles: Angles | None = None,
        relative: tuple[Tensor | None, ...] = (None, None),
    ) -> Tensor:
        q, keys, values = self._rotate(q, angles), step.state[self.keys], step.state[self.values]
        return ops.attention(
            q, keys, values, step.slots, step.positions, scale, self.window or 0, *relative
        )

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
        scale: float | None = None,
    ) -> None:
        super().__init__()
        size = cache.head_size
        q, kv = cache.query_width(heads), cache.heads * size
        self.qkv_proj = Linear(hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=qkv_bias)
        self.o_proj = Linear(q, hidden, bias=output_bias)
        self.q_norm, self.k_norm = head_norm(size), head_norm(size)
        self.cache, self.scale = cache, size**-0.5 if scale is None else scale

    def forward(self, x: Tensor, step: Step, angles: Angles | None, keep: Tensor | None) -> Tensor:
        """Every token's K and V are stored. With `keep`, only those tokens get an output."""
        return self.o_proj(self.attended(x, step, angles, keep))

    def attended(self, x: Tensor, step: Step, angles: Angles | None, keep: Tensor | None) -> Tensor:
        q, k, v = ops.split(self.qkv_proj(x), self.qkv_proj.parts.values())
        self.cache.store(self.k_norm(k), v, step, angles)
        q = self.q_norm(select(q, keep))
        angles = angles and angles.select(keep)
        return self.cache.attend(q, step.select(keep), self.scale, angles)
