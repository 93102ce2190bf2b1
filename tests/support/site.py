"""A web site on loopback."""

import base64
import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    """`pages` maps a path to HTML, or to a function of the request. Any WebSocket is accepted.

    `requests` lists what was asked for, and `connections` counts even those that asked for nothing.
    """

    def __init__(self, host):
        super().__init__((host, 0), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.pages, self.requests, self.connections = {}, [], 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, request, client_address):
        self.connections += 1
        return True


def redirect(url):
    return lambda request: request.answer(302, {"Location": url})


def attachment(name, data):
    return lambda request: request.answer(
        200, {"Content-Disposition": f'attachment; filename="{name}"'}, data
    )


def silence(request):
    request.server.closing.wait()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        self.server.requests.append(self.path)
        page = self.server.pages.get(self.path.partition("?")[0], "Nothing here")
        if key := self.headers["Sec-WebSocket-Key"]:
            proof = base64.b64encode(
                hashlib.sha1(f"{key}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode()).digest()
            )
            self.protocol_version = "HTTP/1.1"
            self.answer(
                101, {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Accept": proof.decode()}
            )
        elif callable(page):
            page(self)
        else:
            self.answer(200, {"Content-Type": "text/html; charset=utf-8"}, page.encode())

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
