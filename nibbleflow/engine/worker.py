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
from nibbleflow.engine.messages import LoadReport, LogprobOutputs, ProcessFailed, StartWorker, WorkerMessage
from nibbleflow.engine.options import EngineOptions
from nibbleflow.errors import NibbleflowError
from nibbleflow.settings import log_to_stderr

log = logging.getLogger("nibbleflow.engine.worker")
RELOAD_POLL_SECONDS = 0.002
HEARTBEAT_SECONDS = 1
RANK_FAILURE_GRACE_SECONDS = 0.5
LARGE_LOGPROB_ENTRIES = 16_384


def _run_engine(channel: Channel) -> None:
    """Start the engine that the first message describes, and run its event loop forever."""
    import torch

    from nibbleflow.engine.choice import start_engine

    messages = channel.receive()
    while not messages:
        messages = channel.receive()
    (start,) = messages
    assert isinstance(start, StartWorker)
    torch.set_grad_enabled(False)
    options = EngineOptions(**start.options)
    outbox: list[WorkerMessage] = []
    engine = start_engine(
        Path(start.folder),
        options,
        report=outbox.append,
        model_path=start.model_path,
        weight_version=start.weight_version,
        on_rank_lost=partial(_report_and_exit, channel),
    )
    gc.freeze()  # a full collection of what start-up made would stall a step for 100 ms and more
    gc.enable()
    sys.setswitchinterval(1e-4)  # a step regains the GIL a thousand times while a reload parses headers

    did_work = False
    load = LoadReport()
    next_heartbeat = 0.0
    while True:
        # Without the heartbeat, a long prefill would look like a hang.
        is_busy = did_work or engine.has_background_work
        if engine.load != load or (is_busy and time.monotonic() > next_heartbeat):
            load = engine.load
            outbox.append(load)
            next_heartbeat = time.monotonic() + HEARTBEAT_SECONDS
        if num_messages := len(outbox):  # a push adds its replies from another thread
            _send(channel, outbox[:num_messages])
            del outbox[:num_messages]
        timeout: float | None
        if did_work:
            timeout = 0
        elif engine.has_background_work:
            timeout = RELOAD_POLL_SECONDS
        else:
            timeout = None
        for message in channel.receive(timeout):
            engine.handle_message(message)
        did_work = engine.step()


def _send(channel: Channel, outbox: list[WorkerMessage]) -> None:
    """Send messages as one line, or as several if the front process would take too long to parse it."""
    first = 0
    num_entries = 0
    for index, message in enumerate(outbox):
        if type(message) is LogprobOutputs:
            if num_entries > LARGE_LOGPROB_ENTRIES:
                channel.send(*outbox[first:index])
                first = index
                num_entries = 0
            num_entries += len(message.ids) * (len(message.top_tokens[0]) + len(message.picked_logprobs[0]))
    channel.send(*outbox[first:])


def _report_and_exit(channel: Channel, cause: str) -> None:
    with suppress(OSError):
        channel.send(ProcessFailed(cause))
    _kill_process_group()


def _kill_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # this process leads a group that holds any ranks and compilers


def _exit_with_parent() -> None:
    """Exit when standard input closes. It has a thread, so it also works during a load or a compilation."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    _kill_process_group()


def main() -> None:
    """Run the worker on the socket whose file descriptor is the first argument."""
    gc.disable()
    log_to_stderr()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    try:
        _run_engine(channel)
    except ConnectionError:
        _kill_process_group()
    except Exception as error:
        if not isinstance(error, NibbleflowError | OSError):
            # A collective fails when a rank dies. Wait for that report, since it names the real cause.
            time.sleep(RANK_FAILURE_GRACE_SECONDS)
            log.exception("The engine failed")
        _report_and_exit(channel, str(error) or type(error).__name__)


if __name__ == "__main__":
    main()
