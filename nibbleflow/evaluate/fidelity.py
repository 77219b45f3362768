"""Measures how far one model's next-token distributions are from another's, from their top logprobs."""

import base64
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from nibbleflow.evaluate.statistics import Estimate, mean_per_token

QUESTIONS = "questions"  # the kind of text that is a question with its worked answer
REPLIES = "replies"  # the kind of text that a reference wrote in reply to the user's prompts
TOP_TOKENS = 20  # the most that OpenAI-compatible servers give
TOP_ENTRY = np.dtype([("token", "<u4"), ("logprob", "<f4")])  # "token" is a hash of the token's text
NO_TOKEN = 0  # pads a position that lists fewer than TOP_TOKENS
MAX_TEXT_BYTES = 1000
MIN_REMAINDER = 1e-7  # float32 log-probabilities say nothing of a remainder below this
MIN_USABLE_SHARE = 0.6  # of the texts of each kind
MIN_COVERAGE = 0.5
MIN_TOP1_AGREEMENT = 0.25
TopEntries = NDArray[np.void]  # TOP_ENTRY [num_positions, TOP_TOKENS], likeliest first


class PositionLogprobs(NamedTuple):
    """The token at one position of a text, and the top logprobs there.

    Tokens are named by their text, so that two kinds of server can be compared.
    """

    token: str
    top_logprobs: dict[str, float]


class TextLogprobs(BaseModel):
    """One model's top logprobs at each position of one text."""

    text: str  # a hash of the text
    tokens: str  # a hash of its tokenization
    top: str  # TopEntries, in base64

    @classmethod
    def from_positions(cls, text: str, positions: Sequence[PositionLogprobs]) -> "TextLogprobs":
        """Pack the logprobs that a server gave for `text`."""
        entries = np.full((len(positions), TOP_TOKENS), np.array((NO_TOKEN, -np.inf), TOP_ENTRY))
        for row, position in zip(entries, positions, strict=True):
            ranked = sorted(position.top_logprobs.items(), key=lambda item: -item[1])[:TOP_TOKENS]
            row[: len(ranked)] = [(_token_hash(token), logprob) for token, logprob in ranked]
        tokenization = "\0".join(position.token for position in positions)
        return cls(
            text=_text_hash(text),
            tokens=_text_hash(tokenization),
            top=base64.b64encode(entries.data).decode(),
        )

    @model_validator(mode="after")
    def _require_entries(self) -> Self:
        if not len(self.entries()):
            raise ValueError("no token was scored")
        return self

    def entries(self) -> TopEntries:
        """Unpack the top logprobs, as [num_positions, TOP_TOKENS]."""
        return np.frombuffer(base64.b64decode(self.top), TOP_ENTRY).reshape(-1, TOP_TOKENS)


class Probe(BaseModel):
    """One model's top logprobs on all of a task's fidelity texts."""

    route: Literal["generate", "openai"]  # the API that gave them
    readings: dict[str, list[TextLogprobs]] = {}  # by kind of text, one for each text
    problem: str | None = None  # why the server gave none

    def has_read_only(self, kind: str, texts: Iterable[str]) -> bool:
        """Say whether every reading of this kind is of one of `texts`."""
        return {reading.text for reading in self.readings.get(kind, [])} <= set(map(_text_hash, texts))


class Divergence(BaseModel):
    """How far a candidate is from its reference on one kind of text."""

    kl: Estimate
    top1: Estimate  # the fraction of positions at which both have the same top token
    coverage: float  # the fraction of the reference's probability that its top tokens hold
    texts: int
    tokens: int

    @property
    def is_understated(self) -> bool:
        """Whether the top tokens hold too little of the probability to show the full KL."""
        return self.coverage < MIN_COVERAGE

    @property
    def is_unrelated(self) -> bool:
        """Whether the models hardly ever agree, where predictions are too flat for the KL to show it."""
        return self.is_understated and self.top1.high < MIN_TOP1_AGREEMENT


class Fidelity(BaseModel):
    """A candidate's divergence on each kind of text, or the reason why there is none."""

    kinds: dict[str, Divergence] = {}
    unmeasured_reason: str | None = None  # why nothing was measured
    tokenizers_differ: bool = False
    texts_left_out: int = 0  # those that only one side read, or that the two split into other tokens


