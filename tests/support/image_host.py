"""A web server on a loopback address, which notes every connection and request that it gets."""

import ssl
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread


class ImageHost(ThreadingHTTPServer):
    """A context manager. `certificate` is the paths of one and of its key, for https."""

    request_queue_size = 128

    def __init__(self, host="127.0.0.1", certificate=None):
        super().__init__((host, 0), _Handler)
        self.address, self.scheme = f"{host}:{self.server_port}", "https" if certificate else "http"
        self.connections, self.requests, self.replies = 0, [], {}
        self.released = Event()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def offer(self, body=b"", status=200, *, stalls=False, **headers):
        """The URL of this reply. One that `stalls` does not end its body until `released`."""
        self.replies[path := f"/{len(self.replies)}"] = status, headers, body, stalls
        return f"{self.scheme}://{self.address}{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, {k.lower(): v for k, v in self.headers.items()}))
        status, headers, body, stalls = self.server.replies[self.path.partition("?")[0]]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        with suppress(OSError):  # the client has had enough
            self.end_headers()
            self.wfile.write(body)
        if stalls:
            self.server.released.wait()

    def log_message(self, *_):
        pass
