"""Runs an evaluation task against a server."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from typing import Any, TypeVar

import numpy as np

from nibbleflow.client.connection import RefusedError
from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.evaluate.evaluation import Answer, Evaluation, Precision, tally
from nibbleflow.evaluate.fidelity import MAX_TEXT_BYTES, REPLIES, Probe, TextLogprobs
from nibbleflow.evaluate.problem import Problem
from nibbleflow.evaluate.protocols import exchange_text, prompt_digest
from nibbleflow.evaluate.replies import THINKING_CLOSES, closes_unopened_thinking
from nibbleflow.evaluate.scorers.interface import Mark
from nibbleflow.evaluate.servers import Completion, ModelServer, PromptLogprobs, Query
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.formats.quantization import FP8
from nibbleflow.progress import show_progress

log = logging.getLogger(__name__)
T = TypeVar("T")
R = TypeVar("R")
PARALLEL_BATCHED = 2048  # prompts in flight, where a request holds many
PARALLEL_UNBATCHED = 256  # prompts in flight, where a request holds one
PARALLEL_FIDELITY_TEXTS = 8
RETRY_SECONDS = (0.5, 2.0, 8.0)


def evaluate(
    server: ModelServer, task: EvalTask, model: str | None = None, parallel: int | None = None
) -> Evaluation:
    """Ask a task's questions, grade the answers, and collect the logprobs of its fidelity texts.

    A request that keeps failing, or weights that change meanwhile, fail the run: neither costs a point.
    """
    weights = _WeightVersionGuard(server)
    evaluation = _evaluate_alone(server, task, model, parallel, weights)
    suites = {
        name: _evaluate_alone(server, suite, model, parallel, weights) for name, suite in task.suites.items()
    }
    weights.require_same_model_path()
    return evaluation.with_suites(suites)


def _evaluate_alone(
    server: ModelServer,
    task: EvalTask,
    model: str | None,
    parallel: int | None,
    weights: "_WeightVersionGuard",
) -> Evaluation:
    protocol = task.protocol
    batch_size = server.batch_size(task)
    if not parallel:
        parallel = PARALLEL_BATCHED if batch_size > 1 else PARALLEL_UNBATCHED
    batch_size = min(batch_size, parallel)
    queries = [
        Query(prompt, protocol.seed_for(prompt, trial))
        for prompt in task.prompts()
        for trial in range(protocol.trials)
    ]
    level = logging.DEBUG if task.is_fidelity_only else logging.INFO
    log.log(level, "Asking %s", task.describe())
    for warning in task.warnings:
        log.warning("%s", warning)

    batches = (queries[start : start + batch_size] for start in range(0, len(queries), batch_size))
    started = time.perf_counter()
    completions: list[Completion] = []
    with show_progress("Evaluating", len(queries), "answers") as advance:
        for batch in _parallel_map(partial(server.complete, task=task), batches, parallel // batch_size):
            completions += batch
            weights.require_same_version(completion.weight_version for completion in batch)
            advance(len(batch))
    seconds = time.perf_counter() - started

    answers = grade(task, queries, completions)
    outcome = f"{sum(answer.correct for answer in answers)} of {len(answers)} correct"
    log.log(level, "%s, in %.1f s", outcome if task.has_labels else f"{len(answers)} replies", seconds)
    probe = None
    if task.texts or task.num_replies_read:
        replies = task.replies or {
            answer.prompt_sha256 or "": answer.output for answer in answers[:: protocol.trials]
        }
        probe = _collect_logprobs(server, task, replies, weights, min(parallel, PARALLEL_FIDELITY_TEXTS))

    latencies = [completion.seconds for completion in completions]
    median, p95 = np.quantile(latencies, [0.5, 0.95]).round(3).tolist()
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
        server_kind=server.identity.kind,
        deterministic=bool(server.info.get("enable_deterministic_inference")),
        emulate_w4a4=bool(server.info.get("emulate_w4a4")),
        precision=_precision(server.info),
        output_tokens=sum(completion.num_tokens for completion in completions),
        seconds=round(seconds, 3),
        latency={"median": median, "p95": p95},
        probe=probe,
        warnings=[*task.warnings, *_thinking_warnings(answers, task)],
        **task.scorer_fields,
        **tally(answers),
    )
    return evaluation.with_answers(answers)


def _precision(info: dict[str, Any]) -> Precision | None:
    """Name the precision at which one of nibbleflow's engines serves 4-bit weights."""
    if "execution" not in info or info.get("quantization") in (None, "16-bit", FP8):
        return None
    return "W4A4" if info.get("emulate_w4a4") else "W4A16"