def measure_fidelity(reference: Probe | None, candidate: Probe | None, confidence: float) -> Fidelity:
    """Compare two models' top logprobs on the same texts. `confidence` is that of each one-sided bound."""
    if reference is None or candidate is None:
        return Fidelity(unmeasured_reason="an evaluation was made without fidelity texts")
    if problem := reference.problem or candidate.problem:
        return Fidelity(unmeasured_reason=problem)
    divergences = {}
    texts_left_out = 0
    for kind in dict.fromkeys([*reference.readings, *candidate.readings]):
        reference_texts = {reading.text: reading for reading in reference.readings.get(kind, [])}
        candidate_texts = {reading.text: reading for reading in candidate.readings.get(kind, [])}
        pairs = [
            (reading, candidate_texts[text])
            for text, reading in reference_texts.items()
            if text in candidate_texts
        ]
        usable = [pair for pair in pairs if pair[0].tokens == pair[1].tokens]
        num_texts = len(reference_texts | candidate_texts)
        if kind == REPLIES and len(pairs) < num_texts:  # the replies that are equal would hide the others
            return Fidelity(unmeasured_reason="each read its own replies")
        if len(pairs) < MIN_USABLE_SHARE * num_texts:
            return Fidelity(unmeasured_reason="the two read different fidelity texts")
        if num_texts < 2 <= len(reference.readings.get(kind, [])):
            return Fidelity(unmeasured_reason=f"the {kind} are all alike as far as they were read")
        if len(usable) < MIN_USABLE_SHARE * num_texts:
            # Two kinds of server may share a tokenizer, and only write a token's text differently.
            same_api = reference.route == candidate.route
            return Fidelity(
                unmeasured_reason="the two split the same text into different tokens",
                tokenizers_differ=same_api,
            )
        if len(usable) > 1:
            divergences[kind] = _divergence(usable, confidence)
        texts_left_out += num_texts - len(usable)
    if not divergences:
        return Fidelity(unmeasured_reason="there were too few fidelity texts")
    return Fidelity(kinds=divergences, texts_left_out=texts_left_out)


def top_kl(reference: TopEntries, candidate: TopEntries) -> NDArray[np.float64]:
    """Return KL(reference, candidate) at each position, over the reference's top tokens and one remainder.

    A token that the candidate does not list gets its share of what the candidate leaves over, but no more
    than the candidate's last listed token. Lumped into the remainder, such tokens would make two models
    with nothing in common look equal.
    """
    p = np.exp(reference["logprob"].astype(np.float64))
    candidate_probs = np.exp(candidate["logprob"].astype(np.float64))
    # [num_positions, the reference's top tokens, the candidate's top tokens]
    is_same_token = reference["token"][:, :, None] == candidate["token"][:, None]
    q = (is_same_token * candidate_probs[:, None]).sum(axis=2)
    is_listed = is_same_token.any(axis=2)
    ceiling = candidate_probs.min(axis=1, where=candidate_probs > 0, initial=1, keepdims=True)
    unlisted_q = np.minimum(p * _remainder(q) / _remainder(p * is_listed), ceiling)
    q = np.where(is_listed, q, unlisted_q)
    p = np.hstack([p, _remainder(p)])
    q = np.hstack([q, _remainder(q)])
    return (p * np.log(p.clip(1e-30) / q.clip(1e-30))).sum(axis=1).clip(0)


def _remainder(probs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the probability that each row leaves over, as [num_positions, 1]."""
    return (1 - probs.sum(axis=1, keepdims=True)).clip(MIN_REMAINDER)


def _divergence(pairs: list[tuple[TextLogprobs, TextLogprobs]], confidence: float) -> Divergence:
    token_counts = []
    kl_sums = []
    top1_matches = []
    coverage_sums = []
    for reference_text, candidate_text in pairs:
        reference_top = reference_text.entries()
        candidate_top = candidate_text.entries()
        token_counts.append(len(reference_top))
        top1_matches.append(float((reference_top["token"][:, 0] == candidate_top["token"][:, 0]).sum()))
        kl_sums.append(float(top_kl(reference_top, candidate_top).sum()))
        coverage_sums.append(float(np.exp(reference_top["logprob"]).sum()))
    return Divergence(
        kl=mean_per_token(kl_sums, token_counts, confidence, upper_limit=math.inf),
        top1=mean_per_token(top1_matches, token_counts, confidence, upper_limit=1),
        coverage=sum(coverage_sums) / sum(token_counts),
        texts=len(token_counts),
        tokens=sum(token_counts),
    )


def _token_hash(token: str) -> int:
    """Hash a token's text to 32 bits that never equal NO_TOKEN."""
    return _hash(token) % (2**32 - 1) + 1


def _text_hash(text: str) -> str:
    return f"{_hash(text):x}"


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
