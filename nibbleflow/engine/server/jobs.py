"""Waits for a command that the worker queues, for as long as its caller does."""

import asyncio
from typing import Any

from fastapi import Request

from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.server.generation_service import client_leaves
from nibbleflow.engine.server.worker_client import EngineDownError, WorkerClient

CANCEL_SECONDS = 10  # the worker sees a cancellation between its steps


async def run_job(
    worker: WorkerClient, request: Request, timeout: float | None, name: str, **arguments: Any
) -> CommandReply:
    """Run a command that may take long, and cancel it if its client leaves or the timeout passes."""
    worker.require_accepting()
    command_id, reply = worker.start_command(name, **arguments)
    departure = asyncio.create_task(client_leaves(request.receive))
    endings: list[asyncio.Future[Any]] = [reply, departure]
    try:
        done, _ = await asyncio.wait(endings, timeout=timeout, return_when="FIRST_COMPLETED")
    finally:
        departure.cancel()
    if reply.done():
        return reply.result()
    worker.cancel_command(
        command_id, "Its caller has left." if done else f"Its timeout of {timeout:g} s is over."
    )
    try:
        return await asyncio.wait_for(reply, CANCEL_SECONDS)
    except TimeoutError:
        raise EngineDownError(
            f"The timeout is over, and the engine is in a long step or in the commit. The {name} is "
            "cancelled unless its commit has begun; /model_info will tell."
        ) from None
