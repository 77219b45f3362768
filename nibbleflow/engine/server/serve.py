"""Runs the server: starts the worker, and answers HTTP until either is told to stop."""

import asyncio
import gc
import ipaddress
import logging
import os
import resource
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import uvicorn

from nibbleflow.checkpoint.description import CONFIG, Description, Overrides, describe
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.engine.execution import describe_execution
from nibbleflow.engine.messages import Start, encode
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.server.app import build_app
from nibbleflow.engine.server.intake import Intake
from nibbleflow.engine.server.link import Link
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.text import Detokenizer
from nibbleflow.engine.server.worker_process import WorkerProcess
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.files.small import read_json
from nibbleflow.formats.quantization import QUANTIZATIONS
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate

log = logging.getLogger(__name__)
BACKLOG = 16384
PRIVATE = ("api_key", "admin_api_key", "inherited_socket", "share_gpu", "revision")


def serve(
    worker: WorkerProcess,
    model_path: str,
    engine: EngineOptions,
    server: ServerOptions,
    quantization: str | None = None,
) -> None:
    _allow_many_connections()
    with _bind(server) as listener:
        folder = locate(model_path, engine.store, engine.only(HubOptions)).path
        _check_flags(folder, engine.model_overrides, quantization)
        worker.connection.sendall(
            encode(Start(asdict(engine), model_path, str(folder), server.weight_version))
        )
        arguments = {
            name: value for name, value in (asdict(engine) | asdict(server)).items() if name not in PRIVATE
        }
        intake = Intake(Detokenizer(load_tokenizer(folder)), server)
        asyncio.run(_answer(listener, worker, intake, server, arguments))


def _check_flags(folder: Path, overrides: Overrides, quantization: str | None) -> None:
    """The checkpoint says what it is, so --quantization only has to agree."""
    description = describe(folder, overrides)
    if quantization and not isinstance(description.quantization, QUANTIZATIONS[quantization]):
        remedy = "Leave the flag out" + ", or quantize it with `nibbleflow quantize`" * (
            not description.quantization
        )
        raise UsageError(
            f"--quantization is {quantization}, but the checkpoint is {description.format}. {remedy}."
        )
    if overrides:
        _warn_of_idle_overrides(folder, overrides, description)


def _warn_of_idle_overrides(folder: Path, overrides: dict[str, Any], description: Description) -> None:
    config = read_json(folder, CONFIG) or {}
    for name in (name for name, value in overrides.items() if config.get(name) != value):
        others = {key: value for key, value in overrides.items() if key != name}
        with suppress(NibbleflowError):  # then it is needed
            if describe(folder, others) == description:
                log.warning("--json-model-override-args: %s changes nothing in how this model runs.", name)


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A signal is an ordinary way to stop a server, so it is not raised again afterwards."""
        self.should_exit = True


async def _answer(
    listener: socket.socket,
    worker: WorkerProcess,
    intake: Intake,
    options: ServerOptions,
    arguments: dict[str, Any],
) -> None:
    _, link = await asyncio.get_running_loop().create_unix_connection(
        partial(Link, options), sock=worker.connection
    )
    host, port = listener.getsockname()[:2]
    app = build_app(
        Generator(link, intake), options, arguments | {"port": port}, ipaddress.ip_address(host).is_loopback
    )
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=300,
        timeout_graceful_shutdown=5,
    )
    server = _Server(config)
    link.broken.add_done_callback(lambda _: setattr(server, "should_exit", True))

    async def announce() -> None:
        await link.ready.wait()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(
            "Ready at %s after %.1f s: %s",
            url,
            time.monotonic() - worker.started,
            describe_execution(link.serving()),
        )

    announcing = asyncio.create_task(announce())
    gc.freeze()
    gc.set_threshold(50_000)  # each collection walks the token lists of every waiting request
    await server.serve([listener])
    announcing.cancel()
    if link.broken.done():
        raise NibbleflowError(link.broken.result())


def _bind(options: ServerOptions) -> socket.socket:
    if options.inherited_socket is not None:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        return socket.socket(fileno=options.inherited_socket)
    try:
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        listener = socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise NibbleflowError(
            f"Cannot listen on {options.host}:{options.port} ({error.strerror}). Try another --port."
        ) from None
    return socket.socket(fileno=listener.detach())  # reads the protocol back; asyncio sets TCP_NODELAY by it


def _exit_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
