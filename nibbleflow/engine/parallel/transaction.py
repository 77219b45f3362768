"""Replaces the weights on every rank, or on none."""

from collections.abc import Callable

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.parallel.followers import Followers, require_success
from nibbleflow.engine.weights.arena import Arena, StagedWeights, UndoFailedError
from nibbleflow.errors import NibbleflowError


class Transaction:
    """The arena's methods, carried out by rank 0 and its followers side by side."""

    def __init__(self, arena: Arena, followers: Followers) -> None:
        self.arena = arena
        self._followers = followers

    def require_same_weights(self, identity: str) -> None:
        """Each rank reads the folder for itself."""
        if any(other["identity"] != identity for other in require_success(self._followers.collect())):
            raise NibbleflowError("The ranks read different weights: the folder changed while it was read.")

    def prepare(self, checkpoint: Checkpoint) -> StagedWeights:
        self._followers.tell("prepare", folder=str(checkpoint.folder), partial=checkpoint.partial)
        try:
            staged = self.arena.prepare(checkpoint)
        except Exception:
            self._followers.collect()
            raise
        self.require_same_weights(staged.identity)
        return staged

    def commit(self, staged: StagedWeights, canary: Callable[[], None]) -> None:
        """A follower swaps and checks, and then keeps its undo until it hears the verdict."""
        answered = False

        def check_all() -> None:
            nonlocal answered
            answered = True
            require_success(replies := self._followers.collect())
            try:
                canary()
            except RuntimeError as error:  # in the middle of a step, in which the others now wait for ever
                if replies:
                    raise UndoFailedError(f"The ranks fell out of step during a reload: {error}") from error
                raise

        self._followers.tell("swap")
        try:
            self.arena.commit(staged, check_all)
        except Exception:
            if not answered:
                self._followers.collect()
            self._followers.tell("undo")
            raise
        self._followers.tell("keep")

    def release_staging(self) -> None:
        self._followers.tell("release")
        self.arena.release_staging()

    def checksums(self) -> list[str]:
        self._followers.tell("checksum")
        try:
            own = self.arena.checksum()
        finally:
            replies = self._followers.collect()
        return [own, *(other["checksum"] for other in require_success(replies))]
