"""A reverse proxy on loopback, with TLS if asked, through which a test can watch or spoil replies."""

import contextlib
import http.client
import http.server
import threading


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, self.headers, self.body, self.client_address))
        self.server.handle(self)

    do_GET = do_POST

    def forward(self, path=None):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(self.command, path or self.path, self.body, dict(self.headers))
            reply = upstream.getresponse()
            return (
                reply.status,
                reply.read(),
                {key: value for key, value in reply.getheaders() if key != "Content-Length"},
            )

    def reply(self, status, body, headers=None, announce=None):
        self.send_response(status)
        for header in {**(headers or {}), "Content-Length": announce or len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def proxy(upstream, handle=None, tls=None, port=0):
    """Yields the server: `address`, and `seen` with each request's path, headers, body and peer."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), _Handler) as server:
        server.upstream, server.seen = upstream, []
        server.handle = handle or (lambda request: request.reply(*request.forward()))
        server.address = f"127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
