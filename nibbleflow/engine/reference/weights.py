"""The reference engine's live model, and the second one that a reload builds beside it."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash

from nibbleflow.checkpoint.description import Overrides, read_config
from nibbleflow.checkpoint.folder import open_weights
from nibbleflow.checkpoint.manifest import hash_mismatch, manifest_faults, read_manifest
from nibbleflow.checkpoint.pretrained.folder import PretrainedCheckpoint, open_pretrained
from nibbleflow.checkpoint.pretrained.loading import fill_model
from nibbleflow.checkpoint.pretrained.skeleton import Model, build_skeleton
from nibbleflow.engine.reference.limits import free_bytes
from nibbleflow.engine.reference.model import ReferenceModel
from nibbleflow.engine.reference.w4a4 import InputRounding
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.weights.arena import CHECKSUM_CHUNK_BYTES
from nibbleflow.engine.weights.reader import CheckpointFiles
from nibbleflow.engine.weights.unfilled import require_filled
from nibbleflow.errors import CheckpointError, NibbleflowError, RestartNeededError, UnsupportedError
from nibbleflow.files.hashing import hash_files, weight_version
from nibbleflow.files.shards import read_shard

# Entries of a configuration that a reload may change.
FREE_SETTINGS = re.compile(
    r"transformers_version|_name_or_path|architectures|dtype|use_cache|(bos|eos|pad)_token_id"
)
STAGING_MARGIN = 1.25  # dequantizing needs room too


class LoadedWeights(NamedTuple):
    """A checkpoint, as a model that is ready to run."""

    checkpoint: PretrainedCheckpoint
    identity: str  # the weight version, which is a hash of the shards
    model: ReferenceModel

    @property
    def weight_hash(self) -> str:
        return self.identity


class ReferenceWeights:
    """Loads whole models. A commit only changes which one is live, so there is never anything to undo."""

    def __init__(
        self, checkpoint: PretrainedCheckpoint, device: torch.device, dtype: torch.dtype, emulate_w4a4: bool
    ) -> None:
        # Held during a pass. Building a model changes torch's default dtype for all threads.
        self.pass_lock = threading.Lock()
        self._device = device
        self._dtype = dtype
        self._emulate_w4a4 = emulate_w4a4
        if emulate_w4a4 and not checkpoint.summary.has_input_scales:
            raise UnsupportedError(
                "--emulate-w4a4 needs NVFP4 with activation scales, "
                f"and this checkpoint is {checkpoint.summary.format}."
            )
        self.size = sum(parameter.numel() for parameter in checkpoint.skeleton.parameters()) * dtype.itemsize
        if self.size > (free := free_bytes(device)):
            raise NibbleflowError(
                f"The reference engine holds this model dequantized, in {self.size / 1e9:.1f} GB, "
                f"and only {free / 1e9:.1f} GB is free on {device.type}."
            )
        self.live = self._load(checkpoint)

    def open(self, folder: Path, overrides: Overrides) -> PretrainedCheckpoint:
        """Open a reload's checkpoint while the live model serves."""
        unless_stalled(folder, partial(_read_ahead, folder, overrides))
        with self.pass_lock:
            return unless_stalled(folder, partial(open_pretrained, folder, overrides, needs_tokenizer=False))

    def prepare(self, checkpoint: PretrainedCheckpoint) -> LoadedWeights:
        """Load a second model. Raise RestartNeededError if it cannot take the live one's place."""
        if differences := unless_stalled(checkpoint.folder, partial(self._differences, checkpoint)):
            raise RestartNeededError(
                f"{checkpoint.folder} does not fit the running engine, restart needed: "
                f"{'; '.join(differences)}."
            )
        if STAGING_MARGIN * self.size > (free := free_bytes(self._device)):
            raise RestartNeededError(
                f"A second copy of the model takes {self.size / 1e9:.1f} GB, and with "
                f"{free / 1e9:.1f} GB free there is no room to stage it: restart needed."
            )
        return self._load(checkpoint)

    def commit(self, staged: LoadedWeights) -> None:
        """Make the staged model the live one, unless it fails the canary."""
        staged.model.canary()
        self.live = staged

    def release_staging(self) -> None:
        """Do nothing: the model that is no longer used is freed with its last reference."""

    def checksums(self) -> list[str]:
        """Hash the live parameters and stored buffers, and any input scales."""
        model = self.live.model
        scales = model.input_rounding.scales.values() if model.input_rounding else ()
        digest = xxhash.xxh3_128()
        for tensor in chain(model.module.state_dict().values(), scales):
            for chunk in tensor.reshape(-1).view(torch.uint8).split(CHECKSUM_CHUNK_BYTES):
                digest.update(chunk.cpu().numpy())
        return [digest.hexdigest()]

    def _load(self, checkpoint: PretrainedCheckpoint) -> LoadedWeights:
        with self.pass_lock:
            skeleton = build_skeleton(checkpoint.config, self._dtype)
        return unless_stalled(checkpoint.folder, partial(self._fill, skeleton, checkpoint))

    @torch.no_grad()
    def _fill(self, skeleton: Model, checkpoint: PretrainedCheckpoint) -> LoadedWeights:
        """Load a checkpoint while its files are hashed. Without a manifest, they must look finished."""
        stamps = _stamps(checkpoint)
        if not read_manifest(checkpoint.folder):
            with CheckpointFiles(checkpoint) as files:
                require_filled(checkpoint, files.fds)
        with ThreadPoolExecutor(1) as pool:
            identity = pool.submit(_verified_identity, checkpoint)
            model = ReferenceModel(fill_model(skeleton, checkpoint, self._device), self._device)
        if self._emulate_w4a4:
            model.input_rounding = InputRounding(model.module, checkpoint)
        for name, stamp in _stamps(checkpoint).items():
            if stamp != stamps[name]:
                raise checkpoint.changed_error(name)
        return LoadedWeights(checkpoint, identity.result(), model)

    def _differences(self, checkpoint: PretrainedCheckpoint) -> list[str]:
        """Name what differs from the live checkpoint. The format may, since both are dequantized."""
        old = self.live.checkpoint
        if checkpoint.summary.name != old.summary.name:
            return [f"it is {checkpoint.summary.name}, not {old.summary.name}"]
        old_settings = _settings(old.skeleton)
        new_settings = _settings(checkpoint.skeleton)
        differences = [
            f"{name} is {new_settings.get(name)!r}, not {old_settings.get(name)!r}"
            for name in sorted(old_settings.keys() | new_settings.keys())
            if old_settings.get(name) != new_settings.get(name)
        ]
        if self._emulate_w4a4 and not checkpoint.summary.has_input_scales:
            differences.append(f"its format is {checkpoint.summary.format}, not {old.summary.format}")
        return differences


