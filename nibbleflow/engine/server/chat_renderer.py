"""Renders chats in helper processes. A template is a program, and only a process can be ended at will."""

import asyncio
import marshal
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine.server import chat_process
from nibbleflow.engine.server.chat_process import LENGTH, RENDER_SECONDS, frame
from nibbleflow.engine.server.limits import MAX_CHAT_BYTES
from nibbleflow.engine.server.worker_client import EngineDownError
from nibbleflow.errors import NibbleflowError, UsageError
from nibbleflow.settings import child_environment

PROCESSES_PER_POOL = 2
SHORT_CHAT_MESSAGES = 32
SHORT_CHAT_BYTES = 256 << 10
SHORT_CHATS_PER_BATCH = 32  # one at a time would halve the rate at which chats are admitted
WAIT_SECONDS = 60  # for a process, and for its answer


class ChatRenderer:
    """Two pools of processes, so that short chats never wait behind long ones."""

    def __init__(self) -> None:
        self._short_chats = _Pool(SHORT_CHATS_PER_BATCH)
        self._long_chats = _Pool(1)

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
            message = frame((vars(chat), messages, variables, continue_last))
        except ValueError:
            raise UsageError("The chat is nested too deeply.") from None
        is_short = len(messages) <= SHORT_CHAT_MESSAGES and body_bytes <= SHORT_CHAT_BYTES
        pool = self._short_chats if is_short else self._long_chats
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                is_rendered, text = await pool.run(message)
        except TimeoutError:
            raise EngineDownError(f"Other chats kept the chat template busy for {WAIT_SECONDS} s.") from None
        if not is_rendered:
            raise UsageError(text)
        return text

    async def close(self) -> None:
        """End the processes."""
        await self._short_chats.close()
        await self._long_chats.close()


class _Job(NamedTuple):
    """A chat as `chat_process` reads it, and the answer, which is cancelled if its request gives up."""

    message: bytes
    answer: asyncio.Future[tuple[bool, str]]


class _Pool:
    """Processes that each take up to `batch_size` waiting chats at a time. They start when first needed."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._queue = asyncio.Queue[_Job]()
        self._feeders: list[asyncio.Task[None]] = []

    async def run(self, message: bytes) -> tuple[bool, str]:
        if not self._feeders:
            self._feeders = [asyncio.create_task(self._feed()) for _ in range(PROCESSES_PER_POOL)]
        job = _Job(message, asyncio.get_running_loop().create_future())
        self._queue.put_nowait(job)
        return await job.answer

    async def close(self) -> None:
        for feeder in self._feeders:
            feeder.cancel()
        await asyncio.gather(*self._feeders, return_exceptions=True)

    async def _feed(self) -> None:
        """Keep one process busy. If it ends, the chat that it was rendering fails and the rest go again."""
        process = None
        try:
            while True:
                batch = await self._next_batch()
                try:
                    if process is None or process.returncode is not None:
                        process = await _start_process()
                    await _render_batch(process, batch)
                except NibbleflowError as error:
                    if not (answer := batch.popleft().answer).done():
                        answer.set_exception(error)
                    for job in batch:
                        self._queue.put_nowait(job)
        finally:
            if process:
                await _end_process(process)

    async def _next_batch(self) -> deque[_Job]:
        batch = deque[_Job]()
        while not batch or (len(batch) < self._batch_size and not self._queue.empty()):
            job = await self._queue.get()
            if not job.answer.done():
                batch.append(job)
        return batch


async def _start_process() -> Process:
    command = [sys.executable, "-P", "-m", chat_process.__name__]
    try:
        return await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, start_new_session=True, env=child_environment()
        )
    except OSError as error:
        raise EngineDownError(f"No process could be started to render the chat ({error}).") from None


async def _render_batch(process: Process, batch: deque[_Job]) -> None:
    """Send the chats in one write, and take each from the batch once it has been answered."""
    assert process.stdin
    process.stdin.write(b"".join(job.message for job in batch))
    while batch:
        result = await _read_answer(process)
        if not (answer := batch.popleft().answer).done():
            answer.set_result(result)


async def _read_answer(process: Process) -> tuple[bool, str]:
    assert process.stdout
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
