"""Chooses between the CPU and the GPU."""

import logging
from importlib.util import find_spec

import torch

from nibbleflow.errors import UnsupportedError
from nibbleflow.models.architecture import Architecture
from nibbleflow.options.common import Device

log = logging.getLogger(__name__)

GPU_HEAD_DIMS = (64, 128, 256)


def choose_device(requested: Device, model: Architecture) -> Device:
    """Return "cpu" or "cuda". Raise UnsupportedError if "cuda" was requested and cannot run the model."""
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return "cpu"
    obstacle = gpu_unsupported_reason(model.head_dim)
    if not obstacle:
        return "cuda"
    if requested == "cuda":
        raise UnsupportedError(f"Cannot run on the GPU: {obstacle}. Use --device cpu.")
    log.warning("Running on the CPU although there is a GPU: %s.", obstacle)
    return "cpu"


def device_name_for(requested: Device) -> str:
    """Return "cpu" or the GPU's name: what an engine started now would run on, if the model suits it."""
    if requested == "cpu" or gpu_unsupported_reason(GPU_HEAD_DIMS[0]):
        return "cpu"
    return torch.cuda.get_device_name()


def gpu_unsupported_reason(head_dim: int) -> str | None:
    """Return why the GPU cannot run a model with this head size, or None if it can."""
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if missing := [name for name in ("flashinfer", "humming", "triton") if not find_spec(name)]:
        return f"{', '.join(missing)} missing; install nibbleflow with its `gpu` extra"
    if torch.cuda.get_device_capability() != (9, 0):
        return f"the kernels are for Hopper, and this is {torch.cuda.get_device_name()}"
    if head_dim not in GPU_HEAD_DIMS:
        return f"the attention kernels need a head_dim in {GPU_HEAD_DIMS}, and this model's is {head_dim}"
    return None