class _WeightVersionGuard:
    """Notices when a server's weights change during a run."""

    def __init__(self, server: ModelServer) -> None:
        self._server = server
        # Empty until a version is known. A reply without one counts as the version None.
        self._seen = {server.info.get("weight_version")} - {None}

    @property
    def version(self) -> str | None:
        """The version that the server stated or, if it states none, that its first reply carried."""
        return next(iter(self._seen), None)

    def require_same_version(self, versions: Iterable[str | None]) -> None:
        """Raise if any of these replies' versions differs from the one seen so far."""
        for version in versions:
            if self._seen and version not in self._seen:
                raise NibbleflowError(
                    f"The engine's weights changed in mid-run, from {self.version} to {version}."
                )
            self._seen = {version}

    def require_same_model_path(self) -> None:
        """Raise if the model path has changed. SGLang keeps its version through a reload that names none."""
        if self._server.info:
            before = self._server.info["model_path"]
            after = _with_retries(self._server.model_info).get("model_path")
            if before != after:
                raise NibbleflowError(f"The engine's model changed in mid-run, from {before} to {after}.")


def grade(task: EvalTask, queries: list[Query], completions: list[Completion]) -> list[Answer]:
    """Grade the completions, which are ordered by question and then by trial."""
    cases = product(task.problems, range(task.protocol.trials))
    return [
        _grade_completion(task, problem, trial, query, completion)
        for (problem, trial), query, completion in zip(cases, queries, completions, strict=True)
    ]


def _grade_completion(
    task: EvalTask,
    problem: Problem,
    trial: int,
    query: Query,
    completion: Completion,
) -> Answer:
    output = completion.text.encode(errors="replace").decode()
    mark = Mark(None, correct=False)
    if not task.protocol.is_unfinished_thinking(output, completion.truncated):
        mark = task.scorer.mark(problem, output)
    return Answer(
        question=problem.text,
        expected=str(problem.answer) if task.has_labels else None,
        given=mark.given,
        correct=mark.correct,
        truncated=completion.truncated,
        output=output,
        prompt_sha256=prompt_digest(query.prompt),
        trial=trial,
        seconds=round(completion.seconds, 3),
    )


def _thinking_warnings(answers: list[Answer], task: EvalTask) -> Iterator[str]:
    """Warn if cut-off replies may be unfinished thinking, in which a guess was taken for the answer."""
    if task.protocol.thinking or not any(closes_unopened_thinking(answer.output) for answer in answers):
        return
    doubtful = [
        answer
        for answer in answers
        if answer.truncated and answer.given is not None and not THINKING_CLOSES.search(answer.output)
    ]
    if doubtful:
        yield (
            "Some replies end a thinking that they did not begin. If the chat template begins it, give "
            f"--thinking, or else guesses in {len(doubtful):,} cut-off replies count as answers."
        )


def _collect_logprobs(
    server: ModelServer, task: EvalTask, replies: dict[str, str], weights: _WeightVersionGuard, parallel: int
) -> Probe:
    """Get the top logprobs of the fidelity texts, and of `replies` by their prompts' hashes.

    If the server refuses, the probe says why.
    """
    probe = Probe(route="generate" if server.info else "openai")
    # A token has a byte or more, so a text that is cut to this length fits in the context.
    context_length = server.identity.context_length or MAX_TEXT_BYTES + 2
    max_bytes = min(MAX_TEXT_BYTES, context_length - 2)
    exchanges = task.exchanges(replies)

    def read(kind: str, texts: list[str], scored: Iterable[PromptLogprobs]) -> None:
        probe.readings[kind] = []
        for text, logprobs in zip(texts, scored, strict=True):
            weights.require_same_version([logprobs.weight_version])
            if logprobs.positions:
                probe.readings[kind].append(TextLogprobs.from_positions(text, logprobs.positions))
            advance(1)

    num_texts = len(exchanges) + sum(map(len, task.texts.values()))
    log.info("Reading %d texts for fidelity", num_texts)
    try:
        with show_progress("Reading", num_texts, "texts") as advance:
            if exchanges:
                scored = _parallel_map(
                    lambda exchange: server.reply_logprobs(*exchange, task), exchanges, parallel
                )
                read(REPLIES, [exchange_text(*exchange) for exchange in exchanges], scored)
            for kind, full_texts in task.texts.items():
                texts = [text.encode()[:max_bytes].decode(errors="ignore") for text in full_texts]
                read(kind, texts, _parallel_map(server.prompt_logprobs, texts, parallel))
    except RefusedError as error:
        log.warning("No fidelity: %s", error)
        return Probe(route=probe.route, problem=f"the server cannot score a text ({error})")
    return probe


def _parallel_map(call: Callable[[T], R], items: Iterable[T], num_workers: int) -> Iterator[R]:
    """Yield `call(item)` in order, with retries. After a failure, the calls that are left are cancelled."""
    pool = ThreadPoolExecutor(num_workers)
    try:
        yield from pool.map(lambda item: _with_retries(partial(call, item)), items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _with_retries(call: Callable[[], R]) -> R:
    """Retry while the server is unreachable, and turn a malformed reply into a RefusedError."""
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return call()
        except UnreachableError as error:
            pause = next(pauses, None)
            if pause is None:
                error.add_note(f"It was tried {len(RETRY_SECONDS) + 1} times, so there is no score.")
                raise
            time.sleep(pause)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise RefusedError(
                f"The server's reply is not in the shape of its protocol ({error!r})."
            ) from None
