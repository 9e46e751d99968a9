"""Switch Transformers: T5 with one expert for each token, and a limit on each expert's tokens."""

import torch
from torch import Tensor, nn
from transformers import SwitchTransformersConfig

from edgellm import ops
from edgellm.models.families import t5
from edgellm.models.layers.chunks import chunk_numbers, chunk_sums
from edgellm.models.layers.experts import PlainExperts
from edgellm.models.layers.mlp import PlainMlp, activation
from edgellm.models.layers.weighted import parameter
from edgellm.models.step import Step
from edgellm.models.unsupported import unsupported


class SwitchMlp(nn.Module):
    """An expert takes the first `capacity` tokens of a chunk that choose it. Others get nothing."""

    def __init__(self, config: t5.Config, activation: int) -> None:
        super().__init__()
        count, self.capacity = config.num_experts, config.expert_capacity
        self.router_weight = parameter(count, config.d_model)
        self.router_bias = parameter(count) if config.router_bias else None
        self.experts = PlainExperts(count, config.d_model, config.d_ff, activation)

    def forward(self, x: Tensor, chunks: Tensor) -> Tensor:
        probabilities = ops.linear(x, self.router_weight, self.router_bias).softmax(1)
        routing_weights, expert_ids = probabilities.topk(1)
        votes = (expert_ids == torch.arange(probabilities.shape[1], device=x.device)).long()
        rank = (votes.cumsum(0) - chunk_sums(votes, chunks)[0]).gather(1, expert_ids)
        return self.experts(x, expert_ids, routing_weights * (rank <= self.capacity))


class Block(t5.Block):
    def make_mlp(self, config: t5.Config, layer: int) -> nn.Module:
        every = config.decoder_sparse_step if self.cross else config.encoder_sparse_step
        kind = activation(config, "dense_act_fn")
        if every == 1 or (every > 0 and layer % every == 1):
            return SwitchMlp(config, kind)
        return PlainMlp(config.d_model, config.d_ff, kind)

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        if not isinstance(self.mlp, SwitchMlp):
            return self.mlp(x)
        assert step.starts is not None
        marks = (step.slots, step.lengths) if self.cross else (step.starts,)
        return self.mlp(x, chunk_numbers(*marks))


class Model(t5.Model):
    config_class = SwitchTransformersConfig
    refused_options = ("is_gated_act",)
    block = Block
    chunk_dependent = True
    key_renames = (
        *t5.Model.key_renames,
        (r"\.DenseReluDense\.", ".mlp."),
        (r"^encoder_layers\.(\d+)\.mlp\.", r"encoder.block.\1.layer.1.mlp."),
        (r"^layers\.(\d+)\.mlp\.", r"decoder.block.\1.layer.2.mlp."),
        (r"\.router_", ".router.classifier."),
        (r"\.experts\.(\d+)\.up_proj", r".experts.expert_\1.wi"),
        (r"\.experts\.(\d+)\.down_proj", r".experts.expert_\1.wo"),
    )

    def __init__(self, config: SwitchTransformersConfig) -> None:
        if config.router_dtype != "float32":
            raise unsupported("router_dtype", config.router_dtype, "float32")
        config.scale_decoder_outputs = config.tie_word_embeddings
        super().__init__(config)
