"""Makes transactions of the buckets that SGLang's trainers broadcast, with a session or without one."""

import asyncio
from dataclasses import dataclass, field

from nibbleflow.engine.messages import STILL_SERVING, CommandReply, PushKind
from nibbleflow.engine.server.schema import VersionBody
from nibbleflow.engine.server.training.group import TrainerGroup
from nibbleflow.engine.server.training.groups import Groups
from nibbleflow.engine.server.training.schema import BroadcastBody, JoinBody
from nibbleflow.engine.server.training.update import Update, UpdateError, max_bucket_bytes
from nibbleflow.engine.server.training.updates import Updates

NOT_RENAMED = (
    "The last update has failed, and the old weights must not get its version. "
    "To rename them all the same, call /continue_generation first."
)
ALREADY_COMMITTED = "The model was complete without this bucket, so the new weights are already being served."


@dataclass
class _Round:
    """The buckets of one update that has no session. It commits as soon as the model is complete."""

    update: Update
    names: set[str] = field(default_factory=set)
    is_reported: bool = False  # whether the trainer has heard of its failure

    def is_continued_by(self, body: BroadcastBody) -> bool:
        return body.weight_version == self.update.weight_version and self.names.isdisjoint(body.names)


class Broadcasts:
    """The session or round that a trainer's buckets belong to."""

    def __init__(self, updates: Updates) -> None:
        self.groups = Groups(updates.worker, updates.timeout)
        self._updates = updates
        self._session: Update | None = None  # stays until it is ended, so that it can tell why it failed
        self._round: _Round | None = None
        self._latest: Update | None = None  # of the sessions and rounds, until the trainer continues
        self._served_before: object = None  # the model's info when that began
        self._turn = asyncio.Lock()  # all groups receive into the same buffer

    async def join(self, body: JoinBody) -> None:
        """Join a trainer's group. A name that is known already means that the trainer has restarted."""
        reason = "A trainer has joined anew."
        self._forget_round(reason)
        if self._session and (body.group_name in self.groups or not self._session.is_open):
            self._session.abandon(reason)
            self._session = None
        await self.groups.join(body)

    def begin_session(self, is_partial: bool) -> None:
        if self._session and self._session.is_open:
            raise UpdateError("A session is already open. End it with /end_weight_update.")
        self._round = None
        self._session = self._begin("partial" if is_partial else "whole", None)

    def take_session(self) -> Update:
        """Close the session, and return its update, which the caller commits."""
        session = self._session
        if session is None:
            raise UpdateError("No session is open. Begin one with /begin_weight_update.")
        self._session = None
        return session

    async def receive(self, body: BroadcastBody) -> CommandReply | None:
        """Receive and stage one bucket. Return the worker's reply if that has led to a commit."""
        async with self._turn:
            if body.group_name not in self.groups:
                raise await self.refuse_unread(None, f"The engine is in no group named {body.group_name}.")
            group = self.groups.joined(body.group_name)
            if body.num_bytes > max_bucket_bytes(self._updates.worker):
                cause = f"A bucket of {body.num_bytes:,} bytes is larger than the model."
                raise await self.refuse_unread(group.name, cause)
            try:
                if self._session:
                    await self._add_to_session(self._session, group, body)
                    return None
                return await self._add_to_round(group, body)
            except UpdateError:
                raise
            except BaseException:  # it is unknown how much has been received
                await group.leave()
                raise

    async def refuse_unread(self, group_name: object, cause: str) -> UpdateError:
        """Give up a bucket that cannot be received, and its group, or the trainer would wait for ever."""
        if self._latest and self._latest.is_open:
            self._latest.abandon(cause)
        await self.groups.break_off(group_name)
        return UpdateError(f"{cause} The bucket cannot be received, so the engine has left its group.")

    async def name_pending(self, body: VersionBody) -> bool:
        """Give a new version to an open session's weights, and return whether there is such a session.

        Raise UpdateError if the name is meant for an update that has failed, and not for the old weights.
        """
        if self._session and self._session.is_open:
            self._session.weight_version = body.new_version
            self._session.aborts_requests |= body.abort_all_requests
            return True
        await self.settle_round()
        if self._latest and self._updates.worker.info is self._served_before:
            failure = await self._latest.failure()
            if not self._latest.is_committed:
                raise UpdateError(f"{NOT_RENAMED}\n{failure}")
        return False

    def note_pause(self) -> None:
        """Forget what a new attempt must not continue, such as a round that has no version to tell it by."""
        if self._round and self._round.update.weight_version is None:
            self._forget_round("The trainer has paused again.")
        if self._session and not self._session.is_open:
            self._session = None

    async def note_continue(self) -> None:
        """Forget an update that has ended, and settle a round."""
        if not (self._session and self._session.is_open):
            self._session = None
            self._latest = None
        await self.settle_round()

    async def settle_round(self) -> None:
        """End the round, since its trainer has moved on. Raise UpdateError, once, if it came to nothing."""
        ended = self._round
        self._round = None
        if ended and not (ended.is_reported or ended.update.is_committed):
            await ended.update.commit()

    def _begin(self, kind: PushKind, weight_version: str | None) -> Update:
        self._latest = self._updates.begin(kind, weight_version)
        self._served_before = self._updates.worker.info
        return self._latest

    async def _add_to_session(self, session: Update, group: TrainerGroup, body: BroadcastBody) -> None:
        versions = {session.weight_version, body.weight_version} - {None}
        if len(versions) > 1:
            session.abandon(
                f"One session has the versions {session.weight_version} and {body.weight_version}."
            )
        session.weight_version = session.weight_version or body.weight_version
        await _stage(session, group, body)

    async def _add_to_round(self, group: TrainerGroup, body: BroadcastBody) -> CommandReply | None:
        """Stage a bucket. Another version, or a tensor that has come before, begins a new round."""
        earlier_failure = None
        if not (self._round and self._round.is_continued_by(body)):
            try:
                await self.settle_round()
            except UpdateError as error:
                earlier_failure = error
            self._round = _Round(self._begin("whole", body.weight_version))
        current = self._round
        current.names.update(body.names)
        if current.update.is_committed:
            await self._check_trailing(group, body)
            return None
        try:
            if await _stage(current.update, group, body):
                return await current.update.commit()
        except UpdateError:
            current.is_reported = True
            raise
        if earlier_failure:  # a trainer that never pauses has no other way to hear of it
            raise UpdateError(
                f"This bucket is staged, but the update before it has failed.\n{earlier_failure}"
            )
        return None

    async def _check_trailing(self, group: TrainerGroup, body: BroadcastBody) -> None:
        """Check tensors that come when the model is complete, such as a tied head."""
        update = self._updates.begin("trailing")
        try:
            await _stage(update, group, body)
        except UpdateError as error:
            raise UpdateError(f"{ALREADY_COMMITTED}\n{str(error).removesuffix(STILL_SERVING)}") from None
        update.abandon(None)

    def _forget_round(self, reason: str) -> None:
        if self._round and self._round.update.is_open:
            self._round.update.abandon(reason)
        self._round = None


async def _stage(update: Update, group: TrainerGroup, body: BroadcastBody) -> bool:
    """Receive a bucket, even if the update has failed. Stage it, and return whether the model is complete."""
    entries, spans = body.layout
    update.aborts_requests |= body.abort_all_requests
    with update.in_use():
        try:
            handles = await update.share_buffer(body.num_bytes, group.is_on_gpu)
        except UpdateError:
            await group.receive(spans, None)  # the trainer is already broadcasting
            raise
        try:
            await group.receive(spans, handles)
        except UpdateError as error:
            update.abandon(str(error))
            raise await update.failure() from None
        return await update.stage(0, entries)
