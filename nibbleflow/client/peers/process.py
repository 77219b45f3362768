"""A running SGLang or vLLM, and the proof of what it serves."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from nibbleflow.checkpoint.description import read_config, read_declaration
from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.manifest import Provenance, build_manifest, hash_mismatch, read_manifest
from nibbleflow.checkpoint.tokenizer import tokenizer_identity
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.peers import supervisor
from nibbleflow.client.peers.commands import Peer
from nibbleflow.client.peers.installation import Installation
from nibbleflow.client.process import EXIT_TIMEOUT_SECONDS, ServerProcess
from nibbleflow.errors import CheckpointError, Fault, NibbleflowError

# A peer binds its port minutes after it is chosen, so it lies below those that the system hands out.
PORTS = range(20_000, 30_000)
PORTS_TRIED = 100
LAST_LINES_SHOWN = 5


class PeerProcess(ServerProcess):
    """A peer on a loopback port, under a supervisor that ends all of its processes with the flow.

    A peer neither checks nor names the weights that it loads. So the folder is hashed here, and the server
    must report that folder, under a name that no other server has.
    """

    def __init__(
        self,
        peer: Peer,
        installation: Installation,
        description: str,
        folder: Path,
        tp_size: int,
        extra_arguments: list[str],
        lock: int | None,
    ) -> None:
        self.description = description
        self.weight_version = _checked_weight_version(folder)
        self.tokenizer = tokenizer_identity(folder)
        self.quantization = read_declaration(folder, read_config(folder))
        self.served_name = f"{self.weight_version}-{uuid4().hex[:8]}"
        self._folder = folder.absolute()
        port = _free_port()
        arguments = peer.arguments(str(self._folder), self.served_name, port, tp_size, extra_arguments)
        order = {"command": [installation.python, *arguments], "environment": installation.environment}
        super().__init__(
            f"{peer.title} {installation.version}",
            f"http://127.0.0.1:{port}",
            [sys.executable, "-P", "-m", supervisor.__name__],
            [] if lock is None else [lock],
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # `wait_until_ready` says why it has ended
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def wait_until_ready(self) -> EngineClient:
        """Wait until the server is healthy, and check that it serves the folder."""
        client = super().wait_until_ready()
        server = client.identify()
        if self.served_name not in server.model_names:
            raise NibbleflowError(f"Another server than the launched {self.title} answers at {self.url}.")
        if not server.model_path or Path(server.model_path).resolve() != self._folder.resolve():
            raise NibbleflowError(f"{self.title} serves {server.model_path}, not {self._folder}.")
        return client

    def _end_process(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        if self._process.returncode != 0:  # the supervisor did not finish its work
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._await_killed_process()

    def _cause(self) -> str:
        if not self._log.errors:
            return self._log.tail
        last_lines = self._log.tail.splitlines()[-LAST_LINES_SHOWN:]
        return "\n".join([self._log.errors, "Its log ends:", *last_lines])


def _checked_weight_version(folder: Path) -> str:
    """Hash a folder's weights, and raise CheckpointError if any file differs from the folder's manifest."""
    found = build_manifest(open_weights(folder), Provenance())
    recorded = read_manifest(folder) or found
    faults = [
        hash_mismatch(name) if name in found.files else Fault(name, "missing")
        for name, record in recorded.files.items()
        if found.files.get(name) != record
    ]
    if faults:
        raise CheckpointError(folder, faults)
    return found.weight_version


def _free_port() -> int:
    for port in random.SystemRandom().sample(PORTS, PORTS_TRIED):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise NibbleflowError(f"No loopback port from {PORTS.start} to {PORTS.stop - 1} is free.")
