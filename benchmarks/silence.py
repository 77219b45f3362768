"""Measures for how long an engine stops serving, with clients in a process of their own."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import aiohttp

CLIENTS = 8
SETTLE_SECONDS = 0.3


@dataclass
class Silence:
    """The longest times in which no client got an answer, before an update and during it."""

    before: float = 0.0
    during: float = 0.0


@contextmanager
def under_load(url: str) -> Iterator[Silence]:
    """Keep clients asking during the block, which must change the weights. The result is filled in after."""
    command = [sys.executable, "-m", "benchmarks.silence", url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as clients:
        clients.stdout.readline()
        time.sleep(2 * SETTLE_SECONDS)
        silence = Silence()
        started = time.monotonic()
        yield silence
        time.sleep(SETTLE_SECONDS)
        answered, versions = json.loads(clients.communicate()[0])
    if len(versions) != 2:
        raise RuntimeError(f"the clients saw the versions {versions}, not an old and a new one")
    silence.before = max(later - earlier for earlier, later in pairwise(answered) if later < started)
    silence.during = max(later - earlier for earlier, later in pairwise(answered) if later >= started)


async def _ask_until_input_ends(url: str) -> None:
    """Ask for one token at a time, so that every step answers some client."""
    answered: list[float] = []
    versions = set()
    input_ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))

    async def keep_asking(client: int) -> None:
        body = {"input_ids": [1000 + client] * 8, "sampling_params": {"max_new_tokens": 1, "temperature": 0}}
        while not input_ended.done():
            async with http.post("/generate", json=body) as reply:
                versions.add((await reply.json())["meta_info"]["weight_version"])
            answered.append(time.monotonic())

    print(flush=True)
    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        await asyncio.gather(*map(keep_asking, range(CLIENTS)))
    print(json.dumps([answered, sorted(versions)]))


if __name__ == "__main__":
    asyncio.run(_ask_until_input_ends(sys.argv[1]))
