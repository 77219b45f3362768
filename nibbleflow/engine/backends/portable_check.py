"""Checks the portable GEMMs on the card at hand, which they may never have met."""

import torch

from nibbleflow.errors import NibbleflowError
from nibbleflow.formats.nvfp4 import PackedNvfp4, dequantize
from nibbleflow.kernels.gemm.humming_gpu import repack
from nibbleflow.kernels.gemm.linear import Linear, TorchLinear
from nibbleflow.kernels.gemm.nvfp4_layout import BLOCK, Nvfp4Shape, Nvfp4Tensors
from nibbleflow.kernels.gemm.portable_gpu import PortableNvfp4Linear, compile_portable_gemms
from nibbleflow.kernels.routing import Routing
from nibbleflow.kernels.routing_gpu import group_by_expert

NUM_TOKENS = 40
USED_EXPERTS = 2  # to which every token goes; the others are never read
MAX_RELATIVE_ERROR = 0.01  # bf16 outputs alone cause 0.002


def compile_and_check(shape: Nvfp4Shape, deterministic: bool, device: torch.device) -> None:
    """Compile a matrix's kernels, and raise NibbleflowError unless each agrees with torch on random weights.

    With `deterministic`, they must also agree with each other bit for bit.
    """
    generator = torch.Generator(device).manual_seed(0)
    tensors, weight = _random_weights(shape, generator)
    inputs = torch.randn(NUM_TOKENS, shape.columns, generator=generator, device=device).bfloat16()
    reference = TorchLinear(weight if shape.experts else weight[0])
    expected = _run(reference, shape, inputs.float(), len(weight))
    outputs = [
        _run(PortableNvfp4Linear(shape, tensors, [kernel]), shape, inputs, len(weight))
        for kernel in compile_portable_gemms(shape)
    ]
    subject = f"On {torch.cuda.get_device_name()}, Humming's GEMM of {shape.rows} x {shape.columns} weights"
    error = float(torch.stack([(output - expected).norm() for output in outputs]).max() / expected.norm())
    if not error <= MAX_RELATIVE_ERROR:
        raise NibbleflowError(f"{subject} is wrong by {error:.0%}. Use --engine reference.")
    if deterministic and not all(torch.equal(output, outputs[0]) for output in outputs):
        raise NibbleflowError(
            f"{subject} rounds differently as the batch grows. Leave out --enable-deterministic-inference."
        )


def _random_weights(shape: Nvfp4Shape, generator: torch.Generator) -> tuple[Nvfp4Tensors, torch.Tensor]:
    """Return a matrix in the kernels' layout, and the values of its first experts."""
    device = generator.device
    used = shape._replace(experts=min(shape.experts, USED_EXPERTS))
    count = used.experts or 1

    def random_bytes(low: int, high: int, columns: int) -> torch.Tensor:
        size = (count, shape.rows, columns)
        return torch.randint(low, high, size, generator=generator, dtype=torch.uint8, device=device)

    codes = random_bytes(0, 256, shape.columns // 2)
    scales = random_bytes(90, 127, shape.columns // BLOCK).view(torch.float8_e4m3fn)
    global_scale = torch.rand(shape.experts or 1, generator=generator, device=device) + 1
    used_codes, used_scales = repack(used, codes, scales)
    all_codes = used_codes.new_empty(shape.codes)
    all_scales = used_scales.new_empty(shape.scales)
    all_codes[:count] = used_codes
    all_scales[:count] = used_scales
    tensors = Nvfp4Tensors(all_codes, all_scales, global_scale, torch.ones_like(global_scale)[:, None])
    return tensors, dequantize(PackedNvfp4(codes, scales, global_scale[:count]))


def _run(linear: Linear, shape: Nvfp4Shape, inputs: torch.Tensor, top_k: int) -> torch.Tensor:
    """Run a GEMM. That of experts is given a row for each token, and then one for each pair."""
    if not shape.experts:
        return linear.forward(inputs)
    experts = torch.arange(top_k, dtype=torch.int32, device=inputs.device).repeat(len(inputs), 1)
    routing = Routing(experts, experts.float(), group_by_expert(experts, shape.experts))
    by_pair = inputs.repeat(top_k, 1)
    return torch.cat([linear.forward_experts(inputs, routing), linear.forward_experts(by_pair, routing)])
