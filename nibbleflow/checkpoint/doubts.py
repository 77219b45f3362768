"""Finds signs that a sound folder may not give the model that its owner means."""

from collections.abc import Iterator
from pathlib import Path

from nibbleflow.checkpoint.any_model import AnyCheckpoint
from nibbleflow.checkpoint.contents import ADAPTER_CONFIG, list_folder
from nibbleflow.checkpoint.description import GENERATION_CONFIG, read_config
from nibbleflow.checkpoint.tokenizer import read_tokenizer, stop_token_ids
from nibbleflow.checkpoint.trainer import CHECKPOINT, TRAINER_STATE
from nibbleflow.files.weight_files import PICKLED_WEIGHTS, select_weights
from nibbleflow.models.families.llama import rope_lost_to_scaling

SAME_SAVE_SECONDS = 600  # files of one save or download are written within this time of each other


def checkpoint_warnings(checkpoint: AnyCheckpoint) -> list[str]:
    """Return a sentence for each doubt about a checkpoint's weights, configuration or tokenizer."""
    folder = checkpoint.folder
    return weight_warnings(folder) + _rope_warnings(folder) + _tokenizer_warnings(checkpoint)


def weight_warnings(folder: Path) -> list[str]:
    """Name the weights that lie in a folder, are not loaded, and are no known copy of those that are."""
    names = list_folder(folder)
    selection = select_weights(folder, names)
    saved_at = max((folder / name).stat().st_mtime for name in selection.shards)
    warnings = list(selection.warnings)
    for path in _other_saves(folder, names):
        if path.stat().st_mtime > saved_at + SAME_SAVE_SECONDS:
            name = path.relative_to(folder).parts[0]
            warnings.append(f"{name} is not used, though it is newer than {selection.shards[0]}.")
    for config in sorted(folder.glob(f"*/{ADAPTER_CONFIG}")):
        if not CHECKPOINT.fullmatch(config.parent.name):
            warnings.append(
                f"The adapter in {config.parent.name} is not applied. To merge it, give that folder."
            )
    return warnings


def _rope_warnings(folder: Path) -> list[str]:
    """Say where other engines would read RoPE's settings differently."""
    config = read_config(folder)
    text_config = config.get("text_config")
    lost = rope_lost_to_scaling(text_config if isinstance(text_config, dict) else config)
    return [
        f"config.json has rope_scaling beside rope_parameters. nibbleflow keeps its {key} of {value}, but "
        "transformers and the servers built on it do not. Move the scaling into rope_parameters."
        for key, value in lost.items()
    ]


def _tokenizer_warnings(checkpoint: AnyCheckpoint) -> list[str]:
    """Say what is odd about a checkpoint's tokenizer and chat template."""
    tokenizer = read_tokenizer(checkpoint.folder)
    warnings = list(tokenizer.warnings)
    if tokenizer.template_flaw:
        warnings.append(f"The chat template is damaged or unusual: {tokenizer.template_flaw}.")
    stop_ids = stop_token_ids(checkpoint.summary, tokenizer)
    if tokenizer.turn_end_ids and set(stop_ids).isdisjoint(tokenizer.turn_end_ids):
        token_id = tokenizer.turn_end_ids[0]
        warnings.append(
            f"The chat template ends a reply with {tokenizer.backend.id_to_token(token_id)}, which is no "
            f"stop token, so a chat may run on. Add {token_id} to eos_token_id in {GENERATION_CONFIG}."
        )
    return warnings


def _other_saves(folder: Path, names: list[str]) -> Iterator[Path]:
    """Yield a file of each other save, such as pickled weights or a trainer's checkpoint."""
    for name in sorted(names):
        path = folder / name / TRAINER_STATE if CHECKPOINT.fullmatch(name) else folder / name
        if (CHECKPOINT.fullmatch(name) or PICKLED_WEIGHTS.fullmatch(name)) and path.is_file():
            yield path
