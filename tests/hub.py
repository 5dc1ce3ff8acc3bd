"""A small Hub on loopback. It has commits and private repositories, and keeps every byte that it is sent."""

import base64
import hashlib
import json
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from transformers.utils.hub import hf_api


def files_in(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # of each repository, the files by commit
        self.tokens = {}  # of the private repositories
        self.received = []  # each request's body, and each pushed file, with its name

    def commit(self, repo, files):
        commits = self.commits.setdefault(repo, {})
        commit = hashlib.sha1(f"{repo} {len(commits)}".encode()).hexdigest()
        commits[commit] = (self.files(repo) if commits else {}) | files
        return commit

    def files(self, repo):
        return [*self.commits[repo].values()][-1]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"/(?:api/models/)?(me/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?", path)
        repo, action, commit, name = found.groups() if found else [None] * 4
        is_allowed = repo not in hub.tokens or self.headers["Authorization"] == f"Bearer {hub.tokens[repo]}"
        if repo not in hub.commits or not is_allowed:
            return self.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        commit = [*hub.commits[repo]][-1] if commit in (None, "main") else commit
        if (files := hub.commits[repo].get(commit)) is None:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        ids = {file: hashlib.sha1(content).hexdigest() for file, content in files.items()}
        if action in (None, "revision"):
            return self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": file} for file in files]})
        if action == "tree" and not name:
            return self.reply([{"type": "file", "path": f, "size": len(files[f]), "oid": ids[f]} for f in files])
        if name not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        self.reply(files[name], 200, {"X-Repo-Commit": commit, "ETag": f'"{ids[name]}"'})

    do_HEAD = do_GET

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        hub.received.append((self.path, body))
        if self.path == "/api/repos/create":
            repo = f"me/{json.loads(body)['name']}"
            hub.commit(repo, {})
            return self.reply({"url": f"{hub.url}/{repo}"})
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self.reply({"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]})
        if found := re.match(r"/api/models/(me/[^/]+)/commit/", self.path):
            lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            files = {line["path"]: base64.b64decode(line["content"]) for line in lines}
            hub.received += files.items()
            commit = hub.commit(found[1], files)
            return self.reply({"commitOid": commit, "commitUrl": f"{hub.url}/{found[1]}/commit/{commit}"})
        self.reply({})  # a card's metadata is valid


def _require_address(url, request):
    assert str(request.url).startswith(f"{url}/"), f"{request.url} is not on the test's own Hub"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Takes the place of huggingface.co in this process, with an empty cache."""
    with Hub() as server:
        settings = {"ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for client in (hf_api(), huggingface_hub.hf_api.api):
            monkeypatch.setattr(client, "endpoint", server.url)
        hooks = huggingface_hub.get_session().event_hooks
        monkeypatch.setitem(hooks, "request", [partial(_require_address, server.url), *hooks["request"]])
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        hf_api().run_as_future(int).result()  # no upload may outlast the endpoint
        server.shutdown()
