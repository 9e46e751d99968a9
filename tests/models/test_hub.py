"""Fetching from a stand-in hub on the loopback address."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import edgellm
from edgellm import EdgellmError
from edgellm.models.checkpoint.files import locate
from edgellm.models.original import read_checkpoint

COMMIT = "c0ffee" + "0" * 34


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Serves one checkpoint. Maps a file's name to the status and error code to give instead."""
    folder, faults = checkpoint("llama-gqa-tied"), {}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rsplit("/", 1)[1]
            status, code = faults.get(path.name, (200 if path.exists() else 404, None))
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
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
