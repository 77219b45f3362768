"""The engine's figures, as an HTTP client sees them."""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks import synthetic
from benchmarks.report import print_table
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.client.launch import EngineProcess

TRIALS = 3
CONNECTIONS = 4096


def run(checkpoint: Path) -> None:
    print_table("Serving", ["Figure", "Value"], _rows(checkpoint))


def _rows(checkpoint: Path) -> Iterator[tuple[str, object]]:
    started = time.perf_counter()
    with EngineProcess(checkpoint, "cuda") as engine:
        info = engine.wait_until_ready().model_info()
        yield "Seconds from launch to ready", time.perf_counter() - started
        yield (
            "Weights in GPU memory over the checkpoint's size",
            f"{info['weight_bytes'] / open_checkpoint(checkpoint).size:.4f}",
        )

        def host_gigabytes() -> float:
            front = psutil.Process(engine.pid)
            return sum(process.memory_info().rss for process in [front, *front.children()]) / 1e9

        batch, single = rates(engine)
        yield f"Output tokens/s, {synthetic.REQUESTS:,} requests at once", batch
        yield "Tokens/s, one request", single
        before = host_gigabytes()
        one_batch = sum(question.new_tokens for question in synthetic.questions(synthetic.REQUESTS)) / batch
        yield (
            "Time for ten times the requests, over the time for one batch",
            _seconds(engine, synthetic.questions(10 * synthetic.REQUESTS)) / one_batch,
        )
        yield "Host memory in GB, before and after those", f"{before:.2f}, {host_gigabytes():.2f}"


def rates(engine: EngineProcess) -> list[float]:
    """Output tokens/s of the batch, and of one request."""
    single = [synthetic.Question(synthetic.token_ids(random.Random(0), 64), 256)]
    return [
        sum(question.new_tokens for question in load)
        / statistics.median(_seconds(engine, load) for _ in range(TRIALS))
        for load in (synthetic.questions(synthetic.REQUESTS), single)
    ]


def _seconds(engine: EngineProcess, load: list[synthetic.Question]) -> float:
    engine.client.flush_cache()
    return asyncio.run(_ask_all(engine.url, load))


def request_body(question: synthetic.Question) -> bytes:
    sampling = {"temperature": 0, "max_new_tokens": question.new_tokens, "ignore_eos": True}
    return json.dumps({"input_ids": question.prompt, "sampling_params": sampling}).encode()


def session(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url, connector=aiohttp.TCPConnector(limit=CONNECTIONS), headers={"Content-Type": "application/json"}
    )


async def post(http: aiohttp.ClientSession, route: str, body: bytes) -> dict[str, Any]:
    async with http.post(route, data=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"{route}: {reply.status} {await reply.text()}")
        return await reply.json()


async def _ask_all(url: str, load: list[synthetic.Question]) -> float:
    bodies = list(map(request_body, load))
    async with session(url) as http:
        started = time.perf_counter()
        replies = await asyncio.gather(*(post(http, "/generate", body) for body in bodies))
        seconds = time.perf_counter() - started
    if [len(reply["output_ids"]) for reply in replies] != [question.new_tokens for question in load]:
        raise RuntimeError("the engine did not return the tokens that were asked for")
    return seconds
