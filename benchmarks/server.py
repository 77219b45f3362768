"""Times any running server on the loads: nibbleflow, SGLang, or with --vllm also vLLM."""

import argparse
import asyncio
import json
import statistics
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.loads import LOADS, Load, Question
from benchmarks.report import print_table

TRIALS = 3
WARMUP_TOKENS = 128  # the most that a request generates in the warm-up
CONNECTIONS = 4096
TIMEOUT = aiohttp.ClientTimeout(total=3600)


class SglangApi:
    """The routes and bodies of nibbleflow and SGLang."""

    route = "/generate"

    async def flush(self, http: aiohttp.ClientSession) -> None:
        await _post(http, "/flush_cache", b"{}")

    def body(self, question: Question, is_sampled: bool) -> dict[str, Any]:
        sampling = {"temperature": int(is_sampled), "max_new_tokens": question.new_tokens, "ignore_eos": True}
        return {"input_ids": question.prompt, "sampling_params": sampling, "return_logprob": is_sampled}

    def num_generated(self, reply: Any) -> int:
        return reply["meta_info"]["completion_tokens"]


class VllmApi(SglangApi):
    """Those of vLLM, which has the route for flushing only under VLLM_SERVER_DEV_MODE=1."""

    route = "/v1/completions"

    async def flush(self, http: aiohttp.ClientSession) -> None:
        reply = json.loads(await _post(http, "/reset_prefix_cache", b"{}"))
        if not reply["success"]:  # its status is 200 even then
            raise RuntimeError("vLLM could not empty its prefix cache. Is another client using it?")

    def body(self, question: Question, is_sampled: bool) -> dict[str, Any]:
        sampling = {"temperature": int(is_sampled), "max_tokens": question.new_tokens, "ignore_eos": True}
        return {"prompt": question.prompt, "logprobs": 0 if is_sampled else None, **sampling}

    def num_generated(self, reply: Any) -> int:
        return reply["usage"]["completion_tokens"]


def rate(url: str, load: Load, trials: int = TRIALS, api: SglangApi | None = None) -> float:
    """Return a load's tokens/s: the median of `trials`, each on an empty prefix cache, after a warm-up."""
    shortened = [Question(prompt, min(new_tokens, WARMUP_TOKENS)) for prompt, new_tokens in load.questions]
    times(url, load._replace(questions=shortened), 1, api)
    return load.counted_tokens / statistics.median(times(url, load, trials, api))


def times(url: str, load: Load, count: int, api: SglangApi | None = None) -> list[float]:
    """Run a load `count` times, and return the seconds of each."""
    return asyncio.run(_times(url, load, count, api or SglangApi()))


def _session(url: str) -> aiohttp.ClientSession:
    """Open a session that can hold thousands of requests."""
    connector = aiohttp.TCPConnector(limit=CONNECTIONS)
    headers = {"Content-Type": "application/json"}
    return aiohttp.ClientSession(url, connector=connector, headers=headers, timeout=TIMEOUT)


async def _post(http: aiohttp.ClientSession, route: str, body: bytes) -> bytes:
    """Send a request, and return the body of its reply."""
    async with http.post(route, data=body) as reply:
        if reply.status != 200:
            raise RuntimeError(f"{route}: {reply.status} {await reply.text()}")
        return await reply.read()


async def _connect(http: aiohttp.ClientSession, count: int) -> None:
    """Open connections ahead of the clock. The client would open all of them before it sent on the first."""

    async def ask() -> None:
        async with http.get("/v1/models", raise_for_status=True) as reply:
            await reply.read()

    await asyncio.gather(*(ask() for _ in range(min(count, CONNECTIONS))))


async def _times(url: str, load: Load, count: int, api: SglangApi) -> list[float]:
    def encode(question: Question) -> bytes:
        return json.dumps(api.body(question, load.is_sampled)).encode()

    bodies = list(map(encode, load.questions))
    seconds = []
    for _ in range(count):
        async with _session(url) as http:  # a new one, since servers close idle connections within seconds
            await api.flush(http)
            await _connect(http, len(bodies))
            started = time.perf_counter()
            if load.shared_prefix:
                await _post(http, api.route, encode(Question(load.shared_prefix, 1)))
            replies = await asyncio.gather(*(_post(http, api.route, body) for body in bodies))
            seconds.append(time.perf_counter() - started)
            generated = [api.num_generated(json.loads(reply)) for reply in replies]
            if generated != [question.new_tokens for question in load.questions]:
                raise RuntimeError("The server did not generate the numbers of tokens that were asked for.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.server", description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:30000")
    parser.add_argument("--vllm", action="store_true", help="start vLLM with VLLM_SERVER_DEV_MODE=1")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--trials", type=int, default=TRIALS, help="that are timed after one warm-up")
    parser.add_argument("--save", type=Path, help="a JSON file for benchmarks.server_plot")
    arguments = parser.parse_args()
    api = VllmApi() if arguments.vllm else SglangApi()
    rates: dict[str, float] = {}

    def measure(name: str) -> tuple[str, float]:
        rates[name] = rate(arguments.url, LOADS[name](), arguments.trials, api)
        return name, rates[name]

    print_table(arguments.url, ["Load", "Tokens/s"], map(measure, arguments.loads))
    if arguments.save:
        arguments.save.write_text(json.dumps(rates))


if __name__ == "__main__":
    main()
