"""Holds a flow's engine, of which there is one at a time."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.client.engine_client import EngineClient
from nibbleflow.client.gpu_lock import gpu_lock
from nibbleflow.client.launch import EngineProcess, execution_flags
from nibbleflow.errors import RestartNeededError
from nibbleflow.evaluate.results import ReloadRecord
from nibbleflow.options.common import Device, LaunchOptions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    """A checkpoint that an engine is serving, and how it got there."""

    client: EngineClient
    flags: list[str]
    reload: ReloadRecord


@dataclass(frozen=True)
class ColdStart:
    """Why a checkpoint needs an engine of its own, which is no failure."""

    reason: str


def device_lock(device: Device) -> AbstractContextManager[int | None]:
    """Make runs that are side by side on one host take turns at its GPU."""
    from nibbleflow.engine.backends.device import device_name_for  # imports torch

    return nullcontext() if device_name_for(device) == "cpu" else gpu_lock()


class EngineSlot:
    """Owns the engine's process for a flow. A task cannot: a cancelled task's clean-up may never run."""

    def __init__(self, options: LaunchOptions, deterministic: bool = False) -> None:
        self.deterministic = deterministic
        self.served: Served | None = None
        self._options = options
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def launch(self, folder: Path, cold_start_reason: str | None) -> Served:
        """Stop the running engine, if there is one, and start another on the checkpoint."""
        flags = self._flags(folder)
        self.stop()
        try:
            lock = self._resources.enter_context(device_lock(self._options.device))
            process = self._resources.enter_context(EngineProcess(folder, self._options.device, flags, lock))
            client = process.wait_until_ready()
        except BaseException:
            self.stop()
            raise
        self.served = Served(client, flags, ReloadRecord(cold_start_reason=cold_start_reason))
        return self.served

    def reload(self, served: Served, folder: Path) -> Served | ColdStart:
        """Replace the served weights in place, or say why the checkpoint does not fit the engine."""
        if self._flags(folder) != served.flags:
            return ColdStart("restart needed: only one of the two has activation scales")
        old_weights = served.client.model_info()["weight_version"]
        try:
            reloaded = served.client.reload(folder)
        except RestartNeededError as error:
            reason = str(error).splitlines()[0].rpartition("engine, ")[2].rstrip(".")
            log.info("No reload: %s", reason)
            return ColdStart(reason)
        record = ReloadRecord(from_weights=old_weights, seconds=round(reloaded.seconds, 3))
        self.served = Served(served.client, served.flags, record)
        return self.served

    def stop(self) -> None:
        """End the engine and give up the GPU."""
        self._resources.close()
        self.served = None

    def _flags(self, folder: Path) -> list[str]:
        """Emulate 4-bit activations, if that was asked for, only in checkpoints that have scales for them."""
        emulate_w4a4 = self._options.emulate_w4a4 and summarize_model(folder).has_input_scales
        return execution_flags(self._options.tp_size, emulate_w4a4, self.deterministic)
