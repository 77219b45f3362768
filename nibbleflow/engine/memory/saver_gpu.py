"""GPU memory that can be unmapped and mapped again, so that CUDA graphs keep valid addresses."""

import weakref
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from cuda.bindings import driver

from nibbleflow.errors import NibbleflowError
from nibbleflow.kernels.driver_gpu import bytes_at, checked, use_device
from nibbleflow.kernels.integers import round_up


class GpuRegion:
    """A `Region` on a GPU. The pages that hold a byte of `kept` are never released."""

    def __init__(self, num_bytes: int, device: torch.device, kept: Sequence[range]) -> None:
        use_device(device)
        self._device = device
        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._properties.location.id = device.index
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        page_bytes = checked(driver.cuMemGetAllocationGranularity(self._properties, minimum))
        size = round_up(num_bytes, page_bytes)
        self._address = int(checked(driver.cuMemAddressReserve(size, 0, 0, 0)))
        self._mapped: set[range] = set()
        weakref.finalize(self, _free, self._address, size, self._mapped).atexit = False
        spans = dict(_split(size, page_bytes, kept))
        self._releasable = [span for span, is_kept in spans.items() if not is_kept]
        for span in spans:
            self._map(span)
        self.memory = bytes_at(self._address, num_bytes, device)
        self._zero()

    def release(self) -> None:
        use_device(self._device)
        torch.cuda.synchronize(self._device)
        for span in self._mapped.intersection(self._releasable):
            checked(driver.cuMemUnmap(self._address + span.start, len(span)))
            self._mapped.remove(span)

    def resume(self) -> None:
        use_device(self._device)
        for span in self._releasable:
            self._map(span)
        self._zero()

    def _zero(self) -> None:
        self.memory.zero_()
        torch.cuda.synchronize(self._device)

    def _map(self, span: range) -> None:
        status, allocation = driver.cuMemCreate(len(span), self._properties, 0)
        if status != 0:
            needed = sum(len(each) for each in self._releasable)
            raise NibbleflowError(
                f"The GPU has no room for {needed / 1e9:.1f} GB ({status!r}). Free the trainer's memory."
            )
        try:
            checked(driver.cuMemMap(self._address + span.start, len(span), 0, allocation, 0))
        finally:
            checked(driver.cuMemRelease(allocation))  # the mapping alone now holds it
        self._mapped.add(span)
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self._device.index
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        checked(driver.cuMemSetAccess(self._address + span.start, len(span), [access], 1))


def _split(size: int, page_bytes: int, kept: Sequence[range]) -> Iterator[tuple[range, bool]]:
    """Divide a region into spans of whole pages, and say of each whether it is kept."""
    kept_pages = {
        page for span in kept for page in range(span.start // page_bytes, (span.stop - 1) // page_bytes + 1)
    }
    for is_kept, group in groupby(range(size // page_bytes), kept_pages.__contains__):
        pages = list(group)
        yield range(pages[0] * page_bytes, (pages[-1] + 1) * page_bytes), is_kept


def _free(address: int, size: int, mapped: set[range]) -> None:
    torch.cuda.synchronize()
    for span in mapped:
        driver.cuMemUnmap(address + span.start, len(span))
    driver.cuMemAddressFree(address, size)
