"""The live weights, and the transaction that replaces them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import psutil
import torch
import xxhash

from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.engine.weights.fingerprint import Fingerprint
from nibbleflow.engine.weights.layout import STRIPE, Layout, WeightImage
from nibbleflow.engine.weights.pack import Packer
from nibbleflow.engine.weights.pinning import pin
from nibbleflow.errors import NibbleflowError
from nibbleflow.files.hashing import patched_version

CHUNK_BYTES = 256 << 20
CHECKSUM_BYTES = 16 << 20


class UndoFailedError(Exception):
    """The live weights are neither the old nor the new ones. The engine must not answer again."""


class StagedWeights(NamedTuple):
    checkpoint: Checkpoint
    identity: str
    sums: torch.Tensor


class Arena:
    def __init__(self, layout: Layout, device: torch.device, stage_on_gpu: bool) -> None:
        # Held while launching kernels. Two threads that do so at once trade the GIL at every call.
        self.turn = threading.Lock() if device.type == "cuda" else nullcontext()
        self._device, self._packer = device, Packer(layout, device, self.turn)
        self.live = WeightImage(layout, torch.zeros(layout.size, dtype=torch.uint8, device=device))
        self._staging = WeightImage(layout, torch.zeros_like(self.live.buffer)) if stage_on_gpu else None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    def load(self, checkpoint: Checkpoint) -> str:
        """The first load: there are no old weights to protect, so it packs straight into the arena."""
        self.fingerprint = Fingerprint(checkpoint, self.live.layout.rounds_inputs)
        with self._beside_serving():
            self._identity = self._packer.pack(checkpoint, self.live)
            self._sums = self._stripe_sums(self.live)
        return self._identity

    def prepare(self, checkpoint: Checkpoint) -> StagedWeights:
        """Safe to call from another thread while the live weights serve."""
        self.fingerprint.require_match(checkpoint)
        if self._staging is None:
            self._staging = WeightImage(self.live.layout, self._host_buffer())
        with self._beside_serving():
            if checkpoint.partial:
                self._staging.buffer.copy_(self.live.buffer)
            identity = self._packer.pack(checkpoint, self._staging)
            if checkpoint.partial:
                identity = patched_version(self._identity, identity)
            return StagedWeights(checkpoint, identity, self._stripe_sums(self._staging))

    def commit(self, staged: StagedWeights, canary: Callable[[], None]) -> None:
        """Between steps only. If anything raises, the old weights are live again, checked."""
        assert self._staging is not None
        live, staging = (image.buffer.split(CHUNK_BYTES) for image in (self.live, self._staging))
        spare = torch.empty_like(live[0])
        old: list[torch.Tensor] = []  # where each overwritten chunk's old bytes are now
        try:
            for current, new in zip(live, staging, strict=True):
                kept = spare[: len(current)]
                self._copy(kept, current)
                old.append(kept)
                self._copy(current, new)
                self._copy(new, kept)
                old[-1] = new
            if not torch.equal(self._stripe_sums(self.live), staged.sums):
                raise NibbleflowError("The live weights differ from the staged ones after the swap.")
            canary()
        except Exception:
            self._undo(list(zip(live, old, strict=False)))
            raise
        self._sums = staged.sums
        self._identity = staged.identity
        if not staged.checkpoint.partial:  # later partial updates are spelled as this checkpoint is
            self.fingerprint.description = staged.checkpoint.description

    def release_staging(self) -> None:
        """On a CPU there is nothing to gain from keeping a second copy of the model."""
        if self._device.type == "cpu":
            self._staging = None

    def checksum(self) -> str:
        """Of the live bytes as they are now. Safe to call from another thread, but not during a commit."""
        digest = xxhash.xxh3_128()
        host = torch.empty(CHECKSUM_BYTES, dtype=torch.uint8, pin_memory=self.live.buffer.is_cuda)
        with self._beside_serving():
            for chunk in self.live.buffer.split(CHECKSUM_BYTES):
                digest.update(host[: len(chunk)].copy_(chunk).numpy())  # type: ignore[arg-type]
        return digest.hexdigest()

    def _undo(self, chunks: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        try:
            for current, old in chunks:
                self._copy(current, old)
            restored = torch.equal(self._stripe_sums(self.live), self._sums)
        except Exception as error:
            raise UndoFailedError(f"A failed reload could not be undone: {error}") from error
        if not restored:
            raise UndoFailedError(
                "A failed reload could not be undone: the old weights did not come back whole."
            )

    def _copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def _stripe_sums(self, image: WeightImage) -> torch.Tensor:
        chunks = (chunk.to(self._device, non_blocking=True) for chunk in image.buffer.split(CHUNK_BYTES))
        return torch.cat([chunk.view(torch.int64).view(-1, STRIPE // 8).sum(dim=1) for chunk in chunks])

    def _host_buffer(self) -> torch.Tensor:
        size = self.live.layout.size
        free = psutil.virtual_memory().available
        if size > free:  # the system would otherwise end this process, and the old weights with it
            raise NibbleflowError(
                f"Staging takes {size / 1e9:.1f} GB of host memory; {free / 1e9:.1f} GB is free."
            )
        buffer = torch.zeros(size, dtype=torch.uint8)
        if self._device.type == "cuda":
            pin(buffer, self)
        return buffer

    @contextmanager
    def _beside_serving(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        with torch.cuda.stream(self._stream):
            try:
                yield
            finally:
                self._stream.synchronize()
