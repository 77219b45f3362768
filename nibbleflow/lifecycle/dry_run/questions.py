"""Lists the data sets that a release would ask, and the logs that it would compare."""

from nibbleflow.evaluate.lm_eval_logs import load_logged_suites
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.lifecycle.dry_run.plan import QuestionSet
from nibbleflow.lifecycle.options import ReleaseOptions


def plan_questions(options: ReleaseOptions, task: EvalTask) -> list[QuestionSet]:
    """Describe the main data set, and then each suite."""
    logged = load_logged_suites(options)
    sets = [_asked(task.name, task, options.margin, "")]
    for suite in options.suites:
        margin = options.margin if suite.margin is None else suite.margin
        label = f"suite {suite.title}: "
        if suite.title not in logged:
            sets.append(_asked(suite.title, task.suites[suite.title], margin, label))
            continue
        log = logged[suite.title].reference
        description = (
            f"{label}{log.total:,} questions that were asked already, in {log.dataset}, {log.scorer}"
        )
        sets.append(
            QuestionSet(
                name=suite.title,
                scorer=log.scorer,
                questions=log.total,
                margin=margin,
                description=description,
            )
        )
    return sets


def _asked(name: str, task: EvalTask, margin: float, label: str) -> QuestionSet:
    return QuestionSet(
        name=name,
        scorer=task.scorer.name,
        questions=len(task.problems),
        margin=margin if task.has_labels else None,
        description=label + task.describe(),
    )
