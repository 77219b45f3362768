"""The quantized formats, written from their definitions."""

import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in a word, from its lowest nibble up


def decode_nvfp4(codes, block_scales, global_scale):
    """Dequantize NVFP4 from the format's definition, sharing no code with nibbleflow."""
    nibbles = torch.stack([codes & 15, codes >> 4], dim=-1).flatten(-2).to(torch.int8)
    exponent = nibbles >> 1 & 3
    mantissa = nibbles & 1
    magnitude = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    return (
        magnitude * (1 - 2 * (nibbles >> 3)) * block_scales.float().repeat_interleave(16, -1) * global_scale
    )


def encode_awq(weight, group):
    """Round to nearest. A real quantizer's search for scales changes nothing in the format."""

    def packed(values):
        return (values.long().unflatten(1, (-1, 8))[:, :, AWQ_ORDER] << torch.arange(0, 32, 4)).sum(2).int()

    groups = weight.float().T.unflatten(0, (-1, group))
    scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
    zeros = (-groups.amin(1) / scales).round().clamp(0, 15)
    codes = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15).flatten(0, 1)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.contiguous()}


def decode_awq(qweight, qzeros, scales):
    """Dequantize AWQ to a weight [rows, columns]."""

    def unpacked(words):
        out = torch.empty(len(words), 8 * words.shape[1])
        for nibble, output in enumerate(AWQ_ORDER):
            out[:, output::8] = words >> 4 * nibble & 15
        return out

    group = torch.arange(len(qweight)) // (len(qweight) // len(scales))
    return ((unpacked(qweight) - unpacked(qzeros)[group]) * scales[group].float()).T


def pop_quantized(tensors):
    """Remove each quantized module's tensors, and yield its name and dequantized weight."""
    for module, _, suffix in [name.rpartition(".") for name in tensors]:

        def pop(*suffixes, module=module):
            return [tensors.pop(f"{module}.{suffix}", None) for suffix in suffixes]

        if suffix == "qweight":
            yield module, decode_awq(*pop("qweight", "qzeros", "scales"))
        elif suffix == "weight_scale_2":
            yield module, decode_nvfp4(*pop("weight", "weight_scale", "weight_scale_2", "input_scale")[:3])
        elif (
            suffix == "weight"
            and getattr(tensors.get(f"{module}.weight"), "dtype", None) == torch.float8_e4m3fn
        ):
            codes, scale, _ = pop("weight", "weight_scale", "input_scale")
            yield module, codes.float() * scale.float().reshape(-1, 1)
        elif suffix == "weight_packed":
            codes, scales, divisor, _ = pop(
                suffix, "weight_scale", "weight_global_scale", "input_global_scale"
            )
            yield module, decode_nvfp4(codes, scales, 1) / divisor
