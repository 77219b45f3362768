"""Replaces the weights on every rank, or on none."""

from collections.abc import Callable
from functools import partial
from typing import Any

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.parallel.followers import Followers, require_success
from nibbleflow.engine.weights.arena import Arena, StagedWeights, UndoFailedError
from nibbleflow.engine.weights.receiver import PushStep, Receiver
from nibbleflow.errors import NibbleflowError


class DistributedArena:
    """The arenas of all ranks, with the methods of one. Rank 0 and its followers run each concurrently."""

    def __init__(self, arena: Arena, followers: Followers) -> None:
        self.arena = arena
        self._followers = followers
        self.receiver = Receiver(arena)

    def require_same_weights(self, identity: str) -> None:
        """Raise NibbleflowError unless every follower read these weights. Each reads the folder itself."""
        follower_details = require_success(self._followers.gather_replies())
        if any(details["identity"] != identity for details in follower_details):
            raise NibbleflowError("The ranks read different weights: the folder changed while it was read.")

    def prepare(self, checkpoint: Checkpoint) -> StagedWeights:
        """Stage the checkpoint on every rank, and return rank 0's staged weights."""
        adapter = str(checkpoint.adapter) if checkpoint.adapter else None
        self._followers.send_command(
            "prepare", folder=str(checkpoint.folder), partial=checkpoint.partial, adapter=adapter
        )
        try:
            staged = self.arena.prepare(checkpoint)
        except Exception:
            self._followers.gather_replies()
            raise
        self.require_same_weights(staged.identity)
        return staged

    def commit(self, staged: StagedWeights, canary: Callable[[], None]) -> None:
        """Swap the staged weights in on every rank and run the canary, as a two-phase commit.

        Each follower swaps and replies, and can undo its swap until it is told "keep" or "undo".
        """
        replies_gathered = False

        def check_all_ranks() -> None:
            nonlocal replies_gathered
            replies_gathered = True
            replies = self._followers.gather_replies()
            require_success(replies)
            try:
                canary()
            except RuntimeError as error:
                if replies:  # it failed in the middle of a step, in which the followers now wait forever
                    raise UndoFailedError(f"The ranks fell out of step during a reload: {error}") from error
                raise

        self._followers.send_command("swap")
        try:
            self.arena.commit(staged, check_all_ranks)
        except Exception:
            if not replies_gathered:
                self._followers.gather_replies()
            self._followers.send_command("undo")
            raise
        self._followers.send_command("keep")

    def release_staging(self) -> None:
        self._followers.send_command("release")
        self.arena.release_staging()

    def checksums(self) -> list[str]:
        """Return the checksum of each rank's live weights, in rank order."""
        results = self._on_all_ranks(lambda: {"checksum": self.arena.checksum()}, "checksum")
        return [result["checksum"] for result in results]

    def run_push_step(self, step: PushStep, **arguments: Any) -> list[dict[str, Any]]:
        """Run a step of a push on every rank, and return each one's result."""
        if step == "share_buffer" and not arguments["on_gpu"]:  # all ranks read the same host memory
            result = self.receiver.run(step, arguments)
            arguments["existing"] = result["handle"]
            return self._on_all_ranks(lambda: result, "push", step=step, arguments=arguments)
        run_locally = partial(self.receiver.run, step, arguments)
        return self._on_all_ranks(run_locally, "push", step=step, arguments=arguments)

    def release_memory(self, tags: list[str]) -> None:
        self._on_all_ranks(partial(self.arena.release_memory, tags), "release_memory", tags=tags)

    def resume_memory(self, tags: list[str]) -> None:
        self._on_all_ranks(partial(self.arena.resume_memory, tags), "resume_memory", tags=tags)

    def _on_all_ranks(self, run_locally: Callable[[], Any], command: str, **arguments: Any) -> list[Any]:
        """Have the followers run a command while rank 0 does the same, and return the results by rank."""
        self._followers.send_command(command, **arguments)
        try:
            local_result = run_locally()
        finally:
            replies = self._followers.gather_replies()
        return [local_result, *require_success(replies)]
