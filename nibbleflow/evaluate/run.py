"""Runs an exam against a server."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from nibbleflow.client.connection import RefusedError
from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.evaluate.evaluation import Answer, Evaluation, tally
from nibbleflow.evaluate.fidelity import Probe, Reading
from nibbleflow.evaluate.protocols import Problem, prompt_digest
from nibbleflow.evaluate.servers import Completion, ModelServer, Query
from nibbleflow.evaluate.task import EvalTask

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
BATCHED_AT_ONCE = 2048
SINGLY_AT_ONCE = 256
TEXTS_AT_ONCE = 8
RETRY_SECONDS = (0.5, 2.0, 8.0)
TEXT_BYTES = 1000


def evaluate(
    server: ModelServer, task: EvalTask, model: str | None = None, parallel: int | None = None
) -> Evaluation:
    """A request that keeps failing, or weights that change meanwhile, fail the run: neither costs a point."""
    protocol = task.protocol
    size = server.batch_size(task)
    weights = _Weights(server)
    parallel = parallel or (BATCHED_AT_ONCE if size > 1 else SINGLY_AT_ONCE)
    size = min(size, parallel)
    trials = range(protocol.trials)
    asks = [Query(prompt, protocol.seed_for(prompt, trial)) for prompt in task.prompts() for trial in trials]
    log.info(
        "Asking %d questions of %s with %d shots (%s)",
        len(task.problems),
        task.name,
        len(task.shots),
        protocol,
    )
    batches = (asks[start : start + size] for start in range(0, len(asks), size))
    started = time.perf_counter()
    replies = list[Completion]()
    with tqdm(total=len(asks), desc="Evaluating", disable=None, leave=False) as bar:
        for batch in _in_parallel(partial(server.ask, task=task), batches, parallel // size):
            replies += batch
            weights.require_same(reply.weight_version for reply in batch)
            bar.update(len(batch))
    seconds = time.perf_counter() - started
    asked = ((problem, trial) for problem in task.problems for trial in trials)
    opened = any("</think>" in reply.text and "<think>" not in reply.text for reply in replies)
    answers = [
        _grade(task, opened, *case, ask, reply) for case, ask, reply in zip(asked, asks, replies, strict=True)
    ]
    correct = sum(answer.correct for answer in answers)
    log.info("%d of %d correct, in %.1f s", correct, len(answers), seconds)
    probe = _probe(server, task, weights, min(parallel, TEXTS_AT_ONCE)) if task.texts else None
    weights.require_still_served()
    median, p95 = np.quantile([reply.seconds for reply in replies], [0.5, 0.95]).round(3).tolist()
    evaluation = Evaluation(
        model=model or server.url,
        dataset=task.name,
        exam=task.identity,
        num_shots=len(task.shots),
        max_new_tokens=task.max_new_tokens,
        protocol=protocol,
        weight_version=weights.version,
        tokenizer=server.info.get("tokenizer_identity"),
        engine=server.engine,
        emulate_w4a4=bool(server.info.get("emulate_w4a4")),
        output_tokens=sum(reply.tokens for reply in replies),
        seconds=round(seconds, 3),
        latency={"median": median, "p95": p95},
        probe=probe,
        **tally(answers),
    )
    evaluation.interval = (evaluation.estimate.low, evaluation.estimate.high)
    return evaluation


class _Weights:
    """The version that the server stated or, if it states none, that its first reply carried."""

    def __init__(self, server: ModelServer) -> None:
        self._server = server
        self._seen = {server.info.get("weight_version")} - {None}

    @property
    def version(self) -> str | None:
        return next(iter(self._seen), None)

    def require_same(self, versions: Iterable[str | None]) -> None:
        for version in versions:
            if self._seen and version not in self._seen:
                raise NibbleflowError(
                    f"The engine's weights changed in mid-run, from {self.version} to {version}."
                )
            self._seen = {version}

    def require_still_served(self) -> None:
        """SGLang keeps its version through a reload that names none, but not its path."""
        if self._server.info:
            before = self._server.info["model_path"]
            after = _retried(self._server.model_info).get("model_path")
            if before != after:
                raise NibbleflowError(f"The engine's model changed in mid-run, from {before} to {after}.")


def _grade(
    task: EvalTask, opens_thinking: bool, problem: Problem, trial: int, ask: Query, reply: Completion
) -> Answer:
    given = task.protocol.given(reply.text, reply.truncated, opens_thinking)
    expected = task.protocol.expected(problem)
    return Answer(
        question=problem.question,
        expected=str(expected),
        given=None if given is None else str(given),
        correct=given is not None and given == expected,
        truncated=reply.truncated,
        output=reply.text.encode(errors="replace").decode(),
        prompt_sha256=prompt_digest(ask.prompt),
        trial=trial,
        seconds=round(reply.seconds, 3),
    )


def _probe(server: ModelServer, task: EvalTask, weights: _Weights, parallel: int) -> Probe:
    probe = Probe(route="generate" if server.info else "openai")
    room = min(
        TEXT_BYTES, server.info.get("context_length", TEXT_BYTES + 2) - 2
    )  # a token has a byte or more
    log.info("Reading %d texts for fidelity", sum(map(len, task.texts.values())))
    try:
        for kind, whole in task.texts.items():
            texts = [text.encode()[:room].decode(errors="ignore") for text in whole]
            found = list(_in_parallel(server.read, texts, parallel))
            weights.require_same(version for _, version in found)
            probe.readings[kind] = [
                Reading.of(text, some) for text, (some, _) in zip(texts, found, strict=True) if some
            ]
    except RefusedError as error:
        log.warning("No fidelity: %s", error)
        return Probe(route=probe.route, problem=f"the server cannot score a text ({error})")
    return probe


def _in_parallel(call: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield from pool.map(lambda item: _retried(partial(call, item)), items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _retried(call: Callable[[], R]) -> R:
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return call()
        except UnreachableError as error:
            if (pause := next(pauses, None)) is None:
                error.add_note(f"It was tried {len(RETRY_SECONDS) + 1} times, so there is no score.")
                raise
            time.sleep(pause)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise RefusedError(
                f"The server's reply is not in the shape of its protocol ({error!r})."
            ) from None
