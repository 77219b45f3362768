"""A server on loopback whose answers a test dictates, as SGLang or as an OpenAI-compatible one."""

import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def in_background(server):
    """Run an HTTP server in a thread, and yield its URL."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()  # or its thread spins on the closed socket, and slows every later test


@contextmanager
def serving(respond):
    """Yield the URL of a JSON server that answers with `respond`.

    `respond(path, body, headers)` gives a status and a document, or None to drop the connection.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            reply = respond(self.path, json.loads(body or "null"), self.headers)
            if reply is not None:
                status, document = reply
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(document).encode())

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
    """A `respond` function for `serving` that plays a model server.

    `answer(n)` answers the question `n + 1?` with a text, or with a dict that may also set the finish
    reason ("ending") and the weight version ("version").
    """

    def __init__(self, answer, is_sglang=True):
        self.answer = answer
        self.is_sglang = is_sglang
        self.bodies = []
        self.path = "model"

    def __call__(self, path, body, headers):
        if path == "/get_model_info" and self.is_sglang:
            return 200, {"model_path": self.path, "weight_version": "v1"}
        if path == "/v1/models":
            return 200, {"data": [{"id": "model"}]}
        if body is None:
            return 404, {}
        self.bodies.append(body)
        if path == "/generate":
            if body.get("return_logprob"):
                return 400, {"error": {"message": "no logprobs here"}}
            if isinstance(body["text"], list):
                return 200, [self._generate_reply(text) for text in body["text"]]
            return 200, self._generate_reply(body["text"])
        scripted = self._scripted_reply(body.get("prompt") or body["messages"][-1]["content"])
        choice = {
            "text": scripted["text"],
            "message": {"content": scripted["text"]} | scripted,
            "finish_reason": scripted["ending"],
        }
        reply = {"choices": [choice], "usage": {"completion_tokens": 2}}
        if self.is_sglang:
            reply["metadata"] = {"weight_version": scripted["version"]}
        return 200, reply

    def _scripted_reply(self, prompt):
        n = int(re.findall(r"(\d+) \+", prompt)[-1])
        scripted = self.answer(n)
        if isinstance(scripted, str):
            scripted = {"text": scripted}
        return {"text": "", "ending": "stop", "version": "v1"} | scripted

    def _generate_reply(self, prompt):
        scripted = self._scripted_reply(prompt)
        meta = {
            "finish_reason": {"type": scripted["ending"]},
            "weight_version": scripted["version"],
            "completion_tokens": 2,
        }
        return {"text": scripted["text"], "meta_info": meta}


def knowing(known):
    """Return an `answer` function that is right exactly for the questions whose n is in `known`."""
    return lambda n: f"#### {n + 1}" if n in known else "?"
