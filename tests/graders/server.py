"""A server on loopback that answers as a test tells it to."""

import json
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread


def completion(text, **more):
    return 200, {"choices": [{"message": {"role": "assistant", "content": text}, **more}]}


class Server(ThreadingHTTPServer):
    """`respond(body)` gives a status, a body and perhaps headers. A list is given out in turn."""

    request_queue_size = 128

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.respond = respond if callable(respond) else lambda _: respond.pop(0)
        self.requests, self.busy, self.most_busy, self.lock = [], 0, 0, Lock()
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(
                {"path": self.path, "body": body, "key": self.headers["Authorization"], "at": time.time()}
            )
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        status, content, *headers = server.respond(body)
        with server.lock:
            server.busy -= 1
        with suppress(OSError):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            while content == "trickle":
                self.wfile.write(b" ")
                time.sleep(0.05)
            self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    def log_message(self, *_):
        pass
