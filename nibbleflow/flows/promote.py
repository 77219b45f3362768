"""Moves an alias, as a run that Prefect records."""

from nibbleflow.flows.definition import flow
from nibbleflow.lifecycle.options import PromoteOptions
from nibbleflow.registry.aliases import Move
from nibbleflow.tasks import storage


@flow("promote", "promote-{reference}")
def promote(options: PromoteOptions) -> Move:
    """Point an alias at a version that has passed the gate."""
    return storage.promote(options)
