"""Evaluates the models against which others are judged: the source and production."""

from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.engine_slot import EngineSlot, Served
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Job
from nibbleflow.lifecycle.results import Production, find_damage
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks import engines, evaluation, lookups


def evaluate_reference(
    options: ReleaseOptions, engine: EngineSlot, task: EvalTask, model: ModelUnderTest
) -> Evaluation:
    """Reuse the model's stored evaluation, or else evaluate it, on a new engine unless it is being served."""
    if answers := evaluation.find_evaluation(options, task, model):
        return answers
    folder = engines.pull(options, model)
    served = engine.served
    if not (served and served.folder == folder):
        served = engines.launch(engine, model.role, folder)
    answers = evaluation.evaluate(served, task, model)
    evaluation.store_evaluation(options, task, model, answers)
    return answers


def with_source_replies(task: EvalTask, source: Evaluation | None) -> EvalTask:
    """Return the task for the other models. Where it has no labels, they read the source's replies."""
    if source is None or all(each.has_labels for each in task.with_suites):
        return task
    return evaluation.take_replies(task, source)


def evaluate_production(job: Job, engine: EngineSlot, task: EvalTask) -> Production:
    """Evaluate the version that the alias names. A damaged one must not block its own replacement."""
    if not job.production:
        return Production()
    options = job.plan
    try:
        model = ModelUnderTest.from_store(options.name, lookups.read_production(job), "production")
        if not any(each.has_labels for each in task.with_suites):
            return Production(model)
        return Production(model, evaluate_reference(options, engine, task, model))
    except UnreachableError:
        raise
    except NibbleflowError:
        damage = find_damage(Registry(options.store), options.name, job.production)
        if not damage:
            raise
        return Production(problem=damage)


def launch_production(options: ReleaseOptions, engine: EngineSlot, production: Production) -> Served | None:
    """Start an engine on production if that is possible, or else note in `production` why it is not.

    It is started only to be reloaded, so an engine that never is stays off.
    """
    if not (production.model and engine.can_reload) or production.problem:
        return None
    try:
        folder = engines.pull(options, production.model)
        return engines.launch(engine, production.model.role, folder)
    except NibbleflowError as error:
        production.problem = str(error)
        return None
