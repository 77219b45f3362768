"""Times one request to a real model with and without n-gram drafts, on model-written prompts."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx

from benchmarks.report import print_table
from nibbleflow.client.launch import EngineProcess

TRIALS = 3
NEW_TOKENS = 256
NOTICE = (
    "The town library will close for repairs on Monday, 3 March, and will open again on Friday, 21 March. "
    "During that time, borrowed books can be returned at the town hall, which is open from nine until five. "
    "No fines will be charged for books that fall due while the library is closed. The reading group for "
    "children will meet in the school's music room, and the evening talks will be held at the museum. "
    "The work includes a new roof, better heating and a lift to the upper floor. It is paid for by the "
    "county and by gifts from readers. Anyone with a question can write to the library or ask at the "
    "town hall."
)
CODE = '''def moving_average(values, width):
    """Return the mean of each run of consecutive values."""
    if width < 1:
        raise ValueError("the width must be positive")
    result = []
    total = 0
    for index, value in enumerate(values):
        total += value
        if index >= width:
            total -= values[index - width]
        if index >= width - 1:
            result.append(total / width)
    return result'''
PROMPTS = {
    "Edit code": f"Rename the variable `total` to `running_sum`, and give the whole function.\n\n{CODE}",
    "Edit prose": f"Repeat this notice, but change March to April.\n\n{NOTICE}",
    "Summarize": f"Summarize this notice.\n\n{NOTICE}",
    "Write freely": "Tell a short story about a lighthouse keeper.",
}


def run(model: Path, device: str) -> None:
    """Print the rates, in the ordinary and in the deterministic mode."""
    header = ["Prompt", "Tokens", "Plain", "With drafts", "Times as fast", "Drafts right", "Same tokens"]
    for title, flags in (("ordinary", []), ("deterministic", ["--enable-deterministic-inference"])):
        print_table(f"Tokens/s for one request, {title} mode", header, _rows(model, device, flags))


def _rows(model: Path, device: str, flags: list[str]) -> Iterator[tuple[object, ...]]:
    plain = _answers(model, device, flags)
    drafted = _answers(model, device, [*flags, "--speculative-algorithm=NGRAM"])
    for name in PROMPTS:
        plain_rate, expected = plain[name]
        rate, reply = drafted[name]
        accept_rate = reply["meta_info"].get("spec_accept_rate", 0)
        is_same = reply["output_ids"] == expected["output_ids"]
        yield (
            name,
            len(reply["output_ids"]),
            plain_rate,
            rate,
            rate / plain_rate,
            f"{accept_rate:.0%}",
            str(is_same),
        )


def _answers(model: Path, device: str, flags: list[str]) -> dict[str, tuple[float, dict[str, Any]]]:
    """Return each prompt's rate and reply. The time includes computing the prompt."""
    answers = {}
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
    with EngineProcess(model, device, flags) as engine:
        client = engine.wait_until_ready()
        for name, prompt in PROMPTS.items():
            messages = [{"role": "user", "content": prompt}]
            chat = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
            token_ids = httpx.post(f"{engine.url}/tokenize", json=chat).json()["tokens"]
            rates = []
            for _ in range(TRIALS):
                client.flush_cache()
                started = time.perf_counter()
                (reply,) = client.generate([token_ids], sampling)
                rates.append(len(reply["output_ids"]) / (time.perf_counter() - started))
            answers[name] = (statistics.median(rates), reply)
    return answers
