"""What the ladder does not reach in the families with compressed, sparse or hashed attention."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.manifest import GRAPH
from edgellm.bundle.steps import packed_texts
from edgellm.devices.profiles import read_profile
from edgellm.exporters.capture import capture
from edgellm.exporters.onnx.graph import lowered, translated_step
from edgellm.exporters.onnx.passes.fuse import fuse
from edgellm.exporters.recipe import checked_recipe
from edgellm.exporters.targets.registry import target_for
from edgellm.models.build import build_model, parsed_config
from edgellm.quant.weights_file import plan_tensors, rtn_formats
from edgellm.runtime import engine
from tests.cases import CASES, ONLY_ON_THE_CPU, TRANSFO_XL
from tests.encoder_cases import LONGFORMER
from tests.models.published_configs import PUBLISHED
from tests.support import (
    assert_matches,
    edit_json,
    edit_tensors,
    random_model,
    reference_logits,
    token_ids,
    torch_logits,
)

IDS = token_ids(60)


def inspected(config, folder, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return edgellm.inspect(folder / "config.json", **options)


@pytest.mark.parametrize("name", PUBLISHED)
def test_inspect_gives_the_published_count(name, tmp_path):
    config, parameters = PUBLISHED[name]
    assert inspected(config, tmp_path).parameters.total == parameters


@pytest.mark.large
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_config_exports_a_graph_without_weights(name):
    """Its first four layers include every kind, and stand for the rest."""
    config = PUBLISHED[name][0]
    first = {key: value[:4] for key, value in config.items() if isinstance(value, list)}
    model = build_model(config | first | {"num_hidden_layers": 4})
    step = translated_step(capture(model, model.state_specs("float16"))[GRAPH])
    target = target_for(checked_recipe("int4", "rtn", None, None, None, read_profile("cpu")))
    plan = plan_tensors(model, rtn_formats(model, "int4"), target)
    graph = lowered(step, plan, (), lambda graph: fuse(graph, coarse=False, quantized=True))
    experts = [node for node in graph.graph if node.op_type.startswith("ExpertsPacked")]
    assert len(experts) == len(model.stack()) - (name == "laguna-xs2")
    assert ir.to_proto(graph).ByteSize() / 4 * parsed_config(config).num_hidden_layers < 20e6


def test_deepseeks_cache_really_is_compressed(bundle, tmp_path):
    sizes = [
        inspected(PUBLISHED["deepseek-v4-flash"][0], tmp_path, context=n).state_bytes.stored
        for n in (2**16, 2**17)
    ]
    assert (sizes[1] - sizes[0]) / 2**16 == 2 * (21 * (512 + 128) / 4 + 20 * 512 / 128)
    sequence = edgellm.load(bundle("deepseek-v4")).start()
    sequence.feed(token_ids(1000))
    entries = {name: tensor.shape[1] for name, tensor in sequence.snapshot().tensors.items()}
    assert (entries.pop("entries.1"), entries.pop("index.1"), entries.pop("entries.2")) == (
        250,
        250,
        100,
    )
    assert max(entries.values()) < 256 + 10


def as_published(tensors):
    """Without transformers' prefix, and with a layer for predicting further tokens."""
    changes = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_"}
    for key in list(tensors):
        published = key.replace(".attn.norm.", ".attn.kv_norm.")
        for pattern, replacement in changes.items():
            published = re.sub(pattern, replacement, published)
        tensors[published] = tensors.pop(key)
    tensors["mtp.0.norm.weight"] = torch.ones(3)


