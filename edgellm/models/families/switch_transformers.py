"""Switch Transformers: T5 with one expert for each token, and a limit on each expert's tokens."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import SwitchTransformersConfig

from edgellm import ops
from edgellm.models.families import t5
from edgellm.models.layers.experts import PlainExperts
from edgellm.models.layers.feeds import feed_numbers, feed_sums
from edgellm.models.layers.mlp import PlainMlp, kernel_activation
from edgellm.models.layers.weighted import parameter
from edgellm.models.step import Step
from edgellm.models.unsupported import refuse_options, unsupported


class SwitchMlp(nn.Module):
    """An expert takes the first `capacity` tokens of a feed that choose it. Others get nothing."""

    def __init__(self, config: Any, activation: int) -> None:
        super().__init__()
        count, self.capacity = config.num_experts, config.expert_capacity
        self.router_weight = parameter(count, config.d_model)
        self.router_bias = parameter(count) if config.router_bias else None
        self.experts = PlainExperts(count, config.d_model, config.d_ff, activation)

    def forward(self, x: Tensor, feeds: Tensor) -> Tensor:
        chances = ops.linear(x, self.router_weight, self.router_bias).softmax(1)
        share, chosen = chances.topk(1)
        votes = (chosen == torch.arange(chances.shape[1], device=x.device)).long()
        turn = (votes.cumsum(0) - feed_sums(votes, feeds)[0]).gather(1, chosen)
        return self.experts(x, chosen, share * (turn <= self.capacity))


class Block(t5.Block):
    def make_mlp(self, config: Any, layer: int) -> nn.Module:
        every = config.decoder_sparse_step if self.cross else config.encoder_sparse_step
        activation = kernel_activation("dense_act_fn", config.dense_act_fn)
        if every == 1 or (every > 0 and layer % every == 1):
            return SwitchMlp(config, activation)
        return PlainMlp(config.d_model, config.d_ff, activation)

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        if not isinstance(self.mlp, SwitchMlp):
            return self.mlp(x)
        assert step.starts is not None
        marks = (step.slots, step.lengths) if self.cross else (step.starts,)
        return self.mlp(x, feed_numbers(*marks))


class Model(t5.Model):
    config_class = SwitchTransformersConfig
    block, whole_feeds = Block, True
    key_renames = (
        *t5.Model.key_renames,
        (r"\.DenseReluDense\.", ".mlp."),
        (r"^encoder_layers\.(\d+)\.mlp\.", r"encoder.block.\1.layer.1.mlp."),
        (r"^layers\.(\d+)\.mlp\.", r"decoder.block.\1.layer.2.mlp."),
        (r"\.router_", ".router.classifier."),
        (r"\.experts\.(\d+)\.up_proj", r".experts.expert_\1.wi"),
        (r"\.experts\.(\d+)\.down_proj", r".experts.expert_\1.wo"),
    )

    def __init__(self, config: Any) -> None:
        refuse_options(config, "is_gated_act")
        if config.router_dtype != "float32":
            raise unsupported("router_dtype", config.router_dtype, "float32")
        config.scale_decoder_outputs = config.tie_word_embeddings
        super().__init__(config)
