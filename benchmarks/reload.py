"""What a reload costs the trainer who asks for it, and the clients who keep generating meanwhile."""

import asyncio
import json
import random
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from benchmarks import synthetic
from benchmarks.report import print_table
from benchmarks.serving import post, request_body, session
from nibbleflow.client.launch import EngineProcess

RELOADS = {"device": 4, "host": 2}
CLIENTS = 8
SETTLE_SECONDS = 0.3
PHASES = ("inspect", "stage", "drain", "commit")


def run(a: Path, b: Path) -> None:
    header = ["Staging", "Reload", "Reply", *PHASES, "Longest silence before", "Longest silence during"]
    rows = (row for staging in RELOADS for row in _rows(a, b, staging))
    print_table(f"Reloads beside {CLIENTS} clients, in ms", header, rows)


def _rows(a: Path, b: Path, staging: str) -> Iterator[tuple[object, ...]]:
    with EngineProcess(a, "cuda", [f"--staging={staging}"]) as engine:
        engine.wait_until_ready()
        for number in range(RELOADS[staging]):
            seconds = asyncio.run(_reload_under_load(engine.url, a if number % 2 else b))
            yield staging, number + 1, *(value * 1e3 for value in seconds)


async def _reload_under_load(url: str, checkpoint: Path) -> list[float]:
    """Clients ask for one token at a time, so every step answers some. A silence is a time with no answer."""
    answered: list[float] = []
    versions = set()
    stopping = asyncio.Event()

    async def keep_asking(seed: int) -> None:
        body = request_body(synthetic.Question(synthetic.token_ids(random.Random(seed), 8), 1))
        while not stopping.is_set():
            versions.add((await post(http, "/generate", body))["meta_info"]["weight_version"])
            answered.append(time.perf_counter())

    def longest_silence() -> float:
        return max(later - earlier for earlier, later in pairwise(answered))

    async with session(url) as http, asyncio.TaskGroup() as clients:
        for seed in range(CLIENTS):
            clients.create_task(keep_asking(seed))
        await asyncio.sleep(2 * SETTLE_SECONDS)
        usual = longest_silence()
        started = time.perf_counter()
        del answered[:-1]
        order = json.dumps({"model_path": str(checkpoint.absolute())}).encode()
        phases = (await post(http, "/update_weights_from_disk", order))["seconds"]
        seconds = time.perf_counter() - started
        await asyncio.sleep(SETTLE_SECONDS)
        stopping.set()
    if len(versions) != 2:
        raise RuntimeError(f"the clients saw the versions {versions}, not an old and a new one")
    return [seconds, *(phases[name] for name in PHASES), usual, longest_silence()]
