"""Rank 0's hold on the other ranks' processes."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from typing import Any

import torch

from nibbleflow.engine.channel import Channel
from nibbleflow.engine.messages import Broken, Command, CommandReply
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.settings import child_environment

log = logging.getLogger(__name__)


class Followers:
    """None at all for an engine of one rank. `lost` is called, from another thread, if one of them ends."""

    def __init__(self, lost: Callable[[str], None]) -> None:
        self._lost = lost
        self._closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._replies: list[SimpleQueue[CommandReply]] = []

    def start(self, folder: Path, options: EngineOptions) -> TensorParallelGroup:
        if options.tp_size == 1:
            return TensorParallelGroup()
        environments = _environments(options)
        with TemporaryDirectory(prefix="nibbleflow-ranks-") as private:
            meeting = Path(private) / "store"
            start = {"folder": str(folder), "options": asdict(options), "meeting": str(meeting)}
            for rank, environment in enumerate(environments, 1):
                self._spawn(rank, environment).send(Command(rank, "start", start))
            return TensorParallelGroup.join(meeting, 0, options, self.tell)

    def tell(self, name: str, **arguments: Any) -> None:
        for channel in self._channels:
            with suppress(OSError):  # its listener reports the loss
                channel.send(Command(0, name, arguments))

    def collect(self) -> list[CommandReply]:
        """Each one's answer to the last order that has one."""
        return [replies.get() for replies in self._replies]

    def close(self) -> None:
        self._closed = True
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, rank: int, environment: dict[str, str]) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "nibbleflow.engine.follower",
                str(theirs.fileno()),
            ]
            self._processes.append(
                subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment
                )
            )
        self._channels.append(Channel(ours))
        self._replies.append(SimpleQueue())
        threading.Thread(target=self._listen, args=[rank], daemon=True).start()
        return self._channels[-1]

    def _listen(self, rank: int) -> None:
        channel = self._channels[rank - 1]
        replies = self._replies[rank - 1]
        cause = f"Rank {rank} died. The system may have ended it for lack of memory."
        try:
            while True:
                for message in channel.receive():
                    if isinstance(message, Broken):
                        raise NibbleflowError(f"Rank {rank} failed: {message.message}")
                    replies.put(message)
        except NibbleflowError as error:
            cause = str(error)
        except OSError:
            pass
        if not self._closed:
            self._lost(cause)
        replies.put(CommandReply(rank, False, cause))
        channel.connection.close()


def require_success(replies: list[CommandReply]) -> list[dict[str, Any]]:
    if failures := [
        f"Rank {rank}: {reply.message}" for rank, reply in enumerate(replies, 1) if not reply.success
    ]:
        raise NibbleflowError("\n".join(failures))
    return [reply.details for reply in replies]


def _environments(options: EngineOptions) -> list[dict[str, str]]:
    """Each rank sees its own card first, so that none of its threads has to choose a device."""
    if options.device == "cpu" or options.share_gpu:
        return [child_environment()] * (options.tp_size - 1)
    if (count := torch.cuda.device_count()) < options.tp_size:
        raise UsageError(f"--tp {options.tp_size} needs as many GPUs, and PyTorch sees {count}.")
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = listed.split(",")[:count] if listed else list(map(str, range(count)))
    orders = (",".join(cards[rank:] + cards[:rank]) for rank in range(1, options.tp_size))
    return [child_environment() | {"CUDA_VISIBLE_DEVICES": order} for order in orders]
