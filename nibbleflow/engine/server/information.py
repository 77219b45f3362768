"""The routes that say how the server is and what it serves."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nibbleflow.engine.server.generation import NOT_FINITE
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.running import Generator
from nibbleflow.engine.server.schema import GenerateBody, SamplingParams
from nibbleflow.version import __version__


def information_routes(generator: Generator, arguments: Mapping[str, Any]) -> APIRouter:
    """`arguments` are those of the launch, without the keys."""
    router = APIRouter()
    link = generator.link

    @router.get("/health")
    @router.get("/ready")
    async def health() -> Response:
        link.require_health()
        return Response()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """A busy engine proves itself by its progress, and gets no request of its own."""
        link.require_health()
        if link.is_idle and not link.metrics.load.paused:
            one_token = SamplingParams(max_new_tokens=1, temperature=0)
            (probe,), _ = await generator.admit(GenerateBody(input_ids=[0], sampling_params=one_token))
            while not (probe.done.done() or link.metrics.load.paused):
                await asyncio.wait([probe.done], timeout=0.5)
                link.require_health()
            if probe.failed:
                raise HTTPException(503, NOT_FINITE)
        return Response()

    @router.get("/get_model_info")
    @router.get("/model_info")
    async def model_info() -> Response:
        return json_reply(link.serving())

    @router.get("/get_server_info")
    @router.get("/server_info")
    async def server_info() -> Response:
        info = link.serving()
        load = link.metrics.load
        state = {"last_gen_throughput": link.metrics.throughput, "load": load}
        limits = {
            "max_total_num_tokens": info["max_total_tokens"],
            "max_req_input_len": info["context_length"],
        }
        return json_reply({**arguments, **info, **limits, "internal_states": [state], "version": __version__})

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(link.metrics), media_type=CONTENT_TYPE_LATEST)  # type: ignore[arg-type]

    return router
