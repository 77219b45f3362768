"""A server on loopback that answers like the Hugging Face hub, for the real huggingface_hub client."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import ModelCard, constants

from tests.support.scripted import in_background

ROUTE = re.compile(
    r"/(?P<api>api/)?(?:models/)?(?P<repo>(?:datasets/)?[^/]+/[^/]+)"
    r"/(?P<kind>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<file>.*)"
)
WRITE_ROUTE = re.compile(
    r"/api/repos/(?P<create>create)|/api/(?P<validate>validate-yaml)"
    r"|/api/models/(?P<repo>[^/]+/[^/]+)/(?P<kind>preupload|commit)/main"
    r"|/(?P<lfs_repo>[^/]+/[^/]+)\.git/info/lfs/objects/batch"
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
        self.private = set()
        self.write_token = None  # another token may only read
        self.large_files = {}  # by SHA-256
        self.large_uploads = []
        self.messages = []  # of the commits that clients made
        self.ignored = set()  # as by a .gitignore

    def publish(self, repo, folder, branch="main"):
        files = {
            p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*")) if p.is_file()
        }
        return self.commit(repo, files, branch)

    def files(self, repo):
        return self.commits[repo, self.references[repo, "main"]]

    def commit(self, repo, files, branch="main"):
        commit = hashlib.sha1(
            repr([(name, _hashes(name, data)) for name, data in files.items()]).encode()
        ).hexdigest()
        self.commits[repo, commit] = files
        self.references[repo, branch] = commit
        return commit


class Handler(BaseHTTPRequestHandler):
    """Answers the routes that read a repository, and those that create one and commit to it."""

    def do_GET(self):
        hub = self.server
        route = ROUTE.fullmatch(
            re.sub(r"^/api/models/[^/]+/[^/]+$", r"\g<0>/revision/main", urlsplit(self.path).path)
        )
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
            return self.answer_json({"id": repo, "sha": commit, "private": repo in hub.private})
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

    def do_POST(self):
        hub = self.server
        body = self.read_body()
        hub.requests.append(self.path)
        if refusal := hub.refusal(self.command, self.path):
            return self.answer(*refusal, body=b"{}")
        if self.headers.get("Authorization") != f"Bearer {hub.write_token}":
            return self.answer(403 if self.headers.get("Authorization") == "Bearer read-only" else 401)
        if not (route := WRITE_ROUTE.fullmatch(urlsplit(self.path).path)):
            return self.answer(404)
        if route["kind"] == "commit":
            return self.commit(route["repo"], [json.loads(line) for line in body.splitlines()])
        request = json.loads(body)
        if route["create"]:
            return self.create(request)
        if route["validate"]:
            return self.validate(request["content"])
        if route["lfs_repo"]:
            return self.answer_json({"objects": [self.lfs_action(item) for item in request["objects"]]})
        modes = [self.upload_mode(route["repo"], file["path"]) for file in request["files"]]
        return self.answer_json({"files": modes})

    def do_PUT(self):
        content = self.read_body()
        if refusal := self.server.refusal(self.command, self.path):
            return self.answer(*refusal)
        sha256 = hashlib.sha256(content).hexdigest()
        self.server.large_files[sha256] = content
        self.server.large_uploads.append(sha256)
        return self.answer(200)

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def create(self, request):
        hub = self.server
        repo = f"{request['organization']}/{request['name']}"
        exists = (repo, "main") in hub.references
        if not exists:
            hub.commit(repo, {".gitattributes": b"*.safetensors filter=lfs"})
            if request.get("private") or request.get("visibility") == "private":
                hub.private.add(repo)
        return self.answer_json({"url": f"{hub.url}/{repo}"}, 409 if exists else 200)

    def validate(self, readme):
        if ModelCard(readme).data.license in (None, "apache-2.0", "mit", "other"):
            return self.answer_json({})
        return self.answer_json({"errors": [{"message": '"license" is not one of the known ones'}]}, 400)

    def upload_mode(self, repo, name):
        files = self.server.files(repo)
        blob, sha256 = _hashes(name, files.get(name, b""))
        return {
            "path": name,
            "uploadMode": "lfs" if sha256 else "regular",
            "shouldIgnore": name in self.server.ignored,
            "oid": (sha256 or blob) if name in files else None,
        }

    def lfs_action(self, item):
        if item["oid"] in self.server.large_files:
            return item
        return item | {"actions": {"upload": {"href": f"{self.server.url}/lfs/{item['oid']}"}}}

    def commit(self, repo, lines):
        hub = self.server
        header, *operations = lines
        if header["value"].get("parentCommit") not in (None, hub.references[repo, "main"]):
            return self.answer(412)
        files = dict(hub.files(repo))
        for operation in operations:
            value = operation["value"]
            if operation["key"] == "deletedFile":
                del files[value["path"]]
            elif operation["key"] == "lfsFile":
                files[value["path"]] = hub.large_files[value["oid"]]
            else:
                files[value["path"]] = base64.b64decode(value["content"])
        commit = hub.commit(repo, files)
        hub.messages.append(header["value"]["summary"])
        return self.answer_json({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def answer_json(self, document, status=200):
        return self.answer(status, {"Content-Type": "application/json"}, json.dumps(document).encode())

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
        if self.command != "HEAD":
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
        # Xet has servers of its own, so large files go by LFS. No saved login may be read either.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "no-token"))
        yield server
