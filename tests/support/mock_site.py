"""A mock web site on loopback that records its requests."""

from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.mock_llm import serve_in_thread


class _PageHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.headers["Host"], self.path))
        page = self.server.pages.get(self.path.partition("?")[0], (404, {}, ""))
        status, headers, text = (200, {}, page) if isinstance(page, str) else page
        self.send_response(status)
        for name, value in ({"Content-Type": "text/html; charset=utf-8"} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def serve_site(pages):
    """Return a context manager that serves `pages`, which maps a path to HTML or to (status, headers, body).

    The yielded server has `address`, `url` and `requests`, the (Host header, path) of each request.
    """
    server = ThreadingHTTPServer(("127.0.0.1", 0), _PageHandler)
    server.pages = pages
    server.requests = []
    server.address = f"127.0.0.1:{server.server_port}"
    server.url = f"http://{server.address}"
    return serve_in_thread(server)
