"""Warns of exports that a release of SGLang or vLLM is known to refuse or misread.

docs/engines.md has the table.
"""

from collections.abc import Iterable, Iterator

from nibbleflow.formats.quantization import COMPRESSED_TENSORS, NVFP4
from nibbleflow.quantize.options import Recipe
from nibbleflow.quantize.selection import Selection

# SGLang's W4A16 kernel needs both of a matrix's sizes to be multiples of this, and one of twice this.
MARLIN_TILE = 64


def known_misloads(model_type: str, recipe: Recipe, selection: Selection) -> Iterator[str]:
    """Yield a note for each known way in which another engine goes wrong on this export."""
    targets = selection.all_targets
    if any(target.layout.transposed for target in targets):
        yield (
            "Neither SGLang nor vLLM loads this export: they transpose every weight of GPT-2's kind, "
            "packed or not"
        )
    if model_type.startswith("granitemoe") and any(target.layout.experts for target in targets):
        yield (
            "SGLang 0.5.17 starts on Granite's quantized experts but drops them, and so answers wrongly; "
            "vLLM 0.26 refuses them. Later releases know their names"
        )
    if recipe.weight_only or "W4A16" in recipe.name:
        yield "SGLang 0.5.17 refuses a weight-only export; vLLM 0.26 loads it"
    if recipe.format == COMPRESSED_TENSORS:
        yield "SGLang 0.5.17 refuses compressed-tensors' NVFP4 on Hopper; vLLM 0.26 loads it"
    for target in (target for target in targets if target.kind == NVFP4):
        rows = target.layout.rows
        columns = target.layout.columns or 0
        if (
            rows % MARLIN_TILE
            or columns % MARLIN_TILE
            or (rows % (2 * MARLIN_TILE) and columns % (2 * MARLIN_TILE))
        ):
            yield (
                f"On Hopper, SGLang 0.5.17 refuses this export, because its kernel cannot take the "
                f"{rows} x {columns} matrix of {target.label}"
            )
            break


def misload_notes(notes: Iterable[str]) -> list[str]:
    """Pick the notes on other engines from all that a manifest has."""
    return [note for note in notes if "SGLang" in note or "vLLM" in note]
