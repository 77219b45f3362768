"""A server on loopback that answers like the Hugging Face hub, for the real huggingface_hub client."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from tests.support.scripted import in_background

ROUTE = re.compile(
    r"/(?P<api>api/)?(?:models/)?(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
    r"/(?P<kind>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<file>.*)"
)


def _hashes(name, content):
    blob = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return blob, hashlib.sha256(content).hexdigest() if name.endswith((".safetensors", ".parquet")) else None


class FakeHub(ThreadingHTTPServer):
    """A hub that serves published folders, and records every request and download."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.references = {}
        self.requests = []
        self.downloads = []
        self.damaged = set()
        self.status = self.token = None
        self.gate_token = None  # without it, hashes are asterisks and downloads are refused
        self.refusal = lambda method, path: None  # may give a status and headers

    def publish(self, repo, folder, branch="main"):
        files = {
            p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()
        }
        commit = hashlib.sha1(
            repr([(name, _hashes(name, data)) for name, data in files.items()]).encode()
        ).hexdigest()
        self.commits[repo, commit] = files
        self.references[repo, branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    """Answers the revision, tree and resolve routes."""

    def do_GET(self):
        hub = self.server
        route = ROUTE.fullmatch(urlsplit(self.path).path)
        hub.requests.append(self.path)
        if hub.status:
            return self.answer(hub.status)
        if refusal := hub.refusal(self.command, self.path):
            return self.answer(*refusal)
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if not route or route["repo"] not in {repo for repo, _ in hub.commits}:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        repo = route["repo"]
        revision = unquote(route["revision"])
        name = unquote(route["file"])
        commit = hub.references.get((repo, revision), revision)
        if (files := hub.commits.get((repo, commit))) is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route["kind"] == "revision":
            return self.answer(200, body=json.dumps({"id": repo, "sha": commit}).encode())
        if route["kind"] == "tree":
            is_recursive = "recursive=true" in self.path.lower()
            entries = [self.entry(*item) for item in files.items() if is_recursive or "/" not in item[0]]
            return self.answer(200, body=json.dumps(entries).encode())
        if self.is_gated():
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        blob, sha256 = _hashes(name, files[name])
        if self.command == "GET":
            hub.downloads.append(name)
        body = files[name][:-1] + b"?" if name in hub.damaged else files[name]
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{sha256 or blob}"'}, body)

    do_HEAD = do_GET

    def is_gated(self):
        token = self.server.gate_token
        return token and self.headers.get("Authorization") != f"Bearer {token}"

    def entry(self, name, content):
        blob, sha256 = _hashes(name, content)
        if sha256 and self.is_gated():
            sha256 = "*" * 64
        large = {"lfs": {"oid": sha256, "size": len(content), "pointerSize": 130}} if sha256 else {}
        return {"type": "file", "path": name, "size": len(content), "oid": blob} | large

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Point this process and its children at a fake hub, with an empty cache."""
    with in_background(server := FakeHub()):
        server.cache = tmp_path / "hub-cache"
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(server.cache))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_TOKEN", "")
        yield server
