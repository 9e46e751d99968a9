"""The post-norm stack of BERT and its relatives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from edgellm import ops
from edgellm.bundle.manifest import Task
from edgellm.models.layers.heads import Dense, MaskedHead, task_of
from edgellm.models.layers.mlp import PlainMlp, kernel_activation
from edgellm.models.layers.weighted import Embedding, Linear
from edgellm.models.step import Step
from edgellm.models.text_encoder import TextEncoder
from edgellm.models.unsupported import refuse_options, unsupported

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
    def of(cls, config: Any) -> "Sizes":
        return cls(
            config.hidden_size,
            config.num_hidden_layers,
            config.num_attention_heads,
            config.intermediate_size,
            kernel_activation("hidden_act", config.hidden_act),
            config.layer_norm_eps,
            config.hidden_size,
            config.type_vocab_size,
        )

    def norm(self, size: int | None = None) -> nn.LayerNorm:
        return nn.LayerNorm(size or self.hidden, self.epsilon)


class EncoderAttention(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        if hidden % heads:
            raise unsupported("the count of heads", heads, f"divisors of {hidden}")
        self.qkv = Linear(hidden, dict.fromkeys("qkv", hidden), bias=True)
        self.heads, self.scale = heads, (hidden // heads) ** -0.5

    def forward(self, x: Tensor, step: Step) -> Tensor:
        q, k, v = ops.split(self.qkv(x), self.qkv.parts.values())
        return ops.full_attention(
            q, k, v, step.starts, step.spans, *self.relative(q, k), self.heads, self.scale
        )

    def relative(self, q: Tensor, k: Tensor) -> tuple[Tensor | None, ...]:
        """Buckets, and the gains of the queries and of the keys."""
        return None, None, None


class EncoderBlock(nn.Module):
    def __init__(self, sizes: Sizes, attention: nn.Module) -> None:
        super().__init__()
        self.attention, self.out = attention, Linear(sizes.hidden, sizes.hidden, bias=True)
        self.mlp = PlainMlp(sizes.hidden, sizes.inner, sizes.activation, bias=True)
        self.attention_norm, self.norm = sizes.norm(), sizes.norm()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.attention_norm(x + self.out(self.attention(x, step)))
        return self.norm(x + self.mlp(x))


class Encoder(TextEncoder):
    """BERT's embeddings, layers and heads."""

    table_name = "words.weight"
    # What is left of the heads that it was pretrained with, and of older versions' buffers.
    unused_keys = r"(.*\.)?(pooler\..*|position_ids|token_type_ids)|(cls|lm_head)\..*"
    tasks: ClassVar[dict[str, Task]] = {}  # for architectures that the usual suffixes miss
    word_scale = 1.0

    def __init__(
        self, config: Any, sizes: Sizes, block: Callable[[int], nn.Module] | None = None
    ) -> None:
        super().__init__()
        refuse_options(config, "is_decoder", "add_cross_attention")
        if (kind := getattr(config, "position_embedding_type", None) or "absolute") != "absolute":
            raise unsupported("position_embedding_type", kind, "absolute")
        self.vocab_size, self.context = config.vocab_size, config.max_position_embeddings
        self.task, self.hidden_size = task_of(config, self.tasks), sizes.hidden
        self.words = Embedding(self.vocab_size, sizes.embedding, sensitive=True)
        self.positions: Embedding | None = Embedding(self.context, sizes.embedding, sensitive=True)
        self.types = (
            Embedding(sizes.types, sizes.embedding, sensitive=True) if sizes.types else None
        )
        self.embedding_norm = sizes.norm(sizes.embedding)

        def plain(_: int) -> nn.Module:
            return EncoderBlock(sizes, EncoderAttention(sizes.hidden, sizes.heads))

        self.layers = nn.ModuleList(map(block or plain, range(sizes.layers)))
        self.output_size = sizes.hidden
        self._add_head(config, sizes)

    def _add_head(self, config: Any, sizes: Sizes) -> None:
        if self.task == "sequence-classification":
            self.output_size = config.num_labels
            self.sequence_head = self.make_sequence_head(config, sizes)
        elif self.task == "token-classification":
            self.output_size = config.num_labels
            self.token_head = Dense(sizes.hidden, self.output_size)
        elif self.task == "question-answering":
            self.output_size = 2
            self.answer_head = Dense(sizes.hidden, 2)
        elif self.task == "fill-mask":
            self.output_size, tied = self.vocab_size, config.tie_word_embeddings
            self.masked_head = MaskedHead(
                sizes.hidden, sizes.norm(sizes.embedding), self.vocab_size, self.masked_gate(sizes)
            )
            self.lm_head = (
                None if tied else Linear(sizes.embedding, self.vocab_size, sensitive=True)
            )

    def make_sequence_head(self, config: Any, sizes: Sizes) -> nn.Module:
        raise NotImplementedError

    def masked_gate(self, sizes: Sizes) -> int:
        return sizes.activation

    def embed(self, ids: Tensor, step: Step) -> Tensor:
        return self.embedding_norm(self.summed(ids, step))

    def summed(self, ids: Tensor, step: Step) -> Tensor:
        x = self.words(ids) if self.word_scale == 1 else self.words(ids) * self.word_scale
        x = x + self.types(step.types) if self.types else x
        return x + self.positions(step.positions) if self.positions else x

    def head(self, x: Tensor) -> Tensor:
        if self.task == "fill-mask":
            return self.masked_head(x, (self.lm_head or self.words).weight)
        heads = (m for name, m in self.named_children() if name.endswith("_head"))
        return next(heads, nn.Identity())(x)
