"""A fake production server: it replies to chats, streams, and can be told to fail."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 11, "completion_tokens": 5}


class EndpointServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.released = threading.Event()  # ends the wait of a request that hangs
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def reset(self):
        self.text = "Good evening, traveller."
        self.finish = "stop"
        self.fault = lambda request: None  # or (status, text, headers), to answer with instead
        self.requests.clear()

    def fail(self, status, text="", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        self.fault = lambda _: (status, text, headers)

    def hang(self):
        self.fault = lambda _: self.released.wait() and None

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = {"body": body, "key": self.headers["Authorization"], "path": self.path}
        self.server.requests.append(request)
        answer = self.stream if body.get("stream") else self.completion
        status, text, headers = self.server.fault(request) or answer()
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    def completion(self):
        choice = {"message": {"content": self.server.text}, "finish_reason": self.server.finish}
        return 200, json.dumps({"choices": [choice], "usage": USAGE}), {}

    def stream(self):
        choices = [{"delta": {"content": character}} for character in self.server.text]
        choices.append({"delta": {}, "finish_reason": self.server.finish})
        chunks = [*({"choices": [each]} for each in choices), {"choices": [], "usage": USAGE}]
        events = [*map(json.dumps, chunks), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        return 200, text, {"Content-Type": "text/event-stream"}

    def log_message(self, *_):
        pass
