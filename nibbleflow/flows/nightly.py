"""Keeps production current, and watches it."""

import logging
import os
from datetime import UTC, datetime
from typing import Any

from prefect import flow

from nibbleflow import settings
from nibbleflow.engine.options import Device
from nibbleflow.errors import NibbleflowError
from nibbleflow.evaluate.nights import BadNightError, Night
from nibbleflow.evaluate.results import RejectedError
from nibbleflow.flows.release import release
from nibbleflow.tasks import nights, notices, releases, storage, upstream

log = logging.getLogger(__name__)


@flow(name="nightly", persist_result=False)
def nightly(
    name: str | None = None,
    *,
    alias: str = settings.PRODUCTION,
    notify: str | None = None,
    release_upstream: bool = True,
    accept: bool = False,
    dataset: str | None = None,
    shots: str | None = None,
    num_shots: int | None = None,
    num_questions: int | None = None,
    max_new_tokens: int | None = None,
    margin: float | None = None,
    max_kl: float | None = None,
    store: str | None = None,
    device: Device = "auto",
    tp_size: int | None = None,
) -> list[Night]:
    """Release a new upstream revision, evaluate production again, and fail on a regression.

    Args:
        name: The model's name in the store; by default, every model that has the alias.
        alias: The alias to watch.
        notify: A notification block, as TYPE/NAME; by default the worker's NIBBLEFLOW_NOTIFY.
        release_upstream: Release the source if it has changed.
        accept: Take tonight as the new normal, even if it is a regression.
        dataset: If not the release's. The same goes for the next six.
        shots: A file of worked examples.
        num_shots: Worked examples in each prompt.
        num_questions: Ask only the first so many.
        max_new_tokens: The longest answer.
        margin: Points of accuracy that production may lose.
        max_kl: The largest KL divergence.
        store: A folder or s3://BUCKET/PREFIX.
        device: auto, cpu or cuda.
        tp_size: GPUs that share the model, if not as many as in its release.
    """
    changes = dict(locals())
    if notify := notify or os.environ.get("NIBBLEFLOW_NOTIFY"):
        notices.load_block(notify)  # a wrong name must show tonight, not on the night of a regression
    try:
        names = [name] if name else nights.models_with(store, alias)
    except Exception as error:
        outcomes = [
            Night(
                time=datetime.now(UTC), name="the store", outcome="error", alias=alias, reason=_explain(error)
            )
        ]
    else:
        outcomes = [_one_night(each, changes | {"name": each}) for each in names]
    if bad := [night for night in outcomes if not night.is_good]:
        if notify:
            subject = f"nibbleflow: {', '.join(f'{night.name} {night.outcome}' for night in bad)}"
            notices.notify(notify, subject, str(BadNightError(bad)))
        raise BadNightError(outcomes)
    return outcomes


def _one_night(name: str, changes: dict[str, Any]) -> Night:
    """Trouble with one model, or with its upstream, stops nothing else."""
    store, alias, news, trouble, answers = changes["store"], changes["alias"], None, None, None
    try:
        news = _release_upstream(name, changes) if changes["release_upstream"] else None
    except Exception as error:
        news = trouble = f"upstream could not be released: {_explain(error)}"
    try:
        version = storage.require_alias(store, name, alias)
        last = releases.release_behind(store, name, alias)
        night, answers = nights.examine(releases.plan_like(last, changes), version, last, changes["accept"])
    except Exception as error:
        night = Night(time=datetime.now(UTC), name=name, outcome="error", alias=alias, reason=_explain(error))
    night.upstream = news
    if trouble and night.outcome == "ok":
        night.outcome, night.reason = "error", trouble
    try:
        return nights.record(store, night, answers)
    except Exception as error:  # people must hear of a store that is down, too
        return night.model_copy(
            update={"outcome": "error", "reason": f"{night.reason}; not recorded: {_explain(error)}"}
        )


def _release_upstream(name: str, changes: dict[str, Any]) -> str | None:
    """Under the last release's own gate: what is changed for the night must not loosen that."""
    if not (last := releases.release_behind(changes["store"], name, changes["alias"])):
        return "not checked: nibbleflow did not release this model"
    if not last.parameters:
        return "not checked: its release did not record its parameters. Release it once more"
    plan = releases.plan_like(
        last, {key: changes[key] for key in ("name", "alias", "store", "device", "tp_size")}
    )
    if not (revision := upstream.new_revision(plan, last)):
        return None
    try:
        return f"released {revision[:12]} as {release(**plan.model_dump()).result.version}"
    except RejectedError as error:
        return f"{revision[:12]} is new, but {error}"


def _explain(error: Exception) -> str:
    if isinstance(error, NibbleflowError | OSError):
        return str(error)
    log.error("An unexpected failure", exc_info=error)
    return f"{type(error).__name__}: {error}"
