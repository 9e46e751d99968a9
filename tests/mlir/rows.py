"""Each case that goes through MLIR, with a precision and a dialect. The docs' table follows."""

LLAMA = ("llama-gqa-tied", "fp32", "linalg")
JAMBA = ("jamba", "fp32", "linalg")
BERT = ("bert", "fp32", "linalg")
PACKED = ("llama-gqa-tied", "int4", "torch")
# A module takes many seconds to compile, so the others wait for `make test-large`.
QUICK = [LLAMA, JAMBA, BERT, PACKED]
# Between them, these have each kind of layer.
VARIED = [
    *QUICK,
    *((name, "fp32", "linalg") for name in ("gemma4-e2b", "mixtral", "t5")),
    ("mamba", "fp32", "torch"),
]
_OTHER_FAMILIES = """mistral qwen2 qwen3 gemma3 gemma4-26b gpt2 granitemoe qwen3-moe dbrx mamba2
    retnet s4-low-rank distilbert roberta xlm-roberta electra dpr-question deberta deberta-2
    deberta-3 bart laguna zaya bloom gpt-neo palm glam switch"""
EVERY_ROW = [
    *VARIED,
    *((name, "fp32", "linalg") for name in _OTHER_FAMILIES.split()),
    *((name, "fp32", "torch") for name in ("mixtral", "t5")),
    ("llama-mha-odd", "int8", "linalg"),
    ("llama-gqa-tied", "fp16", "linalg"),
    ("llama-gqa-tied", "fp32+int8-kv", "linalg"),
    ("qwen3-moe", "int4", "linalg"),
    ("jamba", "int5", "linalg"),
]
