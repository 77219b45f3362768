"""How questions are put to a model, and how its answers are read."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from pydantic import BaseModel

from nibbleflow.evaluate.options import ProtocolName
from nibbleflow.evaluate.scoring import NEXT_QUESTION, extract_answer

Prompt = str | list[dict[str, str]]
STOPS = {"completion": [NEXT_QUESTION], "chat": [], "sglang": ["Question", "Assistant:", "<|separator|>"]}
WITHOUT_SHOTS = "\n\nWork it out step by step, and end with the final number in \\boxed{}."


@dataclass(frozen=True)
class Problem:
    question: str
    solution: str
    answer: Fraction


class EvalProtocol(BaseModel, frozen=True):
    name: ProtocolName = "completion"
    thinking: bool | None = None  # None leaves it to the chat template
    temperature: float = 0
    top_p: float = 1
    top_k: int = -1
    seed: int = 0
    trials: int = 1

    def prompt(self, shots: Sequence[Problem], problem: Problem) -> Prompt:
        if self.name != "chat":
            return "".join(f"{_asked(shot)} {shot.solution}\n\n" for shot in shots) + _asked(problem)
        turns = [turn for shot in shots for turn in (("user", _asked(shot)), ("assistant", shot.solution))]
        turns.append(("user", _asked(problem) if shots else problem.question + WITHOUT_SHOTS))
        return [{"role": role, "content": content} for role, content in turns]

    def expected(self, problem: Problem) -> Fraction | None:
        return _as_sglang_reads(problem.solution) if self.name == "sglang" else problem.answer

    def given(self, output: str, truncated: bool, opens_thinking: bool = False) -> Fraction | None:
        """`opens_thinking` is that the template, and not the model, writes <think>."""
        if self.name == "sglang":
            return _as_sglang_reads(output)
        if (self.thinking or opens_thinking) and truncated and "</think>" not in output:
            return None
        return extract_answer(output)

    def seed_for(self, prompt: Prompt, trial: int) -> int:
        """The same for every model, so that paired answers share their luck as far as they can."""
        return int(prompt_digest(f"{self.seed} {trial} {prompt_digest(prompt)}")[:7], 16)

    def __str__(self) -> str:
        parts = [self.name, {True: "thinking", False: "no thinking", None: ""}[self.thinking]]
        if self.temperature:
            parts += [f"temperature {self.temperature:g}", f"top-p {self.top_p:g}" * (self.top_p < 1)]
            parts += [f"top-k {self.top_k}" * (self.top_k > 0), f"seed {self.seed}"]
        return ", ".join(filter(None, [*parts, f"{self.trials} trials" * (self.trials > 1)]))


def prompt_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else json.dumps(prompt)


def prompt_digest(prompt: Prompt) -> str:
    return hashlib.sha256(prompt_text(prompt).encode()).hexdigest()


def _asked(problem: Problem) -> str:
    return f"Question: {problem.question}\nAnswer:"


def _as_sglang_reads(text: str) -> Fraction | None:
    """The last run of digits, if Python would take it as a literal: no sign, no decimals, no 05."""
    last = ["", *re.findall(r"\d+", text.replace(",", ""))][-1]
    return Fraction(int(last)) if re.fullmatch(r"0{1,4300}|[1-9][0-9]{0,4299}", last) else None
