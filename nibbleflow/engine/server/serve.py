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
from typing import Any

from nibbleflow.checkpoint.description import (
    CONFIG,
    ModelDescription,
    config_errors,
    describe,
    read_config,
    read_declaration,
)
from nibbleflow.checkpoint.tokenizer import load_tokenizer
from nibbleflow.engine.execution import describe_execution
from nibbleflow.engine.messages import StartWorker, encode
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.server.app import build_app
from nibbleflow.engine.server.chat_renderer import ChatRenderer
from nibbleflow.engine.server.detokenizer import Detokenizer
from nibbleflow.engine.server.generation_service import GenerationService
from nibbleflow.engine.server.http_server import BACKLOG, HttpServer
from nibbleflow.engine.server.input_processor import InputProcessor
from nibbleflow.engine.server.options import ServerOptions
from nibbleflow.engine.server.worker_client import WorkerClient
from nibbleflow.engine.server.worker_process import WorkerProcess
from nibbleflow.errors import NibbleflowError, NotBuiltInError, UsageError
from nibbleflow.files.small import read_json
from nibbleflow.formats.quantization import NVFP4_ONLINE, QUANTIZATIONS, Declaration
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate

log = logging.getLogger(__name__)
PROGRESS_SECONDS = 60
# These options are left out of /server_info.
PRIVATE_OPTIONS = (
    "api_key",
    "admin_api_key",
    "inherited_socket",
    "share_gpu",
    "revision",
    "quantizes_online",
)


def serve(
    process: WorkerProcess,
    model_path: str,
    engine: EngineOptions,
    server: ServerOptions,
    quantization: str | None = None,
) -> None:
    """Have the worker load a model, and answer HTTP until a signal comes or the worker fails."""
    _allow_many_connections()
    is_ready = threading.Event()
    threading.Thread(target=_log_until_ready, args=[is_ready, model_path, process], daemon=True).start()
    with _bind(server) as listener:
        folder = locate(model_path, engine.store, engine.only(HubOptions)).path
        _check_flags(folder, engine, quantization)
        start = StartWorker(asdict(engine), model_path, str(folder), server.weight_version)
        process.connection.sendall(encode(start))
        all_options = asdict(engine) | asdict(server)
        launch_args = {name: value for name, value in all_options.items() if name not in PRIVATE_OPTIONS}
        input_processor = InputProcessor(Detokenizer(load_tokenizer(folder)), server)
        asyncio.run(_serve_http(listener, process, input_processor, server, launch_args, is_ready))


def _log_until_ready(is_ready: threading.Event, model_path: str, process: WorkerProcess) -> None:
    """Show that the start goes on. This has a thread, since the event loop begins only after a download."""
    while not is_ready.wait(PROGRESS_SECONDS):
        seconds = time.monotonic() - process.started_at
        log.info("Still fetching, loading or compiling %s after %.0f s", model_path, seconds)


def _check_flags(folder: Path, engine: EngineOptions, quantization: str | None) -> None:
    """Check the flags against the configuration. Only the worker can judge a family that is not built in."""
    overrides = engine.model_overrides
    config = read_config(folder, overrides)
    if quantization and not engine.quantizes_online:
        with config_errors(folder):
            _check_quantization(quantization, read_declaration(folder, config))
    if engine.engine == "reference":
        return
    try:
        description = describe(folder, overrides)
    except NotBuiltInError:
        return
    if overrides:
        _warn_of_unused_overrides(folder, overrides, description)


def _check_quantization(quantization: str, declaration: Declaration | None) -> None:
    """Raise UsageError if --quantization disagrees with the checkpoint, which declares its own format."""
    if declaration is None:
        raise UsageError(
            f"--quantization is {quantization}, but the checkpoint is 16-bit. "
            f"Leave the flag out, make it {NVFP4_ONLINE}, or quantize the model with `nibbleflow quantize`."
        )
    if declaration.kinds.isdisjoint(QUANTIZATIONS[quantization]):
        raise UsageError(
            f"--quantization is {quantization}, but the checkpoint is {declaration.algorithm}. "
            "Leave the flag out."
        )


def _warn_of_unused_overrides(folder: Path, overrides: dict[str, Any], description: ModelDescription) -> None:
    """Warn of each override that differs from config.json and yet changes nothing."""
    config = read_json(folder, CONFIG) or {}
    changed_names = [name for name, value in overrides.items() if config.get(name) != value]
    for name in changed_names:
        other_overrides = {key: value for key, value in overrides.items() if key != name}
        with suppress(NibbleflowError):  # the model cannot be read without this override
            if describe(folder, other_overrides) == description:
                log.warning("--json-model-override-args: %s changes nothing in how this model runs.", name)


async def _serve_http(
    listener: socket.socket,
    process: WorkerProcess,
    input_processor: InputProcessor,
    options: ServerOptions,
    launch_args: dict[str, Any],
    is_ready: threading.Event,
) -> None:
    _, worker = await asyncio.get_running_loop().create_unix_connection(
        partial(WorkerClient, options), sock=process.connection
    )
    host, port = listener.getsockname()[:2]
    service = GenerationService(worker, input_processor, ChatRenderer())
    on_loopback = ipaddress.ip_address(host).is_loopback
    app = build_app(service, options, launch_args | {"port": port}, on_loopback)
    server = HttpServer(app, worker, options.shutdown_timeout)

    async def announce() -> None:
        await worker.ready.wait()
        is_ready.set()
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        log.info(
            "Ready at %s after %.1f s: %s",
            url,
            time.monotonic() - process.started_at,
            describe_execution(worker.require_serving()),
        )

    announcement = asyncio.create_task(announce())
    gc.freeze()
    gc.set_threshold(50_000)  # each collection walks the token lists of every waiting request
    await server.run_on(listener)
    announcement.cancel()
    await service.chat_renderer.close()
    if server.failure:
        raise NibbleflowError(server.failure)


def _bind(options: ServerOptions) -> socket.socket:
    """Open the listening socket, or adopt the one that a parent process opened."""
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
    """Kill this process once its standard input closes, which happens however the parent ends."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGKILL)


def _allow_many_connections() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
