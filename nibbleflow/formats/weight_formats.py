"""The format of one weight: which stored tensors hold it, and how they become numbers again.

A checkpoint may mix formats by module. Each format here recognizes its own tensors from the shards' headers.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch

from nibbleflow.errors import Fault
from nibbleflow.formats.awq import AwqTensors, dequantize_awq
from nibbleflow.formats.nvfp4 import PackedNvfp4, decode_e2m1, dequantize
from nibbleflow.formats.quantization import (
    AWQ,
    AWQ_WORD,
    BLOCK,
    COMPRESSED_TENSORS,
    FLOATS,
    FP8,
    INPUT_SCALE,
    MODELOPT,
    MXFP4,
    NVFP4,
    TENSOR_NAMES,
    TensorNames,
)

MXFP4_BLOCK = 32
E8M0_BIAS = 127
FP8_SCALE_SUFFIXES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale")  # all multiply, despite "inv"

Parts = Mapping[str, torch.Tensor]  # a weight's stored tensors, by their role


class Header(Protocol):
    """What a shard's header says about one tensor."""

    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


@dataclass
class StoredWeight:
    """One weight as a 16-bit checkpoint would name and shape it, and the tensors that really hold it."""

    name: str
    shape: tuple[int, ...]
    format: "WeightFormat"
    parts: dict[str, str]  # from a role to a stored tensor's name
    faults: list[Fault] = field(default_factory=list)

    @property
    def module(self) -> str:
        """The module that a configuration names it by. For stacked experts that is all of them."""
        return self.name.rpartition(".")[0]

    def require(
        self, headers: Mapping[str, Header], role: str, dtypes: tuple[str, ...], shape: tuple[int, ...]
    ) -> None:
        """Note a fault unless the part is stored with such a type and shape. A scalar may have any rank."""
        name = self.parts[role]
        header = headers.get(name)
        if header is None:
            self.faults.append(Fault(name, "missing"))
        elif header.dtype not in dtypes:
            self.faults.append(Fault(name, f"type {header.dtype}, expected {' or '.join(dtypes)}"))
        elif header.shape != shape and not (shape == () and math.prod(header.shape) == 1):
            self.faults.append(Fault(name, f"shape {list(header.shape)}, expected {list(shape)}"))


class WeightFormat(Protocol):
    """A way to store a weight."""

    @property
    def kind(self) -> str | None:
        """What a configuration declares it as, or None for plain numbers."""

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight | None:
        """Describe the weight whose codes the tensor `name` holds, if it is in this format."""

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Return the weight's values: in float32, or as they are stored if they are plain."""


def companion_name(weight: str, suffix: str) -> str:
    """Name a scale of a weight: `q_proj.weight_scale`, but `experts.down_proj_weight_scale` for a stack."""
    module, _, last = weight.rpartition(".")
    return f"{module}.{suffix}" if last == "weight" else f"{weight}_{suffix}"


