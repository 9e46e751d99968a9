"""A damaged checkpoint is read as a model or refused with our error. Nothing else may happen."""

import contextlib
import io
import json
import shutil

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from edgellm import EdgellmError
from edgellm.checkpoints.adapters.config import AdapterConfig
from edgellm.models.build import build_model
from edgellm.models.reference.model_stats import model_stats
from edgellm.models.weights import tensors
from edgellm.quant.sources import read_model
from tests.cases import ONE_OF_EACH_FAMILY, ONLY_ON_THE_CPU
from tests.support import WRONG_VALUES, leaves

reusing = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read_whole(folder):
    with contextlib.suppress(EdgellmError):
        source = read_model(str(folder))
        for name, tensor in tensors(source.model).items():
            assert source.weights.rows(name, 0, len(tensor)).shape == tensor.shape


@pytest.fixture
def no_tokenizer(checkpoint, tmp_path):
    """Building the tokenizer would be most of each example's time."""
    skipped = shutil.ignore_patterns("tokenizer*", "chat_template*")
    return shutil.copytree(checkpoint("llama-gqa-tied"), tmp_path / "base", ignore=skipped)


@pytest.fixture(params=["model.safetensors", "pytorch_model.bin"])
def weights_file(request, no_tokenizer):
    """Its path, and its undamaged bytes."""
    path = no_tokenizer / "model.safetensors"
    if request.param == path.name:
        return path, path.read_bytes()
    torch.save(load_file(path), saved := io.BytesIO())
    path.unlink()
    return path.with_name(request.param), saved.getvalue()


@reusing
@given(data=st.data())
def test_damaged_bytes_of_the_weights(data, weights_file):
    path, whole = weights_file
    content = bytearray(whole)
    # Each format describes its tensors at one end or the other.
    for _ in range(data.draw(st.integers(0, 3))):
        content[data.draw(st.integers(-2000, 2200))] = data.draw(st.sampled_from(b'\0\xff019-",'))
    path.write_bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])
    read_whole(path.parent)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
@reusing
@given(data=st.data(), value=WRONG_VALUES)
def test_a_wrong_value_beside_the_weights(name, data, value, checkpoint, own_checkpoint):
    content = json.loads((checkpoint("llama-gqa-tied") / name).read_text())
    places = list(leaves(content))
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = value
    (own_checkpoint / name).write_text(json.dumps(content))
    read_whole(own_checkpoint)


@settings(reusing, max_examples=150)
@given(
    data=st.data(), value=WRONG_VALUES, shape=st.lists(st.sampled_from([0, 1, 2, 64]), max_size=3)
)
def test_a_wrong_value_or_shape_in_an_adapter(data, value, shape, no_tokenizer, tmp_path):
    config = {
        "base_model_name_or_path": str(no_tokenizer),
        "trainable_token_indices": [5],
    }
    shapes = {
        "model.layers.0.self_attn.o_proj.lora_A.weight": [2, 64],
        "model.layers.0.self_attn.o_proj.lora_B.weight": [64, 2],
        "model.layers.0.self_attn.o_proj.lora_magnitude_vector": [64],
        "model.embed_tokens.token_adapter.trainable_tokens_delta": [1, 64],
        "lm_head.weight": [300, 64],
    }
    place = data.draw(st.sampled_from([*shapes, *AdapterConfig.__struct_fields__]))
    (shapes if place in shapes else config)[place] = shape if place in shapes else value
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file({k: torch.ones(s) for k, s in shapes.items()}, tmp_path / "adapter_model.safetensors")
    read_whole(tmp_path)


@pytest.mark.parametrize(
    "name", [*ONE_OF_EACH_FAMILY, *ONLY_ON_THE_CPU, "bert", "t5", "longformer", "bigbird", "switch"]
)
@settings(reusing, max_examples=25)
@given(data=st.data(), value=st.sampled_from([None, -1, 0, 1, 3, 0.5, "x", [], True]))
def test_a_wrong_value_in_any_familys_config(name, data, value, checkpoint):
    config = json.loads((checkpoint(name) / "config.json").read_text())
    places = list(leaves(config))
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = value
    with contextlib.suppress(EdgellmError):
        model = build_model(config)
        assert model_stats(model, model.state_specs("float16")).matmuls
