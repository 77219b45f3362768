"""The process of a follower, which is any rank other than 0. It exits when rank 0's connection closes."""

import gc
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.engine.backends.start import start_backend
from nibbleflow.engine.batch import inputs_from_lists
from nibbleflow.engine.channel import Channel
from nibbleflow.engine.jobs import describe_failure
from nibbleflow.engine.messages import Command, CommandReply, LoadReport, ProcessFailed
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.followers import HEARTBEAT_SECONDS
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.reload import open_update
from nibbleflow.engine.weights.arena import StagedWeights, UndoFailedError
from nibbleflow.engine.weights.receiver import PushStep, Receiver
from nibbleflow.settings import log_to_stderr


class _CommitAbortedError(Exception):
    """Rank 0 decided against the commit. Raising this makes the arena undo its swap."""


class Follower:
    """Loads one rank's shard of the model, and runs the commands that rank 0 sends."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._commands = _receive_commands(channel)
        start = next(self._commands)
        rank = start.id
        self._options = EngineOptions(**start.arguments["options"])
        rendezvous_file = Path(start.arguments["meeting"])
        tp_group = TensorParallelGroup.join(rendezvous_file, rank, self._options)
        checkpoint = open_checkpoint(Path(start.arguments["folder"]), self._options.config_overrides)
        backend = start_backend(checkpoint, self._options, tp_group)
        self._arena = backend.arena
        self._receiver = Receiver(backend.arena)
        self._runner = backend.runner
        self._background = ThreadPoolExecutor(1, "reload")
        self._staged: StagedWeights | None = None
        channel.send(CommandReply(0, True, "", {"identity": backend.weights_identity}))

    def run_until_decision(self) -> str:
        """Run commands until rank 0 decides a commit, and return its decision: "keep" or "undo"."""
        for command in self._commands:
            match command.name:
                case "step":
                    self._runner.forward(inputs_from_lists(**command.arguments))
                case "logits":
                    self._runner.compute_blank_logits(**command.arguments)
                case "mtp":
                    assert self._runner.mtp is not None
                    self._runner.mtp.follow_step()
                case "draft":
                    assert self._runner.mtp is not None
                    inputs = inputs_from_lists(command.arguments["inputs"])
                    self._runner.mtp.run_ahead(inputs, command.arguments["rows"])
                case "prepare":
                    self._background.submit(self._run_and_reply, self._prepare, **command.arguments)
                case "checksum":
                    self._background.submit(self._run_and_reply, self._checksum)
                case "push":
                    self._background.submit(self._run_and_reply, self._push, **command.arguments)
                case "release_memory":
                    self._run_and_reply(self._arena.release_memory, **command.arguments)
                case "resume_memory":
                    self._run_and_reply(self._arena.resume_memory, **command.arguments)
                case "swap":
                    self._swap()
                case "release":
                    self._arena.release_staging()
                case decision:
                    return decision
        raise ConnectionResetError

    def _run_and_reply(self, function: Callable[..., dict[str, Any] | None], /, **arguments: Any) -> None:
        try:
            reply = CommandReply(0, True, "", function(**arguments) or {})
        except Exception as error:
            reply = CommandReply(0, False, describe_failure(error))
        self._channel.send(reply)

    def _prepare(self, folder: str, partial: bool, adapter: str | None) -> dict[str, Any]:
        checkpoint = open_update(Path(folder), partial, self._arena, self._options)
        self._staged = self._arena.prepare(replace(checkpoint, adapter=Path(adapter) if adapter else None))
        return {"identity": self._staged.identity}

    def _push(self, step: PushStep, arguments: dict[str, Any]) -> dict[str, Any]:
        result = self._receiver.run(step, arguments)
        if step == "finish":
            self._staged = self._receiver.staged
        return result

    def _checksum(self) -> dict[str, Any]:
        return {"checksum": self._arena.checksum()}

    def _swap(self) -> None:
        """Swap the staged weights in, take part in rank 0's canary, and keep or undo them as it decides."""
        swapped = False

        def await_decision() -> None:
            nonlocal swapped
            swapped = True
            self._channel.send(CommandReply(0, True, ""))
            if self.run_until_decision() != "keep":
                raise _CommitAbortedError

        assert self._staged is not None
        try:
            self._arena.commit(self._staged, await_decision)
        except _CommitAbortedError:
            pass
        except Exception as error:
            if swapped or isinstance(error, UndoFailedError):  # it is no longer in step with the others
                raise
            self._channel.send(CommandReply(0, False, describe_failure(error)))
            self.run_until_decision()


def _receive_commands(channel: Channel) -> Iterator[Command]:
    while True:
        yield from channel.receive()


def _send_heartbeats(channel: Channel) -> None:
    """Show rank 0 that this process is not frozen, whatever its other threads are waiting for."""
    with suppress(OSError):
        while True:
            channel.send(LoadReport())
            time.sleep(HEARTBEAT_SECONDS)


def main() -> None:
    """Run a follower on the socket whose file descriptor is the first argument."""
    log_to_stderr(logging.ERROR)  # rank 0 logs the same things
    torch.set_grad_enabled(False)
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)  # or a child would hide this process's death
    channel = Channel(socket.socket(fileno=descriptor))
    threading.Thread(target=_send_heartbeats, args=[channel], daemon=True).start()
    try:
        follower = Follower(channel)
        gc.freeze()
        sys.setswitchinterval(1e-4)
        decision = follower.run_until_decision()
        raise ValueError(f"{decision} came outside a commit")
    except Exception as error:
        with suppress(OSError):
            channel.send(ProcessFailed(describe_failure(error)))
    os._exit(1)


if __name__ == "__main__":
    main()
