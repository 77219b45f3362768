"""Decides which matrices are quantized, and says why the others are not."""

from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import BLOCK, W4A16, Nvfp4
from nibbleflow.models.architecture import Architecture
from nibbleflow.models.parameters import HEAD, Parameter, parameters


def too_narrow(model: Architecture) -> list[Parameter]:
    """Projections whose input width is not a whole number of blocks. They stay in 16 bits."""
    return [
        entry for entry in parameters(model) if entry.quantizable and entry.columns and entry.columns % BLOCK
    ]


def select(model: Architecture, exclude: tuple[str, ...]) -> tuple[list[Parameter], list[str]]:
    """The parameters to quantize, and notes for the user."""
    every = parameters(model)
    narrow = too_narrow(model)
    modules = {HEAD, *(module for entry in every for module, _ in entry.modules())}
    for pattern in exclude:
        if not any(map(Nvfp4(W4A16, (pattern,)).excludes_module, modules)):
            example = f"{model.names.layer.format(0)}.{model.names.output}"
            raise UsageError(f"--exclude {pattern!r} matches no module. They have names like {example}.")
    notes = [
        f"{part.format('*')} stays in 16 bits: its width {entry.columns} is not a multiple of {BLOCK}"
        for entry in narrow
        for part, _ in entry.parts
    ]
    # Engines run a fused matrix, and all of a layer's experts, in one format.
    groups: dict[str, list[Parameter]] = {}
    for entry in (entry for entry in every if entry.quantizable and entry not in narrow):
        groups.setdefault(entry.name.partition(".")[0] if entry.experts else entry.name, []).append(entry)
    chosen = []
    is_excluded = Nvfp4(W4A16, exclude).excludes_module
    for group in groups.values():
        members = [module for entry in group for module, _ in entry.modules()]
        if not (named := [module for module in members if is_excluded(module)]):
            chosen += group
        elif len(named) < len(members):
            others = ", ".join(part.format("*") for entry in group for part, _ in entry.parts)
            notes.append(f"{others} all stay in 16 bits: engines fuse them, and {named[0]} is excluded")
    if not chosen:
        raise UsageError("Nothing is left to quantize.")
    return chosen, notes
