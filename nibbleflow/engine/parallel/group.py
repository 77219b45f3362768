"""What the ranks compute together. With one rank, all of it is free."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from nibbleflow.engine.options import EngineOptions

PATIENCE = timedelta(hours=1)  # a rank may be compiling; a dead one is noticed by its socket


class TensorParallelGroup:
    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        announce: Callable[..., None] | None = None,
        in_order: bool = False,
    ) -> None:
        """`announce` tells the other ranks what rank 0 is about to compute."""
        self.rank = rank
        self.size = size
        self.announce = announce
        self._in_order = in_order

    @classmethod
    def join(
        cls, meeting: Path, rank: int, options: EngineOptions, announce: Callable[..., None] | None = None
    ) -> "TensorParallelGroup":
        """They meet through a file and talk over loopback. The file is not needed afterwards."""
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        own_card = options.device == "cuda" and not options.share_gpu
        distributed.init_process_group(
            "nccl" if own_card else "gloo",
            store=distributed.FileStore(str(meeting), options.tp_size),  # type: ignore[attr-defined]
            rank=rank,
            world_size=options.tp_size,
            timeout=PATIENCE,
            device_id=torch.device("cuda", 0) if own_card else None,
        )
        distributed.barrier()
        torch.set_num_threads(max(1, torch.get_num_threads() // options.tp_size))
        return cls(rank, options.tp_size, announce, options.deterministic)

    def leave(self) -> None:
        if self.size > 1:
            distributed.destroy_process_group()

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """May overwrite `tensor`."""
        if self.size > 2 and self._in_order:  # a ring adds each stretch of a tensor in another order
            first, *others = self.all_gather(tensor)
            return sum(others, first.float()).to(tensor.dtype)
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if self.size == 1:
            return [tensor]
        every = [torch.empty_like(tensor) for _ in range(self.size)]
        distributed.all_gather(every, tensor)
        return every

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrites `tensor` with rank 0's."""
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def all_reduce_min(self, number: int, device: Any) -> int:
        return min(map(int, self.all_gather(torch.tensor([number], device=device))))
