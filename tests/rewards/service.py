"""Run an HTTP reward server on the loopback interface."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((body, self.headers["Authorization"]))
        status, response_body = self.server.reply(body)
        with suppress(ConnectionError):  # the client may have timed out
            self.send_response(status)
            for name, value in self.server.headers.items():
                self.send_header(name, value)
            self.end_headers()
            for byte in json.dumps(response_body).encode():
                self.wfile.write(bytes([byte]))
                time.sleep(self.server.seconds_per_byte)

    def log_message(self, *args):
        pass


@contextmanager
def run_reward_server():
    """Yield a running server. Set its `reply` to a function that maps a request body to (status, response body)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.headers, server.seconds_per_byte = {}, 0
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
