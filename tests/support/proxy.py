"""A reverse proxy on loopback, with TLS if asked, through which a test can watch or spoil replies."""

import contextlib
import http.client
import http.server
import threading
from typing import NamedTuple


class Seen(NamedTuple):
    path: str
    headers: http.client.HTTPMessage
    body: bytes
    peer: tuple


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.path, self.headers, self.body, self.client_address))
        with contextlib.suppress(BrokenPipeError):  # the client has given up
            self.server.handle(self)

    do_GET = do_HEAD = do_PUT = do_DELETE = do_POST

    def forward(self, path=None):
        """Returns the status, the body and the headers of the upstream's reply."""
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, path or self.path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            headers = dict(reply.getheaders())
            if self.command != "HEAD":
                headers.pop("Content-Length", None)
            return reply.status, reply.read(), headers

    def relay(self, path=None):
        self.reply(*self.forward(path))

    def reply(self, status, body, headers=None, announce=None):
        """`announce` is a Content-Length to claim in place of the true one."""
        self.send_response(status)
        for header in {"Content-Length": announce or len(body), **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy(upstream, handle=None, tls=None, port=0):
    """Yields the server, which has an `address` and lists the requests in `seen`. `handle` answers each of them."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.upstream = upstream
        server.seen = []
        server.handle = handle or _Handler.relay
        server.address = f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
