"""An HTTP proxy on loopback that counts requests, and makes chosen ones go wrong."""

import contextlib
import enum
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Fault(enum.Enum):
    BUSY = enum.auto()  # 503, which asks for a retry
    DENIED = enum.auto()  # 403, with the request's credentials in the answer, as S3 has them for a bad signature
    STALL = enum.auto()  # no answer, until the client gives up
    CUT_BEFORE = enum.auto()  # the connection ends, and the server never sees the request
    CUT_AFTER = enum.auto()  # the server does what is asked, but its answer is lost
    CUT_BODY = enum.auto()  # half of the answer's body arrives


class Request(NamedTuple):
    method: str
    target: str
    size: int  # of its body

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, headers, body=b"", *, sent=None):
        self.send_response_only(status)
        headers = {name.title(): value for name, value in headers.items()}
        if self.command != "HEAD":
            headers["Content-Length"] = len(body)
        for name in headers.keys() - {"Connection", "Transfer-Encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body[:sent])


class Server(ThreadingHTTPServer):
    """It serves for as long as it is entered."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.port = self.server_address[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients that are killed leave broken connections."""


class _Forwarder(Handler):
    def forward(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        body, request = self.rfile.read(size), Request(self.command, self.path, size)
        proxy.requests.append(request)
        fault = proxy.before(request) if len(body) == size else Fault.CUT_BEFORE
        self.close_connection = fault is not None
        if fault is Fault.BUSY:
            self.answer(503, {}, b"<Error><Code>SlowDown</Code></Error>")
        elif fault is Fault.DENIED:
            self.answer(403, {}, f"<Error><Code>AccessDenied</Code>\n{self.headers}</Error>".encode())
        elif fault is Fault.STALL:
            self.rfile.read(1)
        elif fault is not Fault.CUT_BEFORE:
            status, headers, data = self._ask_upstream(body)
            proxy.sent.append(len(data))
            proxy.after(request)
            if fault is not Fault.CUT_AFTER:
                self.answer(status, headers, data, sent=len(data) // 2 if fault is Fault.CUT_BODY else None)

    def _ask_upstream(self, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)) as link:
            link.request(self.command, self.path, body or None, dict(self.headers))
            response = link.getresponse()
            return response.status, response.headers, response.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


class Proxy(Server):
    """`before` may return a `Fault` for a request. `after` is called when the server has answered it."""

    def __init__(self, upstream):
        super().__init__(_Forwarder)
        self.upstream = upstream
        self.reset()

    def reset(self):
        self.requests, self.sent = [], []
        self.before = self.after = lambda request: None
