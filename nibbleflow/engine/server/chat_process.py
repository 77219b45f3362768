"""The process that renders chats for `chat_renderer`, within limits on its time and memory."""

import marshal
import resource
import signal
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from nibbleflow.checkpoint.chat import ChatConfig
from nibbleflow.engine.server.limits import MAX_PROMPT_CHARACTERS
from nibbleflow.errors import UsageError
from nibbleflow.settings import hide_torch

LENGTH = struct.Struct("q")  # precedes each message
RENDER_SECONDS = 5  # of processor time, after which SIGPROF ends the process
RENDER_BYTES = 1 << 30


def frame(message: Any) -> bytes:
    """Encode a message. Unlike JSON libraries, marshal takes every value that a parsed body can hold."""
    content = marshal.dumps(message)
    return LENGTH.pack(len(content)) + content


def _render(render_chat: Callable[..., str], chat: dict[str, Any], *arguments: Any) -> tuple[bool, str]:
    """Return whether the chat could be rendered, and the prompt or the reason."""
    signal.setitimer(signal.ITIMER_PROF, RENDER_SECONDS)
    try:
        prompt = render_chat(ChatConfig(**chat), *arguments)
    except UsageError as error:
        if isinstance(error.__context__, MemoryError):
            return False, f"The chat template takes over {RENDER_BYTES >> 30} GiB for these messages."
        return False, str(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        return False, f"The chat is {len(prompt):,} characters; a prompt may have {MAX_PROMPT_CHARACTERS:,}."
    return True, prompt


def main() -> None:
    """Answer each message on standard input, until it closes."""
    hide_torch()
    from nibbleflow.engine.server.chat_template import render_chat  # the front process must not import it

    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError):  # a lower limit is in force
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + RENDER_BYTES, hard_limit)
        )
    while header := sys.stdin.buffer.read(LENGTH.size):
        (length,) = LENGTH.unpack(header)
        sys.stdout.buffer.write(frame(_render(render_chat, *marshal.loads(sys.stdin.buffer.read(length)))))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
