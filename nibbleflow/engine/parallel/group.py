"""The collectives of tensor parallelism."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from nibbleflow.engine.options import EngineOptions
from nibbleflow.models.sharding import Rank

COLLECTIVE_TIMEOUT = timedelta(hours=1)  # a rank may be compiling; a dead or frozen one is noticed sooner


class TensorParallelGroup:
    """One rank's handle on the process group. With a single rank, its collectives do nothing.

    Only rank 0 of several has `notify_followers`, which tells the others what it is about to compute.
    """

    def __init__(
        self,
        rank: int = 0,
        world_size: int = 1,
        notify_followers: Callable[..., None] | None = None,
        deterministic: bool = False,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.notify_followers = notify_followers
        self._deterministic = deterministic

    @classmethod
    def join(
        cls,
        rendezvous_file: Path,
        rank: int,
        options: EngineOptions,
        notify_followers: Callable[..., None] | None = None,
    ) -> "TensorParallelGroup":
        """Wait for all ranks, and connect to them over loopback. The file is not needed afterwards."""
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        has_own_gpu = options.device == "cuda" and not options.share_gpu
        distributed.init_process_group(
            "nccl" if has_own_gpu else "gloo",
            store=distributed.FileStore(str(rendezvous_file), options.tp_size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=options.tp_size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=torch.device("cuda", 0) if has_own_gpu else None,
        )
        distributed.barrier()
        torch.set_num_threads(max(1, torch.get_num_threads() // options.tp_size))
        return cls(rank, options.tp_size, notify_followers, options.deterministic)

    @property
    def place(self) -> Rank:
        """Which shard of a model this rank holds."""
        return Rank(self.rank, self.world_size)

    def destroy(self) -> None:
        if self.world_size > 1:
            distributed.destroy_process_group()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the sum over all ranks. This may overwrite `tensor`."""
        if self.world_size > 2 and self._deterministic:
            # A ring all-reduce adds each chunk of a tensor in a different order, so add in rank order.
            first, *others = self.all_gather(tensor)
            return sum(others, first.float()).to(tensor.dtype)
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Return every rank's tensor, in rank order."""
        if self.world_size == 1:
            return [tensor]
        gathered = [torch.empty_like(tensor) for _ in range(self.world_size)]
        distributed.all_gather(gathered, tensor)
        return gathered

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite `tensor` with rank 0's, and return it."""
        if self.world_size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def all_reduce_min(self, number: int, device: Any) -> int:
        """Return the smallest of the ranks' numbers."""
        gathered = self.all_gather(torch.tensor([number], device=device))
        return min(map(int, gathered))
