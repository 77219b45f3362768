"""The routes that take weights without files, and those that release and resume memory."""

from contextlib import suppress
from typing import Annotated, get_args

from fastapi import APIRouter, Query, Request, Response
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from nibbleflow.engine.memory.handle import BucketEntry
from nibbleflow.engine.messages import CommandReply, PushKind
from nibbleflow.engine.options import MemoryTag
from nibbleflow.engine.server.bodies import BoundedRoute
from nibbleflow.engine.server.guard import STREAM_ROUTE
from nibbleflow.engine.server.jobs import run_job
from nibbleflow.engine.server.replies import json_reply, result_reply
from nibbleflow.engine.server.training import schema
from nibbleflow.engine.server.training.broadcasts import Broadcasts
from nibbleflow.engine.server.training.stream import stage_stream
from nibbleflow.engine.server.training.update import Update, UpdateError
from nibbleflow.engine.server.training.updates import Updates, commit_unless_left
from nibbleflow.engine.server.worker_client import WorkerClient
from nibbleflow.errors import UsageError, summarize_validation_error

STAGED = "The bucket is staged."


def training_routes(updates: Updates, broadcasts: Broadcasts, has_memory_saver: bool) -> list[APIRouter]:
    """Build the trainers' routers, which need the admin key."""
    return [
        _push_routes(updates),
        _group_routes(broadcasts),
        _memory_routes(updates.worker, has_memory_saver),
    ]


def _push_routes(updates: Updates) -> APIRouter:
    """Build the routes that `EngineClient.push` calls."""
    router = APIRouter(route_class=BoundedRoute)

    def begin(options: schema.CommitOptions) -> Update:
        kind: PushKind = "partial" if options.partial else "whole"
        return updates.begin(kind, options.weight_version, options.abort_all_requests)

    async def share_buffer(update: Update, min_bytes: int) -> Response:
        on_gpu = updates.worker.require_serving()["execution"]["device"] != "cpu"
        handles = await update.share_buffer(min_bytes, on_gpu)
        distinct = [list(handle) for handle in dict.fromkeys(handles)]
        return result_reply(True, "The buffer is shared.", update_id=update.id, buffers=distinct)

    @router.post(STREAM_ROUTE)
    async def update_weights_from_stream(
        options: Annotated[schema.CommitOptions, Query()], request: Request
    ) -> Response:
        update = begin(options)
        try:
            with update.in_use():
                await stage_stream(update, request.stream())
        except BaseException as error:
            is_gone = isinstance(error, ClientDisconnect)
            update.abandon("Its sender disconnected." if is_gone else str(error))
            if is_gone or isinstance(error, UpdateError):
                raise await update.failure() from None
            raise
        return _committed(await commit_unless_left(update, request.receive))

    @router.post("/begin_shared_update")
    async def begin_shared_update(body: schema.SharedBeginBody) -> Response:
        return await share_buffer(begin(body), body.min_bytes)

    @router.post("/grow_shared_buffer")
    async def grow_shared_buffer(body: schema.SharedGrowBody) -> Response:
        return await share_buffer(updates.find(body.update_id), body.min_bytes)

    @router.post("/stage_shared_bucket")
    async def stage_shared_bucket(body: schema.SharedBucketBody) -> Response:
        await updates.find(body.update_id).stage(body.slot, [BucketEntry(*entry) for entry in body.tensors])
        return result_reply(True, STAGED)

    @router.post("/commit_shared_update")
    async def commit_shared_update(body: schema.SharedBody, request: Request) -> Response:
        return _committed(await commit_unless_left(updates.find(body.update_id), request.receive))

    @router.post("/abandon_shared_update")
    async def abandon_shared_update(body: schema.SharedBody) -> Response:
        with suppress(UpdateError):
            updates.find(body.update_id).abandon("Its sender gave it up.")
        return result_reply(True, "The update is given up.")

    return router


def _group_routes(broadcasts: Broadcasts) -> APIRouter:
    """Build SGLang's routes for a trainer's process group."""
    router = APIRouter(route_class=BoundedRoute)

    @router.post("/init_weights_update_group")
    async def init_weights_update_group(body: schema.JoinBody) -> Response:
        await broadcasts.join(body)
        return result_reply(True, "Succeeded to initialize custom process group.")

    @router.post("/destroy_weights_update_group")
    async def destroy_weights_update_group(body: schema.GroupBody | None = None) -> Response:
        await broadcasts.groups.joined((body or schema.GroupBody()).group_name).leave()
        return result_reply(True, "Succeeded to destroy custom process group.")

    @router.post("/begin_weight_update")
    async def begin_weight_update(body: schema.SessionBody | None = None) -> Response:
        broadcasts.begin_session(bool(body and body.partial))
        return result_reply(True, "The session is open.")

    @router.post("/update_weights_from_distributed")
    async def update_weights_from_distributed(request: Request) -> Response:
        fields = None
        try:  # here and not by FastAPI, because a refusal must also free the trainer from its broadcast
            fields = await request.json()
            body = schema.BroadcastBody.model_validate(fields)
        except ValueError as error:
            cause = (
                summarize_validation_error(error)
                if isinstance(error, ValidationError)
                else "The body is not JSON"
            )
            group_name = fields.get("group_name") if isinstance(fields, dict) else None
            raise await broadcasts.refuse_unread(group_name, f"{cause}.") from None
        reply = await broadcasts.receive(body)
        return _committed(reply) if reply else result_reply(True, STAGED)

    @router.post("/end_weight_update")
    async def end_weight_update(request: Request) -> Response:
        await request.body()
        return _committed(await commit_unless_left(broadcasts.take_session(), request.receive))

    @router.post("/post_process_weights")
    async def post_process_weights(body: schema.PostProcessBody) -> Response:
        if body.post_process_quantization:
            await broadcasts.settle_round()
        return result_reply(True, "The engine packs weights as they come, so nothing is left to do.")

    return router


def _memory_routes(worker: WorkerClient, has_memory_saver: bool) -> APIRouter:
    """Build the routes that give memory to a trainer on the same card, and take it back."""
    router = APIRouter(route_class=BoundedRoute)

    async def change_memory(command: str, request: Request, body: schema.MemoryBody | None) -> Response:
        if not has_memory_saver:
            raise UsageError(
                "The engine can release memory only if it is started with --enable-memory-saver."
            )
        reply = await run_job(
            worker, request, None, command, tags=(body and body.tags) or get_args(MemoryTag)
        )
        if not reply.success:
            raise UsageError(reply.message)
        return json_reply(None)

    @router.get("/release_memory_occupation")
    @router.post("/release_memory_occupation")
    async def release_memory_occupation(request: Request, body: schema.MemoryBody | None = None) -> Response:
        return await change_memory("release_memory", request, body)

    @router.get("/resume_memory_occupation")
    @router.post("/resume_memory_occupation")
    async def resume_memory_occupation(request: Request, body: schema.MemoryBody | None = None) -> Response:
        return await change_memory("resume_memory", request, body)

    return router


def _committed(reply: CommandReply) -> Response:
    return result_reply(True, reply.message, **reply.details)
