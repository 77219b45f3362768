"""Chooses the GEMMs that stay in FP8."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nibbleflow.formats.quantization import FP8
from nibbleflow.quantize.report import GroupSensitivity
from nibbleflow.quantize.selection import Selection


def choose_fp8(
    selection: Selection, kl: Mapping[str, float], share: float
) -> tuple[Selection, list[GroupSensitivity]]:
    """Put into FP8 the groups with the most KL for each weight, as far as `share` of the weights allows.

    Also return every group, the most sensitive first.
    """
    sizes = Counter[str]()
    for target in selection.all_targets:
        sizes[target.group] += target.num_weights
    # Engines read no FP8 form of experts that are stored as one stack.
    barred = {target.group for target in selection.all_targets if target.stack_name}
    # A GPU's backward pass adds in any order, which must not show in the report.
    rounded = {group: float(f"{kl.get(group, 0):.3g}") for group in sizes}
    weights_left = share * sizes.total()
    groups = []
    for group in sorted(sizes, key=lambda group: -rounded[group] / sizes[group]):
        is_fp8 = group not in barred and rounded[group] > 0 and sizes[group] <= weights_left
        if is_fp8:
            weights_left -= sizes[group]
        groups.append(GroupSensitivity(group=group, weights=sizes[group], kl=rounded[group], fp8=is_fp8))

    chosen = {entry.group for entry in groups if entry.fp8}
    targets = {
        path: [replace(target, kind=FP8) if target.group in chosen else target for target in layer]
        for path, layer in selection.targets.items()
    }
    return replace(selection, targets=targets), groups
