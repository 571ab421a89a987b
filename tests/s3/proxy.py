"""Stands between the clients and MinIO, and spoils the requests that a test chooses."""

import contextlib
import email.utils
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from minio import PORT, PROXY_PORT


def _error(status, code):
    return status, [], f"<Error><Code>{code}</Code><Message>Spoilt</Message></Error>".encode()


ERRORS = {
    "throttle": _error(503, "SlowDown"),
    "fail": _error(500, "InternalError"),
    "refuse": _error(501, "NotImplemented"),
}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", PORT)) as server:
            server.request(self.command, self.path, body, dict(self.headers))
            answer = server.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    def serve(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            proxy.requests.append(f"{self.command} {self.path}")
            fault = proxy.rule(self)
        if fault == "drop":
            self.close_connection = True
            return
        status, headers, content = ERRORS.get(fault) or self.forward(body)
        if fault == "ignore condition" and status == http.client.PRECONDITION_FAILED:
            status, headers, content = 200, [], b""
        headers = {name.title(): value for name, value in headers}
        headers.pop("Transfer-Encoding", None)
        headers["Date"] = email.utils.formatdate(time.time() + proxy.seconds_ahead, usegmt=True)
        if self.command != "HEAD":
            headers["Content-Length"] = len(content)
        self.close_connection = fault in ("lose answer", "cut")
        if fault == "lose answer":
            return
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with proxy.lock:
            proxy.bytes_served += len(content)
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = serve


class Proxy(ThreadingHTTPServer):
    """Make it inside the namespace. `rule` gets each request, and names a fault or gives None."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", PROXY_PORT), _Handler)
        self.lock = threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self, rule=lambda request: None):
        self.rule, self.requests, self.bytes_served, self.seconds_ahead = rule, [], 0, 0

    def handle_error(self, *_):
        """Clients are killed, and cancel requests."""