@pytest.mark.parametrize("scale_type", [torch.float8_e8m0fnu, torch.uint8, torch.float32])
def test_fp8_and_fp4_are_read_as_transformers_reads_them(scale_type, checkpoint, tmp_path):
    floats, small = (shutil.copytree(checkpoint("deepseek-v4"), tmp_path / n) for n in "ab")
    random, values = torch.Generator().manual_seed(0), {}

    def quantize(tensors):
        for key in [key for key in tensors if re.search(r"\.(w\d|wq_.|wo_.|attn\.wkv)\.w", key)]:
            rows, columns = tensors[key].shape
            if ".experts." in key:
                codes = torch.randint(256, (rows, columns // 2), generator=random).to(torch.int8)
                blocks = (rows, columns // 32)
            else:
                codes, blocks = (
                    (tensors[key] * 16).to(torch.float8_e4m3fn),
                    (rows // 16, columns // 32),
                )
            exponents = torch.randint(121, 124, blocks, generator=random, dtype=torch.uint8)
            scales = exponents.view(torch.float8_e8m0fnu)
            scales = exponents if scale_type == torch.uint8 else scales.to(scale_type)
            tensors[key], tensors[key.replace(".weight", ".scale")] = codes, scales
            values[key] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        as_published(tensors)

    edit_tensors(small, quantize)
    edit_tensors(floats, lambda tensors: tensors.update(values))
    with pytest.raises(EdgellmError, match=r"shape|no place"):
        torch_logits(small, IDS)
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]}
    edit_json(small / "config.json", quantization_config=quantization)
    assert_matches(torch_logits(small, IDS), reference_logits(floats, IDS))
    edit_json(
        small / "config.json", quantization_config=quantization | {"weight_block_size": [8, 8]}
    )
    with pytest.raises(EdgellmError, match="8 by 8 block"):
        torch_logits(small, IDS)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("zaya", "zaya_mlp_expansion", 256),
        ("zaya", "attention_bias", True),
        ("laguna", "gating", False),
        ("deepseek-v4", "n_shared_experts", 2),
        ("deepseek-v4", "quantization_config", {"quant_method": "gptq"}),
        ("transfo-xl", "pre_lnorm", True),
        ("transfo-xl", "same_length", False),
        ("reformer", "num_buckets", None),
        ("reformer", "lsh_num_chunks_after", 1),
        ("performer", "causal", False),
        ("performer", "local_attn_heads", 2),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(name, option, value):
    with pytest.raises(EdgellmError, match=option):
        build_model(CASES[name].config | {"model_type": CASES[name].model_type, option: value})


@pytest.mark.parametrize("target", [{"device": "cuda"}, {"format": "mlir"}, {"format": "optimum"}])
@pytest.mark.parametrize("name", [*ONLY_ON_THE_CPU, "longformer", "linformer"])
def test_a_target_without_its_ops_is_refused(name, target, checkpoint, tmp_path):
    with pytest.raises(EdgellmError, match="Leave out --format"):
        edgellm.export(checkpoint(name), tmp_path / "out", **target)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("transfo-xl", {"div_val": 1, "clamp_len": -1}),
        ("transfo-xl", {"cutoffs": [], "div_val": 1, "mem_len": TRANSFO_XL["clamp_len"] - 5}),
        ("bloom", {"apply_residual_connection_post_layernorm": True, "n_head": 4}),
        ("laguna", {"gating": "per-element", "attention_bias": True}),
        ("zaya", {"cca_time0": 3, "cca_time1": 3}),
        ("reformer", {"axial_pos_embds": False, "num_buckets": 4, "num_hashes": 1}),
    ],
)
def test_other_options_match_the_reference(name, changes, tmp_path):
    random_model(CASES[name].model_type, CASES[name].config | changes).save_pretrained(tmp_path)
    assert_matches(torch_logits(tmp_path, IDS), reference_logits(tmp_path, IDS))


def test_longformers_questions_are_global(tmp_path):
    reference = random_model("LongformerForQuestionAnswering", LONGFORMER)
    reference.save_pretrained(tmp_path / "source")
    model = edgellm.load(edgellm.export(tmp_path / "source", tmp_path / "out"))
    texts = [[0, *token_ids(n), 2, 2, *token_ids(90 - n), 2] for n in (11, 3)]
    step = packed_texts(texts, model.manifest.encoding.padding_id)
    actual = model.engine.encode(step | {"wanted": np.arange(len(step["ids"]))})[0]
    with torch.no_grad():
        expected = reference(torch.tensor(texts))
    expected = torch.stack([expected.start_logits, expected.end_logits], 2).flatten(0, 1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_a_reply_that_depends_on_chunking_is_the_same_beside_others(bundle):
    model, prompts = edgellm.load(bundle("reformer")), ["cd" * 40, "fgi" * 120, "cd" * 40 + "f"]

    def generate(prompt):
        reply = model.generate(prompt, max_tokens=12, min_tokens=12, temperature=0, logprobs=0)
        "".join(reply)
        return reply

    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(generate, prompts))
    for reply in replies:
        sequence = model.start()
        chunks = [reply.prompt_ids, *([token] for token in reply.ids[:-1])]
        logits = torch.tensor(np.stack([sequence.feed(ids) for ids in chunks]))
        expected = logits.log_softmax(1)[range(12), reply.ids]
        np.testing.assert_allclose([token.logprob for token in reply.tokens], expected, atol=1e-4)


def test_a_whole_chunk_that_cannot_fit_is_refused(bundle, monkeypatch):
    model = edgellm.load(bundle("reformer"))
    mates = CASES["reformer"].config
    lists = 8 * mates["num_attention_heads"] * mates["num_hashes"] * mates["lsh_attn_chunk_length"]
    assert model.manifest.scratch_per_token > 6 * lists
    monkeypatch.setattr(engine, "available_memory", lambda _: 50 * model.manifest.scratch_per_token)
    sequence = model.start()
    with pytest.raises(EdgellmError, match="60 tokens need"):
        sequence.feed(IDS)
    assert_matches(sequence.feed(IDS[:40]), model.start().feed(IDS[:40]))


def test_a_saved_models_name_is_no_option(checkpoint, tmp_path):
    config = json.loads((checkpoint("transfo-xl") / "config.json").read_text())
    assert inspected(config | {"_name_or_path": "x", "tie_word_embeddings": True}, tmp_path)
