"""The post-norm stack of BERT and its relatives."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgellm import ops
from edgellm.bundle.manifest import Task
from edgellm.models.config import required
from edgellm.models.language_model import renames
from edgellm.models.layers.heads import Dense, MaskedHead, SequenceHead, task_of
from edgellm.models.layers.mlp import PlainMlp, activation, torch_activation
from edgellm.models.layers.weighted import Embedding, Linear, table_and_head
from edgellm.models.step import Step
from edgellm.models.text_encoder import TextEncoder
from edgellm.models.unsupported import check_divisor, unsupported

BERT_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "layers.N.attention.q": "encoder.layer.N.attention.self.query",
    "layers.N.attention.k": "encoder.layer.N.attention.self.key",
    "layers.N.attention.v": "encoder.layer.N.attention.self.value",
    "layers.N.out": "encoder.layer.N.attention.output.dense",
    "layers.N.attention_norm": "encoder.layer.N.attention.output.LayerNorm",
    "layers.N.mlp.up": "encoder.layer.N.intermediate.dense",
    "layers.N.mlp.down": "encoder.layer.N.output.dense",
    "layers.N.norm": "encoder.layer.N.output.LayerNorm",
    "sequence_head.dense": "pooler.dense",
    "sequence_head.out": "classifier",
    "token_head": "classifier",
    "answer_head": "qa_outputs",
    "masked_head.dense": "cls.predictions.transform.dense",
    "masked_head.norm": "cls.predictions.transform.LayerNorm",
    "lm_head": "cls.predictions.decoder",
    "masked_head.bias": "cls.predictions.decoder.bias",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
# For families whose classification head has a dense layer in place of BERT's pooler.
HEAD_NAMES = {"sequence_head.dense": "classifier.dense", "sequence_head.out": "classifier.out_proj"}
# The first checkpoints kept TensorFlow's names.
OLD_NORMS = ((r"LayerNorm\.weight$", "LayerNorm.gamma"), (r"LayerNorm\.bias$", "LayerNorm.beta"))


@dataclass(frozen=True)
class Sizes:
    """What the families' configs spell in different ways."""

    hidden: int
    layers: int
    heads: int
    inner: int
    activation: int
    epsilon: float
    embedding: int
    types: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Sizes":
        return cls(
            config.hidden_size,
            config.num_hidden_layers,
            config.num_attention_heads,
            config.intermediate_size,
            activation(config, "hidden_act"),
            config.layer_norm_eps,
            config.hidden_size,
            config.type_vocab_size,
        )

    def norm(self, size: int | None = None) -> nn.LayerNorm:
        return nn.LayerNorm(size or self.hidden, self.epsilon)


class EncoderAttention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        check_divisor("the count of heads", heads, hidden)
        self.qkv = Linear(hidden, dict.fromkeys("qkv", hidden), bias=True)
        self.heads = heads
        self.scale = (hidden // heads) ** -0.5

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = self.qkv.split(x)
        bias = self.relative(q, k)
        return ops.full_attention(q, k, v, step.starts, step.spans, *bias, self.heads, self.scale)

    def relative(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, ...]:
        """Each distance's bucket, and the queries' and the keys' bias for each bucket."""
        return None, None, None


class EncoderBlock(nn.Module):
    def __init__(self, sizes: Sizes, attention: nn.Module | None = None) -> None:
        super().__init__()
        self.attention = attention or EncoderAttention(sizes.hidden, sizes.heads)
        self.out = Linear(sizes.hidden, sizes.hidden, bias=True)
        self.mlp = PlainMlp(sizes.hidden, sizes.inner, sizes.activation, bias=True)
        self.attention_norm, self.norm = sizes.norm(), sizes.norm()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.attention_norm(x + self.out(self.attention(x, step)))
        return self.norm(x + self.mlp(x))


class Encoder(TextEncoder):
    """BERT's embeddings, layers and heads."""

    key_prefixes: ClassVar[tuple[str, ...]] = ("bert.", "")
    refused_options: ClassVar[tuple[str, ...]] = ("is_decoder", "add_cross_attention")
    key_renames = renames(BERT_NAMES)
    table_name = "words.weight"
    # What is left of the heads that it was pretrained with, and of older versions' buffers.
    unused_keys = r"(.*\.)?(pooler\..*|position_ids|token_type_ids)|(cls|lm_head)\..*"
    tasks: ClassVar[dict[str, Task]] = {}  # for architectures that the usual suffixes miss
    word_scale = 1.0
    # Of the classification head, if not tanh: an activation, or the option that names one.
    pooler_activation: ClassVar[int | str | None] = None
    masked_activation: int | None = None  # of the masked LM's head, if not the layers'

    def __init__(self, config: PreTrainedConfig, sizes: Sizes | None = None) -> None:
        super().__init__()
        sizes = sizes or Sizes.of(config)
        if (kind := getattr(config, "position_embedding_type", None) or "absolute") != "absolute":
            raise unsupported("position_embedding_type", kind, "absolute")
        self.context = config.max_position_embeddings
        self.task = task_of(config, self.tasks)
        self.hidden_size = self.output_size = sizes.hidden
        table = partial(Embedding, width=sizes.embedding, sensitive=True)
        self.words = table(config.vocab_size)
        self.positions: Embedding | None = table(self.context)
        self.types = table(sizes.types) if sizes.types else None
        self.embedding_norm = sizes.norm(sizes.embedding)
        self.layers = nn.ModuleList(self.block(config, sizes, i) for i in range(sizes.layers))
        self._add_head(config, sizes)

    def block(self, config: Any, sizes: Sizes, layer: int) -> EncoderBlock:
        return EncoderBlock(sizes)

    def _add_head(self, config: PreTrainedConfig, sizes: Sizes) -> None:
        if self.task == "sequence-classification":
            self.output_size = required(config.num_labels)
            named = self.pooler_activation
            activate = torch.tanh if named is None else torch_activation(config, named)
            self.sequence_head = SequenceHead(sizes.hidden, self.output_size, activate)
        elif self.task == "token-classification":
            self.output_size = required(config.num_labels)
            self.token_head = Dense(sizes.hidden, self.output_size)
        elif self.task == "question-answering":
            self.output_size = 2
            self.answer_head = Dense(sizes.hidden, 2)
        elif self.task == "fill-mask":
            self.output_size = vocab = self.vocab_size
            kind = sizes.activation if self.masked_activation is None else self.masked_activation
            self.masked_head = MaskedHead(sizes.hidden, sizes.norm(sizes.embedding), vocab, kind)
            _, self.lm_head = table_and_head(vocab, sizes.embedding, config.tie_word_embeddings)

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        return self.embedding_norm(self.summed(ids, step))

    def summed(self, ids: Tensor, step: Step) -> Tensor:
        x = self.input_embeddings(ids, step)
        x = x if self.word_scale == 1 else x * self.word_scale
        x = x + self.types(step.types) if self.types else x
        return x + self.positions(step.positions) if self.positions else x

    def head(self, x: Tensor) -> Tensor:
        if self.task == "fill-mask":
            return self.masked_head(x, (self.lm_head or self.words).weight)
        heads = (m for name, m in self.named_children() if name.endswith("_head"))
        return next(heads, nn.Identity())(x)
