"""Moving an alias, as a run that Prefect records."""

from prefect import flow

from nibbleflow import settings
from nibbleflow.registry.aliases import Move
from nibbleflow.tasks import storage


@flow(name="promote", flow_run_name="promote-{reference}", persist_result=False)
def promote(
    reference: str,
    *,
    alias: str = settings.PRODUCTION,
    force: bool = False,
    reason: str | None = None,
    only_from: str | None = None,
    store: str | None = None,
) -> Move:
    """Point an alias at a version that has passed the gate.

    Args:
        reference: NAME@VERSION or NAME@ALIAS.
        alias: The alias to move.
        force: Even without a passing result.
        reason: Why; needed with force, and kept in the history.
        only_from: Move only if the alias is at this version, or at none.
        store: A folder or s3://BUCKET/PREFIX.
    """
    return storage.promote(store, reference, alias, force, reason, only_from)
