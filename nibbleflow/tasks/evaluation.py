"""Getting the questions and asking them."""

from nibbleflow.checkpoint.hub import HubOptions
from nibbleflow.engine.client import EngineClient
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import datasets, run
from nibbleflow.tasks.policy import stage


@stage("load questions", retry=True)
def load_exam(
    dataset: str, shots: str | None, num_shots: int, num_questions: int | None, hub: HubOptions
) -> datasets.Exam:
    return datasets.load_exam(dataset, shots, num_shots, num_questions, hub)


@stage("evaluate")
def evaluate(
    client: EngineClient, exam: datasets.Exam, max_new_tokens: int, weight_version: str | None = None
) -> run.Evaluation:
    """With `weight_version`, the score is proved to be that of these very weights."""
    evaluation = run.evaluate(client, exam, max_new_tokens)
    if weight_version not in (None, evaluation.weight_version):
        raise NibbleflowError(f"The engine served weights {evaluation.weight_version}, not {weight_version}.")
    return evaluation
