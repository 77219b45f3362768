"""The evidence that a release gathers beyond its data set: the reserve's questions, and KL under W4A4."""

import logging
from dataclasses import replace

from nibbleflow.errors import NibbleflowError, UnreachableError
from nibbleflow.evaluate.comparison import EvaluationPair
from nibbleflow.evaluate.results import Result
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.flows.references import evaluate_reference
from nibbleflow.lifecycle.engine_slot import EngineSlot
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Job
from nibbleflow.lifecycle.results import EvaluatedCandidate, References
from nibbleflow.tasks import evaluation, lookups

log = logging.getLogger(__name__)


def go_on_with_reserve(
    job: Job, engine: EngineSlot, references: References, candidate: EvaluatedCandidate, result: Result
) -> Result:
    """Take the further looks of the reserve's design, for as long as only accuracy is undecided."""
    options = job.plan
    model = ModelUnderTest.from_store(options.name, candidate.manifest, f"candidate {candidate.recipe}")
    for look, task in enumerate(references.reserve.tasks if references.reserve else []):
        undecided = result.verdict.undecided_references
        if not undecided:
            break
        log.info("Accuracy is inconclusive, so %d more questions are asked", len(task.problems))
        models = [model, *map(references.model_named, undecided)]
        if look % 2:  # begin with the one that is still being served
            models.reverse()
        answers = {
            each.role: evaluate_reference(
                options, engine, task, replace(each, role=f"{each.role}, look {look + 2}")
            )
            for each in models
        }
        pairs = dict(candidate.reserve_pairs)
        for name in undecided:
            pair = EvaluationPair(answers[references.model_named(name).role], answers[model.role])
            pairs[name] = [*pairs.get(name, []), pair]
        candidate = replace(candidate, reserve_pairs=pairs)
        result = evaluation.gate(job, references, candidate)
    return result


def with_w4a4(
    options: ReleaseOptions, task: EvalTask, candidate: EvaluatedCandidate, result: Result
) -> Result:
    """Add KL with 4-bit activations, if the candidate has scales for them and was served without."""
    is_judged = options.emulate_w4a4 or candidate.evaluation.precision == "W4A4"
    if is_judged or not lookups.has_activation_scales(options, candidate.manifest):
        return result
    if not task.texts:
        return evaluation.record_w4a4(options, result, "there are no fidelity texts")
    emulating = options.on_own_engine(emulate_w4a4=True)
    model = ModelUnderTest.from_store(
        options.name, candidate.manifest, f"candidate {candidate.recipe} in W4A4"
    )
    try:
        with EngineSlot(emulating) as engine:
            emulated = evaluate_reference(emulating, engine, task.for_fidelity(task.texts), model)
    except UnreachableError:
        raise
    except NibbleflowError as error:  # such as a model that only the user's engine has room for
        log.warning("W4A4 could not be measured. %s", error)
        cause = " ".join(str(error).split())
        return evaluation.record_w4a4(options, result, f"nibbleflow's engine cannot emulate it ({cause})")
    return evaluation.record_w4a4(options, result, emulated)
