"""Chooses between the CPU and the GPU."""

from importlib.util import find_spec

import torch

from nibbleflow.engine.backends.toolchain import missing_compiler, require_no_unusable_gpu
from nibbleflow.errors import UnsupportedError
from nibbleflow.kernels.portability import MIN_CAPABILITY
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.caches import AttentionShape
from nibbleflow.options.common import Device

GPU_HEAD_DIMS = (64, 128, 256, 512)
GPU_LATENT_DIMS = (512, 64)


def choose_device(requested: Device) -> Device:
    """Return "cpu" or "cuda". A host with a GPU computes on the CPU only if that was requested."""
    if requested == "cpu":
        return "cpu"
    if torch.cuda.is_available():
        return "cuda"
    require_no_unusable_gpu()
    if requested == "cuda":
        raise UnsupportedError("Cannot run on the GPU: PyTorch sees no CUDA device. Use --device cpu.")
    return "cpu"


def gpu_unsupported_reason(model: Architecture | None = None) -> str | None:
    """Return why the built-in engine cannot run this model, or any, on the GPU. Return None if it can."""
    if not torch.cuda.is_available():
        return "PyTorch sees no CUDA device"
    if missing := [name for name in ("flashinfer", "humming", "triton", "cuda") if not find_spec(name)]:
        return f"{', '.join(missing)} missing; install nibbleflow with its `gpu` extra"
    if torch.cuda.get_device_capability() < MIN_CAPABILITY:
        return f"the kernels are for Ampere and later, and this is {torch.cuda.get_device_name()}"
    shapes = model.attention_shapes() if model else []
    return next(filter(None, map(_missing_kernel, shapes)), None) or missing_compiler()


def _missing_kernel(shape: AttentionShape) -> str | None:
    if shape.rope_dim and (dims := (shape.head_dim, shape.rope_dim)) != GPU_LATENT_DIMS:
        return f"the kernels need a kv_lora_rank and qk_rope_head_dim of {GPU_LATENT_DIMS}, not {dims}"
    if shape.head_dim not in GPU_HEAD_DIMS:
        return (
            f"the attention kernels need a head_dim in {GPU_HEAD_DIMS}, and this model's is {shape.head_dim}"
        )
    return None
