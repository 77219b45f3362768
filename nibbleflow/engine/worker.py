"""The process that owns the device. It exits when the front process's end of its standard input closes."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from nibbleflow.engine.channel import Channel
from nibbleflow.engine.messages import Broken, LoadReport, Start, WorkerMessage
from nibbleflow.engine.options import EngineOptions
from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import log_to_stderr

log = logging.getLogger("nibbleflow.engine.worker")
RELOAD_POLL_SECONDS = 0.002
RANK_NEWS_SECONDS = 0.5


def _run(channel: Channel) -> None:
    import torch

    from nibbleflow.engine.core import Engine

    while not (orders := channel.receive()):
        pass
    (start,) = orders
    assert isinstance(start, Start)
    torch.set_grad_enabled(False)
    options = EngineOptions(**start.options)
    outbox = list[WorkerMessage]()
    names = (start.model_path, start.weight_version)
    engine = Engine(Path(start.folder), options, outbox.append, *names, partial(_give_up, channel))
    gc.freeze()  # a full collection of what start-up made would stall a step for 100 ms and more
    gc.enable()
    sys.setswitchinterval(1e-4)  # a step regains the GIL a thousand times while a reload parses headers
    worked = False
    load = LoadReport()
    next_beat = 0.0
    while True:
        if engine.load != load or (worked and time.monotonic() > next_beat):  # a long prompt is no silence
            outbox.append(load := engine.load)
            next_beat = time.monotonic() + 1
        if outbox:
            channel.send(*outbox)
            outbox.clear()
        timeout = 0 if worked else RELOAD_POLL_SECONDS if engine.has_background_work else None
        for order in channel.receive(timeout):
            engine.handle(order)
        worked = engine.advance()


def _give_up(channel: Channel, cause: str) -> None:
    with suppress(OSError):
        channel.send(Broken(cause))
    _exit()


def _exit() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a group that holds any ranks and compilers


def _exit_with_parent() -> None:
    """On a thread of its own, so that it also works in the middle of a load or a compilation."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    _exit()


def main() -> None:
    gc.disable()
    log_to_stderr()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _run(channel)
    except ConnectionError:
        _exit()
    except Exception as error:
        if not isinstance(error, NibbleflowError | OSError):
            time.sleep(RANK_NEWS_SECONDS)  # a collective fails when a rank dies, and that is the better cause
            log.exception("The engine failed")
        _give_up(channel, str(error) or type(error).__name__)


if __name__ == "__main__":
    main()
