"""The steps that get a model served."""

from pathlib import Path

from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.launchers import launcher_for
from nibbleflow.lifecycle.engine_slot import ColdStart, EngineSlot, Served
from nibbleflow.lifecycle.model_under_test import ModelUnderTest
from nibbleflow.lifecycle.options import ReleaseOptions
from nibbleflow.options.common import HubOptions
from nibbleflow.registry.locate import locate_again
from nibbleflow.registry.registry import Registry
from nibbleflow.tasks.step import step


@step("check engine", "{options.engine}")
def check_engine(options: ReleaseOptions) -> None:
    """Refuse an engine that this host cannot start, whatever the model."""
    launcher_for(options).check()


@step("pull", "{model.role}", retry=True)
def pull(options: ReleaseOptions, model: ModelUnderTest) -> Path:
    """Return the model's folder on this host, fetching it first if it is not here."""
    origin = model.origin
    if isinstance(origin, Manifest):
        return Registry(options.store).checkout(options.name, origin)
    if origin.folder:
        return origin.folder
    hub = options.only(HubOptions)
    return locate_again(origin.model, origin.commit, origin.lineage, options.store, hub).path


@step("launch", "{role}")
def launch(engine: EngineSlot, role: str, folder: Path, cold_start: ColdStart | None = None) -> Served:
    """Start an engine on the folder."""
    return engine.launch(folder, cold_start.reason if cold_start else None)


@step("reload", "{role}")
def reload(engine: EngineSlot, role: str, served: Served, folder: Path) -> Served | ColdStart:
    """Reload the running engine in place, or say why it must be restarted."""
    return engine.reload(served, folder)