class PlainFormat:
    """Numbers that need no scale."""

    kind = None

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight:
        """Describe any tensor as a weight of its own."""
        return StoredWeight(name, headers[name].shape, self, {"values": name})

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Return the stored tensor."""
        return parts["values"]


@dataclass(frozen=True)
class Nvfp4Format:
    """NVFP4 in one dialect. ModelOpt stores gpt-oss's and Llama 4's experts as [experts, inputs, outputs]."""

    names: TensorNames
    kind = NVFP4

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight | None:
        """Recognize bytes of codes by their name, or by the global scale beside them if they are a stack."""
        header = headers[name]
        module, _, suffix = name.rpartition(".")
        if header.dtype != "U8":
            return None
        if len(header.shape) == 2 and suffix == self.names.codes:
            rows, code_bytes = header.shape
            weight_name = f"{module}.weight"
            shape: tuple[int, ...] = (rows, 2 * code_bytes)
            scales_shape: tuple[int, ...] = (rows, 2 * code_bytes // BLOCK)
        elif len(header.shape) == 3 and f"{name}_{self.names.global_scale}" in headers:
            experts, code_bytes, rows = header.shape
            weight_name = name
            shape = (experts, 2 * code_bytes, rows)
            scales_shape = (experts, 2 * code_bytes // BLOCK, rows)
        else:
            return None
        parts = {
            "codes": name,
            "block_scales": companion_name(weight_name, self.names.block_scales),
            "global_scale": companion_name(weight_name, self.names.global_scale),
        }
        weight = StoredWeight(weight_name, shape, self, parts)
        weight.require(headers, "block_scales", ("F8_E4M3",), scales_shape)
        weight.require(headers, "global_scale", ("F32",), ())
        if 2 * code_bytes % BLOCK:
            weight.faults.append(Fault(name, f"its width {2 * code_bytes} is not a multiple of {BLOCK}"))
        input_scale = companion_name(weight_name, self.names.input_scale)
        if input_scale in headers:
            parts["input_scale"] = input_scale
            weight.require(headers, "input_scale", FLOATS, ())
        return weight

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Multiply each code by its block's scale and the global one."""
        codes = parts["codes"]
        global_scale = self.scale(parts["global_scale"])
        if codes.ndim == 2:
            return dequantize(PackedNvfp4(codes, parts["block_scales"], global_scale))
        return dequantize(PackedNvfp4(codes.mT.contiguous(), parts["block_scales"].mT, global_scale)).mT

    def scale(self, stored: torch.Tensor) -> torch.Tensor:
        """Read a global scale of weights or inputs, which one dialect stores as its reciprocal."""
        scale = stored.float().reshape(())
        return scale.reciprocal() if self.names.reciprocal else scale


@dataclass(frozen=True)
class Fp8Format:
    """E4M3 values with one scale for the tensor, for each row, or for each block."""

    block: tuple[int, int] | None  # as the configuration declares it; the last ones may be cut short
    kind = FP8

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight | None:
        """Recognize an FP8 matrix or stack that is not itself a scale."""
        header = headers[name]
        if header.dtype != "F8_E4M3" or len(header.shape) < 2 or name.endswith("_scale"):
            return None
        candidates = [companion_name(name, suffix) for suffix in FP8_SCALE_SUFFIXES]
        scales = next((candidate for candidate in candidates if candidate in headers), candidates[0])
        weight = StoredWeight(name, header.shape, self, {"codes": name, "scales": scales})
        if scales not in headers:
            weight.faults.append(Fault(scales, "missing"))
        elif headers[scales].dtype not in (*FLOATS, "F8_E8M0"):
            weight.faults.append(Fault(scales, f"type {headers[scales].dtype}, expected a float"))
        elif not self._block_size(header.shape, headers[scales].shape):
            problem = f"shape {list(headers[scales].shape)} does not tile a weight of {list(header.shape)}"
            weight.faults.append(Fault(scales, problem))
        input_scale = companion_name(name, INPUT_SCALE)
        if input_scale in headers and math.prod(headers[input_scale].shape) == 1:
            weight.parts[INPUT_SCALE] = input_scale
        return weight

    def scale(self, stored: torch.Tensor) -> torch.Tensor:
        """Read the scale of the inputs."""
        return stored.float().reshape(())

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Multiply each value by the scale of its block."""
        codes = parts["codes"]
        rows, columns = codes.shape[-2:]
        block = self._block_size(tuple(codes.shape), tuple(parts["scales"].shape))
        assert block is not None
        scales = (
            parts["scales"].float().reshape(-1, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
        )
        for dim, size, extent in ((1, block[0], rows), (2, block[1], columns)):
            if scales.shape[dim] > 1:
                scales = scales.repeat_interleave(size, dim).narrow(dim, 0, extent)
        return codes.float().mul_(scales if codes.ndim == 3 else scales[0])

    def _block_size(self, shape: tuple[int, ...], scales_shape: tuple[int, ...]) -> tuple[int, int] | None:
        """Find the rows and columns that share a scale, or None if the scales' shape fits no layout."""
        *stack, rows, columns = shape
        if math.prod(scales_shape) == 1 or (stack and scales_shape == tuple(stack)):
            return rows, columns
        for block in filter(None, (self.block, (1, columns), (rows, columns))):
            if scales_shape == (*stack, math.ceil(rows / block[0]), math.ceil(columns / block[1])):
                return block
        return (1, columns) if scales_shape == (*stack, rows) else None


