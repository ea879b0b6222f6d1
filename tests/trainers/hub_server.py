"""A loopback server that implements the Hugging Face Hub endpoints that an upload uses."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_" + "t" * 34
OID = "0" * 40


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send_json(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        if "/resolve/" in self.path:
            content = hub.files[self.path.rpartition("/")[2]]
            self.send_response(200)
            for name, value in {"Content-Length": len(content), "ETag": "a" * 40, "X-Repo-Commit": OID}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))
        elif "/tree/" in self.path:
            self._send_json([{"type": "file", "path": name, "size": 0, "oid": OID} for name in hub.files])
        else:
            self._send_json({"id": "owner/model", "private": hub.is_private})

    do_HEAD = do_GET

    def do_POST(self):
        hub = self.server
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._send_json({"error": "Invalid token"}, 401)
        if self.path.endswith("/repos/create"):
            hub.created = json.loads(body)
            return self._send_json({"url": f"{hub.url}/owner/{hub.created['name']}"})
        if hub.is_read_only:
            return self._send_json({"error": "You lack write access"}, 403)
        if "/preupload/" in self.path:
            files = json.loads(body)["files"]
            return self._send_json(
                {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            )
        if "/commit/" not in self.path:
            return self._send_json({})
        hub.commits.append(self.path)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                hub.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del hub.files[line["value"]["path"]]
        return self._send_json({"commitUrl": f"{hub.url}/owner/model/commit/{OID}", "commitOid": OID})


@contextlib.contextmanager
def serve_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as hub:
        vars(hub).update(url=f"http://127.0.0.1:{hub.server_port}", files={}, commits=[], created=None)
        vars(hub).update(is_private=True, is_read_only=False)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
