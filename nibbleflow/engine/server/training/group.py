"""The engine's membership of a trainer's process group, with one process for each of its ranks."""

import asyncio
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

import orjson

from nibbleflow.engine.memory.handle import BufferHandle
from nibbleflow.engine.server.training.schema import JoinBody
from nibbleflow.engine.server.training.update import UpdateError
from nibbleflow.settings import child_environment


class TrainerGroup:
    """One group. After any failure it is left, so that the trainer's calls fail and do not hang."""

    def __init__(self, body: JoinBody, timeout: float) -> None:
        self.name = body.group_name
        self.is_on_gpu = body.backend == "nccl"
        self._body = body
        self._timeout = timeout
        self._members: list[Process] = []

    @property
    def is_joined(self) -> bool:
        return bool(self._members)

    async def join(self, devices: list[str]) -> None:
        """Start a member on each rank's device, and wait until the whole group has met."""
        body = self._body
        # Both sides must agree on this, and trainers that were written for SGLang set it as SGLang does.
        environment = {"NCCL_CUMEM_ENABLE": "0"} | child_environment()
        for _ in devices:
            command = [sys.executable, "-P", "-m", "nibbleflow.engine.group_member"]
            member = await asyncio.create_subprocess_exec(
                *command, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True
            )
            self._members.append(member)
        settings = {
            "address": body.master_address.strip("[]"),
            "port": body.master_port,
            "name": self.name,
            "backend": body.backend,
            "world_size": body.world_size,
        }
        orders = [
            settings | {"rank": body.rank_offset + rank, "device": device}
            for rank, device in enumerate(devices)
        ]
        await self._order(orders, f"Joining the group {self.name}")

    async def receive(self, spans: list[tuple[int, int]], handles: list[BufferHandle] | None) -> None:
        """Receive one broadcast into each span of each rank's buffer, or discard them if there are none."""
        targets: list[Any] = [None] * len(self._members)
        for rank, handle in enumerate(handles or ()):
            if rank == 0 or handle.gpu:  # the ranks share one buffer in host memory
                targets[rank] = list(handle)
        orders = [{"handle": target, "spans": spans} for target in targets]
        for reply in await self._order(orders, f"Receiving from the group {self.name}"):
            if reply["problem"]:
                raise UpdateError(reply["problem"])

    async def leave(self) -> None:
        """End the members, which closes their connections to the trainer."""
        members = self._members
        self._members = []
        for member in members:
            with suppress(ProcessLookupError):
                member.kill()
        for member in members:
            await member.wait()

    async def _order(self, orders: list[dict[str, Any]], action: str) -> list[dict[str, Any]]:
        """Give each member its order, and return their replies."""
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.gather(*map(_ask, self._members, orders))
        except TimeoutError:
            cause = f"nothing came for {self._timeout:g} s (--weight-update-timeout)"
        except UpdateError as error:
            cause = str(error)
        await self.leave()
        raise UpdateError(f"{action} failed, and the engine has left it. The trainer may have died: {cause}")


async def _ask(member: Process, order: dict[str, Any]) -> dict[str, Any]:
    assert member.stdin and member.stdout
    member.stdin.write(orjson.dumps(order) + b"\n")
    line = await member.stdout.readline()
    if not line:
        raise UpdateError("the receiving process ended, as it does if a tensor is larger than was announced")
    reply = orjson.loads(line)
    if "failure" in reply:
        raise UpdateError(reply["failure"])
    return reply
