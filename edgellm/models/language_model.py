"""What a family provides."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgellm import ops
from edgellm.bundle.manifest import GRAPH, Task
from edgellm.bundle.state import KvDtype, StateSpec
from edgellm.models.config import FamilyConfig
from edgellm.models.graphs import Graph, Input, Tensors, state_inputs, step_inputs
from edgellm.models.layers.attention import KvCache
from edgellm.models.layers.recurrent import RecurrentCache
from edgellm.models.layers.rope import Rope
from edgellm.models.layers.sparse import CacheTensor
from edgellm.models.step import Step, select

STEP_TOKENS = 256  # the most in a decoder's step, unless its chunks must stay whole


def renames(names: dict[str, str]) -> tuple[tuple[str, str], ...]:
    """`key_renames` for these prefixes of our tensor names. N stands for a layer's number."""
    ours = ("^" + re.escape(name).replace(r"\.N\.", r"\.(\d+)\.") + r"(?=\.|$)" for name in names)
    theirs = (name.replace(".N.", r".\1.") for name in names.values())
    return tuple(zip(ours, theirs, strict=True))


def run_layers(layers: nn.ModuleList, x: Tensor, *arguments: object) -> Tensor:
    for layer in layers:
        x = layer(x, *arguments)
    return x


class LanguageModel(nn.Module):
    """Its modules take the checkpoint's names, and it is built on the meta device."""

    config_class: ClassVar[type[PreTrainedConfig] | type[FamilyConfig]]
    # Checkpoints put one of these before the names of our modules.
    key_prefixes: ClassVar[tuple[str, ...]] = ("model.", "")
    # Substitutions that lead, one after another, from our names to those that checkpoints use.
    key_renames: tuple[tuple[str, str], ...] = ()
    # Tensors that some checkpoints carry and that the model never reads, as a regular expression.
    unused_keys: str = r".*\.rotary_emb\.inv_freq"
    # Integer tensors, likewise, and whether checkpoints may be in FP8 and FP4.
    integer_keys: ClassVar[str] = ""
    reads_fp8: ClassVar[bool] = False
    # The parts of a multimodal checkpoint that we leave out, each with a pattern for its tensors.
    towers: ClassVar[tuple[tuple[str, str], ...]] = ()
    # Options that we do not implement. A config that turns one on is refused.
    refused_options: ClassVar[tuple[str, ...]] = ()
    # Values of otherwise refused options that change nothing for this family's text.
    harmless_options: ClassVar[tuple[tuple[str, object], ...]] = ()
    # What `per_layer_config` may set.
    per_layer_options: ClassVar[tuple[str, ...]] = ()
    table_name: ClassVar[str] = "embed_tokens.weight"
    head_name: ClassVar[str] = "lm_head.weight"

    task: Task = "text-generation"
    # Whether a token's result depends on how its input is chunked. A chunk then takes one step.
    chunk_dependent: bool = False
    context: int
    norm: nn.Module  # before the LM head, if the family keeps the default `forward`

    @classmethod
    def prepared(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """config.json as the config class is to read it."""
        return settings

    @classmethod
    def untied(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """config.json for a checkpoint whose head turns out to differ from its table."""
        return settings | {"tie_word_embeddings": False}

    def forward(self, ids: Tensor, step: Step, logit_indices: Tensor) -> Tensor:
        """The logits of the tokens at `logit_indices`, a row for each."""
        x = run_layers(self.stack(), self.input_embeddings(ids, step), step)
        return self.lm_logits(self.norm(select(x, logit_indices)))

    def input_embeddings(self, ids: Tensor, step: Step) -> Tensor:
        """The step's embeddings mean what `inputs_embeds` means in transformers."""
        return self.lookup(ids) if step.embeddings is None else step.embeddings

    def lookup(self, ids: Tensor) -> Tensor:
        return self.get_submodule(self.table_name.removesuffix(".weight"))(ids)

    def lm_logits(self, x: Tensor) -> Tensor:
        """Applies the LM head, or the embedding table if they are tied."""
        head = getattr(self, self.head_name.removesuffix(".weight"))
        return head(x) if head else ops.linear(x, attrgetter(self.table_name)(self), None)

    @property
    def vocab_size(self) -> int:
        return len(attrgetter(self.table_name)(self))

    @property
    def step_tokens(self) -> int:
        """The most tokens in one run of the graph."""
        whole = self.chunk_dependent or self.task not in {"text-generation", "text2text"}
        return self.context if whole else STEP_TOKENS

    @property
    def reusable_state(self) -> bool:
        """Whether a prefix's state is the same whatever follows it, and so may be cached."""
        # Dynamic RoPE rotates keys by the length that the sequence has at the end of their chunk.
        dynamic = any(isinstance(m, Rope) and m.kind == "dynamic" for m in self.modules())
        return not (self.chunk_dependent or dynamic)

    def inputs(self, state: Sequence[StateSpec]) -> dict[str, Input]:
        """The inputs of the main graph."""
        return step_inputs("ids", "slots", "positions", "lengths", "wanted") | state_inputs(state)

    def graphs(self, state: Sequence[StateSpec]) -> dict[str, Graph]:
        """What is exported, by the name of its file. A decoder is one graph, for one step."""
        inputs = self.inputs(state)

        def run(given: Tensors) -> list[Tensor]:
            step = Step.of(given, {n: given[n] for n, x in inputs.items() if x.kind != "step"})
            logits = self(given["ids"], step, given["wanted"])
            return [logits, *(step.state[spec.name] for spec in state)]

        outputs = ["logits", *(f"{spec.name}.next" for spec in state)]
        return {GRAPH: Graph(inputs, outputs, run, self.stack())}

    def stack(self) -> nn.ModuleList:
        """`layers`, or else the longest list. A layer takes the residual first, and returns it."""
        lists = {n: m for n, m in self.named_modules() if isinstance(m, nn.ModuleList)}
        return lists["layers"] if "layers" in lists else max(lists.values(), key=len)

    @contextmanager
    def tapped(
        self, tap: Callable[[Tensor, int], Tensor], layers: nn.ModuleList | None = None
    ) -> Iterator[None]:
        """Pass the residual stream through `tap`, with the count of the layers before it."""
        layers = layers or self.stack()

        def after(count: int, _layer: nn.Module, _inputs: object, x: Tensor) -> Tensor:
            return tap(x, count)

        with ExitStack() as hooks:
            first = layers[0].register_forward_pre_hook(lambda _, xs: (tap(xs[0], 0), *xs[1:]))
            hooks.enter_context(first)
            for count, layer in enumerate(layers, 1):
                hooks.enter_context(layer.register_forward_hook(partial(after, count)))
            yield

    def state_specs(self, dtype: KvDtype) -> tuple[StateSpec, ...]:
        kinds = (KvCache, CacheTensor, RecurrentCache)
        return tuple(s for m in self.modules() if isinstance(m, kinds) for s in m.specs(dtype))
