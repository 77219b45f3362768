"""The process that stands for one of the engine's ranks in a trainer's process group.

It receives broadcasts into the engine's shared buffer. It is a process of its own because gloo and NCCL
abort or hang when a peer misbehaves, and killing it is the one sure way to free that peer.
"""

import os
import sys
import threading
from contextlib import ExitStack, closing
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import orjson
import torch
from torch import distributed

from nibbleflow.engine.memory.handle import BufferHandle
from nibbleflow.engine.memory.shared import SharedBuffer
from nibbleflow.errors import NibbleflowError

UNSENT_BYTE = 0xFF  # makes NaN in every float type, so a broadcast that falls short is noticed
PATIENCE = timedelta(days=1)  # the front process keeps the time


def join(address: str, port: int, name: str, backend: str, rank: int, world_size: int) -> Any:
    """Join a group as SGLang does. Its keys in the trainer's store follow from torch's private helper."""
    store = distributed.TCPStore(address, port, world_size, is_master=False, timeout=PATIENCE)  # type: ignore[attr-defined]
    group, _ = distributed.distributed_c10d._new_process_group_helper(
        world_size,
        rank,
        [],
        distributed.Backend(backend),
        distributed.PrefixStore(name, store),  # type: ignore[attr-defined]
        group_name=name,  # type: ignore[arg-type]
        timeout=PATIENCE,
    )
    return group


def receive(group: Any, device: torch.device, handle: list[Any] | None, spans: list[list[int]]) -> str | None:
    """Receive a broadcast into each span of the buffer's first slot. Without a buffer, discard them.

    Return why the buffer could not be used, if that is so. The trainer has then been served all the same.
    """
    num_bytes = max((end for _, end in spans), default=0)
    memory = None
    problem = None
    with ExitStack() as stack:
        try:
            if handle:
                buffer = stack.enter_context(closing(SharedBuffer.open(BufferHandle(*handle))))
                memory = buffer.slots[0][:num_bytes]
        except NibbleflowError as error:
            problem = str(error)
        if memory is None:
            memory = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        memory.fill_(UNSENT_BYTE)
        for work in [group.broadcast(memory[start:end], 0) for start, end in spans]:
            work.wait()
        if device.type == "cuda":
            torch.cuda.synchronize()
    return problem


def _read_orders(orders: SimpleQueue[dict[str, Any]]) -> None:
    """Queue the front process's lines, and exit when it is gone, even in the middle of a broadcast."""
    for line in sys.stdin.buffer:
        orders.put(orjson.loads(line))
    os._exit(0)


def main() -> None:
    """Join the group that the first line of standard input names, and receive a bucket for each other."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # gloo and NCCL write to standard output
    orders: SimpleQueue[dict[str, Any]] = SimpleQueue()
    threading.Thread(target=_read_orders, args=[orders], daemon=True).start()
    torch.set_num_threads(1)
    try:
        settings = orders.get()
        device = torch.device(settings.pop("device"))
        if device.type == "cuda":
            torch.cuda.set_device(device)
        group = join(**settings)
        replies.write(b"{}\n")
        while True:
            replies.write(orjson.dumps({"problem": receive(group, device, **orders.get())}) + b"\n")
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        replies.write(orjson.dumps({"failure": first_line[:1000]}) + b"\n")
    os._exit(1)


if __name__ == "__main__":
    main()
