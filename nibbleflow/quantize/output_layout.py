"""Lists every tensor of the output before the first is made, and copies those that are not quantized."""

from dataclasses import dataclass

import torch

from nibbleflow.checkpoint.pretrained.folder import DISPOSABLE, PretrainedCheckpoint, tied_parameters
from nibbleflow.checkpoint.pretrained.loading import load_weight
from nibbleflow.checkpoint.tensors import as_bytes, read_chunks
from nibbleflow.files.writer import TensorHeader
from nibbleflow.formats.quantization import BLOCK, Nvfp4, Quantization
from nibbleflow.quantize.background import BackgroundWriter
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.selection import OutputNames, Selection, Target


@dataclass(frozen=True)
class OutputLayout:
    """The output's tensors in the order of the model, and the source's weights that are carried over."""

    headers: dict[str, TensorHeader]
    carried: dict[str, str]  # from a name in the output to one in the source


def plan_output(source: PretrainedCheckpoint, selection: Selection, recipe: Recipe) -> OutputLayout:
    """Lay out the targets, and the rest as it is, or in bf16 if the source has it quantized."""
    output_name = OutputNames(source)
    bindings = source.bindings.by_parameter
    targets = selection.all_targets
    target_of = {parameter: target for target in targets for parameter in target.parameters}
    tied = tied_parameters(source.skeleton)
    layout = OutputLayout({}, {})

    def carry(name: str) -> None:
        weight = source.weights[name]
        dtype = "BF16" if weight.format.kind else source.tensors[name].dtype
        layout.headers[output_name(name)] = (dtype, weight.shape)
        layout.carried[output_name(name)] = name

    for parameter in source.skeleton.state_dict():
        if parameter in target_of:
            if parameter == target_of[parameter].parameters[0]:
                target = target_of[parameter]
                layout.headers.update(_packed_headers(target, recipe.module_format(target.kind)))
        elif parameter in bindings and tied.get(parameter) not in bindings:  # a tied head is left out
            for name in bindings[parameter].weight_names:
                carry(name)
    for name in source.bindings.unused:
        if not DISPOSABLE.fullmatch(name):
            carry(name)
    return layout


def copy_weights(source: PretrainedCheckpoint, carried: dict[str, str], writer: BackgroundWriter) -> None:
    """Write weights that are not quantized. Plain ones go in chunks, so that none is in memory whole."""
    for output_name, name in carried.items():
        if source.weights[name].format.kind:
            values = load_weight(source, name, torch.device("cpu"), torch.bfloat16)
            writer.write_blocking({output_name: as_bytes(values.contiguous())})
            continue
        byte_offset = 0
        for chunk in read_chunks(source, name):
            writer.write_blocking({output_name: as_bytes(chunk)}, byte_offset)
            byte_offset += chunk.nbytes


def _packed_headers(target: Target, quantization: Quantization) -> dict[str, TensorHeader]:
    layout = target.layout
    if not target.stack_name:
        return {
            f"{module}.{suffix}": (spec.dtypes[0], spec.shape)
            for module, shape in layout.modules()
            for suffix, spec in quantization.tensor_specs(*shape).items()
        }
    assert layout.columns is not None and isinstance(quantization, Nvfp4)
    names = quantization.tensor_names
    headers: dict[str, TensorHeader] = {
        target.stack_name: ("U8", (layout.experts, layout.columns // 2, layout.rows)),
        f"{target.stack_name}_{names.block_scales}": (
            "F8_E4M3",
            (layout.experts, layout.columns // BLOCK, layout.rows),
        ),
        f"{target.stack_name}_{names.global_scale}": ("F32", ()),
    }
    if quantization.has_input_scales:
        headers[f"{target.stack_name}_{names.input_scale}"] = ("F32", ())
    return headers
