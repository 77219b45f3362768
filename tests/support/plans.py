"""Dry runs in this process."""

from nibbleflow.lifecycle.dry_run.planner import plan_release
from nibbleflow.lifecycle.options import ReleaseOptions


def planned_actions(parameters):
    """Say of each costly step of a release whether it would be run or reused."""
    return {step.name: step.action for step in plan_release(ReleaseOptions.from_values(parameters)).steps}
