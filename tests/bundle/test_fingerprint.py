"""Noticing a changed checkpoint, and nothing else."""

import hashlib
import json
import os
import shutil
import time
from unittest import mock

import pytest
from msgspec.structs import replace

from edgellm import EdgellmError
from edgellm.bundle.fingerprint import fingerprint, has_same_contents, input_files, is_untouched
from edgellm.checkpoints.files import Files
from edgellm.quant.sources import read_model, read_recorded

INPUTS = [
    "config.json",
    "config.4.0.0.json",
    "adapter_config.json",
    "adapter_model.bin",
    "vocab.txt",
    "merges.txt",
    "1_Pooling/config.json",
    "2_Dense/pytorch_model.bin",
    "additional_chat_templates/tool_use.jinja",
    "parts/first.bin",
]
OTHERS = [
    "log.txt",
    "trainer_state.json",
    "all_results.json",
    "training_args.bin",
    "README.md",
    "checkpoint-500/config.json",
    "checkpoint-500/model.safetensors",
    ".git/config",
]


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)


def overwrite_unnoticed(path, content, offset=0):
    """As `cp -p` or rsync would, with a file of the same size and modification time."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the clock ticks in milliseconds
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        time.sleep(0.001)


@pytest.fixture
def folder(tmp_path):
    for name in INPUTS + OTHERS:
        write(tmp_path / name, "old")
    write(tmp_path / "modules.json", json.dumps([{"path": "1_Pooling"}, {"path": "2_Dense"}]))
    index = {"weight_map": {"a": "parts/first.bin"}}
    write(tmp_path / "pytorch_model.bin.index.json", json.dumps(index))
    return tmp_path


@pytest.mark.parametrize("change", [lambda p: overwrite_unnoticed(p, b"new"), os.remove])
@pytest.mark.parametrize("name", INPUTS + OTHERS)
def test_only_inputs_count(name, change, folder):
    recorded = fingerprint(folder)
    change(folder / name)
    assert is_untouched(folder, recorded) == has_same_contents(folder, recorded) == (name in OTHERS)


def test_a_link_is_followed(folder, tmp_path_factory):
    blobs, link = tmp_path_factory.mktemp("blobs"), folder / "model.safetensors"
    for name in "ab":
        write(blobs / name, name)
    link.symlink_to(blobs / "a")
    recorded = fingerprint(folder)
    link.unlink()
    link.symlink_to(blobs / "b")
    assert not is_untouched(folder, recorded)
    recorded = fingerprint(folder)
    overwrite_unnoticed(blobs / "b", b"c")
    assert not is_untouched(folder, recorded)


def test_large_weights(folder):
    path = folder / "model.safetensors"
    path.write_bytes(bytes(4 << 20))
    recorded = fingerprint(folder)
    overwrite_unnoticed(path, b"x", offset=100_000)
    assert not is_untouched(folder, recorded)
    overwrite_unnoticed(path, b"x" * (1 << 20), offset=1 << 20)
    assert not has_same_contents(folder, recorded)


@pytest.mark.parametrize("name", ["llama-gqa-tied", "bert"])
def test_every_file_that_an_export_looks_for_counts(name, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    (source / "tokenizer.json").unlink()  # so that it looks for the older files too
    with mock.patch.object(Files, "find", autospec=True, side_effect=Files.find) as find:
        read_model(str(source))
    sought = {tmp_path / call.args[1] for call in find.call_args_list}
    sought.discard(tmp_path / "1_Pooling/config.json")  # without modules.json, only for a notice
    for path in sought:
        write(path, "")
    assert len(sought) > 5
    assert sought <= set(input_files(tmp_path))


def test_a_source_that_was_restored_is_the_same(own_checkpoint, tmp_path):
    source = read_model(str(own_checkpoint)).source
    shutil.copytree(own_checkpoint.rename(tmp_path / "backup"), own_checkpoint)
    assert read_recorded(source).source.location == source.location


def test_the_fingerprint_of_an_earlier_release(own_checkpoint):
    stats = sorted((path.name, path.stat()) for path in own_checkpoint.iterdir())
    listing = repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats])
    earlier = hashlib.sha256(listing.encode()).hexdigest()[:16]
    source = replace(read_model(str(own_checkpoint)).source, revision=earlier)
    assert read_recorded(source).source.location == source.location
    os.utime(own_checkpoint / "model.safetensors", (1, 1))
    with pytest.raises(EdgellmError, match="has changed"):
        read_recorded(source)
