"""Everything that is fixed when an engine starts, and that a reloaded checkpoint must therefore share."""

from dataclasses import fields

from nibbleflow.checkpoint.description import TOKENIZER, Description
from nibbleflow.checkpoint.folder import Checkpoint
from nibbleflow.checkpoint.tokenizer import tokenizer_identity
from nibbleflow.errors import RestartNeededError
from nibbleflow.formats.quantization import Awq


class Fingerprint:
    def __init__(self, checkpoint: Checkpoint, needs_input_scales: bool) -> None:
        self.description = checkpoint.description
        self._needs_input_scales = needs_input_scales
        self.tokenizer = tokenizer_identity(checkpoint.folder)

    def require_match(self, checkpoint: Checkpoint) -> None:
        ours = self.description
        theirs = checkpoint.description
        differences = [
            f"{field.name} is {new!r}, not {old!r}"
            for field in fields(ours.architecture)
            if (old := getattr(ours.architecture, field.name))
            != (new := getattr(theirs.architecture, field.name))
        ]
        lacks_scales = self._needs_input_scales and ours.format != theirs.format
        if lacks_scales or type(ours.quantization) is not type(theirs.quantization):
            differences.append(f"its format is {theirs.format}, not {ours.format}")
        elif _group(ours) != _group(theirs):
            differences.append(f"its group_size is {_group(theirs)}, not {_group(ours)}")
        elif not differences and (modules := ours.packed_modules ^ theirs.packed_modules):
            differences.append(f"other modules are quantized, such as {min(modules)}")
        keeps_tokenizer = checkpoint.partial and not (checkpoint.folder / TOKENIZER).exists()
        if not keeps_tokenizer and tokenizer_identity(checkpoint.folder) != self.tokenizer:
            differences.append("its tokenizer differs")
        if differences:
            raise RestartNeededError(
                f"{checkpoint.folder} does not fit the running engine, restart needed: "
                f"{'; '.join(differences)}."
            )


def _group(description: Description) -> int | None:
    return description.quantization.group if isinstance(description.quantization, Awq) else None
