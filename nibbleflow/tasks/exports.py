"""The steps that take in a candidate that another tool made."""

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.lifecycle import first_checks
from nibbleflow.lifecycle.exports import GivenCandidate, describe_candidate
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step


@step("check candidate", retry=True)
def check_candidate(options: ReleaseOptions) -> None:
    """Check the configurations of the source and the candidate, before the weights of either are fetched."""
    first_checks.check_candidate(options)


@step("snapshot", "candidate", retry=True)
def snapshot_candidate(options: ReleaseOptions, source: Source) -> GivenCandidate:
    """Fetch and verify the candidate, and name it by its content."""
    return describe_candidate(first_checks.find_given_candidate(options).fetch(), source)


@step("upload", "candidate {candidate.manifest.provenance.recipe}", retry=True)
def upload_candidate(options: ReleaseOptions, candidate: GivenCandidate) -> Manifest:
    """Copy those of the candidate's files that the store lacks into it, where they are not yet a version."""
    Registry(options.store).upload_draft(candidate.folder, options.name, candidate.manifest)
    return candidate.manifest
