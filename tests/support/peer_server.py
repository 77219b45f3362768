"""A stand-in for SGLang 0.5.17's and vLLM 0.26's servers, with the shapes of their flags, replies and logs.

`tests.support.peers` installs it under their module names. It answers every sum correctly.
"""

import argparse
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

IS_VLLM = __package__.startswith("vllm")
STUBBORN_WORKER = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(600)"
CAUSE = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"

parser = argparse.ArgumentParser()
if IS_VLLM:
    parser.add_argument("--model")
    parser.add_argument("--tensor-parallel-size", dest="tp_size", type=int)
    parser.add_argument("--disable-uvicorn-access-log", action="store_true")
else:
    parser.add_argument("--model-path", dest="model")
    parser.add_argument("--tp-size", type=int)
    parser.add_argument("--log-level-http")
parser.add_argument("--served-model-name")
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--dtype")
parser.add_argument("--fail-at", choices=["start", "question", "logprobs"])
parser.add_argument("--pretend", type=json.loads, default={})
args = parser.parse_args()
vars(args).update(args.pretend)
has_failed = threading.Event()


def fail():
    if has_failed.is_set():
        return
    has_failed.set()
    prefix = "\x1b[0;36m(EngineCore pid=7)\x1b[0;0m ERROR 12-26 10:00:00 [core.py:1108] " if IS_VLLM else ""
    lines = [prefix + line for line in ("Traceback (most recent call last):", "  File 'a.py'", CAUSE, "")]
    lines += [f"[2026-12-26 10:00:01] Shutting down, step {step}" for step in range(60)]
    print("\n".join([*lines, "RuntimeError: Engine core initialization failed. See root cause above."]))
    threading.Timer(0.3, os._exit, [1]).start()


def top_tokens():
    return [(-math.log(2) * (rank + 1), rank, f"t{rank}") for rank in range(20)]


def answer(prompt):
    return "#### " + str(int(re.findall(r"(\d+) \+", prompt)[-1]) + 1)


def sglang(route, body):
    if route in ("/get_model_info", "/model_info"):
        return {"model_path": args.model, "weight_version": "default", "is_generation": True}
    if route == "/server_info":
        return {"version": "0.5.17", "quantization": None}
    if route != "/generate":
        return None
    meta = {"finish_reason": {"type": "stop"}, "completion_tokens": 2, "weight_version": "default"}
    if not body.get("return_logprob"):
        return [{"text": answer(text), "meta_info": meta} for text in body["text"]]
    words = body["text"].split()
    meta["input_token_logprobs"] = [[-1.0, 99, word] for word in words]
    meta["input_top_logprobs"] = [None] + [top_tokens()] * (len(words) - 1)
    return {"text": "", "meta_info": meta}


def vllm(route, body):
    if route == "/version":
        return {"version": "0.26.0"}
    if route != "/v1/completions" or body["model"] != args.served_model_name:
        return None
    if not body.get("echo"):
        return {"choices": [{"text": answer(body["prompt"]), "finish_reason": "stop"}]}
    top = {token_id: {"logprob": value, "decoded_token": text} for value, token_id, text in top_tokens()}
    positions = [{99: {"logprob": -30.0, "decoded_token": word}} | top for word in body["prompt"].split()]
    return {"choices": [{"finish_reason": "length", "prompt_logprobs": [None, *positions[1:]]}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
        if body and args.fail_at == ("logprobs" if {"echo", "return_logprob"} & body.keys() else "question"):
            fail()
        if self.path == "/health":
            reply = {}
        elif self.path == "/v1/models":
            root = args.model if IS_VLLM else args.served_model_name
            owner = "vllm" if IS_VLLM else "sglang"
            reply = {"data": [{"id": args.served_model_name, "root": root, "owned_by": owner}]}
        else:
            reply = (vllm if IS_VLLM else sglang)(self.path, body)
        status = 404 if reply is None else 200
        self.send_response(500 if has_failed.is_set() else status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


worker = subprocess.Popen([sys.executable, "-c", STUBBORN_WORKER], start_new_session=True)
launch = vars(args) | {
    "pids": [os.getpid(), worker.pid],
    "sees_nibbleflow": importlib.util.find_spec("nibbleflow") is not None,
    "keys": [name for name in os.environ if name.endswith("API_KEY")],
}
with Path(os.environ["LAUNCHES"]).open("a") as launches:
    print(json.dumps(launch), file=launches)
print("[2026-12-26 10:00:00] Ignore import error when loading a model: ImportError: harmless")
if args.fail_at == "start":
    fail()
    time.sleep(60)
Server((args.host, args.port), Handler).serve_forever()
