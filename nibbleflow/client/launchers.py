"""A launcher for each kind of engine, so that any of them can evaluate a model."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Protocol

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.folder import open_checkpoint
from nibbleflow.client.launch import EngineProcess
from nibbleflow.client.peers.commands import PEERS
from nibbleflow.client.peers.installation import Installation, inspect_installation
from nibbleflow.client.peers.process import PeerProcess
from nibbleflow.client.process import ServerProcess
from nibbleflow.errors import NotBuiltInError, UsageError
from nibbleflow.options.common import Device, LaunchOptions
from nibbleflow.version import __version__


class Launcher(Protocol):
    """Starts one kind of engine on this host."""

    restart_reason: str | None  # why it is never reloaded in place

    def check(self) -> None:
        """Raise UsageError if the engine cannot be started here, whatever the model."""

    def identity(self) -> str:
        """Describe all about the engine that decides its answers. Results are reused only under the same."""

    def uses_gpu(self) -> bool:
        """Say whether the engine will take a GPU's memory."""

    def flags(self, folder: Path) -> list[str]:
        """Return the arguments for serving this folder. A reload cannot change them."""

    def start(self, folder: Path, flags: list[str], lock: int | None = None) -> ServerProcess:
        """Start a server, which holds the descriptor `lock` for as long as it lives."""


def launcher_for(options: LaunchOptions, deterministic: bool = False) -> Launcher:
    """Return the chosen engine's launcher. `deterministic` is a wish, granted where it costs little."""
    return PeerLauncher(options) if options.launches_peer else OwnLauncher(options, deterministic)


def has_gpu(device: Device) -> bool:
    """Say whether nibbleflow's own code would compute on a GPU here."""
    if device == "cpu":
        return False
    import torch

    return torch.cuda.is_available()


class OwnLauncher:
    """Starts `nibbleflow serve`, with the built-in or the reference engine."""

    restart_reason: str | None = None

    def __init__(self, options: LaunchOptions, deterministic: bool) -> None:
        self._options = options
        self._deterministic = deterministic

    def check(self) -> None:
        """Accept any host, since these engines come with nibbleflow."""

    def identity(self) -> str:
        """Name the choice of engine, and all about this host by which `auto` decides."""
        hardware = "cpu"
        if self.uses_gpu():
            import torch

            from nibbleflow.engine.backends.device import gpu_unsupported_reason
            from nibbleflow.kernels.portability import uses_portable_kernels

            kernels = "without" if gpu_unsupported_reason() else "with"
            hardware = f"{torch.cuda.get_device_name()}, {kernels} the built-in kernels"
            if uses_portable_kernels():
                hardware += ", portable"
        return f"nibbleflow {__version__}; {self._options.engine}; {self._options.tp_size} x {hardware}"

    def uses_gpu(self) -> bool:
        return has_gpu(self._options.device)

    def flags(self, folder: Path) -> list[str]:
        """Emulate 4-bit activations, if that was asked for, only in checkpoints that have scales for them."""
        flags = [f"--engine={self._options.engine}", f"--tp={self._options.tp_size}"]
        if self._options.emulate_w4a4 and summarize_model(folder).has_input_scales:
            flags.append("--emulate-w4a4")
        # The reference engine is deterministic only with one request at a time.
        if self._deterministic and self._is_built_in(folder):
            flags.append("--enable-deterministic-inference")
        return flags

    def start(self, folder: Path, flags: list[str], lock: int | None = None) -> ServerProcess:
        return EngineProcess(folder, self._options.device, flags, lock)

    def _is_built_in(self, folder: Path) -> bool:
        """Say whether the built-in engine is the one that will serve the folder."""
        from nibbleflow.engine.backends.device import gpu_unsupported_reason  # imports torch

        if self._options.engine != "auto":
            return self._options.engine == "builtin"
        try:
            architecture = open_checkpoint(folder).description.architecture
        except NotBuiltInError:
            return False
        return not (self.uses_gpu() and gpu_unsupported_reason(architecture))


class PeerLauncher:
    """Starts the user's own SGLang or vLLM."""

    def __init__(self, options: LaunchOptions) -> None:
        self._options = options
        self._peer = PEERS[options.engine]
        self.restart_reason: str | None = (
            f"{self._peer.title} is started afresh, since its reload is not known to be safe"
        )

    def check(self) -> None:
        """Look at the installation anew, because it may have changed since this process last did."""
        inspect_installation.cache_clear()
        self._installation()

    def identity(self) -> str:
        """Name the version, the GPUs and the user's arguments."""
        installation = self._installation()
        gpus = Counter(installation.gpus[: self._options.tp_size])
        hardware = ", ".join(f"{count} x {name}" for name, count in gpus.items())
        parts = [f"{self._peer.title} {installation.version}"]
        parts.append(hardware or f"{self._options.tp_size} x cpu")
        if self._options.engine_arg:
            parts.append(shlex.join(self._options.engine_arg))
        return "; ".join(parts)

    def uses_gpu(self) -> bool:
        return bool(self._installation().gpus)

    def flags(self, folder: Path) -> list[str]:
        return list(self._options.engine_arg or [])

    def start(self, folder: Path, flags: list[str], lock: int | None = None) -> ServerProcess:
        tp_size = self._options.tp_size
        return PeerProcess(self._peer, self._installation(), self.identity(), folder, tp_size, flags, lock)

    def _installation(self) -> Installation:
        options = self._options
        installation = inspect_installation(self._peer, options.engine_python, options.device)
        num_gpus = len(installation.gpus)
        if options.device == "cuda" and not num_gpus:
            raise UsageError(f"--device cuda cannot work: PyTorch in {installation.python} sees no GPU.")
        if 0 < num_gpus < options.tp_size:
            raise UsageError(
                f"--tp {options.tp_size} needs that many GPUs, and {self._peer.title} sees {num_gpus}."
            )
        return installation
