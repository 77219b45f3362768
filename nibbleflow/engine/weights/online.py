"""Decides which modules of a 16-bit model --quantization nvfp4_online rounds, as `quantize` would."""

from collections import defaultdict
from dataclasses import replace

from nibbleflow.checkpoint.description import ModelDescription
from nibbleflow.engine.options import EngineOptions
from nibbleflow.errors import UsageError
from nibbleflow.formats.quantization import BLOCK, NVFP4_ONLINE, W4A16, Nvfp4
from nibbleflow.models.parameters import Parameter

FLAG = f"--quantization {NVFP4_ONLINE}"


def served_description(stored: ModelDescription, options: EngineOptions) -> ModelDescription:
    """Describe the model as the engine serves it, given the checkpoint that it starts from."""
    if not options.quantizes_online:
        return stored
    if stored.quantization:
        _check_packed_start(stored, options)
        return stored
    all_parameters = [each for each in stored.architecture.parameters() if each.name != "head"]
    patterns = tuple(options.exclude or ())
    _check_patterns(patterns, all_parameters, stored.architecture.names.head)
    is_excluded = Nvfp4(W4A16, patterns).excludes_module
    excludes: list[str] = []
    groups = _fused_groups(all_parameters)
    mtp_parameters = set(stored.architecture.mtp_parameters())
    for names, group in groups.items():
        can_round = not any(parameter.stays_dense or (parameter.columns or 0) % BLOCK for parameter in group)
        can_round = can_round and mtp_parameters.isdisjoint(group)  # `quantize` copies those unchanged
        modules = (module for parameter in group for module, _ in parameter.modules())
        if not can_round or (patterns and any(map(is_excluded, modules))):
            excludes += names
    if len(excludes) == sum(map(len, groups)):
        raise UsageError("Nothing is left to quantize.")
    return replace(stored, quantization=Nvfp4(W4A16, tuple(excludes)))


def _fused_groups(all_parameters: list[Parameter]) -> dict[tuple[str, ...], list[Parameter]]:
    """Group the matrices that must be in one format, under the names that cover their modules."""
    groups = defaultdict(list)
    for parameter in all_parameters:
        if parameter.quantizable:
            names = dict.fromkeys(part.partition(".{}")[0] for part, _ in parameter.parts)
            groups[tuple(names)].append(parameter)
    return groups


def _check_patterns(patterns: tuple[str, ...], all_parameters: list[Parameter], head: str) -> None:
    modules = [module for parameter in all_parameters for module, _ in parameter.modules()]
    for pattern in patterns:
        if not any(map(Nvfp4(W4A16, (pattern,)).excludes_module, [head, *modules])):
            example = next(parameter.parts[0][0] for parameter in all_parameters if parameter.quantizable)
            raise UsageError(f"--exclude {pattern!r} matches no module. They have names like {example}.")


def _check_packed_start(stored: ModelDescription, options: EngineOptions) -> None:
    """Raise UsageError unless rounding can later give the layout that this quantized checkpoint has."""
    if not isinstance(stored.quantization, Nvfp4):
        raise UsageError(f"{FLAG} needs a 16-bit or NVFP4 checkpoint, and this one is {stored.format}.")
    if options.exclude:
        raise UsageError("--exclude is for a 16-bit checkpoint. This one says itself what it excludes.")
    packed_modules = stored.packed_modules
    for parameter in stored.architecture.parameters():
        if parameter.quantizable and len({name in packed_modules for name, _ in parameter.modules()}) > 1:
            raise UsageError(
                f"{FLAG} needs whole matrices in one format, and {parameter.parts[0][0].format(0)} is "
                "fused with a module in another. Start from the 16-bit checkpoint."
            )
