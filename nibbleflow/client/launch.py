"""Starts nibbleflow's own server as a child process that cannot outlive its parent."""

import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from nibbleflow.client.process import ServerProcess
from nibbleflow.options.common import Device


class EngineProcess(ServerProcess):
    """`nibbleflow serve` on a free loopback port.

    `lock` is the descriptor from `gpu_lock`, for the child to inherit.
    """

    def __init__(
        self, folder: Path, device: Device = "auto", flags: Sequence[str] = (), lock: int | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:  # bound here, so no one can take the port
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            command = [sys.executable, "-P", "-m", "nibbleflow", "serve", f"--model-path={folder.absolute()}"]
            command += [f"--device={device}", f"--inherited-socket={listener.fileno()}", *flags]
            inherited_fds = [listener.fileno()]
            if lock is not None:
                inherited_fds.append(lock)
            super().__init__("The engine", url, command, inherited_fds)
