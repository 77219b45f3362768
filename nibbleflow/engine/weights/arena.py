"""The live weights, and the transaction that replaces them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import NamedTuple

import psutil
import torch
import xxhash

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.memory.saver import MemorySaver
from nibbleflow.engine.options import WEIGHTS
from nibbleflow.engine.stall import unless_stalled
from nibbleflow.engine.weights.fingerprint import Fingerprint
from nibbleflow.engine.weights.index import TensorIndex
from nibbleflow.engine.weights.layout import STRIPE_BYTES, Layout, WeightImage
from nibbleflow.engine.weights.pack import Packer
from nibbleflow.engine.weights.pinning import pin
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import patched_version

CHUNK_BYTES = 256 << 20  # swapped at a time, which is all the extra memory that a commit takes
CHECKSUM_CHUNK_BYTES = 16 << 20


class UndoFailedError(Exception):
    """The live weights are neither the old nor the new ones. The engine must not answer again."""


class StagedWeights(NamedTuple):
    """The record of weights that lie packed in the staging buffer, ready to be committed."""

    checkpoint: Checkpoint | None  # None for weights that a trainer pushed
    identity: str  # the weight version, which is a hash of the checkpoint's content
    stripe_sums: torch.Tensor  # int64 [stripes]: what the live buffer must sum to after the swap
    weight_hash: (
        str | None
    )  # of the files alone, which is `identity` if they are served whole and as they are


class Arena:
    """One flat buffer that holds all of a rank's weights, and a staging buffer for their successors.

    A reload replaces the contents in place, so captured CUDA graphs stay valid.
    """

    def __init__(self, layout: Layout, device: torch.device, stage_on_gpu: bool, memory: MemorySaver) -> None:
        # Held while launching kernels. Two threads that do so at once trade the GIL at every call.
        self.launch_lock = threading.Lock() if device.type == "cuda" else nullcontext()
        self.device = device
        self.has_weights = True  # false from a release of their memory until the next whole update
        self._memory = memory
        self._packer = Packer(layout, device, self.launch_lock)
        self.live = WeightImage(layout, memory.zeros(WEIGHTS, layout.size))
        self._staging = None
        if stage_on_gpu:
            self._staging = WeightImage(layout, memory.zeros(WEIGHTS, layout.size, is_scratch=True))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def load(self, checkpoint: Checkpoint) -> str:
        """Load the first checkpoint, and return its weight version.

        There are no old weights to protect, so this packs straight into the live buffer.
        """
        self.fingerprint = Fingerprint(checkpoint, self.live.layout)
        with self.side_stream():
            self._live_identity = self._identity_of(checkpoint, self._packer.pack(checkpoint, self.live))
            self._live_sums = self._stripe_sums(self.live)
        return self._live_identity

    def prepare(self, checkpoint: Checkpoint) -> StagedWeights:
        """Pack a checkpoint into the staging buffer. Another thread may serve the live weights meanwhile."""
        unless_stalled(checkpoint.folder, partial(self.fingerprint.require_match, checkpoint))
        staging = self.open_staging(checkpoint.partial)
        merge = None
        if checkpoint.adapter:
            from nibbleflow.engine.weights.adapter import AdapterMerge  # imports transformers

            merge = AdapterMerge(checkpoint.adapter, checkpoint.folder, self.index)
        with self.side_stream():
            weight_hash = self._packer.pack(checkpoint, staging, merge.apply if merge else None)
        identity = self._identity_of(checkpoint, weight_hash)
        if merge:
            return self.seal_staging(checkpoint, patched_version(identity, merge.version), merge.weight_hash)
        return self.seal_staging(checkpoint, identity, weight_hash)

    def open_staging(self, is_partial: bool) -> WeightImage:
        """Return the staging image. For a partial update, it begins as a copy of the live one."""
        self.require_memory()
        if is_partial and not self.has_weights:
            raise NibbleflowError("The weights were lost when their memory was released. Send all of them.")
        if self._staging is None:
            self._staging = WeightImage(self.live.layout, self._allocate_host_staging())
        if is_partial:
            with self.side_stream():
                self._staging.buffer.copy_(self.live.buffer)
        return self._staging

    def seal_staging(
        self, checkpoint: Checkpoint | None, identity: str, weight_hash: str | None
    ) -> StagedWeights:
        """Record what the staging image holds, now that all of it is written."""
        assert self._staging is not None
        with self.side_stream():
            return StagedWeights(checkpoint, identity, self._stripe_sums(self._staging), weight_hash)

    @cached_property
    def index(self) -> TensorIndex:
        return TensorIndex(self.live.layout)

    def require_memory(self) -> None:
        """Raise NibbleflowError while the weights' memory is released, since touching it would be fatal."""
        if WEIGHTS in self._memory.released:
            raise NibbleflowError("The weights' memory is released. Call /resume_memory_occupation first.")

    def release_memory(self, tags: list[str]) -> None:
        """Release this rank's memory under these tags. No step may run until it is resumed."""
        self._memory.release(tags)
        if WEIGHTS in tags and not self._memory.keeps_weights:
            self.has_weights = False
            self._live_sums = torch.zeros_like(self._live_sums)  # what a failed commit must then restore

    def resume_memory(self, tags: list[str]) -> None:
        self._memory.resume(tags)

    def commit(self, staged: StagedWeights, canary: Callable[[], None]) -> None:
        """Swap the staged weights with the live ones, then run `canary` on them. Call only between steps.

        If anything raises, the old weights are put back and verified.
        """
        assert self._staging is not None
        live_chunks = self.live.buffer.split(CHUNK_BYTES)
        staging_chunks = self._staging.buffer.split(CHUNK_BYTES)
        scratch = torch.empty_like(live_chunks[0])
        backups: list[torch.Tensor] = []  # where each overwritten chunk's old bytes are now
        try:
            for live_chunk, staging_chunk in zip(live_chunks, staging_chunks, strict=True):
                scratch_chunk = scratch[: len(live_chunk)]
                self._copy(scratch_chunk, live_chunk)
                backups.append(scratch_chunk)
                self._copy(live_chunk, staging_chunk)
                self._copy(staging_chunk, scratch_chunk)
                backups[-1] = staging_chunk
            if not torch.equal(self._stripe_sums(self.live), staged.stripe_sums):
                raise NibbleflowError("The live weights differ from the staged ones after the swap.")
            canary()
        except Exception:
            self._undo(list(zip(live_chunks, backups, strict=False)))
            raise
        self._live_sums = staged.stripe_sums
        self._live_identity = staged.identity
        self.has_weights = True
        if staged.checkpoint and not staged.checkpoint.partial:  # later partial updates use its tensor names
            self.fingerprint.description = staged.checkpoint.description

    def release_staging(self) -> None:
        """Free the staging buffer on a CPU, where keeping a second copy of the model gains nothing."""
        if self.device.type == "cpu":
            self._staging = None

    def checksum(self) -> str:
        """Hash the live bytes as they are now. Another thread may call this, but not during a commit."""
        self.require_memory()
        digest = xxhash.xxh3_128()
        host = torch.empty(CHECKSUM_CHUNK_BYTES, dtype=torch.uint8, pin_memory=self.live.buffer.is_cuda)
        with self.side_stream():
            for chunk in self.live.buffer.split(CHECKSUM_CHUNK_BYTES):
                digest.update(host[: len(chunk)].copy_(chunk).numpy())  # type: ignore[arg-type]
        return digest.hexdigest()

    def _identity_of(self, checkpoint: Checkpoint, weight_hash: str) -> str:
        """Name the weights that result from loading files with this hash."""
        if checkpoint.partial:
            return patched_version(self._live_identity, weight_hash)
        served = self.live.layout.description.quantization
        if served and not checkpoint.description.quantization:  # they must not pass for the 16-bit model
            return patched_version(weight_hash, " ".join([served.algorithm, *served.excludes]))
        return weight_hash

    def _undo(self, chunks: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Restore each live chunk from its backup. Raise UndoFailedError unless the old weights result."""
        try:
            for live_chunk, backup in chunks:
                self._copy(live_chunk, backup)
            is_restored = torch.equal(self._stripe_sums(self.live), self._live_sums)
        except Exception as error:
            raise UndoFailedError(f"A failed reload could not be undone: {error}") from error
        if not is_restored:
            raise UndoFailedError(
                "A failed reload could not be undone: the old weights did not come back whole."
            )

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def _stripe_sums(self, image: WeightImage) -> torch.Tensor:
        """Sum each stripe as int64 words, on the device. The sums are a cheap check that a copy is whole."""
        chunks = (chunk.to(self.device, non_blocking=True) for chunk in image.buffer.split(CHUNK_BYTES))
        return torch.cat([chunk.view(torch.int64).view(-1, STRIPE_BYTES // 8).sum(dim=1) for chunk in chunks])

    def _allocate_host_staging(self) -> torch.Tensor:
        size = self.live.layout.size
        free = psutil.virtual_memory().available
        if size > free:  # the system would otherwise end this process, and the old weights with it
            raise NibbleflowError(
                f"Staging takes {size / 1e9:.1f} GB of host memory; {free / 1e9:.1f} GB is free."
            )
        buffer = torch.zeros(size, dtype=torch.uint8)
        if self.device.type == "cuda":
            pin(buffer, self)
        return buffer

    @contextmanager
    def side_stream(self) -> Iterator[None]:
        """Run the block on the arena's own CUDA stream, beside serving, and wait for it at the end."""
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()
