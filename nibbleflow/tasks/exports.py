"""The steps that take in a candidate that another tool made."""

from dataclasses import replace

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.lifecycle.exports import GivenCandidate, describe_candidate, require_candidate
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.records import Source
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.adapters import AdapterOnBase
from nibbleflow.registry.locate import find_model
from nibbleflow.registry.locations import Location
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step


@step("check candidate", retry=True)
def check_candidate(options: ReleaseOptions) -> None:
    """Check the configurations of the source and the candidate, before the weights of either are fetched."""
    hub = options.only(HubOptions)
    source = find_model(options.model, options.store, hub, options.base_model).read_configuration()
    source.summary.require_source(options.model)
    require_candidate(options, source, _find_candidate(options).read_configuration())


@step("snapshot", "candidate", retry=True)
def snapshot_candidate(options: ReleaseOptions, source: Source) -> GivenCandidate:
    """Fetch and verify the candidate, and name it by its content."""
    return describe_candidate(_find_candidate(options).fetch(), source)


@step("upload", "candidate {candidate.manifest.provenance.recipe}", retry=True)
def upload_candidate(options: ReleaseOptions, candidate: GivenCandidate) -> Manifest:
    """Copy those of the candidate's files that the store lacks into it, where they are not yet a version."""
    Registry(options.store).upload_draft(candidate.folder, options.name, candidate.manifest)
    return candidate.manifest


def _find_candidate(options: ReleaseOptions) -> Location | AdapterOnBase:
    assert options.candidate is not None
    hub = replace(options.only(HubOptions), revision=None)  # --revision is the source's
    return find_model(options.candidate, options.store, hub)
