"""gs://bucket in this process: gcp-storage-emulator, made as awkward as the real service.

It serves requests at the same time, drops an upload whose sender died, and can be slow or answer
with the errors that https://cloud.google.com/storage/docs/json_api/v1/status-codes lists.
It is also the metadata server of a Google VM, whose token a private bucket asks for.
"""

import contextlib
import io
import json
import logging
import threading
import time
from collections import Counter
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import buckets, objects
from gcp_storage_emulator.storage import Storage

logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
_TOKEN = "of-this-vm"
_ERRORS = {
    401: ("required", "Anonymous caller does not have storage.objects.get access to the object."),
    403: ("forbidden", "The caller does not have storage.objects.get access to the object."),
    429: ("rateLimitExceeded", "The rate of change requests to the object exceeds the rate limit."),
    503: ("backendError", "We encountered an internal error. Please try again."),
}


def environment(host, port):
    """The variables that send each of Google's clients, metadata queries included, to `host`."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://{host}:{port}",
        "TENSORSTORE_GCS_HTTP_URL": f"http://{host}:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS": json.dumps({"token": "anon"}),
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        **dict.fromkeys(
            ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), f"{host}:{port}"
        ),
    }


class Bucket(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, host, port):
        super().__init__((host, port), _Handler)
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.storage = Storage(use_memory_fs=True, data_dir="/")
        self.storage._write_config_to_file = lambda: None  # it would serialise every object
        buckets.create_bucket("bucket", self.storage)
        # Given a request's method and URL, this may wait, or return an HTTP status to fail with.
        self.fault = lambda method, url: None
        self.failures = Counter()
        self.is_private = False

    def names(self, prefix=""):
        with self.lock:
            return [file["name"] for file in self.storage.get_file_list("bucket", prefix)[0]]

    def read(self, name):
        with self.lock:
            return self.storage.get_file("bucket", name)

    def write(self, name, content):
        url = "http://{}:{}".format(*self.server_address)
        file = objects._make_object_resource(url, "bucket", name, "text/plain", str(len(content)))
        with self.lock:
            self.storage.create_file("bucket", name, content, objects._checksums(content, file))

    def make_folder(self, name):
        """As the Cloud console and gcsfuse do: with an empty object whose name ends in a slash."""
        url = "http://{}:{}".format(*self.server_address)
        placeholder = objects._make_object_resource(url, "bucket", f"{name}/", "text/plain", "0")
        with self.lock:
            self.storage.objects.setdefault("bucket", {})[f"{name}/"] = placeholder

    def upload(self, folder, prefix):
        for path in filter(lambda path: path.is_file(), folder.rglob("*")):
            self.write(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def download(self, prefix, folder):
        for name in self.names(f"{prefix}/"):
            path = folder / name.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.read(name))
        return folder

    def steps(self, run):
        commits = (x for x in self.names(f"{run}/checkpoints/") if x.endswith("commit_success.txt"))
        return sorted(int(step) for name in commits if (step := name.split("/")[-2]).isdecimal())


def one_write_at_a_time(seconds, within):
    """A fault: each upload of an object whose name has `within` takes its turn on a slow link."""
    link = threading.Lock()

    def fault(method, url):
        if method == "POST" and "/upload/" in url and within in url:
            with link:
                time.sleep(seconds)

    return fault


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        self.path = self.path.replace(";", "%3B")  # or the emulator cuts a name off there
        length = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(length)) < length:
            return
        boundary = f"--{self.headers.get_boundary()}".encode()
        if body.startswith(boundary + b"\n"):
            # gcsfs ends an upload's lines with LF. The emulator parses the upload as an email, and
            # would take a file's last byte, if it is CR, for a part of the last line's end.
            body = body.removesuffix(b"\n%s--" % boundary) + b"\r\n%s--" % boundary
            self.headers.replace_header("Content-Length", str(len(body)))
        with contextlib.suppress(ConnectionError):  # the client was killed
            if self.headers.get("Metadata-Flavor") == "Google":
                return self.describe_vm()
            if self.server.is_private and self.headers.get("Authorization") != f"Bearer {_TOKEN}":
                return self.fail(401)
            if status := self.server.fault(self.command, unquote(self.path)):
                self.server.failures[status] += 1
                return self.fail(status)
            client, self.rfile, self.wfile = self.wfile, io.BytesIO(body), io.BytesIO()
            with self.server.lock:
                self.storage = self.server.storage
                server.Router(self).handle(self.command)
            client.write(self.wfile.getvalue())

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = respond

    def describe_vm(self):
        response = server.Response(self)
        response["Metadata-Flavor"] = "Google"
        account = {"email": "vm@example.com", "scopes": []}
        response.json(account | {"access_token": _TOKEN, "expires_in": 3600})
        response.close()

    def fail(self, status):
        reason, message = _ERRORS[status]
        error = {"code": status, "message": message, "errors": [{"reason": reason}]}
        response = server.Response(self)
        response.status = HTTPStatus(status)
        response.json({"error": error})
        response.close()

    def log_message(self, *arguments):
        pass


def _download(request, response, storage):
    """Adds the generation, which TensorStore insists on, and refuses a range past the end."""
    objects.download(request, response, storage)
    if response.status < 300:
        found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = found["generation"]
    if response.status == HTTPStatus.PARTIAL_CONTENT and not response._content:
        response.status = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE


def _get(request, response, storage):
    wants_content = request.query.get("alt") == ["media"]
    (_download if wants_content else objects.get)(request, response, storage)


for _, _handlers in server.HANDLERS:
    if _ours := {objects.download: _download, objects.get: _get}.get(_handlers.get("GET")):
        _handlers["GET"] = _ours
