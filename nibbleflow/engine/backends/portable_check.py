"""Checks the portable GEMMs on the card at hand, since they have met only Hopper."""

import torch

from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.kernels.gemm.humming_gpu import repack
from nibbleflow.kernels.gemm.linear import TorchLinear
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.gemm.portable_gpu import PortableNvfp4Linear
from nibbleflow.kernels.routing_gpu import route

NUM_TOKENS = 40
MAX_RELATIVE_ERROR = 0.01  # bf16 outputs alone cause 0.002


def check_portable_gemm(has_experts: bool, device: torch.device) -> None:
    """Raise NibbleflowError unless a GEMM on random NVFP4 weights agrees with torch."""
    shape = Nvfp4Shape(4 if has_experts else 0, 320, 576)
    size = (shape.experts or 1, shape.rows)
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (*size, shape.columns // 2), generator=generator, dtype=torch.uint8)
    scales = torch.randint(90, 127, (*size, shape.columns // BLOCK), generator=generator, dtype=torch.uint8)
    scales = scales.view(torch.float8_e4m3fn)
    global_scale = torch.rand(size[0], generator=generator) + 1
    weight = dequantize(PackedNvfp4(codes, scales, global_scale)).to(device)
    inputs = torch.randn(NUM_TOKENS, shape.columns, generator=generator).to(device, torch.bfloat16)
    packed = repack(shape, codes.to(device), scales.to(device))
    no_parts = torch.ones(size[0], 1, device=device)
    linear = PortableNvfp4Linear(shape, Nvfp4Tensors(*packed, global_scale.to(device), no_parts))
    if has_experts:
        routing = route(inputs[:, : shape.experts].float().contiguous(), 2, True, always_group=True)
        actual = linear.forward_experts(inputs, routing)
        expected = TorchLinear(weight).forward_experts(inputs.float(), routing)
    else:
        actual = linear.forward(inputs)
        expected = inputs.float() @ weight[0].T
    error = float((actual - expected).norm() / expected.norm())
    if not error <= MAX_RELATIVE_ERROR:
        raise NibbleflowError(
            f"On {torch.cuda.get_device_name()}, Humming's NVFP4 GEMM is wrong by {error:.0%}. "
            "Use --engine reference."
        )
