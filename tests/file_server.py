"""An HTTP server on loopback that honours ranges and can drop a connection halfway."""

import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.server.folder / self.path.lstrip("/")
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path, start))
        if not path.is_file():
            return self.send_error(404)
        whole = path.read_bytes()
        version = f'"{zlib.crc32(whole)}"'
        if self.headers.get("If-Range", version) != version:
            start = 0
        content = whole[start:]
        self.send_response(206 if start else 200)
        if self.server.gives_versions:
            self.send_header("ETag", version)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: self.server.drop_after])

    def log_message(self, *arguments):
        pass


class FileServer(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.requests, self.drop_after = folder, [], None
        self.gives_versions = True
        self.url = f"http://127.0.0.1:{self.server_port}"
        folder.mkdir()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()
