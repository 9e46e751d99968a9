"""An encoder's heads. They are small, so their weights are never quantized."""

from torch import Tensor, nn
from transformers import PreTrainedConfig

from edgellm import ops
from edgellm.bundle.manifest import Task
from edgellm.models.layers.mlp import Activation
from edgellm.models.layers.weighted import parameter
from edgellm.models.unsupported import unsupported

_TASKS: dict[str, Task] = {
    "ForSequenceClassification": "sequence-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForPreTraining": "fill-mask",
    "Model": "embedding",
}


def task_of(config: PreTrainedConfig, special: dict[str, Task]) -> Task:
    architecture = (config.architectures or ["Model"])[0]
    tasks = _TASKS | special
    for suffix, task in tasks.items():
        if architecture.endswith(suffix) and not architecture.endswith("LMHeadModel"):
            return task
    raise unsupported("architectures", architecture, f"names that end in {', '.join(tasks)}")


class Dense(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(outputs, inputs), parameter(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class SequenceHead(nn.Module):
    def __init__(self, hidden: int, labels: int, activate: Activation) -> None:
        super().__init__()
        self.dense, self.out = Dense(hidden, hidden), Dense(hidden, labels)
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        return self.out(self.activate(self.dense(x)))


class MaskedHead(nn.Module):
    def __init__(self, hidden: int, norm: nn.LayerNorm, vocab: int, activation: int) -> None:
        super().__init__()
        self.dense, self.norm = Dense(hidden, norm.normalized_shape[0]), norm
        self.bias, self.activation = parameter(vocab), activation

    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        x = self.norm(ops.activation(self.dense(x), self.activation))
        return ops.linear(x, table, self.bias)
