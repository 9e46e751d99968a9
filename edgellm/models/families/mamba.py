"""Mamba, in transformers' format."""

from transformers import MambaConfig

from edgellm.models.layers.backbone import Backbone, convolution
from edgellm.models.layers.recurrent import MambaMixer


class Model(Backbone):
    config_class = MambaConfig

    def mixer(self, config: MambaConfig, layer: int) -> MambaMixer:
        return MambaMixer(
            layer,
            convolution(config, layer, config.intermediate_size),
            hidden=config.hidden_size,
            size=config.state_size,
            rank=int(config.time_step_rank),
            bias=config.use_bias,
        )
