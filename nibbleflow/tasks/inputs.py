"""The steps that read a release's inputs: questions, calibration text and the source."""

from nibbleflow.checkpoint.verify import manifest_for
from nibbleflow.evaluate.reserve import Reserve
from nibbleflow.evaluate.task import EvalTask
from nibbleflow.files.hub import HubRepository
from nibbleflow.lifecycle import first_checks
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.lifecycle.paths import list_data_files, replace_data_files
from nibbleflow.lifecycle.records import Source
from nibbleflow.options.common import HubOptions
from nibbleflow.quantize.calibration import Calibration
from nibbleflow.registry.inputs import copy_urls, store_input_files
from nibbleflow.registry.locate import locate_source
from nibbleflow.registry.promotion import promote
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step


@step("load questions", retry=True)
def load_questions(options: ReleaseOptions) -> EvalTask:
    """Read the questions, shots and fidelity texts."""
    return first_checks.load_questions(options)


@step("check questions", retry=True)
def check_questions(options: ReleaseOptions, task: EvalTask) -> None:
    """Refuse questions that are too long for the source."""
    first_checks.check_questions(options, task)


@step("load reserve", retry=True)
def load_reserve(options: ReleaseOptions, task: EvalTask) -> Reserve | None:
    """Read the reserve, if the release has one."""
    return first_checks.load_reserve(options, task)


@step("load calibration", retry=True)
def load_calibration(options: ReleaseOptions) -> Calibration:
    """Read the calibration text."""
    return first_checks.load_calibration(options)


@step("snapshot", "source", retry=True)
def snapshot(options: ReleaseOptions) -> Source:
    """Fetch and check the source, and name it by its content."""
    located = locate_source(options.model, options.store, options.only(HubOptions), options.base_model)
    return Source.from_snapshot(located)


@step("find commit", "of {options.model}", retry=True)
def find_commit(options: ReleaseOptions) -> str:
    """Ask the hub which commit the source's revision names now."""
    return HubRepository(options.model, options.only(HubOptions)).commit


@step("store data files", retry=True)
def store_data_files(options: ReleaseOptions) -> dict[str, str]:
    """Copy the local data files into the store, and return the key of each one's copy."""
    return store_input_files(Registry(options.store), options.name, list_data_files(options.to_values()))


@step("share inputs", retry=True)
def share_inputs(options: ReleaseOptions, stored_files: dict[str, str]) -> ReleaseOptions:
    """Return options that another host can follow. A source that only this host sees is stored for that."""
    registry = Registry(options.store)
    values = replace_data_files(options.to_values(), copy_urls(registry, stored_files))
    found = first_checks.find_source(options)
    if found.is_local:
        found.read_configuration().summary.require_source(options.model)
        located = found.fetch()
        name = f"{options.name[:90]}.source"
        manifest = manifest_for(located.path)
        manifest.provenance.lineage = located.lineage
        registry.push(located.path, name, manifest)
        promote(registry, name, manifest.version, "latest", f"the source of {options.name}")  # so gc keeps it
        values |= {"model": f"{name}@{manifest.version}", "revision": None, "base_model": None}
    return ReleaseOptions.from_values(values)
