"""The KV cache, and the self-attention that most decoders share."""

from typing import Literal

from torch import Tensor, nn

from edgellm.bundle.manifest import KvState
from edgellm.models import ops
from edgellm.models.layers.rope import Angles
from edgellm.models.layers.weighted import Linear, RmsNorm
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported


class KvCache(nn.Module):
    """Declares one layer's keys and values, which live in the step's state."""

    def __init__(self, layer: int, heads: int, head_size: int, window: int | None = None) -> None:
        super().__init__()
        if window is not None and window < 1:
            raise unsupported("sliding_window", window, "a positive window or null")
        self.keys, self.values = f"keys.{layer}", f"values.{layer}"
        self.heads, self.head_size, self.window = heads, head_size, window

    def specs(self, dtype: Literal["float32", "float16"]) -> list[KvState]:
        names = (self.keys, self.values)
        return [KvState(name, dtype, self.heads, self.head_size, self.window) for name in names]

    def store(self, k: Tensor, v: Tensor, step: Step) -> None:
        state = step.state
        state[self.keys], state[self.values] = ops.store_kv(
            k, v, state[self.keys], state[self.values], step.slots, step.positions
        )

    def attend(self, q: Tensor, step: Step, scale: float) -> Tensor:
        keys, values = step.state[self.keys], step.state[self.values]
        return ops.attention(q, keys, values, step.slots, step.positions, scale, self.window or 0)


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
        head_norm_epsilon: float | None = None,
    ) -> None:
        super().__init__()
        if heads % cache.heads:
            raise unsupported("num_key_value_heads", cache.heads, f"divisors of {heads}")
        size = cache.head_size
        q, kv = heads * size, cache.heads * size
        self.qkv_proj = Linear(hidden, {"q_proj": q, "k_proj": kv, "v_proj": kv}, bias=qkv_bias)
        self.o_proj = Linear(q, hidden, bias=output_bias)
        self.q_norm, self.k_norm = (
            nn.Identity() if head_norm_epsilon is None else RmsNorm(size, head_norm_epsilon)
            for _ in range(2)
        )
        self.cache = cache

    def forward(self, x: Tensor, step: Step, angles: Angles, keep: Tensor | None) -> Tensor:
        """Every token's K and V are stored. With `keep`, only those tokens get an output."""
        size = self.cache.head_size
        q, k, v = ops.split(self.qkv_proj(x), self.qkv_proj.parts.values())
        self.cache.store(angles.rotate(self.k_norm(k), size), v, step)
        if keep is not None:
            q, step, angles = q.index_select(0, keep), step.select(keep), angles.select(keep)
        return self.o_proj(self.cache.attend(angles.rotate(self.q_norm(q), size), step, size**-0.5))
