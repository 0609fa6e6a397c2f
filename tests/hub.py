"""As much of the Hub's HTTP interface as an upload uses, on loopback."""

import base64
import json
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote, urlsplit


class Hub(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private = None
        self.branches = defaultdict(dict)
        self.refuses = False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            files = self.server.branches[self.branch]
            self.answer([{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files])
        else:
            self.answer({"id": "me/model", "private": self.server.private})

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/repos/create":
            if hub.private is None:
                settings = json.loads(body)
                hub.private = settings.get("private") or settings.get("visibility") == "private"
            self.answer({"url": f"{hub.url}/me/model"})
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": each["path"]} | modes for each in json.loads(body)["files"]]})
        elif "/commit/" in self.path and hub.refuses:
            self.answer({"error": "Storage quota exceeded"}, 403)
        elif "/commit/" in self.path:
            for change in map(json.loads, body.splitlines()):
                if change["key"] == "file":
                    hub.branches[self.branch][change["value"]["path"]] = base64.b64decode(
                        change["value"]["content"]
                    )
                elif change["key"] == "deletedFile":
                    del hub.branches[self.branch][change["value"]["path"]]
            self.answer({"commitUrl": f"{hub.url}/me/model/commit/0", "commitOid": "0"})
        else:
            self.answer({})

    @property
    def branch(self):
        return unquote(urlsplit(self.path).path.rpartition("/")[2])

    def answer(self, content, status=200):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
