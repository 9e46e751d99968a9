"""T5 and FLAN-T5: no attention scale, and a relative position bias for each stack."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig, SwitchTransformersConfig, T5Config

from edgellm import ops
from edgellm.models.config import required
from edgellm.models.language_model import renames, run_layers
from edgellm.models.layers.attention import Bias, KvCache
from edgellm.models.layers.mlp import GatedMlp, PlainMlp, activation
from edgellm.models.layers.relative_bias import RelativePositionBias
from edgellm.models.layers.seq2seq import CrossAttention, Seq2Seq
from edgellm.models.layers.weighted import Linear, RmsNorm, table_and_head
from edgellm.models.step import Step, select

Config = T5Config | SwitchTransformersConfig
_CONTEXT = 4096  # nothing in the model limits it, and a reply still needs an end


def _names(ours: str, theirs: str, last: int) -> dict[str, str]:
    names = {f"attention.{part}": f"0.SelfAttention.{part}" for part in "qkv"}
    names |= {f"cross.{part}": f"1.EncDecAttention.{part}" for part in "qkv"}
    names |= {"attention.out": "0.SelfAttention.o", "cross.out": "1.EncDecAttention.o"}
    names |= {"attention_norm": "0.layer_norm", "cross_norm": "1.layer_norm"}
    names |= {"mlp_norm": f"{last}.layer_norm"}
    parts = {"up": "wi", "down": "wo", "gate_proj": "wi_0", "up_proj": "wi_1", "down_proj": "wo"}
    names |= {f"mlp.{part}": f"{last}.DenseReluDense.{name}" for part, name in parts.items()}
    return {f"{ours}.N.{key}": f"{theirs}.block.N.layer.{name}" for key, name in names.items()}


_NAMES = {
    **_names("encoder_layers", "encoder", 1),
    **_names("layers", "decoder", 2),
    "encoder_bias": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "decoder_bias": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "encoder_norm": "encoder.final_layer_norm",
    "norm": "decoder.final_layer_norm",
    "shared": "encoder.embed_tokens",
}


class Attention(nn.Module):
    """Causal, if it has a cache."""

    def __init__(self, config: Config, cache: KvCache | None) -> None:
        super().__init__()
        width = config.num_heads * config.d_kv
        self.qkv = Linear(config.d_model, dict.fromkeys("qkv", width))
        self.out = Linear(width, config.d_model)
        self.cache, self.heads = cache, config.num_heads

    def forward(self, x: Tensor, step: Step, bias: Bias) -> Tensor:
        qkv = self.qkv.split(x)
        if self.cache:
            return self.out(self.cache(qkv, step, bias=bias))
        spans = (step.starts, step.spans)
        return self.out(ops.full_attention(*qkv, *spans, *bias, None, self.heads, 1.0))


class Block(nn.Module):
    def __init__(self, config: Config, layer: int, *, decodes: bool) -> None:
        super().__init__()
        hidden, heads, epsilon = config.d_model, config.num_heads, config.layer_norm_epsilon
        cache = self.cross = None
        if decodes:
            cache = KvCache(layer, heads, config.d_kv)
            cache.scale = 1.0
            self.cross_norm = RmsNorm(hidden, epsilon)
            self.cross = CrossAttention(layer, hidden, heads, config.d_kv, 1.0, bias=False)
        self.attention_norm = RmsNorm(hidden, epsilon)
        self.attention = Attention(config, cache)
        self.mlp_norm = RmsNorm(hidden, epsilon)
        self.mlp = self.make_mlp(config, layer)

    def make_mlp(self, config: Config, layer: int) -> nn.Module:
        mlp = GatedMlp if config.is_gated_act else PlainMlp
        return mlp(config.d_model, config.d_ff, activation(config, "dense_act_fn"))

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        return self.mlp(x)

    def forward(self, x: Tensor, step: Step, bias: Bias) -> Tensor:
        x = x + self.attention(self.attention_norm(x), step, bias)
        if self.cross:
            x = x + self.cross(self.cross_norm(x), step)
        return x + self.feed_forward(self.mlp_norm(x), step)


class Model(Seq2Seq):
    config_class: ClassVar[type[PreTrainedConfig]] = T5Config
    block = Block
    key_renames = renames(_NAMES)
    unused_keys = r".*\.embed_tokens\.weight|.*EncDecAttention\.relative_attention_bias\.weight"

    @classmethod
    def prepared(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The config class always says tied, and reads false as "do not scale the outputs"."""
        untied = settings.get("tie_word_embeddings") is False
        return {"separate_head": untied} | settings

    @classmethod
    def untied(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"separate_head": True}

    def __init__(self, config: Config) -> None:
        def stack(layers: int, decodes: bool) -> nn.ModuleList:
            return nn.ModuleList(self.block(config, i, decodes=decodes) for i in range(layers))

        super().__init__(config)
        hidden, epsilon = config.d_model, config.layer_norm_epsilon
        self.context = _CONTEXT
        tied = not config.separate_head
        self.shared, self.lm_head = table_and_head(config.vocab_size, hidden, tied)
        buckets = (config.relative_attention_num_buckets, config.relative_attention_max_distance)
        self.encoder_bias = RelativePositionBias(config.num_heads, *buckets, bidirectional=True)
        self.encoder_layers = stack(config.num_layers, decodes=False)
        self.encoder_norm = RmsNorm(hidden, epsilon)
        self.decoder_bias = RelativePositionBias(config.num_heads, *buckets, bidirectional=False)
        self.layers = stack(required(config.num_decoder_layers), decodes=True)
        self.norm = RmsNorm(hidden, epsilon)
        self.output_scale = hidden**-0.5 if config.scale_decoder_outputs else None

    def encode(self, ids: Tensor, step: Step) -> Tensor:
        x = self.input_embeddings(ids, step)
        return self.encoder_norm(run_layers(self.encoder_layers, x, step, self.encoder_bias()))

    def decode(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        x = run_layers(self.layers, self.input_embeddings(ids, step), step, self.decoder_bias())
        x = self.norm(select(x, logit_indices))
        return self.lm_logits(x * self.output_scale if self.output_scale else x)
