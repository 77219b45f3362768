"""Ways to make a store fail: a proxy that spoils S3's replies, and processes that die in mid-operation."""

import multiprocessing
import os
import random
import signal
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.files.hashing import hash_files
from nibbleflow.registry import gc, promotion
from nibbleflow.registry.registry import Registry
from tests.support.scripted import in_background

STEPS = ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "open", "http.client.send")
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "nibbleflow.registry.storage.s3"])


def random_version(folder, seed, megabytes=0):
    """The registry does not care that these are no weights."""
    folder.mkdir()
    rng = random.Random(seed)
    for name, size in {"a.bin": 1000, "empty": 0, "big one.bin": (megabytes << 20) + 7}.items():
        (folder / name).write_bytes(rng.randbytes(size))
    return Manifest(weight_version="w", files=hash_files(folder, [path.name for path in folder.iterdir()]))


def operate(operation, store, folder, manifest):
    registry = Registry(store)
    if operation == "push":
        registry.push(folder, "m", manifest)
    elif operation == "promote":
        promotion.promote(registry, "m", manifest.version, "production", "test")
    else:
        gc.Collector(registry, "m", keep=0, keep_days=0).run(dry=False)


def _until_step(last, environment, counted, *arguments):
    os.environ.update(environment)
    steps = count(1)
    store = arguments[1]

    def hook(event, details):
        if event in STEPS and (event == "http.client.send" or str(details[0]).startswith(store)):
            counted.value = step = next(steps)
            if step == last:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    operate(*arguments)


def killed_at(step, *arguments):
    """Returns whether it was killed, and how many steps on files or sockets it began."""
    counted = PROCESSES.Value("i", 0, lock=False)
    process = PROCESSES.Process(target=_until_step, args=(step, dict(os.environ), counted, *arguments))
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0, counted.value


@contextmanager
def proxy_to(endpoint, spoil):
    """`spoil(method, path, size)` gives None, a status, "before" or "after" to hang up, or "half"."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            fault = spoil(self.command, self.path, len(body))
            self.close_connection = fault is not None
            if isinstance(fault, int):
                self.send_error(fault)
            if isinstance(fault, int) or fault == "before":
                return
            upstream = HTTPConnection(endpoint.removeprefix("http://"))
            upstream.request(
                self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"}
            )
            reply = upstream.getresponse()
            content = reply.read()
            upstream.close()
            if fault != "after":
                self.send_response_only(reply.status)
                for name, value in reply.getheaders():
                    if name.lower() not in ("transfer-encoding", "connection"):
                        self.send_header(name, value)
                if not reply.getheader("content-length"):
                    self.send_header("Content-Length", len(content))
                self.end_headers()
                self.wfile.write(content[: len(content) // 2] if fault == "half" else content)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

        def log_message(self, *_):
            pass

    with in_background(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url
