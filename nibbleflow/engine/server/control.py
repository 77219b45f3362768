"""The routes that change what the engine serves, or whether it does."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse

from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.server.bodies import BoundedRoute
from nibbleflow.engine.server.jobs import run_job
from nibbleflow.engine.server.replies import json_reply, result_reply
from nibbleflow.engine.server.schema import AbortBody, CheckerBody, PauseBody, ReloadBody, VersionBody
from nibbleflow.engine.server.training.broadcasts import Broadcasts
from nibbleflow.engine.server.worker_client import WorkerClient
from nibbleflow.errors import UsageError

FLUSH_RETRY_SECONDS = 0.02
PICKLES_REFUSED = (
    "This route's tensors are pickles, which nibbleflow never loads. Send them with EngineClient.push or "
    "through a process group, or save them and call /update_weights_from_disk."
)
RESET_REFUSED = (
    "reset_tensors is not supported: the engine never serves garbage on purpose. "
    "To prove an update, compare the checksum with that of an engine started on the same checkpoint."
)


def control_routes(worker: WorkerClient, broadcasts: Broadcasts) -> list[APIRouter]:
    """Build the routers that need the admin key."""
    return [_traffic_routes(worker, broadcasts), _weight_routes(worker, broadcasts)]


def _traffic_routes(worker: WorkerClient, broadcasts: Broadcasts) -> APIRouter:
    """Build the routes that flush the prefix cache, and pause, continue or abort requests."""
    router = APIRouter(route_class=BoundedRoute)

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache(request: Request, timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        deadline = time.monotonic() + timeout
        reply = await worker.command("flush")
        while not reply.success and time.monotonic() < deadline and not await request.is_disconnected():
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
            reply = await worker.command("flush")
        return PlainTextResponse(reply.message + "\n", 200 if reply.success else 400)

    @router.post("/pause_generation")
    async def pause_generation(body: PauseBody | None = None) -> Response:
        broadcasts.note_pause()
        reply = await worker.command("pause", mode=(body or PauseBody()).mode)
        return json_reply({"message": reply.message, "status": "ok"})

    @router.post("/continue_generation")
    async def continue_generation() -> Response:
        try:
            await broadcasts.note_continue()
        finally:  # the old weights serve on, and the trainer hears that its update came to nothing
            reply = await worker.command("continue")
        return json_reply({"message": reply.message, "status": "ok"})

    @router.post("/abort_request")
    async def abort_request(body: AbortBody) -> Response:
        worker.require_serving()
        if not (body.abort_all or body.rid):
            raise UsageError("Give a rid, or abort_all: true.")
        worker.abort_by_rid(None if body.abort_all else body.rid)
        return Response()

    return router


def _weight_routes(worker: WorkerClient, broadcasts: Broadcasts) -> APIRouter:
    """Build the routes that reload, rename and checksum the weights."""
    router = APIRouter(route_class=BoundedRoute)
    snapshot_checksum: str | None = None

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: ReloadBody, request: Request) -> Response:
        arguments = body.model_dump(exclude={"load_format", "timeout"})
        reply = await run_job(worker, request, body.timeout, "reload", **arguments)
        if reply.success:
            worker.metrics.reload_seconds = reply.details["seconds"]["total"]
        return result_reply(reply.success, reply.message, num_paused_requests=0, **reply.details)

    @router.post("/update_weights_from_tensor")
    async def update_weights_from_tensor() -> Response:
        return result_reply(False, PICKLES_REFUSED)

    @router.post("/update_weight_version")
    async def update_weight_version(body: VersionBody) -> Response:
        if await broadcasts.name_pending(body):
            return result_reply(
                True, "The session's weights will have this version.", new_version=body.new_version
            )
        reply = await worker.command("rename", **body.model_dump())
        return result_reply(reply.success, reply.message, new_version=body.new_version)

    @router.get("/weights_checker")
    @router.post("/weights_checker")
    async def weights_checker(request: Request, body: CheckerBody | None = None) -> Response:
        nonlocal snapshot_checksum
        action = (body or CheckerBody()).action
        if action == "reset_tensors":
            return result_reply(False, RESET_REFUSED)
        if action == "compare" and snapshot_checksum is None:
            return result_reply(False, "There is nothing to compare with: send the action snapshot first.")
        reply = await run_job(worker, request, None, "checksum")
        if not reply.success:
            return result_reply(False, reply.message)
        if action == "snapshot":
            snapshot_checksum = reply.details["checksum"]
        elif action == "compare" and reply.details["checksum"] != snapshot_checksum:
            return result_reply(False, "The weights differ from the snapshot.", **_checksum_fields(reply))
        return result_reply(True, reply.message, **_checksum_fields(reply))

    return router


def _checksum_fields(reply: CommandReply) -> dict[str, Any]:
    """Lay out the worker's checksums as SGLang's /weights_checker does."""
    details = reply.details
    ranks = [
        {
            "checksums": {"arena": checksum},
            "per_gpu_checksum": checksum,
            "parallelism_info": {"tp_rank": rank, "tp_size": len(details["ranks"])},
        }
        for rank, checksum in enumerate(details["ranks"])
    ]
    return {
        "per_engine_checksum": details["checksum"],
        "ranks": ranks,
        "weight_version": details["weight_version"],
    }
