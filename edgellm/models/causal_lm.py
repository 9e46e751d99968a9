"""What a family provides."""

from typing import ClassVar, Literal

from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgellm.bundle.manifest import KvState
from edgellm.models.layers.attention import KvCache
from edgellm.models.step import Step


class CausalLM(nn.Module):
    """A decoder. Its modules take the checkpoint's names, and it is built on the meta device."""

    config_class: ClassVar[type[PreTrainedConfig]]
    # Checkpoints put one of these before the names of our modules.
    key_prefixes: ClassVar[tuple[str, ...]] = ("model.", "")
    # Tensors that some checkpoints carry and that hold nothing learned, as a regular expression.
    unused_keys: ClassVar[str] = r".*\.rotary_emb\.inv_freq"
    table_name: ClassVar[str] = "embed_tokens.weight"

    vocab_size: int
    context: int

    def forward(self, ids: Tensor, step: Step, wanted: Tensor) -> Tensor:
        """Logits [wanted, vocabulary] for the tokens at the indices `wanted`."""
        raise NotImplementedError

    def state_specs(self, dtype: Literal["float32", "float16"]) -> tuple[KvState, ...]:
        caches = (module for module in self.modules() if isinstance(module, KvCache))
        return tuple(spec for cache in caches for spec in cache.specs(dtype))
