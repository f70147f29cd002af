"""A fake Hub whose repos can be private, slow or down."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/?]+)(?:/revision/(?P<revision>[^/?]+))?(\?.*)?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<name>[^?]+)")


@dataclass
class Repo:
    folder: Path
    token: str | None = None
    gated: bool = False
    outages: int = 0  # this many requests get `outage_status`
    outage_status: int = 503
    listed: str = "always"  # or "without revision", or "never", as on some mirrors
    xet_outages: int = 0  # this many downloads of weights are sent to a Xet store that is down
    open: threading.Event = field(default_factory=threading.Event)  # weights block until set
    asked_for_weights: threading.Event = field(default_factory=threading.Event)
    responsive: threading.Event = field(default_factory=threading.Event)  # clear it to hang
    requests: int = 0
    downloads: list[str] = field(default_factory=list)

    @property
    def blobs(self):
        files = sorted(self.folder.iterdir())
        return {
            file.name: _blob(file, file.stat().st_ctime_ns, file.stat().st_size) for file in files
        }

    @property
    def commit(self):
        return hashlib.sha1(json.dumps(self.blobs).encode()).hexdigest()


@cache
def _blob(file, changed, size):
    """`changed` and `size` only invalidate the cache."""
    return hashlib.sha1(file.read_bytes()).hexdigest()


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        # `shutdown` blocks for up to one poll interval.
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def publish(self, name, folder, held=False, **options):
        self.repos[name] = repo = Repo(folder, **options)
        repo.responsive.set()
        if not held:
            repo.open.set()
        return repo


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/xet"):
            return self.serve_xet()
        info = _INFO.fullmatch(self.path)
        file = _FILE.fullmatch(self.path)
        route = info or file
        repo = route and self.server.repos.get(route["repo"])
        if not repo:
            return self.refuse(401, "RepoNotFound")
        repo.requests += 1
        if not repo.responsive.is_set():
            repo.responsive.wait(300)
            return None  # The client has given up by now.
        if repo.outages:
            repo.outages -= 1
            return self.answer(repo.outage_status)
        if repo.token and self.headers["Authorization"] != f"Bearer {repo.token}":
            if not repo.gated:
                return self.refuse(401, "RepoNotFound")
            if file:
                return self.refuse(401, "GatedRepo")
        if route["revision"] not in (None, "main", repo.commit):
            return self.refuse(404, "RevisionNotFound")
        if info and (repo.listed == "never" or (repo.listed != "always" and info["revision"])):
            return self.answer(404)
        return self.send_file(repo, file["name"]) if file else self.send_info(route["repo"], repo)

    do_HEAD = do_GET

    def send_info(self, name, repo):
        siblings = [{"rfilename": file, "blobId": blob} for file, blob in repo.blobs.items()]
        self.answer(
            200, json.dumps({"id": name, "sha": repo.commit, "siblings": siblings}).encode()
        )

    def send_file(self, repo, name):
        if name not in repo.blobs:
            return self.refuse(404, "EntryNotFound")
        content = (repo.folder / name).read_bytes()
        headers = {"ETag": f'"{repo.blobs[name]}"', "X-Repo-Commit": repo.commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self.answer(206, content[int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "HEAD" and repo.xet_outages and name.endswith(".safetensors"):
            repo.xet_outages -= 1
            headers["X-Xet-Hash"] = hashlib.sha256(content).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet/token"
        if self.command == "GET":
            repo.downloads.append(name)
            if name.endswith(".safetensors"):
                repo.asked_for_weights.set()
                repo.open.wait(300)
        return self.answer(200, content, headers)

    def serve_xet(self):
        """The headers are those that huggingface_hub's `utils/_xet.py` reads."""
        if self.path != "/xet/token":
            return self.answer(503)
        headers = {
            "X-Xet-Cas-Url": f"{self.server.url}/xet",
            "X-Xet-Access-Token": "xet-secret",
            "X-Xet-Token-Expiration": 2**32,
        }
        return self.answer(200, headers=headers)

    def refuse(self, status, code):
        self.answer(status, headers={"X-Error-Code": code})

    def answer(self, status, content=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
