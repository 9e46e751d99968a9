"""Running Torch with each layer fed the export's input to it, so that errors do not add up."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from edgellm.bundle.graphs import residual_name
from edgellm.models.language_model import LanguageModel
from edgellm.models.layers.seq2seq import CrossAttention, Seq2Seq

IN_ENCODER = "encoder:"  # before the names of an encoder-decoder's first graph
# Ops in which one token's rounding error can change the choice made for other tokens.
_JOINT_CHOICES = {"sort", "argmax", "top_cells.default"}


@dataclass
class Choices:
    """A layer's discrete choices, where a tiny change of input can change its output a lot."""

    top_k: list[tuple[Tensor, int]] = field(default_factory=list)  # [tokens, experts], and k
    joint: bool = False


@dataclass(frozen=True)
class Part:
    """What Torch gives for a layer, the embedding or the head."""

    label: str
    name: str  # of its output in the graph
    output: Tensor
    input: Tensor | None  # a layer's
    choices: Choices


def run_forced(
    model: LanguageModel, exported: Mapping[str, Tensor], run: Callable[[], Tensor]
) -> list[Part]:
    """`run` calls the model and returns the head's output. The parts are in the order they ran."""
    recorder = _Recorder(exported)
    with ExitStack() as hooks:
        hooks.enter_context(model.tapped(partial(recorder.tap, "", "")))
        if isinstance(model, Seq2Seq):
            tap = partial(recorder.tap, "encoder ", IN_ENCODER)
            hooks.enter_context(model.tapped(tap, model.encoder_layers))
            for cross in (m for m in model.modules() if isinstance(m, CrossAttention)):
                hook = partial(recorder.source, IN_ENCODER + cross.name)
                hooks.enter_context(cross.kv.register_forward_hook(hook))
        with recorder:
            recorder.swap("the head", "logits", run(), None)
    return recorder.parts


class _Recorder(TorchFunctionMode):
    def __init__(self, exported: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._exported = exported
        self._choices = Choices()
        self._last: Tensor | None = None
        self.parts: list[Part] = []

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.__name__ == "topk":
            self._choices.top_k.append(args[:2])
        self._choices.joint |= op.__name__ in _JOINT_CHOICES
        return op(*args, **(kwargs or {}))

    def tap(self, stack: str, prefix: str, x: Tensor, layers: int) -> Tensor:
        label = f"{stack}layer {layers - 1}" if layers else f"the {stack}embedding"
        return self.swap(label, prefix + residual_name(layers), x, self._last if layers else None)

    def source(self, name: str, _module: nn.Module, _inputs: object, x: Tensor) -> Tensor:
        return self.swap("the encoder's output", name, x, None)

    def swap(self, label: str, name: str, x: Tensor, given: Tensor | None) -> Tensor:
        self.parts.append(Part(label, name, x, given, self._choices))
        actual = self._exported.get(name, x)
        self._last = actual if actual.shape == x.shape else x
        self._choices = Choices()
        return self._last
