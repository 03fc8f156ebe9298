import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class Call:
    method: str
    target: str
    headers: dict
    body: bytes

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    body: object = b""  # bytes, an iterator of bytes, or anything else as JSON
    status: int = 200  # 0 drops the connection
    headers: dict = field(default_factory=dict)


class Server:
    """Answers each request with `self.answer(call)`."""

    def __init__(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def serve(self):
                length = int(self.headers.get("content-length", 0))
                if len(body := self.rfile.read(length)) < length:  # the client was killed
                    return
                headers = {key.lower(): value for key, value in self.headers.items()}
                reply = outer.answer(Call(self.command, self.path, headers, body))
                with suppress(ConnectionError):
                    self.send(reply)

            def send(self, reply):
                if not reply.status:
                    return
                content, headers = reply.body, dict(reply.headers)
                if isinstance(content, dict | list):
                    content, headers["Content-Type"] = json.dumps(content).encode(), "application/json"
                if isinstance(content, bytes):
                    headers["Content-Length"], content = len(content), [content]
                self.send_response(reply.status)
                for key, value in headers.items():
                    self.send_header(key, str(value))
                self.end_headers()
                for part in content if self.command != "HEAD" else ():
                    self.wfile.write(part)

            do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, request, address):
                with suppress(ConnectionError):  # tests kill clients on purpose
                    raise

        self._server = Listener(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
