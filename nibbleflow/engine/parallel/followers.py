"""Starts the other ranks' processes from rank 0, and exchanges commands and replies with them."""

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
from nibbleflow.engine.messages import Command, CommandReply, ProcessFailed
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.settings import child_environment

log = logging.getLogger(__name__)
HEARTBEAT_SECONDS = 5.0
MAX_MISSED_HEARTBEATS = 24


class Followers:
    """The processes of ranks 1 and up, of which an engine of one rank has none.

    `on_rank_lost` is called with the cause, from another thread, if one of them exits or freezes.
    """

    def __init__(self, on_rank_lost: Callable[[str], None]) -> None:
        self._on_rank_lost = on_rank_lost
        self._closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._channels: list[Channel] = []
        self._reply_queues: list[SimpleQueue[CommandReply]] = []

    def start(self, folder: Path, options: EngineOptions) -> TensorParallelGroup:
        """Start the followers, and join their process group as rank 0."""
        if options.tp_size == 1:
            return TensorParallelGroup()
        environments = _follower_environments(options)
        with TemporaryDirectory(prefix="nibbleflow-ranks-") as private_folder:
            rendezvous_file = Path(private_folder) / "store"
            arguments = {"folder": str(folder), "options": asdict(options), "meeting": str(rendezvous_file)}
            for rank, environment in enumerate(environments, 1):
                channel = self._spawn(rank, environment)
                channel.send(Command(rank, "start", arguments))
            return TensorParallelGroup.join(rendezvous_file, 0, options, self.send_command)

    def send_command(self, name: str, /, **arguments: Any) -> None:
        """Send a command to every follower."""
        for channel in self._channels:
            with suppress(OSError):  # its listener reports the loss
                channel.send(Command(0, name, arguments))

    def gather_replies(self) -> list[CommandReply]:
        """Wait for each follower's reply to the last command that has one."""
        return [queue.get() for queue in self._reply_queues]

    def close(self) -> None:
        """Kill the followers, without reporting them as lost."""
        self._closed = True
        for process in self._processes:
            process.kill()
            process.wait()

    def _spawn(self, rank: int, environment: dict[str, str]) -> Channel:
        """Start a follower's process, and a thread that listens to it."""
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            descriptor = child_socket.fileno()
            argv = [sys.executable, "-P", "-m", "nibbleflow.engine.follower", str(descriptor)]
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, pass_fds=[descriptor], env=environment)
            self._processes.append(process)
        channel = Channel(parent_socket)
        self._channels.append(channel)
        self._reply_queues.append(SimpleQueue())
        threading.Thread(target=self._listen, args=[rank], daemon=True).start()
        return channel

    def _listen(self, rank: int) -> None:
        """Queue a follower's replies until it fails, exits or freezes, and then report the cause."""
        channel = self._channels[rank - 1]
        reply_queue = self._reply_queues[rank - 1]
        cause = f"Rank {rank} died. The system may have ended it for lack of memory."
        try:
            messages = channel.receive()  # the first heartbeat comes once it has imported torch
            num_missed = 0
            while num_missed < MAX_MISSED_HEARTBEATS:
                for message in messages:
                    if isinstance(message, ProcessFailed):
                        raise NibbleflowError(f"Rank {rank} failed: {message.message}")
                    if isinstance(message, CommandReply):
                        reply_queue.put(message)
                messages = channel.receive(HEARTBEAT_SECONDS)
                num_missed = 0 if messages else num_missed + 1
            cause = f"Rank {rank} has been silent for {num_missed * HEARTBEAT_SECONDS:g} s."
        except NibbleflowError as error:
            cause = str(error)
        except OSError:
            pass
        if not self._closed:
            self._on_rank_lost(cause)
        reply_queue.put(CommandReply(rank, False, cause))
        channel.connection.close()


def require_success(replies: list[CommandReply]) -> list[dict[str, Any]]:
    """Return the details of the followers' replies. Raise NibbleflowError if any reports a failure."""
    failures = [f"Rank {rank}: {reply.message}" for rank, reply in enumerate(replies, 1) if not reply.success]
    if failures:
        raise NibbleflowError("\n".join(failures))
    return [reply.details for reply in replies]


def _follower_environments(options: EngineOptions) -> list[dict[str, str]]:
    """Return each follower's environment. Its own GPU comes first, so no thread has to choose a device."""
    if options.device == "cpu" or options.share_gpu:
        return [child_environment()] * (options.tp_size - 1)
    num_gpus = torch.cuda.device_count()
    if num_gpus < options.tp_size:
        raise UsageError(f"--tp {options.tp_size} needs as many GPUs, and PyTorch sees {num_gpus}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = visible.split(",")[:num_gpus] if visible else [str(index) for index in range(num_gpus)]
    environments = []
    for rank in range(1, options.tp_size):
        rotated_ids = gpu_ids[rank:] + gpu_ids[:rank]
        environments.append(child_environment() | {"CUDA_VISIBLE_DEVICES": ",".join(rotated_ids)})
    return environments
