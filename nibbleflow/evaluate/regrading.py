"""Marks stored answers again, so that evaluations from different days are compared under one rule."""

from dataclasses import replace
from typing import NamedTuple

from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import Probe
from nibbleflow.evaluate.problem import LETTERS, Problem
from nibbleflow.evaluate.protocols import prompt_digest
from nibbleflow.evaluate.run import grade
from nibbleflow.evaluate.scorers.number import NumberScorer, SglangScorer
from nibbleflow.evaluate.servers import Completion, Query
from nibbleflow.evaluate.task import EvalTask


class SharedQuestions(NamedTuple):
    """Two evaluations, cut down to the questions that both were asked, and marked alike."""

    current: Evaluation
    earlier: Evaluation
    coverage: float  # the least share of the earlier one's distinct questions that is shared, over the suites


def regraded(evaluation: Evaluation, task: EvalTask) -> Evaluation:
    """Mark the answers to exactly this task's questions by today's scorer."""
    trials = task.protocol.trials
    queries = [Query(prompt, seed=0) for prompt in task.prompts() for _ in range(trials)]
    completions = [
        Completion(answer.output, answer.truncated, 0, None, answer.seconds or 0)
        for answer in evaluation.answers
    ]
    return evaluation.model_copy(update=task.scorer_fields).with_answers(grade(task, queries, completions))


def regraded_without_task(evaluation: Evaluation) -> Evaluation:
    """Mark a saved evaluation's numbers by today's scorer, against the right answers that it has stored."""
    suites = {name: regraded_without_task(suite) for name, suite in evaluation.suites.items()}
    evaluation = evaluation.with_suites(suites)
    if evaluation.scorer not in (None, NumberScorer.name):
        return evaluation
    scorer = SglangScorer() if evaluation.protocol.name == "sglang" else NumberScorer()
    answers = []
    for answer in evaluation.answers:
        if answer.expected not in tuple(LETTERS):  # the choices are not stored
            given = None
            if not evaluation.protocol.is_unfinished_thinking(answer.output, answer.truncated):
                given = scorer.mark(Problem(answer.question, solution=""), answer.output).given
            answer = answer.model_copy(update={"given": given, "correct": given == answer.expected})
        answers.append(answer)
    return evaluation.with_answers(answers)


def on_shared_questions(task: EvalTask, current: Evaluation, earlier: Evaluation) -> SharedQuestions | None:
    """Pair an evaluation of `task` with an earlier one, or return None if they share no question.

    A question is shared if its prompt, shots included, was put in the same way. Its place in the list and
    its right answer may have changed.
    """
    if earlier.protocol != task.protocol or earlier.max_new_tokens != task.max_new_tokens:
        return None
    trials = task.protocol.trials
    earlier_places = _find_places(task, earlier)
    if not earlier_places:
        return None
    shared_task = replace(task, problems=[task.problems[place] for place in earlier_places])

    def excerpt(evaluation: Evaluation, places: list[int], other: Evaluation) -> Evaluation:
        answers = [evaluation.answers[place * trials + trial] for place in places for trial in range(trials)]
        probe = _on_shared_texts(evaluation.probe, other.probe)
        changes = {"exam": current.exam, "probe": probe, "answers": answers}
        return regraded(evaluation.model_copy(update=changes), shared_task)

    current_excerpt = excerpt(current, list(earlier_places), earlier)
    earlier_excerpt = excerpt(earlier, list(earlier_places.values()), current)
    coverage = _count_questions(earlier_excerpt) / _count_questions(earlier)
    suites = {
        name: shared
        for name, suite in task.suites.items()
        if name in earlier.suites
        and (shared := on_shared_questions(suite, current.suites[name], earlier.suites[name]))
    }
    return SharedQuestions(
        current_excerpt.with_suites({name: shared.current for name, shared in suites.items()}),
        earlier_excerpt.with_suites({name: shared.earlier for name, shared in suites.items()}),
        min([coverage, *(shared.coverage for shared in suites.values())]),
    )


def _find_places(task: EvalTask, earlier: Evaluation) -> dict[int, int]:
    """Map the index of each of the task's questions that was asked earlier to its index then."""
    digests = [prompt_digest(prompt) for prompt in task.prompts()]
    if earlier.conditions == task.conditions:  # the oldest results name no prompts
        return {place: place for place in range(len(digests))}
    first_trials = earlier.answers[:: task.protocol.trials]
    by_digest = {answer.prompt_sha256: place for place, answer in enumerate(first_trials)}
    return {place: by_digest[digest] for place, digest in enumerate(digests) if digest in by_digest}


def _count_questions(evaluation: Evaluation) -> int:
    return len({answer.question for answer in evaluation.answers})


def _on_shared_texts(probe: Probe | None, other: Probe | None) -> Probe | None:
    """Keep the readings of the texts that both have read, in an order that is the same for both."""
    if not (probe and other):
        return probe
    readings = {}
    for kind in sorted(probe.readings.keys() & other.readings.keys()):
        own = {reading.text: reading for reading in probe.readings[kind]}
        shared = own.keys() & {reading.text for reading in other.readings[kind]}
        readings[kind] = [own[text] for text in sorted(shared)]
    return probe.model_copy(update={"readings": readings})
