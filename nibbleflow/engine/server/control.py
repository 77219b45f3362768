"""The routes that change what the engine serves, or whether it does."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse

from nibbleflow.engine.messages import CommandReply
from nibbleflow.engine.server.link import Link
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.schema import AbortBody, CheckerBody, PauseBody, ReloadBody, VersionBody
from nibbleflow.errors import UsageError

FLUSH_RETRY_SECONDS = 0.02
NO_PICKLES = (
    "Tensors sent over HTTP are pickles, which nibbleflow never loads. Save them as safetensors "
    "(/dev/shm is fast) and call /update_weights_from_disk, with partial: true for only some of them."
)
NO_RESET = (
    "reset_tensors is not supported: the engine never serves garbage on purpose. "
    "To prove an update, compare the checksum with that of an engine started on the same checkpoint."
)


def control_routes(link: Link) -> list[APIRouter]:
    return [_traffic_routes(link), _weight_routes(link)]


def _traffic_routes(link: Link) -> APIRouter:
    router = APIRouter()

    @router.get("/flush_cache")
    @router.post("/flush_cache")
    async def flush_cache(timeout: Annotated[float, Query(ge=0, le=3600)] = 0) -> Response:
        deadline = time.monotonic() + timeout
        while not (reply := await link.command("flush")).success and time.monotonic() < deadline:
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return PlainTextResponse(reply.message + "\n", 200 if reply.success else 400)

    @router.post("/pause_generation")
    async def pause_generation(body: PauseBody | None = None) -> Response:
        reply = await link.command("pause", mode=(body or PauseBody()).mode)
        return json_reply({"message": reply.message, "status": "ok"})

    @router.post("/continue_generation")
    async def continue_generation() -> Response:
        return json_reply({"message": (await link.command("continue")).message, "status": "ok"})

    @router.post("/abort_request")
    async def abort_request(body: AbortBody) -> Response:
        link.serving()
        if not (body.abort_all or body.rid):
            raise UsageError("Give a rid, or abort_all: true.")
        link.abort_named(None if body.abort_all else body.rid)
        return Response()

    return router


def _weight_routes(link: Link) -> APIRouter:
    router = APIRouter()
    snapshot: str | None = None

    @router.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: ReloadBody) -> Response:
        reply = await link.command("reload", **body.model_dump(exclude={"load_format"}))
        if reply.success:
            link.metrics.reload_seconds = reply.details["seconds"]["total"]
        return _outcome(reply.success, reply.message, num_paused_requests=0, **reply.details)

    @router.post("/update_weights_from_tensor")
    async def update_weights_from_tensor() -> Response:
        return _outcome(False, NO_PICKLES)

    @router.post("/update_weight_version")
    async def update_weight_version(body: VersionBody) -> Response:
        reply = await link.command("rename", **body.model_dump())
        return _outcome(reply.success, reply.message, new_version=body.new_version)

    @router.get("/weights_checker")
    @router.post("/weights_checker")
    async def weights_checker(body: CheckerBody | None = None) -> Response:
        nonlocal snapshot
        action = (body or CheckerBody()).action
        if action == "reset_tensors":
            return _outcome(False, NO_RESET)
        if action == "compare" and snapshot is None:
            return _outcome(False, "There is nothing to compare with: send the action snapshot first.")
        if not (reply := await link.command("checksum")).success:
            return _outcome(False, reply.message)
        if action == "snapshot":
            snapshot = reply.details["checksum"]
        elif action == "compare" and reply.details["checksum"] != snapshot:
            return _outcome(False, "The weights differ from the snapshot.", **_checksums(reply))
        return _outcome(True, reply.message, **_checksums(reply))

    return router


def _checksums(reply: CommandReply) -> dict[str, Any]:
    found = reply.details
    ranks = [
        {
            "checksums": {"arena": checksum},
            "per_gpu_checksum": checksum,
            "parallelism_info": {"tp_rank": rank, "tp_size": len(found["ranks"])},
        }
        for rank, checksum in enumerate(found["ranks"])
    ]
    return {
        "per_engine_checksum": found["checksum"],
        "ranks": ranks,
        "weight_version": found["weight_version"],
    }


def _outcome(success: bool, message: str, **more: Any) -> Response:
    return json_reply({"success": success, "message": message, **more}, 200 if success else 400)
