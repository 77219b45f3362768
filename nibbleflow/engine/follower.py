"""The process of a rank other than 0. It exits when rank 0's connection closes."""

import gc
import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.engine.backends.start import start_backend
from nibbleflow.engine.batch import inputs_from_lists
from nibbleflow.engine.channel import Channel
from nibbleflow.engine.messages import Broken, Command, CommandReply
from nibbleflow.engine.options import EngineOptions
from nibbleflow.engine.parallel.group import TensorParallelGroup
from nibbleflow.engine.reload import explain, open_update
from nibbleflow.engine.weights.arena import StagedWeights, UndoFailedError
from nibbleflow.settings import log_to_stderr


class _CalledOffError(Exception):
    pass


class Follower:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._orders = _orders(channel)
        start = next(self._orders)
        self._options = options = EngineOptions(**start.arguments["options"])
        ranks = TensorParallelGroup.join(Path(start.arguments["meeting"]), start.id, options)
        checkpoint = open_checkpoint(Path(start.arguments["folder"]), options.model_overrides)
        self._arena, self._runner, _, identity, _ = start_backend(checkpoint, options, ranks)
        self._background = ThreadPoolExecutor(1, "reload")
        self._staged: StagedWeights | None = None
        channel.send(CommandReply(0, True, "", {"identity": identity}))

    def obey_until_verdict(self) -> str:
        for order in self._orders:
            match order.name:
                case "step":
                    self._runner.hidden_states(inputs_from_lists(**order.arguments))
                case "logits":
                    self._runner.join_logits(**order.arguments)
                case "prepare":
                    self._background.submit(self._answer, self._prepare, **order.arguments)
                case "checksum":
                    self._background.submit(self._answer, lambda: {"checksum": self._arena.checksum()})
                case "swap":
                    self._swap()
                case "release":
                    self._arena.release_staging()
                case verdict:
                    return verdict
        raise ConnectionResetError

    def _answer(self, work: Callable[..., dict[str, Any]], **arguments: Any) -> None:
        try:
            reply = CommandReply(0, True, "", work(**arguments))
        except Exception as error:
            reply = CommandReply(0, False, explain(error))
        self._channel.send(reply)

    def _prepare(self, folder: str, partial: bool) -> dict[str, Any]:
        self._staged = self._arena.prepare(open_update(Path(folder), partial, self._arena, self._options))
        return {"identity": self._staged.identity}

    def _swap(self) -> None:
        swapped = False

        def await_verdict() -> None:
            nonlocal swapped
            swapped = True
            self._channel.send(CommandReply(0, True, ""))
            if self.obey_until_verdict() != "keep":
                raise _CalledOffError

        assert self._staged is not None
        try:
            self._arena.commit(self._staged, await_verdict)
        except _CalledOffError:
            pass
        except Exception as error:
            if swapped or isinstance(error, UndoFailedError):  # it is no longer in step with the others
                raise
            self._channel.send(CommandReply(0, False, explain(error)))
            self.obey_until_verdict()


def _orders(channel: Channel) -> Iterator[Command]:
    while True:
        yield from channel.receive()


def main() -> None:
    log_to_stderr(logging.ERROR)  # rank 0 says the same things
    torch.set_grad_enabled(False)
    os.set_inheritable(descriptor := int(sys.argv[1]), False)  # or a child would hide this process's death
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        follower = Follower(channel)
        gc.freeze()
        sys.setswitchinterval(1e-4)
        raise ValueError(f"{follower.obey_until_verdict()} came outside a commit")
    except Exception as error:
        with suppress(OSError):
            channel.send(Broken(explain(error)))
    os._exit(1)


if __name__ == "__main__":
    main()
