"""Chooses the safetensors files that transformers would load, and accounts for all other weight files."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from nibbleflow.errors import CheckpointError, Fault
from nibbleflow.files.shards import INDEX, SINGLE, parse_index
from nibbleflow.files.small import read_small_file

NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d{1,6})\.safetensors")
MODEL_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
PICKLED_WEIGHTS = re.compile(r"pytorch_model.*\.bin")
MISTRAL_COPY = re.compile(r"consolidated.*\.safetensors")  # the same weights, for Mistral's own library
ADAPTER = re.compile(r"adapter_model.*\.safetensors")
OPTIMIZER_STATE = re.compile(r"optimizer.*\.safetensors")
NAMES_SHOWN = 3


@dataclass(frozen=True)
class WeightSelection:
    """The files that hold a model's weights."""

    shards: list[str]  # they must exist, but may not
    index: bytes | None  # if one is in force
    warnings: list[str]  # a sentence for each kind of file that is passed over


def select_weights(folder: Path, present: Collection[str]) -> WeightSelection:
    """Choose among the files that are `present`, of which only the index need be in `folder`.

    Raise CheckpointError if there are no weights, or two sets of them.
    """
    available = weight_files(present)
    index = read_small_file(folder, INDEX) if INDEX in present else None
    listed = _listed_shards(folder, index)
    warnings = []
    if SINGLE in available and SINGLE not in listed:
        _require_one_save(
            folder, {name for name in available if name in listed or MODEL_SHARD.fullmatch(name)}
        )
        if index is not None:
            warnings.append(
                f"{INDEX} is stale: the shards that it lists are gone, so {SINGLE} is loaded. Delete it."
            )
        index = None
        names = {SINGLE}
    elif index is not None:
        names = set(listed)
    else:
        others = {name for name in available if MISTRAL_COPY.fullmatch(name) or ADAPTER.fullmatch(name)}
        names = available - others or available
    if not names:
        raise _no_weights_error(folder, present)
    if unused := {name for name in available - names if not MISTRAL_COPY.fullmatch(name)}:
        reason = f"{INDEX} does not list them" if index else f"the model is in {_some_of(names)}"
        warnings.append(f"The weights in {_some_of(unused)} are not used, because {reason}.")
    return WeightSelection(sorted(names | _implied_by_numbering(names)), index, warnings)


def select_partial_weights(folder: Path, present: Collection[str]) -> WeightSelection:
    """Choose every weight file of a partial update, since no inventory would notice one that is left out."""
    index = read_small_file(folder, INDEX) if INDEX in present else None
    names = weight_files(present) | _listed_shards(folder, index)
    if not names:
        raise _no_weights_error(folder, present)
    return WeightSelection(sorted(names | _implied_by_numbering(names)), index, [])


def weight_files(present: Collection[str]) -> set[str]:
    """Select the safetensors files that are neither hidden nor an optimizer's."""
    return {
        name
        for name in present
        if name.endswith(".safetensors") and not name.startswith(".") and not OPTIMIZER_STATE.fullmatch(name)
    }


def _no_weights_error(folder: Path, present: Collection[str]) -> CheckpointError:
    pickled = any(name.endswith((".bin", ".pt", ".pth")) for name in present)
    problem = "missing; pickled weights are never loaded, so convert them" if pickled else "missing"
    return CheckpointError(folder, [Fault(SINGLE, problem)])


def _listed_shards(folder: Path, index: bytes | None) -> frozenset[str]:
    if index is None:
        return frozenset()
    try:
        return parse_index(index).shards
    except CheckpointError as error:
        raise CheckpointError(folder, error.faults) from None


def _require_one_save(folder: Path, shards: set[str]) -> None:
    """Refuse shards beside the single file. transformers would load that, though either may be the older."""
    if shards:
        problem = (
            f"lies beside {_some_of(shards)} of another save, and nothing says which is current; "
            f"delete either it, or those shards and {INDEX}"
        )
        raise CheckpointError(folder, [Fault(SINGLE, problem)])


def _some_of(names: set[str]) -> str:
    shown = ", ".join(sorted(names)[:NAMES_SHOWN])
    return f"{shown} and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else shown


def _implied_by_numbering(names: set[str]) -> set[str]:
    """List every shard of each incomplete series, such as model-00001-of-00003.safetensors."""
    series: dict[tuple[str, int, str], set[int]] = {}
    for name in names:
        if match := NUMBERED.fullmatch(name):
            stem, number, total = match.groups()
            series.setdefault((stem, len(number), total), set()).add(int(number))
    # Numbers that are not padded differ in width, yet belong to one series.
    num_present = Counter[tuple[str, str]]()
    for (stem, _, total), numbers in series.items():
        num_present[stem, total] += len(numbers)
    implied = set()
    for (stem, digits, total), numbers in series.items():
        if num_present[stem, total] < int(total):
            first = 0 if 0 in numbers else 1
            for index in range(first, first + int(total)):
                implied.add(f"{stem}{index:0{digits}}-of-{total}.safetensors")
    return implied
