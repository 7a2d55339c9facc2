"""A fake Hugging Face hub on loopback, and a guard that keeps the real client to it."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

from huggingface_hub import constants
from huggingface_hub.utils._http import default_client_factory

COMMIT = "c0ffee" * 6 + "0123"
DECOYS = ["pytorch_model.bin", "modeling_own.py", "consolidated.safetensors", "onnx/config.json"]
DECOYS += ["trainer_state.json", "LICENSE.txt"]


class FakeHub(BaseHTTPRequestHandler):
    """Offers acme/tiny, and acme/gated whose files it withholds."""

    def do_GET(self):
        path, files = self.path.partition("?")[0], self.server.files
        self.server.paths.append(path)
        if self.server.page:
            self.wfile.write(
                b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + self.server.page
            )
        elif "/acme/down" in path:
            self._reply(500)
        elif "/acme/tiny" not in path and "/acme/gated" not in path:
            self._reply(404, code="RepoNotFound")
        elif "/nightly" in path:
            self._reply(404, code="RevisionNotFound")
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self._reply(200, json.dumps({"id": "x", "siblings": siblings}).encode())
        elif "/acme/gated" in path:
            self._reply(403, code="GatedRepo")
        elif (name := path.split("/", 5)[5]) not in files:
            self._reply(404, code="EntryNotFound")
        elif name in self.server.withheld:
            self._reply(403, code="GatedRepo")
        else:
            self._reply(200, files[name])

    do_HEAD = do_GET

    def _reply(self, status, body=b"", code=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Guard:
    """Points the hub's client at a port of the test's own, and stops any request to another."""

    def __init__(self, monkeypatch):
        self.stopped = []
        self._monkeypatch, self._port = monkeypatch, None

    def point_at(self, port):
        self._port, endpoint = port, f"http://127.0.0.1:{port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        self._monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        self._monkeypatch.setattr(constants, "ENDPOINT", endpoint)

    def new_session(self):
        session = default_client_factory()
        session.event_hooks["request"].insert(0, self._check)
        return session

    def _check(self, request):
        if (request.url.host, request.url.port) != ("127.0.0.1", self._port):
            self.stopped.append(str(request.url))
            raise AssertionError(f"a request was about to go to {request.url}")
