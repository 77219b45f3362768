"""One engine at a time, reloaded where that is possible and started where it is not."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Self

from nibbleflow.checkpoint.description import describe
from nibbleflow.client.engine_client import EngineClient, Reloaded
from nibbleflow.client.gpu_lock import gpu_lock
from nibbleflow.client.launch import EngineProcess
from nibbleflow.engine.options import Device
from nibbleflow.errors import RestartNeededError
from nibbleflow.evaluate.results import ReloadRecord
from nibbleflow.formats.quantization import W4A4
from nibbleflow.tasks.plan import Plan
from nibbleflow.tasks.policy import stage

log = logging.getLogger(__name__)


@stage("launch engine")
def launch(engine: EngineProcess) -> EngineClient:
    return engine.wait_until_ready()


@stage("reload in place")
def reload(client: EngineClient, folder: Path) -> Reloaded | str:
    """Or the reason why a restart is needed, which is no failure."""
    try:
        return client.reload(folder)
    except RestartNeededError as error:
        return str(error).splitlines()[0].rpartition("engine, ")[2].rstrip(".")


def turn_at(device: Device) -> AbstractContextManager[int | None]:
    """Runs that are side by side on one host take turns at its GPU."""
    from nibbleflow.engine.backends.device import device_kind

    return nullcontext() if device_kind(device) == "cpu" else gpu_lock()


class Engine:
    """The flow owns the process, not a task: a cancelled task's clean-up may never run."""

    def __init__(self, plan: Plan, deterministic: bool = False) -> None:
        self._device, self._emulate = plan.device, plan.emulate_w4a4
        self._always = [f"--tp={plan.tp_size}", *["--enable-deterministic-inference"] * deterministic]
        self._process: EngineProcess | None = None
        self._flags: list[str] = []
        self._held = ExitStack()
        self.folder: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        assert self._process is not None
        return self._process.url

    def serve(self, folder: Path, why_cold: str = "no engine was running") -> ReloadRecord:
        """Activations are emulated, if that was asked for, in checkpoints that have scales for them."""
        flags = ["--emulate-w4a4"] if self._emulate and describe(folder).format == W4A4 else []
        if self._process and flags != self._flags:
            why_cold = "restart needed: only one of the two has activation scales"
        elif self._process:
            before = self._process.client.model_info()["weight_version"]
            if isinstance(outcome := reload(self._process.client, folder), Reloaded):
                self.folder = folder
                return ReloadRecord(from_weights=before, seconds=round(outcome.seconds, 3))
            log.info("No reload: %s", why_cold := outcome)
        self.stop()
        try:
            lock = self._held.enter_context(turn_at(self._device))
            self._process = self._held.enter_context(
                EngineProcess(folder, self._device, self._always + flags, lock)
            )
            launch(self._process)
        except BaseException:
            self.stop()
            raise
        self.folder, self._flags = folder, flags
        return ReloadRecord(cold_start_reason=why_cold)

    def stop(self) -> None:
        self._held.close()
        self._process = self.folder = None
