"""A temporary Prefect server that ends when its standard input closes, and so with its parent.

Prefect's own temporary server lives on if its parent is killed. The argument is a listening socket.
"""

import os
import signal
import socket
import sys
import threading
import time

STOP_SECONDS = 3


def serve(listener: socket.socket) -> None:
    """Serve Prefect's API, without its pages and its scheduler."""
    threading.Thread(target=_end_with_input, daemon=True).start()  # before the imports, which take seconds

    import uvicorn
    from prefect.server.api.server import create_app

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
    uvicorn.Server(config).run(sockets=[listener])


def _end_with_input() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
