"""Starting engines and reloading them."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nibbleflow.engine.client import EngineClient, Reloaded
from nibbleflow.engine.launch import EngineProcess
from nibbleflow.engine.options import Device
from nibbleflow.errors import NibbleflowError, RestartNeededError
from nibbleflow.evaluate.results import Handover
from nibbleflow.tasks.policy import stage
from nibbleflow.tasks.storage import Production

log = logging.getLogger(__name__)


@stage("launch engine")
def launch(engine: EngineProcess) -> EngineClient:
    return engine.wait_until_ready()


@stage("reload in place")
def reload(client: EngineClient, folder: Path) -> Reloaded | str:
    """Or the reason why a restart is needed, which is no failure."""
    try:
        return client.reload(str(folder.absolute()))
    except RestartNeededError as error:
        return str(error).splitlines()[0].rpartition("engine, ")[2].rstrip(".")


@contextmanager
def engine_on(folder: Path, device: Device) -> Iterator[EngineClient]:
    """The flow owns the process, not the task: a cancelled task's clean-up may never run."""
    with EngineProcess(folder, device) as engine:
        yield launch(engine)


@contextmanager
def engine_on_candidate(
    candidate: Path, production: Production | None, device: Device
) -> Iterator[tuple[EngineClient, Handover]]:
    """Takes the candidate in as a production server would: by a reload, where there is anything to reload."""
    handover = Handover(cold_start_reason="a first release starts on the candidate")
    with ExitStack() as engines:
        if production:
            handover = Handover(production=production.move.version)
            try:
                client = engines.enter_context(engine_on(production.folder(), device))
            except NibbleflowError as error:  # a damaged production must not block its own replacement
                handover.cold_start_reason = f"production cannot be served. {error}"
            else:
                before = client.model_info()["weight_version"]
                if isinstance(outcome := reload(client, candidate), Reloaded):
                    handover.from_weights, handover.seconds = before, round(outcome.seconds, 3)
                else:
                    handover.cold_start_reason = outcome
        if handover.seconds is None:
            log.info("No reload: %s", handover.cold_start_reason)
            engines.close()
            client = engines.enter_context(engine_on(candidate, device))
        yield client, handover
