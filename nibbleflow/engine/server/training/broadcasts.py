"""Makes transactions of the buckets that SGLang's trainers broadcast, with a session or without one."""

import asyncio
from dataclasses import dataclass, field

from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.server.schema import VersionBody
from nibbleflow.engine.server.training.group import TrainerGroup
from nibbleflow.engine.server.training.schema import BroadcastBody, JoinBody
from nibbleflow.engine.server.training.update import Update, UpdateError, max_bucket_bytes
from nibbleflow.engine.server.training.updates import Updates


@dataclass
class _Round:
    """The buckets of one update that has no session. It commits as soon as the model is complete."""

    update: Update
    names: set[str] = field(default_factory=set)
    is_reported: bool = False  # whether the trainer has heard of its failure

    def is_continued_by(self, body: BroadcastBody) -> bool:
        return body.weight_version == self.update.weight_version and self.names.isdisjoint(body.names)


class Broadcasts:
    """The engine's process groups, and the session or round that their buckets belong to."""

    def __init__(self, updates: Updates) -> None:
        self._updates = updates
        self._groups: dict[str, TrainerGroup] = {}
        self._session: Update | None = None  # stays until it is ended, so that it can tell why it failed
        self._round: _Round | None = None
        self._turn = asyncio.Lock()  # all groups receive into the same buffer

    async def join(self, body: JoinBody) -> None:
        """Join a trainer's group. One that has the same name is left first, as its trainer has restarted."""
        info = self._updates.worker.require_serving()
        if body.rank_offset + info["tp_size"] > body.world_size:
            raise UpdateError(
                f"The engine has {info['tp_size']} ranks, which do not fit from rank_offset "
                f"{body.rank_offset} into a world_size of {body.world_size}."
            )
        if body.backend == "nccl" and info["execution"]["device"] == "cpu":
            raise UpdateError("The engine runs on a CPU, so the backend must be gloo, and not nccl.")
        reason = "A trainer has joined anew."
        self._forget_round(reason)
        if old := self._groups.pop(body.group_name, None):
            self._forget_session(reason)
            await old.leave()
        group = TrainerGroup(body, self._updates.timeout)
        self._groups[group.name] = group
        await group.join([f"cuda:{rank}" if group.is_on_gpu else "cpu" for rank in range(info["tp_size"])])

    async def leave(self, name: str) -> None:
        group = self._groups.get(name)
        if not (group and group.is_joined):
            raise UpdateError(f"The engine is in no group named {name}.")
        await group.leave()

    def begin_session(self, is_partial: bool) -> None:
        if self._session and self._session.is_open:
            raise UpdateError("A session is already open. End it with /end_weight_update.")
        self._round = None
        self._session = self._updates.begin("partial" if is_partial else "whole")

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
            group = self._groups.get(body.group_name)
            if not (group and group.is_joined):
                raise UpdateError(
                    f"The engine is in no group named {body.group_name}. Call /init_weights_update_group."
                )
            try:
                return await self._receive(group, body)
            except UpdateError:
                if self._round:
                    self._round.is_reported = True
                raise
            except BaseException:  # it is unknown how much has been received
                await group.leave()
                raise

    async def refuse_unread(self, group_name: object, cause: str) -> UpdateError:
        """Give up a bucket of unknown sizes, and leave its group, or the trainer would wait for ever."""
        for update in (self._session, self._round.update if self._round else None):
            if update and update.is_open:
                update.abandon(cause)
        if isinstance(group_name, str) and (group := self._groups.get(group_name)):
            await group.leave()
            return UpdateError(f"{cause} The bucket cannot be received, so the engine has left the group.")
        return UpdateError(cause)

    async def name_pending(self, body: VersionBody) -> bool:
        """Give a new version to the session's weights, if there is a session, and return whether there is.

        Raise UpdateError if the name is meant for an update that has failed, and not for the old weights.
        """
        session = self._session
        if session is None:
            await self.settle()
            return False
        if not session.is_open:
            self._session = None
            raise await session.failure()
        session.weight_version = body.new_version
        session.aborts_requests |= body.abort_all_requests
        return True

    async def settle(self) -> None:
        """End the round, since its trainer has moved on. Raise UpdateError, once, if it came to nothing."""
        ended = self._round
        self._round = None
        if ended and not (ended.is_reported or ended.update.is_committed):
            await ended.update.commit()

    async def _receive(self, group: TrainerGroup, body: BroadcastBody) -> CommandReply | None:
        entries, spans = body.lay_out()
        num_bytes = spans[-1][1] if spans else 0
        if num_bytes > max_bucket_bytes(self._updates.worker):
            raise await self.refuse_unread(group.name, f"A bucket of {num_bytes:,} bytes exceeds the model.")
        current_round = None if self._session else self._round_for(body)
        is_trailing = bool(current_round and current_round.update.is_committed)
        update = current_round.update if current_round else self._session
        if is_trailing:
            update = self._updates.begin("trailing")
        assert update is not None
        update.weight_version = body.weight_version or update.weight_version
        update.aborts_requests |= body.abort_all_requests
        with update.in_use():
            await self._fill_buffer(group, update, spans, num_bytes)
            is_complete = await update.stage(0, entries)
        if is_trailing:
            update.abandon(None)
        elif current_round and is_complete:
            return await update.commit()
        return None

    async def _fill_buffer(
        self, group: TrainerGroup, update: Update, spans: list[tuple[int, int]], num_bytes: int
    ) -> None:
        try:
            handles = await update.share_buffer(num_bytes, group.is_on_gpu)
        except UpdateError:
            await group.receive(spans, None)  # the trainer is already broadcasting
            raise
        try:
            await group.receive(spans, handles)
        except UpdateError as error:
            update.abandon(str(error))
            raise await update.failure() from None

    def _round_for(self, body: BroadcastBody) -> _Round:
        """Return a bucket's round. Another version, or a tensor that has come before, begins a new one."""
        if not (self._round and self._round.is_continued_by(body)):
            self._round = _Round(self._updates.begin("whole", body.weight_version))
        self._round.names.update(body.names)
        return self._round

    def _forget_round(self, reason: str) -> None:
        if self._round and self._round.update.is_open:
            self._round.update.abandon(reason)
        self._round = None

    def _forget_session(self, reason: str) -> None:
        if self._session:
            self._session.abandon(reason)
        self._session = None
