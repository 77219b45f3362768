"""Renders chats in helper processes. A template is a program, and only a process can be ended at will."""

import asyncio
import marshal
import signal
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from typing import Any

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine.server import chat_process
from nibbleflow.engine.server.chat_process import LENGTH, RENDER_SECONDS, frame
from nibbleflow.engine.server.limits import MAX_CHAT_BYTES
from nibbleflow.engine.server.worker_client import EngineDownError
from nibbleflow.errors import UsageError
from nibbleflow.settings import child_environment

PROCESSES_PER_POOL = 2
SHORT_CHAT_MESSAGES = 32
SHORT_CHAT_BYTES = 256 << 10
WAIT_SECONDS = 60  # for a process, and for its answer


class ChatRenderer:
    """Two pools of processes, so that short chats never wait behind long ones."""

    def __init__(self) -> None:
        self._short_chats = _Pool()
        self._long_chats = _Pool()

    async def render(
        self,
        chat: ChatConfig,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        continue_last: bool,
        body_bytes: int,
    ) -> str:
        """Return what `render_chat` does. Raise UsageError if the template takes too long."""
        if body_bytes > MAX_CHAT_BYTES:
            raise UsageError(f"A chat's body may have at most {MAX_CHAT_BYTES:,} bytes.")
        try:
            job = frame((vars(chat), messages, variables, continue_last))
        except ValueError:
            raise UsageError("The chat is nested too deeply.") from None
        is_short = len(messages) <= SHORT_CHAT_MESSAGES and body_bytes <= SHORT_CHAT_BYTES
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                is_rendered, text = await (self._short_chats if is_short else self._long_chats).run(job)
        except TimeoutError:
            raise EngineDownError(f"Other chats kept the chat template busy for {WAIT_SECONDS} s.") from None
        if not is_rendered:
            raise UsageError(text)
        return text

    async def close(self) -> None:
        """End the processes. No chat may still be rendering."""
        await self._short_chats.close()
        await self._long_chats.close()


class _Pool:
    """Processes that render one chat at a time each. They start when they are first needed."""

    def __init__(self) -> None:
        self._vacancies = asyncio.Semaphore(PROCESSES_PER_POOL)
        self._idle: list[Process] = []

    async def run(self, job: bytes) -> tuple[bool, str]:
        async with self._vacancies:
            self._idle = [process for process in self._idle if process.returncode is None]
            process = self._idle.pop() if self._idle else await _start_process()
            try:
                answer = await _exchange(process, job)
            except BaseException:
                await _end_process(process)
                raise
            self._idle.append(process)
            return answer

    async def close(self) -> None:
        while self._idle:
            await _end_process(self._idle.pop())


async def _start_process() -> Process:
    command = [sys.executable, "-P", "-m", chat_process.__name__]
    try:
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, start_new_session=True, env=child_environment()
        )
    except OSError as error:
        raise EngineDownError(f"No process could be started to render the chat ({error}).") from None


async def _exchange(process: Process, job: bytes) -> tuple[bool, str]:
    assert process.stdin and process.stdout
    process.stdin.write(job)
    try:
        (length,) = LENGTH.unpack(await process.stdout.readexactly(LENGTH.size))
        return marshal.loads(await process.stdout.readexactly(length))
    except asyncio.IncompleteReadError:
        status = await process.wait()
    if status == -signal.SIGPROF:
        raise UsageError(
            f"The model's chat template takes more than {RENDER_SECONDS} s for these messages. "
            "Send fewer, or render them yourself and use /v1/completions."
        )
    raise EngineDownError(f"The process that rendered the chat ended with status {status}.")


async def _end_process(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.communicate()
