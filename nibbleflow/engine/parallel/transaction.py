"""Replaces the weights on every rank, or on none."""

from collections.abc import Callable

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.parallel.followers import Followers, require_success
from nibbleflow.engine.weights.arena import Arena, StagedWeights, UndoFailedError
from nibbleflow.errors import NibbleflowError


class DistributedArena:
    """The arenas of all ranks, with the methods of one. Rank 0 and its followers run each concurrently."""

    def __init__(self, arena: Arena, followers: Followers) -> None:
        self.arena = arena
        self._followers = followers

    def require_same_weights(self, identity: str) -> None:
        """Raise NibbleflowError unless every follower read these weights. Each reads the folder itself."""
        follower_details = require_success(self._followers.gather_replies())
        if any(details["identity"] != identity for details in follower_details):
            raise NibbleflowError("The ranks read different weights: the folder changed while it was read.")

    def prepare(self, checkpoint: Checkpoint) -> StagedWeights:
        """Stage the checkpoint on every rank, and return rank 0's staged weights."""
        self._followers.send_command("prepare", folder=str(checkpoint.folder), partial=checkpoint.partial)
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
        self._followers.send_command("checksum")
        try:
            local_checksum = self.arena.checksum()
        finally:
            replies = self._followers.gather_replies()
        return [local_checksum] + [details["checksum"] for details in require_success(replies)]
