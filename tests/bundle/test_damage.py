import contextlib
import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import edgellm
from edgellm import EdgellmError
from edgellm.bundle import folder
from tests.support import WRONG_VALUES, edit_json, leaves

FILES = ["model.onnx", "weights.bin", "tokenizer.json", "chat_template.jinja", "config.json"]


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [os.unlink, flip_a_bit, lambda path: os.truncate(path, 10)])
def test_a_damaged_file_is_named(name, damage, own_bundle):
    damage(own_bundle / name)
    with pytest.raises(EdgellmError, match=f"is damaged: {name}"):
        edgellm.load(own_bundle)


def test_a_file_is_hashed_once_and_again_when_it_changes(own_bundle, monkeypatch):
    monkeypatch.setattr(folder, "_REMEMBER_BYTES", 0)
    edgellm.load(own_bundle)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "digest_file", lambda path: pytest.fail(f"hashed {path} again"))
        edgellm.load(own_bundle)

    weights = own_bundle / "weights.bin"
    before = weights.stat()
    flip_a_bit(weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(EdgellmError, match="SHA-256"):
        edgellm.load(own_bundle)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99, "state": "new"}, "format 99.*Upgrade edgellm"),
        ({"min_onnxruntime": [99, 1]}, "needs ONNX Runtime 99.1"),
        ({"files": {"../secret": {"size": 1, "sha256": ""}}}, "damaged"),
        ({"files": {}}, "does not list model.onnx"),
        ({"state": []}, "different state"),
        ({"context": -1}, "damaged.*context"),
    ],
)
def test_a_manifest_that_cannot_be_followed(changes, message, own_bundle):
    edit_json(own_bundle / "edgellm.json", **changes)
    with pytest.raises(EdgellmError, match=message):
        edgellm.load(own_bundle)


def test_weights_linked_from_another_folder(own_bundle, tmp_path):
    weights = own_bundle / "weights.bin"
    weights.symlink_to(weights.rename(tmp_path / "elsewhere"))
    with pytest.raises(EdgellmError, match="cp -rL"):
        edgellm.load(own_bundle)


def test_what_is_not_a_bundle(own_checkpoint, tmp_path):
    with pytest.raises(EdgellmError, match="not a bundle"):
        edgellm.load(own_checkpoint)
    with pytest.raises(EdgellmError, match="does not exist"):
        edgellm.load(tmp_path / "absent")


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), value=WRONG_VALUES)
def test_any_wrong_value_in_the_manifest_runs_or_gives_our_error(data, value, bundle, own_bundle):
    manifest = json.loads((bundle() / "edgellm.json").read_text())
    tensors = manifest.pop("tensors")  # most of its values, and unused by the runtime
    places = list(leaves(manifest))
    node, key = places[data.draw(st.integers(0, len(places) - 1))]
    node[key] = value
    (own_bundle / "edgellm.json").write_text(json.dumps(manifest | {"tensors": tensors}))
    with contextlib.suppress(EdgellmError):
        reply = edgellm.load(own_bundle).chat([{"role": "user", "content": "a"}], max_tokens=2)
        assert isinstance("".join(reply), str)
