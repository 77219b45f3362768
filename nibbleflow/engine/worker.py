"""The process that owns the device. It exits when the front process's end of its standard input closes."""

import gc
import logging
import os
import select
import signal
import socket
import sys
import threading
from pathlib import Path

from nibbleflow.engine.messages import Broken, Decoder, Order, Report, Start, encode
from nibbleflow.engine.options import EngineOptions
from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import log_to_stderr

log = logging.getLogger("nibbleflow.engine.worker")
RELOAD_POLL_SECONDS = 0.002
READ_BYTES = 1 << 20


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._decoder = connection, Decoder()
        self._outbox: list[bytes] = []

    def report(self, message: Report) -> None:
        self._outbox.append(encode(message))

    def flush(self) -> None:
        if self._outbox:
            self._connection.sendall(b"".join(self._outbox))
            self._outbox.clear()

    def receive(self, timeout: float | None) -> list[Order]:
        if not select.select([self._connection], [], [], timeout)[0]:
            return []
        if not (data := self._connection.recv(READ_BYTES)):
            raise ConnectionResetError
        return self._decoder.feed(data)


def _run(channel: Channel) -> None:
    import torch

    from nibbleflow.engine.core import Engine

    while not (orders := channel.receive(None)):
        pass
    (start,) = orders
    assert isinstance(start, Start)
    torch.set_grad_enabled(False)
    options = EngineOptions(**start.options)
    engine = Engine(Path(start.folder), options, channel.report, start.model_path, start.weight_version)
    gc.freeze()  # a full collection of what start-up made would stall a step for 100 ms and more
    gc.enable()
    sys.setswitchinterval(1e-4)  # a step regains the GIL a thousand times while a reload parses headers
    worked = False
    while True:
        channel.flush()
        timeout = 0 if worked else RELOAD_POLL_SECONDS if engine.has_background_work else None
        for order in channel.receive(timeout):
            assert not isinstance(order, Start)
            engine.handle(order)
        worked = engine.advance()


def _exit_with_parent() -> None:
    """On a thread of its own, so that it also works in the middle of a load or a compilation."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads its own group, which holds any compilers too


def main() -> None:
    gc.disable()
    log_to_stderr()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _run(channel)
    except ConnectionError:
        pass
    except Exception as error:
        if not isinstance(error, NibbleflowError | OSError):
            log.exception("The engine failed")
        channel.report(Broken(str(error) or type(error).__name__))
        channel.flush()
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
