"""Gives an engine's large buffers back to the system and takes them again, at the same addresses."""

import mmap
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import psutil
import torch

from nibbleflow.engine.options import WEIGHTS, EngineOptions
from nibbleflow.errors import NibbleflowError


class Region(Protocol):
    """Addresses that stay reserved while the memory behind them comes and goes."""

    memory: torch.Tensor  # uint8

    def release(self) -> None:
        """Give the memory back. Doing so twice is harmless."""

    def resume(self) -> None:
        """Take memory again, and fill it with zeros."""


class _HostRegion:
    def __init__(self, num_bytes: int) -> None:
        self._mapping = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
        self.memory = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def resume(self) -> None:
        """Do nothing, since the system supplies zeros as pages are touched."""


class _Allocation(NamedTuple):
    tag: str
    region: Region
    needs_backup: bool


class MemorySaver:
    """One rank's allocator of weights and KV cache. Without --enable-memory-saver, it only allocates."""

    def __init__(self, device: torch.device, options: EngineOptions) -> None:
        self.released: set[str] = set()
        self.keeps_weights = options.enable_weights_cpu_backup
        self._device = device
        self._is_enabled = options.enable_memory_saver
        self._allocations: list[_Allocation] = []
        self._backups: dict[_Allocation, torch.Tensor] = {}

    def zeros(
        self, tag: str, num_bytes: int, kept: Sequence[range] = (), is_scratch: bool = False
    ) -> torch.Tensor:
        """Allocate zeroed bytes. Those in `kept` stay usable while the rest are released."""
        region: Region
        if not self._is_enabled and self._device.type == "cuda":
            return torch.zeros(num_bytes, dtype=torch.uint8, device=self._device)
        if not self._is_enabled:
            return torch.from_numpy(np.zeros(num_bytes, np.uint8))  # takes memory only as it is used
        if self._device.type == "cuda":
            from nibbleflow.engine.memory.saver_gpu import GpuRegion

            region = GpuRegion(num_bytes, self._device, kept)
        else:
            region = _HostRegion(num_bytes)
        needs_backup = tag == WEIGHTS and self.keeps_weights and not is_scratch
        self._allocations.append(_Allocation(tag, region, needs_backup))
        return region.memory

    def release(self, tags: Collection[str]) -> None:
        """Release the memory under these tags. No kernel may be running."""
        allocations = [each for each in self._allocations if each.tag in set(tags) - self.released]
        for allocation in allocations:
            if allocation.needs_backup:
                self._backups[allocation] = _host_copy(allocation.region.memory)
        self.released.update(tags)
        for allocation in allocations:
            allocation.region.release()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def resume(self, tags: Collection[str]) -> None:
        """Take the memory under these tags again. If there is too little, all of it stays released."""
        allocations = [each for each in self._allocations if each.tag in self.released.intersection(tags)]
        try:
            for allocation in allocations:
                allocation.region.resume()
        except Exception:
            for allocation in allocations:
                allocation.region.release()
            raise
        for allocation in allocations:
            if allocation.needs_backup:
                allocation.region.memory.copy_(self._backups.pop(allocation))
        self.released.difference_update(tags)


def _host_copy(memory: torch.Tensor) -> torch.Tensor:
    free = psutil.virtual_memory().available
    if memory.nbytes > free:
        raise NibbleflowError(
            f"A backup of the weights takes {memory.nbytes / 1e9:.1f} GB; {free / 1e9:.1f} GB is free."
        )
    return memory.to("cpu", copy=True)
