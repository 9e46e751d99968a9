"""The encoders and encoder-decoders that climb the ladder."""

from dataclasses import dataclass

import transformers

from tests.cases import CASES, VOCAB

BERT = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 200,
}
DISTILBERT = {"vocab_size": VOCAB, "dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}
RELATIVE = BERT | {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 64,
}
DEBERTA_3 = RELATIVE | {
    "position_buckets": 16,
    "share_att_key": True,
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
ELECTRA = BERT | {"embedding_size": 24}
LABELS = {"id2label": {0: "O", 1: "B-PLACE", 2: "I-PLACE"}}
T5 = {"vocab_size": VOCAB, "d_model": 64, "d_kv": 12, "d_ff": 96, "num_layers": 2, "num_heads": 4}
T5 |= {"relative_attention_max_distance": 40, "decoder_start_token_id": 0}
BART = {"vocab_size": VOCAB, "d_model": 64, "max_position_embeddings": 300}
BART |= {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 72}
BART |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 96}
LONGFORMER = BERT | {"attention_window": [8, 40]}
BIGBIRD = BERT | {"block_size": 8, "num_random_blocks": 2}
LINFORMER = {"num_tokens": VOCAB, "dim": 64, "seq_len": 200, "depth": 2, "k": 12, "heads": 4}
SWITCH = T5 | {
    "num_decoder_layers": 2,
    "num_experts": 4,
    "expert_capacity": 20,
    "router_bias": True,
}
SWITCH |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 2}


@dataclass(frozen=True)
class Case:
    architecture: str  # a class of transformers, or the `model_type` of a family that it lacks
    config: dict
    quantized: bool = False  # whether its INT8, INT4 and GPU bundles are tested too
    exported: bool = True  # false where only a head's names differ from another row's


def heads(family, config, *suffixes):
    return {
        f"{family.lower()}-{suffix[3:].lower()}": Case(family + suffix, config, exported=False)
        for suffix in suffixes
    }


SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
ANSWER, MASKED = "ForQuestionAnswering", "ForMaskedLM"
ENCODERS = {
    "bert": Case("BertModel", BERT, quantized=True),
    "bert-sequence": Case(f"Bert{SEQUENCE}", BERT | LABELS),
    "bert-reranker": Case(f"Bert{SEQUENCE}", BERT | {"num_labels": 1, "hidden_act": "relu"}),
    "bert-token": Case(f"Bert{TOKEN}", BERT | LABELS | {"hidden_size": 72}),
    "bert-answer": Case(f"Bert{ANSWER}", BERT),
    "bert-masked": Case(f"Bert{MASKED}", BERT, quantized=True),
    "bert-untied": Case(f"Bert{MASKED}", BERT | {"tie_word_embeddings": False}, exported=False),
    "distilbert": Case(f"DistilBert{SEQUENCE}", DISTILBERT, quantized=True),
    **heads("DistilBert", DISTILBERT, TOKEN, ANSWER, MASKED),
    "roberta": Case(f"Roberta{MASKED}", BERT | {"type_vocab_size": 1}, quantized=True),
    **heads("Roberta", BERT, SEQUENCE, TOKEN, ANSWER),
    "xlm-roberta": Case(f"XLMRoberta{SEQUENCE}", BERT, quantized=True),
    "electra": Case(f"Electra{MASKED}", ELECTRA, quantized=True),
    **heads("Electra", ELECTRA, SEQUENCE, TOKEN, ANSWER),
    "dpr-question": Case("DPRQuestionEncoder", BERT | {"projection_dim": 20}, quantized=True),
    "dpr-passage": Case("DPRContextEncoder", BERT, exported=False),
    "deberta": Case(
        f"Deberta{SEQUENCE}", RELATIVE | {"max_relative_positions": 20}, quantized=True
    ),
    **heads("Deberta", RELATIVE | {"type_vocab_size": 2}, TOKEN, ANSWER, MASKED),
    "deberta-2": Case(
        f"DebertaV2{TOKEN}",
        DEBERTA_3
        | {"share_att_key": False, "conv_kernel_size": 3, "conv_groups": 2, "conv_act": "gelu"}
        | {"embedding_size": 40, "position_biased_input": True},
    ),
    "deberta-3": Case(f"DebertaV2{SEQUENCE}", DEBERTA_3, quantized=True),
    **heads("DebertaV2", DEBERTA_3 | {"pos_att_type": ["c2p"], "legacy": False}, ANSWER, MASKED),
    "longformer": Case(f"Longformer{SEQUENCE}", LONGFORMER, quantized=True),
    **heads("Longformer", LONGFORMER, MASKED),
    "bigbird": Case(f"BigBird{SEQUENCE}", BIGBIRD | {"rescale_embeddings": True}, quantized=True),
    **heads("BigBird", BIGBIRD, MASKED, TOKEN),
    "linformer": Case("linformer", LINFORMER, quantized=True),
    "linformer-shared": Case(
        "linformer", LINFORMER | {"one_kv_head": True, "share_kv": True}, exported=False
    ),
}
SEQ2SEQ = {
    "switch": Case("SwitchTransformersForConditionalGeneration", SWITCH, quantized=True),
    "t5": Case("T5ForConditionalGeneration", T5, quantized=True),
    "flan-t5": Case(
        "T5ForConditionalGeneration",
        T5
        | {
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "num_decoder_layers": 3,
        },
    ),
    "bart": Case("BartForConditionalGeneration", BART | {"scale_embedding": True}, quantized=True),
}
WITH_ENCODERS = ENCODERS | SEQ2SEQ


def model_type(name):
    if name in CASES:
        return CASES[name].model_type.removesuffix("_text")
    architecture = WITH_ENCODERS[name].architecture
    if architecture.islower():
        return architecture
    return getattr(transformers, architecture).config_class.model_type
