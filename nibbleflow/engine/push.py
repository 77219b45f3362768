"""The job that stages tensors as a trainer sends them. The front process directs it, a step at a time."""

import secrets
from collections.abc import Callable
from queue import SimpleQueue

from nibbleflow.engine.jobs import UpdateJob
from nibbleflow.engine.messages import Command, CommandReply, PushKind
from nibbleflow.engine.parallel.transaction import DistributedArena
from nibbleflow.engine.weights.arena import StagedWeights
from nibbleflow.errors import NibbleflowError

PUSH_ENDED = "The update has ended."


class PushJob(UpdateJob):
    """An update that stays open until its step "finish". A step that fails ends it."""

    def __init__(
        self,
        command_id: int,
        kind: PushKind,
        model_path: str,
        weights: DistributedArena,
        report: Callable[[CommandReply], None],
    ) -> None:
        super().__init__(command_id, model_path, None, aborts_requests=False)
        self._kind = kind
        self._weights = weights
        self._report = report
        self._steps: SimpleQueue[Command | None] = SimpleQueue()  # None wakes a job that was cancelled

    def add_step(self, command: Command) -> None:
        self._steps.put(command)

    def cancel(self) -> None:
        super().cancel()
        self._steps.put(None)

    def close(self) -> None:
        """Refuse the steps that never ran."""
        while not self._steps.empty():
            if command := self._steps.get():
                self._report(CommandReply(command.id, False, PUSH_ENDED))

    def _run(self) -> StagedWeights:
        self.begin_phase("stage")
        try:
            self._weights.run_push_step("open", kind=self._kind)
            while self._run_next_step() != "finish":
                pass
        finally:
            self._weights.run_push_step("close")
        self.begin_phase("drain")
        assert self._weights.receiver.staged is not None
        return self._weights.receiver.staged

    def _run_next_step(self) -> str:
        """Wait for a step, run and answer it, and return its name."""
        command = self._steps.get()
        if command is None:
            raise NibbleflowError("The update was cancelled.")
        step = command.arguments["step"]
        arguments = command.arguments["arguments"]
        if step == "finish":
            self.weight_version = arguments["weight_version"]
            self.aborts_requests = arguments["abort_all_requests"]
            arguments = {"identity": f"pushed-{secrets.token_hex(6)}"}
        reply = CommandReply(command.id, False, PUSH_ENDED)
        try:
            results = self._weights.run_push_step(step, **arguments)
            reply = CommandReply(command.id, True, "", {"ranks": results})
        finally:
            self._report(reply)
        return step
