"""Checkpoints as they are really saved, and ones that must be refused."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from edgellm import EdgellmError
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.models.weights import tensors
from tests.cases import GPT2, LLAMA3_ROPE, SMALL
from tests.support import (
    assert_matches,
    edit_json,
    edit_tensors,
    random_model,
    reference_logits,
    token_ids,
    torch_logits,
)

IDS = token_ids(12)
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read(folder):
    return read_checkpoint(locate(str(folder)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "40KB"])
def test_safetensors_whole_and_sharded(dtype, shard_size, tmp_path):
    random_model("qwen2", SMALL).to(dtype).save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "40KB")
    assert_matches(torch_logits(tmp_path, IDS), reference_logits(tmp_path, IDS))


@pytest.mark.parametrize("form", ["whole", "sharded", "before Torch 1.6"])
def test_pytorch_model_bin(form, tmp_path):
    model = random_model("gpt2", GPT2).half()
    model.save_pretrained(tmp_path)
    expected = reference_logits(tmp_path, IDS)
    (tmp_path / "model.safetensors").unlink()
    content = model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool)}
    if form == "sharded":
        places = {key: f"part-{index % 2}.bin" for index, key in enumerate(content)}
        for name in set(places.values()):
            torch.save({k: v for k, v in content.items() if places[k] == name}, tmp_path / name)
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    else:
        torch.save(
            content, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "whole"
        )
    assert_matches(torch_logits(tmp_path, IDS), expected)


def test_code_in_a_pickle_is_not_run(own_checkpoint, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (own_checkpoint / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, own_checkpoint / "pytorch_model.bin")
    with pytest.raises(EdgellmError, match="more than tensors"):
        read(own_checkpoint)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("edit", "tables"),
    [
        (lambda t: None, 1),
        (lambda t: t.update({HEAD: t[TABLE].clone()}), 1),
        (lambda t: t.update({HEAD: t.pop(TABLE)}), 1),
        (lambda t: t.update({HEAD: t[TABLE].flip(0)}), 2),
    ],
    ids=["table only", "equal head", "head only", "another head"],
)
def test_a_tied_config_follows_its_tensors(edit, tables, own_checkpoint):
    edit_tensors(own_checkpoint, edit)
    shapes = [tuple(t.shape) for t in tensors(read(own_checkpoint).model).values()]
    assert shapes.count((300, 64)) == tables
    assert_matches(torch_logits(own_checkpoint, IDS), reference_logits(own_checkpoint, IDS))


def test_a_value_head_left_from_ppo_is_passed_over(own_checkpoint, caplog):
    value_head = {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    edit_tensors(own_checkpoint, lambda t: t.update(value_head))
    assert_matches(torch_logits(own_checkpoint, IDS), reference_logits(own_checkpoint, IDS))
    assert "v_head.summary.bias, v_head.summary.weight" in caplog.text


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"num_hidden_layers": 1}, "no place for model.layers.1"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_mine.Mine"}}, "auto_map"),
    ],
)
def test_what_transformers_passes_over_gets_a_notice(changes, said, own_checkpoint, caplog):
    edit_json(own_checkpoint / "config.json", **changes)
    assert_matches(torch_logits(own_checkpoint, IDS), reference_logits(own_checkpoint, IDS))
    assert said in caplog.text


def test_a_plain_checkpoint_gets_no_notice(checkpoint, caplog):
    for name in ("llama-gqa-tied", "gpt2", "mixtral", "bert-masked", "bart"):
        read(checkpoint(name))
    assert not [record for record in caplog.records if record.name == "edgellm"]


@pytest.mark.parametrize(
    ("name", "key"), [("llama-gqa-tied", "norm.weight"), ("retnet", "v_head.summary.bias")]
)
def test_a_tensor_that_the_reference_would_not_pass_over(name, key, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(name), tmp_path / "copy")
    edit_tensors(folder, lambda t: t.update({key: torch.ones(64)}))
    with pytest.raises(EdgellmError, match=f"has {key}, for which"):
        read(folder)


def test_a_classifier_on_a_decoder_is_not_taken_for_a_language_model(checkpoint, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    kind.from_pretrained(checkpoint("llama-gqa-tied")).save_pretrained(tmp_path)
    with pytest.raises(EdgellmError, match="LlamaForSequenceClassification"):
        read(tmp_path)


def halved(folder):
    return {key: tensor / 2 for key, tensor in load_file(folder / "model.safetensors").items()}


def write_index(path, places):
    path.write_text(json.dumps({"metadata": {}, "weight_map": places}))


def stale_shards(folder):
    name, content = "model-00001-of-00001.safetensors", halved(folder)
    save_file(content, folder / name)
    write_index(folder / "model.safetensors.index.json", dict.fromkeys(content, name))
    return f"ignoring {name}"


def stale_bin(folder):
    torch.save(halved(folder), folder / "pytorch_model.bin")
    return "ignoring pytorch_model.bin"


def named_file(folder):
    save_file(halved(folder), folder / "averaged.safetensors")
    edit_json(folder / "config.json", transformers_weights="averaged.safetensors")
    return "ignoring model.safetensors"


def named_index_with_a_subfolder(folder):
    (folder / "parts").mkdir()
    save_file(halved(folder), folder / "parts/all.safetensors")
    write_index(folder / "new.safetensors.index.json", {TABLE: "parts/all.safetensors"})
    edit_json(folder / "config.json", transformers_weights="new.safetensors.index.json")
    return "come from"


def tensor_in_two_shards(folder):
    content = halved(folder)
    save_file({TABLE: content[TABLE]}, folder / "b.safetensors")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    places = dict.fromkeys(content, "a.safetensors") | {"absent": "b.safetensors"}
    write_index(folder / "model.safetensors.index.json", places)
    return "in both a.safetensors and b.safetensors"


def config_for_each_version(folder):
    names = ["config.4.0.0.json", "config.99.0.0.json"]
    for name, epsilon in zip(names, (0.5, 9.0), strict=True):
        edit_json(shutil.copy(folder / "config.json", folder / name), rms_norm_eps=epsilon)
    edit_json(folder / "config.json", configuration_files=names)
    return "config.4.0.0.json is read"


@pytest.mark.parametrize(
    "arrange",
    [
        stale_shards,
        stale_bin,
        named_file,
        named_index_with_a_subfolder,
        tensor_in_two_shards,
        config_for_each_version,
    ],
)
def test_a_folder_that_could_mean_two_models(arrange, own_checkpoint, caplog):
    said = arrange(own_checkpoint)
    assert_matches(torch_logits(own_checkpoint, IDS), reference_logits(own_checkpoint, IDS))
    assert said in caplog.text


def test_tensorflows_names_for_norms_in_any_encoder(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("roberta"), tmp_path / "copy")
    old = "roberta.embeddings.LayerNorm"
    edit_tensors(folder, lambda t: t.update({f"{old}.gamma": t.pop(f"{old}.weight")}))
    stored = load_file(folder / "model.safetensors")[f"{old}.gamma"]
    assert torch.equal(read(folder).weights.rows("embedding_norm.weight", 0, len(stored)), stored)


def test_an_encoder_decoders_table_under_its_other_names(checkpoint, tmp_path):
    folder, other = (
        shutil.copytree(checkpoint("t5"), tmp_path / "copy"),
        "encoder.embed_tokens.weight",
    )
    table = load_file(folder / "model.safetensors")["shared.weight"].clone()
    edit_tensors(folder, lambda t: t.update({other: t.pop("shared.weight")}))
    assert torch.equal(read(folder).weights.rows("shared.weight", 0, len(table)), table)
    edit_tensors(folder, lambda t: t.update({"shared.weight": table / 2}))
    with pytest.raises(EdgellmError, match=f"{other} differs"):
        read(folder)


@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_the_older_spelling_of_rope_scaling(type_key, tmp_path):
    parameters = LLAMA3_ROPE | {"rope_theta": 500.0}
    random_model("llama", SMALL | {"rope_parameters": parameters}).save_pretrained(tmp_path)
    ids = token_ids(200)
    expected = reference_logits(tmp_path, ids)
    scaling = {type_key if key == "rope_type" else key: v for key, v in LLAMA3_ROPE.items()}
    edit_json(tmp_path / "config.json", ["rope_parameters"], rope_scaling=scaling, rope_theta=500.0)
    assert_matches(torch_logits(tmp_path, ids), expected)


def test_json_saved_on_windows(own_checkpoint):
    clean = read(own_checkpoint)
    for path in [*own_checkpoint.glob("*.json"), own_checkpoint / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    saved = read(own_checkpoint)
    assert (saved.config, saved.text) == (clean.config, clean.text)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "falcon"}, "model_type to 'falcon'.*llama"),
        ({"model_type": None}, "model_type"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"transformers_weights": "gone.safetensors"}, "no gone.safetensors"),
        ({"configuration_files": ["config.1.0.json"]}, "lacks config.1.0.json"),
        ({"configuration_files": 3}, "configuration_files"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [2]}}, "mrope_section"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, "lacks layers.2"),
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \[96, 64\]"),
        ({"tie_word_embeddings": False}, "lacks lm_head.weight"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(changes, named, own_checkpoint):
    edit_json(own_checkpoint / "config.json", **changes)
    with pytest.raises(EdgellmError, match=named):
        read(own_checkpoint)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("share", [0, 0.001, 0.99])
def test_a_truncated_file_is_named(name, share, own_checkpoint):
    path = own_checkpoint / name
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(EdgellmError, match=name.removesuffix(".json")):
        read(own_checkpoint)


def test_missing_files_are_named(tmp_path):
    random_model("llama", SMALL).save_pretrained(tmp_path, max_shard_size="100KB")
    shard = min(tmp_path.glob("*.safetensors"))
    for path, message in [
        (shard, f"lacks the shard {shard.name}"),
        (tmp_path / "model.safetensors.index.json", "no model.safetensors or pytorch_model.bin"),
        (tmp_path / "config.json", "no config.json"),
    ]:
        path.unlink()
        with pytest.raises(EdgellmError, match=message):
            read(tmp_path)


def generation(folder, **options):
    (folder / "generation_config.json").write_text(json.dumps(options))
    return read(folder).text.generation


def test_stop_ids_come_from_all_three_files(own_checkpoint):
    edit_json(own_checkpoint / "config.json", eos_token_id=[7, 106])
    assert generation(own_checkpoint, eos_token_id=50).stop_ids == (2, 7, 50, 106)


def test_sampling_defaults_are_those_that_transformers_would_use(own_checkpoint):
    sampling = generation(own_checkpoint, do_sample=True, top_p=0.9).sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (1, 50, 0.9)
    sampling = generation(own_checkpoint, temperature=0.6, repetition_penalty=1.1).sampling
    assert (sampling.temperature, sampling.repetition_penalty) == (0, 1.1)


@pytest.mark.parametrize(
    "option",
    [
        {"num_beams": 4, "do_sample": True},
        {"num_beam_groups": 2},
        {"top_p": 7},
    ],
)
def test_a_generation_option_that_we_lack_is_refused_by_name(option, own_checkpoint):
    with pytest.raises(EdgellmError, match=next(iter(option))):
        generation(own_checkpoint, **option)
