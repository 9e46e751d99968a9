"""Tiny checkpoints, and the outside references."""

import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import edgellm
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.exporters.self_check.verdict import Check
from edgellm.models.reference.runner import Reference
from edgellm.models.weights import matrices
from tests.other_references import OTHER_REFERENCES

ROOT = Path(__file__).parent.parent
CLI = "from edgellm.cli import main; main()"
WRONG_VALUES = st.sampled_from([None, -1, 0, 1, 3, 0.5, 2**31 - 1, 2**70, "", "x", [], {}, True])
BOS, EOS, END = 1, 2, 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_NOT_LEARNED = ("inv_freq", "pos_emb.emb", "calls_since_last_redraw")
_UNSCALED = ("T5", "Switch", "gpt_neo")  # whose attention has no scale


def random_model(model_type, config):
    """Default initialisation hides faults, so every tensor is random."""
    torch.manual_seed(0)
    if model_type in OTHER_REFERENCES:
        model = OTHER_REFERENCES[model_type](config).eval()
    elif model_type[0].isupper():  # the name of a class
        kind = getattr(transformers, model_type)
        model = kind(kind.config_class(**config)).eval()
        if config.get("tie_word_embeddings") is False and model_type.startswith("T5"):
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    else:
        config = AutoConfig.for_model(model_type, **json.loads(json.dumps(config)))
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith(_NOT_LEARNED):
                continue
            if name.endswith("tid2eid"):
                tensor.random_(0, config.n_routed_experts)
            elif name.endswith(("A_log", "log_A_real", "log_dt")):
                tensor.uniform_(-4, 0.5)  # memories both long and short
            elif tensor.ndim >= 2:
                tensor.normal_(0, max(min(tensor.shape[-2:]), 4) ** -0.5)
            else:
                tensor.normal_(0 if name.endswith("bias") else 1, 0.2)
            if name.endswith("balancing_biases"):  # they are added to probabilities
                tensor.normal_(0, 0.05)
            if model_type.startswith(_UNSCALED) and name.endswith((".q.weight", ".q_proj.weight")):
                tensor *= 0.3
            # Or its layers drown the stream, and quantization sends many tokens to other experts.
            if model_type == "deepseek_v4" and name.endswith("embed_tokens.weight"):
                tensor *= 24
            # Gemma 4 has no attention scale, and leaves that job to this weight.
            if model_type.startswith("gemma4") and name.endswith("k_norm.weight"):
                tensor *= len(tensor) ** -0.5
            if model_type.startswith("gemma3") and name.endswith("norm.weight"):
                tensor -= 1
    return model


def byte_fallback_tokenizer():
    """Llama 2's kind: a space is part of the next token, and unknown characters become bytes."""
    pieces = ["<unk>", "<s>", "</s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "▁b", "th", "the", "▁the"]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a"), ("▁", "b")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(pieces[:4])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def save_tokenizer(folder, template=TEMPLATE):
    PreTrainedTokenizerFast(
        tokenizer_object=byte_fallback_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    ).save_pretrained(folder)


def save_word_tokenizer(folder):
    """BERT's kind, on letters."""
    letters = "abcdefghijklmnopqrstuvwxyzABC.,?:"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    transformers.BertTokenizer(vocab=vocab, do_lower_case=False).save_pretrained(folder)


def export_int5(source, folder):
    """Only calibration chooses this bit width, so it takes the place of round-to-nearest INT4."""
    with mock.patch("edgellm.exporters.write.rtn_formats") as formats:
        formats.side_effect = lambda model, _: dict.fromkeys(matrices(model), "int5")
        edgellm.export(source, folder, "int4", "rtn")


def without_self_check():
    skipped = Check(0, 1, "nothing")
    return mock.patch("edgellm.exporters.targets.base.check_bundle", return_value=skipped)


def edit_json(path, remove=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in content.items() if k not in remove}))


def leaves(node):
    """Each place in some JSON that holds a plain value."""
    for key, child in enumerate(node) if isinstance(node, list) else node.items():
        yield from leaves(child) if isinstance(child, list | dict) else [(node, key)]


