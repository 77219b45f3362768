"""The routes that report the server's health, its metrics and what it serves."""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nibbleflow.engine.server.generation_service import GenerationService
from nibbleflow.engine.server.replies import json_reply
from nibbleflow.engine.server.schema import GenerateBody, SamplingParams
from nibbleflow.version import __version__

# SGLang's settings that have one value here. Trainers assert on them.
ONE_NODE = {"nnodes": 1, "node_rank": 0, "gpu_id_step": 1, "dp_size": 1, "pp_size": 1, "ep_size": 1}


def information_routes(service: GenerationService, launch_args: Mapping[str, Any]) -> APIRouter:
    """Build the read-only routes. `launch_args` are the server's options, without the API keys."""
    router = APIRouter()
    worker = service.worker

    def activity() -> dict[str, Any]:
        load = worker.metrics.load
        state = {"paused": load.paused, "reload": worker.metrics.reload_state}
        if load.released_memory or not load.has_weights:
            return state | {"released_memory": load.released_memory, "needs_weights": not load.has_weights}
        return state

    def healthy() -> Response:
        """Answer 200, and say why requests may have to wait if there is a reason."""
        state = activity()
        return json_reply(state) if any(state.values()) else Response()

    @router.get("/health")
    @router.get("/ready")
    async def health() -> Response:
        worker.require_health()
        return healthy()

    @router.get("/health_generate")
    async def health_generate() -> Response:
        """Generate one token if the engine is idle. A busy engine proves itself by its progress."""
        worker.require_health()
        if worker.is_idle and not worker.metrics.load.is_halted:
            one_token = SamplingParams(max_new_tokens=1, temperature=0)
            generations, _ = await service.admit(GenerateBody(input_ids=[0], sampling_params=one_token))
            (probe,) = generations
            while not (probe.done.done() or worker.metrics.load.is_halted):
                await asyncio.wait([probe.done], timeout=0.5)
                worker.require_health()
            if probe.failure:
                raise HTTPException(503, probe.failure)
        return healthy()

    @router.get("/get_model_info")
    @router.get("/model_info")
    async def model_info() -> Response:
        return json_reply(worker.require_serving() | activity())

    @router.get("/get_weight_version")
    async def weight_version() -> Response:
        return json_reply({"weight_version": worker.require_serving()["weight_version"]})

    @router.get("/get_server_info")
    @router.get("/server_info")
    async def server_info() -> Response:
        info = worker.require_serving() | activity()
        load = worker.metrics.load
        state = {"last_gen_throughput": worker.metrics.throughput, "load": load}
        limits = {
            "max_total_num_tokens": info["max_total_tokens"],
            "max_req_input_len": info["context_length"],
        }
        return json_reply(
            {**ONE_NODE, **launch_args, **info, **limits, "internal_states": [state], "version": __version__}
        )

    @router.get("/get_load")
    async def get_load() -> Response:
        """Report the load as SGLang does, for its router to balance by."""
        capacity = worker.require_serving()["max_total_tokens"]
        load = worker.metrics.load
        report = {
            "dp_rank": 0,
            "num_reqs": load.running + load.waiting,
            "num_waiting_reqs": load.waiting,
            "num_tokens": round(load.cache_usage * capacity),
        }
        return json_reply([report])

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(worker.metrics), media_type=CONTENT_TYPE_LATEST)  # type: ignore[arg-type]

    return router
