"""How questions are put to a model."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from nibbleflow.evaluate.options import ProtocolName
from nibbleflow.evaluate.problem import Problem, Turn
from nibbleflow.evaluate.replies import NEXT_QUESTION, THINKING_CLOSES
from nibbleflow.evaluate.scorers.interface import Scorer
from nibbleflow.evaluate.scorers.no_labels import NoLabels

Prompt = str | list[dict[str, str]]
STOP_STRINGS = {
    "completion": [NEXT_QUESTION],
    "chat": [],
    "sglang": ["Question", "Assistant:", "<|separator|>"],
}


class EvalProtocol(BaseModel, frozen=True):
    """The prompt format and the sampling parameters of an evaluation."""

    name: ProtocolName = "completion"
    thinking: bool | None = None  # None leaves it to the chat template
    temperature: float = 0
    top_p: float = 1
    top_k: int = -1
    seed: int = 0
    trials: int = 1

    def prompt(
        self, shots: Sequence[Problem], problem: Problem, scorer: Scorer, system: str | None = None
    ) -> Prompt:
        """Build a problem's prompt: a text, or messages under the chat protocol.

        `system` is for a problem that has no system prompt of its own.
        """
        turns = list(problem.context)
        if turns and turns[0].role == "system":
            system = turns.pop(0).content
        if self.name == "chat":
            opening = [Turn("system", system)] if system else []
            return [turn._asdict() for turn in (*opening, *_chat_turns(shots, turns, problem, scorer))]
        if turns:
            raise problem.refusal("a conversation of several turns needs --protocol chat.")
        text = f"{system}\n\n" if system else ""
        if isinstance(scorer, NoLabels) and not shots:
            return text + problem.question
        text += "".join(f"{_framed(shot)} {shot.solution}\n\n" for shot in shots)
        return text + _framed(problem)

    def is_unfinished_thinking(self, output: str, truncated: bool) -> bool:
        """Say whether an output was cut off in a thinking that the chat template had opened."""
        return bool(self.thinking) and truncated and not THINKING_CLOSES.search(output)

    def seed_for(self, prompt: Prompt, trial: int) -> int:
        """Derive a sampling seed. Every model gets the same, so that paired answers share their luck."""
        digest = prompt_digest(f"{self.seed} {trial} {prompt_digest(prompt)}")
        return int(digest[:7], 16)

    def __str__(self) -> str:
        """Describe the protocol. Keys in the store are hashed from this text, so it must not change."""
        parts: list[str] = [self.name]
        if self.thinking is not None:
            parts.append("thinking" if self.thinking else "no thinking")
        if self.temperature:
            parts.append(f"temperature {self.temperature:g}")
            if self.top_p < 1:
                parts.append(f"top-p {self.top_p:g}")
            if self.top_k > 0:
                parts.append(f"top-k {self.top_k}")
            parts.append(f"seed {self.seed}")
        if self.trials > 1:
            parts.append(f"{self.trials} trials")
        return ", ".join(parts)


def prompt_text(prompt: Prompt) -> str:
    """Return a prompt as one string, with chat messages in JSON."""
    return prompt if isinstance(prompt, str) else json.dumps(prompt)


def exchange_text(prompt: Prompt, reply: str) -> str:
    """Return a prompt and its reply as one string."""
    return prompt_text(prompt) + reply


def prompt_digest(prompt: Prompt) -> str:
    """Return a prompt's SHA-256, in hexadecimal."""
    return hashlib.sha256(prompt_text(prompt).encode()).hexdigest()


def _chat_turns(
    shots: Sequence[Problem], earlier_turns: list[Turn], problem: Problem, scorer: Scorer
) -> Iterator[Turn]:
    """Yield the shots as turns, and then the problem. One that came as messages stays as it is."""
    is_framed = bool(shots) and scorer.has_question_frame and not problem.is_chat
    for shot in shots:
        yield Turn("user", _framed(shot) if is_framed else shot.question)
        yield Turn("assistant", shot.solution)
    yield from earlier_turns
    if is_framed:
        yield Turn("user", _framed(problem))
    elif shots or problem.is_chat:
        yield Turn("user", problem.question)
    else:
        yield Turn("user", problem.question + scorer.instruction)


def _framed(problem: Problem) -> str:
    return f"Question: {problem.question}\nAnswer:"
