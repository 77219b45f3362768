"""What deterministic inference, an FP8 cache and AWQ cost, and how many answers repeat bit for bit."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import loads, server
from benchmarks.report import print_table
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.launch import EngineProcess

PROMPTS = 200
NEW_TOKENS = 16
MODES = {
    "Ordinary": [],
    "Deterministic": ["--enable-deterministic-inference"],
    "FP8 KV cache": ["--kv-cache-dtype=fp8_e4m3"],
}
WAYS = ("warm cache", "shuffled, cold", "alone")


def run(nvfp4: Path, awq: Path) -> None:
    header = ["Mode", "The batch, tokens/s", "One request", *(f"Same answers: {way}" for way in WAYS)]
    cases = [*((mode, nvfp4, flags) for mode, flags in MODES.items()), ("AWQ", awq, [])]
    print_table("Modes", header, (row(*case) for case in cases))


def row(mode: str, checkpoint: Path, flags: list[str]) -> list[object]:
    with EngineProcess(checkpoint, "cuda", flags) as engine:
        client = engine.wait_until_ready()
        prompts = [question.prompt for question in loads.batch(PROMPTS).questions]
        return [
            mode,
            *(server.rate(engine.url, load) for load in (loads.batch(), loads.single())),
            *(repeats(client, prompts) if mode in list(MODES)[:2] else [None] * len(WAYS)),
        ]


def repeats(client: EngineClient, prompts: list[Any], new_tokens: int = NEW_TOKENS) -> Iterator[str]:
    """Against one batch on a cold cache. Every other prompt is sampled, and the rest are greedy."""

    def answers(order: list[int], together: int, cold: bool) -> list[Any]:
        found = {}
        for start in range(0, len(order), together):
            some = order[start : start + together]
            if cold and start % 16 == 0:
                client.flush_cache()
            sampling = [
                {"max_new_tokens": new_tokens, "temperature": i % 2, "top_p": 0.95, "sampling_seed": i}
                for i in some
            ]
            replies = client.generate([prompts[i] for i in some], sampling, return_logprob=True)  # type: ignore[arg-type]
            found |= {
                i: reply["meta_info"]["output_token_logprobs"] for i, reply in zip(some, replies, strict=True)
            }
        return [found[i] for i in range(len(prompts))]

    def tokens(scored: list[Any]) -> list[int]:
        return [token for _, token, _ in scored]

    order = list(range(len(prompts)))
    first = answers(order, len(order), True)
    shuffled = random.Random(0).sample(order, len(order))
    for way in ((order, len(order), False), (shuffled, 48, True), (order, 1, True)):
        pairs = list(zip(first, answers(*way), strict=True))
        yield f"{sum(tokens(a) == tokens(b) for a, b in pairs)} tokens, {sum(a == b for a, b in pairs)} bits"
