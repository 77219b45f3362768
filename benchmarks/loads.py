"""Four loads that users bring, made of random token ids."""

import random
from collections.abc import Callable
from typing import NamedTuple

PREFIX_TOKENS = 1486  # of GSM8K's eight shots
REQUESTS = 1209


class Question(NamedTuple):
    """One request of a load: its prompt, and the number of tokens to generate."""

    prompt: list[int]
    new_tokens: int


class Load(NamedTuple):
    """Requests that are sent at once, and the tokens by which their rate is counted."""

    questions: list[Question]
    counted_tokens: int
    shared_prefix: list[int] | None = None  # is asked first, so that every server has it cached
    is_sampled: bool = False  # at temperature 1, with log-probabilities


def token_ids(rng: random.Random, count: int) -> list[int]:
    """Draw `count` random token ids."""
    return rng.choices(range(1000, 49_000), k=count)


def batch(count: int = REQUESTS) -> Load:
    """Make greedy requests like 8-shot GSM8K's.

    Lengths are log-normal, with the means and spreads of its questions (66) and answers (127).
    """
    rng = random.Random(0)
    prefix = token_ids(rng, PREFIX_TOKENS)
    lengths = [(rng.lognormvariate(4.14, 0.33), rng.lognormvariate(4.76, 0.42)) for _ in range(count)]
    questions = [
        Question(prefix + token_ids(rng, round(question_len)), min(round(answer_len), 400))
        for question_len, answer_len in lengths
    ]
    return Load(questions, sum(question.new_tokens for question in questions), prefix)


def single() -> Load:
    """Make one greedy request for 256 tokens."""
    return Load([Question(token_ids(random.Random(0), 64), 256)], 256)


def rollouts() -> Load:
    """Make 32 prompts of 200 tokens, and sample each of them 8 times for 1,024 tokens."""
    rng = random.Random(0)
    questions = [Question(token_ids(rng, 200), 1024) for _ in range(32)]
    return Load([question for question in questions for _ in range(8)], 32 * 8 * 1024, is_sampled=True)


def documents() -> Load:
    """Make 32 unrelated prompts of 8,192 tokens, with 64 new tokens each. Their rate counts the prompts."""
    rng = random.Random(0)
    return Load([Question(token_ids(rng, 8192), 64) for _ in range(32)], 32 * 8192)


LOADS: dict[str, Callable[[], Load]] = {load.__name__: load for load in (batch, single, rollouts, documents)}
