"""Sources in FP8 and MXFP4, written from those formats' definitions."""

import math
import shutil

import torch

from tests.support.models import editing_json, editing_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def as_fp8(folder, target, block=(128, 128)):
    """Stores each projection as DeepSeek does or, with no block, with one scale.

    `folder` gets the same values.
    """
    with editing_tensors(shutil.copytree(folder, target)) as stored, editing_tensors(folder) as plain:
        for name in [name for name in stored if "_proj" in name and name.endswith(".weight")]:
            weight = stored[name].float()
            rows, columns = block or weight.shape
            scales = torch.empty(math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns))
            stored[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn)
            plain[name] = torch.empty_like(weight)
            for row, column in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
                tile = slice(row * rows, (row + 1) * rows), slice(column * columns, (column + 1) * columns)
                scales[row, column] = weight[tile].abs().max() / 448 * (1 + (row + column) % 3)
                stored[name][tile] = (weight[tile] / scales[row, column]).to(torch.float8_e4m3fn)
                plain[name][tile] = stored[name][tile].float() * scales[row, column]
            stored[f"{name}_scale_inv" if block else f"{name}_scale"] = scales if block else scales[0, 0]
    with editing_json(target / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": block,
        }
    return target


def as_mxfp4(folder, target):
    """Stores gpt-oss's experts as OpenAI does.

    `folder` gets the same values, by transformers' own decoder.
    """
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    with editing_tensors(shutil.copytree(folder, target)) as stored, editing_tensors(folder) as plain:
        for name in [name for name, tensor in stored.items() if tensor.ndim == 3]:
            blocks = stored.pop(name).float().mT.unflatten(2, (-1, 32))
            exponents = (blocks.abs().amax(3) / 6).log2().ceil()
            codes = ((blocks / exponents.exp2()[..., None])[..., None] - E2M1).abs().argmin(4).to(torch.uint8)
            stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
            stored[f"{name}_scales"] = (exponents + 127).to(torch.uint8).contiguous()
            plain[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]).cpu()
    with editing_json(target / "config.json") as config:
        config["quantization_config"] = {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn"],
        }
    return target