class Mxfp4Format:
    """gpt-oss's experts: E2M1 codes [experts, outputs, blocks, 16], and a power of two for each block."""

    kind = MXFP4

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight | None:
        """Recognize a stack of code blocks by its name and shape."""
        header = headers[name]
        if not (
            name.endswith("_blocks") and header.dtype == "U8" and header.shape[3:] == (MXFP4_BLOCK // 2,)
        ):
            return None
        experts, rows, blocks, _ = header.shape
        weight_name = name.removesuffix("_blocks")
        parts = {"codes": name, "scales": f"{weight_name}_scales"}
        weight = StoredWeight(weight_name, (experts, blocks * MXFP4_BLOCK, rows), self, parts)
        weight.require(headers, "scales", ("U8",), (experts, rows, blocks))
        return weight

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Return [experts, inputs, outputs], as transformers holds them."""
        scales = torch.exp2(parts["scales"].float() - E8M0_BIAS)
        return decode_e2m1(parts["codes"]).mul_(scales[..., None]).flatten(2).mT


class AwqFormat:
    """4-bit integers with a zero point and a scale for each group of inputs."""

    kind = AWQ

    def recognize(self, name: str, headers: Mapping[str, Header]) -> StoredWeight | None:
        """Recognize words of codes by their name."""
        header = headers[name]
        module, _, suffix = name.rpartition(".")
        if suffix != "qweight" or header.dtype != "I32" or len(header.shape) != 2:
            return None
        columns, words = header.shape
        parts = {"codes": name, "zeros": f"{module}.qzeros", "scales": f"{module}.scales"}
        weight = StoredWeight(f"{module}.weight", (words * AWQ_WORD, columns), self, parts)
        stored_scales = headers.get(parts["scales"])
        groups = stored_scales.shape[0] if stored_scales and stored_scales.shape else 1
        groups = groups if groups and columns % groups == 0 else 1
        weight.require(headers, "zeros", ("I32",), (groups, words))
        weight.require(headers, "scales", FLOATS, (groups, words * AWQ_WORD))
        return weight

    def dequantize(self, parts: Parts) -> torch.Tensor:
        """Subtract each group's zero point, and multiply by its scale."""
        return dequantize_awq(AwqTensors(parts["codes"], parts["zeros"], parts["scales"]))


def find_weights(headers: Mapping[str, Header], fp8_block: tuple[int, int] | None) -> dict[str, StoredWeight]:
    """Group a checkpoint's tensors into weights, by their names. Each tensor belongs to exactly one."""
    formats: list[WeightFormat] = [
        Nvfp4Format(TENSOR_NAMES[MODELOPT]),
        Nvfp4Format(TENSOR_NAMES[COMPRESSED_TENSORS]),
        Fp8Format(fp8_block),
        Mxfp4Format(),
        AwqFormat(),
    ]
    weights: dict[str, StoredWeight] = {}
    for name in headers:
        recognized = (weight_format.recognize(name, headers) for weight_format in formats)
        if weight := next(filter(None, recognized), None):
            weights[weight.name] = weight
    claimed = {name for weight in weights.values() for name in weight.parts.values()}
    for name in headers:
        if name in claimed:
            continue
        if name in weights:
            weights[name].faults.append(Fault(name, f"stored both plain and as {weights[name].format.kind}"))
        else:
            weights[name] = PlainFormat().recognize(name, headers)
    return weights
