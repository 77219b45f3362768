"""Lists what an export leaves in 16 bits, in the ways that vLLM and SGLang both read."""

import re
from collections.abc import Mapping

from nibbleflow.formats.quantization import MODELOPT, W4A16, Nvfp4
from nibbleflow.formats.weight_formats import StoredWeight
from nibbleflow.models.parameters import HEAD

# Engines rename what is inside these, so they are excluded whole.
TOWER = re.compile(r"((?:[a-z_]+\.)*?(?:\w*(?:vision|visual|audio|projector)\w*|mtp))\.")
# The module of all experts, from one of them or from their stack, which Granite keeps beside it.
EXPERTS = re.compile(r"(.*)\.(experts\.\d+\.\w+\.weight|experts\.\w+_proj|(?:in|out)put_linear\.weight)")


def list_exclusions(weights: Mapping[str, StoredWeight], dialect: str) -> tuple[str, ...]:
    """Name the head, and each module that holds a matrix and is stored unquantized."""
    names = {HEAD}
    packed = set()
    for name, weight in weights.items():
        if weight.format.kind:
            packed.add(weight.module)
        elif len(weight.shape) > 1:
            names |= _names_for(name, weight, dialect)
    names.difference_update(packed)
    # A name covers what is inside it, so the parent of a quantized module cannot be listed.
    parents = {module.rsplit(".", depth)[0] for module in packed for depth in range(1, module.count(".") + 1)}
    names = {name for name in names if name not in parents}
    patterns = [name for name in names if name.startswith("re:") or "*" in name]
    names.difference_update(
        name for name in patterns if any(map(Nvfp4(W4A16, (name,)).excludes_module, packed))
    )
    return tuple(sorted(names))


def _names_for(name: str, weight: StoredWeight, dialect: str) -> set[str]:
    if tower := TOWER.match(name):
        return {_everything_in(tower[1], dialect)}
    names = {weight.module} if name.endswith(".weight") or len(weight.shape) == 3 else set()
    experts = EXPERTS.fullmatch(name)
    if experts and len(weight.shape) == 3:
        names |= {f"{experts[1]}.experts", _everything_in(f"{experts[1]}.experts", dialect)}
    elif experts and experts[2].startswith("experts"):
        names.add(f"{experts[1]}.experts")  # SGLang looks only for this
    return names


def _everything_in(module: str, dialect: str) -> str:
    return f"{module}*" if dialect == MODELOPT else f"re:{re.escape(module)}.*"
