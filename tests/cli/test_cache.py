"""When a checkpoint is exported again, for the commands that run one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.cli import cache
from edgellm.exporters import identity
from tests.support import edit_json, run_python


@pytest.fixture
def exports(tmp_path, monkeypatch, capsys):
    """Whether a model was exported, the folder of its export, and what the user was told."""
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "cache"))

    def ask(model):
        cached = cache.bundle_for(str(model), "fp32", "auto")
        told = capsys.readouterr().err
        return "Exporting" in told, cached, told

    return ask


def test_a_hit_imports_no_torch(exports, own_checkpoint):
    _, cached, _ = exports(own_checkpoint)
    (own_checkpoint / "trainer_state.json").write_text("{}")
    code = """
import sys
from edgellm.cli.cache import bundle_for
print(bundle_for(sys.argv[1], "fp32", "auto"))
assert not {"torch", "transformers", "huggingface_hub"} & set(sys.modules)"""
    done = run_python(code, own_checkpoint)
    assert (done.stdout.strip(), done.stderr.split()[0]) == (str(cached), "Using")


def test_a_change_of_pooling(exports, checkpoint, tmp_path):
    source = shutil.copytree(checkpoint("bert"), tmp_path / "embedder")
    stages = {"Transformer": "", "Pooling": "1_Pooling"}
    modules = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in stages.items()]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    width = json.loads((source / "config.json").read_text())["hidden_size"]
    for mode in ("max", "cls"):
        settings = {"word_embedding_dimension": width, "pooling_mode": mode}
        (source / "1_Pooling/config.json").write_text(json.dumps(settings))
        assert open_bundle(exports(source)[1]).manifest.encoding.pooling.modes == (mode,)


def test_a_change_of_an_adapter_or_its_base(exports, own_checkpoint, tmp_path):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    settings = {"base_model_name_or_path": str(own_checkpoint), "modules_to_save": ["norm"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))
    save_file({"model.norm.weight": torch.ones(64)}, adapter / "adapter_model.safetensors")
    assert [exports(adapter)[0] for _ in range(2)] == [True, False]
    edit_json(own_checkpoint / "config.json", rms_norm_eps=0.5)
    assert f"{own_checkpoint} has changed" in exports(adapter)[2]
    edit_json(adapter / "adapter_config.json", lora_alpha=2)
    assert f"{adapter} has changed" in exports(adapter)[2]


def test_another_exporter_replaces_the_export(exports, own_checkpoint, monkeypatch):
    _, cached, _ = exports(own_checkpoint)
    monkeypatch.setattr(cache, "exporter_identity", lambda: "later")
    assert [exports(own_checkpoint)[0] for _ in range(2)] == [True, False]
    cached.with_name(f"{cached.name}.json").unlink()  # as an earlier release left it
    assert exports(own_checkpoint)[0]
    assert [path for path in cached.parent.iterdir() if path.is_dir()] == [cached]


def test_the_exporters_identity(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_PACKAGE", tmp_path)

    def after_writing(name):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        with (tmp_path / name).open("a") as file:
            file.write("#")
        return identity.exporter_identity()

    first = after_writing("quant/blocks.py")
    assert after_writing("server/app.py") == after_writing("quant/__pycache__/a.pyc") == first
    seen = {first, after_writing("quant/blocks.py"), after_writing("calibration/text.txt")}
    monkeypatch.setattr(identity.metadata, "version", lambda _: "99")
    assert len({*seen, identity.exporter_identity()}) == 4


def test_the_export_of_a_folder_that_is_gone_is_kept(exports, own_checkpoint):
    _, kept, _ = exports(own_checkpoint)
    exports(own_checkpoint.rename(own_checkpoint.with_name("renamed")))
    assert (kept / "weights.bin").exists()  # it may be the only copy


def test_without_the_export_extra(exports, own_checkpoint, monkeypatch):
    _, cached, _ = exports(own_checkpoint)
    monkeypatch.setattr(cache, "can_export", lambda: False)
    monkeypatch.setattr(cache, "exporter_identity", lambda: "later")
    exported, used, told = exports(own_checkpoint)
    assert (exported, used) == (False, cached)
    assert "Using the earlier fp32 export" in told
    edit_json(own_checkpoint / "config.json", rms_norm_eps=0.5)
    with pytest.raises(EdgellmError, match=r"checkpoint has changed.*`export` extra"):
        exports(own_checkpoint)
    with pytest.raises(EdgellmError, match=r"^No such folder: bundel"):
        exports("bundel")


@pytest.mark.parametrize("name", ["./tuned", "/models/tuned", "runs/7/tuned", "tuned/", "~/tuned"])
def test_a_mistyped_folder(name, exports, capsys):
    with pytest.raises(EdgellmError, match=r"^No such folder: .*Check the path"):
        exports(name)
    assert not capsys.readouterr().err
