"""Decides, before any server is touched, whether each replica can be reloaded to a version without harm."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, Self

import httpx

from nibbleflow.checkpoint.any_model import summarize_model
from nibbleflow.checkpoint.description import CONFIG, QUANT_CONFIG, ModelSummary, read_config
from nibbleflow.checkpoint.manifest import Manifest
from nibbleflow.client.connection import LOOPBACK_HOSTS
from nibbleflow.client.fleet import Replica
from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.quantization import W4A4, W4A16, Nvfp4
from nibbleflow.lifecycle.rollout_options import RolloutOptions
from nibbleflow.lifecycle.sizes import stated_sizes
from nibbleflow.registry.registry import Registry

# How the values of SGLang's --quantization begin under which it may hold NVFP4.
SGLANG_NVFP4_METHODS = ("modelopt", "compressed-tensors", "nvfp4", "petit_nvfp4")


@dataclass(frozen=True)
class ModelConfiguration:
    """What a checkpoint's configuration files say that a running engine cannot change."""

    summary: ModelSummary
    config: dict[str, Any]

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Read a folder, which need hold no weights."""
        return cls(summarize_model(folder), read_config(folder))

    @classmethod
    def from_store(cls, registry: Registry, name: str, manifest: Manifest) -> Self:
        """Read a stored version without fetching its weights."""
        with TemporaryDirectory() as temporary:
            for file in (CONFIG, QUANT_CONFIG):
                if content := registry.read_file(name, manifest, file):
                    Path(temporary, file).write_bytes(content)
            return cls.from_folder(Path(temporary))

    @property
    def architectures(self) -> set[str]:
        """The class names under which an engine may report this model."""
        return {self.summary.name, *(self.config.get("architectures") or [])}

    @property
    def sizes(self) -> dict[str, Any]:
        """The stated settings that decide the shapes of the language model's tensors."""
        return stated_sizes(self.config)

    @property
    def exact_format(self) -> str:
        """The format, with the dialect in which its tensors are named."""
        quantization = self.summary.quantization
        if isinstance(quantization, Nvfp4):
            return f"{self.summary.format} ({quantization.dialect})"
        return self.summary.format


def require_harmless(options: RolloutOptions, version: ModelConfiguration, replicas: list[Replica]) -> None:
    """Raise NibbleflowError, naming every replica that must not be reloaded to the version, and why."""
    refusals = []
    for replica in replicas:
        running = _running_configuration(options, replica)
        if differences := list(_differences(replica, running, version)):
            refusals.append(f"{replica.client.url} needs a restart: {'; '.join(differences)}.")
        elif not options.allow_unsafe_reload and (risk := _risk(replica, running, version)):
            refusals.append(
                f"{replica.client.url} is {replica.server.title}, {risk}. "
                "Restart it on the version, or take the risk with --allow-unsafe-reload."
            )
    if refusals:
        raise NibbleflowError("\n".join([*refusals, "No server was touched."]))


def _running_configuration(options: RolloutOptions, replica: Replica) -> ModelConfiguration | None:
    """Read the folder that the replica has loaded, if this host sees that very folder."""
    path = PurePosixPath(replica.rollback_path)
    shared = Path(options.shared_folder).expanduser().absolute() if options.shared_folder else None
    shared_on_server = options.server_folder or shared
    is_on_this_host = httpx.URL(replica.client.url).host in LOOPBACK_HOSTS
    if shared and shared_on_server and path.is_relative_to(shared_on_server):
        folder = shared / path.relative_to(shared_on_server)
    elif is_on_this_host and path.is_absolute():
        folder = Path(path)
    else:
        return None
    try:
        return ModelConfiguration.from_folder(folder)
    except (NibbleflowError, OSError):
        return None


def _differences(
    replica: Replica, running: ModelConfiguration | None, version: ModelConfiguration
) -> Iterator[str]:
    """Yield each way in which the replica is known not to fit the version."""
    architectures = replica.server.model_info.get("architectures")
    if architectures and not version.architectures.intersection(architectures):
        yield f"it runs {architectures[0]}, and the version is {version.summary.name}"
        return
    if running:
        for name, size in version.sizes.items():
            if running.sizes.get(name, size) != size:
                yield f"its {name} is {running.sizes[name]}, and the version's is {size}"
    if replica.is_nibbleflow:
        yield from _own_engine_differences(replica.server.model_info, version.summary)
    elif running and running.exact_format != version.exact_format:
        yield f"its format is {running.exact_format}, and the version's is {version.exact_format}"
    elif not running and (method := replica.server.quantization) and not _may_hold(method, version.summary):
        yield f"it runs with --quantization {method}, and the version's format is {version.summary.format}"


def _own_engine_differences(info: dict[str, Any], version: ModelSummary) -> Iterator[str]:
    if info.get("engine", "builtin") == "builtin" and version.builtin_obstacle:
        yield f"it runs the built-in engine, which cannot read the version ({version.builtin_obstacle})"
    formats = {info["quantization"], version.format}
    # The two hold the same weights, and differ only in the scales that emulation needs.
    is_interchangeable = formats == {W4A4, W4A16} and not info.get("emulate_w4a4")
    if len(formats) > 1 and not is_interchangeable:
        yield f"its format is {info['quantization']}, and the version's is {version.format}"


def _may_hold(method: str, version: ModelSummary) -> bool:
    """Say whether an SGLang that was started with this --quantization may hold the version's format."""
    if not version.quantization:
        return False
    if version.format in (W4A4, W4A16):
        return method.startswith(SGLANG_NVFP4_METHODS) and method != "modelopt_fp8"
    return True


def _risk(replica: Replica, running: ModelConfiguration | None, version: ModelConfiguration) -> str | None:
    """Say why a reload that seems to fit may still do harm. nibbleflow's engines reload all or nothing."""
    if replica.is_nibbleflow:
        return None
    if version.summary.quantization:
        # SGLang repacks quantized weights after loading, and then loads the next ones into what it repacked.
        return (
            f"whose reload of {version.summary.format} weights is not known to be safe "
            "(one of NVFP4 weights kills 0.5.17 on an H100)"
        )
    if not running:
        return f"and the format of its {replica.model_path} cannot be read from this host"
    return None
