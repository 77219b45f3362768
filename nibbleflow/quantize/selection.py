"""Decides which parameters are quantized, and says why the others are not."""

from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import BLOCK, W4A16, Nvfp4
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import HEAD, Parameter, parameters


def unaligned_parameters(model: Architecture) -> list[Parameter]:
    """List the projections whose input width is not a whole number of blocks. They stay in 16 bits."""
    return [
        parameter
        for parameter in parameters(model)
        if parameter.quantizable and parameter.columns and parameter.columns % BLOCK
    ]


def select_targets(model: Architecture, exclude: tuple[str, ...]) -> tuple[list[Parameter], list[str]]:
    """Return the parameters to quantize, and notes for the user on those that stay in 16 bits unasked."""
    _validate_patterns(model, exclude)
    unaligned = unaligned_parameters(model)
    notes = [
        f"{part.format('*')} stays in 16 bits: its width {parameter.columns} is not a multiple of {BLOCK}"
        for parameter in unaligned
        for part, _ in parameter.parts
    ]
    # Engines run a fused weight, and all of a layer's experts, in one format.
    groups: dict[str, list[Parameter]] = {}
    for parameter in parameters(model):
        if parameter.quantizable and parameter not in unaligned:
            layer = parameter.name.partition(".")[0]
            groups.setdefault(layer if parameter.experts else parameter.name, []).append(parameter)
    targets = []
    is_excluded = Nvfp4(W4A16, exclude).excludes_module
    for group in groups.values():
        modules = [module for parameter in group for module, _ in parameter.modules()]
        excluded = [module for module in modules if is_excluded(module)]
        if not excluded:
            targets += group
        elif len(excluded) < len(modules):
            fused = ", ".join(part.format("*") for parameter in group for part, _ in parameter.parts)
            notes.append(f"{fused} all stay in 16 bits: engines fuse them, and {excluded[0]} is excluded")
    if not targets:
        raise UsageError("Nothing is left to quantize.")
    return targets, notes


def _validate_patterns(model: Architecture, exclude: tuple[str, ...]) -> None:
    """Raise UsageError if a pattern matches no module."""
    modules = {module for parameter in parameters(model) for module, _ in parameter.modules()}
    modules.add(HEAD)
    for pattern in exclude:
        matches = Nvfp4(W4A16, (pattern,)).excludes_module
        if not any(matches(module) for module in modules):
            example = f"{model.names.layer.format(0)}.{model.names.output}"
            raise UsageError(f"--exclude {pattern!r} matches no module. They have names like {example}.")