def edit_tensors(folder, edit):
    content = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    edit(content)
    save_file(content, folder / "model.safetensors", {"format": "pt"})


def token_ids(count, vocab=290):
    return np.random.default_rng(1).integers(4, vocab, size=count).tolist()


def pieces(ids, chunks):
    return [part.tolist() for part in np.split(np.array(ids), np.cumsum(chunks)[:-1])]


def other_reference(source):
    """None for a family that transformers has."""
    config = json.loads((Path(source) / "config.json").read_bytes())
    if reference := OTHER_REFERENCES.get(config.pop("model_type")):
        model = reference(config).eval()
        model.load_state_dict(load_file(Path(source) / "model.safetensors"))
        return model
    return None


@torch.no_grad()
def reference_logits(source, ids, chunks=None):
    if model := other_reference(source):
        return model.fed(torch.tensor(ids), chunks or [len(ids)]).numpy()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if model.config.model_type == "zaya":  # loading overwrites the stored bias for "no expert"
        stored = load_file(Path(source) / "model.safetensors")
        model.load_state_dict({k: v for k, v in stored.items() if "balancing" in k}, strict=False)
    for module in model.modules():  # at Reformer's -100,000, float32 rounds weights by 0.4%
        getattr(module, "self_mask_value_float32", torch.empty(0)).fill_(-60)
    kept = "past_buckets_states" if model.config.model_type == "reformer" else "cache"
    cache, logits = None, []
    for part in pieces(ids, chunks or [len(ids)]):
        output = model(torch.tensor([part]), use_cache=True, **{kept: cache})
        cache = getattr(output, kept)
        logits.append(output.logits[0])
    return torch.cat(logits).numpy()


def torch_logits(source, ids):
    source_model = read_checkpoint(locate(str(source)))
    return Reference(source_model.model, source_model.weights).logits(ids).numpy()


def on_each_kernel_set(folder):
    """A bundle on this CPU's best kernels, the portable ones and the ONNX fallbacks, in turn.

    Unlike the `kernels` fixture, it lets a test compute its reference once.
    """
    for kernels in ("1", "portable", "0"):
        print(f"EDGELLM_KERNELS={kernels}")  # shown if the test fails
        with mock.patch.dict(os.environ, EDGELLM_KERNELS=kernels):
            model = edgellm.load(folder, threads=1)
        yield kernels, model


def bundle_logits(model, ids, chunks=None):
    sequence = model.start()
    parts = pieces(ids, chunks or [len(ids)])
    return np.concatenate([sequence.feed(part, all_logits=True) for part in parts])


def state_of(sequence):
    return sequence._slots.locate(0)[0]


def token_errors(actual, expected):
    """Each token's error, as a share of the spread of its logits."""
    actual, expected = np.atleast_2d(actual), np.atleast_2d(expected)
    assert actual.shape == expected.shape
    return np.sqrt(np.square(actual - expected).mean(1)) / expected.std(1)


def error_of(actual, expected):
    return float(token_errors(actual, expected).max())


def assert_matches(actual, expected):
    assert error_of(actual, expected) < 1e-4


def run_python(code, *arguments, check=True, encoding="utf-8", **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        encoding=encoding,
    )
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def tool(name):
    """A folder that .ci/run installs."""
    folder = ROOT / "build" / "tools" / name
    needs(folder.exists(), f"{name}, which .ci/run installs")
    return folder


def needs(found, what):
    """Skips without a tool, except in CI, which must have them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def needs_gigabytes(test):
    """Such tests run one at a time, and delete what they wrote, since CI's disk is small."""
    for mark in (pytest.mark.large, pytest.mark.xdist_group("disk")):
        test = mark(test)
    return pytest.mark.usefixtures("downloads_to_scratch")(test)


def mostly_large(rows, is_quick):
    """Parameters, of which `make test` has time only for the quick ones."""
    return [
        pytest.param(*values, marks=[] if is_quick(*values) else pytest.mark.large)
        for values in ([row] if isinstance(row, str) else row for row in rows)
    ]
