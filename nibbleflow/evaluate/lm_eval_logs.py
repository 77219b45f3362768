"""Reads the sample logs of lm-eval (`--log_samples`) as evaluations, so that the gate can judge its tasks."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.comparison import EvaluationPair
from nibbleflow.evaluate.datasets import file_rows
from nibbleflow.evaluate.evaluation import LM_EVAL, Answer, Evaluation, tally
from nibbleflow.evaluate.options import SuiteOptions, TaskOptions
from nibbleflow.files.tables import TableRow

REQUIRED_FIELDS = ("doc_id", "doc_hash", "prompt_hash", "target_hash", "filter", "metrics", "resps")
SHOWN_CHARACTERS = 1000
# A log's name is samples_TASK_DATE.jsonl.
LOG_NAME = re.compile(r"samples_(.+)_\d{4}-\d\d-\d\dT.*")
UNVERIFIED = "Its scores are lm-eval's, and nibbleflow cannot check which weights wrote the logs."


def load_logged_suites(options: TaskOptions) -> dict[str, EvaluationPair]:
    """Read the two logs of each suite that has them, and refuse a pair that cannot be compared."""
    return {suite.title: _read_pair(suite) for suite in options.suites if suite.source_log}


def with_logged_suites(pair: EvaluationPair, options: TaskOptions) -> EvaluationPair:
    """Add the logged suites to the evaluations of a source and its candidate."""
    logged = load_logged_suites(options)
    reference, candidate = pair
    return EvaluationPair(
        reference.with_suites(reference.suites | {name: logs.reference for name, logs in logged.items()}),
        candidate.with_suites(candidate.suites | {name: logs.candidate for name, logs in logged.items()}),
    )


def _read_pair(suite: SuiteOptions) -> EvaluationPair:
    assert suite.source_log and suite.candidate_log
    if suite.source_log == suite.candidate_log:
        raise NibbleflowError(f"{suite.source_log} is given as the log of both the source and the candidate.")
    source_rows = _read_samples(suite.source_log, suite)
    candidate_rows = _read_samples(suite.candidate_log, suite)
    if unpaired := sorted(source_rows.keys() ^ candidate_rows.keys()):
        row = (source_rows | candidate_rows)[unpaired[0]]
        raise NibbleflowError(
            f"{row.location}: the other log lacks this document ({len(unpaired):,} in all are unpaired). "
            "Run lm-eval with the same task and --limit for both."
        )
    for doc_id, row in source_rows.items():
        other = candidate_rows[doc_id]
        for part in ("doc", "prompt", "target", "filter"):
            field = part if part == "filter" else f"{part}_hash"
            if row.fields[field] != other.fields[field]:
                raise NibbleflowError(
                    f"{other.location}: the {part} differs from that in {row.location}. "
                    "Run lm-eval with the same task, shots, seed and chat template for both."
                )
    metrics = next(iter(source_rows.values())).fields["metrics"]
    metric = _only_one("metric", suite.metric, metrics, suite.source_log)
    return EvaluationPair(
        _as_evaluation(suite.source_log, source_rows, metric),
        _as_evaluation(suite.candidate_log, candidate_rows, metric),
    )


def _read_samples(location: str, suite: SuiteOptions) -> dict[int, TableRow]:
    """Return the rows of one filter, by their document's number."""
    rows = file_rows(location)
    for row in rows:
        missing = [name for name in REQUIRED_FIELDS if row.fields.get(name) is None]
        if (
            missing
            or not isinstance(row.fields["doc_id"], int)
            or not isinstance(row.fields["metrics"], list)
        ):
            raise NibbleflowError(
                f"{row.location}: not a sample of lm-eval's, which has {', '.join(REQUIRED_FIELDS)}. "
                "Give the samples_*.jsonl file that `lm_eval --log_samples` writes."
            )
    chosen = _only_one("filter", suite.filter, (row.fields["filter"] for row in rows), location)
    samples: dict[int, TableRow] = {}
    for row in rows:
        if row.fields["filter"] == chosen and samples.setdefault(row.fields["doc_id"], row) is not row:
            raise NibbleflowError(
                f"{row.location}: this doc_id was there before. Give one task's log of one run."
            )
    return dict(sorted(samples.items()))


def _only_one(key: str, wanted: str | None, found: Iterable[Any], location: str) -> str:
    names = list(dict.fromkeys(map(str, found)))
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    raise NibbleflowError(f"{location} has the {key}s {', '.join(names)}. Name one as the suite's `{key}`.")


def _as_evaluation(location: str, rows: dict[int, TableRow], metric: str) -> Evaluation:
    answers = [_as_answer(row, metric) for row in rows.values()]
    hashes = [(row.fields["prompt_hash"], row.fields["target_hash"]) for row in rows.values()]
    named = LOG_NAME.fullmatch(Path(location).name)
    evaluation = Evaluation(
        model=Path(location).name,
        dataset=f"lm-eval's {named[1]}" if named else "a log of lm-eval's",
        exam=hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:16],
        num_shots=0,
        max_new_tokens=0,
        scorer=f"metric {metric}",
        weight_version=None,
        engine=LM_EVAL,
        output_tokens=0,
        seconds=0,
        warnings=[UNVERIFIED],
        **tally(answers),
    )
    return evaluation.with_answers(answers)


def _as_answer(row: TableRow, metric: str) -> Answer:
    fields = row.fields
    score = fields.get(metric.lower())
    if score not in (0, 1):
        raise NibbleflowError(
            f"{row.location}: {metric} is {score!r:.40}, and only a metric that is 0 or 1 can be judged."
        )
    return Answer(
        # With the hash, so that only equal documents count once.
        question=f"{_shown(fields.get('doc'))} [{fields['doc_hash']!s:.12}]",
        expected=_shown(fields.get("target")),
        given=_shown(fields.get("filtered_resps")),
        correct=bool(score),
        truncated=False,
        output=_shown(fields["resps"]),
        prompt_sha256=str(fields["prompt_hash"]),
    )


def _shown(value: Any) -> str:
    """Write a logged value for the report, without the lists around a single response."""
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:SHOWN_CHARACTERS].encode(errors="replace").decode()
