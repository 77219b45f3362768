"""How questions are put to a model, and how its answers are read."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from pydantic import BaseModel

from nibbleflow.evaluate.options import ProtocolName
from nibbleflow.evaluate.replies import NEXT_QUESTION, THINKING_CLOSES
from nibbleflow.evaluate.scorers.choice import extract_choice
from nibbleflow.evaluate.scorers.number import extract_answer

Prompt = str | list[dict[str, str]]
STOP_STRINGS = {
    "completion": [NEXT_QUESTION],
    "chat": [],
    "sglang": ["Question", "Assistant:", "<|separator|>"],
}
ZERO_SHOT_INSTRUCTION = "\n\nWork it out step by step, and end with the final number in \\boxed{}."
CHOICE_INSTRUCTION = "\n\nEnd with the letter of the right choice in \\boxed{}."


@dataclass(frozen=True)
class Problem:
    """A question with its worked solution and gold answer."""

    question: str  # with its choices, if it has any
    solution: str  # the worked answer, as a shot shows it
    answer: Fraction | str  # a number, or the letter of a choice
    choices: tuple[str, ...] = ()


class EvalProtocol(BaseModel, frozen=True):
    """The prompt format, sampling parameters and answer extraction of an evaluation."""

    name: ProtocolName = "completion"
    thinking: bool | None = None  # None leaves it to the chat template
    temperature: float = 0
    top_p: float = 1
    top_k: int = -1
    seed: int = 0
    trials: int = 1

    def prompt(self, shots: Sequence[Problem], problem: Problem) -> Prompt:
        """Build the few-shot prompt for a problem: a text, or messages under the chat protocol."""
        if self.name != "chat":
            examples = "".join(f"{_format_question(shot)} {shot.solution}\n\n" for shot in shots)
            return examples + _format_question(problem)
        messages = []
        for shot in shots:
            messages.append({"role": "user", "content": _format_question(shot)})
            messages.append({"role": "assistant", "content": shot.solution})
        instruction = CHOICE_INSTRUCTION if problem.choices else ZERO_SHOT_INSTRUCTION
        question = _format_question(problem) if shots else problem.question + instruction
        messages.append({"role": "user", "content": question})
        return messages

    def expected_answer(self, problem: Problem) -> Fraction | str | None:
        """Return the number or letter that counts as right."""
        return _sglang_answer(problem.solution) if self.name == "sglang" else problem.answer

    def given_answer(
        self, output: str, truncated: bool, choices: Sequence[str] = ()
    ) -> Fraction | str | None:
        """Return the number or letter that an output gives, or None if it was cut off while thinking.

        No other reply has a say, so that every model is graded by the same rule.
        """
        if self.name == "sglang":
            return _sglang_answer(output)
        # The chat template, and not the model, may have opened the thinking.
        if self.thinking and truncated and not THINKING_CLOSES.search(output):
            return None
        return extract_choice(output, choices) if choices else extract_answer(output)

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


def prompt_digest(prompt: Prompt) -> str:
    """Return a prompt's SHA-256, in hexadecimal."""
    return hashlib.sha256(prompt_text(prompt).encode()).hexdigest()


def _format_question(problem: Problem) -> str:
    return f"Question: {problem.question}\nAnswer:"


def _sglang_answer(text: str) -> Fraction | None:
    """Read a number as SGLang's benchmark does.

    That is the last run of digits, if Python would take it as a literal: no sign, no decimals, no 05.
    """
    numbers = re.findall(r"\d+", text.replace(",", ""))
    if not numbers:
        return None
    last = numbers[-1]
    return Fraction(int(last)) if re.fullmatch(r"0{1,4300}|[1-9][0-9]{0,4299}", last) else None
