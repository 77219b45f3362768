"""Compares Triton kernels with their references: on a GPU in bf16, or in Triton's interpreter in fp32."""

import torch

from nibbleflow.kernels.suite import Kernels, gpu_kernels

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
TRITON = gpu_kernels()
REFERENCE = Kernels()


def normal(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE).to(dtype)


def to_reference(value):
    """Return a copy in fp32 on the CPU, for the reference."""
    if isinstance(value, tuple):
        return type(value)(*map(to_reference, value))
    if not torch.is_tensor(value):
        return value
    return value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)


def assert_close(actual, expected, gpu_tolerance=0.012):
    tolerance = gpu_tolerance if ON_GPU else 2e-5
    torch.testing.assert_close(
        to_reference(actual), expected, rtol=tolerance, atol=tolerance * float(expected.std())
    )
