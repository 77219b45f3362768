"""How far one model's next-token distributions are from another's, from the top tokens of each."""

import base64
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from nibbleflow.evaluate.statistics import Estimate, mean_per_token

TOP_TOKENS = 20  # the most that OpenAI-compatible servers give
ENTRY = np.dtype([("token", "<u4"), ("logprob", "<f4")])
NO_TOKEN, SMALLEST = 0, 1e-7  # float32 log-probabilities say nothing of a remainder below this
LEAST_COVERAGE = 0.5
LEAST_AGREEMENT = 0.25
Entries = NDArray[np.void]


class Position(NamedTuple):
    """Tokens go by their text, so that two kinds of server can be compared."""

    token: str
    top: dict[str, float]


class Reading(BaseModel):
    """One model's predictions along one text."""

    text: str  # a hash of it
    tokens: str  # a hash of how it was split
    top: str  # base64 of ENTRY [positions, TOP_TOKENS], likeliest first

    @classmethod
    def of(cls, text: str, positions: Sequence[Position]) -> "Reading":
        entries = np.full((len(positions), TOP_TOKENS), np.array((NO_TOKEN, -np.inf), ENTRY))
        for row, position in zip(entries, positions, strict=True):
            ranked = sorted(position.top.items(), key=lambda item: -item[1])[:TOP_TOKENS]
            row[: len(ranked)] = [(_hash(token) % (2**32 - 1) + 1, logprob) for token, logprob in ranked]
        split = "\0".join(position.token for position in positions)
        return cls(
            text=f"{_hash(text):x}", tokens=f"{_hash(split):x}", top=base64.b64encode(entries.data).decode()
        )

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if not len(self.entries()):
            raise ValueError("no token was scored")
        return self

    def entries(self) -> Entries:
        return np.frombuffer(base64.b64decode(self.top), ENTRY).reshape(-1, TOP_TOKENS)


class Probe(BaseModel):
    route: Literal["generate", "openai"]
    readings: dict[str, list[Reading]] = {}  # by kind of text
    problem: str | None = None  # why the server gave none


class Divergence(BaseModel):
    kl: Estimate
    top1: Estimate
    coverage: float  # the share of the source's probability that its top tokens hold
    texts: int
    tokens: int

    @property
    def is_understated(self) -> bool:
        return self.coverage < LEAST_COVERAGE

    @property
    def is_unrelated(self) -> bool:
        """Where predictions are too flat for the top tokens' KL to show even that."""
        return self.is_understated and self.top1.high < LEAST_AGREEMENT


class Fidelity(BaseModel):
    kinds: dict[str, Divergence] = {}
    unmeasured: str | None = None
    other_tokens: bool = False  # the two split the same text differently


def measure(source: Probe | None, candidate: Probe | None, confidence: float) -> Fidelity:
    if source is None or candidate is None:
        return Fidelity(unmeasured="an evaluation was made without fidelity texts")
    if problem := source.problem or candidate.problem:
        return Fidelity(unmeasured=problem)

    def listed(probe: Probe, field: str) -> dict[str, list[str]]:
        return {kind: [getattr(one, field) for one in some] for kind, some in probe.readings.items()}

    if listed(source, "text") != listed(candidate, "text"):
        return Fidelity(unmeasured="the two read different fidelity texts")
    if listed(source, "tokens") != listed(candidate, "tokens"):
        # Two kinds of server may only spell one token differently.
        same_kind = source.route == candidate.route
        return Fidelity(
            unmeasured="the two split the same text into different tokens", other_tokens=same_kind
        )
    kinds = {
        kind: _divergence(readings, candidate.readings[kind], confidence)
        for kind, readings in source.readings.items()
        if len(readings) > 1
    }
    return Fidelity(kinds=kinds, unmeasured=None if kinds else "there were too few fidelity texts")


def top_kl(source: Entries, candidate: Entries) -> NDArray[np.float64]:
    """KL(source, candidate) at each position, over the source's top tokens and one remainder.

    A token that the candidate does not list gets its share of what the candidate leaves over, but no more
    than the candidate's last listed token. Lumped into the remainder, such tokens would make two models
    with nothing in common look equal.
    """
    p, listed = (np.exp(side["logprob"].astype(np.float64)) for side in (source, candidate))
    same = source["token"][:, :, None] == candidate["token"][:, None]
    q = (same * listed[:, None]).sum(axis=2)
    is_known = same.any(axis=2)
    ceiling = listed.min(axis=1, where=listed > 0, initial=1, keepdims=True)
    q = np.where(is_known, q, np.minimum(p * _remainder(q) / _remainder(p * is_known), ceiling))
    p, q = (np.hstack([odds, _remainder(odds)]) for odds in (p, q))
    return (p * np.log(p.clip(1e-30) / q.clip(1e-30))).sum(axis=1).clip(0)


def _remainder(odds: NDArray[np.float64]) -> NDArray[np.float64]:
    return (1 - odds.sum(axis=1, keepdims=True)).clip(SMALLEST)


def _divergence(source: list[Reading], candidate: list[Reading], confidence: float) -> Divergence:
    pairs = [(one.entries(), other.entries()) for one, other in zip(source, candidate, strict=True)]
    counts = [len(one) for one, _ in pairs]
    agreed = [float((one["token"][:, 0] == other["token"][:, 0]).sum()) for one, other in pairs]
    return Divergence(
        kl=mean_per_token([float(top_kl(*pair).sum()) for pair in pairs], counts, confidence, math.inf),
        top1=mean_per_token(agreed, counts, confidence, 1),
        coverage=sum(float(np.exp(one["logprob"]).sum()) for one, _ in pairs) / sum(counts),
        texts=len(pairs),
        tokens=sum(counts),
    )


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
