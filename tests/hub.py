"""A stand-in for the Hugging Face Hub on loopback, with the answers that `huggingface_hub` reads.

Like the Hub, it names errors in a header. It answers as to a user who is logged in.
"""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_REPOSITORY = r"(?:/api(?:/models)?)?/((?:datasets/)?[^/]+/[^/]+)"
_ROUTE = _REPOSITORY + r"(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not (route := re.fullmatch(_ROUTE, unquote(urlsplit(self.path).path))):
            return self.answer(404)
        name, action, revision, inside = route.groups()
        if self.server.is_down:
            return self.answer(503)
        if self.server.login_page:
            return self.answer(200, self.server.login_page)
        if not (folder := self.server.folder / name).is_dir():
            return self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in (None, "main", COMMIT):
            return self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        paths = (x for x in folder.rglob("*") if x.is_file())
        files = {str(x.relative_to(folder)): x.read_bytes() for x in paths}
        ids = {k: hashlib.sha1(b"blob %d\0" % len(x) + x).hexdigest() for k, x in files.items()}
        if action == "resolve":
            self.server.served.add(inside)
            return self.answer(200, files[inside], {"ETag": f'"{ids[inside]}"'})
        tree = [{"type": "file", "path": x, "size": len(files[x]), "oid": ids[x]} for x in files]
        about = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": x} for x in files]}
        return self.answer(200, json.dumps(tree if action == "tree" else about).encode())

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, x in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **dict(headers),
        }.items():
            self.send_header(name, str(x))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    """Serves `folder/OWNER/NAME` and `folder/datasets/OWNER/NAME`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = None
        self.served = set()
        self.is_down = False
        self.login_page = None  # what a proxy may send in the Hub's place
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()
