"""Keeps production current, and watches it."""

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
    """
    changes = dict(locals())
    if notify := notify or os.environ.get("NIBBLEFLOW_NOTIFY"):
        notices.load_block(notify)  # a wrong name must show tonight, not on the night of a regression
    try:
        names = [name] if name else nights.models_with(store, alias)
    except (NibbleflowError, OSError) as error:
        outcomes = [Night(time=datetime.now(UTC), name="the store", outcome="error", reason=str(error))]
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
    except (NibbleflowError, OSError) as error:
        news = trouble = f"upstream could not be released: {error}"
    try:
        version = storage.require_alias(store, name, alias)
        last = releases.release_of(store, name, version, alias)
        night, answers = nights.examine(releases.plan_like(last, changes), version, last, changes["accept"])
    except (NibbleflowError, OSError) as error:
        night = Night(time=datetime.now(UTC), name=name, outcome="error", reason=str(error))
    night.upstream = news
    if trouble and night.outcome == "ok":
        night.outcome, night.reason = "error", trouble
    try:
        return nights.record(store, night, answers)
    except (NibbleflowError, OSError) as error:  # people must hear of a store that is down, too
        return night.model_copy(
            update={"outcome": "error", "reason": f"{night.reason}; not recorded: {error}"}
        )


def _release_upstream(name: str, changes: dict[str, Any]) -> str | None:
    store, alias = changes["store"], changes["alias"]
    if not (last := releases.release_of(store, name, storage.require_alias(store, name, alias), alias)):
        return None
    if not (revision := upstream.new_revision(plan := releases.plan_like(last, changes), last)):
        return None
    try:
        return f"released {revision[:12]} as {release(**plan.model_dump()).result.version}"
    except RejectedError as error:
        return f"{revision[:12]} is new, but {error}"