def _read_ahead(folder: Path, overrides: Overrides) -> None:
    """Read the configuration and the headers, so that slow storage is met before serving is locked out."""
    with suppress(NibbleflowError, OSError):  # opening the checkpoint names the fault
        read_config(folder, overrides)
        open_weights(folder)


def _settings(model: Model) -> dict[str, Any]:
    """Return the configuration with its defaults filled in, and its sections under dotted names."""
    settings = {}
    sections = [("", model.config.to_dict())]
    while sections:
        prefix, section = sections.pop()
        for name, value in section.items():
            if isinstance(value, dict):
                sections.append((f"{prefix}{name}.", value))
            elif not FREE_SETTINGS.fullmatch(str(name)):
                settings[f"{prefix}{name}"] = value
    return settings


def _verified_identity(checkpoint: PretrainedCheckpoint) -> str:
    """Return the weight version. Raise CheckpointError if a file differs from a manifest's hash."""
    folder = checkpoint.folder
    records = hash_files(folder, [shard.name for shard in checkpoint.shards])
    if manifest := read_manifest(folder):
        faults = [
            hash_mismatch(name) for name, record in records.items() if manifest.files.get(name) != record
        ]
        others = {name: record for name, record in manifest.files.items() if name not in records}
        faults += manifest_faults(folder, others)
        if faults:
            raise CheckpointError(folder, faults)
    return weight_version({name: record.xxh3 for name, record in records.items()})


def _stamps(checkpoint: PretrainedCheckpoint) -> dict[str, tuple[int, int]]:
    """Return what a write or a rename would change about each shard. Raise if its header has changed."""
    stamps = {}
    for shard in checkpoint.shards:
        path = checkpoint.folder / shard.name
        stat = path.stat()
        stamps[shard.name] = (stat.st_ino, stat.st_mtime_ns)
        try:
            is_same = read_shard(path) == shard
        except ValueError:
            is_same = False
        if not is_same:
            raise checkpoint.changed_error(shard.name)
    return stamps
