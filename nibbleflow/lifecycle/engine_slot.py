"""Holds a flow's engine, of which there is one at a time."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nibbleflow.client.gpu_lock import gpu_lock
from nibbleflow.client.launchers import has_gpu, launcher_for
from nibbleflow.client.process import ServerProcess
from nibbleflow.errors import RestartNeededError
from nibbleflow.evaluate.results import ReloadRecord
from nibbleflow.options.common import Device, LaunchOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    """A checkpoint that an engine is serving, and how it got there."""

    process: ServerProcess
    flags: list[str]
    reload: ReloadRecord
    folder: Path


@dataclass(frozen=True)
class ColdStart:
    """Why a checkpoint needs an engine of its own, which is no failure."""

    reason: str


def device_lock(device: Device) -> AbstractContextManager[int | None]:
    """Make runs that are side by side on one host take turns at its GPU."""
    return gpu_lock() if has_gpu(device) else nullcontext()


class EngineSlot:
    """Owns the engine's process for a flow. A task cannot: a cancelled task's clean-up may never run."""

    def __init__(self, options: LaunchOptions, deterministic: bool = False) -> None:
        self.served: Served | None = None
        self._launcher = launcher_for(options, deterministic)
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def can_reload(self) -> bool:
        """Whether this kind of engine is ever reloaded in place."""
        return self._launcher.restart_reason is None

    def launch(self, folder: Path, cold_start_reason: str | None) -> Served:
        """Stop the running engine, if there is one, and start another on the checkpoint."""
        flags = self._launcher.flags(folder)
        self.stop()
        try:
            lock = self._resources.enter_context(gpu_lock()) if self._launcher.uses_gpu() else None
            process = self._resources.enter_context(self._launcher.start(folder, flags, lock))
            process.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        record = ReloadRecord(cold_start_reason=self._launcher.restart_reason or cold_start_reason)
        self.served = Served(process, flags, record, folder)
        return self.served

    def reload(self, served: Served, folder: Path) -> Served | ColdStart:
        """Replace the served weights in place, or say why the checkpoint does not fit the engine."""
        if self._launcher.restart_reason:
            return ColdStart(self._launcher.restart_reason)
        if self._launcher.flags(folder) != served.flags:
            return ColdStart("restart needed: only one of the two has activation scales")
        client = served.process.client
        try:
            with served.process.explaining_failure():
                old_weights = client.model_info()["weight_version"]
                reloaded = client.reload(folder)
        except RestartNeededError as error:
            reason = str(error).splitlines()[0].rpartition("engine, ")[2].rstrip(".")
            log.info("No reload: %s", reason)
            return ColdStart(reason)
        if reloaded.kept_chat_template:  # it would be judged with another model's
            return ColdStart("restart needed: it has no sound chat template")
        record = ReloadRecord(from_weights=old_weights, seconds=round(reloaded.seconds, 3))
        self.served = Served(served.process, served.flags, record, folder)
        return self.served

    def stop(self) -> None:
        """End the engine and give up the GPU."""
        self._resources.close()
        self.served = None
