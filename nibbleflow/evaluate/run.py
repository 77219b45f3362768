"""Runs an exam against an engine."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import BaseModel
from tqdm import tqdm

from nibbleflow.engine.client import EngineClient, describe_path
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.datasets import Exam, Problem
from nibbleflow.evaluate.scoring import NEXT_QUESTION, extract_answer

log = logging.getLogger(__name__)
PROMPTS_PER_REQUEST, REQUESTS_AT_ONCE = 32, 64


class Answer(BaseModel):
    question: str
    expected: str
    given: str | None
    correct: bool
    truncated: bool
    output: str


class Evaluation(BaseModel):
    dataset: str
    exam: str
    num_shots: int
    max_new_tokens: int
    weight_version: str | None
    engine: str
    accuracy: float
    correct: int
    total: int
    invalid: int
    truncated: int
    output_tokens: int
    seconds: float
    answers: list[Answer]

    def brief(self) -> dict[str, Any]:
        return self.model_dump(exclude={"answers"})


def evaluate(client: EngineClient, exam: Exam, max_new_tokens: int) -> Evaluation:
    """A request that fails, or weights that change meanwhile, fail the run: neither is scored as wrong."""
    info, prompts = client.model_info(), exam.prompts()
    sampling = {"temperature": 0, "max_new_tokens": max_new_tokens, "stop": [NEXT_QUESTION]}
    batches = [
        prompts[start : start + PROMPTS_PER_REQUEST] for start in range(0, len(prompts), PROMPTS_PER_REQUEST)
    ]
    log.info("Asking %d questions of %s with %d shots", len(prompts), exam.name, len(exam.shots))
    started, replies = time.perf_counter(), []
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
    try:
        with tqdm(total=len(prompts), desc="Evaluating", disable=None, leave=False) as bar:
            for batch in pool.map(lambda some: client.generate(some, sampling), batches):
                replies += batch
                bar.update(len(batch))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    seconds = time.perf_counter() - started
    version = info.get("weight_version")
    answers = [_grade(problem, reply, version) for problem, reply in zip(exam.problems, replies, strict=True)]
    correct = sum(answer.correct for answer in answers)
    log.info("%d of %d correct, in %.1f s", correct, len(answers), seconds)
    return Evaluation(
        dataset=exam.name,
        exam=exam.identity,
        num_shots=len(exam.shots),
        max_new_tokens=max_new_tokens,
        weight_version=version,
        engine=describe_path(info),
        accuracy=correct / len(answers),
        correct=correct,
        total=len(answers),
        invalid=sum(answer.given is None for answer in answers),
        truncated=sum(answer.truncated for answer in answers),
        output_tokens=sum(reply["meta_info"]["completion_tokens"] for reply in replies),
        seconds=round(seconds, 3),
        answers=answers,
    )


def _grade(problem: Problem, reply: dict[str, Any], version: str | None) -> Answer:
    meta = reply["meta_info"]
    if meta["finish_reason"]["type"] == "abort":
        raise NibbleflowError(
            "The engine aborted a question, so there is no score. Run the evaluation again."
        )
    if meta.get("weight_version") != version:
        raise NibbleflowError(
            f"The engine's weights changed in mid-run, from {version} to {meta.get('weight_version')}."
        )
    given = extract_answer(reply["text"])
    return Answer(
        question=problem.question,
        expected=str(problem.answer),
        given=None if given is None else str(given),
        correct=given == problem.answer,
        truncated=meta["finish_reason"]["type"] == "length",
        output=reply["text"],
    )
