"""Ways to make a store fail: a proxy that injects faults, and processes that die in mid-operation."""

import multiprocessing
import os
import random
import signal
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.files.hashing import hash_files
from nibbleflow.registry import gc, promotion
from nibbleflow.registry.registry import Registry
from tests.support.scripted import in_background

STEP_EVENTS = ("os.rename", "os.link", "os.remove", "os.rmdir", "os.mkdir", "open", "http.client.send")
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "nibbleflow.registry.storage.s3"])


def random_version(folder, seed, megabytes=0):
    """Fill a new folder with random files, and return its manifest. The registry needs no real weights."""
    folder.mkdir()
    rng = random.Random(seed)
    for name, size in {"a.bin": 1000, "empty": 0, "big one.bin": (megabytes << 20) + 7}.items():
        (folder / name).write_bytes(rng.randbytes(size))
    return Manifest(weight_version="w", files=hash_files(folder, [path.name for path in folder.iterdir()]))


def push_versions(registry, folder, count):
    """Push that many small versions of the model "m", and list them."""
    versions = []
    for seed in range(count):
        manifest = random_version(folder / f"version-{seed}", seed)
        registry.push(folder / f"version-{seed}", "m", manifest)
        versions.append(manifest.version)
    return versions


def run_operation(operation, store, folder, manifest):
    """Run "push", "promote" or "gc" on the model "m"."""
    registry = Registry(store)
    if operation == "push":
        registry.push(folder, "m", manifest)
    elif operation == "promote":
        promotion.promote(registry, "m", manifest.version, "production", "test")
    else:
        gc.GarbageCollector(registry, "m", keep=0, keep_days=0).run(dry_run=False)


def _run_until_step(fatal_step, environment, steps_begun, *arguments):
    os.environ.update(environment)
    steps = count(1)
    store = arguments[1]

    def hook(event, details):
        if event in STEP_EVENTS and (event == "http.client.send" or str(details[0]).startswith(store)):
            step = next(steps)
            steps_begun.value = step
            if step == fatal_step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    run_operation(*arguments)


def killed_at(step, *arguments):
    """Run `run_operation(*arguments)` in a process that is killed at that step on files or sockets.

    Return whether it was killed, and how many steps it began.
    """
    steps_begun = PROCESSES.Value("i", 0, lock=False)
    process = PROCESSES.Process(
        target=_run_until_step, args=(step, dict(os.environ), steps_begun, *arguments)
    )
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0, steps_begun.value


class S3Error(NamedTuple):
    """A refusal in S3's own format."""

    status: int
    code: str


def _signed_again(method, url, headers, body):
    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(boto3.Session().get_credentials(), "s3", os.environ["AWS_DEFAULT_REGION"]).add_auth(request)
    return dict(request.headers)


@contextmanager
def proxy_to(endpoint, choose_fault=lambda *_: None, ignored_header=None):
    """Yield the URL of a proxy to `endpoint` that injects faults.

    `choose_fault(method, path, size)` gives None for no fault, an HTTP status, an `S3Error`, "before" or
    "after" to hang up before or after the request is relayed, or "half" to cut the reply short.
    `ignored_header` is taken out of every request.
    """

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def relay(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            fault = choose_fault(self.command, self.path, len(body))
            self.close_connection = fault is not None
            if isinstance(fault, int):
                self.send_error(fault)
            if isinstance(fault, S3Error):
                self.send_s3_error(fault)
            if isinstance(fault, int | S3Error) or fault == "before":
                return
            upstream = HTTPConnection(endpoint.removeprefix("http://"))
            headers = {name: value for name, value in self.headers.items() if name != "Expect"}
            if headers.pop(ignored_header, None):
                headers = _signed_again(self.command, endpoint + self.path, headers, body)
            upstream.request(self.command, self.path, body, headers)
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

        def send_s3_error(self, error):
            content = f"<Error><Code>{error.code}</Code><Message>No.</Message></Error>".encode()
            self.send_response_only(error.status)
            self.send_header("Content-Length", len(content))
            self.send_header("Connection", "close")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(content)

        do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

        def log_message(self, *_):
            pass

    with in_background(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as url:
        yield url
