"""A server on loopback whose answers a test dictates, as SGLang or as an OpenAI-compatible one."""

import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def in_background(server):
    """Yields its URL."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()  # or its thread spins on the closed socket, and slows every later test


@contextmanager
def serving(respond):
    """`respond(path, body, headers)` gives a status and a document, or None to drop the connection."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            if (reply := respond(self.path, json.loads(body or "null"), self.headers)) is not None:
                self.send_response(reply[0])
                self.end_headers()
                self.wfile.write(json.dumps(reply[1]).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 1024

        def handle_error(self, *details):
            if not isinstance(sys.exception(), ConnectionError):  # a run that fails hangs up on the rest
                super().handle_error(*details)

    with in_background(Server(("127.0.0.1", 0), Handler)) as url:
        yield url


class Script:
    """`say(n)` answers the question `n + 1?` with a text, or with a dict that also overrides the rest."""

    def __init__(self, say, native=True):
        self.say = say
        self.native = native
        self.bodies = []
        self.path = "model"

    def __call__(self, path, body, headers):
        if path == "/get_model_info" and self.native:
            return 200, {"model_path": self.path, "weight_version": "v1"}
        if path == "/v1/models":
            return 200, {"data": [{"id": "model"}]}
        if body is None:
            return 404, {}
        self.bodies.append(body)
        if path == "/generate":
            if body.get("return_logprob"):
                return 400, {"error": {"message": "no logprobs here"}}
            is_batch = isinstance(body["text"], list)
            replies = [self._generated(text) for text in (body["text"] if is_batch else [body["text"]])]
            return 200, replies if is_batch else replies[0]
        said = self._said(body.get("prompt") or body["messages"][-1]["content"])
        choice = {
            "text": said["text"],
            "message": {"content": said["text"]} | said,
            "finish_reason": said["ending"],
        }
        version = {"metadata": {"weight_version": said["version"]}} if self.native else {}
        return 200, {"choices": [choice], "usage": {"completion_tokens": 2}, **version}

    def _said(self, prompt):
        said = self.say(int(re.findall(r"(\d+) \+", prompt)[-1]))
        return {"text": "", "ending": "stop", "version": "v1"} | (
            {"text": said} if isinstance(said, str) else said
        )

    def _generated(self, prompt):
        said = self._said(prompt)
        meta = {
            "finish_reason": {"type": said["ending"]},
            "weight_version": said["version"],
            "completion_tokens": 2,
        }
        return {"text": said["text"], "meta_info": meta}


def knowing(right):
    return lambda n: f"#### {n + 1}" if n in right else "?"
