"""Fetching from a stand-in hub on the loopback address."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

import edgellm
from edgellm import EdgellmError
from edgellm.bundle.folder import open_bundle
from edgellm.checkpoints.files import locate
from edgellm.checkpoints.source import read_checkpoint
from edgellm.cli import cache
from edgellm.quant.sources import read_model

COMMIT = "c0ffee" + "0" * 34
LATER, ADAPTERS = "1" * 40, "2" * 40


@pytest.fixture
def repositories(checkpoint):
    """The commit and the folder at each repository's name and revision."""
    return {"someone/tiny@main": (COMMIT, checkpoint("llama-gqa-tied"))}


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    """Serves them. Maps a file's name to the status and error code to give instead."""
    faults = {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            repository, _, rest = self.path[1:].partition("/resolve/")
            revision, _, name = rest.partition("/")
            by_commit = {f"{key.split('@')[0]}@{at[0]}": at for key, at in repositories.items()}
            found = (repositories | by_commit).get(f"{repository}@{revision}")
            commit, folder = found or (COMMIT, tmp_path / "absent")
            path = folder / name
            status, code = faults.get(path.name, (200 if path.exists() else 404, None))
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("EDGELLM_CACHE", str(tmp_path / "exports"))
    yield faults
    server.shutdown()
    server.server_close()


def test_a_hub_model_is_pinned_to_its_commit(hub):
    original = read_checkpoint(locate("someone/tiny"))
    assert (original.source.kind, original.source.revision) == ("hub", COMMIT)
    assert set(original.text.files) == {"tokenizer.json", "chat_template.jinja"}


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("config.json", (401, "GatedRepo"), "is gated. Accept its terms"),
        ("model.safetensors", (403, "GatedRepo"), "is gated. Accept its terms"),
        ("config.json", (401, "RepoNotFound"), "No such folder"),
        ("config.json", (404, None), "No such folder"),
        # A failure to fetch an optional file is not its absence.
        ("chat_template.jinja", (400, None), "Cannot fetch chat_template.jinja"),
    ],
)
def test_a_refusal_from_the_hub_is_explained(hub, name, fault, message):
    hub[name] = fault
    with pytest.raises(EdgellmError, match=message):
        read_checkpoint(locate("someone/tiny"))


def test_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(EdgellmError, match="No such folder"):
        locate(str(tmp_path / "absent"))


def test_inspect_fetches_only_the_config(hub, tmp_path):
    assert len(edgellm.inspect("someone/tiny").layers) == 2
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_offline_mode_reads_what_the_hub_cache_has(hub, monkeypatch, caplog):
    online = read_model("someone/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    offline = read_model("someone/tiny")
    assert (offline.source, offline.text) == (online.source, online.text)
    assert caplog.text.count("counts as absent") == 1
    with pytest.raises(EdgellmError, match=r"Cannot fetch config\.json"):
        read_model("someone/else")


def cached_revision(model):
    return open_bundle(cache.bundle_for(model, "fp32", "auto")).manifest.source.revision


def test_a_cached_export_follows_the_hub_and_outlives_it(
    hub, repositories, tmp_path, monkeypatch, capsys
):
    assert cached_revision("someone/tiny") == cached_revision("someone/tiny") == COMMIT
    assert capsys.readouterr().err.count("Exporting") == 1
    repositories["someone/tiny@main"] = LATER, repositories["someone/tiny@main"][1]
    assert cached_revision("someone/tiny") == LATER
    assert "new revision" in capsys.readouterr().err

    shutil.rmtree(tmp_path / "models--someone--tiny")
    hub["config.json"] = (400, None)
    assert cached_revision("someone/tiny") == LATER
    assert capsys.readouterr().err.startswith("Using the fp32 export")
    monkeypatch.setattr(cache, "exporter_identity", lambda: "later")
    assert cached_revision("someone/tiny") == LATER
    assert "Using the earlier fp32 export" in capsys.readouterr().err


def test_an_adapter_on_the_hub_gets_the_revision_that_it_names(
    hub, repositories, own_checkpoint, capsys
):
    # As in transformers, the weights beside it are not used.
    settings = {"base_model_name_or_path": "someone/tiny", "revision": "v2"}
    (own_checkpoint / "adapter_config.json").write_text(json.dumps(settings))
    save_file({"model.norm.weight": torch.ones(64)}, own_checkpoint / "adapter_model.safetensors")
    repositories["someone/tiny@v2"] = LATER, repositories["someone/tiny@main"][1]
    repositories["someone/tuned@main"] = ADAPTERS, own_checkpoint
    for arguments in (["someone/tuned"], ["someone/tiny", "someone/tuned"]):
        source = read_model(*arguments).source
        assert (source.revision, source.adapter.revision) == (LATER, ADAPTERS)
    assert cached_revision("someone/tuned") == cached_revision("someone/tuned") == LATER
    assert capsys.readouterr().err.count("Exporting") == 1


def test_a_mistyped_folder_that_could_be_a_hub_id(hub, capsys):
    with pytest.raises(EdgellmError, match=r"^No such folder: runs/tuned"):
        cache.bundle_for("runs/tuned", None, "auto")
    assert "Exporting" not in capsys.readouterr().err
