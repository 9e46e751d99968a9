"""No failure while writing may cost the user what was there before."""

import signal

import pytest

import edgellm
from edgellm import EdgellmError, system
from edgellm.bundle import staging
from edgellm.bundle.folder import open_bundle
from tests.support import run_python

KILLED = """
import os, pathlib, signal, sys
from edgellm.bundle.staging import staged
with staged(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights.bin").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
OUT_OF_SPACE = """
import resource, edgellm.exporters.write, edgellm.exporters.targets.registry, edgellm.quant.sources
from edgellm.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
main()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_killed_export_leaves_the_earlier_bundle_and_the_next_cleans_up(own_bundle, checkpoint):
    before, source = contents(own_bundle), checkpoint("llama-gqa-tied")
    assert run_python(KILLED, own_bundle, check=False).returncode == -signal.SIGKILL
    assert contents(own_bundle) == before

    edgellm.export(source, own_bundle, "int8")
    assert open_bundle(own_bundle).manifest.precision == "int8"
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


def test_running_out_of_space_leaves_the_earlier_bundle(own_bundle, checkpoint):
    before = contents(own_bundle)
    done = run_python(OUT_OF_SPACE, "export", checkpoint("qwen2"), "-o", own_bundle, check=False)
    assert done.returncode == 1
    assert done.stderr.startswith(f"Error: Cannot write {own_bundle}: File too large")
    assert contents(own_bundle) == before
    assert list(own_bundle.parent.iterdir()) == [own_bundle]


def test_a_swap_in_two_steps_is_undone_if_it_stopped_half_way(own_bundle, monkeypatch):
    monkeypatch.setattr(system, "swap_folders", lambda *_: False)
    before, work = contents(own_bundle), own_bundle.with_name(".bundle.partial")
    work.mkdir()
    own_bundle.rename(work / "old")
    with staging.staged(own_bundle) as folder:
        assert contents(own_bundle) == before
        (folder / "new").write_text("new")
    assert contents(own_bundle) == {"new": b"new"}


def test_two_exports_do_not_share_a_destination(tmp_path):
    with staging.staged(tmp_path / "out") as folder:
        (folder / "first").touch()
        with pytest.raises(EdgellmError, match="Another export"), staging.staged(tmp_path / "out"):
            pass
    assert contents(tmp_path / "out") == {"first": b""}


def test_only_a_bundles_own_files_are_ever_replaced(own_bundle, own_checkpoint):
    with pytest.raises(EdgellmError, match="being read"):
        edgellm.quantize(own_bundle, own_bundle)
    (own_bundle / "notes.txt").write_text("mine")
    for output, message in [
        (own_bundle, "holds notes.txt"),
        (own_checkpoint, "is not a bundle"),
        (own_bundle / "notes.txt", "is not a bundle"),
    ]:
        with pytest.raises(EdgellmError, match=message):
            edgellm.export(own_checkpoint, output)
    assert (own_bundle / "notes.txt").read_text() == "mine"


def test_a_loaded_model_outlives_its_bundle_being_replaced(own_bundle, checkpoint):
    model = edgellm.load(own_bundle)
    messages = [{"role": "user", "content": "hi"}]
    expected = "".join(edgellm.load(own_bundle).chat(messages, max_tokens=5))
    edgellm.export(checkpoint("qwen2"), own_bundle, "int8")
    assert "".join(model.chat(messages, max_tokens=5)) == expected


def test_the_current_folder_is_never_replaced(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(EdgellmError, match="current folder"):
        edgellm.export(checkpoint("qwen2"), ".")
