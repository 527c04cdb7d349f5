"""What `fsdp-mt import` fetches, from a stand-in for the hub on 127.0.0.1."""

import hashlib
import http.server
import json
import threading

import pytest
import torch
from safetensors.torch import load_file

from tests.support import published
from tests.support.commands import run

NAME, COMMIT = "someone/tiny", "1" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """It has the files of one model, and lists no commits. So a conversion stops here."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        self.wfile.write(body)

    def answer(self):
        path = self.path.partition("?")[0]
        self.server.requests.append((self.command, path))
        file, body = self.server.folder / path.rpartition("/")[2], None
        if path.startswith(f"/{NAME}/resolve/") and file.is_file():
            body = file.read_bytes()
        elif path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/main"):
            body = json.dumps({"id": NAME, "sha": COMMIT, "private": False}).encode()
        self.send_response(200 if body else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("Content-Length", str(len(body or b"")))
        if body:
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return body or b""

    def log_message(self, *unused):
        pass


@pytest.fixture
def hub(tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = published.save_for_transformers("m2m", tmp_path / "files")
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_with_only_bin_weights_is_downloaded_once(hub, tmp_path):
    safe = hub.folder / "model.safetensors"
    torch.save(load_file(safe), hub.folder / "pytorch_model.bin")
    safe.unlink()
    for name in ("tf_model.h5", "flax_model.msgpack", "rust_model.ot"):
        (hub.folder / name).write_text("weights")
    env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_CACHE": str(tmp_path / "home" / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        "DISABLE_SAFETENSORS_CONVERSION": "0",
        "no_proxy": "127.0.0.1",
    }
    assert "Wrote model" in run(f"fsdp-mt import {NAME} --out model", cwd=tmp_path, env=env).stdout
    fetched = [path.rpartition("/")[2] for verb, path in hub.requests if verb == "GET"]
    assert [name for name in fetched if "_model." in name] == ["pytorch_model.bin"]
    # With this request, transformers starts to look for a converted copy, or to have one made.
    assert not [path for _, path in hub.requests if "/commits/" in path]
