"""An HTTP proxy in front of an S3 server, which counts requests and injects faults."""

import contextlib
import dataclasses
import socket
import socketserver
import threading
import time
import urllib.parse

CUT_REQUEST = "cut the request"
CUT_REPLY = "cut the reply"
LOSE_REPLY = "lose the reply"


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict
    start: float
    end: float = float("inf")
    status: int = 0
    reply_bytes: int = 0

    @property
    def name(self):
        return urllib.parse.unquote(self.target.partition("?")[0].rpartition("/")[2])

    @property
    def query(self):
        return dict(urllib.parse.parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def body_bytes(self):
        return int(self.headers.get("content-length", 0))


def error_reply(status, code, **headers):
    body = f"<?xml version='1.0'?><Error><Code>{code}</Code><Message>Injected</Message></Error>"
    return status, {name.replace("_", "-"): value for name, value in headers.items()}, body


def round_trips(requests):
    """The length of the longest chain in which each began after the one before it had ended."""
    count, free_from = 0, 0.0
    for request in sorted(requests, key=lambda each: each.end):
        if request.start >= free_from:
            count, free_from = count + 1, request.end
    return count


def _read_head(stream):
    first = stream.readline().decode()
    lines = iter(lambda: stream.readline().decode().strip(), "")
    return first, {name.lower(): value.strip() for name, value in (n.split(":", 1) for n in lines)}


def _head(first, headers):
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{first}{lines}\r\n".encode()


class _Connection(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.buffer = memoryview(bytearray(1 << 20))
        self.upstream = {}
        with contextlib.ExitStack() as self.cleanup, contextlib.suppress(OSError, EOFError):
            while self.serve_one():
                pass

    def copy(self, source, sink, count):
        while count > 0:
            got = source.readinto1(self.buffer[:count])
            if not got:
                raise EOFError
            if sink:
                sink.sendall(self.buffer[:got])
            count -= got

    def copy_chunks(self, source, sink):
        total, size = 0, 1
        while size:
            line = source.readline()
            size = int(line, 16)
            total += size
            if sink:
                sink.sendall(line)
            self.copy(source, sink, size + 2)
        return total

    def connect(self, port):
        if port not in self.upstream:
            server = self.cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.upstream[port] = server, self.cleanup.enter_context(server.makefile("rb"))
        return self.upstream[port]

    def serve_one(self):
        first, headers = _read_head(self.rfile)
        if not first:
            return False
        request = Request(*first.split()[:2], headers, time.monotonic())
        if headers.get("expect"):
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self.server.log.append(request)
        time.sleep(self.server.latency)
        fault = self.server.rule(request)
        if fault == CUT_REQUEST:
            self.copy(self.rfile, None, request.body_bytes // 2)
            return False
        if isinstance(fault, tuple):
            request.status, more, body = fault
            self.copy(self.rfile, None, request.body_bytes)
            head = _head(f"HTTP/1.1 {request.status} X\r\n", more | {"content-length": len(body)})
            self.wfile.write(head + (b"" if request.method == "HEAD" else body.encode()))
            return True
        return self.forward(first, request, fault)

    def forward(self, first, request, fault):
        server, replies = self.connect(self.server.upstream)
        server.sendall(_head(first, request.headers))
        self.copy(self.rfile, server, request.body_bytes)
        first, headers = _read_head(replies)
        if " 100 " in first:
            first, headers = _read_head(replies)
        if not first:
            return False
        request.status = int(first.split()[1])
        request.end = time.monotonic()
        if callable(fault):
            fault = fault()
        if fault == LOSE_REPLY:
            return False
        self.wfile.write(_head(first, headers))
        if request.method == "HEAD":
            return True
        if "transfer-encoding" in headers:
            request.reply_bytes = self.copy_chunks(replies, self.connection)
        else:
            request.reply_bytes = int(headers.get("content-length", 0))
            self.copy(replies, self.connection, request.reply_bytes >> (fault == CUT_REPLY))
        return fault != CUT_REPLY and headers.get("connection") != "close"


class Proxy(socketserver.ThreadingTCPServer):
    """`rule(request)` may change the headers, and returns None or a fault: one of the constants,
    an `error_reply`, or a function that is called between the server's reply and the client's.
    """

    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 256

    def __init__(self, port, upstream, tls=None):
        super().__init__(("127.0.0.1", port), _Connection)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.reset(upstream)

    def reset(self, upstream):
        self.upstream, self.latency, self.rule, self.log = upstream, 0, lambda request: None, []

    def take_log(self):
        log, self.log = self.log, []
        return log

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()
