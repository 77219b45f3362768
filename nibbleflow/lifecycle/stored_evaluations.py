"""Reads evaluations from the store, refusing those that parse but cannot be right."""

import logging

from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.registry.documents import DamagedRecordError, Documents

log = logging.getLogger(__name__)
EVALUATIONS = "evaluations"  # the kind of record


def require_evaluation(documents: Documents, key: str) -> Evaluation:
    """Return a stored evaluation. Raise DamagedRecordError if it is missing or damaged."""
    return _checked(documents, key, documents.require(key, Evaluation))


def find_intact_evaluation(documents: Documents, key: str) -> Evaluation | None:
    """Return a stored evaluation, or None if it is missing or damaged."""
    try:
        evaluation = documents.read(key, Evaluation)
        return _checked(documents, key, evaluation) if evaluation else None
    except DamagedRecordError as error:
        log.warning("%s It is passed over.", error)
        return None


def _checked(documents: Documents, key: str, evaluation: Evaluation) -> Evaluation:
    if not evaluation.adds_up:
        raise DamagedRecordError(
            f"{documents.url(key)}.json is damaged: its answers do not add up to its score."
        )
    return evaluation
