"""DistilBERT: no token types, and other names."""

from transformers import DistilBertConfig

from edgellm import ops
from edgellm.models.language_model import renames
from edgellm.models.layers.encoder import BERT_NAMES, Encoder, Sizes
from edgellm.models.layers.mlp import activation

_NAMES = {
    "layers.N.attention.q": "transformer.layer.N.attention.q_lin",
    "layers.N.attention.k": "transformer.layer.N.attention.k_lin",
    "layers.N.attention.v": "transformer.layer.N.attention.v_lin",
    "layers.N.out": "transformer.layer.N.attention.out_lin",
    "layers.N.attention_norm": "transformer.layer.N.sa_layer_norm",
    "layers.N.mlp.up": "transformer.layer.N.ffn.lin1",
    "layers.N.mlp.down": "transformer.layer.N.ffn.lin2",
    "layers.N.norm": "transformer.layer.N.output_layer_norm",
    "sequence_head.dense": "pre_classifier",
    "masked_head.dense": "vocab_transform",
    "masked_head.norm": "vocab_layer_norm",
    "masked_head.bias": "vocab_projector.bias",
    "lm_head": "vocab_projector",
}


class Model(Encoder):
    config_class = DistilBertConfig
    key_prefixes = ("distilbert.", "")
    key_renames = renames(BERT_NAMES | _NAMES)
    unused_keys = rf"{Encoder.unused_keys}|vocab_.*"
    pooler_activation = ops.RELU

    def __init__(self, config: DistilBertConfig) -> None:
        # Sinusoidal positions are saved in the same table as learned ones.
        sizes = Sizes(
            hidden=config.dim,
            layers=config.n_layers,
            heads=config.n_heads,
            inner=config.hidden_dim,
            activation=activation(config, "activation"),
            epsilon=1e-12,
            embedding=config.dim,
            types=0,
        )
        super().__init__(config, sizes)
