"""A fake chat endpoint that can be told to refuse requests or fail."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class JudgeServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.decide = lambda first, second: "Verdict: A" if first > second else "Verdict: B"
        self.refusals = []  # (status, text, headers) for the next requests; None lets one pass
        self.requests = []
        # `shutdown` blocks for up to one poll interval.
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        received = {"key": self.headers["Authorization"], "path": self.path}
        self.server.requests.append(body | received | {"headers": dict(self.headers)})
        refusal = self.server.refusals.pop(0) if self.server.refusals else None
        status, text, headers = refusal or (200, self.completion(body), {})
        self.send_response(status)
        for name, value in {"Content-Length": len(text.encode()), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def completion(self, body):
        case = json.loads(body["messages"][-1]["content"])
        content = self.server.decide(case["reply_A"], case["reply_B"])
        return json.dumps({"choices": [{"message": {"role": "assistant", "content": content}}]})

    def log_message(self, *_):
        pass
