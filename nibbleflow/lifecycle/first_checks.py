"""The checks with which a release and a dry run begin. None of them needs a model's weights."""

import heapq
import logging
from dataclasses import replace

from nibbleflow.client.launchers import has_gpu
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate import reserve
from nibbleflow.evaluate.lm_eval_logs import load_logged_suites
from nibbleflow.evaluate.options import AUTO_RESERVE
from nibbleflow.evaluate.task import EvalTask, load_task
from nibbleflow.lifecycle.context_check import require_fitting_questions
from nibbleflow.lifecycle.exports import require_candidate
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize import calibration
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.locate import find_model
from nibbleflow.registry.locations import Location

log = logging.getLogger(__name__)
LONGEST_CHECKED = 64  # tokenizing every prompt of a large reserve would take longer than answering it


def find_source(options: ReleaseOptions) -> Location | AdapterOnBase:
    """Find the model that is released."""
    return find_model(options.model, options.store, options.only(HubOptions), options.base_model)


def find_given_candidate(options: ReleaseOptions) -> Location | AdapterOnBase:
    """Find the checkpoint that --candidate names."""
    assert options.candidate is not None
    hub = replace(options.only(HubOptions), revision=None)  # --revision is the source's
    return find_model(options.candidate, options.store, hub)


def load_questions(options: ReleaseOptions) -> EvalTask:
    """Read the questions, shots and fidelity texts."""
    return load_task(options, options.only(HubOptions))


def check_candidate(options: ReleaseOptions) -> None:
    """Refuse a given candidate whose configuration does not match the source's."""
    source = find_source(options).read_configuration()
    source.summary.require_source(options.model)
    require_candidate(options, source, find_given_candidate(options).read_configuration())


def check_questions(options: ReleaseOptions, task: EvalTask) -> None:
    """Refuse questions that are too long for the source, from its configuration and tokenizer alone.

    Logs of lm-eval's that cannot be paired are refused too.
    """
    load_logged_suites(options)
    require_fitting_questions(options, task, find_source(options))


def load_calibration(options: ReleaseOptions) -> calibration.Calibration:
    """Read the calibration text."""
    return calibration.load_calibration(
        options.calibration, options.calibration_tokens, options.only(HubOptions), options.sampled_tokens
    )


def load_reserve(options: ReleaseOptions, task: EvalTask) -> reserve.Reserve | None:
    """Read the reserve and fix the looks at it. One that nobody asked for may be missing, with a warning."""
    try:
        return _fitting_reserve(options, task)
    except NibbleflowError as error:
        if options.reserve != AUTO_RESERVE or options.reserve_questions:
            raise
        log.warning("The gate has no reserve, because it cannot be used. %s", error)
        return None


def _fitting_reserve(options: ReleaseOptions, task: EvalTask) -> reserve.Reserve | None:
    hub = options.only(HubOptions)
    texts = load_calibration(options).plain_texts()
    found = reserve.load_reserve(options, task, hub, options.confidence, texts, has_gpu(options.device))
    if found:
        problems = [problem for part in found.tasks for problem in part.problems]
        longest = heapq.nlargest(LONGEST_CHECKED, problems, key=lambda problem: len(problem.text))
        sample = replace(found.tasks[0], name=f"the reserve ({found.name})", problems=longest)
        require_fitting_questions(options, sample, find_source(options))
    return found
