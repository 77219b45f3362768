"""The steps that evaluate a model, reuse an evaluation, and judge a candidate."""

import logging

from pydantic import ValidationError

from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.evaluation import Evaluation
from nibbleflow.evaluate.fidelity import Fidelity, measure_fidelity
from nibbleflow.evaluate.launched import evaluate_launched, served_weight_version
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.engine_slot import Served
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Job
from nibbleflow.lifecycle.results import EvaluatedCandidate, References, judge_candidate
from nibbleflow.lifecycle.stored_evaluations import EVALUATIONS, find_intact_evaluation
from nibbleflow.quantize.report import REPORT, QuantizationReport
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step

log = logging.getLogger(__name__)


@step("find evaluation", "of {model.role}", retry=True)
def find_evaluation(options: ReleaseOptions, task: EvalTask, model: ModelUnderTest) -> Evaluation | None:
    """Return the stored evaluation of the same weights under the same conditions, if there is one."""
    evaluations = Registry(options.store).documents(options.name, EVALUATIONS)
    evaluation = find_intact_evaluation(evaluations, model.evaluation_key(options, task))
    if evaluation:
        log.info("Reusing the evaluation of %s", evaluation.model)
    return evaluation


@step("evaluate", "{model.role}")
def evaluate(served: Served, task: EvalTask, model: ModelUnderTest) -> Evaluation:
    """Ask the questions, having checked that the engine serves this model's very weights."""
    found = served_weight_version(served.process)
    expected = model.origin.weight_version
    if found != expected:
        raise NibbleflowError(f"The engine serves the weights {found}, not {model.label}'s {expected}.")
    return evaluate_launched(served.process, task, model.label)


@step("take replies", "of {source.model}")
def take_replies(task: EvalTask, source: Evaluation) -> EvalTask:
    """Add the source's replies to a task, as the texts on which other models' KL is measured."""
    return task.reading_replies_of(source)


@step("store evaluation", "of {model.role}", retry=True)
def store_evaluation(
    options: ReleaseOptions, task: EvalTask, model: ModelUnderTest, evaluation: Evaluation
) -> None:
    """Keep an evaluation for later runs to reuse."""
    evaluations = Registry(options.store).documents(options.name, EVALUATIONS)
    evaluations.write(model.evaluation_key(options, task), evaluation)


@step("gate", "candidate {candidate.recipe}", retry=True)
def gate(job: Job, references: References, candidate: EvaluatedCandidate) -> Result:
    """Judge a candidate against the source and production."""
    content = Registry(job.plan.store).read_file(job.plan.name, candidate.manifest, REPORT)
    try:
        report = QuantizationReport.model_validate_json(content) if content else QuantizationReport()
    except ValidationError:
        log.warning("The candidate's %s is damaged, or from a later nibbleflow. It is passed over.", REPORT)
        report = QuantizationReport()
    return judge_candidate(job, references, candidate, report)


@step("record W4A4", "of candidate {result.recipe}")
def record_w4a4(options: ReleaseOptions, result: Result, emulated: Evaluation | str) -> Result:
    """Add to a result the candidate's KL with 4-bit activations, or the reason why there is none."""
    if isinstance(emulated, str):
        fidelity = Fidelity(unmeasured_reason=emulated)
    else:
        fidelity = measure_fidelity(result.source.probe, emulated.probe, options.confidence)
    return result.model_copy(update={"w4a4": fidelity})
