"""A small Hub and file server on loopback, for the real clients to talk to."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub:
    def __init__(self):
        self.commits, self.heads, self.downloads, self.url = {}, {}, [], ""
        self.tampered, self.cuts_off, self.large_files = False, False, {}

    def publish(self, repository, files):
        commit = hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit], self.heads[repository] = files, commit
        return commit

    def accept(self, path, body):
        """Uploads: small files come in the commit itself, and large ones by Git LFS beforehand."""
        if path == "/api/repos/create":
            return {"url": f"{self.url}/{json.loads(body)['organization']}/{json.loads(body)['name']}"}
        if "/preupload/" in path:
            modes = {f["path"]: "lfs" if f["size"] > 100_000 else "regular" for f in json.loads(body)["files"]}
            return {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if path.endswith("/objects/batch"):
            actions = {"upload": {"href": f"{self.url}/large"}}
            return {"objects": [large | {"actions": actions} for large in json.loads(body)["objects"]]}
        if path == "/large":
            self.large_files[hashlib.sha256(body).hexdigest()] = body
        if not (match := re.fullmatch("/api/models/(.+)/commit/main", path)):
            return {}
        added = [json.loads(line)["value"] for line in body.splitlines()[1:]]
        files = {f["path"]: self.large_files[f["oid"]] if "oid" in f else base64.b64decode(f["content"]) for f in added}
        commit = self.publish(match[1], files)
        return {"commitOid": commit, "commitUrl": f"{self.url}/{match[1]}/commit/{commit}"}

    def answer(self, method, path):
        api = re.fullmatch(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?/?", path)
        file = re.fullmatch(r"/(?:datasets/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        if not (match := api or file) or match[1] not in self.heads:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self.heads[match[1]] if match[3] in (None, "main") else match[3]
        if commit not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        files = self.commits[commit]
        if file:
            data = files[file[4]]
            self.downloads += [file[4]] * (method == "GET")
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
            return 200, headers, data[::-1] if self.tampered else data
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            | {"lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 1}}
            for name, data in files.items()
        ]
        return 200, {}, json.dumps(tree if match[2] == "tree" else {"id": match[1], "sha": commit}).encode()


@contextmanager
def serving():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(*hub.answer(self.command, unquote(urlsplit(self.path).path)))

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(200, {}, json.dumps(hub.accept(urlsplit(self.path).path, body)).encode())

        def reply(self, status, headers, body):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            body = body[: len(body) // 2] if hub.cuts_off and "/resolve/" in self.path else body
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_HEAD, do_PUT = do_GET, do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        hub.url = f"http://127.0.0.1:{server.server_port}"
        yield hub
        server.shutdown()
